"""The fast paths give the results of the plain ones, or nearly."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch._dynamo.testing import CompileCounter
from transformers.activations import ACT2FN

from mapvl.modeling import MapModel, SwinPDEModel, UniVLModel
from mapvl.modeling.precision import Int8Linear, set_precision
from mapvl.processing import MapImageProcessor
from mapvl.processing.prefetching import prefetch_batches
from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from tests.helpers import (
    make_inputs_with_special_tokens,
    make_tiny_map_config,
    make_tiny_swinpde_config,
    make_tiny_univl_config,
    perturb_weights,
    write_noise_image,
)

MODELS = {
    "map": lambda **values: MapModel(make_tiny_map_config(**values)),
    "univl": lambda **values: UniVLModel(make_tiny_univl_config(**values)),
}


@pytest.mark.parametrize("method", ["forward", "match"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_one_graph_serves_every_length_and_batch(name, method):
    torch.compiler.reset()
    call, counter = getattr(perturb_weights(MODELS[name]()), method), CompileCounter()
    compiled = torch.compile(call, backend=counter, fullgraph=True, dynamic=True)
    for lengths in ((7, 3, 5, 4, 6), (9, 9), (4, 11, 3)):
        inputs = make_inputs_with_special_tokens(lengths)
        torch.testing.assert_close(compiled(**inputs)[0], call(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


@torch.no_grad()
def test_video_swin_is_one_graph():
    model, video = perturb_weights(SwinPDEModel(make_tiny_swinpde_config())), torch.randn(2, 6, 3, 24, 24)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(video).mean, model(video).mean)


@torch.no_grad()
def test_int8_is_within_its_rounding_and_independent_of_the_batch():
    linear, rows = torch.nn.Linear(301, 40), torch.randn(6, 301) * torch.logspace(-3, 3, 6)[:, None]
    rows[0] = 5.0
    exact, rounded = linear(rows), Int8Linear(linear)(rows)
    assert ((rounded - exact).norm(dim=1) < 0.02 * exact.norm(dim=1)).all()
    torch.testing.assert_close(Int8Linear(linear)(rows[2:3]), rounded[2:3])


@pytest.mark.parametrize("name", ["gelu_pytorch_tanh", "quick_gelu"])
def test_int8_activation_matches_original(name):
    stack, values = torch.nn.ModuleList([ACT2FN[name]]), torch.linspace(-9, 9, 1001)
    set_precision(stack, "int8")
    assert type(stack[0]) is not type(ACT2FN[name])
    torch.testing.assert_close(stack[0](values.clone()), ACT2FN[name](values), rtol=0, atol=5e-4)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_lower_precision_changes_outputs_slightly(name, precision, tmp_path):
    model, inputs = perturb_weights(MODELS[name](intermediate_size=256)), make_inputs_with_special_tokens()
    lowered = copy.deepcopy(model).with_precision(precision)
    assert 0 < (lowered.match(**inputs).scores - model.match(**inputs).scores).abs().max() < 0.15
    lowered.save_pretrained(tmp_path)
    assert not any(type(model).from_pretrained(tmp_path, output_loading_info=True)[1].values())


def test_every_pipeline_runs_in_bf16(map_checkpoint, finetuned_map_runs, univl_runs, swinpde_checkpoint):
    for directory in (
        map_checkpoint,
        finetuned_map_runs["vqa"][0],
        univl_runs["vqa"][0],
        univl_runs["entailment"][0],
        swinpde_checkpoint,
    ):
        pipe = build_pipeline(*load_checkpoint(str(directory)))
        inputs = (next(directory.glob("example-*")), "a red")
        assert pipe(*inputs, precision="bf16")[0].keys() == pipe(*inputs)[0].keys()
        assert pipe.model.dtype == torch.bfloat16


@pytest.mark.parametrize("orientation", [1, 6])
def test_reduced_jpeg_decoding_changes_pixels_slightly(tmp_path, orientation):
    image, file, exif = Image.open(write_noise_image(tmp_path / "a.png", 0, (1200, 800))), io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    image.save(file, "JPEG", exif=exif, quality=95)
    resized_images = (
        MapImageProcessor(64, reduced_jpeg=reduced).load_and_resize(file.getvalue()) for reduced in (False, True)
    )
    assert 0 < np.abs(np.subtract(*map(np.asarray, resized_images), dtype=float)).mean() < 2


def test_prefetching_keeps_the_order_and_reads_one_batch_ahead():
    items = iter(range(8))
    batches = prefetch_batches(str, items, 3, num_threads=2)
    assert next(batches) == ["0", "1", "2"]
    assert next(items) == 6
    assert list(batches) == [["3", "4", "5"], ["7"]]
