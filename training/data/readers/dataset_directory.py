"""A dataset directory: which files it contains, which split a path denotes, and its images by name."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from mapvl.processing.image_reading import IMAGE_SUFFIXES
from mapvl.training.data.readers.split_names import SPLIT_NAMES, find_directory_splits, find_split_word

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".gif"),
    *(".mpg", ".mpeg", ".ts", ".flv", ".ogv", ".wmv"),
)
# Image formats that cannot be decoded, most of them camera RAW. The dataset report counts such files.
UNSUPPORTED_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"}
    | {".rwl", ".sr2", ".srw", ".x3f", ".jxl", ".psd", ".svg", ".eps", ".exr", ".dcm"}
)
# Thumbnail caches, recycle bins and snapshots of Synology, QNAP, Windows, macOS, Linux and Python, in lower case.
SYSTEM_DIRECTORIES = frozenset(
    {"@eadir", "@tmp", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "$recycle.bin"}
    | {"recycler", "system volume information", "__macosx", "lost+paths", "__pycache__"}
)


def is_system_directory(name: str) -> bool:
    """Whether a directory with this `name` is hidden or is maintained by software, and so contains no user data."""
    return name.startswith(".") or name.lower() in SYSTEM_DIRECTORIES


def normalize_file_name(name: str) -> str:
    """Normalizes letter case and Unicode form, since macOS writes file names in NFD and editors write text in NFC."""
    return unicodedata.normalize("NFC", name).lower()


class DatasetDirectory:
    """A lazy index of the files below `root`. `images` are those with one of the `suffixes`, and may be videos."""

    def __init__(self, root: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> None:
        self.root, self.prefix, self.suffixes = root, os.path.join(os.path.abspath(root), ""), suffixes
        self.subtrees: dict[Path, DatasetDirectory] = {}
        self.trailing_part_indexes: dict[int, dict[tuple[str, ...], list[Path]]] = {}
        self.subdirectory_splits: dict[Path, dict[str, str]] = {}
        self.unreadable_directories: list[OSError] = []

    @cached_property
    def files(self) -> list[Path]:
        """Every file below the root that is not hidden, in a fixed order. A symlinked directory is visited once."""
        paths, visited = [], set()
        for parent, directories, names in os.walk(
            self.root, onerror=self.unreadable_directories.append, followlinks=True
        ):
            if (real_path := os.path.realpath(parent)) in visited:
                directories.clear()
                continue
            visited.add(real_path)
            directories[:] = sorted(name for name in directories if not is_system_directory(name))
            paths += [Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$"))]
        return paths

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in self.suffixes]

    @cached_property
    def images_by_directory(self) -> dict[str, dict[str, list[Path]]]:
        index: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in self.images:
            for name in (path.name, path.stem):
                index[os.path.abspath(path.parent)][normalize_file_name(name)].append(path)
        return {directory: dict(images) for directory, images in index.items()}

    @cached_property
    def image_directory_names(self) -> set[str]:
        return {normalize_file_name(os.path.basename(directory)) for directory in self.images_by_directory}

    @cached_property
    def conventional_image_directory(self) -> str | None:
        """The child directory with a name such as `Images`, if exactly one of those contains images."""
        pattern = re.compile(r"(images?|imgs?|photos|pictures|videos)[ _-]?\d*", re.IGNORECASE)
        matches = [path for path in self.images_by_directory if pattern.fullmatch(path.removeprefix(self.prefix))]
        return matches[0] if len(matches) == 1 else None

    def has_images_in(self, directory: str) -> bool:
        return os.path.abspath(directory) in self.images_by_directory

    def find_in_directory(self, directory: str, name: str) -> list[Path]:
        """Returns the file `name`, or else the images that differ from it only in case, normalization or suffix."""
        if os.path.isfile(path := os.path.join(directory, name)):
            return [Path(path)]
        return self.images_by_directory.get(os.path.abspath(directory), {}).get(normalize_file_name(name), [])

    def find_by_trailing_parts(self, parts: tuple[str, ...]) -> list[Path]:
        """Returns the images whose path ends with `parts`, compared as `find_in_directory` compares names."""
        if (length := len(parts)) not in self.trailing_part_indexes:
            index = self.trailing_part_indexes[length] = defaultdict(list)
            for path in self.images:
                directories = tuple(map(normalize_file_name, path.absolute().parts[-length:-1]))
                for name in (path.name, path.stem):
                    index[*directories, normalize_file_name(name)].append(path)
        return self.trailing_part_indexes[length].get(tuple(map(normalize_file_name, parts)), [])

    def get_subtree(self, directory: Path) -> DatasetDirectory:
        if directory == self.root:
            return self
        return self.subtrees.setdefault(directory, DatasetDirectory(directory, self.suffixes))

    def get_split_from_name(self, directory: Path) -> str | None:
        """Returns the split that the name of `directory` denotes, which depends on its siblings."""
        if not find_split_word(directory.name):
            return None
        if (parent := directory.parent) not in self.subdirectory_splits:
            names = [entry.name for entry in os.scandir(parent) if entry.is_dir()]
            self.subdirectory_splits[parent] = find_directory_splits(names)
        return self.subdirectory_splits[parent].get(directory.name)

    def get_subdirectory_split(self, directory: Path) -> str | None:
        """Returns the split of the innermost directory that denotes one, from `directory` up to below the root."""
        depth = len(directory.parts) - len(self.root.parts)
        return next(filter(None, map(self.get_split_from_name, (directory, *directory.parents)[:depth])), None)

    @cached_property
    def root_split(self) -> str | None:
        """The split that the root's name denotes exactly, as `val2017` does and `smoke_test` does not."""
        return SPLIT_NAMES.get(self.root.resolve().name.lower().rstrip("0123456789"))

    def get_directory_split(self, directory: Path) -> str | None:
        return self.get_subdirectory_split(directory) or self.root_split

    def get_file_split(self, path: Path) -> str | None:
        """Returns the split of the table file `path`: any word of its name counts, and then its directories."""
        return find_split_word(path.stem) or self.get_directory_split(path.parent)
