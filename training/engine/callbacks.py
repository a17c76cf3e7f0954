"""The callbacks that `MapvlTrainer` adds to the training loop."""

import logging
import signal
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.fault_tolerance import NonFiniteStepTracker

logger = logging.getLogger("mapvl")


@dataclass(eq=False)
class ParameterClampCallback(TrainerCallback):
    """Moves the temperature back into its range after each optimizer step."""

    model: MapvlPreTrainedModel

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.model.clamp_parameters()


@dataclass(eq=False)
class NonFiniteGradientCallback(TrainerCallback):
    """Discards a gradient that is not finite, so that the optimizer changes nothing.

    It is the only point of a step at which the host waits for the device. In fp16 the gradient scaler skips the step,
    and an overflow counts as a failure only once the scale cannot fall further.
    """

    accelerator: Accelerator
    host_group: HostGroup
    tracker: NonFiniteStepTracker = field(default_factory=NonFiniteStepTracker)

    def on_pre_optimizer_step(
        self, _: MapvlTrainingArguments, state: TrainerState, *__: Any, optimizer: torch.optim.Optimizer, **___: Any
    ) -> None:
        gradients = [item.grad for group in optimizer.param_groups for item in group["params"] if item.grad is not None]
        shards = [gradient.to_local() if hasattr(gradient, "to_local") else gradient for gradient in gradients]
        is_finite = not self.host_group.is_any_true(not torch.nn.utils.get_total_norm(shards).isfinite())
        scaler = self.accelerator.scaler
        if not is_finite and scaler is None:
            optimizer.zero_grad()
        if scaler is None or is_finite or scaler.get_scale() <= 1:
            self.tracker.record(state.global_step + 1, is_finite)


@dataclass(eq=False)
class EpochCallback(TrainerCallback):
    """Sets `state.epoch`, and applies the strategies named `epoch`. To `Trainer`, the whole run is one epoch.

    Attributes:
        num_rows: the rows in an epoch, or `None` for a stream, whose length is unknown.
    """

    num_rows: int | None

    def on_step_end(self, args: MapvlTrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self.num_rows:
            return
        num_examples = state.global_step * args.examples_per_step
        state.epoch = num_examples / self.num_rows
        # After the last step, `Trainer` applies the strategies itself.
        if num_examples % self.num_rows < args.examples_per_step and state.global_step < state.max_steps:
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and state.epoch >= args.eval_delay
            control.should_save |= args.save_strategy == "epoch"


@dataclass(eq=False)
class TerminationCallback(TrainerCallback):
    """Saves the current step and exits on all processes, once one of them has `received` SIGTERM."""

    received: threading.Event
    host_group: HostGroup
    is_terminating: bool = False

    def on_step_end(self, _: MapvlTrainingArguments, __: TrainerState, control: TrainerControl, **___: Any) -> None:
        self.is_terminating = self.host_group.is_any_true(self.received.is_set())
        if self.is_terminating:
            control.should_save, control.should_evaluate = True, False

    def on_save(self, _: MapvlTrainingArguments, state: TrainerState, *__: Any, **___: Any) -> None:
        if self.is_terminating:
            logger.warning(f"terminated after saving step {state.global_step}; repeat the command to resume")
            raise SystemExit(128 + signal.SIGTERM)
