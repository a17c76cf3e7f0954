"""The settings that affect only speed and memory, and their defaults for the hardware at hand."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.utils.hardware import has_native_bf16

MAX_WORKERS = 16
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
# Compiling takes a few minutes. This much work takes a current GPU about a quarter of an hour.
MIN_FLOPS_TO_COMPILE = 2e17
# The rest covers fragmentation and the error of the estimate. On a CPU, an excess kills the process.
USABLE_MEMORY_RATIO = {"device": 0.85, "host": 0.4}
MAX_RESIDENT_INPUT_RATIO = 0.1


@dataclass(frozen=True)
class HardwareSettings:
    """The values that a run uses. Its checkpoints record them, and resuming reuses those that are not overridden.

    Attributes:
        micro_batch_size: the current one, which is halved when memory runs out.
        requested_micro_batch_size: the value of `per_device_train_batch_size`.
    """

    mixed_precision: str
    micro_batch_size: int
    requested_micro_batch_size: int | None
    num_workers: int
    compile_layers: bool

    def format_summary(self, args: MapvlTrainingArguments) -> str:
        device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type
        precision = "fp32" if self.mixed_precision == "no" else self.mixed_precision
        return (
            f"hardware: {args.world_size} x {device}, {precision}, micro-batch size {self.micro_batch_size}, "
            f"{self.num_workers} loader workers, {'pinned' if uses_pinned_memory(args) else 'pageable'} memory, "
            f"optimizer {args.optim.value}, {'compiled' if self.compile_layers else 'eager'} layers"
        )


def choose_mixed_precision(args: MapvlTrainingArguments, recorded: str | None) -> str:
    """Returns `no`, `fp16` or `bf16`. An option takes precedence, then the launcher, then the `recorded` value.

    `accelerate launch` also passes `no` if it was not configured, so that value is not a request.
    """
    if args.fp16 or args.bf16:
        return args.mixed_precision
    if args.mixed_precision == "fp16" or args.bf16 is False:
        return "fp16" if args.mixed_precision == "fp16" else "no"
    if args.mixed_precision != "no":
        return args.mixed_precision
    return recorded or ("bf16" if args.device.type != "cpu" and has_native_bf16(args.device) else "no")


def get_local_world_size() -> int:
    """Returns the number of training processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def count_usable_cores() -> int:
    """Returns the cores that this process may run on, limited by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota_path = Path("/sys/fs/cgroup/cpu.max")
    quota, period = quota_path.read_text().split() if quota_path.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def choose_num_workers(device: torch.device, num_cores: int, local_world_size: int) -> int:
    """Leaves each process two cores for its own threads. On a CPU the model uses all cores, so there is no worker."""
    return 0 if device.type == "cpu" else max(1, min(MAX_WORKERS, num_cores // local_world_size - 2))


def uses_pinned_memory(args: MapvlTrainingArguments) -> bool:
    return args.dataloader_pin_memory and has_device_memory(args.device)


def has_device_memory(device: torch.device) -> bool:
    """Whether `device` has its own memory, with an allocator that reports its peak."""
    return device.type in ("cuda", "xpu")


def choose_prefetch_factor(
    args: MapvlTrainingArguments, num_workers: int, block_bytes: int, blocks_per_step: int
) -> int | None:
    """Returns how many blocks each worker may hold in shared memory, or `None` if not even one fits.

    The main process holds the next step in addition, in pinned memory if it uses that and otherwise in shared memory.
    """
    if args.dataloader_prefetch_factor or not SHARED_MEMORY_DIRECTORY.is_dir():
        return args.dataloader_prefetch_factor or 2
    budget = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free / 2 / get_local_world_size()
    held_blocks = 1 if uses_pinned_memory(args) else 2 * blocks_per_step
    return next((count for count in (2, 1) if (count * num_workers + held_blocks) * block_bytes <= budget), None)


def get_available_bytes(device: torch.device) -> float:
    """Returns how much more memory this process can safely allocate on `device`."""
    if not has_device_memory(device):
        return USABLE_MEMORY_RATIO["host"] * psutil.virtual_memory().available / get_local_world_size()
    backend = torch.get_device_module(device)
    backend.empty_cache()
    return USABLE_MEMORY_RATIO["device"] * backend.mem_get_info(device)[0]


def get_max_resident_bytes(device: torch.device) -> int:
    """Returns the size up to which a step's inputs stay on `device` between the two passes of gradient caching."""
    if not has_device_memory(device):
        return 0
    return int(MAX_RESIDENT_INPUT_RATIO * torch.get_device_module(device).mem_get_info(device)[1])


def round_micro_batch_size(limit: int, examples_per_process: int) -> int:
    """Returns a size up to `limit`, preferably one that divides `examples_per_process`, so that shapes are equal."""
    limit = max(1, min(limit, examples_per_process))
    return next((size for size in range(limit, limit // 2, -1) if examples_per_process % size == 0), limit)
