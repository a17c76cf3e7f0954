"""Confidences and prediction sets, on simulated scores whose true probabilities are known."""

import json

import pytest
import torch

from mapvl.modeling.calibration import COVERAGES, calibrate_logits, compute_confidence
from mapvl.training.evaluation.calibration import (
    NO_CANDIDATE_INDEX,
    PredictionRecords,
    compute_auroc,
    compute_conformal_thresholds,
    compute_expected_calibration_error,
    compute_reliability_metrics,
    fit_calibration,
    fit_confidence,
)
from mapvl.training.evaluation.retrieval_calibration import fit_gallery_sizes


def simulate_gallery_logits(queries, size):
    """Returns overconfident logits whose match is in column 0."""
    scores = torch.randn(queries, size)
    scores[:, 0] += 3.5
    return 1.5 * 3.5 * scores


@pytest.fixture(scope="module")
def gallery_fits():
    torch.manual_seed(0)
    output = calibrate_logits(simulate_gallery_logits(3000, 257), None, None)
    fits = fit_gallery_sizes(output, torch.zeros(3000, dtype=torch.long), torch.Generator().manual_seed(1))
    return json.loads(json.dumps(fits, allow_nan=False))


def test_auroc_equals_the_ratio_of_correctly_ordered_pairs():
    scores, positive = torch.randint(5, (60,)).float(), torch.rand(60) < 0.4
    differences = scores[positive][:, None] - scores[~positive]
    assert compute_auroc(scores, positive) == pytest.approx(((differences.sign() + 1) / 2).mean().item())
    assert compute_auroc(scores, torch.ones(60, dtype=torch.bool)) is None
    assert compute_auroc(torch.ones(60), positive) is None


def test_expected_calibration_error_uses_equal_mass_bins():
    # One bin of equal width would contain most of these, and their errors would cancel.
    confidence = torch.linspace(0.9, 1, 30)
    correctness = torch.ones(30).index_fill(0, torch.tensor([28, 29]), 0)
    assert compute_expected_calibration_error(confidence, correctness) == pytest.approx(
        (confidence - correctness).abs().mean().item()
    )
    assert compute_expected_calibration_error(torch.full((30,), 0.5), torch.tensor([0.0, 1.0] * 15)) == 0


@pytest.mark.parametrize("count", [9, 19, 50])
def test_conformal_thresholds_cover_a_new_target_at_the_requested_rate(count):
    """Each of `count + 1` exchangeable targets is equally likely to be the new one."""
    targets = -torch.rand(count + 1)
    thresholds = [compute_conformal_thresholds(targets[torch.arange(count + 1) != new]) for new in range(count + 1)]
    covered = (targets[:, None] >= torch.tensor(thresholds)).double().mean(0)
    requested = torch.tensor(COVERAGES).double() / 100
    assert (covered >= requested - 1e-9).all()
    assert (covered <= requested + 1 / (count + 1)).all()


def test_fit_confidence_recovers_the_coefficients_and_omits_a_noise_feature():
    features = {name: torch.randn(20_000) for name in ("log_odds", "mean_log_std", "score")}
    probability = (0.5 * features["log_odds"] - 1.5 * features["mean_log_std"] + 0.7).sigmoid()
    weights = fit_confidence(features, probability.bernoulli(), torch.ones(20_000))
    assert weights == pytest.approx({"log_odds": 0.5, "mean_log_std": -1.5, "bias": 0.7}, abs=0.07)
    torch.testing.assert_close(
        compute_confidence(features, [{"coefficients": weights}]), probability, atol=0.04, rtol=0
    )


def test_fit_on_only_correct_predictions_keeps_confidence_below_one():
    logits = torch.randn(25, 4)
    output = calibrate_logits(logits, None, None)
    confidence = calibrate_logits(
        logits, None, [fit_calibration(PredictionRecords.from_output(output, output.best))]
    ).confidence
    assert 0.8 < confidence.mean() < 0.999


@pytest.mark.parametrize("size", [30, 256, 600])
def test_retrieval_is_calibrated_at_any_gallery_size(gallery_fits, size):
    target = torch.zeros(6000, dtype=torch.long)
    output = calibrate_logits(simulate_gallery_logits(6000, size), None, gallery_fits, coverage=0.95)
    scores = compute_reliability_metrics(PredictionRecords.from_output(output, target))
    assert (
        scores["ece"]
        < 3
        < 100 * compute_expected_calibration_error(output.logits.softmax(1).amax(1), (output.best == 0).float())
    )
    assert scores["coverage"] == pytest.approx(95, abs=1.5)
    assert scores["set_size"] < scores["top_k_size"]
    assert (output.confidences.sum(1) <= 1 + 1e-5).all()
    assert output.prediction_set.gather(1, output.best[:, None]).all()


@pytest.mark.parametrize("size", [1, 2, 10, 256, 10_000])
def test_confidence_is_low_when_no_candidate_matches(gallery_fits, size):
    logits = simulate_gallery_logits(50, size + 1)[:, 1:] - 50
    assert calibrate_logits(logits, None, gallery_fits).confidences.max() < 0.25


def test_confidence_and_its_metrics_are_none_without_a_calibration():
    output = calibrate_logits(torch.randn(30, 4), None, None)
    assert (output.confidence, output.confidences, output.prediction_set) == (None, None, None)
    scores = compute_reliability_metrics(PredictionRecords.from_output(output, torch.randint(4, (30,))))
    assert [name for name, value in scores.items() if value is not None] == ["softmax_error_auroc"]


def test_coverage_counts_only_targets_among_the_candidates():
    logits = torch.randn(4000, 10)
    target = logits.softmax(1).multinomial(1)[:, 0].masked_fill(torch.arange(4000) % 4 == 0, NO_CANDIDATE_INDEX)
    fits = [fit_calibration(PredictionRecords.from_output(calibrate_logits(logits[:2000], None, None), target[:2000]))]
    scores = compute_reliability_metrics(
        PredictionRecords.from_output(calibrate_logits(logits[2000:], None, fits, 0.8), target[2000:])
    )
    assert scores["outside_share"] == 25
    assert scores["coverage"] == pytest.approx(80, abs=3)
    assert scores["ece"] < 5


@pytest.mark.parametrize("coverage", [0, 1, 90])
def test_coverage_out_of_range_raises_value_error(coverage):
    with pytest.raises(ValueError, match=r"at most 0\.99"):
        calibrate_logits(torch.randn(2, 3), None, None, coverage)
