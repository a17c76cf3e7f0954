"""`Example`, the row type that every reader produces and every task consumes."""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from mapvl.processing import ImageError, read_image

PUBLIC_ID_PATTERNS = {
    "coco": re.compile(r"(?:COCO_[a-z]+20\d\d_|(?=0{6}))(\d{12})"),
    "flickr": re.compile(r"(\d{5,11})_[0-9a-f]{10}(?:_[a-z])?"),
}
FILES_PER_HASH_TASK = 128


class ExampleSchema(Enum):
    """The kind of text in a row, which determines its other fields. The values seed the synthetic datasets."""

    CAPTION = "caption"  # one image
    QUESTION = "question"  # one image, and the annotators' answers if they are public
    HYPOTHESIS = "hypothesis"  # one image, and one of ENTAILMENT_LABELS
    STATEMENT = "statement"  # two images, and one of REASONING_LABELS
    LABEL = "label"  # one image, no text, and a class name
    VIDEO = "video caption"  # one video


CAPTION_SCHEMAS = (ExampleSchema.CAPTION, ExampleSchema.VIDEO)
ENTAILMENT_LABELS = ("contradiction", "neutral", "entailment")
REASONING_LABELS = ("false", "true")


@dataclass(frozen=True, eq=False)
class MediaFile:
    """An encoded image or video that is read on demand. Two instances are equal if their bytes are.

    Attributes:
        name: its name in messages.
        read: the path of the file, or a function that returns its bytes.
        public_id: an id such as `coco:139`, which identifies the image in other datasets even if it was resized.
        unattributed: its dataset reuses public images, but does not give the `public_id` of this one.
    """

    name: str
    read: Path | Callable[[], bytes]
    public_id: str | None = None
    unattributed: bool = False

    def get_source(self) -> Path | bytes:
        """Returns the path if there is one, since a video may be larger than memory, and otherwise the bytes."""
        return self.read if isinstance(self.read, Path) else self.read()

    @contextmanager
    def open_file(self) -> Iterator[BinaryIO]:
        """Opens the content for reading, and converts `OSError` to `ImageError`."""
        try:
            source = self.get_source()
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                yield file
        except OSError as error:
            raise ImageError(f"cannot read {self.name}: {error.strerror or error}") from None

    def read_bytes(self) -> bytes:
        with self.open_file() as file:
            return file.read()

    def open(self) -> Image.Image:
        """Decodes the image to upright RGB."""
        return read_image(self.read_bytes(), self.name)

    @cached_property
    def digest(self) -> str:
        """The first 128 bits of the content's SHA-256 hash. Raises `ImageError` if the file cannot be read."""
        with self.open_file() as file:
            if isinstance(file, io.BytesIO):  # `file_digest` would copy the buffer.
                return hashlib.sha256(file.getvalue()).hexdigest()[:32]
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]

    @property
    def identity(self) -> str:
        """The identifier that assigns the image to a holdout split."""
        return self.public_id or self.digest

    @property
    def aliases(self) -> set[str]:
        """All identifiers by which another dataset may refer to the image."""
        return {self.identity, self.digest}

    def with_content(self) -> MediaFile:
        """Returns an equal instance that holds its bytes in memory, unless it is a separate file on disk."""
        if isinstance(self.read, Path):
            return self
        return MediaFile(self.name, io.BytesIO(self.read_bytes()).getvalue, self.public_id, self.unattributed)

    def without_content(self) -> MediaFile:
        """Returns an equal instance that cannot be read, and is cheap to keep and to send to another process."""
        reference = MediaFile(self.name, bytes, self.public_id)
        vars(reference)["digest"] = self.digest
        return reference

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaFile) and self.digest == other.digest


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a dataset. `ExampleSchema` says which fields it has."""

    media_files: tuple[MediaFile, ...]
    text: str
    answers: tuple[str, ...] = ()
    id: int | str | None = None

    @property
    def media_file(self) -> MediaFile:
        return self.media_files[0]

    def without_content(self) -> Example:
        return replace(self, media_files=tuple(media_file.without_content() for media_file in self.media_files))


def get_unique_media(examples: Iterable[Example]) -> list[MediaFile]:
    """Returns the distinct media files of `examples`, in order of first occurrence."""
    media_files = list_media_instances(examples)
    precompute_digests(media_files)
    return list(dict.fromkeys(media_files))


def list_media_instances(examples: Iterable[Example]) -> list[MediaFile]:
    """Returns each `MediaFile` object of `examples` once, without reading any file."""
    return list({id(media_file): media_file for example in examples for media_file in example.media_files}.values())


def precompute_digests(media_files: Sequence[MediaFile]) -> None:
    """Caches the digests in a thread pool, since reading and hashing release the GIL.

    An unreadable file is skipped here, and raises when its digest is used.
    """

    def compute_digests(start: int) -> None:
        for media_file in pending[start : start + FILES_PER_HASH_TASK]:
            with suppress(ImageError):
                hash(media_file)

    pending = [media_file for media_file in media_files if "digest" not in vars(media_file)]
    if len(pending) > FILES_PER_HASH_TASK:
        with ThreadPoolExecutor() as executor:
            list(executor.map(compute_digests, range(0, len(pending), FILES_PER_HASH_TASK)))


def parse_public_id(file_name: str) -> str | None:
    """Returns the id in a COCO or Flickr file name, such as `coco:139` for `000000000139.jpg`."""
    stem = file_name.replace("\\", "/").rpartition("/")[2].partition(".")[0]
    for collection, pattern in PUBLIC_ID_PATTERNS.items():
        if match := pattern.fullmatch(stem):
            return f"{collection}:{int(match[1])}"
    return None
