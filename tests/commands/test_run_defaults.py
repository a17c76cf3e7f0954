"""The defaults of a run and of the programs: the dataset, reported numbers, errors and the thread wait policy."""

import json
import os
import subprocess
import sys

import pytest

from mapvl.modeling import MapModel
from mapvl.training.data.data_preparation import limit_evaluation_for_short_run
from mapvl.training.data.examples import ExampleSchema, get_unique_media
from mapvl.training.data.splits import DatasetSplits, HoldoutRatios
from mapvl.training.data.synthetic import moving_scenes, scenes
from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from mapvl.training.tasks import retrieval
from tests.helpers import ROOT, run_cli, run_cli_expecting_error

ONE_STEP = ("--max_steps", 1, "--global_batch_size", 4)


def test_dataset_is_required_unless_the_checkpoint_or_recipe_is_for_scenes(map_checkpoint, caption_dataset, tmp_path):
    output = ("--output_dir", tmp_path / "run")
    for command in (
        ("eval", map_checkpoint),
        ("plot", map_checkpoint, "--output", tmp_path / "plot.png"),
        ("finetune", "--model", map_checkpoint, "--task", "vqa", *output),
        ("finetune", "--recipe", "map-small", "--task", "vqa", *output),
        ("pretrain", "--recipe", "univl-base", *output),
    ):
        assert "--dataset is required" in run_cli_expecting_error(*command)
    assert run_cli("eval", map_checkpoint, "--dataset", caption_dataset)["dataset"] == str(caption_dataset)


def test_rerank_depth_is_chosen_on_model_selection_split(caption_dataset, tmp_path, monkeypatch):
    galleries, select_depth = [], retrieval.select_rerank_top_k

    def record_gallery(lists, gallery, *args):
        galleries.append(gallery)
        return select_depth(lists, gallery, *args)

    monkeypatch.setattr(retrieval, "select_rerank_top_k", record_gallery)
    monkeypatch.setattr(retrieval, "MIN_QUERIES_TO_FIT", 10)
    run_cli("pretrain", "--dataset", caption_dataset, "--output_dir", tmp_path, *ONE_STEP, "--held_back_share", 0.15)
    (gallery,) = galleries
    training_images = {path.read_bytes() for path in (caption_dataset / "train").glob("*.png")}
    assert {image_file.read_bytes() for image_file in gallery.media_files} <= training_images


def test_short_run_samples_large_held_out_splits_by_image():
    rows = scenes.generate_splits(ExampleSchema.CAPTION)["train"][:1200]
    limited = limit_evaluation_for_short_run(DatasetSplits([], rows, rows[:30], rows, HoldoutRatios(0.1, 0.1)), 8)
    sampled_images = set(get_unique_media(limited.selection))
    assert (limited.validation, limited.calibration) == ([], rows[:30])
    assert 500 <= len(limited.selection) < 510
    assert limited.selection == [row for row in rows if row.media_file in sampled_images]


def test_run_without_calibration_split_logs_reason_and_throughput(caption_dataset, tmp_path, capsys):
    batch = ("--max_steps", 2, "--global_batch_size", 5, "--per_device_train_batch_size", 4, "--calibration_share", 0)
    run_cli("pretrain", "--dataset", caption_dataset / "train", "--output_dir", tmp_path, *batch)
    assert MapModel.from_pretrained(tmp_path).config.calibration is None
    assert "no confidence or prediction set: the calibration split has 0 rows" in capsys.readouterr().err
    summary = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"][-1]
    assert summary["train_samples_per_second"] / summary["train_steps_per_second"] == pytest.approx(5, rel=0.02)


def test_corrupt_feature_cache_raises_error_with_its_path(caption_dataset, tmp_path):
    options = ("--dataset", caption_dataset / "validation", "--train_split", "validation", *ONE_STEP)
    options += ("--freeze", "image_tower", "--feature_cache_dir", tmp_path / "cache", "--output_dir", tmp_path / "run")
    run_cli("pretrain", *options)
    (cache_path,) = (tmp_path / "cache").iterdir()
    for content in (cache_path.read_bytes()[:70_000], b"not a database" * 100):
        cache_path.write_bytes(content)
        assert str(cache_path) in run_cli_expecting_error("pretrain", *options, "--overwrite")


def test_sampling_video_captions_without_pde_raises_error(tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,caption\nclip.gif,a shape moves\n")
    (clip := tmp_path / "clip.gif").write_bytes(moving_scenes.generate_splits()["test"][0].media_file.read_bytes())
    checkpoint, options = tmp_path / "run", ("--dataset", tmp_path / "metadata.csv", "--pde_variant", "none", *ONE_STEP)
    run_cli("finetune", "--recipe", "swinpde-tiny", "--task", "caption", *options, "--output_dir", checkpoint)
    assert "--num_captions 3 needs a PDE" in run_cli_expecting_error(
        "caption", clip, "--model", checkpoint, "--num_captions", 3
    )
    assert "--num_captions 3 needs a PDE" in run_cli_expecting_error(
        "eval", checkpoint, *options[:2], "--split", "train", "--num_captions", 3
    )
    pipeline = build_pipeline(*load_checkpoint(str(checkpoint)))
    with pytest.raises(ValueError, match="num_captions 3 needs a PDE"):
        pipeline(str(clip), num_captions=3)
    assert len(pipeline(str(clip), num_captions=3, num_beams=3)) == 3


@pytest.mark.parametrize(
    "entry_point", [("training/pretrain.py",), ("training/finetune.py",), ("-m", "mapvl", "eval", "checkpoint")]
)
@pytest.mark.parametrize(
    ("variables", "expected_spin_count"),
    [({}, "2000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_programs_set_the_wait_policy_and_handle_ctrl_c_before_importing_torch(
    tmp_path, entry_point, variables, expected_spin_count
):
    """A mock of torch prints what libgomp would read, and then receives Ctrl-C."""
    (tmp_path / "torch.py").write_text(
        "import os, signal; os.write(1, str(os.environ.get('GOMP_SPINCOUNT')).encode())\n"
        "signal.default_int_handler(signal.SIGINT, None)"
    )
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | variables
    environment["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{ROOT}"
    command = [sys.executable, *entry_point]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout, process.stderr) == (130, expected_spin_count, "mapvl: interrupted\n")
