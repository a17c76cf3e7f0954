"""SwinPDE's processor: videos and texts to model inputs, and generated tokens to text."""

from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image
from transformers import BatchFeature, PreTrainedTokenizerBase
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from .image_processing_map import MapImageProcessor, is_item_sequence
from .image_reading import IMAGE_SUFFIXES
from .processing_generative import GenerativeProcessor
from .resizing import resize_with_pillow, resize_with_torch
from .video_reading import VideoError, read_video_arrays

MAX_CHUNK_PIXELS = 2**22  # Frames are resized together up to this total, which bounds the memory for large ones.


class SwinPDEImageProcessor(MapImageProcessor):
    """Samples `num_frames` frames of a video and processes each as an image. Built-in ones need torchvision."""

    model_input_names = ["pixel_values_videos"]
    resample = Image.Resampling.BILINEAR

    def __init__(
        self,
        image_size: int = 224,
        do_center_crop: bool = True,
        image_mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        image_std: Sequence[float] = IMAGENET_DEFAULT_STD,
        num_frames: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(image_size, do_center_crop, image_mean, image_std, **kwargs)
        self.num_frames = num_frames

    def split_batch(self, inputs: Any) -> Iterable[Any]:
        return split_video_batch(inputs)

    def load_and_resize(
        self, source: Any, name: str | None = None, *, crop_position: float = 0.5, fast: bool = False
    ) -> np.ndarray:
        """Decodes, resizes and crops one video. The arguments are those for an image, and apply to every frame.

        Returns:
            (num_frames, height, width, 3), uint8.
        """
        resized_frames: list[np.ndarray] = []
        all_frames = read_video_arrays(source, self.num_frames, name, skip_unused=fast)
        # The size may change within a video.
        for (height, width, _), frames in groupby(all_frames, np.shape):
            plans = self.plan_resize(width, height, crop_position)
            if fast:
                while chunk := list(islice(frames, max(1, MAX_CHUNK_PIXELS // (height * width)))):
                    resized_frames.extend(resize_with_torch(chunk, *plans, self.resample))
            else:
                resized_frames += [
                    resize_with_pillow(Image.fromarray(frame), *plans, self.resample) for frame in frames
                ]
        return self.stack_pixels(resized_frames).movedim(1, -1).numpy()


class SwinPDEProcessor(GenerativeProcessor):
    """Converts videos and texts to model inputs, and generated tokens to text."""

    image_processor: SwinPDEImageProcessor

    def __init__(
        self, image_processor: SwinPDEImageProcessor, tokenizer: PreTrainedTokenizerBase, max_text_length: int = 50
    ) -> None:
        super().__init__(image_processor, tokenizer, max_text_length)

    def __call__(  # type: ignore[override]
        self,
        videos: Any = None,
        text: str | Sequence[str] | None = None,
        return_tensors: str | None = None,
        **options: Any,
    ) -> BatchFeature:
        """Returns `pixel_values_videos` for `videos`, and `input_ids` and `attention_mask` for `text`.

        Args:
            videos: one video or a list of them, each in a form that `read_video` takes.
            **options: settings of the image processor, or arguments of the tokenizer.
        """
        if (videos is None and text is None) or "images" in options:
            raise ValueError("pass videos, text or both")
        return super().__call__(videos, text, return_tensors, **options)


def split_video_batch(videos: Any) -> Any:
    """Returns the videos of a batch. A list of frames is one video."""
    if not is_item_sequence(videos):
        return videos if getattr(videos, "ndim", 0) == 5 else [videos]
    if not videos:
        raise VideoError("the list of videos is empty")
    return [list(videos)] if all(map(is_frame, videos)) else videos


def is_frame(item: Any) -> bool:
    if isinstance(item, str | PurePath):
        suffix = PurePath(item).suffix.lower()
        return suffix in IMAGE_SUFFIXES and suffix != ".gif"  # A GIF is read as a video.
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) in (2, 3)
