"""Lets all processes abandon a step together when one of them runs out of memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from accelerate.utils.memory import should_reduce_batch_size

from mapvl.training.engine.distributed import HostGroup
from mapvl.training.utils.errors import UsageError


class PeerOutOfMemoryError(Exception):
    """Another process ran out of memory in this step."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)


@dataclass(frozen=True)
class OutOfMemoryGuard:
    """The processes exchange a flag before each collective operation on their devices.

    A process that ran out of memory sends its flag once, at whichever of those points the others reach next.
    """

    host_group: HostGroup

    def attempt[Result](self, function: Callable[[], Result]) -> Result | None:
        """Returns `function`'s result, or `None` on every process if one of them ran out of memory.

        With several processes, `function` must end with a `collective_section`.
        """
        try:
            return function()
        except PeerOutOfMemoryError:
            return None
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.host_group.is_any_true(True)
            return None

    @contextmanager
    def collective_section(self) -> Iterator[None]:
        """Encloses code in which the devices communicate, which a single process therefore cannot abandon."""
        if self.host_group.is_any_true(False):
            raise PeerOutOfMemoryError
        try:
            yield
        except RuntimeError as error:
            if self.host_group.size == 1 or not is_out_of_memory(error):
                raise
            raise UsageError(
                "out of memory while the processes were exchanging gradients or weights; repeat the command with "
                "--global_batch_size and a smaller --per_device_train_batch_size to resume"
            ) from error
