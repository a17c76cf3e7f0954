"""Image and video decoding, and the processors. Importing this registers them with Transformers' Auto classes.

These files are saved with every checkpoint, so they import each other only as `from .name import ...`.
"""

from importlib import import_module

from transformers import AutoImageProcessor, AutoProcessor, PreTrainedConfig

from .image_processing_map import MapImageProcessor
from .image_reading import ImageError, read_image
from .processing_map import MapProcessor
from .processing_swinpde import SwinPDEImageProcessor, SwinPDEProcessor
from .processing_univl import UniVLProcessor
from .video_reading import VideoError, read_video

__all__ = [
    "ImageError",
    "MapImageProcessor",
    "MapProcessor",
    "SwinPDEImageProcessor",
    "SwinPDEProcessor",
    "UniVLProcessor",
    "VideoError",
    "read_image",
    "read_video",
]


def _create_registry_key() -> type[PreTrainedConfig]:
    """Returns a new config class. Processors are registered under one but looked up by name, so any class works."""
    return type("RegistryKey", (PreTrainedConfig,), {})


for _class in (MapImageProcessor, SwinPDEImageProcessor):
    AutoImageProcessor.register(_create_registry_key(), image_processor_classes={"pil": _class}, exist_ok=True)
for _processor_class in (MapProcessor, UniVLProcessor, SwinPDEProcessor):
    AutoProcessor.register(_create_registry_key(), _processor_class, exist_ok=True)

# A format 1 checkpoint's own pipelines cannot use these processors. An installed config selects ours instead.
import_module("mapvl.modeling")
