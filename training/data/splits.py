"""Divides examples into the training, model-selection, calibration and validation splits of a run."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mapvl.processing import ImageError
from mapvl.training.data.examples import Example, MediaFile, get_unique_media, list_media_instances, precompute_digests
from mapvl.training.data.leakage import exclude_reserved_media
from mapvl.training.data.loading import ExamplesBySplit
from mapvl.training.data.readers.split_names import resolve_split_name
from mapvl.training.engine.fault_tolerance import UnreadableImageTracker
from mapvl.training.utils.errors import UsageError, format_list

logger = logging.getLogger("mapvl")

MAX_HOLDOUT_IMAGES = 1000


class HoldoutRatios(NamedTuple):
    """The fraction of the training images that each held-out split takes."""

    selection: float
    calibration: float

    def limit_to(self, other: HoldoutRatios) -> HoldoutRatios:
        return HoldoutRatios(*map(min, self, other, strict=True))


@dataclass(frozen=True)
class DatasetSplits:
    """The examples of a run.

    Attributes:
        train: the examples that are trained on.
        selection: held-out training data for model selection.
        calibration: held-out training data for fitting confidences.
        validation: the datasets' validation split. It is empty if `--train_split` includes it.
        holdout_ratios: the ratios that gave `selection` and `calibration`.
    """

    train: list[Example]
    selection: list[Example]
    calibration: list[Example]
    validation: list[Example]
    holdout_ratios: HoldoutRatios


def build_splits(
    datasets: Mapping[str, ExamplesBySplit],
    train_split: str,
    holdout_ratios: HoldoutRatios,
    unreadable_images: UnreadableImageTracker,
) -> DatasetSplits:
    """Concatenates the training splits of all datasets, and holds out images for model selection and calibration.

    The images of every other split except `train` are excluded from training, whichever dataset lists them.

    Args:
        datasets: the examples of each dataset, by the dataset's name in messages.
        train_split: the name of a split, or several names joined by `+`.
        holdout_ratios: upper limits. Each is reduced so that its split has about `MAX_HOLDOUT_IMAGES` images at most.
        unreadable_images: records the rows that are dropped because an image file is missing.
    """
    training_splits = resolve_training_splits(train_split, datasets)
    examples: list[Example] = []
    reserved: list[Example] = []
    for name, splits in datasets.items():
        if splits.keys().isdisjoint(training_splits):
            logger.info(f"{name} has no {train_split} split, so its images are only excluded from training")
        examples += (example for split in training_splits for example in splits.get(split, []))
        reserved += (example for split in splits if is_reserved(split, training_splits) for example in splits[split])
    if not (examples := filter_readable(examples, get_missing_file_error, unreadable_images)):
        raise UsageError(f"no training image can be read: {min(unreadable_images.logged_errors)}")
    examples = exclude_reserved_media(reserved, examples)

    max_ratio = MAX_HOLDOUT_IMAGES / len(get_unique_media(examples))
    holdout_ratios = holdout_ratios.limit_to(HoldoutRatios(max_ratio, max_ratio))
    train, selection, calibration = split_holdout(examples, holdout_ratios)
    if not train:
        train, selection, calibration, holdout_ratios = examples, [], [], HoldoutRatios(0.0, 0.0)
    validation = []
    if "validation" not in training_splits:
        validation = [example for splits in datasets.values() for example in splits.get("validation", [])]
    return DatasetSplits(train, selection, calibration, validation, holdout_ratios)


def resolve_training_splits(train_split: str, splits_by_dataset: Mapping[str, Collection[str]]) -> tuple[str, ...]:
    """Returns the splits that a value such as `train+validation` names. Each must exist in at least one dataset."""
    available = {split for splits in splits_by_dataset.values() for split in splits}
    requested = {name: resolve_split_name(name.strip(), available) for name in train_split.split("+")}
    for name, split in requested.items():
        if split not in available:
            found = "; ".join(f"{dataset} has {format_list(splits)}" for dataset, splits in splits_by_dataset.items())
            raise UsageError(f"no {name or repr(name)} split to train on: {found}. Choose one with --train_split")
    return tuple(dict.fromkeys(requested.values()))


def is_reserved(split: str, training_splits: Collection[str]) -> bool:
    """Whether the images of `split` must be excluded from training."""
    return split != "train" and split not in training_splits


def get_missing_file_error(media_file: MediaFile) -> str | None:
    """Returns the error message if the bytes of `media_file` cannot be read. They are not decoded."""
    try:
        hash(media_file)
    except ImageError as error:
        return str(error)
    return None


def filter_readable(
    examples: Sequence[Example],
    get_read_error: Callable[[MediaFile], str | None],
    unreadable_images: UnreadableImageTracker,
) -> list[Example]:
    """Returns the examples that have no read error, and records the others. A shared media file is checked once."""
    media_files = list_media_instances(examples)
    precompute_digests(media_files)
    errors_by_id = {id(media_file): error for media_file in media_files if (error := get_read_error(media_file))}
    readable, read_errors = [], []
    for example in examples:
        if errors := [errors_by_id[key] for key in map(id, example.media_files) if key in errors_by_id]:
            read_errors.append(errors[0])
        else:
            readable.append(example)
    unreadable_images.record(len(readable), read_errors)
    return readable


def hash_to_unit_interval(media_file: MediaFile) -> float:
    """Returns a value in [0, 1) that depends only on the identity of `media_file`."""
    return int.from_bytes(hashlib.sha256(media_file.identity.encode()).digest()[:6]) / 2**48


def split_holdout(
    examples: Sequence[Example], holdout_ratios: HoldoutRatios
) -> tuple[list[Example], list[Example], list[Example]]:
    """Returns the training, model-selection and calibration examples, assigned by the hashes of their images.

    Model selection takes the lowest hashes and calibration the highest, so a smaller ratio holds out a subset.
    """
    hashes = {media_file: hash_to_unit_interval(media_file) for media_file in get_unique_media(examples)}
    train: list[Example] = []
    selection: list[Example] = []
    calibration: list[Example] = []
    for example in examples:
        example_hashes = [hashes[media_file] for media_file in example.media_files]
        if max(example_hashes) >= 1 - holdout_ratios.calibration:
            calibration.append(example)
        else:
            (selection if min(example_hashes) < holdout_ratios.selection else train).append(example)
    return train, selection, calibration


def sample_few_shot(examples: list[Example], shots: int | None, limit: int | None, seed: int) -> list[Example]:
    """Samples at most `shots` examples of each label and `limit` in total. A smaller sample is a subset."""
    if shots is None and limit is None:
        return examples
    indices, label_counts = [], Counter[tuple[str, ...]]()
    for index in np.random.default_rng(seed).permutation(len(examples)):
        label_counts[label := examples[index].answers[:1]] += 1
        if shots is None or label_counts[label] <= shots:
            indices.append(index)
    return [examples[index] for index in sorted(indices[:limit])]
