"""Image formats, and files whose metadata is invalid."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from mapvl.processing import ImageError, read_image
from mapvl.processing.processing_swinpde import split_video_batch

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
OVERSIZED = zlib.compress(bytes(3 << 20))


def encode_image(image_format, pixels=PIXELS, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_exif(orientation, mistyped=False):
    """With `mistyped`, XResolution is an ASCII string instead of a rational."""
    entries = [struct.pack("<HHII", 274, 3, 1, orientation), *[struct.pack("<HHI4s", 282, 2, 3, b"72")] * mistyped]
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_orientation_is_applied_once_despite_mistyped_tag(image_format, orientation):
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(image_format, exif=make_exif(orientation)))))
    image = read_image(encode_image(image_format, exif=make_exif(orientation, mistyped=True)))
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(read_image(image), expected)


@pytest.mark.parametrize("image_format", ["TIFF", "AVIF", "HEIF"])
def test_orientation_that_the_decoder_applies_is_not_applied_again(image_format):
    image = read_image(encode_image(image_format, exif=make_exif(6)))
    assert image.size == read_image(image).size == (48, 64)


@pytest.mark.parametrize("exif", [b"junkjunk", b"II*\0", b"II*\0\xff\xff\xff\x7f"])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_corrupt_exif_is_ignored(image_format, exif):
    image = read_image(encode_image(image_format, exif=b"Exif\0\0" + exif))
    np.testing.assert_array_equal(image, Image.open(io.BytesIO(encode_image(image_format))))


@pytest.mark.parametrize("offset", [33, -12], ids=["before pixels", "after pixels"])
@pytest.mark.parametrize(
    ("chunk", "checksum_error"),
    [
        pytest.param(b"iCCPname\0\0" + OVERSIZED, 0, id="large profile"),
        pytest.param(b"zTXtname\0\0" + OVERSIZED, 0, id="large text"),
        pytest.param(b"iTXtname\0\1\0\0\0" + OVERSIZED, 0, id="large international text"),
        pytest.param(b"iCCPname\0\7junk", 0, id="unknown compression"),
        pytest.param(b"pHYs\0", 0, id="truncated resolution"),
        pytest.param(b"tEXtname\0text", 1, id="incorrect checksum"),
    ],
)
def test_png_with_invalid_metadata_keeps_pixels_and_orientation(chunk, checksum_error, offset):
    content = encode_image("PNG", exif=make_exif(3))
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk) ^ checksum_error)
    np.testing.assert_array_equal(read_image(content[:offset] + chunk + content[offset:]), PIXELS[::-1, ::-1])


@pytest.mark.parametrize("image_format", ["PNG", "HEIF", "AVIF"])
def test_truncated_pixels_raise_image_error(image_format):
    with pytest.raises(ImageError, match="cannot read truncated"):
        read_image(encode_image(image_format)[:-500], "truncated")


@pytest.mark.parametrize("image_format", ["EPS", "TGA", "PCX"])
def test_unlisted_format_is_not_decoded(image_format):
    with pytest.raises(ImageError, match="not an image in a supported format"):
        read_image(encode_image(image_format))


def test_heic_is_read_as_image_and_as_video_frame(tmp_path):
    pixels = np.full((48, 64, 3), (200, 30, 90), np.uint8)
    (path := tmp_path / "phone.HEIC").write_bytes(encode_image("HEIF", pixels))
    np.testing.assert_allclose(np.asarray(read_image(path), int), pixels, atol=4)
    assert split_video_batch([path, path]) == [[path, path]]
    assert split_video_batch(["a.gif", "b.gif"]) == ["a.gif", "b.gif"]


@pytest.mark.parametrize("name", ["mistyped-exif.jpg", "large-icc.png", "junk-exif.png", "phone.HEIC"])
def test_user_files_are_read_upright(shared, name):
    assert read_image(shared / "user-files" / "images" / name).size == (64, 48)
