"""Training's loader (`fast=True`), checked against Transformers' CLIP image processor and the exact loader."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers import CLIPImageProcessorPil

from benchmarks.image_loading import encode_jpeg, generate_natural_image
from mapvl.processing import ImageError, MapImageProcessor, SwinPDEImageProcessor, image_reading, video_reading
from tests.processing.test_image_formats import make_exif
from tests.processing.test_video_reading import decode_indices, write_video


@pytest.fixture(params=["simplejpeg", "pillow"])
def jpeg_decoder(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(image_reading, "decode_jpeg", None)
    else:
        pytest.importorskip("simplejpeg")


def compute_mean_difference(pixels, expected):
    assert (pixels.dtype, pixels.shape) == (np.uint8, expected.shape)
    return np.abs(pixels.astype(int) - expected).mean()


def compute_difference_from_exact(image_processor, source, **options):
    fast, exact = (image_processor.load_and_resize(source, fast=fast, **options) for fast in (True, False))
    return compute_mean_difference(fast, exact)


@pytest.mark.usefixtures("jpeg_decoder")
@pytest.mark.parametrize(
    ("size", "mode", "orientation"),
    [
        *((size, "RGB", 1) for size in [(640, 480), (500, 333), (427, 641), (289, 288), (151, 97), (1601, 301)]),
        ((500, 375), "L", 1),
        ((500, 375), "CMYK", 1),
        *(((501, 334), "RGB", orientation) for orientation in (2, 3, 6, 7)),
    ],
)
def test_pixels_differ_from_clip_processor_by_at_most_one_level(size, mode, orientation):
    content = encode_jpeg(generate_natural_image(*size, seed=0).convert(mode), make_exif(orientation))
    reference = CLIPImageProcessorPil(size={"shortest_edge": 288}, crop_size=288, do_rescale=False, do_normalize=False)
    (expected,) = reference(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))["pixel_values"]
    pixels = MapImageProcessor(288, floor_crop_offset=True).load_and_resize(content, fast=True)
    assert compute_mean_difference(pixels, np.moveaxis(np.asarray(expected), 0, -1)) <= 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_center_crop": False},
        {"resample": Image.Resampling.BILINEAR},
        {"resample": Image.Resampling.LANCZOS},
        {"size": 40, "crop_size": 32},
        {"size": 24, "crop_size": 32},
        {"do_resize": False},
    ],
)
@pytest.mark.parametrize("size", [(131, 77), (23, 50), (32, 32), (700, 5)])
@pytest.mark.parametrize("crop_position", [0, 0.37, 1])
def test_each_setting_gives_nearly_exact_pixels(settings, size, crop_position):
    image = generate_natural_image(*size, seed=1)
    assert compute_difference_from_exact(MapImageProcessor(32, **settings), image, crop_position=crop_position) <= 1


@pytest.mark.usefixtures("jpeg_decoder")
@pytest.mark.parametrize("name", ["exif-rotated.jpg", "transparent-corner.png", "grey-16bit.png", "one-pixel.png"])
def test_unusual_file_gives_nearly_exact_pixels(shared, name):
    assert compute_difference_from_exact(MapImageProcessor(32), shared / "odd-inputs" / name) <= 1


@pytest.mark.usefixtures("jpeg_decoder")
def test_unreadable_jpeg_raises_image_error(tmp_path, monkeypatch):
    content = encode_jpeg(generate_natural_image(64, 48, seed=0))
    for source in (content[:-200], content[:100], b"", tmp_path / "missing.jpg"):
        with pytest.raises(ImageError, match="cannot read row 3"):
            MapImageProcessor(32).load_and_resize(source, "row 3", fast=True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ImageError, match="exceeds limit"):
        MapImageProcessor(32).load_and_resize(content, fast=True)


@pytest.mark.parametrize("degrees", [0, 90])
def test_video_gives_nearly_exact_pixels(tmp_path, degrees):
    scene = np.asarray(generate_natural_image(256, 90, seed=0))
    path = write_video(
        tmp_path / "a.mp4",
        range(40),
        prepare=lambda stream: stream.set_display_rotation(degrees),
        render=lambda index: scene[:, 2 * index : 2 * index + 160].copy(),
    )
    assert compute_difference_from_exact(SwinPDEImageProcessor(48, num_frames=6), path, crop_position=0.3) <= 1


def test_frames_of_different_sizes_give_nearly_exact_pixels():
    frames = [generate_natural_image(width, 50, seed=0) for width in (70, 70, 41)]
    assert compute_difference_from_exact(SwinPDEImageProcessor(32, num_frames=3), frames) <= 1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("ticks", [range(100), [*range(41), 70, 73, *range(91, 130)]], ids=["constant", "variable"])
def test_skipping_unused_frames_decodes_fewer_and_samples_same_frames(name, ticks, tmp_path, monkeypatch):
    def force_b_frames(stream):
        stream.cctx.options = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}

    path, decoded_items = write_video(tmp_path / name, ticks, key_frame_interval=30, prepare=force_b_frames), []
    iterate_timed_frames = video_reading.iterate_timed_frames
    monkeypatch.setattr(
        video_reading,
        "iterate_timed_frames",
        lambda *args: (decoded_items.append(item) or item for item in iterate_timed_frames(*args)),
    )

    def sample(num_frames, skip_unused):
        decoded_items.clear()
        return list(video_reading.read_video_arrays(path, num_frames, skip_unused=skip_unused)), len(decoded_items)

    for num_frames in (2, 7, 12, 31):
        (frames, num_decoded), (expected, baseline_num_decoded) = sample(num_frames, True), sample(num_frames, False)
        assert decode_indices(frames) == decode_indices(expected)
        np.testing.assert_array_equal(frames, expected)
        assert num_decoded < baseline_num_decoded
