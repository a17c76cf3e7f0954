"""Builds the model and processor that a run starts from: a checkpoint, a loaded model, a dual encoder or two towers.

Every `build_from_*` function returns `(model, processor)`, and takes these arguments:

- `task` gives the model class, the config fields that need the tokenizer, and the initialization of the head.
- `config_values` are config fields, which override those of the starting point. They are not modified.
- `examples` are the training examples, from which a new tokenizer or head is initialized.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import MapvlConfig, MapvlPreTrainedModel, SwinPDEModel, UniVLModel
from mapvl.modeling.towers import DUAL_ENCODER_TEXT_TYPES
from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import Example
from mapvl.training.engine.checkpoints import load_model, load_processor, make_config, make_processor, read_config
from mapvl.training.initialization.dual_encoder import DualEncoder
from mapvl.training.initialization.state_dict import ConfigValues, StateDict, load_converted_state_dict
from mapvl.training.initialization.towers import (
    get_pixel_settings,
    load_image_tower,
    load_text_layers,
    load_text_tower,
    load_video_tower,
)
from mapvl.training.tasks import AnyTask
from mapvl.training.utils.errors import UsageError, format_list

ModelAndProcessor = tuple[MapvlPreTrainedModel, MapProcessor]

# Config fields that describe a checkpoint's own task, and that another task must not inherit.
TASK_FIELDS = ("method", "template", "prompt_length", "prompt_position", "closed_set")
# Config fields that each run derives from its own task and data.
DERIVED_FIELDS = (
    *("images_per_example", "problem_type", "id2label", "label2id", "template_ids", "label_token_ids"),
    *("use_albef_preprocessing", "calibration", "hypothesis_templates", "neighbor_bank_sizes"),
)
# Config fields that no module's constructor reads, so that they can change on a loaded model.
MUTABLE_FIELDS = (
    *("task", "recipe", "calibration", "held_back_share", "calibration_share", "trained_on_scenes"),
    *("contrastive_weight", "mlm_weight", "itm_weight", "entropy_weight", "ambiguity_weight", "sparsity_weight"),
    *("entropy_floor", "num_samples", "num_negatives", "negative_hardness", "rerank_top_k", "rerank_weight"),
    *("causal_share", "pseudo_masks", "max_text_length", "use_albef_preprocessing"),
    *("problem_type", "id2label", "label2id", "label_token_ids", "closed_set", "hypothesis_templates"),
    *("neighbor_weight", "neighbor_bank_sizes"),
)
MAX_FREQUENCY_EXAMPLES = 100_000


def build_from_checkpoint(
    source: str, task: AnyTask, config_values: ConfigValues, examples: Sequence[Example]
) -> ModelAndProcessor:
    """Starts from the checkpoint `source`, a directory or a Hub ID. A head that does not fit `task` is initialized."""
    stored_values = read_config(source)
    config, processor = derive_config_and_processor(source, stored_values, task, config_values)
    model = load_model(source, task.model_class, config, dtype=torch.float32)
    reset_outdated_state(model, processor, stored_values, task, config_values, examples)
    return model, processor


def build_from_model(
    model: MapvlPreTrainedModel,
    processor: MapProcessor,
    task: AnyTask,
    config_values: ConfigValues,
    examples: Sequence[Example],
) -> ModelAndProcessor:
    """Starts from a loaded model, as `build_from_checkpoint` would from its checkpoint.

    Returns:
        `model` itself with an updated config, if it has the task's class and its modules fit the new config. Otherwise
        a new model with copies of its weights, and `model` is unchanged. The processor is always a new one.

    Raises:
        UsageError: if `model` has PEFT adapters and cannot be updated in place.
    """
    # Saving and loading also replaces the classes from a checkpoint's own code by the installed ones.
    with tempfile.TemporaryDirectory(prefix="mapvl-") as directory:
        processor.save_pretrained(directory)
        obstacle = f"is a {type(model).__name__}, but the task {task.name} trains a {task.model_class.__name__}"
        if isinstance(model, task.model_class):
            model.update_training_record()
            stored_values = model.config.to_dict()
            config, processor = derive_config_and_processor(directory, stored_values, task, config_values)
            changed = {name for name, value in config.to_dict().items() if value != stored_values.get(name)}
            if config.num_labels != model.config.num_labels:
                changed.add("num_labels")
            if not (structural_fields := changed - set(MUTABLE_FIELDS)):
                model.drop_fitted_values()
                model.config.update({name: getattr(config, name) for name in changed})
                reset_outdated_state(model, processor, stored_values, task, config_values, examples)
                return model, processor
            obstacle = f"must be rebuilt, because this run changes {format_list(sorted(structural_fields))}"
        if hasattr(model, "peft_config"):
            raise UsageError(f"the model under the PEFT adapters {obstacle}; load it that way before adding adapters")
        model.save_pretrained(directory)
        try:
            return build_from_checkpoint(directory, task, config_values, examples)
        except UsageError as error:
            raise UsageError(str(error).replace(directory, "the loaded model")) from None


def derive_config_and_processor(
    source: str, stored_values: ConfigValues, task: AnyTask, config_values: ConfigValues
) -> tuple[MapvlConfig, MapProcessor]:
    """Returns the config of a run that starts from a config with `stored_values`, and the processor in `source`."""
    dropped_fields = {*DERIVED_FIELDS, *(TASK_FIELDS if stored_values.get("task") != task.name else ())}
    stored_method, trained_components = stored_values.get("method"), stored_values.get("trained_parts")
    if config_values.get("method", stored_method) != stored_method or "template" in config_values:
        dropped_fields |= {"method", "template"}
    if trained_components is not None and "sampling" not in trained_components:
        dropped_fields.add("num_samples")  # Sampling was off only because the PDEs were untrained.
    inherited_values = {name: value for name, value in stored_values.items() if name not in dropped_fields}
    config = make_config(inherited_values | config_values)
    check_max_text_length(config)
    processor = load_processor(source, config)
    config.update(task.derive_config_values(config, processor))
    return config, processor


def reset_outdated_state(
    model: MapvlPreTrainedModel,
    processor: MapProcessor,
    stored_values: ConfigValues,
    task: AnyTask,
    config_values: ConfigValues,
    examples: Sequence[Example],
) -> None:
    """Resets the generation length and the head, where `model.config` no longer agrees with `stored_values`."""
    new_values = model.config.to_dict()
    if model.can_generate() and model.config.max_text_length != stored_values.get("max_text_length"):
        model.generation_config.max_new_tokens = None
    stored_labels = {int(index): label for index, label in stored_values.get("id2label", {}).items()}
    is_head_trained = task.head_component in (stored_values.get("trained_parts") or model.components)
    has_new_labels = "id2label" in config_values and stored_labels != model.config.id2label
    has_new_head = any(
        (stored_values.get(name) or None) != (new_values.get(name) or None)
        for name in ("template_ids", "use_vocabulary_head")
    )
    if not is_head_trained or has_new_labels or has_new_head:
        task.initialize_head(model, BatchEncoder(processor), examples)


def build_from_dual_encoder(
    name: str, task: AnyTask, config_values: ConfigValues, examples: Sequence[Example]
) -> ModelAndProcessor:
    """Starts a MAP from the SigLIP or CLIP `name`, a directory or a Hub ID."""
    dual_encoder = DualEncoder.load(name, "--dual_encoder")
    overrides = {field: config_values[field] for field in ("image_size", "max_text_length") if field in config_values}
    if conflicts := (config_values.keys() & dual_encoder.config_values.keys()) - overrides.keys():
        raise UsageError(f"--dual_encoder {name} sets {format_list(sorted(conflicts))}; omit those options")
    config = make_config(config_values | dual_encoder.config_values | overrides)
    model, processor = create_model(config, task, dual_encoder.image_processor, dual_encoder.tokenizer)
    dual_encoder.load_into(model)
    task.initialize_head(model, BatchEncoder(processor), examples)
    return model, processor


def build_from_towers(
    task: AnyTask,
    config_values: ConfigValues,
    examples: Sequence[Example],
    *,
    image_tower: str | None = None,
    text_tower: str | None = None,
    drop_image_blocks: int = 0,
    center_crop: bool = True,
) -> ModelAndProcessor:
    """Starts a new model of the type `config_values["model_type"]`.

    Args:
        image_tower: a directory or a Hub ID, or for SwinPDE also a Video Swin file. By default, random weights.
        text_tower: a directory or a Hub ID. By default, random weights and a tokenizer built from `examples`.
        drop_image_blocks: how many of the image tower's last blocks to omit.
        center_crop: the image processor's `do_center_crop`.
    """
    hub_ids = [name for name in dict.fromkeys((image_tower, text_tower)) if name and not Path(name).exists()]
    config_values = config_values | {"base_models": hub_ids}
    takes_video, image_weights = config_values["model_type"] == "swinpde", StateDict()
    if image_tower:
        image_values, image_weights = (
            load_video_tower(image_tower, config_values, drop_image_blocks)
            if takes_video
            else load_image_tower(image_tower, drop_image_blocks)
        )
        config_values |= image_values
    load_text_weights = load_text_tower if config_values["model_type"] == "map" else load_text_layers
    tokenizer, text_values, text_weights = load_text_weights(text_tower, config_values, examples)

    config = make_config(config_values | text_values)
    image_processor_class = SwinPDEImageProcessor if takes_video else MapImageProcessor
    image_processor = image_processor_class(config.image_size, center_crop, **get_pixel_settings(image_tower, config))
    model, processor = create_model(config, task, image_processor, tokenizer)
    base_model = model.base_model
    optional_pattern = "(?!image_tower)" if image_tower else "."  # A pre-trained image tower must be complete.
    load_converted_state_dict(base_model, image_weights | text_weights, optional_pattern)
    task.initialize_head(model, BatchEncoder(processor), examples)
    if isinstance(base_model, UniVLModel | SwinPDEModel) and "mlm_head.decoder.bias" not in text_weights:
        initialize_bias_from_token_frequencies(base_model.mlm_head.decoder.bias, processor, examples)
    return model, processor


def create_model(
    config: MapvlConfig, task: AnyTask, image_processor: MapImageProcessor, tokenizer: PreTrainedTokenizerBase
) -> ModelAndProcessor:
    """Returns the task's model with random weights, and its processor."""
    check_max_text_length(config)
    processor = make_processor(config, image_processor, tokenizer)
    config.update(task.derive_config_values(config, processor))
    return task.model_class(config), processor


@torch.no_grad()
def initialize_bias_from_token_frequencies(
    bias: torch.Tensor, processor: MapProcessor, examples: Sequence[Example]
) -> None:
    """Sets a new vocabulary head's bias to the log token frequencies, so that a short run need not learn them."""
    sampled_examples = examples[:: 1 + len(examples) // MAX_FREQUENCY_EXAMPLES]
    texts = [text for example in sampled_examples for text in (example.text, *example.answers)]
    token_ids = torch.tensor([token for row in processor(text=texts, padding=False)["input_ids"] for token in row[1:]])
    bias.copy_((token_ids.bincount(minlength=len(bias)) + 1.0).log()).sub_(bias.mean())


def check_max_text_length(config: MapvlConfig) -> None:
    """Raises `UsageError` if the text tower has fewer position embeddings than `max_text_length` needs."""
    text_config = config.get_text_config()
    # RoBERTa and its relatives, whose padding ID is 1, number positions from 2.
    position_offset = 2 * (text_config.pad_token_id == 1 and text_config.model_type not in DUAL_ENCODER_TEXT_TYPES)
    limit = (getattr(text_config, "max_position_embeddings", 0) or config.max_text_length) - position_offset
    if config.max_text_length > limit:
        raise UsageError(f"--max_text_length {config.max_text_length} is more than the text tower's {limit}")
