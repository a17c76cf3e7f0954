"""Training's image loader against Transformers' CLIP image processor, from JPEG files in memory to a batch."""

import io
import statistics
import time
import timeit

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.utils import is_torchvision_available

from benchmarks.measurement import BenchmarkResult
from mapvl.processing import MapImageProcessor

IMAGE_SIZE = 288
BATCH_SIZE = 32
NUM_ROUNDS = 9
MAX_MEAN_DIFFERENCE = 1  # in levels of 255


def generate_natural_image(width: int, height: int, seed: int) -> Image.Image:
    """Returns noise with a photograph's power-law spectrum, and less detail in color than in brightness.

    At 640 x 480 and quality 90, its JPEG has about 95 kB, as a photograph's does. Decoding time depends on that size.
    """
    rng = np.random.default_rng(seed)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    channels = []
    for exponent, std in ((1.4, 50), (1.7, 12), (1.7, 12)):
        channel = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(height, width))) / frequency**exponent, (height, width))
        channels.append(Image.fromarray((128 + channel * std / channel.std()).clip(0, 255).astype(np.uint8)))
    return Image.merge("YCbCr", channels).convert("RGB")


def encode_jpeg(image: Image.Image, exif: bytes = b"") -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90, exif=exif)
    return file.getvalue()


def benchmark_image_loading() -> BenchmarkResult:
    """Measures CPU time on one thread. mapvl's batch is uint8, because training normalizes it on the model's device."""
    files = [encode_jpeg(generate_natural_image(640, 480, seed)) for seed in range(BATCH_SIZE)]
    image_processor = MapImageProcessor(IMAGE_SIZE)
    clip_class = transformers.CLIPImageProcessor if is_torchvision_available() else transformers.CLIPImageProcessorPil
    clip_processor = clip_class(size={"shortest_edge": IMAGE_SIZE}, crop_size=IMAGE_SIZE)

    def load_uint8() -> torch.Tensor:
        return image_processor.stack_pixels(image_processor.load_and_resize(file, fast=True) for file in files)

    def load_normalized() -> torch.Tensor:
        return image_processor.normalize_pixels(load_uint8())

    def load_with_clip() -> torch.Tensor:
        return clip_processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")["pixel_values"]

    levels_per_unit = 255 * torch.tensor(image_processor.image_std)[:, None, None]
    difference = ((load_normalized() - load_with_clip()) * levels_per_unit).abs().mean().item()
    assert difference <= MAX_MEAN_DIFFERENCE, f"the pixels differ by {difference:.2f} levels on average"

    num_threads, loaders = torch.get_num_threads(), (load_uint8, load_normalized, load_with_clip)
    torch.set_num_threads(1)
    try:
        rounds = [
            [timeit.timeit(load, timer=time.process_time, number=1) for load in loaders] for _ in range(NUM_ROUNDS)
        ]
    finally:
        torch.set_num_threads(num_threads)
    ours, normalized, baseline = (1000 * statistics.median(times) / BATCH_SIZE for times in zip(*rounds, strict=True))
    note = (
        f"640 x 480 JPEGs of {statistics.mean(map(len, files)) / 1000:.0f} kB to uint8 at {IMAGE_SIZE} px on one core, "
        f"against {clip_class.__name__}; {baseline / normalized:.1f}x if that core also normalizes; "
        f"pixels differ by {difference:.2f} levels on average"
    )
    return BenchmarkResult("image-loading", ours, baseline, "CPU ms per image", note)
