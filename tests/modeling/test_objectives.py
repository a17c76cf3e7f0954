import pytest
import torch

from benchmarks.literal import compute_literal_loss
from mapvl.modeling import MapForPreTraining, MapForQuestionAnswering, MapForRetrieval, MapForSequenceClassification
from mapvl.modeling.pair_sampling import build_itm_pairs
from tests.helpers import make_random_inputs, make_tiny_map_config, perturb_weights

ENTROPIES = {"entropy", "itm_entropy", "mlm_entropy"}


def make_pretraining_batch(side=32):
    batch = make_random_inputs(side=side)
    is_masked = torch.zeros(4, 7, dtype=torch.bool)
    is_masked[0, 2] = is_masked[0, 5] = is_masked[2, 1] = is_masked[3, 3] = True  # Row 1 has no masked token.
    return batch | {
        "masked_input_ids": batch["input_ids"].masked_fill(is_masked, 4),
        "labels": batch["input_ids"].masked_fill(~is_masked, -100),
        "pairs": torch.tensor([[0, 0], [3, 1], [2, 2], [3, 0]]),
        "positive_pair_mask": torch.eye(4, dtype=torch.bool),
        "example_seeds": torch.tensor([11, 12, 13, 14]),
    }


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


@pytest.mark.parametrize("side", [16, 64])  # With many patches, cross-attention reorders its products.
@pytest.mark.parametrize(
    "values", [{}, {"num_fusion_layers": 1}, {"cross_attention_reads_layer_input": True}, {"pde_variant": "sigmoid"}]
)
def test_single_pass_matches_literal_loss_and_gradients(values, side):
    model = perturb_weights(MapForPreTraining(make_tiny_map_config(entropy_floor=0.6, **values))).double()
    batch = make_pretraining_batch(side)
    output, literal = model(**batch), compute_literal_loss(model, batch)
    assert set(output.losses) == {"contrastive", "itm", "mlm", *ENTROPIES}
    assert all(loss > 0 for loss in output.losses.values())
    torch.testing.assert_close(output.loss, literal)
    torch.testing.assert_close(compute_gradients(model, output.loss), compute_gradients(model, literal))


def test_total_is_eq_14():
    output = perturb_weights(MapForPreTraining(make_tiny_map_config(entropy_floor=0.6)))(**make_pretraining_batch())
    losses = output.losses
    torch.testing.assert_close(
        output.loss,
        losses["mlm"] + losses["itm"] + losses["contrastive"] + 0.01 * sum(losses[name] for name in ENTROPIES),
    )


@pytest.mark.parametrize("name", ["contrastive", "mlm", "itm", "entropy"])
def test_zero_weight_removes_only_its_loss(name):
    model, batch = perturb_weights(MapForPreTraining(make_tiny_map_config())), make_pretraining_batch()
    before = model(**batch).losses
    setattr(model.config, f"{name}_weight", 0)
    after = model(**batch).losses
    assert name not in after
    assert set(after) - ENTROPIES == set(before) - {name} - ENTROPIES
    for other in set(after) - ENTROPIES:
        torch.testing.assert_close(after[other], before[other])


def test_cached_states_give_the_same_losses():
    model, batch = perturb_weights(MapForPreTraining(make_tiny_map_config())), make_pretraining_batch()
    states = {
        "pixel_values": None,
        "image_states": model.map.encode_image(batch["pixel_values"]),
        "text_states": model.map.encode_text(batch["input_ids"], batch["attention_mask"]),
    }
    torch.testing.assert_close(model(**batch | states).losses, model(**batch).losses)


def test_equal_texts_are_not_negatives_by_default():
    model, inputs = perturb_weights(MapForPreTraining(make_tiny_map_config())), make_random_inputs((4, 4))
    inputs["input_ids"][1] = inputs["input_ids"][0]
    assert model(**inputs).losses["contrastive"] == 0


@pytest.mark.parametrize("values", [{}, {"contrastive_weight": 0, "itm_weight": 0}])
def test_batch_of_one_without_masked_tokens_has_finite_gradients(values):
    model = MapForPreTraining(make_tiny_map_config(**values)).train()
    assert all(
        grad.isfinite().all() for grad in compute_gradients(model, model(**make_random_inputs((4,))).loss).values()
    )


def test_bf16_autocast_gives_nearly_the_same_loss():
    model, batch = perturb_weights(MapForPreTraining(make_tiny_map_config())), make_pretraining_batch(64)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    assert loss.item() == pytest.approx(model(**batch).loss.item(), rel=0.02)
    assert all(grad.isfinite().all() for grad in compute_gradients(model, loss).values())


@pytest.mark.parametrize(
    ("model_class", "extra"),
    [
        (MapForPreTraining, None),
        (MapForRetrieval, {"pairs": torch.tensor([[[row, row], [row, (row + 1) % 4]] for row in range(4)])}),
        (MapForSequenceClassification, {"labels": torch.tensor([0, 1, 2, 1])}),
        (MapForQuestionAnswering, {"labels": torch.eye(3)[[0, 1, 2, 1]]}),
    ],
)
def test_each_loss_decreases_when_overfitting_one_batch(model_class, extra):
    model = model_class(make_tiny_map_config(num_labels=3, initializer_range=0.1, num_samples=1)).eval()
    batch = make_pretraining_batch() if extra is None else make_random_inputs() | extra
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    first = model(**batch).losses
    for _ in range(60):
        optimizer.zero_grad()
        (output := model(**batch)).loss.backward()
        optimizer.step()
    for name in set(first) - ENTROPIES:
        assert output.losses[name] < first[name] / 2, name


def test_repeated_image_is_not_a_negative_by_default():
    model, inputs = perturb_weights(MapForPreTraining(make_tiny_map_config())), make_random_inputs((4, 4))
    assert model(**inputs).losses["contrastive"] > 0
    inputs["pixel_values"][1] = inputs["pixel_values"][0]
    assert model(**inputs).losses["contrastive"] == 0


@pytest.mark.parametrize("is_random", [False, True])
def test_default_itm_pairs_give_each_image_one_true_negative(is_random):
    positive_pair_mask = torch.eye(12, dtype=torch.bool) | (torch.rand(12, 12) < 0.5)
    images, texts = build_itm_pairs(positive_pair_mask, is_random).unbind(1)
    assert images.tolist() == [*range(12)] * 2
    assert positive_pair_mask[images, texts].tolist() == [True] * 12 + [False] * 12
