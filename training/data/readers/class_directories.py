"""Reads labeled images from one directory per class."""

from collections import defaultdict
from pathlib import Path

from mapvl.training.data.readers.dataset_directory import DatasetDirectory
from mapvl.training.data.readers.split_names import (
    SPLIT_NAMES,
    find_directory_splits,
    find_split_word,
    get_standard_split,
)
from mapvl.training.data.readers.table import LocatedRecord, Table, find_case_sensitive_labels
from mapvl.training.data.report import DatasetReport
from mapvl.training.utils.errors import UsageError


def read_class_directories(dataset_directory: DatasetDirectory, report: DatasetReport) -> list[Table]:
    """Returns a table for each split, or none if no image is in a class directory.

    The class of an image is the first directory on its path that is neither a split nor common to all images. So
    `train/rose/1.jpg`, `rose/train/1.jpg`, `images/rose/1.jpg` and `train/rose/day 1/1.jpg` all have the class `rose`.
    """
    root = dataset_directory.root
    splits, directory_names = separate_split_directories(dataset_directory)
    labeled = {image: names for image, names in directory_names.items() if names}
    if not labeled:
        return []
    # Test images are often published without labels. In any other split, an unlabeled image is an error.
    for image in sorted(directory_names.keys() - labeled.keys()):
        if splits[image] != "test":
            raise UsageError(f"{image} is not in a class directory; move it into one, or out of {root}")
        report.record_skipped("test image without a class", str(image))

    min_depth = min(map(len, labeled.values()))
    varying_depths = (depth for depth in range(min_depth) if len({names[depth] for names in labeled.values()}) > 1)
    class_depth = next(varying_depths, min_depth - 1)
    rows_by_split: dict[str | None, list[LocatedRecord]] = defaultdict(list)
    for image, names in labeled.items():
        label = names[class_depth]
        rows_by_split[splits[image]].append((f"class {label}", {"image": image.absolute(), "label": label}))
    # `train/Rose` and `val/rose` are one class. `A` and `a` within one split are two.
    case_sensitive_labels = frozenset().union(
        *(find_case_sensitive_labels(record["label"] for _, record in rows) for rows in rows_by_split.values())
    )
    return [
        Table(str(root), rows, split, root, has_fixed_schema=True, case_sensitive_labels=case_sensitive_labels)
        for split, rows in rows_by_split.items()
    ]


def separate_split_directories(
    dataset_directory: DatasetDirectory,
) -> tuple[dict[Path, str | None], dict[Path, list[str]]]:
    """Returns the split of each image, and the directories on its path below the root that do not denote a split."""
    names_by_image = {
        image: dict(enumerate(image.parent.relative_to(dataset_directory.root).parts))
        for image in dataset_directory.images
    }
    splits: dict[Path, str | None] = dict.fromkeys(names_by_image, dataset_directory.root_split)
    for depth in range(max(map(len, names_by_image.values()), default=0)):
        if not are_split_names({names[depth] for names in names_by_image.values() if depth in names}):
            continue
        for image, names in names_by_image.items():
            if depth in names:
                splits[image] = get_standard_split(find_split_word(name := names.pop(depth)))
                if splits[image] is None:
                    raise UsageError(f"{image} is in {name!r}, which is beside split directories but is not a split")
    return splits, {image: list(names.values()) for image, names in names_by_image.items()}


def are_split_names(names: set[str]) -> bool:
    """Whether the sibling directories `names` are splits. A class may be named `train`, so one match is not enough."""
    exact_count = sum(name.lower().rstrip("0123456789") in SPLIT_NAMES for name in names)
    return 2 * exact_count > len(names) or len(set(find_directory_splits(names).values())) == len(names)
