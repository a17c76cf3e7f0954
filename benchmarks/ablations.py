"""Runs one of the papers' tables from a recipe, over several seeds. The recipe's model type selects the paper.

    python benchmarks/ablations.py 7 --recipe map-small --pretraining flickr8k --vqa daquar --entailment snli-ve
    python benchmarks/ablations.py 3 --recipe univl-small --model runs/univl-small --vqa daquar

MAP has Tables 7 to 10. UniVL has Tables 3, 4 and 6 to 9, and figure-2. Each row is fine-tuned for those of the table's
tasks that are given_datasets a dataset. Finished runs are kept under --output_dir, so the same command continues an
interrupted table.
"""

import argparse
import hashlib
import json
import shlex
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks.experiments import EXPERIMENTS, Options, Variant
from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.training.command_line import TrainingArgumentParser
from mapvl.training.recipe import Recipe
from mapvl.training.utils.errors import UsageError, format_list, run_program

TASKS = ("vqa", "entailment", "reasoning", "caption", "classification")


def train_once(root: Path, task: str, options: Options) -> dict[str, Any]:
    """Returns the result of a training run, from its file under `root` if it has finished before."""
    output_dir = root / hashlib.sha256(json.dumps([task, options], sort_keys=True).encode()).hexdigest()[:12]
    result_path = output_dir.with_suffix(".json")
    if not result_path.exists():
        options = options | {"output_dir": output_dir, "overwrite": True, "save_strategy": "no"}
        trainer = MapvlTrainer(args=MapvlTrainingArguments.from_recipe(task=task, **options))
        trainer.train()
        result_path.write_text(json.dumps(trainer.run_result), encoding="utf-8")
        if task != "pretraining":  # Only its metrics are needed.
            shutil.rmtree(output_dir)
    return json.loads(result_path.read_text(encoding="utf-8"))


def parse_options(text: str) -> Options:
    """Parses the value of --pretrain_options or --finetune_options."""
    return vars(TrainingArgumentParser().parse_args(shlex.split(text)))


def format_mean_and_std(scores: Sequence[float | None]) -> str:
    values = [score for score in scores if score is not None]
    if not values:
        return "none"
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def run_variant(args: argparse.Namespace, variant: Variant, seed: int, datasets: dict[str, str]) -> dict[str, Any]:
    """Returns the result of pre-training, if there is any, and of each task in `datasets`."""
    common_options = {"recipe": args.recipe, "seed": seed, "eval_strategy": "no", "keep_best_step": False}
    model_options, results = variant.model_options, {}
    if variant.pretrained and args.model:
        model_options = {"model": args.model}
    elif variant.pretrained:
        options = common_options | model_options | {"dataset": args.pretraining} | args.pretrain_options
        results["pretraining"] = train_once(args.output_dir, "pretraining", options)
        model_options = {"model": results["pretraining"]["output_dir"]}
    for task, dataset in datasets.items():
        task_options = {"dataset": dataset} | (variant.finetune_options if task != "caption" else {})
        options = common_options | model_options | task_options | args.finetune_options
        results[task] = train_once(args.output_dir, task, options)
    return results


def build_table(args: argparse.Namespace) -> str:
    experiments = EXPERIMENTS.get(Recipe.load(args.recipe).resolve_model_type(None, None) or "map", {})
    if args.table not in experiments:
        raise UsageError(f"recipe {args.recipe} has no table {args.table}; it has {format_list(experiments)}")
    experiment = experiments[args.table]
    if args.model and any(variant.model_options for variant in experiment.variants):
        raise UsageError(f"each row of table {args.table} creates its own model, so omit --model")
    table_tasks = [task for task in TASKS if task in experiment.metrics]
    given_datasets = {task: getattr(args, task) for task in TASKS if getattr(args, task)}
    if other_tasks := given_datasets.keys() - table_tasks:
        raise UsageError(f"table {args.table} is about {format_list(table_tasks)}, not {format_list(other_tasks)}")
    datasets = given_datasets or dict.fromkeys(table_tasks, "scenes")
    metrics = [
        (task, key) for task, keys in experiment.metrics.items() for key in keys if task in ("pretraining", *datasets)
    ]

    cells = defaultdict(list)
    for seed in args.seeds:
        for variant in experiment.variants:
            results = run_variant(args, variant, seed, datasets)
            for task, key in metrics:
                if not results[task]["shuffle_images"]:
                    raise UsageError(f"the {task} run was not evaluated: it has no validation split, or too few steps")
                for kind in ("validation", "shuffle_images"):
                    cells[variant.name, task, key, kind].append(results[task][kind][key])

    rows = [["model", *(column for task, key in metrics for column in (f"{task}: {key}", "shuffled images"))]]
    rows.append(["---"] * len(rows[0]))
    for variant in experiment.variants:
        row = (cells[variant.name, *metric, kind] for metric in metrics for kind in ("validation", "shuffle_images"))
        rows.append([variant.name, *map(format_mean_and_std, row)])
    title = f"Table {args.table}: validation, mean ± standard deviation over {len(args.seeds)} seed(s)\n"
    return "\n".join([title, *(f"| {' | '.join(row)} |" for row in rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--recipe", default="map-tiny")
    parser.add_argument("--model", help="A pre-trained checkpoint, for a table whose rows differ only in fine-tuning.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--pretraining", default="scenes", metavar="DATASET")
    for task in TASKS:
        parser.add_argument(f"--{task}", metavar="DATASET")
    parser.add_argument(
        "--pretrain_options", type=parse_options, default={}, help="Such as '--max_steps 500', in quotes."
    )
    parser.add_argument("--finetune_options", type=parse_options, default={})
    parser.add_argument("--output_dir", type=Path, default=Path("runs/ablations"))
    run_program(lambda: build_table(parser.parse_args()))


if __name__ == "__main__":
    main()
