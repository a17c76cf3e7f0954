"""Checkpoints without the package, and the package without the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from mapvl.processing import MapProcessor
from mapvl.training.tasks import find_task
from tests.helpers import ROOT, extract_card_code, run_cli, run_without_mapvl, write_noise_image

LOAD_AND_SAVE_SCRIPT = """
import torch, transformers
results = {}
for task, (path, auto) in %r.items():
    _, report = transformers.AutoModel.from_pretrained(path, trust_remote_code=True, output_loading_info=True)
    assert not report["missing_keys"], report
    for stage in ("saved", "saved again"):
        model = getattr(transformers, auto).from_pretrained(path, trust_remote_code=True)
        processor = transformers.AutoProcessor.from_pretrained(path, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules.")
        output = model(**processor(images=["left.jpg", "right.jpg"], text=["a red cross", ""], return_tensors="pt"))
        results[task, stage] = output.get("logits", output.get("logits_per_image"))
        model.save_pretrained(path := "again_" + task)
        processor.save_pretrained(path)
torch.save(results, "results.pt")
"""


@pytest.fixture
def image_files(tmp_path):
    return [
        write_noise_image(tmp_path / f"{name}.jpg", seed) for seed, name in enumerate(("left", "right", "photo", "dog"))
    ]


@pytest.fixture
def checkpoints(map_checkpoint, finetuned_map_runs):
    return {"pretraining": map_checkpoint} | {task: directory for task, (directory, _) in finetuned_map_runs.items()}


def test_every_checkpoint_loads_and_saves_without_mapvl(checkpoints, image_files, tmp_path):
    jobs = {
        task: (str(directory), find_task("map", task).model_class._auto_class)
        for task, directory in checkpoints.items()
    }
    jobs["base"] = (str(checkpoints["pretraining"]), "AutoModel")
    run_without_mapvl(LOAD_AND_SAVE_SCRIPT % jobs, tmp_path)
    results = torch.load(tmp_path / "results.pt")
    assert len(results) == 12
    for (task, _), remote_logits in results.items():
        task = "pretraining" if task == "base" else task
        inputs = MapProcessor.from_pretrained(checkpoints[task])(
            image_files[:2], ["a red cross", ""], return_tensors="pt"
        )
        installed_output = find_task("map", task).model_class.from_pretrained(checkpoints[task])(**inputs)
        torch.testing.assert_close(
            remote_logits,
            installed_output.get("logits", installed_output.get("logits_per_image")),
            rtol=1e-5,
            atol=1e-4,
        )


@pytest.mark.usefixtures("image_files")
def test_model_card_code_runs_without_mapvl(checkpoints, tmp_path):
    blocks = [*map(extract_card_code, checkpoints.values())]
    assert len(run_without_mapvl("\n".join(blocks), tmp_path).stdout.splitlines()) >= len(blocks)


def test_command_line_never_runs_a_checkpoints_code(map_checkpoint, caption_dataset, tmp_path):
    directory = shutil.copytree(map_checkpoint, tmp_path / "tampered")
    for path in directory.glob("*.py"):
        path.write_text("raise SystemExit('the code of the checkpoint ran')")
    assert run_cli("eval", directory, "--dataset", caption_dataset) == run_cli(
        "eval", map_checkpoint, "--dataset", caption_dataset
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_outside_the_checkout(source, caption_dataset, tmp_path):
    def run(*command, cwd=tmp_path, **environment):
        done = subprocess.run(
            list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    copy = tmp_path / "copy"
    for name in ("mapvl", "modeling", "processing", "training", "hub_cards"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "copy"],
        ):
            run("git", *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(copy)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "mapvl"}
    assert str(site) in run(sys.executable, "-c", "import mapvl.training as t; print(t.__file__)", PYTHONPATH=str(site))
    result = run(site / "bin/mapvl", "pretrain", "--dataset", caption_dataset, "--max_steps", 2, PYTHONPATH=str(site))
    assert (tmp_path / json.loads(result)["output_dir"] / "modeling_map.py").is_file()


def test_files_saved_together_have_different_names():
    modeling, processing = ({path.name for path in (ROOT / name).glob("*.py")} for name in ("modeling", "processing"))
    assert modeling & processing == {"__init__.py"}
