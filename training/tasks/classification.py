"""Tasks that predict one label: visual entailment, visual reasoning and image classification."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import (
    CalibratedGenerationOutput,
    CalibratedPredictionOutput,
    MapConfig,
    MapForImageClassification,
    MapForSequenceClassification,
    RetrievalConfig,
    UniVLForSequenceClassification,
)
from mapvl.processing.prefetching import prefetch_batches
from mapvl.training.data.batch_encoder import Batch, BatchEncoder, show_progress
from mapvl.training.data.collators import Collator, TargetEncoder, encode_unique_images
from mapvl.training.data.examples import (
    ENTAILMENT_LABELS,
    REASONING_LABELS,
    Example,
    ExampleSchema,
    MediaFile,
    get_unique_media,
)
from mapvl.training.data.masking import MaskingOptions
from mapvl.training.data.packed_examples import PackedExamples
from mapvl.training.data.sampler import DataRngStream, SeededExample
from mapvl.training.data.splits import DatasetSplits
from mapvl.training.evaluation.calibration import (
    MIN_CALIBRATION_RECORDS,
    NO_CANDIDATE_INDEX,
    PredictionRecords,
    fit_calibration,
)
from mapvl.training.tasks.base import (
    CalibrationResult,
    EvalOptions,
    EvaluationResult,
    Task,
    describe_small_calibration_split,
)
from mapvl.training.utils.errors import UsageError, format_list

if TYPE_CHECKING:
    from mapvl.training.arguments import MapvlTrainingArguments

ACCELERATOR_PREFETCH_COUNT = 8

type Classifier = MapForSequenceClassification | MapForImageClassification | UniVLForSequenceClassification
type PredictFunction = Callable[[Batch], tuple[list[str], CalibratedPredictionOutput | CalibratedGenerationOutput]]


@dataclass(frozen=True)
class LabelPredictions:
    """The predicted label and its record, for each example in order."""

    labels: list[str]
    records: PredictionRecords


class Classification[ConfigT: RetrievalConfig, ModelT: Classifier](Task[ConfigT, ModelT, LabelPredictions]):
    """The base of the tasks whose target is each example's `answers`. `labels` is the label set, if it is fixed."""

    labels: Sequence[str]

    def get_fixed_config_values(self) -> dict[str, Any]:
        return build_label_config(self.labels)

    @torch.no_grad()
    def initialize_head(self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example]) -> None:
        for module in () if model.classifier is None else model.classifier.modules():
            if isinstance(module, nn.Linear):
                module.weight.normal_(std=model.config.initializer_range)
                module.bias.zero_()
            elif isinstance(module, nn.LayerNorm):
                module.reset_parameters()

    def build_target_encoder(
        self, config: ConfigT, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        return partial(encode_class_indices, config.label2id)

    def has_target(self, config: ConfigT, example: Example) -> bool:
        return bool(example.answers) and example.answers[0] in config.label2id

    def predict(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> LabelPredictions:
        group = batch_encoder.process_group
        shards, order = group.map_indices(
            lambda rows: self.predict_shard(model, batch_encoder, [examples[row] for row in rows.tolist()], options),
            group.assign_ranks(example.media_file.digest for example in examples),
        )
        return concatenate_predictions(shards, order)

    def predict_shard(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> LabelPredictions:
        """Predicts `examples` in this process. The image tower runs once for all the texts of an image."""
        predict_batch = self.get_predict_function(model, batch_encoder, options)
        get_target_index = self.get_target_index_function(model)
        batch_size = options.get_batch_size(model.device)
        batch_encoder.cache_images(model, get_unique_media(examples))
        batch_encoder.cache_texts(model, [example.text for example in examples])

        def encode_rows(rows: list[int]) -> tuple[list[Example], Batch]:
            selected = [examples[row] for row in rows]
            text_inputs = batch_encoder.get_text_inputs([example.text for example in selected])
            return selected, encode_unique_images(batch_encoder, selected) | text_inputs

        row_groups, results = list(group_rows_by_media(examples, batch_size)), []
        prefetch_count = 1 if model.device.type == "cpu" else ACCELERATOR_PREFETCH_COUNT
        prefetched = prefetch_batches(encode_rows, show_progress(row_groups, "Predicting"), prefetch_count)
        for selected, batch in (item for items in prefetched for item in items):
            batch = batch_encoder.move_to_device(batch, model.device)
            image_states = model.base_model.resolve_image_states(
                batch.pop("pixel_values", None), batch.pop("image_states", None)
            )
            for start in range(0, len(selected), batch_size):
                rows = slice(start, start + batch_size)
                inputs = {name: values[rows] for name, values in batch.items()}
                labels, output = predict_batch(inputs | {"image_states": image_states})
                correctness = list(map(self.score_prediction, labels, selected[rows], strict=True))
                targets = torch.tensor([get_target_index(example) for example in selected[rows]])
                results.append(LabelPredictions(labels, PredictionRecords.from_output(output, targets, correctness)))
        return concatenate_predictions(results, torch.tensor([row for rows in row_groups for row in rows]).argsort())

    def compute_metrics(
        self, model: ModelT, predictions: LabelPredictions, examples: Sequence[Example], options: EvalOptions
    ) -> EvaluationResult:
        accuracy = compute_accuracy(predictions.records)
        return EvaluationResult({"examples": len(examples), "accuracy": accuracy}, predictions.records)

    def fit_calibration(
        self, model: ModelT, batch_encoder: BatchEncoder, splits: DatasetSplits, options: EvalOptions
    ) -> CalibrationResult:
        if len(examples := [example for example in splits.calibration if example.answers]) < MIN_CALIBRATION_RECORDS:
            return CalibrationResult(missing_reason=describe_small_calibration_split(splits))
        records = self.predict(model, batch_encoder, examples, options).records
        kind = "generation" if records.target_in_candidates is None else "labels"
        return CalibrationResult({kind: [fit_calibration(records)]})

    def get_predict_function(self, model: ModelT, batch_encoder: BatchEncoder, options: EvalOptions) -> PredictFunction:
        """Returns the function from a batch on the model's device to its labels and the model's output."""

        def classify(batch: Batch) -> tuple[list[str], CalibratedPredictionOutput]:
            output = model.classify(options.coverage, **batch)
            return [model.config.id2label[index] for index in output.best.tolist()], output

        return classify

    def score_prediction(self, label: str, example: Example) -> float:
        """Returns the correctness of `label`, from 0 to 1."""
        return float(label == example.answers[0])

    def get_target_index_function(self, model: ModelT) -> Callable[[Example], int]:
        """Returns the function from an example to the index of its true label, or to `NO_CANDIDATE_INDEX`."""
        label2id = model.config.label2id
        return lambda example: label2id.get(example.answers[0], NO_CANDIDATE_INDEX)


@dataclass(frozen=True)
class NegativeImageCollator:
    """With `probability`, replaces a statement's image by a random other one, and its label by `contradiction`.

    SNLI's labels are mostly predictable from the text, so with little data a model learns to ignore the image.
    """

    collate: Collator
    examples: Sequence[Example]
    probability: float

    def __call__(self, seeded_examples: list[SeededExample]) -> Batch:
        return self.collate([replace(item, example=self.replace_image(item)) for item in seeded_examples])

    def replace_image(self, seeded_example: SeededExample) -> Example:
        example, rng = seeded_example.example, seeded_example.create_rng(DataRngStream.PARTNER)
        other = self.examples[int(rng.integers(len(self.examples)))]
        if rng.random() >= self.probability or other.media_files == example.media_files:
            return example
        return replace(example, media_files=other.media_files, answers=("contradiction",))


class Entailment[ConfigT: RetrievalConfig, ModelT: Classifier](Classification[ConfigT, ModelT]):
    name = head_component = "entailment"
    evaluated_components = (name,)
    schema = ExampleSchema.HYPOTHESIS
    labels = ENTAILMENT_LABELS

    def build_collator(
        self,
        config: ConfigT,
        batch_encoder: BatchEncoder,
        examples: Sequence[Example],
        args: MapvlTrainingArguments,
        static_shapes: bool = False,
    ) -> Collator:
        collate = super().build_collator(config, batch_encoder, examples, args, static_shapes)
        probability = args.wrong_image_share
        return NegativeImageCollator(collate, PackedExamples(examples), probability) if probability else collate


class Reasoning(Classification[MapConfig, MapForSequenceClassification]):
    name = head_component = "reasoning"
    evaluated_components = (name,)
    schema = ExampleSchema.STATEMENT
    labels = REASONING_LABELS

    def get_fixed_config_values(self) -> dict[str, Any]:
        return super().get_fixed_config_values() | {"images_per_example": 2}


class ImageClassification[ConfigT: RetrievalConfig, ModelT: Classifier](Classification[ConfigT, ModelT]):
    name = head_component = "classification"
    evaluated_components = (name,)
    schema = ExampleSchema.LABEL

    def get_config_values(self, examples: Sequence[Example], args: MapvlTrainingArguments) -> dict[str, Any]:
        return build_label_config(list_classes(examples, "the training data"))


def list_classes(examples: Sequence[Example], description: str) -> list[str]:
    """Returns the sorted labels of `examples`. The error message refers to them by `description`."""
    classes = sorted({example.answers[0] for example in examples})
    if len(classes) < 2:
        raise UsageError(f"classification takes at least 2 classes, but {description} has only {classes[0]!r}")
    return classes


def compute_accuracy(records: PredictionRecords) -> float:
    return round(100 * records.correctness.double().mean().item(), 2)


def build_label_config(labels: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}


def encode_class_indices(label2id: dict[str, int], seeded_examples: Sequence[SeededExample], batch: Batch) -> Batch:
    labels = [seeded_example.example.answers[0] for seeded_example in seeded_examples]
    if unknown := set(labels) - label2id.keys():
        raise UsageError(f"the label {min(unknown)!r} is not in config.label2id, which has {format_list(label2id)}")
    return {"labels": torch.tensor([label2id[label] for label in labels])}


def concatenate_predictions(items: Sequence[LabelPredictions], order: Tensor) -> LabelPredictions:
    """Concatenates `items`, and returns their rows `order`."""
    labels = [label for item in items for label in item.labels]
    records = PredictionRecords.concatenate([item.records for item in items], order)
    return LabelPredictions([labels[row] for row in order.tolist()], records)


def group_rows_by_media(examples: Sequence[Example], size: int) -> Iterator[list[int]]:
    """Yields row indices in groups of at most `size`, except that the rows of one image are never separated."""
    rows_by_media: dict[tuple[MediaFile, ...], list[int]] = {}
    for row, example in enumerate(examples):
        rows_by_media.setdefault(example.media_files, []).append(row)
    group: list[int] = []
    for rows in rows_by_media.values():
        if group and len(group) + len(rows) > size:
            yield group
            group = []
        group = group + rows
    yield group
