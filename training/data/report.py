"""The report on the files and rows of a dataset that were read or skipped. Runs and `mapvl inspect` print it."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mapvl.training.data.examples import Example, MediaFile
from mapvl.training.data.readers.dataset_directory import UNSUPPORTED_SUFFIXES
from mapvl.training.utils.errors import format_list

logger = logging.getLogger("mapvl")

MAX_EXAMPLES_PER_SPLIT = 20
MAX_LOCATIONS_PER_REASON = 5


@dataclass
class DatasetReport:
    """The outcome of reading one dataset.

    Attributes:
        name: the dataset's name.
        splits: the row count of each split, before any holdout.
        files: for each table that was read, the split of its rows and what determined it.
        ignored_files: the reason for each table that was not read.
        skipped: the count of skipped rows or files for each reason.
        skipped_locations: the first few of them for each reason.
        examples: the first rows of each split.
    """

    name: str
    splits: Counter[str] = field(default_factory=Counter)
    files: dict[str, str] = field(default_factory=dict)
    ignored_files: dict[str, str] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    skipped_locations: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    examples: list[dict[str, Any]] = field(default_factory=list)

    def record_skipped(self, reason: str, location: str) -> None:
        self.skipped[reason] += 1
        if len(self.skipped_locations[reason]) <= MAX_LOCATIONS_PER_REASON:
            self.skipped_locations[reason].append(location)

    def record_examples(self, splits: Mapping[str, list[Example]], files: Iterable[Path]) -> None:
        """Counts the rows whose images exist, and those of `files` that have an unsupported format."""
        unsupported = {os.path.abspath(path) for path in files if path.suffix.lower() in UNSUPPORTED_SUFFIXES}
        for split, examples in splits.items():
            for example in examples:
                paths = {
                    media_file.read: media_file.name
                    for media_file in example.media_files
                    if isinstance(media_file.read, Path)
                }
                if missing_name := next((name for path, name in paths.items() if not os.path.isfile(path)), None):
                    self.record_skipped("missing image", missing_name)
                elif unsupported_paths := [path for path in paths if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
                    unsupported.update(map(os.path.abspath, unsupported_paths))
                else:
                    self.splits[split] += 1
                    if self.splits[split] <= MAX_EXAMPLES_PER_SPLIT:
                        self.examples.append(describe_example(split, example))
        for path in sorted(unsupported):
            self.record_skipped(f"unsupported format {Path(path).suffix.lower()}", path)

    def to_dict(self) -> dict[str, Any]:
        return {
            "splits": dict(self.splits),
            "files": list(self.files),
            "ignored_files": list(self.ignored_files),
            "skipped": dict(self.skipped),
            "examples": self.examples,
        }

    def format_lines(self) -> Iterator[str]:
        for verb, notes in (("read", self.files), ("ignored", self.ignored_files)):
            files_by_note = defaultdict(list)
            for file, note in notes.items():
                files_by_note[note].append(file)
            yield from (f"{verb} {', '.join(files)} ({note})" for note, files in files_by_note.items())
        if self.splits:
            yield f"{self.name}: rows by split: " + ", ".join(
                f"{split} {count}" for split, count in self.splits.items()
            )
        for reason, count in self.skipped.items():
            locations = format_list(self.skipped_locations[reason], MAX_LOCATIONS_PER_REASON)
            yield f"{self.name}: skipped {count} {'row' if count == 1 else 'rows'} ({reason}): {locations}"

    def log(self, level: int = logging.INFO) -> None:
        for line in self.format_lines():
            logger.log(level, line)


def describe_example(split: str, example: Example) -> dict[str, Any]:
    images = [describe_image(media_file) for media_file in example.media_files]
    description = {"split": split, "image": images[0] if len(images) == 1 else images}
    if example.text:
        description["text"] = example.text
    if example.answers:
        description["label"] = Counter(example.answers).most_common(1)[0][0]
    return description


def describe_image(media_file: MediaFile) -> str:
    return str(media_file.read) if isinstance(media_file.read, Path) else media_file.name
