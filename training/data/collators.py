"""Collates the examples of a training micro-batch. A row does not depend on the other rows of its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.training.data.batch_encoder import Batch, BatchEncoder
from mapvl.training.data.corrupted_inputs import build_corrupted_inputs
from mapvl.training.data.examples import Example, get_unique_media
from mapvl.training.data.sampler import DataRngStream, SeededExample

type Collator = Callable[[list[SeededExample]], Batch]
# From the examples and a batch of their `input_ids`, `attention_mask` and `example_seeds`, to `labels` and whatever
# else the loss takes as input.
type TargetEncoder = Callable[[Sequence[SeededExample], Batch], Batch]


@dataclass(frozen=True)
class ExampleCollator:
    """Builds the image inputs, text inputs, targets and `example_seeds` of a micro-batch.

    Attributes:
        static_shapes: whether every size depends only on the number of examples and on one of four text lengths.
        deduplicate_images: whether examples may share a row of the image inputs, through an index.
        corruption_probability: the ratio of images and of texts that are added to `corrupted_inputs`.
    """

    batch_encoder: BatchEncoder
    encode_targets: TargetEncoder
    static_shapes: bool = False
    deduplicate_images: bool = True
    corruption_probability: float = 0.0

    def __call__(self, seeded_examples: list[SeededExample]) -> Batch:
        encoder, examples = self.batch_encoder, [seeded_example.example for seeded_example in seeded_examples]
        image_inputs = self.encode_images(seeded_examples)
        batch = encoder.get_text_inputs([example.text for example in examples], self.static_shapes)
        batch["example_seeds"] = get_example_seeds(seeded_examples)
        batch |= image_inputs | self.encode_targets(seeded_examples, batch)
        if probability := self.corruption_probability:
            corrupted_inputs = build_corrupted_inputs(encoder, examples, image_inputs, probability, self.static_shapes)
            batch["corrupted_inputs"] = corrupted_inputs
            if self.static_shapes:  # A corrupted text may be the longest.
                length = max(inputs["input_ids"].shape[1] for inputs in (batch, corrupted_inputs["texts"]))
                batch = pad_texts(batch, length, encoder.processor.tokenizer.pad_token_id)
        return batch

    def encode_images(self, seeded_examples: Sequence[SeededExample]) -> Batch:
        encoder, examples = self.batch_encoder, [seeded_example.example for seeded_example in seeded_examples]
        if self.deduplicate_images and not (self.static_shapes or encoder.applies_augmentation):
            return encode_unique_images(encoder, examples)
        rngs = [
            rng
            for seeded_example in (seeded_examples if encoder.applies_augmentation else ())
            for rng in seeded_example.create_rng(DataRngStream.AUGMENT).spawn(len(seeded_example.example.media_files))
        ]
        return encoder.get_image_inputs([file for example in examples for file in example.media_files], rngs)


def encode_unique_images(batch_encoder: BatchEncoder, examples: Sequence[Example]) -> Batch:
    """Returns the inputs of each distinct image or video, and each example's indices into them."""
    index_by_file = {media_file: index for index, media_file in enumerate(get_unique_media(examples))}
    indices = torch.tensor([[index_by_file[file] for file in example.media_files] for example in examples])
    index_name = "video_index" if batch_encoder.takes_video else "image_index"
    return batch_encoder.get_image_inputs(list(index_by_file)) | {index_name: indices}


def get_example_seeds(seeded_examples: Sequence[SeededExample]) -> Tensor:
    return torch.tensor([seeded_example.key for seeded_example in seeded_examples])


def encode_no_targets(seeded_examples: Sequence[SeededExample], batch: Batch) -> Batch:
    """The `TargetEncoder` of a task whose loss needs only images and their texts."""
    return {}


def pad_texts(batch: Batch, length: int, pad_token_id: int) -> Batch:
    """Pads each tensor of a nested `batch` that has a column for each token to `length` columns."""
    fill_values = {"input_ids": pad_token_id, "masked_input_ids": pad_token_id, "labels": IGNORE_INDEX}
    fill_values |= {"attention_mask": 0, "text_states": 0}
    padded = dict(batch)
    for name, value in batch.items():
        if isinstance(value, dict):
            padded[name] = pad_texts(value, length, pad_token_id)
        elif name in fill_values and value.shape[1] < length:
            padding = (0, 0) * (value.ndim - 2) + (0, length - value.shape[1])
            padded[name] = F.pad(value, padding, value=fill_values[name])
    return padded
