"""Resolves a trainer's `model` and arguments into its task, recipe, datasets and the arguments for `Trainer`."""

import copy
import math
import os
from dataclasses import MISSING, dataclass, fields
from typing import Any

from torch import nn
lazy from peft import PeftConfig

from mapvl.modeling import CONFIGS
from mapvl.training.arguments import (
    DEFAULT_MICRO_BATCH_SIZE,
    MAX_UNFROZEN_MICRO_BATCH_SIZE,
    MapvlTrainingArguments,
    check_option_names,
    split_settings,
    unfreeze_for_adapters,
)
from mapvl.training.data.default_dataset import resolve_checkpoint_datasets, resolve_recipe_datasets
from mapvl.training.data.sources import DatasetSource
from mapvl.training.engine import resuming
from mapvl.training.engine.adapters import build_lora_config, check_peft_config
from mapvl.training.engine.checkpoints import read_config
from mapvl.training.engine.hardware_settings import choose_mixed_precision
from mapvl.training.recipe import DEFAULT_RECIPE, Recipe
from mapvl.training.tasks import AnyTask, find_task
from mapvl.training.utils.errors import UsageError, format_list

type ModelSource = str | os.PathLike[str] | nn.Module | None


@dataclass(frozen=True)
class RunSpec:
    """What a run trains, as far as that is known before its data is read.

    Attributes:
        args: a copy of the user's arguments, with `model`, `task` and `model_type` filled in.
        loaded_model: the user's model object, which may be a PEFT model.
        initial_config: the config fields of the model that the run starts from, or an empty dict for a new model.
        config_values: the config fields that the recipe and the user set.
        peft_config: the adapters that the run adds, from the trainer's argument or from `lora_rank`.
    """

    args: MapvlTrainingArguments
    task: AnyTask
    recipe: Recipe
    loaded_model: nn.Module | None
    initial_config: dict[str, Any]
    config_values: dict[str, Any]
    peft_config: PeftConfig | None = None

    @classmethod
    def resolve(
        cls, model: ModelSource, requested: MapvlTrainingArguments, peft_config: PeftConfig | None = None
    ) -> RunSpec:
        """Checks that `model` and the `requested` arguments agree. `model` takes precedence over `requested.model`."""
        args = copy.copy(requested)
        loaded_model = model if isinstance(model, nn.Module) else None
        if loaded_model is not None:
            config = getattr(loaded_model, "config", None)
            if config is None or config.model_type not in CONFIGS:
                raise UsageError(f"model must be one of {format_list(CONFIGS)}, not a {type(loaded_model).__name__}")
            args.model, initial_config = config.name_or_path or type(loaded_model).__name__, config.to_dict()
        else:
            args.model = os.fspath(model) if isinstance(model, str | os.PathLike) else args.model
            initial_config = read_config(args.model) if args.model else {}

        recipe = Recipe.load(args.recipe or (initial_config.get("recipe") or {} if args.model else DEFAULT_RECIPE))
        model_type = recipe.resolve_model_type(initial_config.get("model_type"), args.model_type) or "map"
        args.task = args.task or initial_config.get("task") or "pretraining"
        task = find_task(model_type, args.task)
        model_arguments, model_config = split_settings(recipe.get_model_settings(task.name))
        if args.model and not requested.model:  # `from_recipe` did not know that the `model` section is not needed.
            for item in fields(args):
                if item.name in model_arguments and getattr(args, item.name) == model_arguments[item.name]:
                    setattr(args, item.name, [] if item.default is MISSING else item.default)
        args.model_type = model_type
        config_values = ({} if args.model else model_config) | (args.config_overrides or {})
        check_option_names(config_values, "the argument --", args.model_type)

        if args.model and (args.image_tower or args.text_tower or args.dual_encoder):
            raise UsageError("--model has its own towers; omit --image_tower, --text_tower and --dual_encoder")
        if args.dual_encoder and (args.image_tower or args.text_tower or args.model_type != "map"):
            raise UsageError("--dual_encoder provides both towers of a MAP; omit other towers and other model types")
        if args.hypothesis_template and (model_type, task.name) != ("map", "classification"):
            raise UsageError(f"--hypothesis_template is for map's classification, not {model_type}'s {task.name}")
        if args.never_worse and not task.pair_sampler_class:
            raise UsageError(f"--never_worse is for pre-training and retrieval, not {task.name}")
        if peft_config is not None:
            apply_peft_config(args, peft_config, recipe.get_task_settings(task.name).get("freeze"))
        elif args.lora_rank:
            peft_config = build_lora_config(args.lora_rank)
        if hasattr(loaded_model, "peft_config"):
            if peft_config:
                raise UsageError("the model already has adapters; omit lora_rank and peft_config, or merge them first")
            args.save_adapter, args.lora_learning_rate = True, None
        elif args.save_adapter and not (peft_config and args.model):
            raise UsageError("--save_adapter needs --lora_rank, and a --model to load the adapter into")
        return cls(args, task, recipe, loaded_model, initial_config, config_values, peft_config)


def apply_peft_config(args: MapvlTrainingArguments, peft_config: PeftConfig, recipe_freeze: list[str] | None) -> None:
    """Checks `peft_config`, and unfreezes the recipe's towers in `args`, as `from_recipe` does for `lora_rank`."""
    check_peft_config(peft_config)
    if args.lora_rank:
        raise UsageError(f"pass either peft_config or lora_rank={args.lora_rank}, not both")
    if args.freeze == recipe_freeze and not getattr(peft_config, "target_modules", None):
        args.freeze = unfreeze_for_adapters(args.freeze, args.lora_targets)
    if args.global_batch_size and args.per_device_train_batch_size and recipe_freeze:
        args.per_device_train_batch_size = min(args.per_device_train_batch_size, MAX_UNFROZEN_MICRO_BATCH_SIZE)


def resolve_training_sources(
    spec: RunSpec, train_dataset: DatasetSource | list[DatasetSource] | None, has_eval_dataset: bool
) -> list[DatasetSource]:
    """Returns the datasets to train on. There are none if a trainer has only a model and an `eval_dataset`."""
    if train_dataset is not None:
        return train_dataset if isinstance(train_dataset, list) else [train_dataset]
    args = spec.args
    if args.dataset or (args.model and has_eval_dataset):
        return [*args.dataset]
    if spec.loaded_model is not None:
        raise UsageError("pass train_dataset, or eval_dataset to only evaluate")
    if args.model:
        return [*resolve_checkpoint_datasets(args.dataset, args.model)]
    return [*resolve_recipe_datasets(args.dataset, spec.recipe, spec.task.name == "pretraining")]


def resolve_trainer_arguments(requested: MapvlTrainingArguments, num_rows: int | None) -> MapvlTrainingArguments:
    """Returns a copy for `Trainer`, without the options that mapvl implements itself.

    Args:
        num_rows: the rows in an epoch, if there is training data of a known length.
    """
    args = copy.copy(requested)
    args.global_batch_size, args.gradient_accumulation_steps = requested.examples_per_step, 1
    if args.max_steps <= 0 and num_rows:
        args.max_steps = math.ceil(args.num_train_epochs * num_rows / args.examples_per_step)
        if args.max_steps <= 0:
            raise UsageError(f"--num_train_epochs must be above 0, not {args.num_train_epochs}")
        args.max_steps = max(args.max_steps, args.min_steps)
    recorded = {} if args.overwrite else resuming.read_earlier_run(args).get(resuming.HARDWARE_KEY, {})
    args.mixed_precision = choose_mixed_precision(requested, recorded.get("mixed_precision"))
    args.bf16 = args.mixed_precision == "bf16"
    args.per_device_train_batch_size = args.per_device_train_batch_size or DEFAULT_MICRO_BATCH_SIZE
    args.dataloader_num_workers = args.dataloader_num_workers or 0
    args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
    args.push_to_hub = False  # `Trainer` would upload the step checkpoints too.
    args.auto_find_batch_size = False  # It would restart the run with a smaller global batch.
    args.ignore_data_skip = True  # The loader starts at the right step.
    args.logging_nan_inf_filter = False  # It makes the host wait for the device.
    args.ddp_find_unused_parameters = bool(args.ddp_find_unused_parameters)
    args.ddp_broadcast_buffers = bool(args.ddp_broadcast_buffers)  # The models' buffers are constants.
    return args
