import pytest
import torch
from accelerate.utils import send_to_device
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel

from mapvl.modeling import (
    MapForPreTraining,
    SwinPDEForConditionalGeneration,
    UniVLForConditionalGeneration,
    UniVLForPreTraining,
)
from tests.helpers import (
    SIZES,
    make_inputs_with_special_tokens,
    make_tiny_map_config,
    make_tiny_swinpde_config,
    make_tiny_univl_config,
    perturb_weights,
)
from tests.modeling.test_objectives import make_pretraining_batch
from tests.modeling.test_swinpde import make_video_inputs
from tests.modeling.test_univl import assert_no_future_token_leakage, make_univl_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")
TRAINING = {
    "map": lambda: (MapForPreTraining(make_tiny_map_config()), make_pretraining_batch(64)),
    "univl": lambda: (UniVLForPreTraining(make_tiny_univl_config(pseudo_masks=True)), make_univl_batch()),
    "swinpde": lambda: (
        SwinPDEForConditionalGeneration(make_tiny_swinpde_config()),
        add_caption_labels(make_video_inputs()),
    ),
}


def add_caption_labels(inputs):
    return inputs | {"labels": inputs["input_ids"]}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 3e-2), (torch.float16, 1e-2)])
@pytest.mark.parametrize("name", TRAINING)
def test_gpu_loss_matches_cpu(name, dtype, tolerance):
    model, batch = TRAINING[name]()
    expected = perturb_weights(model)(**batch).loss.item()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        loss = model.cuda()(**send_to_device(batch, GPU)).loss
    assert loss.item() == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_causal_positions_do_not_attend_to_future_tokens_under_gpu_kernels(backend, dtype):
    vision = {"model_type": "vit", "image_size": 32, "patch_size": 8, **SIZES, "hidden_size": 32}
    model = perturb_weights(UniVLForConditionalGeneration(make_tiny_univl_config(vision_config=vision))).to(GPU, dtype)
    with sdpa_kernel(backend), torch.no_grad():
        assert_no_future_token_leakage(model, send_to_device(make_inputs_with_special_tokens((10, 10, 10)), GPU))


@pytest.mark.parametrize("num_beams", [1, 5])
def test_gpu_generation_matches_cpu(num_beams):
    model, inputs = (
        perturb_weights(UniVLForConditionalGeneration(make_tiny_univl_config())).double(),
        make_inputs_with_special_tokens(),
    )
    expected = model.generate(**inputs, num_beams=num_beams)
    assert torch.equal(model.cuda().generate(**send_to_device(inputs, GPU), num_beams=num_beams).cpu(), expected)


def test_checkpoint_moves_to_gpu_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model, inputs = (
        perturb_weights(UniVLForConditionalGeneration(make_tiny_univl_config())),
        make_inputs_with_special_tokens(),
    )
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path).cuda().train().eval()
    expected = model.univl(**inputs).logits_per_image
    torch.testing.assert_close(
        loaded(**send_to_device(inputs, GPU)).logits_per_image.cpu(), expected, atol=1e-2, rtol=1e-2
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_both_passes_of_gradient_caching_draw_the_same_dropout(is_compiled):
    model, inputs = MapForPreTraining(make_tiny_map_config()).cuda().train(), make_inputs_with_special_tokens()
    inputs, embeds = {name: value.cuda() for name, value in inputs.items()}, []
    for layer in model.map.text_tower.backbone.encoder.layer if is_compiled else ():
        layer.compile()
    for seed, grad_enabled in ((0, False), (0, True), (1, False)):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(grad_enabled), torch.autocast("cuda", torch.bfloat16):
            embeds.append(model.get_contrastive_embeds(model.encode_batch(**inputs)).text_embeds.detach())
    assert (embeds[0] - embeds[1]).norm() < 0.1 * (embeds[0] - embeds[2]).norm()
