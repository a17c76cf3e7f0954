"""Image captioning."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pycocoevalcap.rouge.rouge import Rouge
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import GenerativeConfig, GenerativePreTrainedModel
from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.processing.prefetching import prefetch_batches
from mapvl.training.data.batch_encoder import Batch, BatchEncoder, show_progress
from mapvl.training.data.collators import TargetEncoder
from mapvl.training.data.examples import Example, ExampleSchema, MediaFile, get_unique_media
from mapvl.training.data.masking import MaskingOptions, TokenMasker
from mapvl.training.data.sampler import SeededExample
from mapvl.training.data.splits import DatasetSplits
from mapvl.training.evaluation.calibration import MIN_CALIBRATION_RECORDS, PredictionRecords, fit_calibration
from mapvl.training.metrics import load_metric
from mapvl.training.metrics.caption_scores import DEFAULT_SCORES, require_java, tokenize
from mapvl.training.tasks.base import (
    CalibrationResult,
    EvalOptions,
    EvaluationResult,
    Metrics,
    Task,
    describe_small_calibration_split,
)
from mapvl.training.utils.errors import UsageError

# Each image has several beams, and each beam has a score for every token of the vocabulary. A video is far larger.
MAX_MEDIA_PER_BATCH, MAX_IMAGES_PER_ACCELERATOR_BATCH = 32, 128
# A caption counts as correct if its ROUGE-L with its references is at least this.
MIN_CORRECT_ROUGE_L = 0.5


@dataclass(frozen=True)
class CaptionPredictions:
    """The generated captions of each image or video.

    Attributes:
        records: one for each caption, in order. Their `correctness` is 0 until `build_caption_records` sets it.
        samples: further captions of each video, for the diversity metrics.
    """

    captions: dict[MediaFile, list[str]]
    records: PredictionRecords
    samples: dict[MediaFile, list[str]] | None = None


@dataclass(frozen=True)
class CaptionTargetEncoder:
    """Labels the tokens that `masker` selects, or without one every token, which pseudo-masks then predict."""

    masker: TokenMasker | None = None
    static_shapes: bool = False

    def __call__(self, seeded_examples: Sequence[SeededExample], batch: Batch) -> Batch:
        input_ids, masker = batch["input_ids"], self.masker
        targets: Batch = {"labels": input_ids} if masker is None else masker(input_ids, batch["example_seeds"])
        if not self.static_shapes:
            return targets | {"max_targets": max(1, count_caption_targets(batch | targets))}
        batch_size, length = input_ids.shape
        targets_per_text = length - 1 if masker is None else masker.count_max_targets(length)
        return targets | {"max_targets": batch_size * max(1, targets_per_text)}


class Captioning[ConfigT: GenerativeConfig, ModelT: GenerativePreTrainedModel](
    Task[ConfigT, ModelT, CaptionPredictions]
):
    """In evaluation, an example is an image, and all of its captions are the references."""

    name = "caption"
    schema = ExampleSchema.CAPTION
    evaluated_components = ("generation",)
    predicts_from_pairs = False
    selection_metrics = ("cider",)

    def estimate_score_std(self, score: float) -> float:
        """Models an image's CIDEr as exponentially distributed, so that the standard deviation equals the mean."""
        return score

    def uses_text_states(self, config: ConfigT) -> bool:
        return False

    def build_target_encoder(
        self, config: ConfigT, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        return CaptionTargetEncoder(None, static_shapes)

    def count_target_tokens(self, config: ConfigT, batch: Batch) -> int:
        return count_caption_targets(batch)

    def get_optional_eval_options(self, config: ConfigT) -> set[str]:
        return {"predictions", "extra_scores"}

    def predict(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> CaptionPredictions:
        try:  # Checked before the slow part.
            require_java(options.extra_scores)
        except RuntimeError as error:
            raise UsageError(str(error)) from None
        return generate_captions(model, batch_encoder, get_unique_media(examples), options.get_batch_size(model.device))

    def compute_metrics(
        self, model: ModelT, predictions: CaptionPredictions, examples: Sequence[Example], options: EvalOptions
    ) -> EvaluationResult:
        metrics = compute_caption_metrics(predictions.captions, examples, options.extra_scores)
        return EvaluationResult(metrics, build_caption_records(predictions, examples))

    def format_predictions(self, predictions: CaptionPredictions, examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [{"image": media_file.name, "caption": texts[0]} for media_file, texts in predictions.captions.items()]

    def fit_calibration(
        self, model: ModelT, batch_encoder: BatchEncoder, splits: DatasetSplits, options: EvalOptions
    ) -> CalibrationResult:
        if len(get_unique_media(splits.calibration)) < MIN_CALIBRATION_RECORDS:
            return CalibrationResult(missing_reason=describe_small_calibration_split(splits))
        predictions = self.predict(model, batch_encoder, splits.calibration, options)
        records = build_caption_records(predictions, splits.calibration)
        return CalibrationResult({"generation": [fit_calibration(records)]})


def count_caption_targets(batch: Batch) -> int:
    """Returns the number of labeled tokens, except for padding and each text's first token."""
    return int(((batch["labels"] != IGNORE_INDEX) & batch["attention_mask"].bool())[:, 1:].sum())


def generate_captions(
    model: GenerativePreTrainedModel,
    batch_encoder: BatchEncoder,
    media_files: Sequence[MediaFile],
    batch_size: int,
    **generation_options: Any,
) -> CaptionPredictions:
    """Generates `num_return_sequences` captions, by default one, for each of `media_files`."""
    count, group = generation_options.get("num_return_sequences", 1), batch_encoder.process_group
    is_limited = batch_encoder.takes_video or model.device.type == "cpu"
    batch_size = min(batch_size, MAX_MEDIA_PER_BATCH if is_limited else MAX_IMAGES_PER_ACCELERATOR_BATCH)

    def caption_shard(rows: torch.Tensor) -> tuple[list[str], PredictionRecords]:
        shard = [media_files[row] for row in rows.tolist()]
        batch_encoder.cache_images(model, shard)
        texts, records = [], []
        for items in prefetch_batches(
            lambda media_file: batch_encoder.get_image_inputs([media_file]),
            show_progress(shard, "Captioning"),
            batch_size,
        ):
            batch = {name: torch.cat([item[name] for item in items]) for name in items[0]}
            inputs = batch_encoder.move_to_device(batch, model.device)
            output = model.generate(**inputs, output_confidence=True, **generation_options)
            texts += batch_encoder.processor.batch_decode(output.sequences, skip_special_tokens=True)
            records.append(PredictionRecords.from_output(output, correctness=[0.0] * len(output.sequences)))
        return texts, PredictionRecords.concatenate(records)

    shards, order = group.map_indices(caption_shard, group.assign_ranks(file.digest for file in media_files))
    texts = [text for shard_texts, _ in shards for text in shard_texts]
    captions = {
        media_file: texts[row * count : (row + 1) * count]
        for media_file, row in zip(media_files, order.tolist(), strict=True)
    }
    record_order = (order[:, None] * count + torch.arange(count)).flatten()
    return CaptionPredictions(captions, PredictionRecords.concatenate([records for _, records in shards], record_order))


def collect_references(examples: Sequence[Example]) -> dict[MediaFile, list[str]]:
    references = defaultdict(list)
    for example in examples:
        references[example.media_file].append(example.text)
    return references


def build_caption_records(predictions: CaptionPredictions, examples: Sequence[Example]) -> PredictionRecords:
    """Returns the records of one caption for each image, with their correctness against `examples`."""
    references = collect_references(examples)
    correctness = [
        Rouge().calc_score([tokenize(caption)], [*map(tokenize, references[media_file])]) >= MIN_CORRECT_ROUGE_L
        for media_file, (caption,) in predictions.captions.items()
    ]
    return replace(predictions.records, correctness=torch.tensor(correctness, dtype=torch.float32))


def compute_caption_metrics(
    captions: Mapping[MediaFile, list[str]],
    examples: Sequence[Example],
    extra_scores: Sequence[str] = (),
    caption_index: int = 0,
) -> Metrics:
    """Scores the caption `caption_index` of each image against all of that image's texts in `examples`."""
    references = collect_references(examples)
    try:
        result = load_metric("caption_scores").compute(
            predictions=[captions[media_file][caption_index] for media_file in references],
            references=list(references.values()),
            scores=[*DEFAULT_SCORES, *extra_scores],
        )
    except RuntimeError as error:
        raise UsageError(str(error)) from None
    names = ("cider", "bleu4", "rouge_l", *extra_scores)
    return {"examples": len(references)} | {name: round(result[name], 2) for name in names}
