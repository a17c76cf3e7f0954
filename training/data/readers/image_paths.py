"""Resolves the image paths of one table to files, without substituting a same-named file from another directory."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath

from mapvl.training.data.readers.dataset_directory import DatasetDirectory, normalize_file_name
from mapvl.training.data.readers.split_names import get_standard_split
from mapvl.training.utils.errors import UsageError, format_list

Lookup = Callable[[str], list[Path]]


class ImagePathResolver:
    """All `image_paths` with the same directory part are resolved by one lookup: the first that finds any of them.

    So if a table's images are beside it, one that is absent there is missing, even if its name occurs elsewhere.

    Args:
        dataset_directory: the dataset directory, or `--image_dir`.
        table_directory: the base of relative paths.
        split: if given, a search excludes the directories of other splits.
        image_paths: every path in the table.
    """

    def __init__(
        self, dataset_directory: DatasetDirectory, table_directory: Path, split: str | None, image_paths: Iterable[str]
    ) -> None:
        self.dataset_directory, self.table_directory = dataset_directory, table_directory
        self.split = get_standard_split(split)
        self.names_by_directory: dict[str, list[str]] = defaultdict(list)
        for image_path in image_paths:
            directory, name = split_path(image_path)
            self.names_by_directory[directory].append(name)
        self.directory_names = {normalize_file_name(posixpath.basename(path)) for path in self.names_by_directory}
        self.directory_names.discard("")
        self.lookups: dict[str, tuple[str, Lookup]] = {}

    def resolve_path(self, image_path: str) -> Path:
        """Returns the file that `image_path` denotes, or its expected path if there is none."""
        directory, name = split_path(image_path)
        if directory not in self.lookups:
            if not (candidates := self.get_candidate_directories(directory)):
                raise UsageError(
                    f"the image {image_path!r} is outside {self.dataset_directory.root}; pass a directory that "
                    "contains both the table and its images as --dataset, or the image directory as --image_dir"
                )
            self.lookups[directory] = self.select_lookup(directory, candidates)
        expected_directory, lookup = self.lookups[directory]
        if len(matches := lookup(name)) > 1:
            raise UsageError(f"image {image_path!r} could be any of {format_list(matches)}; give its directory too")
        return matches[0] if matches else Path(expected_directory, name)

    def get_candidate_directories(self, directory: str) -> list[str]:
        bases = dict.fromkeys((self.table_directory, self.dataset_directory.root))
        candidates = [os.path.normpath(os.path.join(base, directory)) for base in bases]
        if is_absolute(directory):
            return candidates[:1]
        return [
            path
            for path in candidates
            if os.path.join(os.path.abspath(path), "").startswith(self.dataset_directory.prefix)
        ]

    def select_lookup(self, directory: str, candidates: list[str]) -> tuple[str, Lookup]:
        names = self.names_by_directory[directory]
        for candidate in candidates if directory else candidates[:1]:
            lookup = partial(self.dataset_directory.find_in_directory, candidate)
            if any(map(lookup, names)) or (directory and self.dataset_directory.has_images_in(candidate)):
                return candidate, lookup
        search = next((search for search in self.iterate_searches(directory) if any(map(search, names))), None)
        return candidates[0], search or (lambda _: [])

    def iterate_searches(self, directory: str) -> Iterator[Lookup]:
        """Yields lookups in order of precedence, in the table's directory if it has images and else in the dataset."""
        scope = self.dataset_directory.get_subtree(self.table_directory)
        if not scope.images or self.table_directory.name == "annotations":
            scope = self.dataset_directory
            if not directory:
                yield partial(scope.find_in_directory, os.path.normpath(scope.root))
        if not directory and (image_directory := scope.conventional_image_directory):
            yield partial(scope.find_in_directory, image_directory)
        parts = tuple(part for part in directory.split("/") if part not in ("", "."))
        if not is_absolute(directory):
            yield partial(self.search_tree, scope, parts)
            return
        # A path from another machine matches by its longest trailing components.
        for start in range(len(parts)):
            yield partial(self.search_tree, scope, parts[start:])
        if not parts or normalize_file_name(parts[-1]) not in scope.image_directory_names:
            yield lambda name: [
                path
                for path in self.search_tree(scope, (), name)
                if normalize_file_name(path.parent.name) not in self.directory_names
            ]

    def search_tree(self, scope: DatasetDirectory, parts: tuple[str, ...], name: str) -> list[Path]:
        matches = [
            path
            for path in scope.find_by_trailing_parts((*parts, name))
            if self.split is None or self.dataset_directory.get_subdirectory_split(path.parent) in (self.split, None)
        ]
        return [path for path in matches if path.parts[-len(parts) - 1 :] == (*parts, name)] or matches


def split_path(image_path: str) -> tuple[str, str]:
    return posixpath.split(image_path.replace("\\", "/"))


def is_absolute(directory: str) -> bool:
    return directory.startswith("/") or bool(PureWindowsPath(directory).drive)
