"""RandAugment (Cubuk et al. 2020), without flips and hue changes, which can make a caption false."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

FILL_COLOR = (128, 128, 128)
OPERATIONS_PER_IMAGE = 2
MAGNITUDE = 0.3  # 9 on RandAugment's scale of 30


def shear_image(image: Image.Image, x_factor: float, y_factor: float) -> Image.Image:
    matrix = (1, x_factor, 0, y_factor, 1, 0)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=FILL_COLOR)


def translate_image(image: Image.Image, width_ratio: float, height_ratio: float) -> Image.Image:
    """Shifts by a whole number of pixels, which needs no interpolation."""
    translated = Image.new(image.mode, image.size, FILL_COLOR)
    translated.paste(image, (-round(width_ratio * image.width), -round(height_ratio * image.height)))
    return translated


# Each takes a signed magnitude from -1 to 1.
OPERATIONS: list[Callable[[Image.Image, float], Image.Image]] = [
    lambda image, _: image,
    lambda image, _: ImageOps.autocontrast(image, preserve_tone=True),
    lambda image, magnitude: ImageEnhance.Brightness(image).enhance(1 + 0.9 * magnitude),
    lambda image, magnitude: ImageEnhance.Contrast(image).enhance(1 + 0.9 * magnitude),
    lambda image, magnitude: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * magnitude),
    lambda image, magnitude: image.rotate(30 * magnitude, Image.Resampling.BILINEAR, fillcolor=FILL_COLOR),
    lambda image, magnitude: shear_image(image, 0.3 * magnitude, 0),
    lambda image, magnitude: shear_image(image, 0, 0.3 * magnitude),
    lambda image, magnitude: translate_image(image, 0.3 * magnitude, 0),
    lambda image, magnitude: translate_image(image, 0, 0.3 * magnitude),
]


def augment_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Applies `OPERATIONS_PER_IMAGE` operations, which `rng` selects together with their signs."""
    for index in rng.integers(len(OPERATIONS), size=OPERATIONS_PER_IMAGE):
        image = OPERATIONS[index](image, MAGNITUDE * rng.choice((-1, 1)))
    return image


def augment_pixels(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Augments uint8 `pixels` (height, width, 3). The time is proportional to the area, so crop and resize first."""
    return np.array(augment_image(Image.fromarray(pixels), rng))
