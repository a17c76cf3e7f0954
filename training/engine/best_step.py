"""`--keep_best_step`: ends a run with the weights of the step that scored best on the model-selection split."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState

from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.tasks.base import SelectionScore
from mapvl.training.utils.errors import UsageError

logger = logging.getLogger("mapvl")

BEST_STEP_NAME = "best_step.safetensors"
MIN_SELECTION_ROWS = 20
DEFAULT_CANDIDATE_COUNT = 10
# By default a run trains on at least this many examples for each row that it scores.
MIN_EXAMPLES_PER_SCORED_ROW = 4


@dataclass(frozen=True)
class Candidate:
    """The trainable parameters after `step` optimizer steps, on the CPU, and their score."""

    step: int
    score: float
    weights: dict[str, Tensor]

    def save(self, path: Path) -> None:
        save_file(self.weights, path, {"step": str(self.step), "score": repr(self.score)})

    @classmethod
    def load(cls, path: Path) -> Candidate:
        try:
            with safe_open(path, "pt") as file:
                # The copies do not map the file, which is deleted when a newer checkpoint replaces it.
                weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                return cls(int(file.metadata()["step"]), float(file.metadata()["score"]), weights)
        except SafetensorError as error:
            raise UsageError(f"{path} is damaged; delete it to resume without that step: {error}") from None


@dataclass(eq=False)
class BestStepCallback(TrainerCallback):
    """Scores the model every `interval` steps, and keeps the best candidate. Every process must run it.

    Attributes:
        compute_score: returns the same score on every process, or `None` if the task has no metric to select by.
        full_model_context: makes `model` usable between two steps.
    """

    model: nn.Module
    interval: int
    compute_score: Callable[[], SelectionScore | None]
    full_model_context: Callable[[], AbstractContextManager[None]]
    best: Candidate | None = None

    def on_step_end(self, _: MapvlTrainingArguments, state: TrainerState, *__: Any, **___: Any) -> None:
        if state.global_step % self.interval or state.global_step >= state.max_steps:
            return
        with self.full_model_context():
            if (score := self.compute_score()) is None:
                return
            logger.info(f"step {state.global_step} scores {score.value:.2f} on the model-selection split")
            if self.best is None or score.value >= self.best.score:
                self.best = Candidate(state.global_step, score.value, copy_trainable_weights(self.model))

    def save_candidate(self, checkpoint: Path) -> None:
        if self.best:
            self.best.save(checkpoint / BEST_STEP_NAME)

    def load_candidate(self, checkpoint: Path) -> None:
        if (path := checkpoint / BEST_STEP_NAME).is_file():
            self.best = Candidate.load(path)

    @torch.no_grad()
    def restore_best_step(self, last_step: int) -> int:
        """Returns the step whose weights `model` has afterwards. Call it after the last step.

        The best of several noisy scores is too high, so it must lead the last step's by more than a standard error.
        """
        best, self.best = self.best, None
        if best is None or (last_score := self.compute_score()) is None:
            return last_step
        is_better = best.score > last_score.value + last_score.standard_error
        logger.info(
            f"keeping step {best.step if is_better else last_step}: on the model-selection split, step {best.step} "
            f"scores {best.score:.2f} and the last step {last_score.value:.2f} ± {last_score.standard_error:.2f}"
        )
        for name, weight in best.weights.items() if is_better else ():
            self.model.get_parameter(name).copy_(weight)
        return best.step if is_better else last_step


def choose_selection_interval(args: MapvlTrainingArguments, row_count: int) -> int | None:
    """Returns the steps between two candidates, or `None` for no selection. `row_count` is the split's size."""
    if not args.keep_best_step or args.load_best_model_at_end:
        return None
    if row_count < MIN_SELECTION_ROWS:
        logger.info(
            f"keeping the last step: --keep_best_step needs {MIN_SELECTION_ROWS} rows in the model-selection split, "
            f"which has {row_count}; see --held_back_share"
        )
        return None
    min_interval = MIN_EXAMPLES_PER_SCORED_ROW * row_count / args.examples_per_step
    return args.selection_steps or math.ceil(max(args.max_steps / DEFAULT_CANDIDATE_COUNT, min_interval))


def copy_trainable_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns contiguous copies on the CPU, by name."""
    return {
        name: weight.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
