"""Runs each script of `examples/` for two steps."""

import json
import re
import runpy

import pytest

from tests.helpers import ROOT, load_weights


@pytest.fixture
def run_example(map_checkpoint, tmp_path, monkeypatch, capsys):
    """Returns a function that calls a script's `main` in an empty directory, and returns its standard output."""
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/quickstart").symlink_to(map_checkpoint)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, **arguments):
        runpy.run_path(str(ROOT / "examples" / name))["main"](**arguments)
        return capsys.readouterr().out

    return run


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def test_map_example_saves_calibrated_vqa_checkpoint(run_example, tmp_path):
    output = run_example("finetune_map.py", max_steps=2, row_count=1800)
    config = read_config(tmp_path / "runs/example-map")
    assert config["task"] == "vqa"
    answer = re.search(r"\? (\w+) \(confidence: 0\.\d+", output)[1]
    assert answer in config["id2label"].values()


def test_univl_example_calls_callback_and_saves_captioner(run_example, tmp_path):
    output = run_example("finetune_univl.py", max_steps=2, row_count=80)
    assert "trained for 2 steps" in output
    assert read_config(tmp_path / "runs/example-univl")["trained_parts"] == ["generation"]


def test_swinpde_example_prints_three_captions(run_example, tmp_path):
    output = run_example("finetune_swinpde.py", max_steps=2, row_count=60)
    assert len(re.findall(r"^caption: ", output, re.MULTILINE)) == 3
    assert read_config(tmp_path / "runs/example-swinpde")["model_type"] == "swinpde"


def test_transformers_trainer_example_trains_itm_and_mlm_heads(run_example, map_checkpoint, tmp_path):
    output = run_example("transformers_trainer.py", max_steps=2, row_count=80)
    assert float(re.search(r"^loss: (.+)", output, re.MULTILINE)[1]) > 0
    initial, trained = load_weights(map_checkpoint), load_weights(tmp_path / "runs/example-trainer")
    for name in ("map.itm_head.weight", "mlm_head.decoder.weight"):
        assert not trained[name].equal(initial[name])
    assert read_config(tmp_path / "runs/example-trainer")["calibration"] is None


def test_search_example_ranks_query_image_first(run_example):
    text_hits, image_hits = (
        re.findall(r"^  (\S+)", section, re.MULTILINE)
        for section in run_example("search_images.py", row_count=20).split("query: ")[1:]
    )
    assert len(set(text_hits)) == 3
    assert image_hits[0] == "0000.png"
