"""Converts the records of a table to examples."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mapvl.processing.processing_map import MAX_TEXT_CHARACTERS
from mapvl.training.data.examples import (
    CAPTION_SCHEMAS,
    ENTAILMENT_LABELS,
    Example,
    ExampleSchema,
    MediaFile,
    parse_public_id,
)
from mapvl.training.data.readers.cells import (
    SURROGATE,
    SkippedRowError,
    format_cell,
    parse_cell_texts,
    parse_cell_values,
)
from mapvl.training.data.readers.columns import TableColumns
from mapvl.training.data.readers.dataset_directory import DatasetDirectory
from mapvl.training.data.readers.image_paths import ImagePathResolver
from mapvl.training.data.readers.split_names import SPLIT_NAMES, SPLITS, find_split_word
from mapvl.training.data.readers.table import (
    NO_LABEL,
    SPLIT_COLUMN,
    WEBDATASET_KEY,
    ReadingOptions,
    Record,
    Table,
    find_case_sensitive_labels,
)
from mapvl.training.data.report import DatasetReport
from mapvl.training.utils.errors import UsageError, format_list

# For each schema with fixed labels, the accepted spellings and the label that each denotes.
LABEL_SPELLINGS = {
    ExampleSchema.HYPOTHESIS: {label: label for label in ENTAILMENT_LABELS},
    ExampleSchema.STATEMENT: {
        "false": "false",
        "true": "true",
        "0": "false",
        "1": "true",
        "no": "false",
        "yes": "true",
    },
}
PUBLIC_ID_COLUMNS = {"coco_id": "coco", "cocoid": "coco", "flickr_id": "flickr", "flickr30k_id": "flickr"}
EMPTY_TEXT = "empty text"


class RowReader:
    """Converts one table. Image paths are resolved in `image_directory`, if there is one."""

    def __init__(
        self, table: Table, schema: ExampleSchema, options: ReadingOptions, image_directory: DatasetDirectory | None
    ) -> None:
        self.table, self.schema, self.image_directory = table, schema, image_directory
        self.base_directory = options.image_dir or (table.path.parent if table.path else None)
        self.media_files_by_path: dict[str, MediaFile] = {}
        self.case_sensitive_labels = table.case_sensitive_labels | find_case_sensitive_labels(table.class_names)
        self.columns = TableColumns(table, schema, options)
        # The rows of a nonstandard Hub split such as `testdev` stay in it, regardless of a split column.
        self.has_split_column = (
            SPLIT_COLUMN in self.columns.names and table.split in (None, *SPLITS) and not table.ignores_split_column
        )

    def read_examples(self, report: DatasetReport) -> dict[str, list[Example]]:
        """Returns the examples by split, and records skipped rows in `report`."""
        splits: dict[str, list[Example]] = defaultdict(list)
        for row_location, record in self.table.rows:
            if all(value in (None, "") for value in record.values()):
                continue
            location = f"{self.table.origin}, {row_location}"
            try:
                splits[self.get_split(record)] += self.parse_examples(record, location)
            except SkippedRowError as reason:
                report.record_skipped(str(reason), location)
            except UsageError as error:
                raise UsageError(f"{location}: {error}") from None
            except RecursionError:
                raise UsageError(f"{location}: a cell is nested too deeply") from None
        return splits

    def get_split(self, record: Record) -> str:
        if not self.has_split_column:
            return self.table.split or "train"
        if split := find_split_word(str(record.get(SPLIT_COLUMN))):
            return split
        raise UsageError(f"unknown split {record.get(SPLIT_COLUMN)!r}; expected one of {format_list(SPLIT_NAMES)}")

    def parse_examples(self, record: Record, location: str) -> list[Example]:
        """Returns one example, or one for each caption."""
        if self.columns.texts and not any(name in record for name in self.columns.texts):
            raise UsageError(f"no {self.columns.texts[0]!r}; the row has {format_list(record)}")
        media_files = self.parse_media_files(record, location)
        texts = [text for name in self.columns.texts for text in parse_cell_texts(self.get_cell(record, name))]
        if self.columns.texts and not texts:
            raise SkippedRowError(EMPTY_TEXT)
        if (length := max(map(len, texts), default=0)) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"a text has {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}")
        if self.schema in CAPTION_SCHEMAS:
            return [Example(media_files, text) for text in texts]
        if len(texts) > 1:
            raise UsageError(f"expected one {self.schema.value}, found {len(texts)}")
        answers = self.parse_answers(record, self.columns.answer) if self.columns.answer else ()
        example_id = record.get(self.columns.id or "")
        example_id = example_id if isinstance(example_id, int | str) else None
        return [Example(media_files, "".join(texts), answers, example_id)]

    def parse_media_files(self, record: Record, location: str) -> tuple[MediaFile, ...]:
        values = [value for name in self.columns.images for value in parse_cell_values(record.get(name))]
        if not values and self.table.embeds_images:
            raise SkippedRowError("no image")
        expected_count = 2 if self.schema is ExampleSchema.STATEMENT else 1
        if len(values) != expected_count:
            raise UsageError(
                f"expected {expected_count} image(s) in {format_list(self.columns.images)}, found {len(values)}"
            )
        # An id column cannot identify both images of a pair.
        return tuple(self.resolve_media_file(value, record if len(values) == 1 else {}, location) for value in values)

    def parse_answers(self, record: Record, column: str) -> tuple[str, ...]:
        answers = tuple(
            answer if answer in self.case_sensitive_labels else answer.lower()
            for answer in parse_cell_texts(self.get_cell(record, column))
        )
        if not answers:
            raise UsageError(f"{column!r} is empty")
        if answers == (NO_LABEL,) and self.schema is not ExampleSchema.QUESTION:
            raise SkippedRowError("no label")
        if self.schema is ExampleSchema.LABEL and len(answers) > 1:
            raise UsageError(f"expected one class, found {format_list(answers)}")
        if labels := LABEL_SPELLINGS.get(self.schema):
            if len(answers) > 1 or answers[0] not in labels:
                raise UsageError(f"unknown label {record[column]!r}; expected {format_list(labels)}")
            return (labels[answers[0]],)
        return answers

    def get_cell(self, record: Record, column: str) -> Any:
        """Returns a cell. In a WebDataset, `txt` has one caption on each line, and `cls` indexes the class names."""
        cell = record.get(column)
        if WEBDATASET_KEY not in record or cell is None:
            return cell
        if column == "txt" and self.schema in CAPTION_SCHEMAS and isinstance(cell, str):
            return cell.splitlines()
        if column == "cls" and (names := self.table.class_names):
            if not re.fullmatch(r"\d{1,9}", index := str(cell).strip()) or int(index) >= len(names):
                raise UsageError(f"cls={index[:20]!r} is not an index into the {len(names)} lines of classnames.txt")
            return names[int(index)]
        return cell

    def get_image_path(self, value: object) -> str:
        """Returns the path in a cell. A Hub dataset is untrusted, so its absolute paths are reduced to file names."""
        image_path = format_cell(value)
        is_trusted = self.table.path is not None or self.table.has_local_paths
        return os.path.basename(image_path) if os.path.isabs(image_path) and not is_trusted else image_path

    @cached_property
    def path_resolver(self) -> ImagePathResolver | None:
        if self.image_directory is None or self.base_directory is None:
            return None
        values = (
            value
            for _, record in self.table.rows
            for name in self.columns.images
            for value in parse_cell_values(record.get(name))
        )
        image_paths = (self.get_image_path(value) for value in values if isinstance(value, str | int | float))
        split = None if self.has_split_column or self.table.ignores_split_column else self.table.split
        return ImagePathResolver(self.image_directory, self.base_directory, split, image_paths)

    def resolve_media_file(self, value: object, record: Record, location: str) -> MediaFile:
        if isinstance(value, Path):
            return MediaFile(f"{value} ({location})", value, parse_public_id(value.name))
        if isinstance(value, MediaFile):
            public_id = None if value.public_id else get_public_id(record)
            return replace(value, public_id=public_id) if public_id else value
        if isinstance(value, dict | list):
            raise UsageError(f"expected an image path, found a {type(value).__name__}")
        if (image_path := self.get_image_path(value)) not in self.media_files_by_path:
            path = self.resolve_path(image_path)
            public_id = get_public_id(record) or parse_public_id(path.name)
            unattributed = self.table.has_fixed_schema and bool(record.get("unattributed"))
            self.media_files_by_path[image_path] = MediaFile(f"{path} ({location})", path, public_id, unattributed)
        return self.media_files_by_path[image_path]

    def resolve_path(self, image_path: str) -> Path:
        if "://" in image_path:
            raise UsageError(
                f"the image is a URL ({image_path}); download the images first, for example with img2dataset"
            )
        if "\0" in image_path or SURROGATE.search(image_path):
            raise UsageError(f"the image path {image_path!r} contains a NUL character or an unpaired surrogate")
        if self.path_resolver is not None:
            return self.path_resolver.resolve_path(image_path)
        if self.table.has_local_paths:
            return Path(os.path.expanduser(image_path)).absolute()
        raise UsageError(f"the row has only the name of its image ({image_path}); pass the directory as --image_dir")


def get_public_id(record: Record) -> str | None:
    """Returns the COCO or Flickr id in a column of `record`, such as `coco:139`."""
    for column, collection in PUBLIC_ID_COLUMNS.items():
        if column in record and (number := re.match(r"\d{1,18}(?!\d)", str(record[column]))):
            return f"{collection}:{int(number[0])}"
    return parse_public_id(str(record["image_id"])) if "image_id" in record else None
