"""Corrupted images and texts, from which a model learns that its standard deviation grows as information is lost.

Blurring and word removal are omitted on purpose, so that they remain unseen corruptions for evaluation.
"""

import hashlib
import io
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance

from mapvl.training.data.examples import MediaFile
from mapvl.training.data.nouns import HYPERNYMS, PLACEHOLDERS, STOP_WORDS

MAX_IMAGE_SIZE = 512
Corruption = Callable[[Image.Image, np.random.Generator], Image.Image]


def occlude_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Covers one third to two thirds of the image with a rectangle of a random gray level."""
    area_ratio = rng.uniform(1 / 3, 2 / 3)
    width_ratio = rng.choice([area_ratio, 1.0, rng.uniform(area_ratio, 1)])
    size = np.multiply(image.size, (width_ratio, area_ratio / width_ratio))
    left, top = (image.size - size) * rng.choice([0, 1, rng.random()], size=2)
    occluded = image.copy()
    occluded.paste((int(rng.integers(256)),) * 3, tuple(map(round, (left, top, left + size[0], top + size[1]))))
    return occluded


def reduce_contrast(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(rng.uniform(0.1, 0.3))


def add_noise(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    noisy = np.asarray(image) + rng.uniform(20, 60) * rng.standard_normal((image.height, image.width, 3), np.float32)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def crop_small_region(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Crops to between a quarter and a half of the width and height."""
    size = np.multiply(image.size, rng.uniform(0.25, 0.5))
    left, top = (image.size - size) * rng.random(2)
    return image.crop((int(left), int(top), int(left + size[0]) + 1, int(top + size[1]) + 1))


IMAGE_CORRUPTIONS: list[Corruption] = [occlude_image, reduce_contrast, add_noise, crop_small_region]


def generalize_random_word(text: str, rng: np.random.Generator) -> str | None:
    """Replaces a noun with its hypernym, or a content word with a placeholder. Returns `None` if there is neither."""
    words = text.split()
    noun_indices = [index for index, word in enumerate(words) if word.lower().strip(".,") in HYPERNYMS]
    content_indices = [index for index, word in enumerate(words) if len(word) > 2 and word.lower() not in STOP_WORDS]
    if noun_indices and rng.random() < 0.5:
        index = rng.choice(noun_indices)
        words[index] = HYPERNYMS[words[index].lower().strip(".,")]
    elif content_indices and len(words) > 1:
        words[rng.choice(content_indices)] = str(rng.choice(PLACEHOLDERS))
    else:
        return None
    return " ".join(words)


def create_content_rng(content: str) -> np.random.Generator:
    """Seeds a generator by `content`, so an input has one corrupted version, whose features can be cached."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(content.encode()).digest()[:8]))


def corrupt_text(text: str, probability: float) -> str | None:
    """Returns the corrupted version of `text` with `probability`, and otherwise `None`. It is deterministic."""
    rng = create_content_rng(text)
    return generalize_random_word(text, rng) if rng.random() < probability else None


def corrupt_image(
    media_file: MediaFile, probability: float, corruptions: Sequence[Corruption] = IMAGE_CORRUPTIONS
) -> MediaFile | None:
    """Returns the corrupted version of `media_file` with `probability`, and otherwise `None`. It is deterministic."""
    if create_content_rng(media_file.digest).random() >= probability:
        return None
    return MediaFile(f"{media_file.name}, corrupted", partial(encode_corrupted_image, media_file, corruptions))


def encode_corrupted_image(media_file: MediaFile, corruptions: Sequence[Corruption]) -> bytes:
    rng, image, file = create_content_rng(f"degraded {media_file.digest}"), media_file.open(), io.BytesIO()
    image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    corruptions[int(rng.integers(len(corruptions)))](image, rng).save(file, "BMP")
    return file.getvalue()
