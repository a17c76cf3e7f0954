"""Generated videos of a moving colored shape. The direction can be inferred only from the order of the frames."""

import io
import random
from dataclasses import dataclass
from functools import cache
from itertools import product

from PIL import Image, ImageDraw

from mapvl.training.data.examples import Example, MediaFile
from mapvl.training.data.synthetic.scenes import COLORS, SHAPES, draw_shape

SPLIT_SIZES = {"test": 300, "validation": 300, "train": 3000}
FRAME_SIZE, FRAMES, RADIUS = 32, 4, 6
OPPOSITE = {"left": "right", "right": "left", "up": "down", "down": "up"}
PALETTE = [30, 30, 30, *(value for color in COLORS.values() for value in color)]


@dataclass(frozen=True)
class Track:
    """A shape that moves through `positions` along one axis, at `fixed_coordinate` on the other axis."""

    color: str
    shape: str
    is_horizontal: bool
    fixed_coordinate: int
    positions: range

    def render_frames(self) -> list[Image.Image]:
        frames = [Image.new("P", (FRAME_SIZE, FRAME_SIZE)) for _ in self.positions]
        for frame, position in zip(frames, self.positions, strict=True):
            frame.putpalette(PALETTE)
            center = (position, self.fixed_coordinate) if self.is_horizontal else (self.fixed_coordinate, position)
            draw_shape(ImageDraw.Draw(frame), self.shape, *center, RADIUS, 1 + list(COLORS).index(self.color))
        return frames


@cache
def generate_splits() -> dict[str, list[Example]]:
    """Returns the same examples on every call. No track occurs twice in either direction, within or across splits."""
    rng, coordinates = random.Random(0), range(RADIUS, FRAME_SIZE - RADIUS)
    trajectories = [
        positions[:FRAMES]
        for speed in (3, 4, 5)
        for start in range(len(coordinates))
        if len(positions := coordinates[start::speed]) >= FRAMES
    ]
    tracks = [Track(*fields) for fields in product(COLORS, SHAPES, (True, False), coordinates, trajectories)]
    sampled_tracks = iter(rng.sample(tracks, sum(SPLIT_SIZES.values())))
    splits = {
        split: [
            make_example(next(sampled_tracks), rng.random() < 0.5, f"{split} clip {number}") for number in range(size)
        ]
        for split, size in SPLIT_SIZES.items()
    }
    return dict(reversed(splits.items()))


def make_example(track: Track, is_reversed: bool, name: str) -> Example:
    first_frame, *other_frames = track.render_frames()[:: -1 if is_reversed else 1]
    first_frame.save(file := io.BytesIO(), "GIF", append_images=other_frames, duration=200, optimize=False)
    direction = "right" if track.is_horizontal else "down"
    caption = f"a {track.color} {track.shape} moves {OPPOSITE[direction] if is_reversed else direction}"
    return Example((MediaFile(name, file.getvalue),), caption)
