"""Image-text retrieval, and the base of the tasks that pair an image with the texts of other examples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

from mapvl.modeling import RetrievalConfig, RetrievalPreTrainedModel
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.caption_index import CaptionIndex
from mapvl.training.data.collators import TargetEncoder, encode_no_targets
from mapvl.training.data.examples import Example, ExampleSchema
from mapvl.training.data.masking import MaskingOptions
from mapvl.training.data.pair_sampler import PairSampler, PairSamplerFactory, RankingPairSampler
from mapvl.training.data.splits import DatasetSplits
from mapvl.training.evaluation.calibration import MIN_CALIBRATION_RECORDS
from mapvl.training.evaluation.ranking import Gallery, Shortlists, build_shortlists, compute_recalls
from mapvl.training.evaluation.retrieval_calibration import (
    build_text_query_records,
    fit_rerank_weight,
    fit_retrieval_calibration,
    select_rerank_top_k,
)
from mapvl.training.tasks.base import (
    CalibrationResult,
    EvalOptions,
    EvaluationResult,
    Metrics,
    Task,
    describe_small_calibration_split,
)

if TYPE_CHECKING:
    from mapvl.training.arguments import MapvlTrainingArguments

logger = logging.getLogger("mapvl")

MIN_QUERIES_TO_FIT = 50


class PairTask[ConfigT: RetrievalConfig, ModelT: RetrievalPreTrainedModel, PredictionsT](
    Task[ConfigT, ModelT, PredictionsT]
):
    """A task on captioned images whose negatives come from the whole step. Its model is calibrated for retrieval."""

    schema = ExampleSchema.CAPTION
    pair_sampler_class: type[PairSampler]

    def build_pair_sampler_factory(
        self,
        config: ConfigT,
        batch_encoder: BatchEncoder,
        examples: Sequence[Example],
        args: MapvlTrainingArguments,
        static_shapes: bool = False,
    ) -> PairSamplerFactory:
        index = None if args.streaming else CaptionIndex.from_examples(examples)
        return partial(self.pair_sampler_class, config, batch_encoder, examples, index, args.itm_every, static_shapes)

    def fit_calibration(
        self, model: ModelT, batch_encoder: BatchEncoder, splits: DatasetSplits, options: EvalOptions
    ) -> CalibrationResult:
        """Selects the reranker's depth and weight on the selection split, and then fits the confidence."""
        if not model.is_trained("contrastive"):
            reason = "retrieval is calibrated on the contrastive scores, and --contrastive_weight is 0"
            return CalibrationResult(None, reason, 0, model.config.rerank_weight)
        with batch_encoder.temporary_feature_cache(model) as encoder:
            top_k, weight = select_reranking(model, encoder, splits.selection, options)
            calibration = None
            if (query_count := len(splits.calibration)) >= MIN_CALIBRATION_RECORDS:
                # The selection split was not trained on either, so it can enlarge the gallery.
                ranked = rank_examples(model, encoder, [*splits.calibration, *splits.selection], top_k, options)
                calibration = fit_retrieval_calibration(
                    model, ranked.shortlists, ranked.gallery, query_count, top_k, weight
                )
        missing_reason = None if calibration else describe_small_calibration_split(splits)
        return CalibrationResult(calibration or None, missing_reason, top_k, weight)


@dataclass(frozen=True)
class RetrievalPredictions:
    """The `shortlists` of a `gallery`, whose first `rerank_top_k` candidates have match scores."""

    gallery: Gallery
    shortlists: Shortlists
    rerank_top_k: int


class Retrieval[ModelT: RetrievalPreTrainedModel](PairTask[RetrievalConfig, ModelT, RetrievalPredictions]):
    name = "retrieval"
    evaluated_components = ("contrastive", "matching")
    pair_sampler_class = RankingPairSampler
    predicts_from_pairs = False
    selection_metrics = ("ir_r1", "tr_r1")

    def build_target_encoder(
        self, config: RetrievalConfig, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        return encode_no_targets

    def predict(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> RetrievalPredictions:
        if options.rerank is not None:
            model.check_component_trained("matching" if options.rerank else "contrastive")
        return rank_examples(model, batch_encoder, examples, get_rerank_top_k(model, options), options)

    def compute_metrics(
        self, model: ModelT, predictions: RetrievalPredictions, examples: Sequence[Example], options: EvalOptions
    ) -> EvaluationResult:
        shortlists, top_k, weight = predictions.shortlists, predictions.rerank_top_k, model.config.rerank_weight
        gallery = Gallery.from_examples(examples, predictions.gallery.media_files)
        metrics: Metrics = {"examples": len(examples), **compute_recalls(shortlists, gallery, top_k, weight)}
        if shortlists.embeds is None:
            return EvaluationResult(metrics)
        reranked = shortlists.images.get_reranked(top_k, weight) if top_k else None
        records = build_text_query_records(model, shortlists.embeds, gallery, options.coverage, reranked)
        return EvaluationResult(metrics, records)

    def compute_training_metrics(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> Metrics:
        """Returns the recalls without reranking. Without a contrastive loss there are none: they fuse every pair."""
        if not model.is_trained("contrastive"):
            return {}
        ranked = rank_examples(model, batch_encoder, examples, 0, options)
        return {"examples": len(examples), **compute_recalls(ranked.shortlists, ranked.gallery, 0, None)}

    def evaluate_with_shuffled_baseline(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> tuple[Metrics, Metrics]:
        """Reranks to the depth `config.rerank_top_k`, whatever `options.rerank` is."""
        if not model.is_trained("contrastive"):
            return {}, {}
        return super().evaluate_with_shuffled_baseline(model, batch_encoder, examples, replace(options, rerank=None))


def get_rerank_top_k(model: RetrievalPreTrainedModel, options: EvalOptions) -> int:
    if not model.is_trained("matching"):
        return 0
    return model.config.rerank_top_k if options.rerank is None else options.rerank


def rank_examples(
    model: RetrievalPreTrainedModel,
    batch_encoder: BatchEncoder,
    examples: Sequence[Example],
    top_k: int,
    options: EvalOptions,
) -> RetrievalPredictions:
    """Ranks the images and the texts of `examples` against each other, and reranks the first `top_k` candidates."""
    gallery, batch_size = Gallery.from_examples(examples), options.get_batch_size(model.device)
    with batch_encoder.temporary_feature_cache(model) as encoder:
        shortlists = build_shortlists(model.base_model, encoder, gallery, top_k, batch_size)
    return RetrievalPredictions(gallery, shortlists, top_k)


def select_reranking(
    model: RetrievalPreTrainedModel, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
) -> tuple[int, float | None]:
    """Returns the `rerank_top_k` and `rerank_weight` that suit `examples`. With too few of them, the depth is 0."""
    max_top_k = get_rerank_top_k(model, options)
    if options.rerank_by_itm_only:
        return max_top_k, None
    if max_top_k and len(examples) >= MIN_QUERIES_TO_FIT:
        ranked = rank_examples(model, batch_encoder, examples, max_top_k, options)
        weight = fit_rerank_weight(ranked.shortlists, ranked.gallery)
        top_k = select_rerank_top_k(ranked.shortlists, ranked.gallery, max_top_k, weight)
        return batch_encoder.process_group.broadcast_value((top_k, weight))
    if max_top_k:
        logger.info(
            f"reranking is off by default: choosing its depth takes {MIN_QUERIES_TO_FIT} rows in the selection "
            f"split, which has {len(examples)}"
        )
    return 0, model.config.rerank_weight
