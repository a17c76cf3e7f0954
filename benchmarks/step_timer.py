"""A `Trainer` callback that times steady-state optimizer steps, and then ends the run."""

import sys
import time
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dynamo.utils import counters as compiler_counters
from torch.profiler import ProfilerActivity, profile
from transformers import TrainerCallback

from benchmarks.measurement import ON_GPU
from mapvl import MapvlTrainer
from mapvl.training.engine.hardware_settings import HardwareSettings
from mapvl.training.engine.throughput import Workload

PROFILE_ROW_COUNT = 40


class StepRecord(NamedTuple):
    """The state at the end of a step. The last two fields change only while the run is still adapting."""

    time: float
    workload: Workload
    settings: HardwareSettings
    compiled_graph_count: int


class TimingFinished(Exception):
    """Leaves `Trainer.train` before its final save and evaluation."""


class StepTimer(TrainerCallback):
    """Times at least `min_steps` steps and `min_seconds`, and then raises `TimingFinished`.

    Warm-up restarts after each step that compiled a graph or changed the micro-batch size. It lasts at least one more
    step and `warmup_seconds`. Batches that were prefetched during compilation can still hide a slow loader from a few
    steps, so the loader is then timed alone, as `loader_rate`.

    Args:
        with_profile: run one more step in the profiler, and print its most expensive kernels to standard error.
    """

    def __init__(
        self,
        trainer: MapvlTrainer,
        warmup_seconds: float,
        min_steps: int,
        min_seconds: float,
        with_profile: bool = False,
    ) -> None:
        self.trainer, self.with_profile = trainer, with_profile
        self.warmup_seconds, self.min_steps, self.min_seconds = warmup_seconds, min_steps, min_seconds
        self.warmup_start: StepRecord | None = None
        self.timed_records: list[StepRecord] = []
        self.profiler: profile | None = None
        self.loader_rate = 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        if self.profiler is not None:
            self.profiler.stop()
            sort_key = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
            table = self.profiler.key_averages().table(sort_key, PROFILE_ROW_COUNT, max_name_column_width=90)
            print(table, file=sys.stderr, flush=True)
            self.finish()

        assert self.trainer.loop is not None
        graph_count = compiler_counters["stats"]["unique_graphs"]
        record = StepRecord(time.perf_counter(), self.trainer.workload, self.trainer.loop.settings, graph_count)
        if self.warmup_start is None or record[2:] != self.warmup_start[2:]:
            self.warmup_start, self.timed_records = record, []
        elif record.time - self.warmup_start.time >= self.warmup_seconds:
            self.timed_records.append(record)
        if len(self.timed_records) <= self.min_steps or record.time - self.timed_records[0].time < self.min_seconds:
            return
        if not self.with_profile:
            self.finish()
        self.profiler = profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU])
        self.profiler.start()

    def finish(self) -> NoReturn:
        self.measure_loader_rate(self.warmup_seconds / 2)  # This empties the prefetch queues.
        self.loader_rate = self.measure_loader_rate(self.warmup_seconds)
        raise TimingFinished

    def measure_loader_rate(self, min_seconds: float) -> float:
        """Fetches and discards whole steps for at least `min_seconds`. Returns the examples a second."""
        start_time, example_count = time.perf_counter(), 0
        for batch in self.trainer.get_train_dataloader():
            example_count += batch.num_examples
            if (seconds := time.perf_counter() - start_time) >= min_seconds:
                break
        return example_count / seconds
