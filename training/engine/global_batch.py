"""One optimizer step as a process sees it: its own micro-batches, their loss weights and their sampled pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from mapvl.modeling.outputs import LossCount
from mapvl.training.data.batch_encoder import Batch
from mapvl.training.data.dataloader import MicroBatch
from mapvl.training.data.pair_sampler import PairSampler, PairSamplerFactory
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.utils.errors import UsageError


class LocalBatch(NamedTuple):
    """A micro-batch of this process.

    Attributes:
        rows: the indices of its examples in the global batch.
        seed: the seed of its dropout, which follows from its position in the data.
        loss_ratios: for each kind of item, the ratio of the global batch's items that it holds.
        pair_inputs: the arguments of `compute_fusion_losses`, for a task that samples pairs.
    """

    batch: Batch
    rows: range
    seed: int
    loss_ratios: dict[LossCount, float]
    pair_inputs: Batch | None = None


@dataclass(frozen=True)
class GlobalBatch:
    """This process's micro-batches of one step. The other attributes describe all processes' examples."""

    micro_batches: list[LocalBatch]
    num_examples: int
    read_errors: list[str]
    pair_sampler: PairSampler | None

    @classmethod
    def from_blocks(
        cls,
        blocks: Sequence[list[MicroBatch] | UsageError],
        create_pair_sampler: PairSamplerFactory | None,
        host_group: HostGroup,
    ) -> GlobalBatch:
        """Exchanges the examples' descriptions between the processes, and samples the pairs if they need no logits.

        Raises:
            UsageError: on every process, if one of them has it among its `blocks`.
        """
        summaries = [
            block if isinstance(block, UsageError) else [item._replace(batch={}) for item in block] for block in blocks
        ]
        gathered, ordered = host_group.gather(summaries), list[tuple[int, MicroBatch]]()
        for index in range(len(blocks)):  # Blocks are assigned to the processes in turn.
            for rank, rank_summaries in enumerate(gathered):
                if isinstance(block := rank_summaries[index], UsageError):
                    raise block
                ordered += [(rank, item) for item in block]
        num_examples = sum(len(item.examples) for _, item in ordered)
        num_target_tokens = sum(item.num_target_tokens for _, item in ordered)
        read_errors = [error for _, item in ordered for error in item.read_errors]
        if not num_examples:
            return cls([], 0, read_errors, None)

        sampler = create_pair_sampler([item.examples for _, item in ordered]) if create_pair_sampler else None
        batches = (item.batch for block in blocks if not isinstance(block, UsageError) for item in block)
        micro_batches, rows = [], range(0)
        for rank, item in ordered:
            rows = range(rows.stop, rows.stop + len(item.examples))
            if rank == host_group.rank:
                batch = sampler.pad_micro_batch(next(batches)) if sampler else next(batches)
                loss_ratios = {
                    LossCount.EXAMPLES: len(rows) / num_examples,
                    LossCount.TOKENS: item.num_target_tokens / max(1, num_target_tokens),
                }
                micro_batches.append(LocalBatch(batch, rows, int(batch["example_seeds"][0]), loss_ratios))
        global_batch = cls(micro_batches, num_examples, read_errors, sampler)
        return global_batch if global_batch.needs_logits else global_batch.sample_pairs(None)

    @property
    def needs_logits(self) -> bool:
        """Whether its pairs are hard negatives, which are sampled from the contrastive logits."""
        return self.pair_sampler is not None and self.pair_sampler.needs_logits

    def sample_pairs(self, logits: Tensor | None) -> GlobalBatch:
        """Returns a copy whose micro-batches have their `pair_inputs`."""
        if (sampler := self.pair_sampler) is None:
            return self
        pairs = sampler.sample_pairs(logits, torch.device("cpu") if logits is None else logits.device)
        micro_batches = []
        for item in self.micro_batches:
            pair_inputs, pair_count = sampler.build_micro_batch_inputs(item.rows, pairs)
            loss_ratios = item.loss_ratios | {LossCount.PAIRS: pair_count / max(1, len(pairs))}
            micro_batches.append(item._replace(pair_inputs=pair_inputs, loss_ratios=loss_ratios))
        return replace(self, micro_batches=micro_batches)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> GlobalBatch:
        """Returns a copy with `function` applied to each tensor of the micro-batches."""
        micro_batches = [
            item._replace(
                batch=recursively_apply(function, item.batch), pair_inputs=recursively_apply(function, item.pair_inputs)
            )
            for item in self.micro_batches
        ]
        return replace(self, micro_batches=micro_batches)

    def count_bytes(self) -> int:
        """Returns the size of this process's inputs."""
        sizes: list[int] = []
        recursively_apply(lambda tensor: sizes.append(tensor.nbytes), [item.batch for item in self.micro_batches])
        return sum(sizes)
