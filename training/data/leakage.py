"""Keeps the images of validation and test splits out of the training data."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from mapvl.processing import ImageError
from mapvl.training.data.examples import Example, MediaFile, get_unique_media, list_media_instances, precompute_digests
from mapvl.training.utils.errors import UsageError

logger = logging.getLogger("mapvl")

THUMBNAIL_SIZE = 16
NEAR_DUPLICATE_CORRELATION = 0.98


def collect_aliases(examples: Iterable[Example]) -> set[str]:
    """Returns the public ids of the images of `examples`, and the digests of those that can be read."""
    media_files = list_media_instances(examples)
    precompute_digests(media_files)
    aliases = {media_file.public_id for media_file in media_files if media_file.public_id}
    for media_file in media_files:
        with suppress(ImageError):  # Training does not require the test images to be downloaded.
            aliases.add(media_file.digest)
    return aliases


def exclude_reserved_media(reserved: Sequence[Example], examples: list[Example]) -> list[Example]:
    """Returns the `examples` that share no image with `reserved`, by public id, digest or appearance."""
    reserved_aliases, media_files = collect_aliases(reserved), list_media_instances(examples)
    leaked = {media_file for media_file in media_files if media_file.aliases & reserved_aliases}
    unattributed = [media_file for media_file in get_unique_media(examples) if media_file.unattributed]
    leaked |= find_near_duplicates(unattributed, list_media_instances(reserved))
    remaining = [example for example in examples if leaked.isdisjoint(example.media_files)]
    if leaked:
        logger.info(
            f"excluded {len(leaked)} images ({len(examples) - len(remaining)} rows) from training, "
            "because a validation or test split lists them"
        )
    if not remaining:
        raise UsageError("every training image is also listed in a validation or test split")
    return remaining


def find_near_duplicates(media_files: Sequence[MediaFile], originals: Sequence[MediaFile]) -> set[MediaFile]:
    """Returns the `media_files` that are resized or re-encoded copies of one of the `originals`."""
    if not media_files or not originals:
        return set()
    original_vectors = np.stack([compute_thumbnail_vector(media_file) for media_file in originals])
    return {
        media_file
        for media_file in media_files
        if (original_vectors @ compute_thumbnail_vector(media_file)).max() > NEAR_DUPLICATE_CORRELATION
    }


def compute_thumbnail_vector(media_file: MediaFile) -> np.ndarray:
    """Returns a grayscale thumbnail with zero mean and unit norm, so that a dot product is a correlation.

    The vector of an unreadable image is zero. The dataloader reports such an image.
    """
    thumbnail = Image.new("L", (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    with suppress(ImageError):
        thumbnail = media_file.open().convert("L").resize(thumbnail.size, Image.Resampling.BOX)
    pixels = np.asarray(thumbnail, dtype=np.float32).ravel()
    pixels = pixels - pixels.mean()
    return pixels / max(float(np.linalg.norm(pixels)), 1e-6)
