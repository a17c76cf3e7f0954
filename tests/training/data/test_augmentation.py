"""RandAugment on resized uint8 images."""

import numpy as np
from PIL import Image

from mapvl.training.data.augmentation import FILL_COLOR, augment_pixels, translate_image


def test_augmentation_depends_only_on_generator_and_preserves_input():
    pixels = np.random.default_rng(0).integers(20, 200, (24, 32, 3), dtype=np.uint8)
    original = pixels.copy()
    first, second = (
        np.stack([augment_pixels(pixels, np.random.default_rng(seed)) for seed in range(40)]) for _ in "12"
    )
    assert (first.shape, first.dtype) == ((40, 24, 32, 3), np.uint8)
    assert np.array_equal(first, second)
    assert np.array_equal(pixels, original)
    assert len({image.tobytes() for image in first}) > 25


def test_augmentation_preserves_hue_and_side_of_object():
    pixels = np.zeros((48, 48, 3), np.uint8)
    pixels[16:32, 6:18] = (200, 40, 40)
    for seed in range(200):
        augmented = augment_pixels(pixels, np.random.default_rng(seed)).astype(int)
        _, red_columns = np.nonzero(augmented[..., 0] > augmented[..., 1] + 50)
        assert red_columns.mean() < 24
        assert np.array_equal(augmented[..., 1], augmented[..., 2])


def test_translation_shifts_pixels_and_fills_border():
    pixels = np.random.default_rng(0).integers(256, size=(10, 20, 3), dtype=np.uint8)
    expected = np.full_like(pixels, FILL_COLOR)
    expected[2:, :-5] = pixels[:-2, 5:]
    assert np.array_equal(translate_image(Image.fromarray(pixels), 0.25, -0.2), expected)
