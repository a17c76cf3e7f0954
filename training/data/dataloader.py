"""The micro-batches of one process, from its source of examples to model inputs. Unreadable images are skipped."""

import gc
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from mapvl.processing import ImageError
from mapvl.training.data.batch_encoder import Batch
from mapvl.training.data.example_arrays import ExampleArrays
from mapvl.training.data.examples import Example
from mapvl.training.data.sampler import BatchPartitioning, ExampleSource, SeededExample, WorkerInfo
from mapvl.training.utils.errors import UsageError


class MicroBatch(NamedTuple):
    """The inputs of one forward pass, and what the other processes must know about them.

    Attributes:
        batch: the model inputs. Every process must run every pass, so without examples it holds a dummy example,
            whose losses get the weight 0.
        read_errors: for each example that was skipped, why its image could not be read.
    """

    batch: Batch
    examples: ExampleArrays
    num_target_tokens: int
    read_errors: list[str]

    def pin_memory(self) -> MicroBatch:
        return self._replace(batch=recursively_apply(pin_tensor, self.batch))


@dataclass(frozen=True)
class MicroBatchCollator:
    """Builds micro-batches with a task's collator. `dummy_example` is any example whose images can be read."""

    collate: Callable[[list[SeededExample]], Batch]
    count_target_tokens: Callable[[Batch], int]
    dummy_example: Example
    seed: int

    def __call__(self, examples: Sequence[Example], positions: range, num_micro_batches: int) -> list[MicroBatch]:
        """Divides the `examples` at `positions` into micro-batches whose sizes differ by at most one."""
        seeded = [SeededExample(*item, self.seed) for item in zip(examples, positions, strict=True)]
        bounds = (index * len(seeded) // num_micro_batches for index in range(num_micro_batches + 1))
        return [self.build_micro_batch(seeded[start:stop]) for start, stop in pairwise(bounds)]

    def build_micro_batch(self, seeded_examples: list[SeededExample]) -> MicroBatch:
        read_errors: list[str] = []
        try:
            batch = self.collate_or_fill(seeded_examples)
        except ImageError:
            errors = [self.get_read_error(example) for example in seeded_examples]
            seeded_examples = [example for example, error in zip(seeded_examples, errors, strict=True) if not error]
            batch, read_errors = self.collate_or_fill(seeded_examples), [*filter(None, errors)]
        num_target_tokens = self.count_target_tokens(batch) if seeded_examples else 0
        return MicroBatch(batch, ExampleArrays.from_examples(seeded_examples, batch), num_target_tokens, read_errors)

    def collate_or_fill(self, seeded_examples: list[SeededExample]) -> Batch:
        return self.collate(seeded_examples or [SeededExample(self.dummy_example, 0, self.seed)])

    def get_read_error(self, seeded_example: SeededExample) -> str | None:
        try:
            self.collate([seeded_example])
        except ImageError as error:
            return str(error)
        return None


@dataclass(eq=False)
class MicroBatchDataset(IterableDataset[list[MicroBatch] | UsageError | bytes]):
    """Yields one process's micro-batches for the optimizer `steps`, one block at a time.

    A block is what one loader worker reads at once. The order of a stream depends on the blocks, which `partitioning`
    defines, and not on the micro-batches that each block is divided into.

    Attributes:
        use_shared_memory: if false, a block is pickled, so that its tensors pass through the worker's pipe.
    """

    source: ExampleSource
    collator: MicroBatchCollator
    partitioning: BatchPartitioning
    micro_batches_per_block: int
    steps: range
    use_shared_memory: bool = True

    def __iter__(self) -> Iterator[list[MicroBatch] | UsageError | bytes]:
        """A `UsageError` is yielded as an item, because PyTorch would append a worker's traceback to its message."""
        worker_id, num_workers = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        partitioning, blocks_per_step = self.partitioning, self.partitioning.accumulation_steps
        indices = range(self.steps.start * blocks_per_step + worker_id, self.steps.stop * blocks_per_step, num_workers)
        try:
            worker_info = WorkerInfo(partitioning, indices.start % num_workers, num_workers)
            for index, examples in zip(indices, self.source.iterate_micro_batches(worker_info, indices), strict=True):
                block = self.collator(examples, partitioning.get_positions(index), self.micro_batches_per_block)
                yield block if self.use_shared_memory else pickle.dumps(block)
        except UsageError as error:
            yield error


class Prefetcher[Item]:
    """Iterates over `items`. With an `executor`, its thread computes the next item while the caller uses this one."""

    def __init__(self, items: Iterator[Item], executor: ThreadPoolExecutor | None, wait_seconds: float = 0.0) -> None:
        self.items, self.executor, self.wait_seconds = items, executor, wait_seconds
        self.next_item: Future[Item] | None = None

    def fetch(self) -> Item:
        start_time = time.perf_counter()
        item = self.next_item.result() if self.next_item else next(self.items)
        self.wait_seconds += time.perf_counter() - start_time
        if self.executor:
            self.next_item = self.executor.submit(self.items.__next__)
        return item

    def wait_until_idle(self) -> None:
        start_time = time.perf_counter()
        wait(filter(None, [self.next_item]))
        self.wait_seconds += time.perf_counter() - start_time


def pin_tensor(tensor: Tensor) -> Tensor:
    """Returns `tensor` in pinned memory. Unlike `Tensor.pin_memory`, it also takes an expanded tensor."""
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def identity_collate[Item](item: Item) -> Item:
    return item


def initialize_worker(_: int) -> None:
    """Leaves the process group, which a launcher terminates, so that the worker lives until the step is saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    gc.freeze()  # A collection would write to every object that the worker inherited, and so copy its page.
