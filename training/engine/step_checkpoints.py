"""Saves a run's `checkpoint-N` directories atomically."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.engine.best_step import BestStepCallback
from mapvl.training.engine.checkpoints import staged_save, wrap_write_errors
from mapvl.training.engine.output_directory import (
    STAGING_NAME,
    install_step_directory,
    remove_old_checkpoints,
    write_json_atomically,
)
from mapvl.training.engine.resuming import RUN_DESCRIPTION_NAME


@contextmanager
def stage_step_checkpoint(
    args: MapvlTrainingArguments,
    state: TrainerState,
    run_description: dict[str, Any],
    best_step: BestStepCallback | None,
) -> Iterator[None]:
    """Completes and installs the step's directory, and removes older ones.

    In the block, every process writes its files to that directory under `STAGING_NAME`, and waits for the others.
    """
    directory = Path(args.output_dir, f"checkpoint-{state.global_step}")
    staging_directory = Path(args.output_dir, STAGING_NAME, directory.name)
    staging = staged_save(directory, staging_directory, install_step_directory)
    try:
        with staging if args.should_save else wrap_write_errors(directory):
            yield
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(directory)
            if args.should_save:
                if best_step:
                    best_step.save_candidate(staging_directory)
                state.save_to_json(staging_directory / TRAINER_STATE_NAME)
                write_json_atomically(staging_directory / RUN_DESCRIPTION_NAME, run_description)
    finally:
        with suppress(OSError):
            staging_directory.parent.rmdir()
    if args.should_save:
        remove_old_checkpoints(directory.parent, args.save_total_limit, [directory, state.best_model_checkpoint])
