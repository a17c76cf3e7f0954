"""A run deletes and replaces only what mapvl wrote, and resumes only with the settings that it started with."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from mapvl.training.engine.output_directory import LOCK_NAME, MANIFEST_NAME, lock_output_directory
from mapvl.training.engine.trainer import MapvlTrainer
from tests.helpers import load_weights, run_cli, run_cli_expecting_error

# The keys that version 0.1.0 wrote to unfinished.json, besides the config's fields and `data`.
RELEASED_MARKER_ARGUMENTS = """task seed examples_per_step max_steps learning_rate lr_scheduler_type warmup_steps
tower_lr_scale fusion_lr_scale pde_lr_scale head_lr_scale weight_decay max_grad_norm optim adam_beta1 adam_beta2
adam_epsilon freeze augment center_crop mlm_probability mlm_every itm_every model image_tower text_tower dual_encoder
drop_image_blocks wrong_image_share degraded_share bf16_features data_seed stream_layout"""


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return files


def remove_new_metadata(directory):
    """Leaves the files that version 0.1.0 wrote."""
    for path in (*directory.rglob(MANIFEST_NAME), *directory.rglob("run.json")):
        path.unlink()


@pytest.fixture(scope="module")
def make_command(caption_dataset):
    options = ("--dataset", caption_dataset / "validation", "--train_split", "validation", "--held_back_share", 0)
    options += ("--max_steps", 2, "--global_batch_size", 4, "--save_steps", 1)
    return lambda directory, *extra: ("pretrain", *options, "--output_dir", directory, *extra)


@pytest.fixture(scope="module")
def runs_directory(make_command, tmp_path_factory):
    """Holds a `finished` run, and an `unfinished` one that got Ctrl-C after saving its first step."""
    root, save_checkpoint = tmp_path_factory.mktemp("runs"), MapvlTrainer._save_checkpoint
    run_cli(*make_command(root / "finished"))

    def save_and_interrupt(*args):
        save_checkpoint(*args)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(MapvlTrainer, "_save_checkpoint", save_and_interrupt)
        run_cli(*make_command(root / "unfinished"))
    return root


@pytest.fixture
def finished(runs_directory, tmp_path):
    return shutil.copytree(runs_directory / "finished", tmp_path / "finished")


@pytest.fixture
def unfinished(runs_directory, tmp_path):
    return shutil.copytree(runs_directory / "unfinished", tmp_path / "unfinished")


def assert_error_without_changes(command, directory, expected_message):
    files = read_files(directory)
    assert expected_message in run_cli_expecting_error(*command)
    assert read_files(directory) == files


@pytest.mark.parametrize("program", ["pretrain", "convert"])
@pytest.mark.parametrize(
    "names", [("config.json", "README.md", "layers.py", "checkpoint-500/config.json"), ("unfinished.json",), ("a.txt",)]
)
def test_overwrite_of_a_foreign_directory_raises_usage_error(make_command, tmp_path, program, names):
    write_files(tmp_path, dict.fromkeys(names, b'{"model_type": "bert"}'))
    command = make_command(tmp_path) if program == "pretrain" else ("convert", "x.pth", "--output_dir", tmp_path)
    assert_error_without_changes((*command, "--overwrite"), tmp_path, names[0])


@pytest.mark.parametrize("has_manifest", [True, False])
def test_user_files_survive_overwriting_and_rotation(make_command, finished, has_manifest):
    if not has_manifest:
        remove_new_metadata(finished)
    names = ("notes.txt", "example-7.png", ".savings/a", "checkpoint-0/trainer_state.json", "checkpoint-500/a")
    user_files = write_files(finished, dict.fromkeys((*names, "checkpoint-1/a", "checkpoint-2/a"), b"mine"))
    earlier_weights = load_weights(finished)
    run_cli(*make_command(finished, "--overwrite", "--seed", 1))
    files = read_files(finished)
    assert {name: files.get(name) for name in user_files} == user_files
    assert {name for name in files if "safetensors" in name} == {"model.safetensors", "checkpoint-2/model.safetensors"}
    assert not [name for name in files if "backup" in name]
    assert not torch.equal(load_weights(finished)["map.itm_head.weight"], earlier_weights["map.itm_head.weight"])


def test_an_edited_card_and_a_foreign_checkpoint_of_the_same_step_are_renamed(make_command, finished):
    write_files(finished, {"README.md": b"edited", "checkpoint-1/config.json": b"{}"})
    run_cli(*make_command(finished, "--overwrite"))
    assert (finished / "README.md.backup-1").read_bytes() == b"edited"
    assert read_files(finished / "checkpoint-1.backup-1") == {"config.json": b"{}"}


def test_overwrite_does_not_delete_the_checkpoint_that_model_names(make_command, finished):
    command = make_command(finished, "--overwrite", "--model", finished / "checkpoint-2")
    assert_error_without_changes(command, finished, "would delete it")


def test_a_leftover_marker_does_not_permit_replacing_files(make_command, finished, unfinished):
    shutil.copy(unfinished / "unfinished.json", finished)
    assert_error_without_changes(make_command(finished), finished, "--overwrite")
    (unfinished / "README.md").write_text("mine")
    assert_error_without_changes(make_command(unfinished), unfinished, "README.md")


def test_resuming_from_elsewhere_replaces_nothing(make_command, finished, unfinished, tmp_path):
    resume = ("--resume_from_checkpoint", unfinished / "checkpoint-1")
    write_files(tmp_path / "mine", {"README.md": b"mine"})
    assert_error_without_changes(make_command(tmp_path / "mine", *resume), tmp_path / "mine", "README.md")
    command = make_command(unfinished, "--resume_from_checkpoint", finished / "checkpoint-2", "--max_steps", 3)
    assert_error_without_changes(command, unfinished, "--overwrite")
    assert "differs in max_answers" in run_cli_expecting_error(
        *make_command(tmp_path / "new", *resume, "--max_answers", 5)
    )
    run_cli(*make_command(tmp_path / "new", *resume))
    torch.testing.assert_close(load_weights(tmp_path / "new"), load_weights(finished), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "value"), [("max_answers", 5), ("cache_features", False), ("bf16", True)])
def test_resuming_with_a_changed_option_raises_usage_error(make_command, unfinished, name, value):
    assert_error_without_changes(make_command(unfinished, f"--{name}", value), unfinished, f"differs in {name}")


@pytest.mark.parametrize("is_released_format", [False, True])
def test_resuming_accepts_harmless_changes(make_command, finished, unfinished, is_released_format, capsys):
    if is_released_format:
        remove_new_metadata(unfinished)
        marker = json.loads((unfinished / "unfinished.json").read_text())
        config = json.loads((finished / "config.json").read_text())
        names = {*RELEASED_MARKER_ARGUMENTS.split(), "data", *config} - {"model_type", "held_back_share"}
        (unfinished / "unfinished.json").write_text(json.dumps({name: marker[name] for name in names & marker.keys()}))
    run_cli(*make_command(unfinished, "--logging_steps", 1, "--save_total_limit", 5, "--hub_token", "hf_secret"))
    assert "resuming from" in capsys.readouterr().err
    torch.testing.assert_close(load_weights(unfinished), load_weights(finished), rtol=0, atol=0)
    assert not any(b"hf_secret" in content for content in read_files(unfinished).values())


def test_second_run_raises_usage_error_until_the_first_is_killed(make_command, tmp_path):
    code = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / LOCK_NAME], **pipes) as process:
        process.stdout.readline()
        assert "another run" in run_cli_expecting_error(*make_command(tmp_path, "--overwrite"))
        process.send_signal(signal.SIGKILL)
    with lock_output_directory(tmp_path):
        assert "another run" in run_cli_expecting_error("convert", "x.pth", "--output_dir", tmp_path)
    assert not list(tmp_path.iterdir())
