"""Several steps of AdamW on two processes give the weights and the metrics of one process."""

import json

import pytest
import torch

from tests.helpers import ROOT, launch_two_processes, load_weights, run_cli

DISTRIBUTED_RUNS = {
    "ddp": (),
    "out_of_memory": ("--out_of_memory",),
    "fsdp": ("--sharded",),
    "fsdp_resumed": ("--sharded", "--resume_from_checkpoint", "{root}/fsdp/checkpoint-3"),
}
BEST_STEP_RUN = {"best_step": ("--sharded", "--keep_best_step", "--selection_steps", "3", "--falling_scores")}


@pytest.fixture(scope="module")
def runs(map_checkpoint, caption_dataset, tmp_path_factory):
    """Returns their parent directory, and by name their results. Without ITM, some parameters are never used."""
    root = tmp_path_factory.mktemp("distributed")

    def make_command(name, *options):
        return (
            *("pretrain", "--model", map_checkpoint, "--dataset", caption_dataset, "--output_dir", root / name),
            *("--max_steps", 4, "--global_batch_size", 12, "--per_device_train_batch_size", 6, "--itm_weight", 0),
            *("--learning_rate", 1e-4, "--adam_epsilon", 1e-3, "--weight_decay", 1, "--save_steps", 3),
            *("--save_total_limit", 2, *(option.format(root=root) for option in options)),
        )

    options_by_name = BEST_STEP_RUN | DISTRIBUTED_RUNS
    process = launch_two_processes(*(make_command(name, *options) for name, options in options_by_name.items()))
    assert process.stderr.count("out of memory with micro-batch size 6; continuing with 3") == 1
    results = dict(zip(DISTRIBUTED_RUNS, map(json.loads, process.stdout.splitlines()[-4:]), strict=True))
    return root, results | {"single": run_cli(*make_command("single"))}


@pytest.mark.parametrize("name", DISTRIBUTED_RUNS)
def test_two_processes_give_the_weights_and_metrics_of_one(runs, map_checkpoint, name):
    root, results = runs
    weights = load_weights(root / name)
    torch.testing.assert_close(weights, load_weights(root / "single"), rtol=0, atol=2e-6)
    assert torch.equal(weights["map.itm_head.weight"], load_weights(map_checkpoint)["map.itm_head.weight"])
    assert results[name]["validation"] == pytest.approx(results["single"]["validation"], abs=0.02)
    histories = (json.loads((root / run / "trainer_state.json").read_text())["log_history"] for run in (name, "single"))
    loss, expected = (next(entry["eval_loss"] for entry in history if "eval_loss" in entry) for history in histories)
    assert loss == pytest.approx(expected, rel=1e-4)


def test_two_processes_restore_the_best_step(runs):
    root, _ = runs
    torch.testing.assert_close(
        load_weights(root / "best_step"), load_weights(root / "single/checkpoint-3"), rtol=0, atol=2e-6
    )


def test_slurm_script_gives_the_launcher_its_grace_period():
    lines = (ROOT / "training/launch/slurm.sh").read_text().splitlines()
    grace_seconds, timeout_seconds = (
        int(next(line.removeprefix(prefix) for line in lines if line.startswith(prefix)))
        for prefix in ("#SBATCH --signal=TERM@", "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=")
    )
    assert 0.9 * grace_seconds <= timeout_seconds <= grace_seconds
