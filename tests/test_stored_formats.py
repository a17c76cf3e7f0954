"""Each released format has a tiny checkpoint of random weights in `stored/`, which must never be written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from mapvl.modeling import MapConfig, MapForPreTraining, SwinPDEForConditionalGeneration, UniVLForQuestionAnswering
from mapvl.modeling.calibration import calibrate_logits
from mapvl.modeling.migration import FORMAT_VERSION
from tests.helpers import run_cli

STORED = Path(__file__).with_name("stored")
CLASSES = {
    "map-format-1": MapForPreTraining,
    "univl-format-1": UniVLForQuestionAnswering,
    "swinpde-format-1": SwinPDEForConditionalGeneration,
}
RETRIEVAL_AUTO_CLASSES = [
    *("AutoModel", "AutoModelForPreTraining", "AutoModelForZeroShotImageClassification"),
    *("AutoModelForVisualQuestionAnswering", "AutoModelForSequenceClassification"),
]
AUTO_CLASSES = {
    "map-format-1": RETRIEVAL_AUTO_CLASSES,
    "univl-format-1": [*RETRIEVAL_AUTO_CLASSES, "AutoModelForImageTextToText", "AutoModelForImageClassification"],
    "swinpde-format-1": ["AutoModel", "AutoModelForImageTextToText"],
}


def compute_outputs(name, directory):
    model, report = CLASSES[name].from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), report
    assert not model.use_kernels  # They would be downloaded.
    image = (np.arange(20 * 24 * 3) * 37 % 256).astype(np.uint8).reshape(20, 24, 3)
    media = [[image, image[::-1]], [image]] if name.startswith("swinpde") else [image, image[::-1]]
    inputs = transformers.AutoProcessor.from_pretrained(directory)(media, text=["a b", "b"], return_tensors="pt")
    if not name.startswith("map"):
        return {"logits": model(**inputs).logits.flatten().tolist()}
    output = model(**inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100))
    return {name: output[name].flatten().tolist() for name in ("logits_per_image", "itm_logits", "mlm_logits")}


@pytest.mark.parametrize("name", CLASSES)
def test_stored_checkpoint_gives_stored_outputs_also_after_saving_in_current_format(name, tmp_path):
    expected = json.loads((STORED / name / "outputs.json").read_text())
    torch.testing.assert_close(compute_outputs(name, STORED / name), expected, rtol=1e-4, atol=1e-4)

    CLASSES[name].from_pretrained(STORED / name).save_pretrained(tmp_path)
    transformers.AutoProcessor.from_pretrained(STORED / name).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == FORMAT_VERSION
    keys = list(load_file(tmp_path / "model.safetensors"))
    assert any(".self_attention.sublayer." in key for key in keys)
    assert not any(".within." in key or ".branch." in key for key in keys)
    torch.testing.assert_close(compute_outputs(name, tmp_path), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "auto_class"), [(name, auto) for name in CLASSES for auto in AUTO_CLASSES[name]])
def test_stored_checkpoint_loads_its_base_model_in_every_auto_class(name, auto_class):
    expected = CLASSES[name].from_pretrained(STORED / name).base_model.state_dict()
    model = getattr(transformers, auto_class).from_pretrained(STORED / name)
    torch.testing.assert_close(model.base_model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "task"), [("map", "vqa"), ("univl", "caption"), ("swinpde", "caption")])
def test_stored_checkpoint_can_be_finetuned(name, task, request, tmp_path):
    source = shutil.copytree(STORED / f"{name}-format-1", tmp_path / "source")
    dataset = (
        "scenes"
        if task == "vqa"
        else request.getfixturevalue("video_dataset" if name == "swinpde" else "caption_dataset")
    )
    options = ("--recipe", f"{name}-tiny", "--max_steps", 2, "--global_batch_size", 4, "--held_back_share", 0)
    run_cli(
        "finetune", "--model", source, "--task", task, "--dataset", dataset, "--output_dir", tmp_path / "run", *options
    )
    before, after = (transformers.AutoModel.from_pretrained(path).image_tower for path in (source, tmp_path / "run"))
    changes = [(old - new).abs().max() for old, new in zip(before.parameters(), after.parameters(), strict=True)]
    assert 0 < max(changes) < 0.01


def test_format_1_calibration_and_temperature_keep_their_meaning():
    fit = {"size": 3, "weights": {"crowd": 0.5, "spread": 2.0, "bias": 1.0}, "presence": {"mass": 0.0, "bias": 0.0}}
    stored = json.loads((STORED / "map-format-1/config.json").read_text())
    stored |= {"calibration": {"text_queries": [fit | {"thresholds": [0.0] * 50}]}, "initial_temperature": 1.0}
    config = MapConfig.from_dict(stored)
    output = calibrate_logits(torch.tensor([[3.0, 2.0, 1.0]]), torch.tensor([-1.0]), config.calibration["text_queries"])
    assert output.confidence.item() == pytest.approx(0.25)  # sigmoid(0.5 * 2 + 2 * -1 + 1) * sigmoid(0)
    assert MapForPreTraining(config).map.temperature.log_range[1] == pytest.approx(np.log(0.5))
