"""Decodes an image in any supported form to upright 8-bit RGB."""

import io
import os
import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

try:  # These two are optional, since this file is saved with every checkpoint.
    from pillow_heif import register_heif_opener
except ImportError:
    pass
else:
    register_heif_opener()
try:
    from simplejpeg import decode_jpeg
except ImportError:
    decode_jpeg = None

# The Pillow formats that are decoded. Others are excluded because some run external programs: EPS starts Ghostscript.
SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif", ".hif"),
    "JPEG2000": (".jp2",),
    "PPM": (".ppm", ".pgm", ".pbm"),
}
IMAGE_SUFFIXES = tuple(suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes)
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
PNG_METADATA_ERRORS = (UnidentifiedImageError, SyntaxError, ValueError)
EXIF_ERRORS = (OSError, SyntaxError, ValueError, TypeError, OverflowError, struct.error)


class ImageError(ValueError):
    """An image cannot be read. The message names it and the cause."""


def read_image(source: Any, name: str | None = None, min_side: int | None = None) -> Image.Image:
    """Returns an image as a viewer displays it: rotated by its EXIF orientation, on white, and in 8-bit RGB.

    Args:
        source: a path, the bytes of a file, a PIL image, an array, a tensor, or an undecoded cell of a
            `datasets.Dataset`. URLs are not fetched.
        name: what an `ImageError` calls the image. By default, its path.
        min_side: if given, a JPEG is decoded at down to an eighth of its size, while both sides stay this long.
    """
    source = unwrap_dataset_cell(source)
    if isinstance(source, np.ndarray | torch.Tensor):
        return to_rgb(array_to_image(source))
    if isinstance(source, str | os.PathLike):
        name = name or os.fspath(source)
    elif not isinstance(source, bytes | Image.Image):
        raise ImageError(f"an image must be a path, bytes, a PIL image, an array or a tensor, not {type(source)}")
    name = name or getattr(source, "filename", None) or "the image"
    try:
        if isinstance(source, Image.Image):
            return to_rgb(source)
        return to_rgb(decode_image(source, min_side))
    except UnidentifiedImageError:
        hint = "" if "HEIF" in Image.OPEN else "; for HEIC, run `pip install pillow-heif`"
        raise ImageError(
            f"cannot read {name}: its content is not an image in a supported format "
            f"({', '.join(get_available_formats())}){hint}"
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise ImageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def read_image_array(source: Any, name: str | None = None, min_side: int | None = None) -> np.ndarray:
    """Returns the pixels of `read_image` as (height, width, 3), uint8. The array may be read-only.

    simplejpeg decodes an upright RGB or grayscale JPEG directly into the array, in two thirds of Pillow's time.
    """
    if decode_jpeg and not min_side and isinstance(source, bytes | str | os.PathLike):
        # `read_image` handles every other file, and reports the errors.
        with suppress(OSError, ValueError, Image.DecompressionBombError):
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=["JPEG"]) as header:
                is_supported = header.mode in ("RGB", "L") and get_transpose_method(header) is None
            if is_supported:
                return decode_jpeg(source if isinstance(source, bytes) else Path(source).read_bytes())
    return np.asarray(read_image(source, name, min_side))


def unwrap_dataset_cell(source: Any) -> Any:
    """Returns the bytes or path in a cell of an `Image` or `Video` column with `decode=False`, or else `source`."""
    if isinstance(source, Mapping) and source.keys() == {"bytes", "path"}:
        return source["bytes"] or source["path"]
    return source


def get_available_formats() -> list[str]:
    Image.init()
    return [name for name in SUFFIXES_BY_FORMAT if name in Image.OPEN]


def decode_image(source: Any, min_side: int | None) -> Image.Image:
    """Decodes a path or bytes. Pillow rejects a PNG with large or corrupt metadata, so that is retried without it."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            return load_pixels(file, min_side)
        except PNG_METADATA_ERRORS:
            file.seek(0)
            if file.read(len(PNG_SIGNATURE)) != PNG_SIGNATURE:
                raise
            return load_pixels(io.BytesIO(PNG_SIGNATURE + strip_png_metadata(file.read())), min_side)


def load_pixels(file: Any, min_side: int | None) -> Image.Image:
    image = Image.open(file, formats=get_available_formats())
    if min_side:
        image.draft(None, (min_side, min_side))
    image.load()
    get_transpose_method(image)  # Caches the EXIF block, which TIFF reads from the open file.
    return image


def strip_png_metadata(chunks: bytes) -> bytes:
    """Keeps the chunks that define the pixels, and the EXIF chunk if its checksum is correct."""
    retained, offset = bytearray(), 0
    while offset + 8 <= len(chunks):
        length, chunk_type = struct.unpack_from(">I4s", chunks, offset)
        chunk = chunks[offset : offset + length + 12]
        is_valid_exif = chunk_type == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk_type in PNG_PIXEL_CHUNKS or is_valid_exif:
            retained += chunk
        offset += len(chunk)
    return bytes(retained)


def get_transpose_method(image: Image.Image) -> Image.Transpose | None:
    """Returns the operation that the EXIF orientation requires, or `None` if it is upright, absent or unreadable."""
    try:
        return TRANSPOSE_BY_ORIENTATION.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except EXIF_ERRORS:
        return None


def to_rgb(image: Image.Image) -> Image.Image:
    image.load()
    # `ImageOps.exif_transpose` also rewrites the EXIF block, which raises on a mistyped tag.
    if (method := get_transpose_method(image)) is not None:
        image = image.transpose(method)
        # The orientation is removed so that a second call does not apply it again.
        image.info = {key: value for key, value in image.info.items() if key in ("transparency", "icc_profile")}
    if image.mode.startswith("I;16"):
        image = array_to_image(np.asarray(image).astype(np.uint16))
    elif image.mode in ("I", "F"):
        image = array_to_image(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def array_to_image(array: np.ndarray | torch.Tensor) -> Image.Image:
    """Converts (height, width), or 1, 3 or 4 channels first or last. If ambiguous, only a tensor has them first."""
    channel_axes = (-1, 0)
    if isinstance(array, torch.Tensor):
        channel_axes = (0, -1)
        array = tensor_to_numpy(array)
    shape = array.shape
    if array.ndim == 2:
        array, channel_axes = array[..., None], (-1, -1)
    axis = next((axis for axis in channel_axes if array.ndim == 3 and array.shape[axis] in (1, 3, 4)), None)
    if axis is None or array.size == 0:
        raise ImageError(f"an image array must be (height, width) or have 1, 3 or 4 channels, not shape {shape}")
    pixels = to_uint8(np.moveaxis(array, axis, -1))
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def tensor_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def to_uint8(array: np.ndarray) -> np.ndarray:
    """Scales to 8 bits. The range of floats is 0 to 1 or 0 to 255, and that of integers 0 to 255 or 0 to 65,535."""
    if array.dtype == np.uint8:
        return array
    low, high = array.min(), array.max()
    if array.dtype.kind in "fb":
        max_value = 1 if high <= 1.01 else 255  # Resampling overshoots slightly.
    else:
        max_value = 65535 if array.dtype == np.uint16 or high > 255 else 255
    if not -0.01 * max_value <= low <= high <= 1.01 * max_value:
        raise ImageError(f"pixel values range from {low} to {high}; pass them unnormalized, from 0 to 1 or 0 to 255")
    return (array * (255 / max_value)).round().clip(0, 255).astype(np.uint8)
