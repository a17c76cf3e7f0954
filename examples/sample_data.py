"""Generated rows for the examples. As a script, it writes the dataset directories `photos` and `questions`."""

import csv
from pathlib import Path
from typing import Any

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.synthetic import moving_scenes, scenes

Rows = list[dict[str, Any]]


def make_caption_rows(split: str, row_count: int) -> Rows:
    """Returns rows of a PIL `image` and a `caption`. Each image has two rows."""
    examples = scenes.generate_splits(ExampleSchema.CAPTION)[split][:row_count]
    return [{"image": example.media_file.open(), "caption": example.text} for example in examples]


def make_question_rows(split: str, row_count: int) -> Rows:
    """Returns rows of a PIL `image`, a `question` and its `answer`. Each image has three rows."""
    examples = scenes.generate_splits(ExampleSchema.QUESTION)[split][:row_count]
    return [
        {"image": example.media_file.open(), "question": example.text, "answer": example.answers[0]}
        for example in examples
    ]


def make_video_rows(split: str, row_count: int) -> Rows:
    """Returns rows of a `video`, as the bytes of a GIF file, and a `caption`."""
    examples = moving_scenes.generate_splits()[split][:row_count]
    return [{"video": example.media_file.read_bytes(), "caption": example.text} for example in examples]


def write_rows(rows: Rows, directory: Path) -> None:
    """Writes `rows` to a new `directory`, as a `metadata.csv` and one PNG file for each distinct image."""
    directory.mkdir(parents=True)
    columns = [name for name in rows[0] if name != "image"]
    file_names: dict[bytes, str] = {}
    with open(directory / "metadata.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", *columns])
        for row in rows:
            file_name = file_names.setdefault(row["image"].tobytes(), f"{len(file_names):04}.png")
            row["image"].save(directory / file_name)
            writer.writerow([file_name, *(row[name] for name in columns)])


def main(train_row_count: int = 4200, validation_row_count: int = 300) -> None:
    for name, make_rows in (("photos", make_caption_rows), ("questions", make_question_rows)):
        write_rows(make_rows("train", train_row_count), Path(name, "train"))
        write_rows(make_rows("validation", validation_row_count), Path(name, "validation"))


if __name__ == "__main__":
    main()
