"""`mapvl eval`: evaluates a checkpoint on one split, and prints the metrics."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields

from transformers import HfArgumentParser

from mapvl.modeling.calibration import DEFAULT_COVERAGE
from mapvl.training.data.arguments import DataArguments, make_option
from mapvl.training.evaluation.evaluator import evaluate_checkpoint
from mapvl.training.tasks import get_task_names
from mapvl.training.utils.errors import UsageErrorParser, run_program
from mapvl.training.utils.inference_options import InferenceOptions, add_inference_options


class EvalArgumentParser(HfArgumentParser):
    error = UsageErrorParser.error


@dataclass
class EvalArguments(DataArguments):
    split: str = make_option("validation", "train, validation or test.")
    task: str | None = make_option(None, "By default the checkpoint's own, or retrieval.")
    rerank: int | None = make_option(None, "How many candidates to rerank; 0 for none. By default the checkpoint's.")
    shuffle_images: bool = make_option(False, "Pair each text with a wrong image: the shuffled-image baseline.")
    predictions: str | None = make_option(None, "A JSON file for the captions, or for the VQA server's answers.")
    closed_set: bool | None = make_option(
        None, "Whether a prompt ranks its labels or generates. By default as trained."
    )
    extra_scores: list[str] = make_option(
        [], "Caption metrics that need Java.", choices=["meteor", "spice"], action="extend"
    )
    num_captions: int = make_option(
        1, "For SwinPDE: also sample this many captions a video, and score their diversity."
    )
    coverage: float = make_option(DEFAULT_COVERAGE, "How often a prediction set should contain the target, up to 0.99.")
    overwrite: bool = make_option(False, "Replace the file of predictions.")
    per_device_eval_batch_size: int | None = make_option(None, "Pairs in a batch. By default 64, or 256 on a GPU.")


def run_eval_command(argv: Sequence[str]) -> str:
    parser = EvalArgumentParser(EvalArguments, prog="mapvl eval", allow_abbrev=False)
    parser._option_string_actions["--task"].choices = get_task_names()
    parser.add_argument("checkpoint", help="A directory or a Hub id.")
    add_inference_options(parser)
    values = parser.parse_args(argv)
    options = {field.name: getattr(values, field.name) for field in fields(EvalArguments)}
    options["batch_size"] = options.pop("per_device_eval_batch_size")
    result = evaluate_checkpoint(values.checkpoint, inference_options=InferenceOptions.from_args(values), **options)
    return json.dumps(result.metrics)


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_eval_command(argv))
