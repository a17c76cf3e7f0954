"""Fits the calibration of a built-in model of `mapvl search`, and writes it into the package.

python benchmarks/calibrate_siglip.py --dataset flickr8k
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

sys.path[0] = str(ROOT := Path(__file__).resolve().parent.parent)

from mapvl import evaluate_model
from mapvl.search import default_model
from mapvl.training.data.batch_encoder import DEFAULT_CACHE_DIR, TOWERS, BatchEncoder, evaluation_mode
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.splits import HoldoutRatios, build_splits
from mapvl.training.engine.checkpoints import load_checkpoint
from mapvl.training.engine.fault_tolerance import UnreadableImageTracker
from mapvl.training.tasks import EvalOptions, find_task
from mapvl.training.utils.errors import UsageError, run_program
from mapvl.training.utils.hardware import has_native_bf16


def calibrate_default_model(source: str, dataset: str) -> str:
    """Fits on the images that `map-siglip` holds out of the training split. Returns the validation metrics as JSON."""
    model, processor = load_checkpoint(str(default_model.prepare_default_checkpoint(source)))
    datasets = {dataset: read_dataset(dataset, ExampleSchema.CAPTION)}
    splits = build_splits(datasets, "train", HoldoutRatios(0.025, 0.1), UnreadableImageTracker(0))
    examples, use_bf16 = [*splits.calibration, *splits.selection], has_native_bf16(model.device)
    encoder = BatchEncoder(processor).with_feature_cache(model, examples, TOWERS, DEFAULT_CACHE_DIR, use_bf16)
    with evaluation_mode(model):
        result = find_task("map", "retrieval").fit_calibration(model, encoder, splits, EvalOptions(batch_size=256))
    if not result.calibration:
        raise UsageError(f"cannot calibrate on {dataset}: {result.missing_reason}")
    model.config.update(result.to_config_values())
    record = {
        "command": f"python benchmarks/calibrate_siglip.py --model {source} --dataset {Path(dataset).name}",
        "calibration": {"text_queries": result.calibration["text_queries"]},
    }
    path = ROOT / "mapvl" / "search" / default_model.CALIBRATION_FILE_NAMES[source]
    path.write_text(json.dumps(record) + "\n", encoding="utf-8")
    evaluate = partial(evaluate_model, model, processor, dataset, "retrieval", batch_size=256)
    return json.dumps({"validation": evaluate(), "shuffle_images": evaluate(shuffle_images=True)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--model", default=default_model.SOURCE, choices=default_model.CALIBRATION_FILE_NAMES)
    args = parser.parse_args()
    run_program(lambda: calibrate_default_model(args.model, args.dataset))
