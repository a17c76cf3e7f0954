"""The order of the training examples and their random numbers. Both depend only on the seed and a position."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from mapvl.training.data.examples import Example, MediaFile, get_unique_media
from mapvl.training.data.packed_examples import PackedExamples
from mapvl.training.utils.errors import UsageError


class DataRngStream(IntEnum):
    """The independent random streams of one example. The values are seeds; `ModelRngStream` uses those below 100."""

    MASK = 100
    PARTNER = 101
    AUGMENT = 102
    CAUSAL = 103
    ANSWER = 104


@dataclass(frozen=True)
class SeededExample:
    """An example at `position`, which is `step * global_batch_size` plus its index in the global batch."""

    example: Example
    position: int
    seed: int

    @property
    def key(self) -> int:
        """A 56-bit hash of `seed` and `position`, which seeds all random numbers of the example."""
        return int.from_bytes(hashlib.blake2b(f"{self.seed} {self.position}".encode(), digest_size=7).digest())

    def create_rng(self, stream: DataRngStream) -> np.random.Generator:
        return np.random.default_rng([stream, self.key])


@dataclass(frozen=True)
class BatchPartitioning:
    """Divides a global batch into `accumulation_steps` micro-batches on each of `world_size` processes."""

    global_batch_size: int
    accumulation_steps: int = 1
    world_size: int = 1
    rank: int = 0

    def get_positions(self, micro_batch_index: int) -> range:
        """Returns the positions in a micro-batch of this rank. Micro-batch sizes differ by at most one.

        `micro_batch_index` counts this rank's micro-batches from the start of the run.
        """
        step, accumulation_index = divmod(micro_batch_index, self.accumulation_steps)
        index, count = accumulation_index * self.world_size + self.rank, self.accumulation_steps * self.world_size
        offset, size = step * self.global_batch_size, self.global_batch_size
        return range(offset + index * size // count, offset + (index + 1) * size // count)


class WorkerInfo(NamedTuple):
    """A dataloader worker of one rank. It reads the micro-batches whose `index % num_workers` is `worker_id`."""

    partitioning: BatchPartitioning
    worker_id: int = 0
    num_workers: int = 1


class ExampleSource(Protocol):
    def iterate_micro_batches(self, worker_info: WorkerInfo, micro_batch_indices: range) -> Iterator[list[Example]]:
        """Yields the examples of each of the worker's `micro_batch_indices`."""


class EpochSampler:
    """Concatenated epochs of `rows`, each shuffled anew. A position gives the same example under any partitioning.

    Args:
        image_group_size: up to this many rows of one image are consecutive, so that a batch encodes it once for them.
    """

    def __init__(self, rows: Sequence[Example], seed: int, image_group_size: int = 1) -> None:
        self.rows, self.seed, self.image_group_size = PackedExamples(rows), seed, image_group_size
        index_by_media: dict[tuple[MediaFile, ...], int] = {}
        grouped_rows = rows if image_group_size > 1 else ()
        self.image_indices = np.array(
            [index_by_media.setdefault(row.media_files, len(index_by_media)) for row in grouped_rows]
        )
        self.latest_epoch: tuple[int, np.ndarray] | None = None

    def __getitem__(self, position: int) -> Example:
        epoch, index = divmod(position, len(self.rows))
        if (latest := self.latest_epoch) is None or latest[0] != epoch:
            latest = self.latest_epoch = epoch, self.shuffle_rows(epoch)
        return self.rows[latest[1][index]]

    def shuffle_rows(self, epoch: int) -> np.ndarray:
        """Returns the order of the rows. Each image's rows are divided at random into groups of nearly equal size."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.rows))
        if self.image_group_size == 1:
            return order
        order = order[self.image_indices[order].argsort(stable=True)]
        images = self.image_indices[order]
        group_counts = -(-np.bincount(images) // self.image_group_size)
        groups = (group_counts.cumsum() - group_counts)[images] + np.arange(len(order)) % group_counts[images]
        return order[rng.permutation(group_counts.sum())[groups].argsort(stable=True)]

    def iterate_micro_batches(self, worker_info: WorkerInfo, micro_batch_indices: range) -> Iterator[list[Example]]:
        return (
            [self[position] for position in worker_info.partitioning.get_positions(micro_batch_index)]
            for micro_batch_index in micro_batch_indices
        )


def shuffle_example_images(examples: Sequence[Example]) -> list[Example]:
    """Replaces every image with a different one by a fixed permutation, for the shuffled-image baseline."""
    media_files = get_unique_media(examples)
    if len(media_files) < 2:
        raise UsageError("shuffling images requires at least two different images")
    cycle = [media_files[index] for index in np.random.default_rng(0).permutation(len(media_files))]
    replacements = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return [
        replace(example, media_files=tuple(replacements[media_file] for media_file in example.media_files))
        for example in examples
    ]
