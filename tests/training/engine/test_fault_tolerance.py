"""SIGTERM, full disks, unreadable images and non-finite values."""

import io
import itertools
import os
import shutil
import signal
from contextlib import redirect_stderr

import pytest
import torch

from mapvl.modeling import MapForPreTraining
from mapvl.training.engine.training_loop import TrainingLoop
from tests.helpers import (
    load_weights,
    make_scene_rows,
    make_tiny_map_config,
    perturb_weights,
    run_cli,
    run_cli_expecting_error,
    write_shards,
)
from tests.modeling.test_objectives import compute_gradients, make_pretraining_batch

SHORT_RUN = ("--max_steps", 4, "--global_batch_size", 8, "--save_steps", 1)


@pytest.fixture
def make_command(caption_dataset, tmp_path):
    return lambda name, *options: (
        "pretrain",
        "--output_dir",
        tmp_path / name,
        *SHORT_RUN,
        *(options or ("--dataset", caption_dataset / "train")),
    )


def call_after_backward(monkeypatch, step_numbers, action):
    """Calls `action(step)` after the backward pass of `step_numbers`, which count the steps of all later runs."""
    compute_gradient, counter = TrainingLoop.compute_gradient, itertools.count(1)

    def compute_gradient_and_call(loop, *args):
        losses = compute_gradient(loop, *args)
        if next(counter) in step_numbers:
            action(loop.step)
        return losses

    monkeypatch.setattr(TrainingLoop, "compute_gradient", compute_gradient_and_call)


@pytest.mark.parametrize("streamed", [False, True])
def test_sigterm_saves_and_resuming_gives_the_uninterrupted_weights(make_command, tmp_path, monkeypatch, streamed):
    shards = write_shards(tmp_path / "shards", "parquet", make_scene_rows("train", 20), 2)
    options = ("--dataset", shards, "--save_strategy", "no", "--dropout", 0.1, "--streaming", streamed)
    call_after_backward(monkeypatch, {3}, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run_cli(*make_command("stopped", *options))
    assert [path.name for path in (tmp_path / "stopped").glob("checkpoint-*")] == ["checkpoint-3"]
    if streamed:
        assert "differs in stream_layout" in run_cli_expecting_error(
            *make_command("stopped", *options, "--shuffle_buffer", 5)
        )
    run_cli(*make_command("stopped", *options))
    run_cli(*make_command("uninterrupted", *options))
    torch.testing.assert_close(
        load_weights(tmp_path / "stopped"), load_weights(tmp_path / "uninterrupted"), rtol=0, atol=0
    )


def test_full_disk_leaves_the_last_checkpoint_intact(make_command, tmp_path, monkeypatch):
    save = torch.save
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda data, path: save(data, "/dev/full" if "checkpoint-3" in path else path))
        assert "cannot write" in run_cli_expecting_error(*make_command("run"))
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"checkpoint-2", "unfinished.json"}
    run_cli(*make_command("run"))
    run_cli(*make_command("uninterrupted"))
    torch.testing.assert_close(load_weights(tmp_path / "run"), load_weights(tmp_path / "uninterrupted"), rtol=0, atol=0)


def test_run_that_fails_in_calibration_finishes_when_repeated(caption_dataset, make_command, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mapvl.training.tasks.pretraining.Pretraining.fit_calibration", lambda *_: 1 / 0)
        run_cli(*make_command("run", "--dataset", caption_dataset))
    saved_weights = load_weights(tmp_path / "run")
    assert run_cli(*make_command("run", "--dataset", caption_dataset))["validation"]["examples"] == 40
    torch.testing.assert_close(load_weights(tmp_path / "run"), saved_weights, rtol=0, atol=0)


def test_load_best_model_at_end_loads_the_installed_checkpoint(caption_dataset, make_command, tmp_path):
    best = ("--load_best_model_at_end", "--metric_for_best_model", "examples", "--eval_steps", 1)
    run_cli(*make_command("run", "--dataset", caption_dataset, *best, "--held_back_share", 0.1))
    torch.testing.assert_close(
        load_weights(tmp_path / "run"), load_weights(tmp_path / "run/checkpoint-1"), rtol=0, atol=0
    )


def test_non_finite_gradient_changes_no_weight(make_command, tmp_path, monkeypatch):
    def insert_nan(step):
        step.module.model.map.text_projection.weight.grad[0, 0] = torch.nan

    call_after_backward(monkeypatch, {2, *range(5, 50)}, insert_nan)
    run_cli(*make_command("run"), "--save_total_limit", 4)
    first, second, third = (load_weights(tmp_path / f"run/checkpoint-{step}") for step in (1, 2, 3))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert not torch.equal(third["map.text_projection.weight"], second["map.text_projection.weight"])
    assert "10 steps in a row" in run_cli_expecting_error(
        *make_command("failed"), "--max_steps", 20, "--save_steps", 20
    )
    assert not list((tmp_path / "failed").rglob("*.safetensors"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("log_std", [-1000.0, 1000.0])
def test_extreme_log_stds_give_finite_gradients(dtype, log_std):
    model = perturb_weights(MapForPreTraining(make_tiny_map_config(ambiguity_weight=0.02)))
    biases = [
        weight for name, weight in model.named_parameters() if name.endswith("log_std_path.output_projection.bias")
    ]
    for bias in biases:
        bias.data.fill_(log_std)
    with torch.autocast("cpu", dtype):
        loss = model(**make_pretraining_batch()).loss
    assert loss.isfinite()
    assert all(grad.isfinite().all() for grad in compute_gradients(model, loss).values())
    assert log_std > 0 or all(bias.grad.sum() < 0 for bias in biases[2:])  # The regularizer raises them.


@pytest.mark.parametrize(
    "options", [(), ("--freeze", "image_tower", "--ambiguity_weight", 0.02, "--degraded_share", 1)]
)
def test_corrupt_and_missing_images_are_skipped_and_logged(caption_dataset, make_command, tmp_path, options):
    data = shutil.copytree(caption_dataset / "train", tmp_path / "train")
    corrupt, missing, *others = sorted(data.glob("*.png"))
    corrupt.write_text("<html>")
    missing.unlink()
    epoch = ("--dataset", data, "--max_steps", 4, "--global_batch_size", 60, "--held_back_share", 0, *options)
    with redirect_stderr(io.StringIO()) as log:
        run_cli(*make_command("run", *epoch))
    warnings = "".join(line for line in log.getvalue().splitlines() if "skipped: " in line)
    assert warnings.count(corrupt.name) == warnings.count(missing.name) == 1
    for path in others[:20]:
        path.write_text(path.name)
    assert "--max_bad_share 0.05" in run_cli_expecting_error(*make_command("failed", *epoch))
