"""Fits retrieval's reranking depth and weight, and its confidence for galleries of every size."""

import logging
import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mapvl.modeling import RetrievalPreTrainedModel
from mapvl.modeling.calibration import (
    DEFAULT_COVERAGE,
    MAX_LOG_ODDS,
    CalibratedPredictionOutput,
    CalibrationParameters,
    calibrate_logits,
    compute_confidence,
)
from mapvl.training.evaluation.calibration import (
    MIN_CALIBRATION_RECORDS,
    PredictionRecords,
    fit_calibration,
    fit_logistic_regression,
    minimize_loss,
)
from mapvl.training.evaluation.ranking import (
    RECALL_AT,
    Gallery,
    GalleryEmbeddings,
    Shortlist,
    Shortlists,
    compute_recalls,
)

logger = logging.getLogger("mapvl")

SCORES_PER_BLOCK = 2**21
MAX_QUERIES_TO_FIT = 5000
MAX_CANDIDATES_TO_FIT = 16
GALLERY_SIZE_FACTOR, MAX_GALLERY_SIZES = 4, 12
# The prior probability that a query has no match. It determines what a low top score means in a small gallery, and
# lowers the confidence by about this much where a match is certain.
ABSENT_QUERY_RATIO = 0.01


def fit_rerank_weight(shortlists: Shortlists, gallery: Gallery) -> float | None:
    """Returns the weight of the match score that maximizes the likelihood of each text's own image.

    `None` means that the match score should be used alone.
    """
    shortlist = shortlists.images
    assert shortlist.match_scores is not None
    match_scores = shortlist.match_scores[:, :MAX_CANDIDATES_TO_FIT]
    candidate_count = match_scores.shape[1]
    is_correct = shortlist.items[:, :candidate_count] == gallery.text_to_image_index[:, None]
    features = torch.stack([shortlist.scores[:, :candidate_count], match_scores], dim=-1)[is_correct.any(1)].double()
    targets = is_correct[is_correct.any(1)].double()

    def compute_loss(weights: Tensor) -> Tensor:
        # The penalty keeps the weights finite if every query is ranked correctly.
        return F.cross_entropy(features @ weights, targets, reduction="sum") + weights.square().sum()

    shortlist_weight, match_weight = minimize_loss(compute_loss, torch.tensor([1.0, 0.0]).double()).tolist()
    return round(max(match_weight, 0.0) / shortlist_weight, 4) if shortlist_weight > 0 else None


def select_rerank_top_k(shortlists: Shortlists, gallery: Gallery, max_top_k: int, weight: float | None) -> int:
    """Returns the largest of `max_top_k`, 10 and 5 at which reranking lowers no recall, or 0."""
    baseline = compute_recalls(shortlists, gallery, 0, None)
    for top_k in sorted({max_top_k, *(depth for depth in RECALL_AT[1:] if depth < max_top_k)} - {0}, reverse=True):
        recalls = compute_recalls(shortlists, gallery, top_k, weight)
        logger.info(f"reranking the top {top_k}: {recalls}")
        if all(recalls[name] >= baseline[name] for name in baseline):
            return top_k
    return 0


def build_text_query_records(
    model: RetrievalPreTrainedModel,
    embeds: GalleryEmbeddings,
    gallery: Gallery,
    coverage: float = DEFAULT_COVERAGE,
    reranked: Shortlist | None = None,
    calibration: dict[str, CalibrationParameters] | None = None,
) -> PredictionRecords:
    """Returns the record of each text as a query for its image.

    Args:
        reranked: if given, its first candidate is the prediction. The prediction sets remain those of the shortlist.
        calibration: replaces `config.calibration`.
    """
    get_parameters = model.get_calibration if calibration is None else calibration.get
    blocks = []
    for rows in torch.arange(len(gallery.texts)).split(max(1, SCORES_PER_BLOCK // len(gallery.media_files))):
        output = model.retrieve(embeds.images, embeds.texts[rows], coverage=coverage)
        if calibration is not None:
            mean_log_std = output.calibration_features.get("mean_log_std")
            output = calibrate_logits(output.logits, mean_log_std, get_parameters("text_queries"), coverage)
        records = PredictionRecords.from_output(output, gallery.text_to_image_index[rows])
        if reranked is not None:
            features = records.calibration_features | compute_rerank_features(output, reranked, rows)
            parameters = get_parameters(get_rerank_calibration_key(reranked))
            records = replace(
                records,
                calibration_features=features,
                correctness=(reranked.items[rows, 0] == gallery.text_to_image_index[rows]).float(),
                confidence=compute_confidence(features, parameters) if parameters else None,
            )
        blocks.append(records)
    return PredictionRecords.concatenate(blocks)


def get_rerank_calibration_key(reranked: Shortlist) -> str:
    """Returns the key in `config.calibration`. A fit is valid only for the reranking depth that it was made at."""
    return f"reranked_{reranked.items.shape[1]}"


def compute_rerank_features(output: CalibratedPredictionOutput, reranked: Shortlist, rows: Tensor) -> dict[str, Tensor]:
    """Returns the calibration features of the reranker's best candidate, from both stages, for the queries `rows`."""
    assert reranked.match_scores is not None
    probabilities = output.logits.softmax(1) if output.confidences is None else output.confidences
    first_stage = probabilities.cpu().gather(1, reranked.items[rows, :1])[:, 0]
    return {
        "first_stage": first_stage.logit().clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS),
        "match": reranked.match_scores[rows, 0],
        "rerank_log_odds": calibrate_logits(reranked.scores[rows], None, None).calibration_features["log_odds"],
    }


def fit_retrieval_calibration(
    model: RetrievalPreTrainedModel,
    shortlists: Shortlists,
    gallery: Gallery,
    query_count: int,
    rerank_top_k: int,
    rerank_weight: float | None,
) -> dict[str, CalibrationParameters]:
    """Returns `config.calibration`, which is empty if `gallery` is too small.

    The first `query_count` texts and their images are the queries. Every image is a candidate, and so is its first
    text.
    """
    embeds, text_to_image_index = shortlists.embeds, gallery.text_to_image_index
    assert embeds is not None
    generator = torch.Generator().manual_seed(0)
    text_queries = torch.randperm(query_count, generator=generator)[:MAX_QUERIES_TO_FIT]
    image_queries = text_to_image_index[:query_count].unique()
    first_text_by_image = {image: row for row, image in reversed(list(enumerate(text_to_image_index.tolist())))}
    first_texts = embeds.texts[[first_text_by_image[image] for image in range(len(gallery.media_files))]]
    directions = {
        "text_queries": (model.retrieve(embeds.images, embeds.texts[text_queries]), text_to_image_index[text_queries]),
        "image_queries": (model.retrieve(embeds.images[image_queries], first_texts, "image"), image_queries),
    }
    calibration = {
        kind: fit_gallery_sizes(output, targets, generator)
        for kind, (output, targets) in directions.items()
        if len(targets) >= MIN_CALIBRATION_RECORDS and output.logits.shape[1] > 2
    }
    if calibration and rerank_top_k:
        reranked = shortlists.images.get_reranked(rerank_top_k, rerank_weight)
        records = build_text_query_records(model, embeds, gallery, reranked=reranked, calibration=calibration)
        is_query = (torch.arange(len(gallery.texts)) < query_count).float()
        fit = fit_calibration(PredictionRecords(records.calibration_features, records.correctness), weights=is_query)
        calibration[get_rerank_calibration_key(reranked)] = [fit]
    return calibration


def fit_gallery_sizes(
    output: CalibratedPredictionOutput, targets: Tensor, generator: torch.Generator
) -> CalibrationParameters:
    """Fits random subsets of the gallery, of several sizes. Each query is ranked with its match and without it."""
    mean_log_std = output.calibration_features.get("mean_log_std")
    mean_log_std = None if mean_log_std is None else mean_log_std.cpu()
    order = torch.rand(output.logits.shape, generator=generator).scatter(1, targets[:, None], -1.0).argsort(1)
    logits = output.logits.cpu().gather(1, order)  # The match is in column 0.
    is_present = torch.tensor([1.0, 0.0]).repeat_interleave(len(targets))
    sizes = ((logits.shape[1] - 1) // GALLERY_SIZE_FACTOR**power for power in range(MAX_GALLERY_SIZES))
    fits = []
    for size in sorted({1, 2, *(size for size in sizes if size > 2)}):
        with_match = calibrate_logits(logits[:, :size], mean_log_std, None)
        without_match = calibrate_logits(logits[:, 1 : size + 1], mean_log_std, None)
        records = PredictionRecords.from_output(with_match, torch.zeros_like(targets))
        # This feature predicts presence alone. Given a match, `mean_top_k_logit` measures its competitors better.
        name = "log_mean_exp_logit"
        values = torch.cat([records.calibration_features.pop(name), without_match.calibration_features[name]])
        _, presence = fit_logistic_regression({name: values}, is_present, torch.ones_like(is_present))
        presence["bias"] += math.log((1 - ABSENT_QUERY_RATIO) / ABSENT_QUERY_RATIO)
        fits.append(fit_calibration(records, size, required_features=["mean_top_k_logit"]) | {"presence": presence})
    return fits
