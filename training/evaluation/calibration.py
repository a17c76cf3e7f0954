"""Fits `config.calibration` to predictions whose targets are known, and computes the metrics of a confidence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mapvl.modeling import CalibratedGenerationOutput, CalibratedPredictionOutput
from mapvl.modeling.calibration import COVERAGES, MIN_LOG_PROBABILITY, CalibrationFeatures, compute_conformity_scores

MIN_CALIBRATION_RECORDS = 20
NO_CANDIDATE_INDEX = -1  # The target is not among the candidates.
ECE_BINS = 15
PRIOR_STD = 3.0  # of the coefficient of a standardized feature


@dataclass(frozen=True)
class PredictionRecords:
    """CPU tensors with one entry for each prediction. The last five exist only for a choice among candidates.

    Attributes:
        correctness: from 0 to 1.
        confidence: `None` without a calibration, as are `covered` and `set_size`.
        conformity_score, rank: of the target, if `target_in_candidates`.
        covered, set_size: whether the prediction set contains the target, and its number of candidates.
    """

    calibration_features: CalibrationFeatures
    correctness: Tensor
    confidence: Tensor | None = None
    target_in_candidates: Tensor | None = None
    conformity_score: Tensor | None = None
    rank: Tensor | None = None
    covered: Tensor | None = None
    set_size: Tensor | None = None

    @classmethod
    def from_output(
        cls,
        output: CalibratedPredictionOutput | CalibratedGenerationOutput,
        targets: Tensor | None = None,
        correctness: Sequence[float] | None = None,
    ) -> PredictionRecords:
        """Records a model's `output`.

        Args:
            targets: (queries,), the index of the correct candidate, or `NO_CANDIDATE_INDEX`. Generation ignores it.
            correctness: by default, whether the best candidate is the target.
        """
        values: dict[str, Any] = {"confidence": output.confidence}
        # A checkpoint's own code has its own output classes, so the fields identify the kind of output.
        if (logits := output.get("logits")) is not None and targets is not None:
            targets = targets.to(logits.device)
            columns = targets.clamp_min(0)[:, None]
            values |= {
                "correctness": (output["best"] == targets).float(),
                "target_in_candidates": targets != NO_CANDIDATE_INDEX,
                "conformity_score": compute_conformity_scores(logits).gather(1, columns)[:, 0],
                "rank": (logits > logits.gather(1, columns)).sum(1),
            }
            if (prediction_set := output.get("prediction_set")) is not None:
                values |= {"covered": prediction_set.gather(1, columns)[:, 0], "set_size": prediction_set.sum(1)}
        if correctness is not None:
            values["correctness"] = torch.tensor(correctness, dtype=torch.float32)
        features = {name: value.cpu() for name, value in output.calibration_features.items()}
        return cls(features, **{name: value.cpu() for name, value in values.items() if value is not None})

    @classmethod
    def concatenate(cls, items: Sequence[PredictionRecords], order: Tensor | slice = slice(None)) -> PredictionRecords:
        """Concatenates `items`, and returns their entries `order`."""
        names = [field.name for field in fields(cls)[1:] if getattr(items[0], field.name) is not None]
        features = {
            name: torch.cat([item.calibration_features[name] for item in items])[order]
            for name in items[0].calibration_features
        }
        return cls(features, **{name: torch.cat([getattr(item, name) for item in items])[order] for name in names})


def fit_calibration(
    records: PredictionRecords,
    num_candidates: int = 1,
    weights: Tensor | None = None,
    required_features: Sequence[str] = (),
) -> dict[str, Any]:
    """Returns one parameter set of `config.calibration`. `weights` and `required_features` are for `fit_confidence`."""
    weights = torch.ones_like(records.correctness) if weights is None else weights
    coefficients = fit_confidence(records.calibration_features, records.correctness, weights, required_features)
    parameters = {"num_candidates": num_candidates, "coefficients": coefficients}
    if records.conformity_score is not None:
        parameters["thresholds"] = compute_conformal_thresholds(records.conformity_score[records.target_in_candidates])
    return parameters


def compute_conformal_thresholds(target_scores: Tensor) -> list[float]:
    """Returns the threshold of each of `COVERAGES`, by split conformal prediction.

    A new target's score is below the k-th lowest of n `target_scores` with a probability of at most k / (n + 1).
    """
    scores = [MIN_LOG_PROBABILITY, *sorted(target_scores.tolist())]
    return [math.floor(scores[len(scores) * (100 - percent) // 100] * 1e4) / 1e4 for percent in COVERAGES]


def fit_confidence(
    features: CalibrationFeatures, correctness: Tensor, weights: Tensor, required_features: Sequence[str] = ()
) -> dict[str, float]:
    """Returns the coefficients of a logistic regression of `correctness`, whose records have the given `weights`.

    It starts from `log_odds` and `required_features`, and adds features while the Bayesian information criterion
    improves. A feature that fits only noise would make the confidence detect errors worse than the softmax does.
    """
    min_improvement = math.log(float(weights.sum())) / 2
    initial_features = {name: features[name] for name in ("log_odds", *required_features)}
    loss, coefficients = fit_logistic_regression(initial_features, correctness, weights)
    while unused_names := [name for name in features if name not in coefficients]:
        selected = {name: values for name, values in features.items() if name in coefficients}
        fits = (
            fit_logistic_regression(selected | {name: features[name]}, correctness, weights) for name in unused_names
        )
        new_loss, new_coefficients = min(fits, key=lambda fit: fit[0])
        if loss - new_loss < min_improvement:
            break
        loss, coefficients = new_loss, new_coefficients
    return coefficients


def fit_logistic_regression(
    features: CalibrationFeatures, correctness: Tensor, weights: Tensor
) -> tuple[float, dict[str, float]]:
    """Returns the loss and the coefficients. The prior's mean is 1 for the first standardized feature, and else 0."""
    values = torch.stack(list(features.values()), dim=1).double()
    mean, std = values.mean(0), values.std(0)
    std = std.masked_fill(std < 1e-4, 1.0)
    inputs = F.pad((values - mean) / std, (0, 1), value=1.0)
    prior_mean = torch.eye(inputs.shape[1], dtype=torch.float64)[0]

    def compute_loss(coefficients: Tensor) -> Tensor:
        data_loss = F.binary_cross_entropy_with_logits(
            inputs @ coefficients, correctness.double(), weights.double(), reduction="sum"
        )
        return data_loss + (coefficients - prior_mean).square().sum() / (2 * PRIOR_STD**2)

    solution = minimize_loss(compute_loss, prior_mean)
    slopes = solution[:-1] / std
    bias = float(solution[-1] - slopes @ mean)
    return float(compute_loss(solution)), dict(zip(features, slopes.tolist(), strict=True)) | {"bias": bias}


def minimize_loss(compute_loss: Callable[[Tensor], Tensor], initial_value: Tensor) -> Tensor:
    """Returns the minimizer that L-BFGS finds from `initial_value`."""
    parameters = initial_value.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (loss := compute_loss(parameters)).backward()
        return loss.detach()

    optimizer.step(closure)
    return parameters.detach()


def compute_reliability_metrics(records: PredictionRecords) -> dict[str, Any]:
    """Returns the confidence metrics of `docs/reference/metrics.md`.

    One that needs a calibration, a PDE or candidates is `None` without them.
    """
    is_correct, confidence = records.correctness >= 0.5, records.confidence
    mean_log_std = records.calibration_features.get("mean_log_std")
    ratios = {
        "ece": None if confidence is None else compute_expected_calibration_error(confidence, records.correctness),
        "error_auroc": None if confidence is None else compute_auroc(confidence, is_correct),
        "softmax_error_auroc": compute_auroc(records.calibration_features["log_odds"], is_correct),
        "std_error_auroc": None if mean_log_std is None else compute_auroc(-mean_log_std, is_correct),
        "coverage": None,
    }
    sizes: dict[str, float | None] = {"set_size": None, "top_k_size": None}
    if records.target_in_candidates is not None and not records.target_in_candidates.all():
        ratios["outside_share"] = 1 - records.target_in_candidates.double().mean().item()
    if records.covered is not None and len(covered := records.covered[records.target_in_candidates]):
        assert records.set_size is not None and records.rank is not None
        ratios["coverage"] = covered.double().mean().item()
        depths = [0, *(records.rank[records.target_in_candidates] + 1).sort().values.tolist()]
        sizes = {
            "set_size": round(records.set_size.double().mean().item(), 2),
            "top_k_size": depths[int(covered.sum())],
        }
    return {name: None if ratio is None else round(100 * ratio, 2) for name, ratio in ratios.items()} | sizes


def compute_expected_calibration_error(confidence: Tensor, correctness: Tensor) -> float:
    """Returns the mean absolute difference of confidence and accuracy, over bins with equally many predictions."""
    differences = confidence.double() - correctness
    return sum(abs(differences[rows].sum().item()) for rows in split_into_equal_bins(confidence)) / len(correctness)


def split_into_equal_bins(confidence: Tensor) -> list[Tensor]:
    """Returns the indices in each of up to `ECE_BINS` bins, in the order of `confidence`."""
    return [rows for rows in confidence.argsort(stable=True).tensor_split(ECE_BINS) if len(rows)]


def compute_auroc(scores: Tensor, is_positive: Tensor) -> float | None:
    """Returns the probability that a positive scores above a negative, where a tie counts half.

    It is `None` if one class is missing or the scores are constant.
    """
    if is_positive.all() or not is_positive.any() or scores.min() == scores.max():
        return None
    negatives, positives = scores[~is_positive].sort().values, scores[is_positive]
    total = sum(torch.searchsorted(negatives, positives, right=side).sum().item() for side in (False, True))
    return total / (2 * len(negatives) * len(positives))
