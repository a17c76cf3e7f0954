"""Reads a table file with the reader for its format."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mapvl.training.data.readers.annotation_formats import read_annotation_rows, read_token_file
from mapvl.training.data.readers.arrow_files import CLASS_NAMES_FILE, read_parquet_file
from mapvl.training.data.readers.dataset_directory import DatasetDirectory, normalize_file_name
from mapvl.training.data.readers.split_names import find_split_word
from mapvl.training.data.readers.spreadsheets import read_delimited, read_worksheets
from mapvl.training.data.readers.table import NotATableError, ReadingOptions, Table
from mapvl.training.data.readers.tar_files import is_empty_archive, iterate_tar_rows
from mapvl.training.data.readers.text_files import (
    extract_json_rows,
    read_json,
    read_text,
)
from mapvl.training.data.report import DatasetReport
from mapvl.training.utils.errors import UsageError, format_list

SHARD_SUFFIXES = (".tar", ".parquet")
DELIMITED_AND_LINE_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
# In order of precedence.
TABLE_KINDS = ((".tar",), (".parquet",), DELIMITED_AND_LINE_SUFFIXES, (".json",), WORKBOOK_SUFFIXES, (".txt", ".token"))
TABLE_SUFFIXES = tuple(suffix for kind in TABLE_KINDS for suffix in kind)


def read_table_file(
    path: Path, dataset_directory: DatasetDirectory, options: ReadingOptions, report: DatasetReport
) -> list[Table]:
    """Returns one table, or one for each sheet of a workbook."""
    suffix, table = path.suffix.lower(), Table(str(path), [], dataset_directory.get_file_split(path), path)
    if suffix == ".tar":
        samples = [] if is_empty_archive(path) else list(iterate_tar_rows(path, options.encoding))
        return [replace(table, rows=samples, embeds_images=True, class_names=read_class_names(path, options))]
    if suffix == ".parquet":
        return [read_parquet_file(table, path)]
    if suffix in WORKBOOK_SUFFIXES:
        return list(read_workbook(table, path, options, report))
    if suffix in (".csv", ".tsv", ".txt", ".token"):
        text = read_text(path, options.encoding)
        if (rows := read_token_file(path, text, report)) is not None:
            return [replace(table, rows=rows, has_fixed_schema=True)]
        return [replace(table, rows=read_delimited(path, text, options.get_known_columns()))]
    if suffix in TABLE_SUFFIXES:
        document = read_json(path, options.encoding)
        if (rows := read_annotation_rows(path, document)) is not None:
            return [replace(table, rows=rows, has_fixed_schema=True)]
        return [replace(table, rows=extract_json_rows(path, document))]
    raise UsageError(f"{path} is not in a supported table format ({format_list(TABLE_SUFFIXES, 20)})")


def read_workbook(table: Table, path: Path, options: ReadingOptions, report: DatasetReport) -> Iterator[Table]:
    sheets = read_worksheets(path, options.get_known_columns())
    if not any(sheets.values()):
        raise NotATableError(
            f"{path} has no sheet with rows under known column names; pass --image_column and --text_column"
        )
    for name, rows in sheets.items():
        origin = str(path) if len(sheets) == 1 else f"{path}[{name}]"
        if rows:
            yield replace(table, origin=origin, rows=rows, split=find_split_word(name) or table.split)
        else:
            report.ignored_files[origin] = "a hidden sheet, or one without known columns"


def read_class_names(shard_path: Path, options: ReadingOptions) -> tuple[str, ...]:
    """Reads `classnames.txt`, which clip-benchmark writes above the directory of each split."""
    for directory in shard_path.absolute().parents[:2]:
        if (directory / CLASS_NAMES_FILE).is_file():
            return tuple(read_text(directory / CLASS_NAMES_FILE, options.encoding).splitlines())
    return ()


def read_caption_files(dataset_directory: DatasetDirectory, options: ReadingOptions) -> list[Table]:
    """Returns a table for each image if most images have a `.txt` sidecar, which has one caption on each line."""
    files = [path for path in dataset_directory.files if path.suffix.lower() == ".txt"]
    image_stems = {(image.parent, image.stem) for image in dataset_directory.images}
    files_by_stem = {(path.parent, path.stem): path for path in files}
    files_by_normalized_stem = {
        (key[0], normalize_file_name(key[1])): path for key, path in files_by_stem.items() if key not in image_stems
    }
    sidecars = {
        image: files_by_stem.get((image.parent, image.stem))
        or files_by_normalized_stem.get((image.parent, normalize_file_name(image.stem)))
        for image in dataset_directory.images
    }
    if 2 * sum(map(bool, sidecars.values())) <= len(sidecars):
        return []
    tables = []
    for image, path in sidecars.items():
        if path is None:
            raise UsageError(f"{image} has no {image.stem}.txt, as the other images do")
        record = {"file_name": image, "caption": read_text(path, options.encoding).splitlines()}
        split = dataset_directory.get_directory_split(image.parent)
        tables.append(Table(str(path), [("line 1", record)], split, path, has_fixed_schema=True))
    return tables
