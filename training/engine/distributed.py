"""Communication between the training processes that does not involve their devices."""

from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class HostGroup:
    """All training processes, connected by gloo. The default instance is a single process.

    Its operations do not wait for a device. A group orders its operations by call, so each thread needs its own.
    """

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def create(cls, world_size: int, timeout_seconds: float) -> HostGroup:
        """Creates a new group. Every process must call it."""
        if world_size == 1:
            return cls()
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))
        return cls(cast(dist.ProcessGroup, group), dist.get_rank(), world_size)

    def gather[Value](self, value: Value) -> list[Value]:
        """Returns every process's `value`, by rank."""
        values: list[object] = [value] * self.size
        if self.group:
            dist.all_gather_object(values, value, self.group)
        return cast(list[Value], values)

    def is_any_true(self, flag: bool) -> bool:
        """Whether any process passed true."""
        if not self.group:
            return flag
        count = torch.tensor(int(flag))
        dist.all_reduce(count, group=self.group)
        return bool(count)
