import math

import pytest
import torch
from torch.distributions import Normal

from mapvl.modeling import Gaussian
from mapvl.modeling.gaussian import generate_keyed_noise, generate_keyed_uniform
from mapvl.modeling.losses import contrastive_loss, entropy_regulariser, sampled_cross_entropy


def make_random_gaussian(*shape):
    return Gaussian(torch.randn(shape), 0.5 * torch.randn(shape))


def test_entropy_equals_torch_distributions():
    gaussian = make_random_gaussian(5, 7)
    torch.testing.assert_close(gaussian.entropy(), Normal(gaussian.mean, gaussian.std).entropy().sum(-1))


def test_wasserstein_equals_the_matrix_formula_of_eq_3():
    first, second = make_random_gaussian(3, 6), make_random_gaussian(4, 6)
    for i in range(3):
        for j in range(4):
            one, two = first.std[i].square().diag(), second.std[j].square().diag()
            trace = torch.trace(one + two - 2 * (one.sqrt() @ two @ one.sqrt()).sqrt())
            expected = (first.mean[i] - second.mean[j]).square().sum() + trace
            torch.testing.assert_close(first.wasserstein(second)[i, j], expected, rtol=1e-4, atol=1e-4)


def test_wasserstein_stays_fp32_under_autocast():
    first, second = make_random_gaussian(8, 768), make_random_gaussian(8, 768)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = first.wasserstein(second)
    assert torch.equal(under_autocast, first.wasserstein(second))


def test_samples_have_expected_mean_and_std():
    gaussian = make_random_gaussian(1, 4)
    samples = gaussian.sample(generate_keyed_noise(torch.tensor([[3]]), 0, 50_000, 4))
    torch.testing.assert_close(samples.mean(0), gaussian.mean, rtol=0, atol=0.04)
    torch.testing.assert_close(samples.std(0), gaussian.std, rtol=0.02, atol=0)


def test_keyed_noise_depends_on_its_own_key_and_stream_alone():
    keys = torch.tensor([[1, 0], [2, 0], [1, 1]])
    noise = generate_keyed_noise(keys, 0, 2, 8)
    assert torch.equal(noise[:, 1:2], generate_keyed_noise(keys[1:2], 0, 2, 8))
    assert not torch.equal(noise[:, 0], noise[:, 2])
    assert not torch.equal(noise, generate_keyed_noise(keys, 1, 2, 8))


@pytest.mark.parametrize(
    ("std", "penalty"), [(0.37, 0.0), (0.1, 300 - 768 * math.log(0.1 * math.sqrt(2 * math.pi * math.e)))]
)
def test_entropy_regulariser_penalizes_std_below_0_36(std, penalty):
    gaussian = Gaussian(torch.zeros(2, 768), torch.full((2, 768), math.log(std)))
    assert entropy_regulariser(gaussian, 300).item() == pytest.approx(penalty, rel=1e-5)


def test_positive_pair_is_not_a_negative():
    positive_pair_mask = torch.eye(3, dtype=torch.bool)
    assert contrastive_loss(torch.zeros(3, 3), positive_pair_mask).item() == pytest.approx(math.log(3))
    positive_pair_mask[0, 1] = positive_pair_mask[1, 0] = True
    logits = torch.zeros(3, 3)
    logits[0, 1] = logits[1, 0] = 50
    assert contrastive_loss(logits, positive_pair_mask).item() == pytest.approx((2 * math.log(2) + math.log(3)) / 3)


def test_sampled_cross_entropy_averages_losses_and_not_logits():
    logits, targets = torch.randn(6, 4, 3), torch.tensor([0, 2, 1, 1])
    expected = -logits.log_softmax(-1)[:, torch.arange(4), targets].mean()
    torch.testing.assert_close(sampled_cross_entropy(logits, targets), expected)


@pytest.mark.parametrize("step", [1, 2**32])
def test_keyed_uniform_is_uniform_and_uncorrelated_for_consecutive_keys(step):
    values = generate_keyed_uniform(torch.arange(500)[:, None] * step, 0, 2000)
    assert 0 < values.min() < values.max() < 1
    expected_count = values.numel() / 100
    chi_square = ((values.histc(100, 0, 1) - expected_count).square() / expected_count).sum()
    assert 60 < chi_square < 150  # 99 degrees of freedom
    for rows in (values, values.T[:500]):
        correlations = torch.corrcoef(rows).fill_diagonal_(0)
        assert correlations.abs().max() < 5.5 / rows.shape[1] ** 0.5
    assert torch.equal(generate_keyed_uniform(torch.tensor([[7 * step]]), 0, 5), values[7:8, :5])
