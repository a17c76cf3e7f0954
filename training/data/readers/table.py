"""The unparsed rows of a file, and the default names of their columns."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.utils.errors import UsageError

Record = dict[str, Any]
# A record after its location in the file, such as `line 7`.
LocatedRecord = tuple[str, Record]

# In order of preference.
IMAGE_COLUMNS = (
    *("image", "file_name", "filename", "image_path", "image_file", "image_name", "image_filename", "filepath"),
    *("file_path", "img", "img_path", "path", "file", "photo", "picture", "jpg", "jpeg", "png", "webp", "images"),
    *("flickr30k_id", "image_id"),
)
VIDEO_COLUMNS = (
    *("video", "file_name", "filename", "video_path", "video_file", "video_name", "filepath", "file_path", "clip"),
    *("path", "file", "mp4", "webm", "mkv", "mov", "avi", "gif", "video_id", "videoid", "clip_id"),
)
IMAGE_PAIR_COLUMNS = (
    ("left_image", "right_image"),
    ("image_left", "image_right"),
    ("left", "right"),
    ("left_file_name", "right_file_name"),
    ("image0", "image1"),
    ("image_0", "image_1"),
    ("img0", "img1"),
    ("image1", "image2"),
    ("image_1", "image_2"),
    ("image", "image2"),
)
TEXT_COLUMNS = {
    ExampleSchema.CAPTION: (
        *("caption", "captions", "text", "texts", "txt", "sentence", "sentences", "description", "alt_text"),
        *("raw", "comment"),
    ),
    ExampleSchema.QUESTION: ("question", "text", "query"),
    ExampleSchema.HYPOTHESIS: ("hypothesis", "sentence2", "statement", "sentence", "text"),
    ExampleSchema.STATEMENT: ("statement", "sentence", "text"),
}
TEXT_COLUMNS[ExampleSchema.VIDEO] = TEXT_COLUMNS[ExampleSchema.CAPTION]
ANSWER_COLUMNS = ("answers", "answer", "gold_label", "label", "multiple_choice_answer")
CLASS_COLUMNS = ("label", "labels", "class", "class_name", "category", "fine_label", "target", "cls")
ID_COLUMNS = ("question_id", "identifier", "pairid", "id")
SPLIT_COLUMN = "split"
# The label of an unlabeled row. SNLI uses it where its annotators disagreed.
NO_LABEL = "-"
WEBDATASET_KEY = "__key__"
DEFAULT_ENCODING = "utf-8"


class NotATableError(UsageError):
    """A file has no known column. It is ignored if its directory contains a table that has."""


@dataclass(frozen=True)
class ReadingOptions:
    """Overrides for the column names, the image directory and the text encoding of a dataset."""

    image_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    answer_columns: tuple[str, ...] = ()
    image_dir: Path | None = None
    encoding: str = DEFAULT_ENCODING

    def get_known_columns(self) -> set[str]:
        """Returns the requested and default column names, which distinguish a header from other lines."""
        requested_names = map(normalize_column_name, (*self.image_columns, *self.text_columns, *self.answer_columns))
        default_names = (
            IMAGE_COLUMNS,
            VIDEO_COLUMNS,
            ANSWER_COLUMNS,
            CLASS_COLUMNS,
            *IMAGE_PAIR_COLUMNS,
            *TEXT_COLUMNS.values(),
        )
        return {*requested_names, *(name for names in default_names for name in names)}


@dataclass(frozen=True)
class Table:
    """The rows of one file or one Hub split.

    Attributes:
        origin: its name in messages.
        rows: the records with their locations. An image cell is an unresolved path, a `Path` or a `MediaFile`.
        split: the split that its name denotes. A `split` column overrides it.
        path: its file, if it has one.
        has_fixed_schema: the reader chose the column names, so the user's column options do not apply.
        has_local_paths: it has no file, and its image paths are absolute or relative to the working directory.
        ignores_split_column: the caller assigned `split`, so a column does not override it.
        embeds_images: its format stores image bytes, so a row without an image is a failed download.
        class_names: the name of each class index in a WebDataset `cls` member.
        case_sensitive_labels: labels that are not lower-cased, because they are distinct classes such as `A` and `a`.
    """

    origin: str
    rows: list[LocatedRecord]
    split: str | None = None
    path: Path | None = None
    has_fixed_schema: bool = False
    has_local_paths: bool = False
    ignores_split_column: bool = False
    embeds_images: bool = False
    class_names: tuple[str, ...] = ()
    case_sensitive_labels: frozenset[str] = frozenset()


def find_case_sensitive_labels(class_names: Iterable[str]) -> frozenset[str]:
    """Returns the `class_names` that differ from another only in letter case."""
    names = set(class_names)
    counts = Counter(name.lower() for name in names)
    return frozenset(name for name in names if counts[name.lower()] > 1)


def normalize_column_name(name: object) -> str:
    """Maps `Image Path` and `image-path` to `image_path`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def enumerate_records(unit: str, records: Iterable[Record], first_number: int = 1) -> list[LocatedRecord]:
    return [(f"{unit} {number}", record) for number, record in enumerate(records, start=first_number)]
