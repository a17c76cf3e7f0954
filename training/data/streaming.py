"""Training from shards in constant memory: the assignment of shards to workers, shuffling, and held-out images."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from mapvl.processing import ImageError
from mapvl.training.data.examples import Example, list_media_instances, precompute_digests
from mapvl.training.data.leakage import collect_aliases
from mapvl.training.data.sampler import WorkerInfo
from mapvl.training.data.shards import Shard, Stripe
from mapvl.training.data.splits import (
    DatasetSplits,
    HoldoutRatios,
    get_missing_file_error,
    hash_to_unit_interval,
    is_reserved,
    resolve_training_splits,
    split_holdout,
)
from mapvl.training.utils.errors import UsageError

SAMPLE_ROWS = 10_000
ROWS_WITH_CONTENT = 100
MAX_VALIDATION_ROWS = 5000
ROWS_PER_HASH_BATCH = 1024
# With this many stripes for each reader, an uneven division of an epoch changes a reader's load by at most 1/8.
MIN_STRIPES_PER_READER = 8


@dataclass(frozen=True)
class StreamingSampler:
    """An infinite, shuffled stream of training examples.

    Attributes:
        shards: the training shards. They must contain at least one training example.
        splits: the splits whose rows are trained on.
        holdout_ratios: determines the held-out images, which are excluded.
        reserved: the public ids and digests of evaluation images, which are excluded.
        buffer_size: the number of rows in each reader's shuffle buffer.
        seed: determines the order.
    """

    shards: Sequence[Shard]
    splits: tuple[str, ...]
    holdout_ratios: HoldoutRatios
    reserved: frozenset[str]
    buffer_size: int
    seed: int

    def iterate_micro_batches(self, worker_info: WorkerInfo, micro_batch_indices: range) -> Iterator[list[Example]]:
        """Yields the examples of each of `micro_batch_indices`, after replaying the earlier ones without decoding.

        The order depends on the number of workers and on `worker_info.partitioning`, so a caller whose micro-batch
        size can change reads with a fixed partitioning and divides the results.
        """
        partitioning, worker_id, num_workers = worker_info
        rows = self.iterate_rows(partitioning.rank * num_workers + worker_id, partitioning.world_size * num_workers)
        for micro_batch_index in range(worker_id, micro_batch_indices.stop if micro_batch_indices else 0, num_workers):
            examples = list(islice(rows, len(partitioning.get_positions(micro_batch_index))))
            if micro_batch_index >= micro_batch_indices.start:
                yield examples

    def iterate_rows(self, reader_index: int, reader_count: int) -> Iterator[Example]:
        """Yields the examples of one reader, epoch after epoch. A reader is one dataloader worker of one rank.

        Images in local tar files are read only when they leave the shuffle buffer, once for hashing and decoding.
        """
        for epoch in count():
            rows = (
                example
                for shard, stripe in self.assign_stripes(epoch, reader_index, reader_count)
                for split, example in shard.read(stripe)
                if split in self.splits
            )
            rng = np.random.default_rng([self.seed, epoch, reader_index])
            yield from filter(self.is_for_training, map(load_content, shuffle_with_buffer(rows, self.buffer_size, rng)))

    def assign_stripes(self, epoch: int, reader_index: int, reader_count: int) -> Iterator[tuple[Shard, Stripe]]:
        """Yields the stripes that a reader reads in `epoch`. All readers together read each row once.

        The stripes of the shuffled shards are assigned round-robin, continuing from one epoch to the next. A shard is
        scanned once for each of its stripes, so it has only as many as balancing the readers requires.
        """
        shard_count = len(self.shards)
        stride = min(
            reader_count // math.gcd(shard_count, reader_count),
            math.ceil(MIN_STRIPES_PER_READER * reader_count / shard_count),
        )
        rng, stripe_count = np.random.default_rng([self.seed, epoch]), shard_count * stride
        # The offset varies a reader's stripe between epochs, since that stripe may be empty in a small shard.
        shard_order, offset = rng.permutation(shard_count).tolist(), int(rng.integers(stride))
        for index in range((reader_index - epoch * stripe_count) % reader_count, stripe_count, reader_count):
            yield self.shards[shard_order[index // stride]], Stripe((index + offset) % stride, stride)

    def is_for_training(self, example: Example) -> bool:
        """Whether `example` is neither held out nor reserved. An unreadable one passes, and is reported later."""
        if get_missing_file_error(media_file := example.media_file):
            return True
        selection_ratio, calibration_ratio = self.holdout_ratios
        is_held_out = not selection_ratio <= hash_to_unit_interval(media_file) < 1 - calibration_ratio
        return not is_held_out and self.reserved.isdisjoint(media_file.aliases)


def shuffle_with_buffer[Item](items: Iterable[Item], buffer_size: int, rng: np.random.Generator) -> Iterator[Item]:
    """Yields `items` in random order, holding at most `buffer_size` of them."""
    buffer: list[Item] = []

    def pop_random_item() -> Item:
        index = rng.integers(len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        return buffer.pop()

    for item in items:
        buffer.append(item)
        if len(buffer) >= buffer_size:
            yield pop_random_item()
    while buffer:
        yield pop_random_item()


def load_content(example: Example) -> Example:
    with suppress(ImageError):
        return replace(example, media_files=(example.media_file.with_content(),))
    return example


def open_stream(
    shards: Sequence[Shard], train_split: str, holdout_ratios: HoldoutRatios, buffer_size: int, seed: int
) -> tuple[StreamingSampler, DatasetSplits]:
    """Returns the stream of the shards in `train_split`, and the splits that a run needs in memory.

    The shards of evaluation splits are read once, to exclude their images from training. The returned training and
    held-out examples come from the first `SAMPLE_ROWS` rows of shuffled shards. Only the first `ROWS_WITH_CONTENT`
    training examples can be decoded.
    """
    training_splits = resolve_training_splits(train_split, {"the stream": dict.fromkeys(item.split for item in shards)})
    reserved_aliases: set[str] = set()
    validation: list[Example] = []
    for rows in iterate_hashed_batches(
        row for shard in shards if is_reserved(shard.split, training_splits) for row in shard.read()
    ):
        reserved_aliases |= collect_aliases(example for _, example in rows)
        if "validation" not in training_splits:
            validation += (example for split, example in rows if split == "validation")
            del validation[MAX_VALIDATION_ROWS:]

    training_shards = [shard for shard in shards if shard.split in training_splits]
    sampler = StreamingSampler(
        training_shards, training_splits, holdout_ratios, frozenset(reserved_aliases), buffer_size, seed
    )
    return sampler, DatasetSplits(*sample_training_rows(sampler), validation, holdout_ratios)


def sample_training_rows(sampler: StreamingSampler) -> tuple[list[Example], list[Example], list[Example]]:
    """Returns the training, model-selection and calibration examples among the first rows of shuffled shards."""
    train: list[Example] = []
    selection: list[Example] = []
    calibration: list[Example] = []
    shard_order = np.random.default_rng(sampler.seed).permutation(len(sampler.shards)).tolist()
    sampled_rows = islice((row for index in shard_order for row in sampler.shards[index].read()), SAMPLE_ROWS)
    for rows in iterate_hashed_batches(sampled_rows):
        examples = [
            example
            for split, example in rows
            if split in sampler.splits
            and not get_missing_file_error(example.media_file)
            and sampler.reserved.isdisjoint(example.media_file.aliases)
        ]
        batch_train, batch_selection, batch_calibration = split_holdout(examples, sampler.holdout_ratios)
        for example in batch_train:
            train.append(example if len(train) < ROWS_WITH_CONTENT else example.without_content())
        selection += batch_selection
        calibration += batch_calibration
    if not train:
        raise UsageError(f"the first {SAMPLE_ROWS} rows of the stream contain no training example")
    return train, selection, calibration


def iterate_hashed_batches(rows: Iterator[tuple[str, Example]]) -> Iterator[list[tuple[str, Example]]]:
    """Yields `rows` in batches, after hashing the images of each batch in parallel."""
    while batch := list(islice(rows, ROWS_PER_HASH_BATCH)):
        precompute_digests(list_media_instances(example for _, example in batch))
        yield batch
