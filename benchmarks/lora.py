"""Fine-tunes one checkpoint in full and with LoRA, for the same steps on the same data.

    python benchmarks/lora.py runs/quickstart --task vqa --dataset scenes

Further options, such as --max_steps, apply to both runs.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.training.command_line import TrainingArgumentParser
from mapvl.training.utils.errors import run_program


def measure_finetuning(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's size, its time and the task's main metrics."""
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        defaults = {"output_dir": output_directory, "eval_strategy": "no", "save_strategy": "no"}
        trainer = MapvlTrainer(args=MapvlTrainingArguments.from_recipe(**defaults | options))
        trainer.train()
    return {
        "trainable_parameters": trainer.get_num_trainable_parameters(),
        "seconds": round(time.perf_counter() - start_time),
        **{
            kind: {name: trainer.run_result[kind].get(name) for name in trainer.task.selection_metrics}
            for kind in ("validation", "shuffle_images")
        },
    }


def compare_methods(args: argparse.Namespace, training_options: list[str]) -> str:
    options = {"model": args.model, "task": args.task} | vars(TrainingArgumentParser().parse_args(training_options))
    methods = {"full": {"freeze": []}, "lora": {"lora_rank": args.lora_rank}}
    return json.dumps({name: measure_finetuning(options | values) for name, values in methods.items()}, indent=1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--task", default="vqa")
    parser.add_argument("--lora_rank", type=int, default=8)
    run_program(lambda: compare_methods(*parser.parse_known_args()))


if __name__ == "__main__":
    main()
