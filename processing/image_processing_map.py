"""The image processor: images to pixel tensors, without torchvision."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature
from transformers.image_processing_utils import get_size_dict
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from .image_reading import ImageError, read_image, read_image_array
from .processor_migration import migrate_processor_values
from .resizing import AxisPlan, resize_with_pillow, resize_with_torch

# Beyond this aspect ratio the longer side is cropped first, which bounds the memory of the resized image.
MAX_RESIZED_ASPECT_RATIO = 16
# The settings that a call, the constructor and `from_pretrained` accept.
IMAGE_SETTINGS = (
    *("image_size", "size", "crop_size", "do_resize", "resample", "do_center_crop", "floor_crop_offset"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "do_convert_rgb", "reduced_jpeg"),
)


class MapImageProcessor(BaseImageProcessor):
    """Resizes, crops, rescales and normalizes images, with the settings of Transformers' built-in image processors.

    Calling it runs three steps, which are also public: `load_and_resize`, `stack_pixels` and `normalize_pixels`.

    Args:
        image_size: sets `size` and `crop_size` for an output of `image_size` x `image_size` pixels.
        do_center_crop: whether to keep the aspect ratio and crop the center. Otherwise the whole image is stretched.
        image_mean, image_std: the statistics of each channel, after rescaling.
        **kwargs: the other `IMAGE_SETTINGS`. A `size` without a `crop_size` sets both. `do_convert_rgb` has no effect,
            because every model takes RGB. `floor_crop_offset` rounds an odd crop margin down, as Transformers does,
            instead of to even, as torchvision does. `reduced_jpeg` decodes a large JPEG at a fraction of its size,
            which is several times as fast and changes the pixels slightly.

    Example:
        >>> MapImageProcessor(224)(Image.new("RGB", (640, 480)), return_tensors="pt")["pixel_values"].shape
        torch.Size([1, 3, 224, 224])
    """

    model_input_names = ["pixel_values"]
    _auto_class = "AutoImageProcessor"

    size: dict[str, int]
    crop_size: dict[str, int]
    do_center_crop: bool
    image_mean: list[float]
    image_std: list[float]
    # These defaults also apply to format 1 checkpoints, which do not store them.
    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    rescale_factor = 1 / 255
    resample: int = Image.Resampling.BICUBIC
    floor_crop_offset = reduced_jpeg = False

    def __init__(
        self,
        image_size: int = 288,
        do_center_crop: bool = True,
        image_mean: Sequence[float] = OPENAI_CLIP_MEAN,
        image_std: Sequence[float] = OPENAI_CLIP_STD,
        **kwargs: Any,
    ) -> None:
        kwargs = migrate_processor_values(kwargs)
        self.do_center_crop = kwargs.pop("do_center_crop", do_center_crop)
        self.image_size = image_size
        settings = pop_image_settings(kwargs)
        super().__init__(**kwargs)
        # Only instance attributes are saved.
        self.__dict__.update({name: getattr(self, name) for name in IMAGE_SETTINGS[1:] if hasattr(self, name)})
        self.update_settings(image_mean=image_mean, image_std=image_std, **settings)

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Applies the settings in `kwargs` after the stored ones, so that a new `size` also replaces `crop_size`."""
        settings = pop_image_settings(kwargs)
        result = super().from_dict(image_processor_dict, **kwargs)
        (result[0] if isinstance(result, tuple) else result).update_settings(**settings)
        return result

    @property
    def pixel_input_name(self) -> str:
        """The argument of the model's `forward` that takes the pixels."""
        return self.model_input_names[0]

    @property
    def image_size(self) -> int:
        """The longer side of the output, in pixels."""
        return max((self.crop_size if self.do_center_crop else self.size).values())

    @image_size.setter
    def image_size(self, side: int) -> None:
        self.crop_size = {"height": side, "width": side}
        self.size = {"shortest_edge": side} if self.do_center_crop else dict(self.crop_size)

    def update_settings(self, size: Any = None, crop_size: Any = None, **settings: Any) -> None:
        """Sets those of `IMAGE_SETTINGS` that are not `None`."""
        if unknown_names := settings.keys() - set(IMAGE_SETTINGS):
            raise make_unknown_setting_error(min(unknown_names))
        settings = {name: value for name, value in settings.items() if value is not None}
        for name in settings.keys() & {"image_mean", "image_std"}:
            settings[name] = np.broadcast_to(settings[name], 3).tolist()
        side = settings.pop("image_size", None)
        if settings.get("do_center_crop", self.do_center_crop) != self.do_center_crop:
            side = side or self.image_size
        self.__dict__.update(settings)
        if side is not None:
            self.image_size = side
        if size is not None:
            self.size = dict(get_size_dict(size, default_to_square=not self.do_center_crop))
            if self.size.keys() not in ({"shortest_edge"}, {"height", "width"}):
                raise ValueError(f"size must be a number, or have shortest_edge, or height and width, not {size}")
            self.crop_size = {axis: self.size.get(axis) or self.size["shortest_edge"] for axis in ("height", "width")}
        if crop_size is not None:
            self.crop_size = dict(get_size_dict(crop_size, param_name="crop_size"))

    def with_settings(self, **settings: Any) -> Self:
        """Returns a copy with other `settings`."""
        image_processor = copy.copy(self)
        image_processor.update_settings(**settings)
        return image_processor

    def preprocess(self, images: Any, return_tensors: str | None = None, **settings: Any) -> BatchFeature:
        """Converts one image, a batch as an array, or nested lists of images to a batch of normalized pixels."""
        image_processor = self.with_settings(**settings)
        pixels = image_processor.compute_pixel_values(map(image_processor.load_and_resize, self.split_batch(images)))
        return BatchFeature({self.pixel_input_name: pixels.numpy()}, tensor_type=return_tensors)

    def split_batch(self, inputs: Any) -> Iterable[Any]:
        """Returns the items of a batch, each as `load_and_resize` takes it."""
        return flatten_images(inputs)

    def load_and_resize(
        self, source: Any, name: str | None = None, *, crop_position: float = 0.5, fast: bool = False
    ) -> np.ndarray:
        """Decodes, resizes and crops one image.

        Args:
            source: anything that `read_image` takes.
            name: what an `ImageError` calls the image.
            crop_position: where the crop lies along each side, from 0 to 1. The center is 0.5.
            fast: whether to crop first and resize with PyTorch's vectorized kernel, as training does. The pixels then
                differ from the exact ones by less than one level on average.

        Returns:
            (height, width, 3), uint8.
        """
        min_side = max(self.size.values()) if self.reduced_jpeg and self.do_resize else None
        if fast:
            pixels = read_image_array(source, name, min_side)
            height, width, _ = pixels.shape
            return resize_with_torch([pixels], *self.plan_resize(width, height, crop_position), self.resample)[0]
        image = read_image(source, name, min_side)
        return resize_with_pillow(image, *self.plan_resize(*image.size, crop_position), self.resample)

    def plan_resize(self, width: int, height: int, crop_position: float) -> tuple[AxisPlan, AxisPlan]:
        """Returns the geometry of resizing and cropping an image of this size, for its columns and for its rows."""
        shorter_side, shortest_edge = min(width, height), self.size.get("shortest_edge")

        def compute_offset(margin: int) -> int:
            return int(margin * crop_position) if self.floor_crop_offset else round(margin * crop_position)

        def plan_axis(axis: str, length: int) -> AxisPlan:
            source_length = resized_length = length
            if self.do_resize and shortest_edge:
                source_length = min(length, shorter_side * MAX_RESIZED_ASPECT_RATIO)
                resized_length = source_length * shortest_edge // shorter_side
            elif self.do_resize:
                resized_length = self.size[axis]
            crop_length = self.crop_size[axis] if self.do_center_crop else resized_length
            source_offset, crop_offset = map(compute_offset, (length - source_length, resized_length - crop_length))
            return AxisPlan(source_offset, source_length, resized_length, crop_offset, crop_length)

        return plan_axis("width", width), plan_axis("height", height)

    def stack_pixels(self, resized_images: Iterable[np.ndarray]) -> torch.Tensor:
        """Stacks results of `load_and_resize` into a uint8 batch, (batch_size, ..., 3, height, width).

        The channels stay last in memory. `normalize_pixels` reorders them, on the device.
        """
        if not (arrays := list(resized_images)):
            raise ImageError("the list of images is empty")
        if len(shapes := {array.shape[-3:-1] for array in arrays}) > 1:
            raise ImageError(f"images of the sizes {sorted(shapes)} cannot form one batch; set do_resize and size")
        return torch.from_numpy(np.stack(arrays)).movedim(-1, -3)

    def normalize_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        """Rescales and normalizes a result of `stack_pixels` on its own device, and returns contiguous float32."""
        pixels = pixels.contiguous().to(torch.float32, copy=True)  # Reordering is faster in uint8.
        if self.do_rescale:
            pixels.div_(1 / self.rescale_factor)
        if self.do_normalize:
            # Scalars, because copying a tensor of statistics to a GPU would block the host.
            for channel, mean, std in zip(pixels.unbind(-3), self.image_mean, self.image_std, strict=True):
                channel.sub_(mean).div_(std)
        return pixels

    def compute_pixel_values(self, resized_images: Iterable[np.ndarray]) -> torch.Tensor:
        """Stacks and normalizes results of `load_and_resize`."""
        return self.normalize_pixels(self.stack_pixels(resized_images))


def pop_image_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the `IMAGE_SETTINGS` from `options`, and returns them."""
    return {name: options.pop(name) for name in IMAGE_SETTINGS if name in options}


def make_unknown_setting_error(name: str) -> TypeError:
    return TypeError(f"unknown image setting {name!r}; the settings are {', '.join(IMAGE_SETTINGS)}")


def is_item_sequence(value: Any) -> bool:
    """Whether `value` is a list, a tuple or a dataset column, as opposed to one path or the bytes of one file."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def flatten_images(images: Any) -> Iterator[Any]:
    if is_item_sequence(images) or getattr(images, "ndim", 0) > 3:
        for item in images:
            yield from flatten_images(item)
    else:
        yield images
