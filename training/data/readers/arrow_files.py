"""Reads the sources that `datasets` loads: Hub ids, Parquet files and `save_to_disk` directories."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.errors import EntryNotFoundError
lazy import datasets
lazy import pyarrow.parquet as pq
lazy from huggingface_hub import hf_hub_download

from mapvl.training.data.readers.arrow_tables import convert_dataset
from mapvl.training.data.readers.dataset_directory import DatasetDirectory
from mapvl.training.data.readers.split_names import normalize_split_name
from mapvl.training.data.readers.table import WEBDATASET_KEY, Table
from mapvl.training.utils.errors import UsageError

CLASS_NAMES_FILE = "classnames.txt"


class HubDataset(NamedTuple):
    repository: str
    subset: str | None
    revision: str | None


def parse_hub_dataset(name: str) -> HubDataset:
    """Parses `org/name`, followed by an optional `:subset` and an optional `@revision` in either order."""
    subset, revision = (re.search(f"{marker}([^:@]+)", name) for marker in ":@")
    return HubDataset(re.split("[:@]", name)[0], subset[1] if subset else None, revision[1] if revision else None)


def load_hub_dataset(name: str, streaming: bool = False) -> Any:
    """Returns a `DatasetDict`, or an `IterableDatasetDict` if `streaming`."""
    repository, subset, revision = parse_hub_dataset(name)
    with wrap_read_errors(f"{name} is not a local file or directory, and loading it from the Hub failed"):
        return datasets.load_dataset(repository, subset, revision=revision, streaming=streaming)


def load_parquet_file(path: Path, streaming: bool = False) -> Any:
    """Returns a `Dataset`, or an `IterableDataset` if `streaming`."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Reading a local file must not send a request.
    pattern = "".join(f"[{character}]" if character in "*?[" else character for character in str(path.resolve()))
    with wrap_read_errors(f"cannot read {path} as parquet"):
        return datasets.load_dataset("parquet", data_files=pattern, split="train", streaming=streaming)


@contextmanager
def wrap_read_errors(message: str) -> Iterator[None]:
    """Converts any exception to `UsageError`, since `datasets` propagates those of its parsers and HTTP client."""
    try:
        yield
    except Exception as error:
        raise UsageError(f"{message}: {error.__cause__ or error}") from None


def read_hub_dataset(name: str) -> list[Table]:
    """Returns a table for each split."""
    splits = load_hub_dataset(name)
    has_class_indices = any({WEBDATASET_KEY, "cls"} <= set(dataset.features) for dataset in splits.values())
    class_names = download_class_names(name) if has_class_indices else ()
    return [
        convert_dataset(Table(f"{name}[{key}]", [], normalize_split_name(str(key)), class_names=class_names), dataset)
        for key, dataset in splits.items()
    ]


def download_class_names(name: str) -> tuple[str, ...]:
    repository, _, revision = parse_hub_dataset(name)
    with wrap_read_errors(f"cannot read {CLASS_NAMES_FILE} of {name}"):
        try:
            path = hf_hub_download(repository, CLASS_NAMES_FILE, repo_type="dataset", revision=revision)
        except EntryNotFoundError:
            return ()
        return tuple(Path(path).read_text(encoding="utf-8").splitlines())


def read_parquet_file(table: Table, path: Path) -> Table:
    """Returns `table` with the rows of the file at `path`."""
    with wrap_read_errors(f"cannot read {path} as parquet"):
        is_empty = pq.read_metadata(path).num_rows == 0
    return table if is_empty else convert_dataset(table, load_parquet_file(path))


def read_saved_datasets(dataset_directory: DatasetDirectory) -> list[Table]:
    """Reads each output directory of `Dataset.save_to_disk`. A `DatasetDict` saves one for each split."""
    tables = []
    for path in dataset_directory.files:
        if path.name != "state.json" or not any((directory := path.parent).glob("data-*.arrow")):
            continue
        with wrap_read_errors(f"cannot read {directory} as a saved dataset"):
            dataset = datasets.load_from_disk(str(directory.resolve()), keep_in_memory=False)
        if (directory.resolve().parent / "dataset_dict.json").is_file():
            split = normalize_split_name(directory.resolve().name)
        else:
            stored_split = normalize_split_name(str(dataset.split or "train"))
            split = dataset_directory.get_directory_split(directory) or stored_split
        tables.append(convert_dataset(Table(str(directory), [], split, path), dataset.with_format(None)))
    return tables
