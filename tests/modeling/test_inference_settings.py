"""Settings of the models and processors take effect, and give exact results."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, CLIPImageProcessorPil

from mapvl.modeling import MapModel, UniVLForImageClassification
from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor, SwinPDEProcessor
from mapvl.training.initialization.tokenizers import build_tokenizer
from tests.helpers import make_inputs_with_special_tokens, make_tiny_map_config, make_tiny_univl_config, perturb_weights

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 72, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def processor():
    return MapProcessor(MapImageProcessor(32), build_tokenizer([]))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_normalize": False},
        {"do_normalize": False, "do_rescale": False},
        {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.1, 0.2, 0.3], "rescale_factor": 0.01},
        {"size": {"shortest_edge": 40}, "crop_size": {"height": 20, "width": 24}},
        {"size": {"height": 16, "width": 24}, "do_center_crop": False, "resample": Image.Resampling.BILINEAR},
        {"do_resize": False},
    ],
)
def test_image_settings_match_clip_image_processor(processor, settings, tmp_path):
    expected = CLIPImageProcessorPil(size=32, crop_size=32)(IMAGE, return_tensors="pt", **settings)["pixel_values"]
    processor.save_pretrained(tmp_path)
    for result in (
        processor(IMAGE, "a", return_tensors="pt", **settings),
        processor(IMAGE, return_tensors="pt", images_kwargs=settings),
        MapImageProcessor(32, **settings)(IMAGE, return_tensors="pt"),
        AutoProcessor.from_pretrained(tmp_path, **settings)(IMAGE, return_tensors="pt"),
    ):
        torch.testing.assert_close(result["pixel_values"], expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [64, {"shortest_edge": 64}, {"height": 64, "width": 64}])
def test_size_without_crop_size_sets_output_size(processor, size):
    assert processor(IMAGE, size=size)["pixel_values"].shape == (1, 3, 64, 64)
    assert processor(IMAGE)["pixel_values"].shape == (1, 3, 32, 32)
    video_processor = SwinPDEProcessor(SwinPDEImageProcessor(32, num_frames=2), processor.tokenizer)
    assert video_processor([IMAGE], size=size)["pixel_values_videos"].shape == (1, 2, 3, 64, 64)


def test_unsupported_image_setting_raises(processor):
    with pytest.raises(TypeError, match="do_pad"):
        processor(IMAGE, do_pad=True)


@pytest.mark.parametrize("precisions", [["bf16"], ["int8"], ["bf16", "int8"], ["int8", "bf16"], ["int8", "int8"]])
@torch.no_grad()
def test_fp32_after_lower_precision_restores_exact_outputs(precisions):
    model, inputs = (
        perturb_weights(MapModel(make_tiny_map_config("clip_vision_model", intermediate_size=256))),
        make_inputs_with_special_tokens(),
    )
    converted = copy.deepcopy(model)
    for precision in precisions:
        assert not torch.equal(converted.with_precision(precision).match(**inputs).scores, model.match(**inputs).scores)
    assert torch.equal(converted.with_precision("fp32").match(**inputs).scores, model.match(**inputs).scores)


@pytest.mark.parametrize("initial_temperature", [0.0005, 0.07, 1.0])
def test_temperature_starts_at_initial_value_and_has_gradient(initial_temperature):
    temperature = MapModel(make_tiny_map_config(initial_temperature=initial_temperature)).temperature
    scaled = temperature(torch.ones(()))
    scaled.backward()
    assert scaled.item() == pytest.approx(1 / initial_temperature)
    assert temperature.log_value.grad.item() == pytest.approx(-1 / initial_temperature)


@torch.no_grad()
def test_classify_returns_exact_likelihoods_for_many_labels():
    label_token_ids = [[token, token + 1, 2] for token in range(10, 40)]
    config = make_tiny_univl_config(
        task="classification", template_ids=[[5], []], label_token_ids=label_token_ids, num_labels=30
    )
    model, pixel_values = (
        perturb_weights(UniVLForImageClassification(config)),
        make_inputs_with_special_tokens()["pixel_values"][:1],
    )
    model.univl.mlm_head.decoder.bias[[10, 11, 2]] += 10  # The first label wins before the last ones are scored.
    expected = [-3 * model(pixel_values=pixel_values, labels=torch.tensor([label])).loss for label in range(30)]
    torch.testing.assert_close(model.classify(pixel_values=pixel_values).logits[0], torch.stack(expected))
