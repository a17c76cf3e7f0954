"""Reads a `datasets.Dataset` or `DatasetDict` that the caller passes as a Python object."""

import logging
from dataclasses import replace

lazy import datasets

from mapvl.training.data.readers.arrow_tables import convert_dataset
from mapvl.training.data.readers.split_names import normalize_split_name
from mapvl.training.data.readers.table import SPLIT_COLUMN, Table
from mapvl.training.utils.errors import UsageError, format_list

logger = logging.getLogger("mapvl")


def read_dataset_object(source: object, name: str, split: str) -> list[Table]:
    """Returns a table for each split of a `DatasetDict`, or one table in `split` for a `Dataset`.

    The caller's splits override a `split` column. The exception is a `DatasetDict` with one key, which is how
    `load_dataset` returns a Hub dataset that stores its splits in a column.
    """
    is_dict = isinstance(source, datasets.DatasetDict)
    members = source if isinstance(source, datasets.DatasetDict) else {split: source}
    tables = []
    for key, dataset in members.items():
        table = Table(f"{name}[{key}]", [], normalize_split_name(str(key)), has_local_paths=True)
        table = convert_dataset(table, validate_dataset(dataset, table.origin))
        tables.append(table if is_dict and len(members) == 1 else ignore_split_column(table))
    return tables


def validate_dataset(dataset: object, origin: str) -> datasets.Dataset:
    if not isinstance(dataset, datasets.Dataset):
        raise UsageError(
            "a dataset must be a path, a Hub id, a datasets.Dataset or a datasets.DatasetDict, "
            f"not {type(dataset).__name__}"
        )
    if dataset.format["type"] == "custom":
        raise UsageError(
            f"{origin} has a transform, which would not be applied because images are read undecoded; "
            "apply it with `map`, or remove it with `with_format(None)`"
        )
    return dataset


def ignore_split_column(table: Table) -> Table:
    values = {str(record[SPLIT_COLUMN]) for _, record in table.rows if SPLIT_COLUMN in record}
    if len(values) > 1:
        logger.warning(
            f"all rows of {table.origin} are used as the {table.split} split, although its `{SPLIT_COLUMN}` column has "
            f"the values {format_list(sorted(values))}; use `filter` to select one"
        )
    return replace(table, ignores_split_column=True)
