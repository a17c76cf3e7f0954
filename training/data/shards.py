"""Lists the shards of a dataset, which are read incrementally: Parquet and WebDataset files, local or on the Hub."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
lazy import datasets

from mapvl.training.data.examples import Example, ExampleSchema, MediaFile
from mapvl.training.data.loading import DatasetReader, describe_splits
from mapvl.training.data.packed_examples import PackedExamples
from mapvl.training.data.readers.arrow_files import load_hub_dataset, load_parquet_file, wrap_read_errors
from mapvl.training.data.readers.arrow_tables import convert_arrow_rows
from mapvl.training.data.readers.dataset_directory import DatasetDirectory
from mapvl.training.data.readers.rows import RowReader
from mapvl.training.data.readers.split_names import normalize_split_name
from mapvl.training.data.readers.table import LocatedRecord, ReadingOptions, Table
from mapvl.training.data.readers.table_selection import TableSelection, is_shard
from mapvl.training.data.readers.tar_files import iterate_tar_rows
from mapvl.training.data.report import DatasetReport
from mapvl.training.data.sources import DatasetSource
from mapvl.training.utils.errors import UsageError

ROWS_PER_READ = 256
ROWS_PER_LIST_SHARD = 5000


class Stripe(NamedTuple):
    """Every `stride`-th row of a shard, from index `start` on."""

    start: int = 0
    stride: int = 1


ALL_ROWS = Stripe()
RecordReader = Callable[[Stripe], Iterator[LocatedRecord]]


@dataclass(frozen=True)
class Shard:
    """A part of a dataset that is read sequentially.

    Attributes:
        name: identifies the shard and its content when a run resumes.
        split: the split that its name or directory denotes.
        read_stripe: implements `read`.
    """

    name: str
    split: str
    read_stripe: Callable[[Stripe], Iterator[tuple[str, Example]]]

    def read(self, stripe: Stripe = ALL_ROWS) -> Iterator[tuple[str, Example]]:
        """Yields (split, example) for the rows of `stripe`. A split column overrides the shard's `split`."""
        return self.read_stripe(stripe)


def list_shards(
    source: DatasetSource, schema: ExampleSchema, options: ReadingOptions, split: str = "train"
) -> list[Shard]:
    """Returns the shards of a dataset, and logs its report. The arguments are those of `read_dataset`.

    Rows in any other format are read into a list and divided into shards, so that all datasets can be mixed.
    """
    reader = DatasetReader(source, schema, options, split)
    selection = TableSelection()
    if reader.path:
        selection = reader.read_directory_layout() if reader.path.is_dir() else TableSelection([reader.path])
    shards = list_hub_shards(reader) if reader.is_on_hub else list_file_shards(reader, selection)
    if shards:
        primary, secondary = (
            [path for path in paths if not is_shard(path)] for paths in (selection.primary, selection.secondary)
        )
        reader.read_selection(TableSelection(primary, secondary))
        reader.report.record_examples(splits := reader.splits, [])
    else:
        splits = reader.read_splits(selection)
    reader.report.log()
    if any(example.media_file.unattributed for example in splits.get("train", ())):
        raise UsageError(f"streaming {reader.name} requires its image_data.json, to exclude COCO's test images")
    return shards + [shard for key, examples in splits.items() for shard in shard_examples(reader.name, key, examples)]


def list_hub_shards(reader: DatasetReader) -> list[Shard]:
    shards = []
    for key, dataset in load_hub_dataset(reader.name, streaming=True).items():
        for index in range(dataset.num_shards):
            table = Table(f"{reader.name}[{key}], shard {index}", [], normalize_split_name(str(key)))
            load_shard = partial(dataset.shard, dataset.num_shards, index)
            read_records = partial(iterate_arrow_records, load_shard, table.origin)
            shards.append(create_shard(reader, f"{reader.name}[{key}]", table, read_records))
    return shards


def list_file_shards(reader: DatasetReader, selection: TableSelection) -> list[Shard]:
    shards = []
    for path in filter(is_shard, (*selection.primary, *selection.secondary)):
        table = Table(str(path), [], reader.dataset_directory.get_file_split(path), path)
        if path.suffix.lower() == ".tar":
            read_records = partial(iterate_tar_records, path, reader.options.encoding)
        else:
            read_records = partial(iterate_arrow_records, partial(load_parquet_file, path, True), table.origin)
        shards.append(create_shard(reader, table.origin, table, read_records))
    return shards


def create_shard(reader: DatasetReader, report_key: str, table: Table, read_records: RecordReader) -> Shard:
    """Returns the shard that streams the rows of `table`, and lists it in the report under `report_key`."""
    split = table.split or "train"
    reader.report.files[report_key] = f"streamed: {describe_splits(table, [split])}"
    name = f"{table.path.name}, {table.path.stat().st_size} bytes" if table.path else table.origin
    read_stripe = partial(stream_examples, table, read_records, reader.schema, reader.options, reader.image_directory)
    return Shard(name, split, read_stripe)


def shard_examples(dataset_name: str, split: str, examples: Sequence[Example]) -> Iterator[Shard]:
    packed_examples = PackedExamples(examples)
    for start in range(0, len(examples), ROWS_PER_LIST_SHARD):
        indices = range(len(examples))[start : start + ROWS_PER_LIST_SHARD]
        read_stripe = partial(iterate_list_examples, split, packed_examples, indices)
        yield Shard(f"{dataset_name}[{split}], from row {start}", split, read_stripe)


def iterate_list_examples(
    split: str, examples: Sequence[Example], indices: range, stripe: Stripe
) -> Iterator[tuple[str, Example]]:
    return ((split, examples[index]) for index in indices[stripe.start :: stripe.stride])


def stream_examples(
    table: Table,
    read_records: RecordReader,
    schema: ExampleSchema,
    options: ReadingOptions,
    image_directory: DatasetDirectory | None,
    stripe: Stripe,
) -> Iterator[tuple[str, Example]]:
    """Converts the records of `stripe` to examples, `ROWS_PER_READ` at a time.

    Skipped rows are logged at the end as a warning, the lowest level that a dataloader worker prints by default.
    """
    report, records = DatasetReport(table.origin), read_records(stripe)
    while rows := list(islice(records, ROWS_PER_READ)):
        reader = RowReader(replace(table, rows=rows, embeds_images=True), schema, options, image_directory)
        for split, examples in reader.read_examples(report).items():
            yield from ((split, example) for example in examples)
    report.log(logging.WARNING)


def iterate_tar_records(path: Path, encoding: str, stripe: Stripe) -> Iterator[LocatedRecord]:
    return iterate_tar_rows(path, encoding, *stripe)


def iterate_arrow_records(
    load_dataset: Callable[[], datasets.IterableDataset], origin: str, stripe: Stripe
) -> Iterator[LocatedRecord]:
    """Yields the records of `stripe`. Each has a copy of its image bytes, so it does not keep its batch in memory."""
    dataset, row_count = load_dataset(), 0
    with wrap_read_errors(f"cannot read {origin}"):
        # Unlike `__iter__`, `iter` does not divide the rows among dataloader workers a second time.
        for batch in map(pa.table, (dataset.decode(False) if dataset.features else dataset).iter(ROWS_PER_READ)):
            rows = convert_arrow_rows(batch, dataset.features or {}, origin, row_count + 1)
            for location, record in rows[(stripe.start - row_count) % stripe.stride :: stripe.stride]:
                yield location, {name: load_cell_content(cell) for name, cell in record.items()}
            row_count += len(rows)


def load_cell_content(cell: object) -> object:
    if isinstance(cell, list):
        return list(map(load_cell_content, cell))
    return cell.with_content() if isinstance(cell, MediaFile) else cell
