"""Measures time, floating-point operations and activation memory."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import InitVar, dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


@dataclass
class BenchmarkResult:
    """One row. `ours` and `baseline` are costs, or with `is_rate` rates. A `ratio` above 1 favors mapvl."""

    name: str
    ours: float
    baseline: float
    unit: str
    note: str
    is_rate: InitVar[bool] = False
    ratio: float = field(init=False)

    def __post_init__(self, is_rate: bool) -> None:
        self.ratio = self.ours / self.baseline if is_rate else self.baseline / self.ours


def measure_seconds(*jobs: Callable[[], object], rounds: int = 3) -> list[float]:
    """Returns the median duration of each job. The jobs are interleaved, so that varying load affects all equally.

    The caller's check that the jobs agree is their warm-up. A GPU gets one more round, to select its bf16 kernels.
    """
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + ON_GPU):
        for job, job_times in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            if ON_GPU:
                torch.cuda.synchronize()
            job_times.append(time.perf_counter() - start)
    return [statistics.median(job_times[-rounds:]) for job_times in times]


@contextmanager
def count_operations() -> Iterator[FlopCounterMode]:
    # The counter has no formula for the CPU's fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        yield counter


def measure_activation_gigabytes(model: nn.Module, forward: Callable[[], Tensor]) -> float:
    """Returns the memory that autograd saves for the backward pass, excluding the weights."""
    saved_storages = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        saved_storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        forward()
    weight_addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in saved_storages.items() if address not in weight_addresses) / 1e9
