"""Two implementations of one resize and crop: Pillow's defines the exact pixels, and PyTorch's is faster."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

# With antialiasing, these PyTorch modes use the same filters as Pillow.
TORCH_MODES: dict[int, str] = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
FILTER_RADIUS = 2  # of the bicubic filter, in pixels of the coarser grid
MAX_GRID_MISALIGNMENT = 0.02  # in pixels of the coarser grid


class AxisPlan(NamedTuple):
    """The geometry along one axis: a span of the source is resized to `resized_length`, and the result is cropped."""

    source_offset: int
    source_length: int
    resized_length: int
    crop_offset: int
    crop_length: int

    @property
    def source_span(self) -> slice:
        return slice(self.source_offset, self.source_offset + self.source_length)

    @property
    def crop_span(self) -> slice:
        return slice(self.crop_offset, self.crop_offset + self.crop_length)


def resize_with_pillow(image: Image.Image, columns: AxisPlan, rows: AxisPlan, resample: int) -> np.ndarray:
    """Returns (height, width, 3), uint8. A crop that is larger than the resized image is padded with black."""
    image = crop_image(image, columns.source_span, rows.source_span)
    image = image.resize((columns.resized_length, rows.resized_length), resample)
    return np.asarray(crop_image(image, columns.crop_span, rows.crop_span))


def crop_image(image: Image.Image, columns: slice, rows: slice) -> Image.Image:
    box = (columns.start, rows.start, columns.stop, rows.stop)
    return image if box == (0, 0, *image.size) else image.crop(box)


def resize_with_torch(frames: Sequence[np.ndarray], columns: AxisPlan, rows: AxisPlan, resample: int) -> np.ndarray:
    """Approximates `resize_with_pillow` for all `frames` at once, with PyTorch's kernel for channels-last uint8.

    Args:
        frames: arrays of one shape, (height, width, 3).

    Returns:
        (num_frames, height, width, 3), uint8.
    """
    needs_padding = any(plan.crop_length > plan.resized_length for plan in (columns, rows))
    if resample not in TORCH_MODES or needs_padding:
        return np.stack([resize_with_pillow(Image.fromarray(frame), columns, rows, resample) for frame in frames])
    columns, rows = narrow_to_crop(columns), narrow_to_crop(rows)
    cropped_frames = [frame[rows.source_span, columns.source_span] for frame in frames]
    # The only copy before resizing. `np.array` orders it by row even if the frames are rotated views.
    pixels = torch.from_numpy(np.array(cropped_frames)).movedim(-1, 1)
    # The kernel's horizontal pass is the slower one and runs first, so the rows are reduced in a call before it.
    widths = [columns.source_length] * (rows.resized_length < rows.source_length) + [columns.resized_length]
    for width in widths:
        pixels = functional.interpolate(
            pixels, (rows.resized_length, width), mode=TORCH_MODES[resample], antialias=True
        )
    return pixels.movedim(1, -1).numpy()[:, rows.crop_span, columns.crop_span]


@lru_cache(maxsize=4096)
def narrow_to_crop(plan: AxisPlan) -> AxisPlan:
    """Returns an equivalent plan that resizes little more than what the crop keeps.

    The crop's edges fall between source pixels, and rounding them would shift the image. So the span extends to the
    nearest edges, beyond the filter's radius, at which the source grid and the resized grid coincide.
    """
    stride = plan.source_length / plan.resized_length
    edges = np.arange(plan.resized_length + 1) * stride
    aligned_indices = np.flatnonzero(np.abs(edges - edges.round()) <= MAX_GRID_MISALIGNMENT * max(1, stride))
    margin = math.ceil(FILTER_RADIUS / min(1, stride))
    start = int(aligned_indices[aligned_indices <= plan.crop_span.start - margin].max(initial=0))
    stop = int(aligned_indices[aligned_indices >= plan.crop_span.stop + margin].min(initial=plan.resized_length))
    source_start, source_stop = round(start * stride), round(stop * stride)
    return plan._replace(
        source_offset=plan.source_offset + source_start,
        source_length=source_stop - source_start,
        resized_length=stop - start,
        crop_offset=plan.crop_offset - start,
    )
