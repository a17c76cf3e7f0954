"""A sequence of examples that dataloader workers share instead of copying."""

import io
import pickle
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

import torch

from mapvl.training.data.examples import Example, list_media_instances
from mapvl.training.data.readers.arrow_tables import ArrowMediaColumn

MIN_EAGERLY_PACKED_ROWS = 100_000


class PackedRecords(NamedTuple):
    """Separately pickled objects in one buffer.

    Attributes:
        buffer: the concatenated pickles, as uint8.
        offsets: the start of each pickle in `buffer`, followed by the end of the last.
        image_stores: the objects that store image bytes. Records refer to them by key, so none is pickled twice.
    """

    buffer: torch.Tensor
    offsets: torch.Tensor
    image_stores: dict[int, object]

    def load_record(self, index: int) -> Any:
        start, stop = self.offsets.numpy()[index : index + 2]
        return RecordUnpickler(self.buffer.numpy()[start:stop].tobytes(), self.image_stores).load()


class RecordPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.image_stores: dict[int, object] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) not in (ArrowMediaColumn, io.BytesIO):
            return None
        self.image_stores[id(value)] = value
        return id(value)


class RecordUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, image_stores: dict[int, object]) -> None:
        super().__init__(io.BytesIO(content))
        self.image_stores = image_stores

    def persistent_load(self, key: int) -> object:
        return self.image_stores[key]


def pack_examples(examples: list[Example]) -> PackedRecords:
    """Packs a record for each example, followed by one for each media file, to which the examples refer by index."""
    media_files = list_media_instances(examples)
    record_indices = {id(media_file): index for index, media_file in enumerate(media_files, start=len(examples))}
    file, offsets = io.BytesIO(), array("q", [0])
    pickler = RecordPickler(file)

    def append_record(record: object) -> None:
        pickler.dump(record)
        pickler.clear_memo()
        offsets.append(file.tell())

    for example in examples:
        media_indices = [record_indices[id(media_file)] for media_file in example.media_files]
        append_record((media_indices, example.text, example.answers, example.id))
    for media_file in media_files:
        append_record(media_file)
    file.write(b"\0")  # `frombuffer` rejects an empty buffer.
    buffer = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return PackedRecords(buffer.clone(), torch.frombuffer(offsets, dtype=torch.int64).clone(), pickler.image_stores)


class PackedExamples(Sequence[Example]):
    """An immutable sequence of `examples` that dataloader workers share.

    Each worker would hold its own copy of a list: a spawned worker unpickles it, and a forked worker copies its pages
    by updating reference counts. Here the examples are serialized once into tensors, which PyTorch passes through
    shared memory, and a worker deserializes only those that it indexes. Fewer than `MIN_EAGERLY_PACKED_ROWS` examples
    are serialized only when the sequence is pickled.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples: Sequence[Example] | None = examples
        self.length = len(examples)
        if self.length >= MIN_EAGERLY_PACKED_ROWS:
            self.examples, self.records = None, self.records

    @cached_property
    def records(self) -> PackedRecords:
        return pack_examples(list(self))

    def __getstate__(self) -> dict[str, object]:
        return {"examples": None, "length": self.length, "records": self.records}

    def __len__(self) -> int:
        return self.length

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | Sequence[Example]:
        if self.examples is not None:
            return self.examples[index]
        if isinstance(index, slice):
            return [self[position] for position in range(self.length)[index]]
        media_indices, *fields = self.records.load_record(range(self.length)[index])
        return Example(tuple(map(self.records.load_record, media_indices)), *fields)
