"""Decodes a video in any supported form to upright RGB frames, evenly spaced in time. Only files need PyAV."""

import io
import os
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from .image_reading import ImageError, read_image, read_image_array, tensor_to_numpy, to_uint8, unwrap_dataset_cell

# Playlist formats are excluded, because FFmpeg would open the files and URLs that they list.
CONTAINER_FORMATS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf"
SEEKABLE_FORMATS = {"mov", "matroska", "avi", "flv", "asf"}  # In the others, a seek may stop between key frames.
EXACT_TIMING_FORMATS = {"mov", "matroska"}  # Their durations and presentation timestamps are exact.
SEEK_MARGIN_SECONDS = 1
FAR_FUTURE_SECONDS = 10**7
MAX_REORDERED_FRAMES = 16  # H.264's limit
MAX_FRAME_PIXELS = 8192 * 8192
MAX_HOURS = 24


class VideoError(ImageError):
    """A video cannot be read. The message names it and the cause."""


def read_video(source: Any, num_frames: int, name: str | None = None) -> Iterator[Image.Image]:
    """Yields `num_frames` frames, evenly spaced from the first to the last. A short video has repeated frames.

    Args:
        source: a path, the bytes of a file, an array or a tensor with time first, a list of frames, or an undecoded
            cell of a `datasets.Dataset`.
        name: what a `VideoError` calls the video. By default, its path.
    """
    return map(Image.fromarray, read_video_arrays(source, num_frames, name))


def read_video_arrays(
    source: Any, num_frames: int, name: str | None = None, skip_unused: bool = False
) -> Iterator[np.ndarray]:
    """Yields the frames of `read_video` as (height, width, 3), uint8. The arrays may be read-only views.

    Args:
        skip_unused: whether to skip decoding H.264 frames that are neither sampled nor referenced by other frames.
    """
    source = unwrap_dataset_cell(source)
    if isinstance(source, str | os.PathLike | bytes):
        name = name or ("the video" if isinstance(source, bytes) else os.fspath(source))
        return read_video_file(source, num_frames, name, skip_unused)
    if not (isinstance(source, list | tuple) or getattr(source, "ndim", 0) == 4):
        description = f"shape {tuple(source.shape)}" if hasattr(source, "shape") else type(source)
        raise VideoError(
            f"a video must be a path, bytes, a list of frames or an array of 4 dimensions, not {description}"
        )
    if 0 in getattr(source, "shape", [len(source)]):
        raise VideoError("the video has no frames")
    indices = [int(position + Fraction(1, 2)) for position in space_evenly(0, len(source) - 1, num_frames)]
    if isinstance(source, list | tuple):
        return (np.asarray(read_image(source[index])) for index in indices)
    # The value range is inferred from all frames together, since a dark frame alone would suggest 0 to 1.
    if isinstance(source, torch.Tensor):
        return map(read_image_array, torch.from_numpy(to_uint8(tensor_to_numpy(source[indices]))))
    return map(read_image_array, to_uint8(source[indices]))


def space_evenly(first: int, last: int, num_frames: int) -> list[Fraction]:
    """Returns `num_frames` positions from `first` to `last`. A single position is the midpoint."""
    ratios = [Fraction(step, num_frames - 1) for step in range(num_frames)] if num_frames > 1 else [Fraction(1, 2)]
    return [first + (last - first) * ratio for ratio in ratios]


def read_video_file(source: Any, num_frames: int, name: str, skip_unused: bool) -> Iterator[np.ndarray]:
    try:
        import av
    except ImportError:
        raise VideoError(f"cannot read {name} without PyAV; run `pip install av`, or pass arrays of frames") from None
    try:
        with open_video_stream(av, source) as stream, open_video_stream(av, source) as probe_stream:
            reformatter = av.video.reformatter.VideoReformatter()  # Shared, since its setup costs as much as a frame.
            for frame in sample_frames(stream, probe_stream, num_frames, skip_unused):
                yield convert_to_displayed_pixels(frame, stream, reformatter)
    except av.InvalidDataError:
        raise VideoError(f"cannot read {name}: it is corrupt, truncated, or not a video in a known format") from None
    except (av.FFmpegError, OSError, VideoError) as error:
        raise VideoError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def open_video_stream(av: Any, source: Any) -> Iterator[Any]:
    """Yields the video stream. FFmpeg gets an open file, because it would interpret a name as a URL or a pattern."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            container = av.open(file, container_options={"format_whitelist": CONTAINER_FORMATS})
        except av.ArgumentError:
            raise VideoError("it is not a video in a known format, such as MP4, WebM, MKV, MOV, AVI or GIF") from None
        with container:
            streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            if streams and streams[0].codec_context is None:
                raise VideoError("FFmpeg has no decoder for its video")
            if not streams:
                raise VideoError("it has no video stream" + (", only audio" if container.streams.audio else ""))
            check_size_limits(streams[0])
            yield streams[0]


def check_size_limits(stream: Any) -> None:
    """Checks the header against the limits, and limits the decoder too, since a frame may exceed the header's size."""
    codec = stream.codec_context
    width, height = round(codec.width * max(1, stream.sample_aspect_ratio or 1)), codec.height
    if width * height > MAX_FRAME_PIXELS:
        raise VideoError(f"its frames have {width} x {height} pixels, and the limit is {MAX_FRAME_PIXELS:,}")
    if (hours := (stream.container.duration or 0) / 3.6e9) > MAX_HOURS:
        raise VideoError(f"it lasts {hours:.0f} hours, and the limit is {MAX_HOURS}")
    codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}


def sample_frames(stream: Any, probe_stream: Any, num_frames: int, skip_unused: bool) -> Iterator[Any]:
    """Yields the frames that are displayed at evenly spaced times.

    Args:
        probe_stream: a second handle on the same stream, for reading packets ahead without decoding them.
    """
    skipper = FrameSkipper()
    frames = iterate_timed_frames(stream, skipper)
    if (first_item := next(frames, None)) is None:
        raise VideoError("it has no frames")
    (start_time, current_frame), next_item = first_item, next(frames, None)
    target_times = space_evenly(start_time, max(start_time, find_last_frame_time(probe_stream)), num_frames)
    # Half a frame later, the displayed frame is the nearest one.
    half_frame = 1 / (2 * stream.guessed_rate * stream.time_base) if stream.guessed_rate else 0
    if skip_unused and stream.codec_context.name == "h264" and get_container_format(stream) in EXACT_TIMING_FORMATS:
        skipper.sample_times = [target_time + half_frame for target_time in target_times]
    for target_time in target_times:
        if next_item and (seek_time := find_preceding_key_frame(probe_stream, target_time, next_item[0])) is not None:
            stream.container.seek(seek_time, stream=stream)
            frames = iterate_timed_frames(stream, skipper)
            next_item = next(frames, None)
        while next_item and next_item[0] <= target_time + half_frame:
            (_, current_frame), next_item = next_item, next(frames, None)
        yield current_frame


class FrameSkipper:
    """Tells which packets hold a frame that is not displayed at any of the sorted `sample_times`, once they are set."""

    def __init__(self) -> None:
        self.sample_times: Sequence[Fraction] = ()
        self.recent_times: deque[int] = deque(maxlen=MAX_REORDERED_FRAMES)

    def is_unused(self, packet: Any) -> bool:
        """Takes packets in decoding order, in which a B-frame follows a frame that ends its time on display."""
        if not self.sample_times or packet.pts is None or packet.is_discard:
            return False
        end_time = min((time for time in self.recent_times if time > packet.pts), default=None)
        self.recent_times.append(packet.pts)
        if end_time is None:
            return False
        return bisect_left(self.sample_times, packet.pts) == bisect_left(self.sample_times, end_time)


def iterate_timed_frames(stream: Any, skipper: FrameSkipper) -> Iterator[tuple[int, Any]]:
    """Yields each frame with its timestamp. AVI stores only decoding timestamps, which frames lag by a fixed delay."""
    time, start, delay = -1, None, None
    for packet in iterate_packets(stream):
        # FFmpeg still decodes an unused frame that another frame references.
        stream.codec_context.skip_frame = "NONREF" if skipper.is_unused(packet) else "DEFAULT"
        start = packet.dts if start is None else start
        for frame in packet.decode():
            timestamp = frame.pts
            if get_container_format(stream) == "avi":
                delay = (frame.dts or start) - start if delay is None else delay
                timestamp = None if frame.dts is None else frame.dts - delay
            time = time + (frame.duration or 1) if timestamp is None else timestamp
            yield time, frame


def get_packet_time(packet: Any) -> int | None:
    return packet.dts if packet.pts is None or get_container_format(packet.stream) == "avi" else packet.pts


def iterate_packets(stream: Any, *other_streams: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream, *other_streams):
        if packet.is_corrupt and packet.stream is stream:
            raise VideoError("it is corrupt or truncated")
        yield packet


def find_last_frame_time(stream: Any) -> int:
    """Returns the last frame's timestamp from the final packets, since a header's frame count is unreliable."""
    container, last_frame_time, end_seconds = stream.container, 0, 0
    if get_container_format(stream) in SEEKABLE_FORMATS:
        container.seek(int(FAR_FUTURE_SECONDS / stream.time_base), stream=stream)
    for packet in iterate_packets(stream, *chain(container.streams.audio, container.streams.subtitles)):
        if (time := get_packet_time(packet)) is not None:
            end_seconds = max(end_seconds, (time + (packet.duration or 0)) * packet.time_base)
            if packet.stream is stream and not packet.is_discard:
                last_frame_time = max(last_frame_time, time)
    header_seconds = (container.duration or 0) / 1e6
    if get_container_format(stream) in EXACT_TIMING_FORMATS and end_seconds < 0.9 * header_seconds - 1:
        raise VideoError(f"it is truncated: it ends before the {header_seconds:.0f} seconds that its header gives")
    return last_frame_time


def find_preceding_key_frame(stream: Any, target_time: Fraction, min_time: int) -> int | None:
    """Returns a timestamp to seek to, if its key frame is later than `min_time`, so that seeking saves decoding."""
    time = int(target_time - SEEK_MARGIN_SECONDS / stream.time_base)
    if get_container_format(stream) not in SEEKABLE_FORMATS or time <= min_time:
        return None
    stream.container.seek(time, stream=stream)
    packet = next(iterate_packets(stream))
    key_frame_time = get_packet_time(packet)
    return (
        time if packet.is_keyframe and key_frame_time is not None and min_time < key_frame_time <= target_time else None
    )


def get_container_format(stream: Any) -> str:
    return stream.container.format.name.partition(",")[0]


def convert_to_displayed_pixels(frame: Any, stream: Any, reformatter: Any) -> np.ndarray:
    """Returns the frame as a player displays it: with square pixels, and rotated or mirrored by its display matrix."""
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    pixels = reformatter.reformat(frame, width=width, format="rgb24").to_ndarray()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(matrix, dtype=np.int32)[:5]  # (x, y) is displayed at (a x + c y, b x + d y).
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return pixels
