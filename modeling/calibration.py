"""From logits to a confidence and a prediction set, by the parameters that training stored in `config.calibration`.

For each kind of prediction, `config.calibration` holds a list of parameter sets: in retrieval one for each of several
gallery sizes, and otherwise one. A set has `num_candidates`, the `coefficients` of a logistic model of the calibration
features, and `thresholds` for each of `COVERAGES`. In retrieval, `presence` is a second logistic model, of whether the
gallery contains a match.
"""

import bisect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .gaussian import upcast_to_float32

CalibrationFeatures = dict[str, Tensor]
CalibrationParameters = list[dict[str, Any]]

COVERAGES = range(50, 100)  # in percent
DEFAULT_COVERAGE = 0.9
MAX_LOG_ODDS = 30.0
NUM_TOP_LOGITS = 10  # in the feature `mean_top_k_logit`
MIN_LOG_PROBABILITY = -1e4  # JSON has no infinity.


@dataclass
class CalibratedPredictionOutput(ModelOutput):
    """A choice among candidates for each query. The fields that need a calibration are `None` without one.

    Attributes:
        best: (queries,), the candidate with the highest of the `logits` (queries, candidates).
        confidence: (queries,), the probability that it is correct.
        confidences: (queries, candidates), the same for every candidate. One minus a row's sum is the probability
            that no candidate is correct.
        prediction_set: (queries, candidates), a mask that includes the correct candidate with probability `coverage`.
        calibration_features: the values (queries,) from which the confidence is computed.
        presence: (queries,), in retrieval the probability that any candidate is correct.
    """

    best: Tensor = None  # type: ignore[assignment]
    confidence: Tensor | None = None
    confidences: Tensor | None = None
    prediction_set: Tensor | None = None
    logits: Tensor = None  # type: ignore[assignment]
    calibration_features: CalibrationFeatures = None  # type: ignore[assignment]
    presence: Tensor | None = None


@dataclass
class CalibratedGenerationOutput(ModelOutput):
    """Generated `sequences`, and the probability that each is correct, which is `None` without a calibration."""

    sequences: Tensor = None  # type: ignore[assignment]
    confidence: Tensor | None = None
    calibration_features: CalibrationFeatures = None  # type: ignore[assignment]


def calibrate_logits(
    logits: Tensor,
    mean_log_std: Tensor | None,
    parameters: CalibrationParameters | None,
    coverage: float = DEFAULT_COVERAGE,
) -> CalibratedPredictionOutput:
    """Applies a calibration to `logits` (queries, candidates). `mean_log_std` (queries,) is for models with a PDE."""
    coverage_index, logits = get_coverage_index(coverage), upcast_to_float32(logits)
    num_candidates = logits.shape[1]
    top_logit, best = logits.max(1)
    other_logits = logits.scatter(1, best[:, None], -torch.inf)
    features = {
        "log_odds": (top_logit - other_logits.logsumexp(1)).clamp_max(MAX_LOG_ODDS),
        "margin": (top_logit - other_logits.amax(1)).clamp_max(MAX_LOG_ODDS),
        "mean_top_k_logit": logits.topk(min(1 + NUM_TOP_LOGITS, num_candidates)).values[:, -NUM_TOP_LOGITS:].mean(1),
        "log_mean_exp_logit": logits.logsumexp(1) - math.log(num_candidates),
        **({} if mean_log_std is None else {"mean_log_std": mean_log_std}),
    }
    if not parameters:
        return CalibratedPredictionOutput(best, logits=logits, calibration_features=features)

    confidence = compute_confidence(features, parameters, num_candidates)[:, None]
    # Distribute 1 - confidence over the other candidates by softmax, capped at confidence * exp(logit - top_logit).
    confidences = torch.minimum(
        (1 - confidence) * other_logits.softmax(1).nan_to_num(), confidence * (other_logits - top_logit[:, None]).exp()
    ).scatter(1, best[:, None], confidence)
    lower, upper, weight = find_bracketing_fits(parameters, num_candidates)
    start, end = lower["thresholds"][coverage_index], upper["thresholds"][coverage_index]
    threshold = start + weight * (end - start)
    prediction_set = compute_conformity_scores(logits) >= (min(threshold, end) if weight > 1 else threshold)
    presence = apply_logistic_model("presence", features, parameters, num_candidates) if "presence" in lower else None
    return CalibratedPredictionOutput(best, confidence[:, 0], confidences, prediction_set, logits, features, presence)


def compute_conformity_scores(logits: Tensor) -> Tensor:
    """Returns what a prediction set thresholds: the log softmax, but 0 for the best, so that no set is empty."""
    return logits.log_softmax(1).clamp_min(MIN_LOG_PROBABILITY).scatter(1, logits.argmax(1, keepdim=True), 0.0)


def compute_confidence(
    features: CalibrationFeatures, parameters: CalibrationParameters, num_candidates: int = 1
) -> Tensor:
    """Returns P(the best candidate is correct | one is), in retrieval multiplied by P(one is)."""
    confidence = apply_logistic_model("coefficients", features, parameters, num_candidates)
    if "presence" in parameters[0]:
        return confidence * apply_logistic_model("presence", features, parameters, num_candidates)
    return confidence


def apply_logistic_model(
    name: str, features: CalibrationFeatures, parameters: CalibrationParameters, num_candidates: int
) -> Tensor:
    """Evaluates the model `name` of `parameters`, interpolated to `num_candidates`."""
    lower, upper, weight = find_bracketing_fits(parameters, num_candidates)
    inputs: dict[str, Tensor | float] = {**features, "bias": 1.0}
    if unknown := (lower[name].keys() | upper[name].keys()) - inputs.keys():
        raise ValueError(f"config.calibration uses the feature {min(unknown)!r}, which is not one of {list(features)}")
    start, end = (sum(value * inputs[key] for key, value in fit[name].items()) for fit in (lower, upper))
    return torch.as_tensor(start + min(weight, 1.0) * (end - start)).sigmoid()


def find_bracketing_fits(
    parameters: CalibrationParameters, num_candidates: int
) -> tuple[dict[str, Any], dict[str, Any], float]:
    """Returns the parameter sets on either side of `num_candidates`, and its interpolation weight on a log scale.

    The weight is above 1 beyond the largest fitted gallery.
    """
    if len(parameters) == 1:
        return parameters[0], parameters[0], 0.0
    sizes = [fit["num_candidates"] for fit in parameters]
    index = bisect.bisect_left(sizes, num_candidates, 1, len(sizes) - 1)
    weight = math.log(num_candidates / sizes[index - 1]) / math.log(sizes[index] / sizes[index - 1])
    return parameters[index - 1], parameters[index], weight


def get_coverage_index(coverage: float) -> int:
    """Returns the index of the smallest of `COVERAGES` that is at least `coverage`."""
    if not 0 < coverage <= COVERAGES[-1] / 100:
        raise ValueError(f"coverage must be above 0 and at most {COVERAGES[-1] / 100}, not {coverage}")
    return bisect.bisect_left(COVERAGES, round(100 * coverage, 6))


def compute_sequence_confidence(
    sequences: Tensor,
    token_log_probs: Tensor,
    is_generated: Tensor,
    mean_log_std: Tensor | None,
    parameters: CalibrationParameters | None,
) -> CalibratedGenerationOutput:
    """Applies a calibration to generated `sequences`. `token_log_probs` is 0 where `is_generated` is false."""
    log_prob = token_log_probs.sum(1)
    features = {
        "log_odds": (log_prob - (-log_prob.expm1()).log()).clamp_max(MAX_LOG_ODDS),
        "mean_token_log_prob": log_prob / is_generated.sum(1).clamp_min(1),
        "min_token_log_prob": token_log_probs.amin(1),
        **({} if mean_log_std is None else {"mean_log_std": mean_log_std}),
    }
    confidence = compute_confidence(features, parameters) if parameters else None
    return CalibratedGenerationOutput(sequences, confidence, features)
