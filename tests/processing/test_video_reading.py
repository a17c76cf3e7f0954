"""Video decoding. Each test frame encodes its index as twelve black or white bars."""

import io
import sys
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from mapvl.processing import SwinPDEImageProcessor, SwinPDEProcessor, VideoError, read_video, video_reading
from mapvl.training.initialization.tokenizers import build_tokenizer

BITS = 12
CONTAINERS = {
    "h264.mp4": "libx264",
    "hevc.mov": "libx265",
    "h264.mkv": "libx264",
    "vp9.webm": "libvpx-vp9",
    "mpeg4.avi": "mpeg4",
    "h264.avi": "libx264",
    "mjpeg.avi": "mjpeg",
    "h264.ts": "libx264",
    "palette.gif": "gif",
}


def render_frame(index):
    bars = np.repeat([255 * (index >> bit & 1) for bit in range(BITS)], 8).astype(np.uint8)
    return np.tile(bars[None, :, None], (32, 1, 3))


def decode_indices(frames):
    return [sum((np.asarray(frame)[16, 4 + 8 * bit, 1] > 127) << bit for bit in range(BITS)) for frame in frames]


def write_video(path, ticks, codec="libx264", key_frame_interval=12, prepare=None, render=render_frame, **options):
    """Frame i is displayed from `ticks[i]` tenths of a second."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=10, options={"sc_threshold": "0"} if codec == "libx264" else {})
        stream.cctx.gop_size = key_frame_interval
        stream.cctx.height, stream.cctx.width, _ = render(0).shape
        stream.cctx.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if prepare:
            prepare(stream)
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(render(index), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("length", [1, 8, 211])
@pytest.mark.parametrize("name", CONTAINERS)
def test_each_container_gives_evenly_spaced_frames(name, length, tmp_path):
    path = write_video(tmp_path / name, range(length), CONTAINERS[name])
    expected = np.linspace(0, length - 1, 8).round().tolist()
    if (name, length) != ("h264.ts", 1):  # FFmpeg cannot recognize such a short stream.
        assert decode_indices(read_video(path, 8)) == decode_indices(read_video(path.read_bytes(), 8)) == expected


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "vp9.webm", "palette.gif"])
def test_variable_frame_rate_is_sampled_by_timestamp(name, tmp_path):
    path = write_video(tmp_path / name, [*range(21), 70, *range(91, 101)], CONTAINERS[name])
    assert decode_indices(read_video(path, 6)) == [0, 20, 20, 20, 21, 31]


def test_late_start_and_missing_index_give_same_frames(tmp_path):
    for path in (
        write_video(tmp_path / "late.mkv", range(500, 711)),
        write_video(tmp_path / "live.webm", range(211), "libvpx-vp9", live="1"),
        write_video(tmp_path / "fragmented.mp4", range(211), movflags="frag_keyframe+empty_moov"),
    ):
        assert decode_indices(read_video(path, 4)) == [0, 70, 140, 210], path


@pytest.mark.parametrize("header_count", [0, 7, 5000])
def test_incorrect_frame_count_in_header_is_ignored(header_count, tmp_path):
    content = bytearray(write_video(tmp_path / "a.avi", range(61), "mpeg4").read_bytes())
    for offset in (content.index(b"avih") + 24, content.index(b"strh") + 40):
        content[offset : offset + 4] = header_count.to_bytes(4, "little")
    assert decode_indices(read_video(bytes(content), 4)) == [0, 20, 40, 60]


@pytest.mark.parametrize(("key_frame_interval", "max_decoded_frames"), [(12, 150), (5000, 3001)])
@pytest.mark.parametrize("name", ["long.mp4", "long.mkv"])
def test_long_video_seeks_and_decodes_no_frame_twice(
    name, key_frame_interval, max_decoded_frames, tmp_path, monkeypatch
):
    path, times = write_video(tmp_path / name, range(3001), key_frame_interval=key_frame_interval), []
    timed_frames = video_reading.iterate_timed_frames
    monkeypatch.setattr(
        video_reading,
        "iterate_timed_frames",
        lambda *args: (times.append(item[0]) or item for item in timed_frames(*args)),
    )
    assert decode_indices(read_video(path, 5)) == [0, 750, 1500, 2250, 3000]
    assert len(set(times)) == len(times) <= max_decoded_frames


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True)])
def test_display_matrix_is_applied(degrees, mirrored, tmp_path):
    image = np.zeros((32, 64, 3), np.uint8)
    image[:16, :16] = 255

    def prepare(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    (frame,) = read_video(write_video(tmp_path / "a.mp4", [0], prepare=prepare, render=lambda _: image), 1)
    expected = np.rot90(image[:, :: -1 if mirrored else 1], degrees // 90)
    assert np.abs(np.asarray(frame) - expected.astype(int)).mean() < 2


def test_non_square_pixels_are_resampled_to_square(tmp_path):
    def prepare(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)

    assert next(read_video(write_video(tmp_path / "a.mp4", [0], prepare=prepare), 1)).size == (16 * BITS, 32)


def test_unusual_videos_give_frames_of_reference_video(shared):
    def read_frames(name):
        return np.stack(list(read_video(shared / "odd-inputs" / name, 8))).astype(int)

    reference = read_frames("upright.mp4")
    adjacent_frame_difference = np.abs(reference[1:] - reference[:-1]).mean()
    for name in ("phone-rotated.mp4", "no-frame-count.webm"):
        assert np.abs(read_frames(name) - reference).mean() < adjacent_frame_difference / 2, name
    short = read_frames("three-frames.mp4")
    assert (len(short), len(np.unique(short, axis=0))) == (8, 3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("truncated.mp4", "truncated"), ("audio-only.mp4", "only audio"), ("error-page.jpg", "not a video")],
)
def test_unreadable_video_raises_error_with_name_and_cause(name, cause, shared):
    with pytest.raises(VideoError, match=f"{name}.*{cause}"):
        list(read_video(shared / "odd-inputs" / name, 4))


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
@pytest.mark.parametrize("ratio", [0.4, 0.6, 0.8])
def test_truncated_file_raises_video_error(name, options, ratio, tmp_path):
    content = write_video(tmp_path / name, range(400), **options).read_bytes()
    with pytest.raises(VideoError, match="truncated"):
        list(read_video(content[: int(ratio * len(content))], 4))


def test_playlist_raises_error_without_opening_listed_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "private.mp4", range(5))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(VideoError, match="not a video"):
        list(read_video("list.mp4", 2))


def test_invalid_sources_raise_video_error(tmp_path):
    with wave.open(audio := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    for source, message in [
        (tmp_path / "absent.mp4", "absent.mp4: No such file"),
        (b"", "the video"),
        (audio.getvalue(), "not a video"),
        ([], "no frames"),
        (np.zeros((8, 8, 3)), r"not shape \(8, 8, 3\)"),
    ]:
        with pytest.raises(VideoError, match=message):
            list(read_video(source, 2))


def test_all_video_input_types_give_same_pixels(tmp_path, monkeypatch):
    processor = SwinPDEProcessor(SwinPDEImageProcessor(16, num_frames=4), build_tokenizer([]))
    frames = np.stack([render_frame(37 * index) for index in range(7)])
    images = [Image.fromarray(frame) for frame in frames]
    images[0].save(path := tmp_path / "a.gif", append_images=images[1:], duration=100)
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    expected = processor(videos=path, return_tensors="pt")["pixel_values_videos"]
    assert expected.shape == (1, 4, 3, 16, 16)
    cell = {"bytes": path.read_bytes(), "path": None}
    assert torch.equal(processor(videos=[cell], return_tensors="pt")["pixel_values_videos"], expected)

    monkeypatch.setitem(sys.modules, "av", None)
    tensor, files = torch.from_numpy(frames).movedim(-1, 1), sorted(tmp_path.glob("*.png"))
    for videos in (frames, [frames], frames[None], tensor, images, [images], list(frames), files, [files]):
        assert torch.equal(processor(videos=videos, return_tensors="pt")["pixel_values_videos"], expected)
    with pytest.raises(VideoError, match=r"a\.gif.*pip install av"):
        processor(videos=[path])


def test_value_range_of_floats_is_inferred_from_all_frames():
    fade = np.array([1.0, 200.0])[:, None, None, None] * np.ones((2, 8, 8, 3))
    assert [frame.getpixel((0, 0))[0] for frame in read_video(fade, 2)] == [1, 200]
