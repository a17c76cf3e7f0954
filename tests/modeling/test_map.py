import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel

from mapvl.modeling import (
    MapConfig,
    MapForPreTraining,
    MapForQuestionAnswering,
    MapForSequenceClassification,
    MapModel,
    UntrainedPartError,
)
from mapvl.modeling.pair_sampling import sample_negative_captions
from tests.helpers import IMAGE_TOWERS, TEXT_TOWERS, make_random_inputs, make_tiny_map_config, perturb_weights


def compute_outputs(model, inputs):
    return model(**inputs).logits_per_image.diagonal(), model.match(**inputs).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_default_config_matches_paper():
    config = MapConfig()
    assert (config.vision_config.model_type, config.vision_config.num_hidden_layers) == ("clip_vision_model", 11)
    assert (config.text_config.model_type, config.hidden_size, config.num_fusion_layers) == ("roberta", 768, 6)
    assert config.entropy_floor * config.hidden_size == pytest.approx(300)


@pytest.mark.parametrize(("image_tower", "text_tower"), list(zip(IMAGE_TOWERS, TEXT_TOWERS, strict=True)))
def test_each_tower_accepts_any_image_size_and_round_trips(image_tower, text_tower, tmp_path):
    model = perturb_weights(MapForPreTraining(make_tiny_map_config(image_tower, text_tower)))
    model.save_pretrained(tmp_path)
    reloaded, report = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    for side in (32, 56):
        inputs = make_random_inputs(side=side)
        assert model.map.encode_image(inputs["pixel_values"]).shape[1] == 1 + (side // 8) ** 2
        assert_close(compute_outputs(reloaded, inputs), compute_outputs(model.map, inputs))


def test_patches_are_averaged_to_the_grid():
    model, pixels = MapModel(make_tiny_map_config(image_grid=2)).eval(), torch.randn(1, 3, 32, 32)
    patches = model.image_tower.backbone(pixels).last_hidden_state[0, 1:].view(4, 4, -1)
    assert_close(model.encode_image(pixels)[0, 2], patches[:2, 2:].mean((0, 1)))


@pytest.mark.parametrize(
    "values", [{}, {"pde_variant": "relu2"}, {"pde_variant": "none"}, {"image_mean_share": 0.5, "text_mean_share": 1}]
)
def test_outputs_are_independent_of_call_batch_and_padding(values):
    model, inputs = perturb_weights(MapModel(make_tiny_map_config(**values))), make_random_inputs()
    together = compute_outputs(model, inputs)
    assert all(torch.equal(*pair) for pair in zip(together, compute_outputs(model, inputs), strict=True))
    ids, pixels = inputs["input_ids"][1:2, :3], inputs["pixel_values"][1:2]
    for padding in ((0, 0), (0, 6), (4, 0)):
        alone = {"input_ids": F.pad(ids, padding, value=1), "pixel_values": pixels}
        for mask in ({}, {"attention_mask": F.pad(torch.ones_like(ids), padding)}):
            assert_close(compute_outputs(model, alone | mask), tuple(output[1:2] for output in together))


def test_encoded_states_can_be_passed_back_in():
    model, inputs = perturb_weights(MapModel(make_tiny_map_config())), make_random_inputs()
    encoded = {
        "image_states": model.encode_image(inputs["pixel_values"]),
        "text_states": model.encode_text(inputs["input_ids"], inputs["attention_mask"]),
        "attention_mask": inputs["attention_mask"],
    }
    assert_close(compute_outputs(model, encoded), compute_outputs(model, inputs))


def test_logits_match_eq_5_and_euclidean_ranking():
    model, inputs = perturb_weights(MapModel(make_tiny_map_config())), make_random_inputs()
    image = model.get_image_features(pixel_values=inputs["pixel_values"])
    text = model.get_text_features(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
    logits = model(**inputs).logits_per_image
    distance = torch.cdist(image.mean, text.mean) ** 2 + torch.cdist(image.std, text.std) ** 2
    assert_close(logits, (-0.005 * distance + 6) / model.temperature.log_value.exp())
    assert torch.equal(torch.cdist(image.pooler_output, text.pooler_output).argsort(), (-logits).argsort())
    assert_close(model.get_image_features(inputs["pixel_values"], per_token=True).std[:, 0], image.std)


def test_temperature_outside_range_is_clamped_and_keeps_its_gradient():
    model = MapModel(make_tiny_map_config())
    model.temperature.log_value.data.fill_(-50)
    (scaled := model.temperature(torch.tensor(1.0))).backward()
    assert scaled.item() == pytest.approx(1000)
    assert model.temperature.log_value.grad.item() == pytest.approx(-1000)
    model.clamp_parameters()
    assert model.temperature.log_value.exp().item() == pytest.approx(0.001)


def test_generator_draws_new_samples_and_zero_samples_uses_mean():
    model, inputs = perturb_weights(MapForQuestionAnswering(make_tiny_map_config(num_labels=9))), make_random_inputs()
    first, again, other = (model(**inputs, generator=torch.Generator().manual_seed(seed)) for seed in (0, 0, 1))
    assert first.sample_logits.shape == (5, 4, 9)
    assert torch.equal(first.logits, again.logits)
    assert not torch.allclose(first.logits, other.logits)
    model.config.num_samples = 0
    assert_close(first.logits, (model(**inputs).logits + first.sample_logits.sum(0)) / 6)  # Eq. 8


def test_one_image_serves_many_questions():
    model, inputs = perturb_weights(MapForQuestionAnswering(make_tiny_map_config(num_labels=9))), make_random_inputs()
    one = inputs["pixel_values"][:1]
    assert_close(
        model(**inputs | {"pixel_values": one}).logits,
        model(**inputs | {"pixel_values": one.repeat(4, 1, 1, 1)}).logits,
    )
    with pytest.raises(ValueError, match="num_images=2 and num_texts=4"):
        model(**inputs | {"pixel_values": inputs["pixel_values"][:2]})


def test_reasoning_depends_on_image_order():
    model, inputs = (
        perturb_weights(MapForSequenceClassification(make_tiny_map_config(images_per_example=2))),
        make_random_inputs((5,)),
    )
    pair = torch.randn(2, 3, 32, 32)
    swapped = model(**inputs | {"pixel_values": pair.flip(0)}).logits
    assert not torch.allclose(model(**inputs | {"pixel_values": pair}).logits, swapped)
    assert_close(model(**inputs | {"pixel_values": pair}, image_index=torch.tensor([[1, 0]])).logits, swapped)


def test_sampled_captions_are_negatives_and_follow_hardness():
    seeds = torch.arange(12)
    logits, positive_pair_mask = torch.randn(12, 12), torch.eye(12, dtype=torch.bool) | (torch.rand(12, 12) < 0.3)
    candidates = sample_negative_captions(logits, positive_pair_mask, 3, 0.0, seeds)[..., 1]
    assert torch.equal(candidates[:, 0], torch.arange(12))
    assert not positive_pair_mask.gather(1, candidates[:, 1:]).any()
    assert torch.equal(candidates, sample_negative_captions(-logits, positive_pair_mask, 3, 0.0, seeds)[..., 1])
    hardest = logits.masked_fill(positive_pair_mask, -torch.inf).topk(3).indices
    assert torch.equal(sample_negative_captions(logits, positive_pair_mask, 3, 1e6, seeds)[:, 1:, 1], hardest)


def test_untrained_components_raise(tmp_path):
    inputs = make_random_inputs()
    MapForQuestionAnswering(make_tiny_map_config(trained_parts=["vqa", "sampling"])).save_pretrained(tmp_path / "vqa")
    base = AutoModel.from_pretrained(tmp_path / "vqa")
    base.save_pretrained(tmp_path / "base")  # This drops the head, and so must drop the record of it.
    for call in (
        base,
        base.match,
        MapForSequenceClassification.from_pretrained(tmp_path / "vqa"),
        MapForQuestionAnswering.from_pretrained(tmp_path / "base"),
    ):
        with pytest.raises(UntrainedPartError, match="not trained"):
            call(**inputs)
    assert MapForQuestionAnswering.from_pretrained(tmp_path / "vqa")(**inputs).logits.shape == (4, 2)


def test_newer_format_raises():
    with pytest.raises(Exception, match="newer mapvl"):
        make_tiny_map_config(format_version=3)
