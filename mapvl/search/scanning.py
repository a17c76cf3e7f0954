"""Lists the image files below a directory."""

import os
import stat
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from mapvl.processing.image_reading import IMAGE_SUFFIXES
from mapvl.training.data.readers.dataset_directory import UNSUPPORTED_SUFFIXES, is_system_directory


@dataclass
class ScanResult:
    """`states` maps each image's absolute path to its size and timestamps. `errors` describes what was skipped."""

    states: dict[bytes, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    unused_patterns: set[str] = field(default_factory=set)


def scan_directory(root: Path, exclude: Sequence[str] = ()) -> ScanResult:
    """Lists the images below `root`, apart from hidden files, system directories and matches of `exclude`.

    Symbolic links are followed, and each directory is visited once.

    Args:
        root: a resolved path.
        exclude: each is the path of a file or a directory, or a name or glob pattern that matches at any depth.
    """
    result, visited = ScanResult(unused_patterns=set(exclude)), set()
    unsupported_counts: Counter[str] = Counter()
    excluded_paths = {pattern: os.path.realpath(os.path.expanduser(pattern)) for pattern in exclude}

    def is_excluded(path: str) -> bool:
        if not exclude:
            return False
        real_path, relative_path = os.path.realpath(path), PurePath(path).relative_to(root)
        matches = {p for p in exclude if real_path == excluded_paths[p] or matches_pattern(root, relative_path, p)}
        result.unused_patterns -= matches
        return bool(matches)

    def record_error(error: OSError) -> None:
        result.errors.append(f"cannot read {error.filename}: {error.strerror}")

    for parent, directories, names in os.walk(root, onerror=record_error, followlinks=True):
        if (real_parent := os.path.realpath(parent)) in visited:
            directories.clear()
            continue
        visited.add(real_parent)
        directories[:] = sorted(
            name for name in directories if not (is_excluded(os.path.join(parent, name)) or is_system_directory(name))
        )
        for name in sorted(names):
            path, suffix = os.path.join(parent, name), os.path.splitext(name)[1].lower()
            if is_excluded(path) or name.startswith((".", "~$")):
                continue
            try:
                status = os.stat(path)  # Also for other suffixes: a broken link may point to an unmounted drive.
            except OSError as error:
                record_error(error)
                continue
            if suffix in IMAGE_SUFFIXES and stat.S_ISREG(status.st_mode):
                result.states[os.fsencode(path)] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            elif suffix in UNSUPPORTED_SUFFIXES:
                unsupported_counts[suffix] += 1
    result.errors += [f"{count} file(s) in the unsupported format {s}" for s, count in unsupported_counts.items()]
    return result


def matches_pattern(root: Path, relative_path: PurePath, pattern: str) -> bool:
    """Matches `pattern` as a glob and literally, since a name such as `[old]` does not match itself as a glob."""
    expanded = PurePath(os.path.expanduser(pattern))
    if expanded.is_absolute():
        return (root / relative_path).full_match(expanded)
    return relative_path.parts[-len(expanded.parts) :] == expanded.parts or relative_path.full_match("**" / expanded)
