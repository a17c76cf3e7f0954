"""Reads local WebDataset shards. An image is read from its offset in the shard, so no shard is copied to a cache."""

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path

from mapvl.training.data.examples import MediaFile, parse_public_id
from mapvl.training.data.readers.dataset_directory import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_system_directory
from mapvl.training.data.readers.table import WEBDATASET_KEY, LocatedRecord, Record, normalize_column_name
from mapvl.training.data.readers.text_files import decode_text, parse_json
from mapvl.training.utils.errors import UsageError

MEDIA_COLUMNS = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES}
TEXT_SUFFIXES = (".txt", ".text", ".transcript", ".cls", ".cls2", ".index", ".id", ".json")
# Smaller than a typical image, so that reading the headers and texts skips the image bytes.
READ_BUFFER_SIZE = 8192


@contextmanager
def open_archive(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with path.open("rb", READ_BUFFER_SIZE) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            yield archive
    except tarfile.TarError as error:
        raise UsageError(f"cannot read {path} as an uncompressed tar archive: {error}") from None


def is_empty_archive(path: Path) -> bool:
    """Whether the shard has no member. img2dataset writes such a shard if all of its downloads fail."""
    if path.stat().st_size == 0:
        return True
    with open_archive(path) as archive:
        return archive.firstmember is None  # type: ignore[attr-defined]


def iterate_tar_rows(path: Path, encoding: str, start: int = 0, stride: int = 1) -> Iterator[LocatedRecord]:
    """Yields every `stride`-th sample from index `start` on. Each record has all columns of the shard.

    An image or video member is in the column of its suffix, and also in the column `image` or `video`.
    """
    absolute_path = path.absolute()
    with open_archive(path) as archive:
        samples = group_members(archive.getmembers())
        names = sorted({name for members in samples.values() for name in members})
        text_columns = [name for name in names if has_suffix(name, TEXT_SUFFIXES)]
        media_columns = {name: columns for name in names if (columns := find_media_columns(name))}
        empty_record: Record = dict.fromkeys(chain(text_columns, media_columns, *media_columns.values()))
        for number, (key, members) in islice(enumerate(samples.items(), start=1), start, None, stride):
            record = {WEBDATASET_KEY: key, **empty_record}
            for name, member in members.items():
                if name in text_columns:
                    location = f"{path}, member {member.name}"
                    text = decode_text(archive.extractfile(member).read(), encoding, location)  # type: ignore[union-attr]
                    record[name] = parse_json(text, location) if has_suffix(name, (".json",)) else text
                elif name in media_columns:
                    read = partial(read_byte_range, absolute_path, member.offset_data, member.size)
                    media_file = MediaFile(f"{member.name} ({path}, row {number})", read, parse_public_id(member.name))
                    record[name] = media_file
                    for column in media_columns[name]:
                        if record[column] is None or "." not in name:
                            record[column] = media_file
            yield f"row {number}", record


def group_members(members: list[tarfile.TarInfo]) -> dict[str, dict[str, tarfile.TarInfo]]:
    """Returns the members of each sample by column name.

    The first dot of a file name ends its key, as WebDataset specifies, unless an image and a text member share a
    longer stem: `22.05.jpg` and `22.05.txt` are the sample `22.05`.
    """
    members = [
        member
        for member in members
        if member.isfile() and not any(map(is_system_directory, posixpath.normpath(member.name).split("/")))
    ]
    media_stems, text_stems = (
        {member.name.rpartition(".")[0] for member in members if has_suffix(member.name, suffixes)}
        for suffixes in (IMAGE_SUFFIXES + VIDEO_SUFFIXES, TEXT_SUFFIXES)
    )
    samples: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
    for member in members:
        key, _, name = member.name.rpartition(".")
        if key not in media_stems or key not in text_stems:
            name = posixpath.basename(member.name).partition(".")[2]
            key = member.name.removesuffix(f".{name}")
        if normalize_column_name(name) in samples[key]:
            raise tarfile.ReadError(f"it has two members named {member.name}")
        samples[key][normalize_column_name(name)] = member
    return samples


def find_media_columns(name: str) -> list[str]:
    return [column for column, suffixes in MEDIA_COLUMNS.items() if has_suffix(name, suffixes)]


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return f".{name.lower()}".endswith(suffixes)


def read_byte_range(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
