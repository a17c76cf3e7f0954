"""Decides from the output directory whether a run starts, resumes or raises an error."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from mapvl.modeling import CONFIGS
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.data_preparation import TrainingData
from mapvl.training.engine.output_directory import (
    MARKER_NAME,
    check_ownership,
    list_step_directories,
    lock_output_directory,
    read_json_object,
    read_marker,
    remove_step_directory,
    remove_temporary_files,
    write_json_atomically,
)
from mapvl.training.utils.errors import UsageError, format_list

logger = logging.getLogger("mapvl")

# Each `checkpoint-N` holds the description of its run under this name.
RUN_DESCRIPTION_NAME = "run.json"
# This key of the marker is true once the checkpoint at the top of the output directory is the run's own.
FINAL_SAVE_KEY = "final_save_started"
# This key holds the run's `HardwareSettings`, which are reused on resuming and not compared.
HARDWARE_KEY = "hardware"
# Patterns of the options that may change when a run resumes. Every other option is compared.
HARMLESS_ARGUMENTS = (
    # Logging, evaluation, saving and publishing
    *("logging_*", "log_*", "disable_tqdm", "report_to", "run_name", "project", "trackio_*", "debug"),
    *("skip_memory_metrics", "eval_*", "do_eval", "per_device_eval_batch_size", "listed_answers", "save_*"),
    *("output_dir", "overwrite", "resume_from_checkpoint", "push_to_hub", "hub_*", "public", "card_examples"),
    # Hardware, speed and memory
    *("use_cpu", "local_rank", "ddp_*", "dataloader_*", "accelerator_config", "parallelism_config", "fsdp_config"),
    *("activation_checkpointing*", "gradient_checkpointing*", "torch_compile*", "torch_empty_cache_steps"),
    *("feature_cache_dir", "max_bad_share"),
    # Their effect is compared instead: the config's fields, the data, `max_steps` and `DERIVED_ARGUMENTS`.
    *("recipe", "config_overrides", "dataset", "image_dir", "num_train_epochs", "min_steps", "shuffle_buffer"),
    *("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"),
)
DERIVED_ARGUMENTS = ("examples_per_step", "mixed_precision")
COMPARED_ARGUMENTS = {
    item.name
    for item in fields(MapvlTrainingArguments)
    if item.init and not any(fnmatchcase(item.name, pattern) for pattern in HARMLESS_ARGUMENTS)
} | {*DERIVED_ARGUMENTS}


def check_output_dir(args: MapvlTrainingArguments) -> None:
    """Raises `UsageError` for every conflict that is known before the data is read."""
    directory = Path(args.output_dir)
    check_ownership(directory)
    marker, step_directories = read_marker(directory), list_step_directories(directory)
    if args.model and Path(args.model).resolve() in [path.resolve() for path in step_directories]:
        raise UsageError(
            f"--model {args.model} is a training checkpoint in --output_dir {directory}, and a new run there would "
            "delete it; choose another --output_dir, or copy the checkpoint out first"
        )
    if (directory / CONFIG_NAME).exists() and not (args.overwrite or marker.get(FINAL_SAVE_KEY)):
        raise UsageError(
            f"{directory} already holds a finished checkpoint; pass --overwrite, or choose another --output_dir"
        )


def describe_run(args: MapvlTrainingArguments, config_values: dict[str, Any], data: TrainingData) -> dict[str, Any]:
    """Returns what determines a run's weights, as JSON values. A stream is identified by its shards and first rows."""
    digest = hashlib.sha256("\n".join(data.shard_names).encode())
    for example in data.splits.train:
        media_digests = [media_file.digest for media_file in example.media_files]
        digest.update(repr((media_digests, example.text, example.answers)).encode())
    run = {name: getattr(args, name) for name in sorted(COMPARED_ARGUMENTS)} | config_values
    return json.loads(json.dumps(run | {"data": digest.hexdigest()}, default=str))


def list_changed_settings(earlier_run: dict[str, Any], run: dict[str, Any]) -> list[str]:
    """Returns the names whose values differ.

    An argument that `earlier_run` does not record is not compared, since another version wrote that description. A
    config field that only one run sets is compared with its default.
    """
    config_fields = fields(CONFIGS[run["model_type"]])
    defaults = {item.name: item.default for item in config_fields if not run["model"]}
    names = (earlier_run.keys() | (run.keys() - COMPARED_ARGUMENTS)) - {FINAL_SAVE_KEY, HARDWARE_KEY}
    return sorted(
        name for name in names if earlier_run.get(name, defaults.get(name)) != run.get(name, defaults.get(name))
    )


def read_earlier_run(args: MapvlTrainingArguments) -> dict[str, Any]:
    """Returns the description of the run that `args` would resume if its settings are equal, or an empty dict."""
    directory, requested = Path(args.output_dir), args.resume_from_checkpoint
    if not requested:
        return read_marker(directory)
    candidates = list_complete_checkpoints(directory) if requested.lower() == "true" else [Path(requested)]
    return read_run_description(candidates[-1]) if candidates else {}


def read_run_description(checkpoint: Path) -> dict[str, Any]:
    """Version 0.1.0 wrote the description only beside its checkpoints."""
    return read_json_object(checkpoint / RUN_DESCRIPTION_NAME) or read_marker(checkpoint.parent)


def find_resume_checkpoint(args: MapvlTrainingArguments, run: dict[str, Any]) -> str | None:
    """Returns the requested checkpoint, or the newest complete one of an unfinished run with equal settings."""
    directory, requested = Path(args.output_dir), args.resume_from_checkpoint
    marker, saved = read_marker(directory), list_complete_checkpoints(directory)
    checkpoint = None
    if requested:
        if requested.lower() == "true" and not saved:
            raise UsageError(f"{directory} holds no checkpoint to resume from")
        checkpoint = saved[-1] if requested.lower() == "true" else Path(requested)
        if not is_checkpoint_complete(checkpoint):
            raise UsageError(f"{requested} is not a complete training checkpoint; found {format_list(saved)}")
        check_same_settings(checkpoint, run)

    changed = list_changed_settings(marker, run)
    if marker and not changed:
        checkpoint = checkpoint or (saved[-1] if saved else None)
    elif not args.overwrite and (list_stale_checkpoints(directory, checkpoint) or (directory / CONFIG_NAME).exists()):
        if marker:
            raise UsageError(
                f"{directory} holds an unfinished run that differs in {format_list(changed)}; "
                "repeat its command to resume it, or pass --overwrite to start again"
            )
        raise UsageError(
            f"{directory} already holds training checkpoints; pass --overwrite, or choose another --output_dir"
        )
    return str(checkpoint) if checkpoint else None


def check_same_settings(checkpoint: Path, run: dict[str, Any]) -> None:
    """`max_steps` may differ, so that `--resume_from_checkpoint` can extend a run."""
    earlier_run = read_run_description(checkpoint)
    if earlier_run and (changed := [name for name in list_changed_settings(earlier_run, run) if name != "max_steps"]):
        raise UsageError(
            f"{checkpoint} is from a run that differs in {format_list(changed)}; "
            "repeat that run's options, or start a new run from its weights with --model"
        )


def list_stale_checkpoints(directory: Path, resume_from: Path | str | None) -> list[Path]:
    return [path for path in list_step_directories(directory) if not (resume_from and path.samefile(resume_from))]


def mark_run_started(directory: Path, run: dict[str, Any], resume_from: str | None) -> None:
    remove_temporary_files(directory)
    if resume_from:
        logger.info(f"resuming from {resume_from}")
    marker = read_marker(directory)
    if marker and not list_changed_settings(marker, run):
        run = marker | run
    else:  # An earlier run's step checkpoints must not be resumed. Its final weights stay until they are replaced.
        for path in list_stale_checkpoints(directory, resume_from):
            remove_step_directory(path)
    write_json_atomically(directory / MARKER_NAME, run)


def update_marker(directory: Path, values: dict[str, Any]) -> None:
    write_json_atomically(directory / MARKER_NAME, read_marker(directory) | values)


def mark_final_save_started(directory: Path) -> None:
    """From here on, repeating the command may replace the checkpoint in `directory` without `--overwrite`."""
    update_marker(directory, {FINAL_SAVE_KEY: True})


def mark_run_finished(directory: Path) -> None:
    (directory / MARKER_NAME).unlink(missing_ok=True)


def list_complete_checkpoints(directory: Path) -> list[Path]:
    return [path for path in list_step_directories(directory) if is_checkpoint_complete(path)]


def get_checkpoint_step(checkpoint: str | None) -> int:
    return int(read_json_object(Path(checkpoint, TRAINER_STATE_NAME))["global_step"]) if checkpoint else 0


def is_checkpoint_complete(checkpoint: Path) -> bool:
    """Whether it has the trainer's state, which is written last and which a partial copy may lack."""
    return "global_step" in read_json_object(checkpoint / TRAINER_STATE_NAME)


@contextmanager
def lock_for_run(args: MapvlTrainingArguments) -> Iterator[None]:
    """Locks and checks the output directory. The process that saves holds the lock for all."""
    with lock_output_directory(Path(args.output_dir)) if args.should_save else nullcontext():
        check_output_dir(args)
        yield
