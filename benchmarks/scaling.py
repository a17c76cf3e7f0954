"""The checks of training that take too long for a test: `python benchmarks/scaling.py NAME [--dataset flickr8k]`.

Each run has its own process, so that it can be killed and its peak memory measured.
"""

import argparse
import json
import logging
import multiprocessing
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file, save_file

from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.output_directory import STAGING_NAME
from mapvl.training.utils.hardware import limit_openmp_spinning, use_fastest_matmul, use_huge_pages

KILL_COUNT = 10
ROWS_PER_SHARD = 2000
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def pretrain(**options: Any) -> dict[str, Any]:
    """Pre-trains in this process. Returns its peak memory and the number of steps that were skipped as not finite."""
    use_fastest_matmul()
    logging.getLogger("mapvl").addHandler(handler := BufferingHandler(sys.maxsize))
    with redirect_stdout(None):
        MapvlTrainer(args=MapvlTrainingArguments.from_recipe(eval_strategy="no", disable_tqdm=True, **options)).train()
    return {
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 3),
        "skipped_steps": sum("not finite" in record.getMessage() for record in handler.buffer),
    }


def measure_pretraining(**options: Any) -> dict[str, Any]:
    """Runs `pretrain` in a new process, and adds the seconds from its start to its end."""
    start_time = time.perf_counter()
    with ProcessPoolExecutor(1, SPAWN_CONTEXT) as executor:
        result = executor.submit(pretrain, **options).result()
    return {"seconds": round(time.perf_counter() - start_time)} | result


def read_log_history(output_dir: Path) -> list[dict[str, float]]:
    return json.loads((output_dir / "trainer_state.json").read_text())["log_history"]


def write_shards(directory: Path, row_count: int) -> Path:
    """Writes scenes as Parquet shards. Every caption is distinct, as in web data."""
    examples = scenes.generate_splits(ExampleSchema.CAPTION)["train"]
    directory.mkdir()
    for start in range(0, row_count, ROWS_PER_SHARD):
        rows = [(n, examples[n % len(examples)]) for n in range(start, min(row_count, start + ROWS_PER_SHARD))]
        columns = {"caption": [f"{e.text} {n}" for n, e in rows], "image": [e.media_file.read_bytes() for _, e in rows]}
        pq.write_table(pa.table(columns), directory / f"train-{start:07}.parquet")
    return directory


def kill_after_progress(output_dir: Path, options: dict[str, Any], delay_seconds: float, wait_for_save: bool) -> None:
    """Starts or resumes a run, and sends it SIGKILL `delay_seconds` after its next checkpoint, or in the save after."""
    old_checkpoints = set(output_dir.glob("checkpoint-*"))
    process = SPAWN_CONTEXT.Process(target=pretrain, kwargs=options | {"output_dir": output_dir})
    process.start()
    while process.is_alive() and set(output_dir.glob("checkpoint-*")) <= old_checkpoints:
        time.sleep(0.01)
    time.sleep(delay_seconds)
    while wait_for_save and process.is_alive() and not any((output_dir / STAGING_NAME).glob("*/*.safetensors")):
        time.sleep(0.002)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL, f"the run ended with status {process.exitcode} before it was killed"


def check_kills(root: Path, _: str) -> dict[str, Any]:
    """Compares the weights of a run that is killed `KILL_COUNT` times with those of an uninterrupted run."""
    rng, results = random.Random(0), {}
    dataset = write_shards(root / "shards", 300)
    for streaming in (False, True):
        options: dict[str, Any] = {"dataset": dataset, "streaming": streaming, "max_steps": 120}
        options |= {"global_batch_size": 8, "save_steps": 3, "dropout": 0.1}
        killed_dir, reference_dir, kills_during_save = root / f"killed-{streaming}", root / f"reference-{streaming}", 0
        for index in range(KILL_COUNT):
            kill_after_progress(killed_dir, options, rng.uniform(0, 0.6), wait_for_save=index % 2 == 1)
            kills_during_save += (killed_dir / STAGING_NAME).exists()
        last_step = max(int(path.name.rpartition("-")[2]) for path in killed_dir.glob("checkpoint-*"))
        measure_pretraining(output_dir=killed_dir, **options)
        measure_pretraining(output_dir=reference_dir, **options)
        actual, expected = (load_file(directory / "model.safetensors") for directory in (killed_dir, reference_dir))
        results["streamed" if streaming else "listed"] = {
            "equal": all(torch.equal(actual[name], weight) for name, weight in expected.items()),
            "during_a_save": kills_during_save,
            "last_resumed_at": last_step,
        }
    return results


def check_large_batch(root: Path, dataset: str) -> dict[str, Any]:
    """Runs one step with a contrastive batch of 4,096 and trainable towers, on small images."""
    options = {"dataset": dataset, "max_steps": 1, "global_batch_size": 4096, "logging_steps": 1, "freeze": []}
    options |= {"image_size": 28, "image_grid": 2, "save_strategy": "no"}
    return {
        recipe: measure_pretraining(recipe=recipe, output_dir=root / recipe, **options)
        | {"contrastive_loss": read_log_history(root / recipe)[0]["contrastive_loss"]}
        for recipe in ("map-small", "univl-small")
    }


def check_stream(root: Path, _: str) -> dict[str, Any]:
    """Streams one epoch with the contrastive loss alone, so that reading is a large part of the work."""
    options = {"streaming": True, "global_batch_size": 50, "save_strategy": "no"}
    options |= {"mlm_weight": 0, "itm_weight": 0, "ambiguity_weight": 0}
    results = {}
    for row_count in (10_000, 100_000):
        dataset, output_dir = write_shards(root / f"shards-{row_count}", row_count), root / f"run-{row_count}"
        result = measure_pretraining(dataset=dataset, max_steps=row_count // 50, output_dir=output_dir, **options)
        results[str(row_count)] = result | {"training_seconds": read_log_history(output_dir)[-1]["train_runtime"]}
    return results


def check_bf16(root: Path, _: str) -> dict[str, Any]:
    """Runs 500 steps from the start, and 40 more from each extreme of the log standard deviation."""
    options = {"bf16": True, "global_batch_size": 8, "logging_steps": 10, "save_strategy": "no"}
    results = {"usual": measure_pretraining(max_steps=500, output_dir=root / "usual", **options)}
    checkpoint = shutil.copytree(root / "usual", root / "extreme")
    weights = load_file(root / "usual/model.safetensors")
    bias_names = [name for name in weights if name.endswith("log_std_path.output_projection.bias")]
    assert bias_names, "the checkpoint has no bias of a log standard deviation"
    for log_std in (-100.0, 100.0):
        biases = {name: torch.full_like(weights[name], log_std) for name in bias_names}
        save_file(weights | biases, checkpoint / "model.safetensors", {"format": "pt"})
        name = str(log_std)
        results[name] = measure_pretraining(model=checkpoint, max_steps=40, output_dir=root / name, **options)
    for name, result in results.items():
        losses = [entry["loss"] for entry in read_log_history(root / name) if "loss" in entry]
        result |= {"first_loss": losses[0], "last_loss": losses[-1]}
    return results


CHECKS = {"kills": check_kills, "large_batch": check_large_batch, "stream": check_stream, "bf16": check_bf16}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(CHECKS))
    parser.add_argument("--dataset", default="scenes", help="For large_batch.")
    args = parser.parse_args()
    limit_openmp_spinning()  # Both set environment variables, which the runs inherit.
    use_huge_pages()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(CHECKS[args.name](Path(temporary_directory), args.dataset)))
