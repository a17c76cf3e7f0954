"""A run's data: read, split, checked, and encoded by the frozen towers."""

import logging
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.processing import ImageError
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.corrupted_inputs import build_corrupted_examples, get_corruption_probability
from mapvl.training.data.examples import CAPTION_SCHEMAS, Example, MediaFile, get_unique_media
from mapvl.training.data.loading import read_dataset, select_split
from mapvl.training.data.sampler import EpochSampler, ExampleSource
from mapvl.training.data.shards import list_shards
from mapvl.training.data.sources import DatasetSource, get_dataset_name
from mapvl.training.data.splits import (
    DatasetSplits,
    HoldoutRatios,
    build_splits,
    exclude_reserved_media,
    filter_readable,
    sample_few_shot,
)
from mapvl.training.data.streaming import open_stream
from mapvl.training.engine.fault_tolerance import UnreadableImageTracker
from mapvl.training.tasks import AnyTask
from mapvl.training.utils.errors import UsageError
from mapvl.training.utils.hardware import has_native_bf16

logger = logging.getLogger("mapvl")

ALWAYS_SCORED_ROWS = 500
MIN_SAMPLED_IMAGES = 100
MAX_ROWS_TO_FIND_READABLE = 500


@dataclass(frozen=True)
class TrainingData:
    """The examples of a run.

    Attributes:
        splits: for a stream, `splits.train` is only a sample.
        shard_names: the shards of a stream, and otherwise empty.
    """

    dataset_names: list[str]
    source: ExampleSource
    splits: DatasetSplits
    shard_names: Sequence[str] = ()

    @property
    def num_rows(self) -> int | None:
        """The number of rows in an epoch, which is unknown for a stream."""
        return None if self.shard_names else len(self.splits.train)


def read_evaluation_examples(source: DatasetSource, task: AnyTask, args: MapvlTrainingArguments) -> list[Example]:
    """Returns the only split of `source`, or its validation split if it has several."""
    splits = read_dataset(source, task.schema, args.get_reading_options(), "validation")
    split = next(iter(splits)) if len(splits) == 1 else "validation"
    return select_split(get_dataset_name(source), splits, split, "an eval_dataset that has one split")


def load_training_data(
    sources: Sequence[DatasetSource],
    eval_examples: list[Example],
    task: AnyTask,
    args: MapvlTrainingArguments,
    initial_config: Mapping[str, Any],
) -> TrainingData:
    """Reads and splits the `sources`.

    Args:
        eval_examples: if there are any, they replace the validation split, and their images are not trained on.
        initial_config: the config of the checkpoint that the run starts from, or an empty dict.
    """
    holdout_ratios = resolve_holdout_ratios(args, initial_config)
    load = load_stream if args.streaming else load_rows
    data = load(sources, eval_examples, task, args, holdout_ratios)
    return replace(data, splits=replace(data.splits, validation=eval_examples or data.splits.validation))


def load_rows(
    sources: Sequence[DatasetSource],
    eval_examples: list[Example],
    task: AnyTask,
    args: MapvlTrainingArguments,
    holdout_ratios: HoldoutRatios,
) -> TrainingData:
    names = [get_dataset_name(source) for source in sources]
    datasets = {}
    for index, (name, source) in enumerate(zip(names, sources, strict=True)):
        label = name if isinstance(source, str) else f"{name} {index + 1}"  # The names of objects may repeat.
        datasets[label] = read_dataset(source, task.schema, args.get_reading_options())
    if eval_examples:  # As a test split, it stays out of training even if `train_split` names the validation split.
        datasets["eval_dataset"] = {"test": eval_examples}
    missing_images = UnreadableImageTracker(args.max_bad_share)
    splits = build_splits(datasets, args.train_split, holdout_ratios, missing_images)
    missing_images.log_summary()
    train = sample_few_shot(splits.train, args.shots, args.max_train_examples, args.sampling_seed)
    sampler = EpochSampler(train, args.sampling_seed, args.image_group_size)
    return TrainingData(names, sampler, replace(splits, train=train))


def load_stream(
    sources: Sequence[DatasetSource],
    eval_examples: list[Example],
    task: AnyTask,
    args: MapvlTrainingArguments,
    holdout_ratios: HoldoutRatios,
) -> TrainingData:
    if task.schema not in CAPTION_SCHEMAS:
        raise UsageError(f"--streaming is for captions; {task.name} lists its labels before it trains")
    if args.max_steps <= 0 or args.max_train_examples or args.shots:
        raise UsageError("a stream's length is not known: pass --max_steps, and no --max_train_examples or --shots")
    if args.image_group_size > 1:
        raise UsageError(f"--streaming cannot group rows by image; omit --image_group_size {args.image_group_size}")
    shards = [shard for source in sources for shard in list_shards(source, task.schema, args.get_reading_options())]
    stream, splits = open_stream(shards, args.train_split, holdout_ratios, args.shuffle_buffer, args.sampling_seed)
    if eval_examples:
        aliases: set[str] = set()
        for example in eval_examples:
            with suppress(ImageError):  # Evaluation reports it.
                aliases |= example.media_file.aliases
        stream = replace(stream, reserved=stream.reserved | aliases)
        splits = replace(splits, train=exclude_reserved_media(eval_examples, splits.train))
    return TrainingData([*map(get_dataset_name, sources)], stream, splits, [shard.name for shard in stream.shards])


def resolve_holdout_ratios(args: MapvlTrainingArguments, initial_config: Mapping[str, Any]) -> HoldoutRatios:
    """Returns the requested ratios, limited so that no held-out image was trained on by the initial checkpoint."""

    def build_ratios(selection: float, calibration: float | None) -> HoldoutRatios:
        return HoldoutRatios(selection, selection if calibration is None else calibration)

    requested = build_ratios(args.held_back_share, args.calibration_share)
    if initial_config.get("held_back_share") is None:
        return requested
    return requested.limit_to(build_ratios(initial_config["held_back_share"], initial_config.get("calibration_share")))


def limit_evaluation_for_short_run(splits: DatasetSplits, num_training_examples: int) -> DatasetSplits:
    """Limits each evaluated split to `max(num_training_examples, ALWAYS_SCORED_ROWS)` rows.

    A larger validation split is emptied, since a metric on a subset would not be comparable. The model-selection and
    calibration splits are sampled instead, so the run is still calibrated.
    """
    max_rows = max(num_training_examples, ALWAYS_SCORED_ROWS)
    if len(splits.validation) > max_rows:
        logger.info(
            f"skipping the final evaluation, because the run has {num_training_examples} examples and the validation "
            f"split {len(splits.validation)} rows; use `mapvl eval` or `trainer.evaluate()`"
        )
        splits = replace(splits, validation=[])
    selection, calibration = (sample_by_image(split, max_rows) for split in (splits.selection, splits.calibration))
    return replace(splits, selection=selection, calibration=calibration)


def sample_by_image(examples: list[Example], row_count: int) -> list[Example]:
    """Returns all rows of a fixed random sample of images, just large enough to have `row_count` rows."""
    if len(examples) <= row_count:
        return examples
    counts = list(Counter(example.media_file for example in examples).items())
    random.Random(0).shuffle(counts)
    sampled_images: set[MediaFile] = set()
    for image, image_row_count in counts:
        # Caption calibration counts images, and a video may have dozens of captions.
        if row_count <= 0 and len(sampled_images) >= MIN_SAMPLED_IMAGES:
            break
        sampled_images.add(image)
        row_count -= image_row_count
    return [example for example in examples if example.media_file in sampled_images]


def cache_frozen_features(
    model: MapvlPreTrainedModel,
    task: AnyTask,
    batch_encoder: BatchEncoder,
    splits: DatasetSplits,
    frozen_towers: Sequence[str],
    args: MapvlTrainingArguments,
) -> BatchEncoder:
    """Returns an encoder that reads cached states for `frozen_towers`. Every process must call it."""
    get_unique_media(splits.validation)  # This reports a missing validation image before training.
    towers = [tower for tower in frozen_towers if tower == "image_tower" or task.uses_text_states(model.config)]
    if args.streaming or not (towers and args.cache_features):
        return batch_encoder
    if args.augment and "image_tower" in towers:
        logger.info("image features are cached, so augmentation is off; pass --cache_features false to keep it")
    bf16 = args.bf16_features and has_native_bf16(model.device)
    examples, directory = list_encoded_examples(model, task, splits, args), Path(args.feature_cache_dir).expanduser()
    return batch_encoder.with_feature_cache(model.base_model, examples, towers, directory, bf16, skip_unreadable=True)


def list_encoded_examples(
    model: MapvlPreTrainedModel, task: AnyTask, splits: DatasetSplits, args: MapvlTrainingArguments
) -> list[Example]:
    """Returns every example that the run encodes, including the corrupted versions of the ambiguity loss."""
    probability = get_corruption_probability(model.config, args) if task.pair_sampler_class else 0.0
    return [*list_examples(splits), *build_corrupted_examples(splits.train, probability)]


def list_examples(splits: DatasetSplits) -> list[Example]:
    return [*splits.train, *splits.selection, *splits.calibration, *splits.validation]


def drop_unreadable_holdout(splits: DatasetSplits, batch_encoder: BatchEncoder, max_ratio: float) -> DatasetSplits:
    """Removes held-out rows with an unreadable image. Unless `max_ratio` is 0, only training enforces that limit."""
    unreadable_images = UnreadableImageTracker(max_ratio=1.0 if max_ratio else 0.0)
    selection, calibration = (
        filter_readable(split, batch_encoder.get_read_error, unreadable_images)
        for split in (splits.selection, splits.calibration)
    )
    return replace(splits, selection=selection, calibration=calibration)


def find_readable_examples(examples: Sequence[Example], batch_encoder: BatchEncoder, count: int) -> list[Example]:
    """Returns up to `count` of the first `examples` whose images can be read, and at least one."""
    candidates = examples[:MAX_ROWS_TO_FIND_READABLE]
    readable = (example for example in candidates if not any(map(batch_encoder.get_read_error, example.media_files)))
    if found := list(islice(readable, count)):
        return found
    read_error = next(filter(None, map(batch_encoder.get_read_error, examples[0].media_files)))
    raise UsageError(f"none of the first {len(candidates)} rows has readable images: {read_error}")
