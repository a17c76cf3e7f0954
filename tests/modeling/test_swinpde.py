import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import SwinConfig, SwinModel

from benchmarks.literal_swinbert import compute_literal_logits, generate_literal_greedy
from mapvl.modeling import SwinPDEConfig, SwinPDEForConditionalGeneration, SwinPDEModel
from mapvl.training.initialization.state_dict import load_converted_state_dict
from mapvl.training.initialization.swin import convert_video_swin, inflate_swin
from tests.helpers import (
    make_inputs_with_special_tokens,
    make_tiny_swinpde_config,
    perturb_weights,
    select_unpadded_row,
)


@pytest.fixture
def model():
    return perturb_weights(SwinPDEForConditionalGeneration(make_tiny_swinpde_config())).double()


def make_video_inputs(lengths=(7, 3, 5, 4)):
    inputs = make_inputs_with_special_tokens(lengths)
    del inputs["pixel_values"]
    return inputs | {"pixel_values_videos": torch.randn(len(lengths), 6, 3, 24, 24).double()}


def test_default_config_matches_paper():
    config = SwinPDEConfig()
    with torch.device("meta"):
        swin = SwinPDEModel(config).image_tower
    assert config.num_video_tokens == 784
    assert sum(weight.numel() for weight in swin.parameters()) == pytest.approx(88.1e6 - 400 * 1025, rel=1e-3)


@pytest.mark.parametrize(("frames_in_patch", "window", "frames"), [(1, 1, 2), (2, 4, 16), (2, 4, 6)])
def test_inflated_swin_on_static_clip_matches_2d_swin(frames_in_patch, window, frames):
    config = SwinConfig(image_size=48, embed_dim=8, depths=[2, 2, 2], num_heads=[1, 2, 2], window_size=3)
    swin_2d, image = perturb_weights(SwinModel(config, add_pooling_layer=False)), torch.randn(1, 3, 48, 48)
    sizes, weights = inflate_swin(swin_2d.state_dict(), 3, frames_in_patch, window)
    load_converted_state_dict(
        model := SwinPDEModel(make_tiny_swinpde_config(**sizes)).eval(), weights, optional="(?!image_tower)"
    )
    states = model.encode_video(image[:, None].expand(-1, frames, -1, -1, -1))
    expected = swin_2d(image).last_hidden_state.repeat(1, frames // frames_in_patch, 1)
    torch.testing.assert_close(states, expected, rtol=0, atol=1e-4)


def test_torchvision_names_convert_to_same_weights(shared):
    stored = load_file(shared / "oracles/swinbert/weights.safetensors")
    original = {name.removeprefix("swin."): tensor for name, tensor in stored.items() if name.startswith("swin.")}
    renames = {f"layers.{n}.blocks": f"features.{2 * n}" for n in range(4)} | {"fc1": "0", "fc2": "3", "backbone.": ""}
    torchvision_weights = original
    for old, new in (renames | {f"layers.{n}.downsample": f"features.{2 * n + 1}" for n in range(3)}).items():
        torchvision_weights = {name.replace(old, new): tensor for name, tensor in torchvision_weights.items()}
    assert "features.4.3.mlp.3.weight" in torchvision_weights
    torch.testing.assert_close(convert_video_swin(torchvision_weights), convert_video_swin(original))


@pytest.mark.parametrize("form", ["log", "swinbert", "hard", "none"])
def test_cached_video_keys_match_joint_transformer(form):
    model = perturb_weights(SwinPDEForConditionalGeneration(make_tiny_swinpde_config(video_mask=form))).double()
    videos = make_video_inputs()["pixel_values_videos"]
    captions = model.generate(pixel_values_videos=videos, min_new_tokens=8, max_new_tokens=8)
    assert torch.equal(captions, generate_literal_greedy(model.swinpde, videos, 8))
    video_tokens = model.swinpde.get_video_features(videos).mean
    steps = [compute_literal_logits(model.swinpde, video_tokens, captions[:, :length]) for length in range(1, 9)]
    torch.testing.assert_close(model(captions, videos, torch.ones_like(captions)).logits, torch.stack(steps, dim=1))


def test_soft_mask_scales_attention_weights(model):
    mask = model.swinpde.video_mask
    torch.nn.init.normal_(mask.bias, std=2)
    expected = mask.bias.detach().sigmoid().float().fill_diagonal_(1)
    torch.testing.assert_close(mask.build_attention_bias().exp(), expected)


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}])
def test_captions_are_independent_of_cache_and_batch(model, search):
    inputs, search = make_video_inputs(), search | {"max_new_tokens": 6}
    together = model.generate(**inputs, **search)
    assert torch.equal(together, model.generate(**inputs, **search, use_cache=False))
    for row, ids in enumerate(together):
        alone = model.generate(**select_unpadded_row(inputs, row), **search)[0]
        assert ids[ids != 1].tolist() == alone[alone != 1].tolist()


def test_diverse_captions_use_own_samples_and_one_backbone_pass(model):
    videos, calls = make_video_inputs()["pixel_values_videos"][:2], []
    model.swinpde.image_tower.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    settings = {"pixel_values_videos": videos, "num_return_sequences": 3, "min_new_tokens": 6, "max_new_tokens": 6}
    captions = model.generate(**settings, generator=torch.Generator().manual_seed(1))
    assert calls == [2]
    assert len(captions.unique(dim=0)) > 2

    video = model.swinpde.get_video_features(videos)
    noise = torch.randn((6, *video.mean.shape[1:]), generator=torch.Generator().manual_seed(1)).unflatten(0, (2, 3))
    video_tokens = (video.mean[:, None] + video.std[:, None] * noise).flatten(0, 1)
    for length in range(1, 7):
        logits = compute_literal_logits(model.swinpde, video_tokens, captions[:, :length]).index_fill(
            1, torch.tensor(2), -math.inf
        )
        assert torch.equal(logits.argmax(-1), captions[:, length])


def test_zero_noise_scale_gives_caption_of_mean(model):
    videos, model.config.noise_scale = make_video_inputs()["pixel_values_videos"], 0
    expected = model.generate(pixel_values_videos=videos, num_beams=2).repeat_interleave(3, dim=0)
    assert torch.equal(model.generate(pixel_values_videos=videos, num_beams=2, num_return_sequences=3), expected)


def test_seeded_training_loss_is_reproducible_and_reaches_every_parameter():
    model = (
        perturb_weights(SwinPDEForConditionalGeneration(make_tiny_swinpde_config(dropout=0, drop_path_rate=0)))
        .double()
        .train()
    )
    inputs = make_video_inputs()
    first, again, other = (
        model(**inputs, labels=inputs["input_ids"], example_seeds=torch.arange(start, start + 4)) for start in (0, 0, 4)
    )
    assert first.loss == again.loss != other.loss
    losses = first.losses
    assert first.loss.item() == pytest.approx(
        (losses["caption"] + 0.5 * losses["sparsity"] + 0.01 * losses["entropy"]).item()
    )
    losses["caption"].backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []


def test_clip_of_wrong_shape_raises(model):
    with pytest.raises(ValueError, match=r"6 frames of 24 px"):
        model.generate(pixel_values_videos=torch.zeros(1, 12, 3, 24, 24))
    with pytest.raises(ValueError, match="batch, frames, 3"):
        model.generate(pixel_values_videos=torch.zeros(1, 3, 6, 24, 24))
