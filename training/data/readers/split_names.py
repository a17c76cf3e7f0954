"""Maps the name of a table, a directory or a Hub split to the split that it denotes."""

import re
from collections import defaultdict
from collections.abc import Collection

from mapvl.training.utils.errors import UsageError

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["validation", "validate", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Evaluation splits that are scored separately from `test`: NLVR2's and GQA's.
SEPARATE_SPLITS = re.compile(r"test\d|testdev|teststd")
# The words that publishers add to a split in a directory name, as in `train_images` and `seg_test`.
GENERIC_WORDS = frozenset(
    {"image", "images", "img", "imgs", "video", "videos", "clips", "data", "dataset", "set", "split", "shards", "seg"}
)


def tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def find_split_word(name: str) -> str | None:
    """Returns the split that any word of `name` denotes: `captions_val2017` is validation."""
    if SEPARATE_SPLITS.fullmatch(name.lower()):
        return name.lower()
    words = (word for word in tokenize_name(name) if word in SPLIT_NAMES or SEPARATE_SPLITS.fullmatch(word))
    return next((SPLIT_NAMES.get(word, word) for word in words), None)


def normalize_split_name(name: str) -> str:
    """Maps a synonym, with or without a year, to its standard split. Any other `name` is a split of its own."""
    return SPLIT_NAMES.get(re.sub(r"_?\d{4}$", "", name.lower()), name)


def get_standard_split(split: str | None) -> str | None:
    return "test" if split and SEPARATE_SPLITS.fullmatch(split) else split


def resolve_split_name(requested: str, available: Collection[str]) -> str:
    """Returns the member of `available` that the user means. `test` selects `test1` if that is the only test split."""
    if requested in available or (requested := normalize_split_name(requested)) in available:
        return requested
    matches = [split for split in available if get_standard_split(split) == requested]
    if len(matches) > 1:
        raise UsageError(f"split {requested!r} is ambiguous; choose {' or '.join(matches)}")
    return matches[0] if matches else requested


def find_directory_splits(names: Collection[str]) -> dict[str, str]:
    """Returns the split of each of the sibling directories `names` that denotes one.

    A name denotes a split if it has only generic words besides the split (`train_images`), if the split has a year
    (`coco_val2017`), or if a sibling differs from it only in the split (`cars_train` and `cars_test`).
    """
    splits: dict[str, str] = {}
    siblings: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if (split := get_standard_split(find_split_word(name))) is None:
            continue
        other_words = tuple(word for word in tokenize_name(name) if not find_split_word(word))
        siblings[other_words][name] = split
        is_generic = GENERIC_WORDS.issuperset(other_words) and not re.search(r"\s\d|\d\s", name)
        if is_generic or any(word in SPLIT_NAMES for word in re.findall(r"([a-z]+)20\d\d", name.lower())):
            splits[name] = split
    for group in siblings.values():
        if len(set(group.values())) > 1:
            splits |= group
    return splits
