import atexit
import os
import shutil
import tempfile

# Set before any library is imported, so that tests use neither the network nor the user's caches.
os.environ["HF_HOME"] = tempfile.mkdtemp(prefix="mapvl-tests-")
os.environ["HF_HUB_OFFLINE"] = "1"
atexit.register(shutil.rmtree, os.environ["HF_HOME"], ignore_errors=True)

from pathlib import Path

import pytest
import torch

from mapvl.training.data.synthetic import moving_scenes
from tests.helpers import run_cli, write_dataset


def build_run_options(dataset, output_directory, max_steps=3, global_batch_size=8):
    paths = ("--dataset", dataset, "--output_dir", output_directory)
    return (*paths, "--max_steps", max_steps, "--global_batch_size", global_batch_size)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if "MAPVL_SHARED" not in os.environ:
        pytest.skip("MAPVL_SHARED is not set")
    return Path(os.environ["MAPVL_SHARED"])


@pytest.fixture(scope="session")
def caption_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("captions"), "pretraining")


@pytest.fixture(scope="session")
def map_checkpoint(tmp_path_factory, caption_dataset):
    directory = tmp_path_factory.mktemp("pretrained") / "checkpoint"
    run_cli("pretrain", *build_run_options(caption_dataset, directory, max_steps=80, global_batch_size=32))
    return directory


@pytest.fixture(scope="session")
def finetuned_map_runs(tmp_path_factory, map_checkpoint):
    """For each task, the directories of a briefly fine-tuned MAP checkpoint and of its dataset."""
    results = {}
    for task in ("retrieval", "vqa", "reasoning", "entailment"):
        dataset, directory = write_dataset(tmp_path_factory.mktemp(task), task), tmp_path_factory.mktemp("tuned") / task
        run_cli("finetune", "--model", map_checkpoint, "--task", task, *build_run_options(dataset, directory))
        results[task] = directory, dataset
    return results


UNIVL_RUNS = {
    "retrieval": ("retrieval",),
    "caption": ("caption",),
    "vqa": ("vqa",),
    "vqa-lc": ("vqa", "--method", "lc"),
    "classification": ("classification", "--prompt_length", 4, "--prompt_position", "begin"),
    "entailment": ("entailment", "--template", "is it so that {text}?"),
}


@pytest.fixture(scope="session")
def univl_runs(tmp_path_factory, caption_dataset):
    """For `pretraining` and each of `UNIVL_RUNS`, the directories of a UniVL checkpoint and of its dataset."""
    root = tmp_path_factory.mktemp("univl")
    pretraining_options = build_run_options(caption_dataset, root / "pretraining", max_steps=60, global_batch_size=32)
    run_cli("pretrain", "--recipe", "univl-tiny", *pretraining_options)
    results = {"pretraining": (root / "pretraining", caption_dataset)}
    for name, (task, *task_options) in UNIVL_RUNS.items():
        dataset = write_dataset(root / "data" / name, task)
        options = build_run_options(dataset, root / name)
        run_cli("finetune", "--model", root / "pretraining", "--task", task, *options, *task_options)
        results[name] = root / name, dataset
    return results


@pytest.fixture(scope="session")
def video_dataset(tmp_path_factory):
    """The first moving scenes, as a directory of videos for each split."""
    root = tmp_path_factory.mktemp("clips")
    for split, count in (("train", 400), ("validation", 20)):
        (root / split).mkdir()
        examples = moving_scenes.generate_splits()[split][:count]
        for number, example in enumerate(examples):
            (root / split / f"{number}.gif").write_bytes(example.media_file.read_bytes())
        rows = (f"{number}.gif,{example.text}\n" for number, example in enumerate(examples))
        (root / split / "metadata.csv").write_text("file_name,caption\n" + "".join(rows))
    return root


@pytest.fixture(scope="session")
def swinpde_checkpoint(tmp_path_factory, video_dataset):
    directory = tmp_path_factory.mktemp("swinpde") / "checkpoint"
    options = build_run_options(video_dataset, directory, max_steps=120, global_batch_size=16)
    run_cli("finetune", "--recipe", "swinpde-tiny", "--task", "caption", *options)
    return directory
