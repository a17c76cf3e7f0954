"""Generated images of colored shapes, with text for every task, so that every command runs offline."""

import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count

from PIL import Image, ImageDraw

from mapvl.training.data.examples import Example, ExampleSchema, MediaFile

NAME = "scenes"
SPLIT_SIZES = {"test": 300, "validation": 300, "train": 6000}
CELL_SIZE = 16
COLORS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (50, 90, 230),
    "yellow": (240, 220, 50),
    "purple": (160, 60, 200),
    "white": (245, 245, 245),
}
SHAPES = ("circle", "square", "triangle", "cross")
POSITIONS = ("top left", "top", "top right", "left", "centre", "right", "bottom left", "bottom", "bottom right")
NUMBERS = ("zero", "one", "two", "three")
# Predicates that an image neither entails nor contradicts.
NEUTRAL_PREDICATES = ("is heavy", "is new", "was drawn first", "is made of wood")


@dataclass(frozen=True)
class SceneObject:
    position: str
    color: str
    shape: str

    def __str__(self) -> str:
        return f"a {self.color} {self.shape} at the {self.position}"


@dataclass(frozen=True)
class Scene:
    objects: tuple[SceneObject, ...]
    media_file: MediaFile


def generate_splits(schema: ExampleSchema) -> dict[str, list[Example]]:
    """Returns the same examples on every call. No arrangement of objects occurs twice, within or across splits."""
    generate_examples = {
        ExampleSchema.CAPTION: generate_captions,
        ExampleSchema.QUESTION: generate_questions,
        ExampleSchema.HYPOTHESIS: generate_hypotheses,
        ExampleSchema.STATEMENT: generate_statements,
        ExampleSchema.LABEL: generate_class_examples,
    }[schema]
    rng = random.Random(schema.value)
    return {split: list(generate_examples(scenes, rng)) for split, scenes in reversed(generate_scenes().items())}


def list_texts(with_answers: bool = False) -> list[str]:
    """Returns the test texts of every task, from which a tokenizer's vocabulary is built."""
    examples = [
        example
        for schema in ExampleSchema
        if schema is not ExampleSchema.VIDEO
        for example in generate_splits(schema)["test"]
    ]
    return [text for example in examples for text in (example.text, *(example.answers if with_answers else ()))]


@cache
def generate_scenes() -> dict[str, list[Scene]]:
    rng, seen = random.Random(0), set()
    splits: dict[str, list[Scene]] = {split: [] for split in SPLIT_SIZES}
    for split, scenes in splits.items():
        while len(scenes) < SPLIT_SIZES[split]:
            positions = sorted(rng.sample(POSITIONS, rng.choice((2, 2, 3))), key=POSITIONS.index)
            colors = rng.sample(list(COLORS), len(positions))
            objects = tuple(SceneObject(*fields, rng.choice(SHAPES)) for fields in zip(positions, colors, strict=True))
            if objects not in seen:
                seen.add(objects)
                content = io.BytesIO(render_scene(objects, rng))
                scenes.append(Scene(objects, MediaFile(f"{split} scene {len(scenes)}", content.getvalue)))
    return splits


def render_scene(objects: tuple[SceneObject, ...], rng: random.Random) -> bytes:
    image = Image.new("RGB", (3 * CELL_SIZE, 3 * CELL_SIZE), (rng.randint(20, 50),) * 3)
    canvas = ImageDraw.Draw(image)
    for scene_object in objects:
        row, column = divmod(POSITIONS.index(scene_object.position), 3)
        x, y = (CELL_SIZE * index + CELL_SIZE // 2 + rng.randint(-1, 0) for index in (column, row))
        draw_shape(canvas, scene_object.shape, x, y, rng.randint(6, 7), COLORS[scene_object.color])
    file = io.BytesIO()
    image.save(file, "PPM")  # Uncompressed, so that the digest and the holdout are platform-independent.
    return file.getvalue()


def draw_shape(
    canvas: ImageDraw.ImageDraw, shape: str, x: int, y: int, radius: int, color: int | tuple[int, ...]
) -> None:
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if shape == "circle":
        canvas.ellipse((left, top, right, bottom), color)
    elif shape == "square":
        canvas.rectangle((left, top, right, bottom), color)
    elif shape == "triangle":
        canvas.polygon([(x, top), (left, bottom), (right, bottom)], color)
    else:
        canvas.line((left, y, right, y), color, width=3)
        canvas.line((x, top, x, bottom), color, width=3)


def generate_captions(scenes: list[Scene], rng: random.Random) -> Iterator[Example]:
    for scene in scenes:
        for objects in (scene.objects, scene.objects[::-1]):
            yield Example((scene.media_file,), " and ".join(map(str, objects)))


def generate_questions(scenes: list[Scene], rng: random.Random) -> Iterator[Example]:
    question_ids = count()
    for scene in scenes:
        first, second = rng.sample(scene.objects, 2)
        for question, answer in (
            (f"what colour is the shape at the {first.position}?", first.color),
            (f"what shape is the {second.color} one?", second.shape),
            ("how many shapes are there?", NUMBERS[len(scene.objects)]),
        ):
            yield Example((scene.media_file,), question, (answer,), next(question_ids))


def generate_hypotheses(scenes: list[Scene], rng: random.Random) -> Iterator[Example]:
    for scene in scenes:
        scene_object, absent = rng.choice(scene.objects), rng.choice(list_absent_colors(scene))
        for text, label in (
            (f"there is a {scene_object.color} {scene_object.shape}", "entailment"),
            (f"there is a {absent} {scene_object.shape}", "contradiction"),
            (f"the {scene_object.color} {scene_object.shape} {rng.choice(NEUTRAL_PREDICATES)}", "neutral"),
        ):
            yield Example((scene.media_file,), text, (label,))


def generate_statements(scenes: list[Scene], rng: random.Random) -> Iterator[Example]:
    """Yields statements about pairs. As in NLVR2, an image is in one pair, and the text alone predicts no label."""
    for left, right in zip(scenes[::2], scenes[1::2], strict=True):
        for side, scene in (("left", left), ("right", right)):
            present, absent = rng.choice(scene.objects).color, rng.choice(list_absent_colors(scene))
            for color, label in ((present, "true"), (absent, "false")):
                yield Example((left.media_file, right.media_file), f"the {side} image has a {color} shape", (label,))


def generate_class_examples(scenes: list[Scene], rng: random.Random) -> Iterator[Example]:
    """Yields each scene with the class of its first object in reading order."""
    for scene in scenes:
        yield Example((scene.media_file,), "", (f"{scene.objects[0].color} {scene.objects[0].shape}",))


def list_absent_colors(scene: Scene) -> list[str]:
    return [color for color in COLORS if all(scene_object.color != color for scene_object in scene.objects)]
