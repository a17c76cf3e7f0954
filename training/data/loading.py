"""Reads a dataset of any supported format into examples by split."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mapvl.training.data.examples import CAPTION_SCHEMAS, Example, ExampleSchema
from mapvl.training.data.readers.arrow_files import parse_hub_dataset, read_hub_dataset, read_saved_datasets
from mapvl.training.data.readers.class_directories import read_class_directories
from mapvl.training.data.readers.dataset_directory import IMAGE_SUFFIXES, VIDEO_SUFFIXES, DatasetDirectory
from mapvl.training.data.readers.dataset_objects import read_dataset_object
from mapvl.training.data.readers.rows import EMPTY_TEXT, RowReader
from mapvl.training.data.readers.split_names import SPLITS, find_split_word, resolve_split_name
from mapvl.training.data.readers.table import NotATableError, ReadingOptions, Table
from mapvl.training.data.readers.table_files import TABLE_SUFFIXES, read_caption_files, read_table_file
from mapvl.training.data.readers.table_selection import (
    TableSelection,
    find_annotation_files,
    is_metadata,
    is_shard,
    select_tables,
)
from mapvl.training.data.report import DatasetReport
from mapvl.training.data.sources import DatasetSource, get_dataset_name
from mapvl.training.data.synthetic import moving_scenes, scenes
from mapvl.training.utils.errors import UsageError, format_list

ExamplesBySplit = dict[str, list[Example]]

HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+(:[\w.-]+)?")


def read_dataset(
    source: DatasetSource, schema: ExampleSchema, options: ReadingOptions | None = None, split: str = "train"
) -> ExamplesBySplit:
    """Reads a dataset without decoding its images, and logs its report.

    Args:
        source: `scenes`, a file, a directory, a Hub id, a `datasets.Dataset` or a `datasets.DatasetDict`.
        schema: the fields that each row must have.
        options: overrides for the column names, the image directory and the text encoding.
        split: the split of `source` if it is a `datasets.Dataset`. In other sources, rows without a split are `train`.

    Returns:
        The examples of each non-empty split. Rows whose image file is missing are included: training counts them
        against `--max_bad_share`, and evaluation raises.

    Example:
        >>> dataset = datasets.Dataset.from_dict({"image": ["dog.jpg"], "caption": [["a dog", "a puppy"]]})
        >>> [example.text for example in read_dataset(dataset, ExampleSchema.CAPTION, split="test")["test"]]
        ['a dog', 'a puppy']
    """
    reader = DatasetReader(source, schema, options or ReadingOptions(), split)
    splits = reader.read_splits()
    reader.report.log()
    return splits


class DatasetReader:
    """Accumulates the examples of one dataset in `splits`, and describes them in `report`.

    The arguments are those of `read_dataset`. `path` is `None` unless `source` is a local file or directory.
    """

    def __init__(
        self, source: DatasetSource, schema: ExampleSchema, options: ReadingOptions, split: str = "train"
    ) -> None:
        if options.image_dir and not options.image_dir.is_dir():
            raise make_path_not_found_error(options.image_dir)
        self.source, self.schema, self.options, self.split = source, schema, options, split
        self.name = get_dataset_name(source)
        self.is_generated = isinstance(source, str) and source == scenes.NAME
        self.is_on_hub = isinstance(source, str) and is_hub_dataset(source)
        self.path: Path | None = None
        if isinstance(source, str | os.PathLike) and not (self.is_generated or self.is_on_hub):
            self.path = Path(source).expanduser()
            if not self.path.exists():
                raise make_path_not_found_error(self.path)
        self.dataset_directory = get_dataset_directory(self.path or Path(), schema)
        self.image_directory = self.dataset_directory if self.path else None
        if options.image_dir:
            self.image_directory = get_dataset_directory(options.image_dir, schema)
        self.report = DatasetReport(self.name)
        self.splits: ExamplesBySplit = defaultdict(list)

    def read_splits(self, selection: TableSelection | None = None) -> ExamplesBySplit:
        """Reads the source. `selection` is the result of `read_directory_layout`, if the caller has called that."""
        files: list[Path] = []
        if self.is_generated:
            is_video = self.schema is ExampleSchema.VIDEO
            self.splits = moving_scenes.generate_splits() if is_video else scenes.generate_splits(self.schema)
        elif self.path is None:
            self.add_tables(
                read_hub_dataset(self.name)
                if self.is_on_hub
                else read_dataset_object(self.source, self.name, self.split)
            )
        elif self.path.is_dir():
            self.read_selection(selection or self.read_directory_layout())
            files = [] if self.schema is ExampleSchema.VIDEO else self.dataset_directory.files
        else:
            self.read_selection(TableSelection([self.path]))

        splits = {split: self.splits[split] for split in (*SPLITS, *self.splits) if self.splits.get(split)}
        if not splits and self.report.skipped[EMPTY_TEXT]:
            raise UsageError(
                f"every {self.schema.value} in {self.name} is empty; select the correct column with --text_column"
            )
        if not splits:
            raise UsageError("; ".join([f"{self.name} has no rows", *self.report.format_lines()]))
        self.report.record_examples(splits, files)
        return splits

    def read_directory_layout(self) -> TableSelection:
        """Reads saved datasets, caption files or class directories. Returns the table files that remain to be read."""
        dataset_directory, schema, report = self.dataset_directory, self.schema, self.report
        tables = read_saved_datasets(dataset_directory)
        report.ignored_files |= {
            str(error.filename): str(error.strerror) for error in dataset_directory.unreadable_directories
        }
        self.add_tables(tables)
        if (
            not tables
            and not find_annotation_files(dataset_directory, schema)
            and not any(map(is_metadata, dataset_directory.files))
        ):
            if schema in CAPTION_SCHEMAS and (tables := read_caption_files(dataset_directory, self.options)):
                report.files[str(dataset_directory.root / "**/*.txt")] = f"{len(tables)} caption files"
            elif schema is ExampleSchema.LABEL and not self.has_label_table():
                tables = read_class_directories(dataset_directory, report)
            for table in tables:
                self.merge_splits(self.read_table(table))
        selection = select_tables(dataset_directory, schema, report, has_rows=bool(tables))
        if not tables and not selection.primary:
            found = format_list(sorted(path.name for path in dataset_directory.root.iterdir()))
            alternative = " and no class directories" if schema is ExampleSchema.LABEL else ""
            expected = f"table of {schema.value}s (such as metadata.csv){alternative}"
            raise UsageError(f"{dataset_directory.root} contains no {expected}; it contains {found}")
        return selection

    def has_label_table(self) -> bool:
        """Whether a table overrides the class directories. JSON and text files usually list class names instead."""
        for path in self.dataset_directory.files:
            if path.suffix.lower() in set(TABLE_SUFFIXES) - {".json", ".txt", ".token"}:
                if is_shard(path):
                    return True
                try:
                    read_table_file(path, self.dataset_directory, self.options, DatasetReport(self.name))
                except NotATableError:
                    continue
                return True
        return False

    def read_selection(self, selection: TableSelection) -> None:
        """Adds the examples of the selected files, and records those that are ignored."""
        errors, primary = [], set(selection.primary)
        listed_images: dict[str, set[object]] = defaultdict(set)
        for split, examples in self.splits.items():
            listed_images[split] = get_image_paths(examples)
        for path in (*selection.primary, *selection.secondary):
            try:
                tables = read_table_file(path, self.dataset_directory, self.options, self.report)
                results = [(table, self.read_table(table)) for table in tables]
            except UsageError as error:
                # Ignoring an invalid table of an evaluation split would let its images into training.
                if not isinstance(error, NotATableError) and (
                    path in primary or self.dataset_directory.get_file_split(path)
                ):
                    raise
                errors.append(error)
                self.report.ignored_files[str(path)] = (
                    "no known columns" if isinstance(error, NotATableError) else str(error)
                )
                continue
            for table, splits in results:
                images = {split: get_image_paths(examples) for split, examples in splits.items()}
                if path not in primary and is_redundant(images, listed_images):
                    self.report.ignored_files[table.origin] = "another table lists the same images"
                    continue
                self.add_examples(table, splits)
                for split, paths in images.items():
                    listed_images[split] |= paths
        if errors and selection.primary and not any(self.splits.values()):
            raise min(errors, key=lambda error: isinstance(error, NotATableError))

    def read_table(self, table: Table) -> ExamplesBySplit:
        if not table.rows:
            return {}
        return RowReader(table, self.schema, self.options, self.image_directory).read_examples(self.report)

    def add_tables(self, tables: Sequence[Table]) -> None:
        for table in tables:
            self.add_examples(table, self.read_table(table))

    def add_examples(self, table: Table, splits: ExamplesBySplit) -> None:
        self.report.files[table.origin] = describe_splits(table, list(splits))
        self.merge_splits(splits)

    def merge_splits(self, splits: ExamplesBySplit) -> None:
        for split, examples in splits.items():
            self.splits[split] += examples


def get_image_paths(examples: Sequence[Example]) -> set[object]:
    return {
        media_file.read
        for example in examples
        for media_file in example.media_files
        if isinstance(media_file.read, Path)
    }


def is_redundant(images: dict[str, set[object]], listed_images: dict[str, set[object]]) -> bool:
    """Whether a table adds no image to an evaluation split, and only training images that some split already has."""
    for split, paths in images.items():
        listed = list(listed_images.values()) if split == "train" else [listed_images[split]]
        if not paths or not all(any(path in known for known in listed) for path in paths):
            return False
    return bool(images)


def describe_splits(table: Table, splits: Sequence[str]) -> str:
    """Returns the `splits` of a table's rows and what determined them, for the report."""
    if not splits:
        return "no rows"
    if list(splits) != [table.split or "train"]:
        return f"{format_list(splits)}, by the split column"
    if table.split is None:
        return "train, by default"
    is_named = table.path is None or find_split_word(Path(table.origin).name)
    return f"{table.split}, by its {'name' if is_named else 'directory'}"


def is_hub_dataset(name: str) -> bool:
    return not Path(name).exists() and is_hub_id(parse_hub_dataset(name).repository, TABLE_SUFFIXES)


def is_hub_id(name: str, file_suffixes: Sequence[str] = ()) -> bool:
    """Whether `name` is a Hub id. `org/name` is a path if the directory `org` exists, or if it has a file suffix."""
    path = Path(name)
    return bool(HUB_ID.fullmatch(name)) and not path.parent.exists() and path.suffix.lower() not in file_suffixes


def get_dataset_directory(path: Path, schema: ExampleSchema) -> DatasetDirectory:
    """Returns the directory that may contain the images of the dataset at `path`."""
    directory = path if path.is_dir() else path.parent
    root = directory.parent if path.is_file() and directory.name == "annotations" else directory
    return DatasetDirectory(root, VIDEO_SUFFIXES if schema is ExampleSchema.VIDEO else IMAGE_SUFFIXES)


def select_split(name: str, splits: ExamplesBySplit, requested_split: str, option: str) -> list[Example]:
    """Returns the examples of `requested_split`. The error names the dataset `name` and the command's `option`."""
    if examples := splits.get(resolve_split_name(requested_split, splits)):
        return examples
    raise UsageError(f"{name} has no {requested_split} split; it has {format_list(splits)}. Choose one with {option}")


def make_path_not_found_error(path: Path) -> UsageError:
    parent = next(parent for parent in path.absolute().parents if parent.is_dir())
    entries = format_list(sorted(entry.name for entry in parent.iterdir()))
    return UsageError(f"{path} does not exist; {parent} contains {entries}")
