"""Delivers one `GlobalBatch` for each optimizer step, from loader workers and a prefetching thread."""

import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch.utils.data import DataLoader

from mapvl.modeling import MapvlConfig
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.dataloader import (
    MicroBatch,
    MicroBatchCollator,
    MicroBatchDataset,
    Prefetcher,
    identity_collate,
    initialize_worker,
    pin_tensor,
)
from mapvl.training.data.examples import Example
from mapvl.training.data.pair_sampler import PairSamplerFactory
from mapvl.training.data.sampler import BatchPartitioning, ExampleSource
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.global_batch import GlobalBatch
from mapvl.training.engine.hardware_settings import HardwareSettings, choose_prefetch_factor, uses_pinned_memory
from mapvl.training.tasks import AnyTask
from mapvl.training.utils.errors import UsageError


@dataclass(frozen=True)
class BatchBuilder:
    """A task's collator, which may run in a loader worker, and its pair sampler, which runs in the main process."""

    collator: MicroBatchCollator
    create_pair_sampler: PairSamplerFactory | None

    @classmethod
    def from_task(
        cls,
        task: AnyTask,
        config: MapvlConfig,
        batch_encoder: BatchEncoder,
        examples: Sequence[Example],
        dummy_example: Example,
        args: MapvlTrainingArguments,
        static_shapes: bool,
    ) -> BatchBuilder:
        collate = task.build_collator(config, batch_encoder, examples, args, static_shapes)
        return cls(
            MicroBatchCollator(collate, partial(task.count_target_tokens, config), dummy_example, args.sampling_seed),
            task.build_pair_sampler_factory(config, batch_encoder, examples, args, static_shapes),
        )

    def build_global_batch(
        self, examples: Sequence[Example], micro_batch_size: int, host_group: HostGroup, first_position: int = 0
    ) -> GlobalBatch:
        """Collates this process's part of `examples`, in the calling thread."""
        num_blocks = math.ceil(len(examples) / (micro_batch_size * host_group.size))
        partitioning = BatchPartitioning(len(examples), num_blocks, host_group.size, host_group.rank)
        blocks = []
        for rows in map(partitioning.get_positions, range(num_blocks)):
            positions = range(first_position + rows.start, first_position + rows.stop)
            blocks.append(self.collator(examples[rows.start : rows.stop], positions, 1))
        return GlobalBatch.from_blocks(blocks, self.create_pair_sampler, host_group)


class StepLoader:
    """The trainer's data loader. Loader workers collate blocks, and a thread assembles the next step from them.

    Args:
        host_group: a group that no other thread uses.
        stream_blocks_per_step: for a stream, the number of blocks in each process's part of a step.
        bytes_per_example: the size of one example's model inputs.
    """

    def __init__(
        self,
        source: ExampleSource,
        batch_builder: BatchBuilder,
        args: MapvlTrainingArguments,
        host_group: HostGroup,
        stream_blocks_per_step: int | None,
        bytes_per_example: int,
    ) -> None:
        self.source, self.batch_builder, self.args, self.host_group = source, batch_builder, args, host_group
        self.stream_blocks_per_step, self.bytes_per_example = stream_blocks_per_step, bytes_per_example
        self.prefetcher = Prefetcher[GlobalBatch](iter(()), None)

    def __len__(self) -> int:
        return self.args.max_steps

    def __iter__(self) -> Iterator[GlobalBatch]:
        while True:
            yield self.prefetcher.fetch()

    @property
    def wait_seconds(self) -> float:
        """The time that the trainer has waited for data."""
        return self.prefetcher.wait_seconds

    def start(self, first_step: int, settings: HardwareSettings) -> None:
        """Starts to load at `first_step`, counted from 0. What was loaded before is discarded."""
        self.close()
        args, group, num_workers = self.args, self.host_group, settings.num_workers
        examples_per_process = math.ceil(args.examples_per_step / group.size)
        num_blocks = self.stream_blocks_per_step or math.ceil(examples_per_process / settings.micro_batch_size)
        block_size = math.ceil(examples_per_process / num_blocks)
        prefetch_factor = choose_prefetch_factor(args, num_workers, block_size * self.bytes_per_example, num_blocks)
        dataset = MicroBatchDataset(
            self.source,
            self.batch_builder.collator,
            BatchPartitioning(args.examples_per_step, num_blocks, group.size, group.rank),
            math.ceil(block_size / settings.micro_batch_size),
            range(first_step, args.max_steps),
            use_shared_memory=not num_workers or prefetch_factor is not None,
        )
        # Forked workers start at once, and do not need a script to guard its code with `if __name__ == "__main__"`.
        start_method = args.dataloader_multiprocessing_context or ("fork" if sys.platform == "linux" else None)
        loader = DataLoader(
            dataset,
            batch_size=None,
            collate_fn=identity_collate,
            num_workers=num_workers,
            prefetch_factor=(prefetch_factor or 1) if num_workers else None,
            multiprocessing_context=start_method if num_workers else None,
            worker_init_fn=initialize_worker,
        )
        steps = self.iterate_steps(iter(loader), num_blocks)  # The workers start here, before the thread does.
        # Without workers or an accelerator, a thread would take the cores that the model computes on.
        executor = ThreadPoolExecutor(1) if num_workers or args.device.type != "cpu" else None
        self.prefetcher = Prefetcher(steps, executor, self.wait_seconds)

    def iterate_steps(
        self, items: Iterator[list[MicroBatch] | UsageError | bytes], blocks_per_step: int
    ) -> Iterator[GlobalBatch]:
        pin_memory = uses_pinned_memory(self.args)
        if pin_memory and self.args.device.index is not None:  # Each thread has its own current device.
            torch.accelerator.set_device_index(self.args.device.index)
        while True:
            blocks = []
            for item in islice(items, blocks_per_step):
                block = pickle.loads(item) if isinstance(item, bytes) else item
                if pin_memory and not isinstance(block, UsageError):  # The copy releases the block's shared memory.
                    block = [micro_batch.pin_memory() for micro_batch in block]
                blocks.append(block)
            if not blocks:
                return
            blocks += blocks[-1:] * (blocks_per_step - len(blocks))  # A worker stops after it yields an error.
            batch = GlobalBatch.from_blocks(blocks, self.batch_builder.create_pair_sampler, self.host_group)
            yield batch.map_tensors(pin_tensor) if pin_memory else batch

    def close(self) -> None:
        """Stops the thread and the workers."""
        if self.prefetcher.executor:
            self.prefetcher.executor.shutdown()
        self.prefetcher = Prefetcher(iter(()), None, self.wait_seconds)
