"""Chooses the texts that each image is paired with in fusion.

They are drawn from the whole step, so the pairs do not depend on its partitioning into micro-batches.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mapvl.modeling import RetrievalConfig
from mapvl.modeling.gaussian import generate_keyed_uniform
from mapvl.modeling.pair_sampling import sample_negative_captions
from mapvl.training.data.batch_encoder import Batch, BatchEncoder
from mapvl.training.data.caption_index import CaptionIndex, sort_unique
from mapvl.training.data.collators import pad_texts
from mapvl.training.data.example_arrays import ExampleArrays
from mapvl.training.data.examples import Example
from mapvl.training.data.sampler import DataRngStream, SeededExample

CPU = torch.device("cpu")

type PairSamplerFactory = Callable[[Sequence[ExampleArrays]], PairSampler]


@dataclass(frozen=True)
class PairSampler(ABC):
    """Samples the pairs of one step, and builds each micro-batch's inputs for them.

    Attributes:
        examples: the training data.
        caption_index: of the training data. Without it, only the step's own examples define the positive pairs.
        fusion_interval: one image in this many is an anchor, which is an image that gets pairs.
        static_shapes: whether all texts are padded to one length, and the extra texts to a fixed number.
        micro_batches: all micro-batches of the step on all ranks, in order.
    """

    config: RetrievalConfig
    batch_encoder: BatchEncoder
    examples: Sequence[Example]
    caption_index: CaptionIndex | None
    fusion_interval: int
    static_shapes: bool
    micro_batches: Sequence[ExampleArrays]

    @cached_property
    def image_count(self) -> int:
        return sum(map(len, self.micro_batches))

    @cached_property
    def arrays(self) -> ExampleArrays:
        """The step's examples, followed by any padding negatives. A text index is a row of these."""
        return ExampleArrays.concatenate([*self.micro_batches, *self.sample_padding_negatives()])

    @cached_property
    def anchor_image_indices(self) -> np.ndarray:
        return np.flatnonzero(self.arrays.positions[: self.image_count] % self.fusion_interval == 0)

    @cached_property
    def positive_pairs(self) -> np.ndarray:
        """The sorted flat indices of the true entries of the positive-pair mask (images, texts)."""
        image_ids, caption_ids = self.arrays.image_ids[: self.image_count], self.arrays.caption_ids
        index = self.caption_index or CaptionIndex(image_ids, caption_ids[: self.image_count])
        own_pairs = np.arange(self.image_count) * (len(caption_ids) + 1)
        return sort_unique(np.concatenate([index.find_positive_pairs(image_ids, caption_ids), own_pairs]))

    @cached_property
    def row_starts(self) -> np.ndarray:
        """(images + 1,), the index in `positive_pairs` at which each image's entries start."""
        return self.positive_pairs.searchsorted(np.arange(self.image_count + 1) * len(self.arrays))

    @cached_property
    def negative_counts(self) -> np.ndarray:
        """(anchors,), the number of texts that do not describe each anchor."""
        return len(self.arrays) - np.diff(self.row_starts)[self.anchor_image_indices]

    def sample_uniform_negatives(self, count: int) -> np.ndarray:
        """Returns (anchors, count), distinct texts that do not describe each anchor, without a dense mask.

        A row is meaningless if its `negative_counts` is below `count`.
        """
        anchors, row_starts = self.anchor_image_indices[:, None], self.row_starts
        uniform = generate_keyed_uniform(torch.from_numpy(self.arrays.seeds[anchors]), DataRngStream.PARTNER, count)
        # Draw j is an index among the negatives that the earlier draws left. The loop makes it one among all negatives.
        choices = (uniform.numpy() * (self.negative_counts[:, None] - np.arange(count))).astype(np.int64)
        for index in reversed(range(count - 1)):
            choices[:, index + 1 :] += choices[:, index + 1 :] >= choices[:, index, None]
        # A row's k-th negative is at column k plus the number of positives that have at most k negatives before them.
        indices_in_row = np.arange(len(self.positive_pairs)) - row_starts[:-1].repeat(np.diff(row_starts))
        ends = (self.positive_pairs - indices_in_row).searchsorted(anchors * len(self.arrays) + choices, side="right")
        return choices + ends - row_starts[anchors]

    @property
    def needs_logits(self) -> bool:
        """Whether `sample_pairs` takes the contrastive logits into account."""
        return False

    def sample_padding_negatives(self) -> list[ExampleArrays]:
        """Returns further texts from the training data, for a step that has too few."""
        return []

    @abstractmethod
    def sample_pairs(self, logits: Tensor | None = None, device: torch.device = CPU) -> Tensor:
        """Returns (anchors, ..., 2) on the CPU: an image index and a text index for each pair.

        Args:
            logits: (images, texts), if `needs_logits`.
            device: where any work on a dense matrix (images, texts) runs.
        """

    @abstractmethod
    def count_max_negatives(self, anchor_count: int) -> int:
        """Returns an upper bound on the negative texts of `anchor_count` consecutive anchors."""

    def build_positive_pair_mask(self, device: torch.device = CPU) -> Tensor:
        """Returns (images, texts), true where the training data has that text as a caption of that image."""
        indices = torch.from_numpy(self.positive_pairs).to(device, non_blocking=device.type == "cuda")
        mask = torch.zeros(self.image_count * len(self.arrays), dtype=torch.bool, device=device)
        return mask.index_fill_(0, indices, True).view(self.image_count, len(self.arrays))

    def pad_micro_batch(self, batch: Batch) -> Batch:
        """With `static_shapes`, pads the texts of a collated `batch` to the longest length in the step."""
        if not self.static_shapes:
            return batch
        return pad_texts(batch, self.arrays.input_ids.shape[1], self.batch_encoder.processor.tokenizer.pad_token_id)

    def build_micro_batch_inputs(self, rows: range, pairs: Tensor) -> tuple[Batch, int]:
        """Selects the step's `pairs` whose images are `rows`, and renumbers them within that micro-batch.

        Texts of other micro-batches become `extra_text_inputs`, whose indices follow those of the micro-batch's own.
        Empty `rows` stand for a dummy micro-batch of one example.

        Returns:
            The inputs of `compute_fusion_losses`, and the number of rows of `pairs` that were selected. With
            `static_shapes`, a micro-batch without any gets one dummy row, whose loss must have the weight 0.
        """
        arrays, text_count = self.arrays, len(self.arrays)
        first_anchor, last_anchor = self.anchor_image_indices.searchsorted([rows.start, rows.stop])
        selected_pairs = pairs.numpy()[first_anchor:last_anchor]
        pair_count, rows = len(selected_pairs), rows or range(1)
        if self.static_shapes and not pair_count:
            selected_pairs = np.full((1, *pairs.shape[1:]), rows.start)

        is_extra = np.zeros(text_count, dtype=bool)
        is_extra[selected_pairs[..., 1]] = True
        is_extra[rows.start : rows.stop] = False
        extra_indices = np.flatnonzero(is_extra)
        columns = np.concatenate([np.arange(rows.start, rows.stop), extra_indices])
        local_indices = np.full(text_count, -1)
        local_indices[columns] = np.arange(len(columns))
        if self.static_shapes and (len(self.micro_batches) > 1 or text_count > self.image_count):
            bound = min(self.count_max_negatives(math.ceil(len(rows) / self.fusion_interval)), text_count - len(rows))
            padding_count = max(0, max(1, bound) - len(extra_indices))
            columns = np.concatenate([columns, np.full(padding_count, rows.start)])  # No pair refers to these.

        start, stop = self.row_starts[[rows.start, rows.stop]]
        mask_rows, mask_columns = np.divmod(self.positive_pairs[start:stop], text_count)
        is_local = local_indices[mask_columns] >= 0
        mask = np.zeros((len(rows), len(columns)), dtype=bool)
        mask[mask_rows[is_local] - rows.start, local_indices[mask_columns[is_local]]] = True

        inputs: Batch = {
            "pairs": torch.from_numpy(local_indices[selected_pairs]),
            "positive_pair_mask": torch.from_numpy(mask),
            "example_seeds": torch.from_numpy(arrays.seeds[columns]),
        }
        if len(extra_columns := columns[len(rows) :]):
            lengths = arrays.text_lengths[extra_columns]
            input_ids = arrays.input_ids[extra_columns, : None if self.static_shapes else lengths.max()]
            inputs["extra_text_inputs"] = self.batch_encoder.build_text_inputs(input_ids, lengths)
        return inputs, pair_count


class ItmPairSampler(PairSampler):
    """Pairs every second anchor with a random text that does not describe it, and the others with their own."""

    def count_max_negatives(self, anchor_count: int) -> int:
        return math.ceil(anchor_count / 2)

    def sample_pairs(self, logits: Tensor | None = None, device: torch.device = CPU) -> Tensor:
        anchors = self.anchor_image_indices
        is_negative = (self.arrays.positions[anchors] // self.fusion_interval % 2 == 1) & (self.negative_counts > 0)
        texts = np.where(is_negative, self.sample_uniform_negatives(1)[:, 0], anchors)
        return torch.from_numpy(np.stack([anchors, texts], axis=1))


class RankingPairSampler(PairSampler):
    """Pairs each anchor with its own text, and then with `config.num_negatives` others."""

    def count_max_negatives(self, anchor_count: int) -> int:
        return anchor_count * self.config.num_negatives

    def sample_padding_negatives(self) -> list[ExampleArrays]:
        if (missing_count := 1 + self.config.num_negatives - self.image_count) <= 0 or not self.image_count:
            return []
        first_seed = next(int(micro_batch.seeds[0]) for micro_batch in self.micro_batches if len(micro_batch))
        rng = np.random.default_rng([DataRngStream.PARTNER, first_seed])
        rows = rng.integers(len(self.examples), size=missing_count).tolist()
        seeded_examples = [SeededExample(self.examples[row], index, first_seed) for index, row in enumerate(rows)]
        batch = self.batch_encoder.get_text_inputs([self.examples[row].text for row in rows], self.static_shapes)
        return [ExampleArrays.from_examples(seeded_examples, batch)]

    @property
    def needs_logits(self) -> bool:
        return bool(self.config.negative_hardness) and len(self.arrays) == self.image_count

    def sample_pairs(self, logits: Tensor | None = None, device: torch.device = CPU) -> Tensor:
        count, anchors = self.config.num_negatives, self.anchor_image_indices[:, None]
        if logits is None and (self.negative_counts >= count).all():
            texts = np.concatenate([anchors, self.sample_uniform_negatives(count)], axis=1)
            return torch.from_numpy(np.stack(np.broadcast_arrays(anchors, texts), axis=-1))
        # Hard negatives, or an anchor with too few negatives, whose remaining candidates are its other captions.
        mask = self.build_positive_pair_mask(device)
        return sample_negative_captions(
            torch.zeros((), device=device).expand(mask.shape) if logits is None else logits.to(device),
            mask,
            count,
            self.config.negative_hardness,
            torch.from_numpy(self.arrays.seeds).to(device),
            torch.from_numpy(self.anchor_image_indices).to(device),
        ).cpu()
