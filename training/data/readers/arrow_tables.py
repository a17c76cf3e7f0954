"""Converts Arrow tables to records. Images and videos stay in the table, undecoded."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from huggingface_hub import constants
lazy import datasets
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from mapvl.training.data.examples import MediaFile, parse_public_id
from mapvl.training.data.readers.table import (
    NO_LABEL,
    LocatedRecord,
    Table,
    enumerate_records,
    find_case_sensitive_labels,
    normalize_column_name,
)

type ArrowTable = datasets.table.Table | pa.Table


@dataclass(frozen=True, eq=False)
class ArrowMediaColumn:
    """A column of encoded images or videos, or of lists of them.

    It refers to the `datasets` table, which pickles as a file path if it is memory-mapped, so dataloader workers map
    the same pages. An Arrow column would pickle by value, and each worker would hold a copy of all images.
    """

    table: ArrowTable
    name: str

    def read_cell(self, row_index: int, list_index: int | None) -> bytes:
        cell = self.table.column(self.name)[row_index]
        value = (cell if list_index is None else cell[list_index]).as_py()
        return value["bytes"] if isinstance(value, dict) else value


def convert_dataset(table: Table, dataset: datasets.Dataset) -> Table:
    """Returns `table` with the rows and columns that indexing `dataset` gives, in the same order."""
    visible_columns = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    # `select`, `shuffle` and `filter` leave `dataset.data` unchanged and store a mapping, which has no public accessor.
    row_indices = None if dataset._indices is None else dataset._indices.column(0).to_pylist()
    class_labels = filter(None, map(get_class_label, dataset.features.values()))
    return replace(
        table,
        rows=convert_arrow_rows(dataset.data, dataset.features, table.origin, 1, row_indices, visible_columns),
        embeds_images=True,
        case_sensitive_labels=find_case_sensitive_labels(name for feature in class_labels for name in feature.names),
    )


def convert_arrow_rows(
    arrow_table: ArrowTable,
    features: Mapping[str, object],
    origin: str,
    first_row_number: int = 1,
    row_indices: Sequence[int] | None = None,
    column_names: Sequence[str] | None = None,
) -> list[LocatedRecord]:
    """Converts the rows of `arrow_table` to records.

    Args:
        arrow_table: the rows.
        features: the `datasets` feature of each column, if known.
        origin: the name of the file or dataset, for messages.
        first_row_number: the number of the first returned row within `origin`.
        row_indices: the rows to convert, in order. By default all.
        column_names: the columns to convert. By default all.
    """
    columns = {}
    for name in column_names or arrow_table.column_names:
        column = arrow_table.column(name)
        values: list[Any]
        if is_media_type(column.type.value_type if is_list_type(column.type) else column.type):
            indices = range(len(column)) if row_indices is None else row_indices
            values = list(convert_media_cells(ArrowMediaColumn(arrow_table, name), indices, origin, first_row_number))
        else:
            values = (column if row_indices is None else column.take(pa.array(row_indices, pa.int64()))).to_pylist()
            if class_label := get_class_label(features.get(name)):
                values = [get_class_name(class_label, value) for value in values]
        columns[normalize_column_name(name)] = values
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return enumerate_records("row", records, first_row_number)


def get_class_label(feature: object) -> datasets.ClassLabel | None:
    """Returns the `ClassLabel` of a column of labels or of label lists."""
    element = feature.feature if isinstance(feature, datasets.List | datasets.LargeList) else feature
    return element if isinstance(element, datasets.ClassLabel) else None


def get_class_name(class_label: datasets.ClassLabel, value: int | list[int] | None) -> str | list[str]:
    if isinstance(value, list):
        return [class_label.names[index] for index in value if index not in (None, -1)]
    return NO_LABEL if value is None or value == -1 else class_label.names[value]


def is_list_type(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_media_type(data_type: pa.DataType) -> bool:
    """Whether `data_type` is binary, or is the storage type of the `Image` and `Video` features."""
    if pa.types.is_struct(data_type):
        return {field.name for field in data_type} == {"bytes", "path"}
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def convert_media_cells(
    media_column: ArrowMediaColumn, row_indices: Sequence[int], origin: str, first_row_number: int
) -> Iterator[object]:
    """Yields for each row a `MediaFile` if its cell stores bytes and otherwise its path, or a list of those."""
    column = media_column.table.column(media_column.name)
    offsets = None
    if is_list_type(column.type):
        offsets = [0, *accumulate(length or 0 for length in pc.list_value_length(column).to_pylist())]
        column = pc.list_flatten(column)
    paths = [None] * len(column)
    if pa.types.is_struct(column.type):
        column, paths = pc.struct_field(column, "bytes"), pc.struct_field(column, "path").to_pylist()
    has_bytes = column.is_valid().to_pylist()

    def convert_cell(location: str, row_index: int, list_index: int | None, flat_index: int) -> MediaFile | str | None:
        path = paths[flat_index]
        if not has_bytes[flat_index]:
            return resolve_downloaded_file(path, location) or path
        read = partial(media_column.read_cell, row_index, list_index)
        return MediaFile(f"{path or 'the image'} ({location})", read, parse_public_id(path or ""))

    for row_number, row_index in enumerate(row_indices, start=first_row_number):
        location = f"{origin}, row {row_number}"
        if offsets is None:
            yield convert_cell(location, row_index, None, row_index)
        else:
            flat_indices = range(offsets[row_index], offsets[row_index + 1])
            yield [convert_cell(location, row_index, *indices) for indices in enumerate(flat_indices)]


def resolve_downloaded_file(path: str | None, location: str) -> MediaFile | None:
    """Returns the file at `path` if it is in a download cache, as the files of a Hub image directory are."""
    caches = (constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE)
    if path is None or not any(Path(os.path.normpath(path)).is_relative_to(cache) for cache in caches):
        return None
    return MediaFile(f"{Path(path).name} ({location})", Path(path), parse_public_id(path))
