"""The baselines of the training throughput rows compute the models' own losses."""

import pytest
import torch

from benchmarks.literal_swinbert import compute_literal_swinpde_loss
from benchmarks.literal_univl import compute_literal_univl_loss
from mapvl.modeling import SwinPDEForConditionalGeneration, UniVLForPreTraining
from tests.helpers import (
    make_inputs_with_special_tokens,
    make_tiny_swinpde_config,
    make_tiny_univl_config,
    perturb_weights,
)


def make_masked_batch():
    batch = make_inputs_with_special_tokens()
    is_masked = (torch.arange(7) % 3 == 1) & batch["attention_mask"].bool()
    input_ids = batch["input_ids"]
    return batch | {"masked_input_ids": input_ids.masked_fill(is_masked, 3), "labels": input_ids.where(is_masked, -100)}


def build_univl_case():
    batch = make_masked_batch() | {
        "pairs": torch.tensor([[0, 0], [1, 3], [2, 2], [3, 0]]),
        "positive_pair_mask": torch.eye(4, dtype=torch.bool),
        "is_causal": torch.tensor([True, False, False, True]),
    }
    return UniVLForPreTraining(make_tiny_univl_config()), batch, compute_literal_univl_loss


def build_swinpde_case():
    batch = make_masked_batch() | {"pixel_values_videos": torch.randn(4, 6, 3, 24, 24)}
    del batch["pixel_values"]
    model = SwinPDEForConditionalGeneration(make_tiny_swinpde_config(entropy_floor=2.0))
    return model, batch, compute_literal_swinpde_loss


@pytest.mark.parametrize("build_case", [build_univl_case, build_swinpde_case])
def test_literal_step_has_the_loss_and_gradients_of_forward(build_case):
    model, batch, compute_literal_loss = build_case()
    parameters = list(perturb_weights(model).parameters())
    expected, actual = (
        (loss, torch.autograd.grad(loss, parameters, materialize_grads=True))
        for loss in (model(**batch).loss, compute_literal_loss(model, batch))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
