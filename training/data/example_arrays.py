"""What pair sampling needs to know about examples, as arrays that are cheap to exchange between processes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from mapvl.training.data.batch_encoder import Batch
from mapvl.training.data.examples import Example
from mapvl.training.data.sampler import SeededExample


def normalize_caption(text: str) -> str:
    """Removes the differences of case, of whitespace and of a final period."""
    return "".join(text.casefold().split()).rstrip(".")


def hash_strings(strings: Iterable[str]) -> np.ndarray:
    """Returns an int64 for each string, which is the same in every process."""
    digests = (hashlib.blake2b(string.encode(errors="surrogatepass"), digest_size=8).digest() for string in strings)
    return np.frombuffer(bytearray().join(digests), dtype="<i8")


def compute_caption_ids(examples: Iterable[Example]) -> np.ndarray:
    """Returns (examples,), equal for texts that normalize to the same caption."""
    return hash_strings(normalize_caption(example.text) for example in examples)


def compute_image_ids(examples: Iterable[Example]) -> np.ndarray:
    """Returns (examples, 2), from each image's identity and digest. Images that share either are the same image."""
    media_files = (example.media_file for example in examples)
    return hash_strings(alias for file in media_files for alias in (file.identity, file.digest)).reshape(-1, 2)


@dataclass(frozen=True)
class ExampleArrays:
    """One row for each example.

    Attributes:
        positions, seeds: each `SeededExample`'s `position` and `key`.
        image_ids, caption_ids: see `compute_image_ids` and `compute_caption_ids`.
        text_lengths: the number of tokens in each row of `input_ids` (examples, length).
    """

    positions: np.ndarray
    seeds: np.ndarray
    image_ids: np.ndarray
    caption_ids: np.ndarray
    text_lengths: np.ndarray
    input_ids: np.ndarray

    @classmethod
    def from_examples(cls, seeded_examples: Sequence[SeededExample], batch: Batch) -> Self:
        """Describes `seeded_examples`, which were collated as `batch`. Without examples, `batch` is a dummy."""
        examples, count = [seeded_example.example for seeded_example in seeded_examples], len(seeded_examples)
        return cls(
            np.array([seeded_example.position for seeded_example in seeded_examples], dtype=np.int64),
            np.array([seeded_example.key for seeded_example in seeded_examples], dtype=np.int64),
            compute_image_ids(examples),
            compute_caption_ids(examples),
            batch["attention_mask"][:count].sum(1).numpy(),
            batch["input_ids"][:count].numpy().astype(np.int32),
        )

    @classmethod
    def concatenate(cls, items: Sequence[Self]) -> Self:
        """Concatenates `items`, and pads their `input_ids` to one length."""
        length = max(item.input_ids.shape[1] for item in items)
        input_ids = np.zeros((sum(map(len, items)), length), dtype=np.int32)
        for item, end in zip(items, np.cumsum([len(item) for item in items]), strict=True):
            input_ids[end - len(item) : end, : item.input_ids.shape[1]] = item.input_ids
        names = [field.name for field in fields(cls) if field.name != "input_ids"]
        columns = {name: np.concatenate([getattr(item, name) for item in items]) for name in names}
        return cls(**columns, input_ids=input_ids)

    def __len__(self) -> int:
        return len(self.positions)
