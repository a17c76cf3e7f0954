"""The corrupted images and texts of a batch, which MAP's ambiguity loss takes as input."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import torch

from mapvl.modeling import MapConfig, MapvlConfig
from mapvl.training.data.batch_encoder import Batch, BatchEncoder
from mapvl.training.data.corruptions import corrupt_image, corrupt_text
from mapvl.training.data.examples import Example
from mapvl.training.data.splits import get_missing_file_error

if TYPE_CHECKING:
    from mapvl.training.arguments import MapvlTrainingArguments

PADDING_INDEX = -1
# A cache looks an image up by its digest, and computing the digest of a corrupted image means rendering it.
corrupt_image_cached = cache(corrupt_image)


def get_corruption_probability(config: MapvlConfig, args: MapvlTrainingArguments) -> float:
    """Returns the ratio of images and of texts that get a corrupted version: 0 without an ambiguity loss."""
    has_loss = isinstance(config, MapConfig) and config.ambiguity_weight and config.contrastive_weight
    return args.degraded_share if has_loss and config.has_pde else 0.0


def build_corrupted_examples(examples: Sequence[Example], probability: float) -> list[Example]:
    """Returns examples that include every corrupted image and text of `examples`, for a feature cache to encode."""
    corrupted_examples = []
    for example in examples if probability else ():
        media_file = corrupt_image_cached(example.media_file, probability)
        if media_file is None or get_missing_file_error(media_file):  # An unreadable image cannot be corrupted.
            media_file = example.media_file
        corrupted_examples.append(Example((media_file,), corrupt_text(example.text, probability) or example.text))
    return corrupted_examples


def build_corrupted_inputs(
    batch_encoder: BatchEncoder,
    examples: Sequence[Example],
    image_inputs: Batch,
    probability: float,
    static_shapes: bool,
) -> Batch:
    """Returns the model's `corrupted_inputs` for `examples`, whose uncorrupted images are `image_inputs`.

    With `static_shapes`, each side has a row for every example, and those without a corrupted version are padding.
    """
    has_cache = batch_encoder.image_feature_cache is not None or batch_encoder.pixel_cache is not None
    corrupt = corrupt_image_cached if has_cache else corrupt_image
    images = {row: file for row, example in enumerate(examples) if (file := corrupt(example.media_file, probability))}
    texts = {row: text for row, example in enumerate(examples) if (text := corrupt_text(example.text, probability))}

    def build_indices(rows: list[int]) -> Batch:
        return {"indices": torch.tensor(rows + [PADDING_INDEX] * (len(examples) - len(rows)) * static_shapes)}

    corrupted_inputs = {}
    if images or static_shapes:
        inputs = batch_encoder.get_image_inputs(list(images.values())) if images else {}
        if static_shapes:
            inputs = {
                name: torch.cat([inputs.get(name, values[:0]), values[len(images) :]])
                for name, values in image_inputs.items()
            }
        corrupted_inputs["images"] = inputs | build_indices(list(images))
    if texts or static_shapes:
        padding = [example.text for example in examples[len(texts) :]] * static_shapes
        inputs = batch_encoder.get_text_inputs([*texts.values(), *padding], static_shapes)
        corrupted_inputs["texts"] = inputs | build_indices(list(texts))
    return corrupted_inputs
