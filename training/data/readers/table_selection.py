"""Selects the files of a dataset directory that are read as tables."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.readers.annotation_formats import ANNOTATION_FILE_NAMES
from mapvl.training.data.readers.dataset_directory import DatasetDirectory, normalize_file_name
from mapvl.training.data.readers.table_files import (
    DELIMITED_AND_LINE_SUFFIXES,
    SHARD_SUFFIXES,
    TABLE_KINDS,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
)
from mapvl.training.data.readers.tar_files import is_empty_archive
from mapvl.training.data.report import DatasetReport
from mapvl.training.utils.errors import UsageError, format_list

ANNOTATION_FORMATS = {
    ExampleSchema.CAPTION: ("karpathy", "coco", "visual genome", "flickr8k"),
    ExampleSchema.QUESTION: ("vqa",),
    ExampleSchema.HYPOTHESIS: ("snli-ve",),
    ExampleSchema.STATEMENT: ("nlvr2",),
    ExampleSchema.LABEL: (),
    ExampleSchema.VIDEO: ("msr-vtt",),
}
NON_TABLE_NAMES = re.compile(
    r"(readme|licen[cs]e|classnames|nshards|dataset_type)\.txt|(state|dataset_info|dataset_dict)\.json", re.IGNORECASE
)
BACKUP_MARKERS = re.compile(r"^copy of |([ ._-]+(copy|backup|bak|old|orig)[ _-]?\d*| ?\(\d+\))+$", re.IGNORECASE)


@dataclass
class TableSelection:
    """`primary` tables must be readable. `secondary` ones are read if they have the columns and add images."""

    primary: list[Path] = field(default_factory=list)
    secondary: list[Path] = field(default_factory=list)


def select_tables(
    dataset_directory: DatasetDirectory, schema: ExampleSchema, report: DatasetReport, has_rows: bool = False
) -> TableSelection:
    """Returns the table files to read, and records the excluded ones in `report`.

    `has_rows` is true if saved datasets, caption files or class directories have already provided the rows.
    """
    candidates = list_table_files(dataset_directory)
    if annotation_files := find_annotation_files(dataset_directory, schema):
        excluded = sorted(set(candidates) - set(annotation_files))
        report.ignored_files |= dict.fromkeys(map(str, excluded), "not an annotation file of this task")
        return TableSelection(annotation_files)

    candidates = exclude_duplicates(candidates, report)
    metadata = [path for path in candidates if is_metadata(path)]
    by_kind = ([path for path in candidates if path.suffix.lower() in kind] for kind in TABLE_KINDS)
    selection = TableSelection([] if has_rows else metadata or next(filter(None, by_kind), []))
    # Shards and metadata files define their whole directory, except for tables that name a split.
    defined_directories = {path.parent for path in selection.primary if metadata or is_shard(path)}
    primary = set(selection.primary)
    for path in (path for path in candidates if path not in primary):
        if dataset_directory.get_file_split(path) or not (has_rows or defined_directories.intersection(path.parents)):
            selection.secondary.append(path)
        else:
            report.ignored_files[str(path)] = "other files define this directory; pass it as --dataset to read it"
    return selection


def list_table_files(dataset_directory: DatasetDirectory) -> list[Path]:
    """Returns the candidate tables. Sidecars of images are excluded, except JSON ones if there is no other table."""
    image_stems = {(image.parent, normalize_file_name(image.stem)) for image in dataset_directory.images}
    files = [path for path in dataset_directory.files if path.suffix.lower() in TABLE_SUFFIXES]
    files = [path for path in files if not NON_TABLE_NAMES.fullmatch(path.name)]
    tables = [
        path
        for path in files
        if not (
            path.suffix.lower() in (".txt", ".json") and (path.parent, normalize_file_name(path.stem)) in image_stems
        )
    ]
    return tables or [path for path in files if path.suffix.lower() == ".json"]


def exclude_duplicates(paths: Sequence[Path], report: DatasetReport) -> list[Path]:
    """Excludes backup copies, exports of a table to another format, and img2dataset's download logs."""
    preferred: dict[tuple[Path, str], Path] = {}
    for path in sorted(paths, key=lambda path: TABLE_SUFFIXES.index(path.suffix.lower())):
        preferred.setdefault((path.parent, path.stem), path)
    for path in paths:
        original_stem = BACKUP_MARKERS.sub("", path.stem)
        if original_stem != path.stem and (path.parent, original_stem) in preferred:
            report.ignored_files[str(path)] = f"a backup copy of {preferred[path.parent, original_stem].name}"
        elif path.suffix == ".parquet" and path.stem.isdigit() and path.with_suffix("").is_dir():
            report.ignored_files[str(path)] = "a download log of img2dataset"
        elif path.suffix.lower() == ".tar" and is_empty_archive(path):
            report.ignored_files[str(path)] = "an empty shard"
        elif (original := preferred[path.parent, path.stem]) != path:
            report.ignored_files[str(path)] = f"a {original.suffix} file has the same name"
    return [path for path in paths if str(path) not in report.ignored_files]


def is_shard(path: Path) -> bool:
    return path.suffix.lower() in SHARD_SUFFIXES


def is_metadata(path: Path) -> bool:
    return path.stem.lower() == "metadata" and path.suffix.lower() in DELIMITED_AND_LINE_SUFFIXES + WORKBOOK_SUFFIXES


def find_annotation_files(dataset_directory: DatasetDirectory, schema: ExampleSchema) -> list[Path]:
    """Returns the files of the first annotation format of `schema` that the directory contains."""
    for annotation_format in ANNOTATION_FORMATS[schema]:
        paths = [
            path
            for path in dataset_directory.files
            if re.fullmatch(ANNOTATION_FILE_NAMES[annotation_format], path.name)
        ]
        if annotation_format == "karpathy" and len(paths) > 1:
            raise UsageError(f"{dataset_directory.root} contains several datasets; pass one of {format_list(paths)}")
        if annotation_format == "vqa":  # test-dev is a subset of test.
            paths = [
                path
                for path in paths
                if "-dev" not in path.name or not path.with_name(path.name.replace("-dev", "")).exists()
            ]
        if paths:
            return paths
    return []
