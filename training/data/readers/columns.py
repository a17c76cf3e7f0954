"""Finds the image, text, answer and id columns of a table."""

import re
from collections.abc import Sequence

from mapvl.training.data.examples import CAPTION_SCHEMAS, ExampleSchema, MediaFile
from mapvl.training.data.readers.cells import parse_cell_texts
from mapvl.training.data.readers.table import (
    ANSWER_COLUMNS,
    CLASS_COLUMNS,
    ID_COLUMNS,
    IMAGE_COLUMNS,
    IMAGE_PAIR_COLUMNS,
    TEXT_COLUMNS,
    VIDEO_COLUMNS,
    NotATableError,
    ReadingOptions,
    Table,
    normalize_column_name,
)
from mapvl.training.utils.errors import UsageError, format_list

NUMBERED_CAPTION_COLUMN = re.compile(r"captions?(_?\d+)?")


class TableColumns:
    """The columns of `table` that `schema` requires: those named in `options`, or else those with a default name.

    Attributes:
        names: all column names.
        images: one column, or two for a pair of images.
        texts: several for numbered caption columns, and none for class labels.
        answer: the column of answers or labels, if there is one.
        id: the column of example ids, if there is one.

    Raises:
        UsageError: a required column is missing. It is a `NotATableError` if no column has a known name.
    """

    def __init__(self, table: Table, schema: ExampleSchema, options: ReadingOptions) -> None:
        self.table, self.schema = table, schema
        self.options = ReadingOptions() if table.has_fixed_schema else options
        self.names = list(dict.fromkeys(name for _, record in table.rows for name in record))
        self.images = self.find_image_columns(self.options.image_columns)
        self.texts = self.find_text_columns(self.options.text_columns)
        self.answer = self.find_answer_column(self.options.answer_columns)
        self.id = next((name for name in ID_COLUMNS if name in self.names), None)

    def find_column(self, role: str, requested_names: Sequence[str], default_names: Sequence[str]) -> str:
        for name in map(normalize_column_name, requested_names or default_names):
            if name in self.names:
                return name
        expected = f"{role} column ({format_list(default_names, 3)})"
        if requested_names:
            expected = f"column {' or '.join(map(repr, requested_names))}"
        # A single JSON object without an image is metadata or a configuration.
        is_single_object = role == "image" and len(self.table.rows) == 1 and self.table.origin.lower().endswith(".json")
        is_table = not is_single_object and not self.options.get_known_columns().isdisjoint(self.names)
        raise (UsageError if is_table else NotATableError)(
            f"{self.table.origin} has no {expected}; its columns are {format_list(self.names)}. "
            f"Name it with --{role}_column"
        )

    def find_image_columns(self, requested_names: Sequence[str]) -> Sequence[str]:
        if self.schema is ExampleSchema.STATEMENT:
            requested_pair = tuple(map(normalize_column_name, requested_names))
            for pair in [requested_pair] if len(requested_pair) == 2 else IMAGE_PAIR_COLUMNS:
                if set(pair) <= set(self.names):
                    return pair
            return [self.find_column("image", requested_names, ("images", "file_names"))]
        embedded_columns = [
            name for name in self.names if any(isinstance(record.get(name), MediaFile) for _, record in self.table.rows)
        ]
        default_names = VIDEO_COLUMNS if self.schema is ExampleSchema.VIDEO else IMAGE_COLUMNS
        candidates = sorted(default_names, key=lambda name: name not in embedded_columns) + embedded_columns
        return [self.find_column("image", requested_names, candidates)]

    def find_text_columns(self, requested_names: Sequence[str]) -> Sequence[str]:
        if self.schema is ExampleSchema.LABEL:
            return []
        caption_columns = list(filter(NUMBERED_CAPTION_COLUMN.fullmatch, self.names))
        if self.schema in CAPTION_SCHEMAS and caption_columns and not requested_names:
            return caption_columns
        return [self.find_column("text", requested_names, TEXT_COLUMNS[self.schema])]

    def find_answer_column(self, requested_names: Sequence[str]) -> str | None:
        """Returns `None` for captions, and for questions of a test split whose answers are not public."""
        if self.schema in CAPTION_SCHEMAS:
            return None
        if self.schema is ExampleSchema.QUESTION and not (requested_names or self.has_answers()):
            return None
        default_names = CLASS_COLUMNS if self.schema is ExampleSchema.LABEL else ANSWER_COLUMNS
        return self.find_column("answer", requested_names, default_names)

    def has_answers(self) -> bool:
        return any(parse_cell_texts(record.get(name)) for _, record in self.table.rows for name in ANSWER_COLUMNS)
