"""`MapvlTrainingArguments`: the options of a training run, and how a recipe supplies their defaults."""

import difflib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from transformers import TrainingArguments

from mapvl.modeling import CONFIGS
from mapvl.training.data.arguments import DataArguments, make_option
from mapvl.training.data.batch_encoder import DEFAULT_CACHE_DIR, TOWERS
from mapvl.training.engine.checkpoints import read_config
from mapvl.training.recipe import DEFAULT_RECIPE, Recipe
from mapvl.training.utils.errors import UsageError, format_list

PARAMETER_GROUPS = ("image_tower", "text_tower", "fusion", "pde", "pde_mean", "head")
LORA_GROUPS = ("image_tower", "text_tower", "fusion", "pde")
# A recipe that freezes its towers has micro-batches that are too large to keep the towers' activations.
MAX_UNFROZEN_MICRO_BATCH_SIZE = 64
DEFAULT_MICRO_BATCH_SIZE = 8  # Transformers' default, for a run that has no global batch size.
POSITIVE_OPTIONS = (
    *("mlm_every", "itm_every", "shots", "max_train_examples", "image_group_size", "shuffle_buffer"),
    "global_batch_size",
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "selection_steps"),
)
RATIO_LIMITS = {
    **dict.fromkeys(("mlm_probability", "degraded_share", "wrong_image_share", "max_bad_share"), 1),
    **dict.fromkeys(("held_back_share", "calibration_share"), 0.25),
}
LIST_OPTIONS = (
    *("dataset", "image_column", "text_column", "answer_column", "hypothesis_template"),
    *("freeze", "lora_targets"),
)


@dataclass
class MapvlTrainingArguments(DataArguments, TrainingArguments):
    """Transformers' `TrainingArguments` and mapvl's own options, which `docs/reference/training-options.md` lists.

    `per_device_train_batch_size`, `bf16`, `dataloader_num_workers` and `torch_compile` default to `None`, for which
    `MapvlTrainer` chooses a value that suits the hardware.

    Example:
        >>> args = MapvlTrainingArguments.from_recipe("map-tiny", task="vqa", output_dir="runs/vqa", max_steps=50)
    """

    recipe: dict | str | None = make_option(None, "A built-in recipe's name, or a YAML file.")
    model: str | None = make_option(None, "The checkpoint to start from. By default, the recipe's towers.")
    task: str | None = make_option(None, "retrieval, vqa, entailment, reasoning, caption or classification.")
    model_type: str | None = make_option(None, "map (default), univl or swinpde.", choices=list(CONFIGS))
    config_overrides: dict[str, Any] | None = make_option(None, "Values for fields of the model's config.")
    overwrite: bool = make_option(False, "Replace what mapvl wrote in --output_dir.")
    public: bool = make_option(False, "With --push_to_hub: make the repository public.")
    card_examples: int = make_option(0, "Show this many validation examples, with their images, in the model card.")
    push_to_hub: bool = make_option(False, "Publish the final checkpoint as --hub_model_id, privately unless --public.")

    train_split: str = make_option("train", "The split to train on. Join several with +, as in train+validation.")
    held_back_share: float = make_option(
        0.025, "The ratio of images held out for model selection, and for calibration."
    )
    calibration_share: float | None = make_option(None, "The ratio for calibration. By default, --held_back_share.")
    shots: int | None = make_option(None, "Train on at most this many examples of each label.")
    max_train_examples: int | None = make_option(None, "Train on at most this many examples.")
    image_group_size: int = make_option(1, "Keep up to this many examples of an image together, to encode it once.")
    streaming: bool = make_option(False, "Read Parquet and WebDataset shards on demand. Requires --max_steps.")
    shuffle_buffer: int = make_option(4096, "The number of streamed rows in each worker's shuffle buffer.")
    max_bad_share: float = make_option(0.05, "Stop if a larger ratio of the training rows has an unreadable image.")
    augment: bool = make_option(False, "RandAugment, or a random crop of a video. Cached features disable it.")

    image_tower: str | None = make_option(None, "A ViT, DINOv2, CLIP, SigLIP, BLIP or Swin. By default, random.")
    text_tower: str | None = make_option(None, "A BERT-like model, or a BLIP for UniVL. By default, random weights.")
    dual_encoder: str | None = make_option(None, "A SigLIP or CLIP whose towers and alignment a MAP starts from.")
    drop_image_blocks: int = make_option(0, "The number of final blocks to remove from the image tower.")
    center_crop: bool = make_option(True, "Crop images to a square. Otherwise they are resized to one.")
    freeze: list[str] = make_option([], f"Any of {', '.join(PARAMETER_GROUPS)}.", choices=PARAMETER_GROUPS)
    cache_features: bool = make_option(True, "Encode the inputs of a frozen tower once, and cache the result.")
    bf16_features: bool = make_option(False, "Compute cached features in bf16, if the hardware supports it.")
    feature_cache_dir: str = make_option(str(DEFAULT_CACHE_DIR), "The directory of the feature cache.")

    min_steps: int = make_option(0, "With --num_train_epochs: train for at least this many steps.")
    keep_best_step: bool = make_option(False, "Keep the step that scores best on the model-selection split.")
    selection_steps: int | None = make_option(None, "Steps between two such scores. By default, a tenth of the run.")
    global_batch_size: int | None = make_option(None, "Examples in one optimizer step, over all processes.")
    tower_lr_scale: float = make_option(1.0, "The learning rate multiplier of the towers.")
    fusion_lr_scale: float = make_option(1.0, "The multiplier of the fusion layers and their projections.")
    pde_lr_scale: float = make_option(1.0, "The multiplier of the PDEs.")
    head_lr_scale: float = make_option(1.0, "The multiplier of the heads and the learned prompt.")

    lora_rank: int = make_option(0, "Train LoRA adapters of this rank, and merge them into the checkpoint.")
    lora_targets: list[str] = make_option([], "The groups to adapt. By default, the trained ones.", choices=LORA_GROUPS)
    lora_learning_rate: float | None = make_option(
        2e-4, "The adapters' peak learning rate. --learning_rate sets it too."
    )
    save_adapter: bool = make_option(False, "Also save the adapters alone, in OUTPUT_DIR/adapter.")

    mlm_probability: float = make_option(0.15, "The probability that MLM predicts a token.")
    always_use_mask_token: bool = make_option(False, "Replace every masked token by [MASK], not 8 in 10 of them.")
    mlm_every: int = make_option(1, "Compute MLM on one example in this many.")
    itm_every: int = make_option(1, "Compute ITM, or retrieval's ranking loss, on one example in this many.")
    rerank_by_itm_only: bool = make_option(False, "Rerank by the ITM score alone, without the contrastive score.")
    degraded_share: float = make_option(0.25, "The probability that the ambiguity loss corrupts an image or a text.")
    never_worse: bool = make_option(False, "Interpolate toward the initial weights if they have a higher recall.")
    min_answer_count: int = make_option(1, "How often a VQA answer must be the majority answer to become a label.")
    max_answers: int = make_option(3129, "The maximum number of VQA labels.")
    wrong_image_share: float = make_option(0.0, "The probability that an entailment example gets a random image.")

    per_device_train_batch_size: int | None = make_option(None, "The micro-batch size. By default, the most that fit.")
    per_device_eval_batch_size: int = make_option(64, "The batch size of evaluation.")
    bf16: bool | None = make_option(None, "Mixed precision in bf16. By default, on a GPU that supports it.")
    dataloader_num_workers: int | None = make_option(
        None, "Loader processes. By default, from the core count on a GPU."
    )
    torch_compile: bool | None = make_option(None, "Compile the model's layers. By default, for long runs on a GPU.")

    def __post_init__(self) -> None:
        for name in LIST_OPTIONS:
            value = getattr(self, name) or []
            setattr(self, name, [os.fspath(value)] if isinstance(value, str | os.PathLike) else list(value))
        for item in fields(self):
            if isinstance(value := getattr(self, item.name), os.PathLike):
                setattr(self, item.name, os.fspath(value))
        self.validate_options()
        if not torch.accelerator.is_available():
            self.use_cpu = True

        requested_num_workers = self.dataloader_num_workers
        self.dataloader_num_workers = 1 if requested_num_workers is None else requested_num_workers
        super().__post_init__()  # It requires a number of workers.
        self.dataloader_num_workers = requested_num_workers
        if self.n_gpu > 1:  # Without a launcher, `nn.DataParallel` would split each tensor, pair indices included.
            self._n_gpu = 1

    def validate_options(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if (item.type in (int, float, float | None) or item.name in POSITIVE_OPTIONS) and isinstance(value, str):
                raise UsageError(f"--{item.name} must be a number, not {value!r}")
        for name in POSITIVE_OPTIONS:
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"--{name} must be at least 1, not {value}")
        for name in ("card_examples", "dataloader_num_workers", "min_steps", "lora_rank", "lora_learning_rate"):
            if (value := getattr(self, name) or 0) < 0:
                raise UsageError(f"--{name} must be at least 0, not {value}")
        for name, maximum in RATIO_LIMITS.items():
            if not 0 <= (value := getattr(self, name) or 0) <= maximum:
                raise UsageError(f"--{name} must lie between 0 and {maximum}, not {value}")
        for name, groups in (("freeze", PARAMETER_GROUPS), ("lora_targets", LORA_GROUPS)):
            if unknown := set(getattr(self, name)) - set(groups):
                raise UsageError(f"--{name} takes {format_list(groups)}, not {format_list(unknown)}")
        if self.recipe and self.config_overrides is None:
            raise UsageError("the constructor does not apply a recipe; call MapvlTrainingArguments.from_recipe(recipe)")

    @property
    def examples_per_step(self) -> int:
        """The global batch size. Without `global_batch_size` it follows from the micro-batch size, as in `Trainer`."""
        micro_batch_size = self.per_device_train_batch_size or DEFAULT_MICRO_BATCH_SIZE
        return self.global_batch_size or micro_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def sampling_seed(self) -> int:
        """The seed of the data order and of each example's masks, noise and augmentation."""
        return self.seed if self.data_seed is None else self.data_seed

    @classmethod
    def from_recipe(
        cls, recipe: str | os.PathLike[str] | None = None, task: str = "pretraining", **options: Any
    ) -> Self:
        """Returns a recipe's settings for one task.

        Args:
            recipe: a built-in recipe's name or a YAML file. By default it is the recipe that the checkpoint in the
                option `model` records, or `map-tiny` without one.
            task: the task, which also selects the recipe's section.
            **options: values that override the recipe, for fields of this class and of the model's config.

        Raises:
            UsageError: an option or a setting of the recipe is unknown or out of range.

        Example:
            >>> MapvlTrainingArguments.from_recipe("univl-small", task="caption", max_steps=100, dropout=0.1)
        """
        checkpoint = options.get("model")
        stored_config = read_config(os.fspath(checkpoint)) if checkpoint else {"recipe": DEFAULT_RECIPE}
        if not (source := os.fspath(recipe) if recipe else stored_config.get("recipe")):
            raise UsageError(f"{checkpoint} records no recipe; pass one with --recipe")
        loaded = Recipe.load(source)
        model_type = loaded.resolve_model_type(stored_config.get("model_type"), options.get("model_type"))

        task_settings = loaded.get_task_settings(task)
        model_settings = {} if checkpoint else loaded.get_model_settings(task)
        check_option_names(model_settings | task_settings, "the recipe's setting ", model_type)
        config_overrides = options.pop("config_overrides", None) or {}
        check_option_names(options | config_overrides, "the argument --", model_type)

        # The trainer adds the config fields of the `model` section, since only it knows whether the model is new.
        suffix = "" if task == "pretraining" else f"-{task}"
        defaults = {"output_dir": f"runs/{loaded.name}{suffix}"} | split_settings(model_settings)[0] | task_settings
        arguments, config_values = split_settings(override_settings(defaults, options))
        arguments |= {"recipe": source, "task": task, "model_type": model_type}
        try:
            return cls(**arguments, config_overrides=config_values | config_overrides)
        except (ValueError, TypeError) as error:
            raise UsageError(str(error)) from None


ARGUMENT_NAMES = frozenset(item.name for item in fields(MapvlTrainingArguments) if item.init)


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the fields of `MapvlTrainingArguments`, and the others, which are config fields."""
    arguments = {name: value for name, value in settings.items() if name in ARGUMENT_NAMES}
    return arguments, {name: value for name, value in settings.items() if name not in arguments}


def override_settings(recipe_settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `options`. A run length or a batch size among them replaces the recipe's other way of stating it.

    A `lora_rank` among them unfreezes the towers that the recipe freezes, so that they get adapters.
    """
    settings = dict(recipe_settings)
    micro_batch_limit = math.inf
    if "num_train_epochs" in options:
        settings.pop("max_steps", None)
        settings.pop("min_steps", None)
    if options.get("per_device_train_batch_size") or options.get("gradient_accumulation_steps"):
        micro_batch_limit = settings.pop("global_batch_size", math.inf)
    frozen_towers = [tower for tower in TOWERS if tower in (settings.get("freeze") or ())]
    if options.get("lora_rank") and not settings.get("lora_rank"):
        settings["freeze"] = unfreeze_for_adapters(
            settings.get("freeze"), (settings | dict(options)).get("lora_targets")
        )
    if "learning_rate" in options:
        settings["lora_learning_rate"] = options["learning_rate"]
    merged = settings | dict(options)
    if merged.get("global_batch_size") and any(tower not in (merged["freeze"] or ()) for tower in frozen_towers):
        micro_batch_limit = min(micro_batch_limit, MAX_UNFROZEN_MICRO_BATCH_SIZE)
    if settings.get("per_device_train_batch_size"):
        settings["per_device_train_batch_size"] = min(settings["per_device_train_batch_size"], micro_batch_limit)
    return settings | dict(options)


def unfreeze_for_adapters(frozen_groups: Sequence[str] | str | None, lora_targets: Sequence[str] | None) -> list[str]:
    """Returns a recipe's `frozen_groups` without the `lora_targets`, which are by default the towers."""
    groups = [frozen_groups] if isinstance(frozen_groups, str) else frozen_groups or ()
    return [group for group in groups if group not in (lora_targets or TOWERS)]


def check_option_names(settings: Mapping[str, Any], description: str, model_type: str | None) -> None:
    """Raises `UsageError` for a name that is neither an argument nor a config field of `model_type` (of any if `None`).

    Args:
        description: the text that precedes the name in the message.
    """
    config_options = {name: config.get_option_names() for name, config in CONFIGS.items()}
    known = ARGUMENT_NAMES.union(*(config_options.values() if model_type is None else [config_options[model_type]]))
    for name in sorted(settings.keys() - known):
        if owners := [other for other, names in config_options.items() if name in names]:
            raise UsageError(f"{description}{name} belongs to {format_list(owners)}, and this model is {model_type}")
        similar = difflib.get_close_matches(name, known)
        raise UsageError(f"{description}{name} is unknown" + (f"; similar: {format_list(similar)}" if similar else ""))
