"""The entries that `MapvlTrainer` adds to each training log: the loss terms and the speed."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import TrainerCallback

from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.grad_cache import Losses


@dataclass(frozen=True)
class Workload:
    """Cumulative figures of a training run. FLOPs are those of all processes.

    Attributes:
        model_flops: of the forward and backward passes.
        flops: those, and the additional forward pass of gradient caching.
        step_seconds: the time in optimizer steps, which excludes evaluation, saving and `data_wait_seconds`.
    """

    num_examples: int = 0
    model_flops: float = 0.0
    flops: float = 0.0
    step_seconds: float = 0.0
    data_wait_seconds: float = 0.0

    def compute_rates(self, earlier: Workload, world_size: int) -> dict[str, float]:
        """Returns the log entries for the interval since `earlier`."""
        wait_seconds = self.data_wait_seconds - earlier.data_wait_seconds
        if not (seconds := self.step_seconds - earlier.step_seconds + wait_seconds):
            return {}
        return {
            "examples_per_second": (self.num_examples - earlier.num_examples) / seconds,
            "tflops_per_device": (self.flops - earlier.flops) / seconds / world_size / 1e12,
            "model_tflops_per_device": (self.model_flops - earlier.model_flops) / seconds / world_size / 1e12,
            "data_wait_share": wait_seconds / seconds,
        }


@dataclass(eq=False)
class TrainingMeter(TrainerCallback):
    """Adds up the `workload` of one call of `train()`, and collects the losses since the last log."""

    host_group: HostGroup
    workload: Workload = field(default_factory=Workload)
    logged_workload: Workload = field(default_factory=Workload)
    recent_losses: list[Losses] = field(default_factory=list)
    step_start_time: float = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_start_time = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = time.perf_counter() - self.step_start_time
        self.workload = replace(self.workload, step_seconds=self.workload.step_seconds + seconds)

    def record_step(
        self, losses: Losses, num_examples: int, model_flops: float, flops: float, total_wait_seconds: float
    ) -> None:
        self.recent_losses.append(losses)
        self.workload = replace(
            self.workload,
            num_examples=self.workload.num_examples + num_examples,
            model_flops=self.workload.model_flops + model_flops,
            flops=self.workload.flops + flops,
            data_wait_seconds=total_wait_seconds,
        )

    def finish_interval(self) -> dict[str, float]:
        """Returns the mean losses and the speed since the last call. Every process must call it."""
        logs = average_losses(self.recent_losses, self.host_group)
        logs |= self.workload.compute_rates(self.logged_workload, self.host_group.size)
        self.recent_losses, self.logged_workload = [], self.workload
        return logs


def average_losses(steps: list[Losses], host_group: HostGroup) -> dict[str, float]:
    """Returns the mean of each loss over the processes, and over the `steps` in which the loss was finite."""
    tensors = [value for losses in steps for value in losses.values()]
    values = iter(torch.stack(tensors).tolist() if tensors else [])
    local_steps = [{name: next(values) for name in losses} for losses in steps]
    gathered = zip(*host_group.gather(local_steps), strict=True)
    finite_steps = [ranks for ranks in gathered if all(math.isfinite(losses.get("loss", 0)) for losses in ranks)]
    totals = Counter[str]()
    for ranks in finite_steps:
        for losses in ranks:
            totals.update(losses)
    averages = {name: total / len(finite_steps) / host_group.size for name, total in totals.items()}
    return averages if finite_steps else {"loss": math.nan}
