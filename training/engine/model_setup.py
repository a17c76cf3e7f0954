"""Builds the model that a run trains, and exports and reloads it with or without PEFT adapters."""

import copy
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch import nn
from transformers import set_seed

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.processing import MapProcessor
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.batch_encoder import TOWERS
from mapvl.training.data.data_preparation import TrainingData
from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.adapters import add_adapters, choose_adapted_groups, is_peft_model, unwrap_peft_model
from mapvl.training.engine.checkpoints import (
    load_model,
    load_processor,
    make_config,
    suppress_loading_logs,
)
from mapvl.training.engine.run_spec import RunSpec
from mapvl.training.initialization.model_factory import (
    build_from_checkpoint,
    build_from_dual_encoder,
    build_from_model,
    build_from_towers,
)
from mapvl.training.tasks import AnyTask
from mapvl.training.utils.errors import UsageError, format_list

ADAPTER_DIRECTORY = "adapter"
# The config of the adapted model. Under the name `config.json`, Transformers would look for full weights beside it.
MODEL_CONFIG_NAME = "model_config.json"


@dataclass(frozen=True)
class TrainedModel:
    """A model and its processor. `module` is what the user sees: a PEFT model around `model`, or `model` itself."""

    module: nn.Module
    processor: MapProcessor

    @property
    def has_adapters(self) -> bool:
        return is_peft_model(self.module)

    @property
    def model(self) -> MapvlPreTrainedModel:
        return unwrap_peft_model(self.module)

    def export(self) -> tuple[MapvlPreTrainedModel, dict[str, bytes]]:
        """Returns a model that loads without PEFT, and by relative path the files of the adapters merged into it."""
        if not self.has_adapters:
            return self.model, {}
        peft_model = cast(Any, self.module)
        with tempfile.TemporaryDirectory() as directory:
            peft_model.save_pretrained(directory, save_embedding_layers=False)
            paths = Path(directory).glob("adapter_*")
            files = {f"{ADAPTER_DIRECTORY}/{path.name}": path.read_bytes() for path in paths}
        config_values = self.model.config.to_dict()  # What was fitted after training does not fit the base weights.
        config_values |= dict.fromkeys(config_values.keys() & {"calibration", "neighbor_bank_sizes"})
        files[f"{ADAPTER_DIRECTORY}/{MODEL_CONFIG_NAME}"] = json.dumps(config_values, indent=2).encode()
        return copy.deepcopy(peft_model).merge_and_unload(), files

    def load_weights(self, checkpoint: str) -> None:
        """Loads a step checkpoint. `from_pretrained` maps the names on disk, which differ for ViT and in format 1."""
        if self.has_adapters:
            peft_model = cast(Any, self.module)
            directory = str(Path(checkpoint, ADAPTER_DIRECTORY))
            peft_model.load_adapter(directory, peft_model.active_adapter, is_trainable=True)
            return
        with suppress_loading_logs():
            saved_model = type(self.model).from_pretrained(checkpoint)
        self.model.load_state_dict(saved_model.state_dict())

    def get_frozen_towers(self, args: MapvlTrainingArguments) -> list[str]:
        """Returns the towers in `args.freeze` that have no trainable adapter."""
        towers = {name: tower for name, tower in self.model.base_model.named_children() if name in args.freeze}
        return [
            name
            for name in TOWERS
            if name in towers and not (self.has_adapters and any(p.requires_grad for p in towers[name].parameters()))
        ]


def load_for_evaluation(spec: RunSpec, processor: MapProcessor | None) -> TrainedModel:
    """Returns the initial model as it is, for a trainer without training data."""
    if spec.loaded_model is not None and processor is not None:
        return TrainedModel(spec.loaded_model, processor)
    assert spec.args.model is not None
    config = make_config(spec.initial_config)
    spec.task.check_usable(config, spec.args.model)
    model = load_model(spec.args.model, spec.task.model_class, config)
    return TrainedModel(model, processor or load_processor(spec.args.model, config))


def build_for_training(spec: RunSpec, processor: MapProcessor | None, data: TrainingData) -> TrainedModel:
    """Builds the task's model, freezes what the arguments say, and records in its config what the run trains."""
    args, task, examples = spec.args, spec.task, data.splits.train
    set_seed(args.seed)
    values = spec.config_values | task.get_config_values(examples, args)
    values |= {
        "model_type": args.model_type,
        "task": task.name,
        "recipe": spec.recipe.to_stored_recipe(),
        "trained_on_scenes": data.dataset_names == [scenes.NAME],
        "held_back_share": float(data.splits.holdout_ratios.selection),
        "calibration_share": float(data.splits.holdout_ratios.calibration),
    }
    if spec.loaded_model is not None and processor is not None:
        model, processor = build_from_model(unwrap_peft_model(spec.loaded_model), processor, task, values, examples)
    elif args.model:
        model, processor = build_from_checkpoint(args.model, task, values, examples)
    elif args.dual_encoder:
        model, processor = build_from_dual_encoder(args.dual_encoder, task, values, examples)
    else:
        model, processor = build_from_towers(
            task,
            values,
            examples,
            image_tower=args.image_tower,
            text_tower=args.text_tower,
            drop_image_blocks=args.drop_image_blocks,
            center_crop=args.center_crop,
        )

    if spec.loaded_model is not None and is_peft_model(spec.loaded_model):
        check_head_is_trainable(model, task, spec.initial_config)
        trained_model = TrainedModel(spec.loaded_model, processor)
    else:
        freeze_parameters(model, spec.loaded_model, args.freeze)
        module: nn.Module = model
        if spec.peft_config:
            groups = args.lora_targets or choose_adapted_groups(spec.initial_config)
            module = add_adapters(model, spec.peft_config, groups, args.model)
        trained_model = TrainedModel(module, processor)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("--freeze leaves nothing to train")
    if not (components := model.get_trainable_components()):
        raise UsageError("every loss is switched off; give contrastive_weight, mlm_weight or itm_weight a value")
    model.config.trained_parts = components
    return trained_model


def freeze_parameters(model: MapvlPreTrainedModel, loaded_model: nn.Module | None, groups: list[str]) -> None:
    """Freezes the parameter `groups`, and the base model's parameters that the user froze in `loaded_model`."""
    if "text_tower" in groups and not hasattr(model.base_model, "text_tower"):
        raise UsageError(f"{model.config.model_type} has no text_tower to freeze; its text goes through fusion alone")
    if model is not loaded_model:
        model.requires_grad_(True)
    if loaded_model is not None:
        loaded_parameters = unwrap_peft_model(loaded_model).base_model.named_parameters()
        frozen_names = {name for name, parameter in loaded_parameters if not parameter.requires_grad}
        for name, parameter in model.base_model.named_parameters():
            parameter.requires_grad_(name not in frozen_names)
    model.freeze(groups)


def check_head_is_trainable(model: MapvlPreTrainedModel, task: AnyTask, initial_config: dict[str, Any]) -> None:
    """Raises `UsageError` if PEFT has frozen a head that was never trained."""
    trained_components = initial_config.get("trained_parts")
    if trained_components is None or task.head_component in trained_components:
        return
    heads = model.get_task_modules()
    frozen = [
        name
        for name, module in model.named_modules()
        if module in heads and not any(parameter.requires_grad for parameter in module.parameters())
    ]
    if frozen:
        raise UsageError(f"the untrained {format_list(frozen)} is frozen; add it to the PEFT config's modules_to_save")
