import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor, BertTokenizer

from mapvl.modeling import SwinPDEForConditionalGeneration, UntrainedPartError
from mapvl.modeling.text_inputs import build_packing_index, build_text_inputs
from tests.helpers import run_cli, run_cli_expecting_error

OPTIONS = ("--num_attention_heads", 4, "--image_size", 64)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def weights(shared):
    return load_file(shared / "oracles/swinbert/weights.safetensors")


@pytest.fixture(scope="module")
def reference(shared):
    return load_file(shared / "oracles/swinbert/io.safetensors")


@pytest.fixture(scope="module")
def write_release(tmp_path_factory):
    """Returns a function that writes weights in a release's layout, and returns the command that converts them."""
    tokens = ["[PAD]", *(f"[unused{n}]" for n in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = {token: n for n, token in enumerate(tokens + [f"w{n}" for n in range(96)])}
    BertTokenizer(vocab=vocabulary).save_pretrained(tokenizer := tmp_path_factory.mktemp("tokenizer"))

    def write_files(weights, **settings):
        root = tmp_path_factory.mktemp("release")
        for directory in ("best-checkpoint", "log"):
            (root / directory).mkdir()
        torch.save(weights, root / "best-checkpoint/model.bin")
        (root / "log/args.json").write_text(json.dumps(settings))
        return "convert", root / "best-checkpoint/model.bin", "--output_dir", root / "out", "--tokenizer", tokenizer

    return write_files


@pytest.fixture(scope="module")
def directory(write_release, weights):
    return run_cli(*write_release(weights), *OPTIONS)["output_dir"]


@pytest.fixture(scope="module")
def model(directory):
    return SwinPDEForConditionalGeneration.from_pretrained(directory).requires_grad_(False)


def normalize_frames(frames):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (frames / 255 - mean) / std


def compute_masked_logits(model, reference):
    visual_cache = model.build_visual_kv_cache(model.get_video_features(normalize_frames(reference["in.frames"])).mean)
    targets = build_packing_index(reference["in.masked_pos"].bool(), dynamic=True)
    inputs = build_text_inputs(reference["in.text_ids"], reference["in.text_mask"], is_causal=True, outputs=targets)
    return model.compute_token_logits(inputs, visual_cache)


@pytest.mark.parametrize("kind", ["", "_aligned", "_odd"])
def test_video_swin_reproduces_reference_states(kind, model, reference):
    states = model.swinpde.encode_video(normalize_frames(reference[f"in.frames{kind}"]))
    assert_close(states, reference[f"out.swin{kind}"].flatten(1, 3))


def test_captioner_reproduces_reference_logits_and_losses(model, directory, reference):
    assert_close(compute_masked_logits(model.swinpde, reference), reference["out.masked_logits"])
    inputs = AutoProcessor.from_pretrained(directory)(videos=reference["in.frames"], return_tensors="pt")
    ids, targets = reference["in.text_ids"], reference["in.masked_targets"]
    labels = torch.full_like(ids, -100).masked_scatter(reference["in.masked_pos"].bool(), targets[targets >= 0])
    losses = model(ids, **inputs, attention_mask=reference["in.text_mask"], labels=labels, masked_input_ids=ids).losses
    assert_close(losses["caption"], reference["out.mlm_loss"].reshape(()))
    assert_close(losses["sparsity"], reference["out.sparsity_loss"].reshape(()))


@pytest.mark.parametrize("use_cache", [True, False])
def test_greedy_decoding_reproduces_reference_tokens(use_cache, directory, reference):
    output = AutoModel.from_pretrained(directory).generate(
        pixel_values_videos=normalize_frames(reference["in.frames"]),
        use_cache=use_cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert torch.equal(output.sequences, reference["out.greedy_ids"].view(3, -1))
    is_unfinished = reference["out.greedy_step_logits"].any(-1)
    assert_close(torch.stack(output.logits, 1)[is_unfinished], reference["out.greedy_step_logits"][is_unfinished])


def test_release_settings_select_hard_video_mask(write_release, weights, reference):
    result = run_cli(*write_release(weights, sparse_mask_soft2hard=True, img_res=64), *OPTIONS[:2])
    assert_close(
        compute_masked_logits(AutoModel.from_pretrained(result["output_dir"]), reference),
        reference["out.masked_logits_hard"],
    )


def test_half_precision_checkpoint_without_mask_converts_to_fp32(write_release, weights):
    half_weights = {
        name: t.half() if t.is_floating_point() else t for name, t in weights.items() if "learn_vid" not in name
    }
    model = AutoModel.from_pretrained(run_cli(*write_release(half_weights, max_num_frames=6), *OPTIONS)["output_dir"])
    assert (model.dtype, model.video_mask, model.config.num_frames) == (torch.float32, None, 6)


def test_sampling_raises_until_fine_tuned(model, directory, reference, video_dataset, tmp_path):
    inputs = {"pixel_values_videos": normalize_frames(reference["in.frames"]), "num_return_sequences": 2}
    with pytest.raises(UntrainedPartError, match="sampling"):
        model.generate(**inputs)
    options = ("--max_steps", 1, "--global_batch_size", 2, "--output_dir", tmp_path / "tuned")
    run_cli("finetune", "--model", directory, "--task", "caption", "--dataset", video_dataset, *options)
    assert len(AutoModel.from_pretrained(tmp_path / "tuned").generate(**inputs)) == 6


def test_missing_options_and_weights_raise_usage_error(write_release, weights):
    assert "--image_size" in run_cli_expecting_error(*write_release(weights), *OPTIONS[:2])
    assert "--num_attention_heads" in run_cli_expecting_error(*write_release(weights), *OPTIONS[2:])
    assert "projection.0" in run_cli_expecting_error(
        *write_release({n: t for n, t in weights.items() if n != "fc.bias"}), *OPTIONS
    )
