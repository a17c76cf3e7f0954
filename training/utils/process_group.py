"""Splits evaluation and feature caching across the processes of a distributed run."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    """This process's `rank` among `size` processes. The default is a single process, which never communicates.

    Every method is collective: all ranks call it with equal arguments, and get equal results. Tensors that are
    exchanged must be on the CPU.
    """

    rank: int = 0
    size: int = 1
    rank_by_key: dict[Hashable, int] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_default_group(cls) -> Self:
        """Returns all processes of `torch.distributed`, or a single process if that is not initialized."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    def gather_results[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Calls `function` on every rank, and returns the results in the order of the ranks.

        A `ValueError` or `OSError` on one rank, such as for an unreadable image, is raised on all of them.
        """
        if self.size == 1:
            return [function()]
        outcomes: list[Any] = [None] * self.size
        try:
            own_outcome: tuple[Result | None, Exception | None] = function(), None
        except (ValueError, OSError) as error:
            own_outcome = None, error
        dist.all_gather_object(outcomes, own_outcome)
        if errors := [error for _, error in (own_outcome, *outcomes) if error is not None]:
            raise errors[0]
        return [result for result, _ in outcomes]

    def broadcast_value[Value](self, value: Value) -> Value:
        """Returns the `value` of rank 0."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0)
        return values[0]

    def assign_ranks(self, keys: Iterable[Hashable]) -> Tensor:
        """Returns a rank for each key. New keys are distributed evenly, and a key keeps its rank in later calls."""
        if self.size == 1:
            return torch.zeros(len(list(keys)), dtype=torch.long)
        ranks = self.rank_by_key
        return torch.tensor([ranks.setdefault(key, len(ranks) % self.size) for key in keys], dtype=torch.long)

    def map_indices[Result](self, function: Callable[[Tensor], Result], ranks: Tensor) -> tuple[list[Result], Tensor]:
        """Calls `function` on the indices at which `ranks` equals this rank, unless there are none.

        Returns:
            The results of the ranks, and the permutation that restores the order of their concatenated rows.
        """
        indices = (ranks == self.rank).nonzero()[:, 0]
        results = self.gather_results(lambda: [function(indices)] if len(indices) else [])
        return [result for rank_results in results for result in rank_results], ranks.argsort(stable=True).argsort()

    def map_rows(self, function: Callable[[Tensor], Tensor], ranks: Tensor) -> Tensor:
        """Like `map_indices`, for a `function` that returns one row for each index. Returns all rows in order."""
        results, order = self.map_indices(function, ranks)
        return torch.cat(results)[order]

    def map_shards[Item, Result](
        self, function: Callable[[list[Item]], Iterable[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Splits `items` evenly, for a `function` that returns one result for each. Returns all results in order."""
        shards, order = self.map_indices(
            lambda indices: list(function([items[index] for index in indices.tolist()])),
            torch.arange(len(items)) % self.size,
        )
        results = [result for shard in shards for result in shard]
        return [results[index] for index in order.tolist()]
