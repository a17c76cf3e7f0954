"""Every partitioning gives one gradient. After one SGD step at learning rate 1, weights differ as gradients do."""

import json
import shutil

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

from tests.helpers import ROOT, launch_two_processes, load_weights, make_scene_rows, run_cli, write_shards

ONE_STEP = (
    *("--max_steps", 1, "--optim", "sgd", "--learning_rate", 1, "--max_grad_norm", 0, "--warmup_steps", 0),
    *("--weight_decay", 0, "--global_batch_size", 14, "--held_back_share", 0, "--logging_steps", 1),
)
CASES = (
    *("map", "map-retrieval", "map-few-negatives", "map-vqa"),
    *("univl", "univl-retrieval", "univl-caption", "univl-vqa", "swinpde", "unreadable"),
)


@pytest.fixture(scope="module")
def make_command(
    tmp_path_factory, map_checkpoint, finetuned_map_runs, univl_runs, swinpde_checkpoint, caption_dataset, video_dataset
):
    unreadable = shutil.copytree(caption_dataset / "train", tmp_path_factory.mktemp("unreadable") / "train")
    for path in sorted(unreadable.glob("*.png"))[::3]:
        path.write_bytes(path.read_bytes()[:60] + path.name.encode())
    maps, univls, pairs = (
        ("--model", map_checkpoint),
        ("--model", univl_runs["pretraining"][0]),
        ("--dataset", caption_dataset / "train"),
    )
    corrupted = ("--ambiguity_weight", 0.002, "--entropy_floor", 0.6, "--itm_every", 2)
    retrieval, vqa = (
        ("finetune", "--task", "retrieval", *pairs),
        ("finetune", "--task", "vqa", "--dataset", univl_runs["vqa"][1] / "train"),
    )
    cases = {
        "map": ("pretrain", *maps, *pairs, *corrupted, "--augment"),
        "map-retrieval": (*retrieval, *maps, *corrupted),
        "map-few-negatives": (*retrieval, *maps, "--num_negatives", 15),
        "map-vqa": (*vqa, *maps),
        "univl": ("pretrain", *univls, *pairs),
        "univl-retrieval": (*retrieval, *univls, "--itm_every", 2),
        "univl-caption": ("finetune", "--task", "caption", *univls, *pairs),
        "univl-vqa": (*vqa, *univls),
        "swinpde": (
            "finetune",
            "--task",
            "caption",
            "--model",
            swinpde_checkpoint,
            "--dataset",
            video_dataset / "train",
        ),
        "unreadable": ("pretrain", *maps, "--dataset", unreadable, "--max_bad_share", 0.5),
    }
    root = tmp_path_factory.mktemp("partitionings")
    return lambda case, partitioning, size: (
        *(*cases[case], *ONE_STEP, "--per_device_train_batch_size", size),
        *("--output_dir", root / f"{case}-{partitioning}"),
    )


@pytest.fixture(scope="module")
def two_processes(make_command, caption_dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("launched")
    rows = make_scene_rows("train", 300)
    for index in (7, 130, 250):
        rows[index] = (rows[index][0], f"not an image {index}".encode())
    shards = write_shards(
        write_shards(root / "shards", "tar", rows, 4), "tar", make_scene_rows("validation", 20), 1, "val"
    )
    stream = ("--dataset", shards, "--streaming", "--max_steps", 10, "--global_batch_size", 32, "--held_back_share", 0)
    evaluated = (
        "--dataset",
        caption_dataset,
        "--max_steps",
        4,
        "--global_batch_size",
        8,
        "--eval_steps",
        2,
        "--save_steps",
        2,
    )
    return launch_two_processes(
        *(make_command(case, "two", 7) for case in CASES),
        *(make_command(case, "both", 1) for case in ("map", "univl", "unreadable")),
        *((*make_command(case, "sharded", 4), "--sharded") for case in ("map", "univl", "swinpde")),
        ("pretrain", *stream, "--output_dir", root / "stream"),
        ("pretrain", *evaluated, "--output_dir", root / "evaluated", "--freeze", "text_tower", "--sharded"),
    )


def read_logged_loss(directory):
    return json.loads((directory / "trainer_state.json").read_text())["log_history"][0]["loss"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("two_processes")
def test_gradient_is_equal_under_every_partitioning(make_command, case):
    undivided, cached = make_command(case, "undivided", 14), make_command(case, "cached", 4)
    run_cli(*undivided)
    run_cli(*cached, "--activation_checkpointing")
    expected, start = load_weights(undivided[-1]), load_weights(undivided[undivided.index("--model") + 1])
    assert max((expected[name] - start[name]).abs().max() for name in start if name in expected) > 0.01
    others = [
        directory
        for name in ("cached", "two", "both", "sharded")
        if (directory := make_command(case, name, 0)[-1]).exists()
    ]
    assert len(others) >= 2
    for directory in others:
        torch.testing.assert_close(
            load_weights(directory), expected, rtol=0, atol=1e-5, msg=lambda text, f=directory: f"{f}: {text}"
        )
        assert read_logged_loss(directory) == pytest.approx(read_logged_loss(undivided[-1]), rel=1e-4)


def test_two_processes_log_each_corrupt_image_once_and_count_each_example_once(two_processes):
    for shard, row in ((3, 2), (2, 33), (2, 63)):
        assert two_processes.stderr.count(f"train-{shard}.tar, row {row}): its content is not an image") == 1
    streamed, evaluated = map(json.loads, two_processes.stdout.splitlines()[-2:])
    assert (streamed["validation"]["examples"], evaluated["validation"]["examples"]) == (20, 40)


@pytest.mark.parametrize(("name", "engine"), [("gpus", "MULTI_GPU"), ("fsdp", "FSDP"), ("machines", "MULTI_GPU")])
def test_accelerate_reads_each_launch_config(name, engine):
    config = load_config_from_file(str(ROOT / f"training/launch/{name}.yaml"))
    assert (config.distributed_type, config.mixed_precision) == (engine, "bf16")
