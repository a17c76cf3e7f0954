"""Base-size models with random weights, and generated inputs with captions of COCO's length."""

import io
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.measurement import DEVICE, ON_GPU
from mapvl.modeling import MapConfig, MapPreTrainedModel, ParameterGroup
from mapvl.modeling.precision import set_precision
from mapvl.processing import MapImageProcessor, MapProcessor
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import Example, ExampleSchema, get_unique_media
from mapvl.training.data.synthetic import scenes
from mapvl.training.initialization.tokenizers import build_tokenizer

CAPTION_WORD_COUNTS = (8, 18)


def build_base_model[Model: MapPreTrainedModel](model_class: type[Model], **config_values: Any) -> Model:
    """Returns a MAP in evaluation mode, since dropout would keep two methods from agreeing."""
    torch.manual_seed(0)
    model = model_class(MapConfig(**config_values))
    for parameter in model.get_parameter_groups()[ParameterGroup.PDE]:
        if parameter.ndim == 2:  # A new PDE is the identity, which would weaken the agreement checks.
            torch.nn.init.normal_(parameter, std=0.01)
    return model.eval().to(DEVICE)


def use_bf16_on_gpu(*models: torch.nn.Module) -> None:
    """Sets the precision for timing. The agreement checks run before it, in fp32."""
    for model in models:
        set_precision(model, "bf16" if ON_GPU else "fp32")


def build_base_batch_encoder(config: MapConfig) -> BatchEncoder:
    return BatchEncoder(MapProcessor(MapImageProcessor(config.image_size), build_tokenizer([]), config.max_text_length))


def make_caption_examples(image_count: int, captions_per_image: int) -> list[Example]:
    rng, examples = random.Random(0), scenes.generate_splits(ExampleSchema.CAPTION)["test"]
    words = sorted({word for example in examples for word in example.text.split()})
    return [
        Example((image_file,), " ".join(rng.choices(words, k=rng.randint(*CAPTION_WORD_COUNTS))))
        for image_file in get_unique_media(examples)[:image_count]
        for _ in range(captions_per_image)
    ]


def generate_jpegs(count: int, size: tuple[int, int], seed: int = 0) -> Iterator[bytes]:
    """Yields smooth colors with sensor noise, which take a phone's 3 MB at 12 megapixels.

    There are four distinct images. Random trailing bytes give each file its own digest.
    """
    rng, originals = np.random.default_rng(seed), []
    for _ in range(min(count, 4)):
        colors = Image.fromarray(rng.integers(40, 216, (30, 40, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        noisy = np.asarray(colors) - 8 + rng.integers(16, size=(*size[::-1], 1), dtype=np.uint8)
        Image.fromarray(noisy).save(file := io.BytesIO(), "JPEG", quality=88)
        originals.append(file.getvalue())
    for index in range(count):
        yield originals[index % 4] + os.urandom(8)


def write_images(directory: Path, count: int, size: tuple[int, int] = (4000, 3000), seed: int = 0) -> list[Path]:
    """Writes the files of `generate_jpegs`, and returns their paths."""
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index:04}.jpg" for index in range(count)]
    for path, content in zip(paths, generate_jpegs(count, size, seed), strict=True):
        path.write_bytes(content)
    return paths
