"""`mapvl answer`: answers a question about an image."""

import json
from collections.abc import Sequence

from mapvl.terminal import format_answer, parse_positive_int
from mapvl.training.utils.errors import UsageError, UsageErrorParser, run_program
from mapvl.training.utils.inference_options import InferenceOptions, add_inference_options
lazy from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint


def run_answer_command(argv: Sequence[str]) -> str:
    parser = UsageErrorParser(prog="mapvl answer", description="Prints the most likely answers with their confidence.")
    parser.add_argument("image")
    parser.add_argument("question", help="For an entailment model, a statement.")
    parser.add_argument("--model", required=True, help="A checkpoint directory or a Hub id.")
    parser.add_argument("--top_k", type=parse_positive_int, default=3, help="The number of answers.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_inference_options(parser)
    args = parser.parse_args(argv)
    if not args.question.strip():
        raise UsageError("the question is empty")

    model, processor = load_checkpoint(args.model)
    if model.config.task not in ("vqa", "entailment"):
        raise UsageError(f"{args.model} is trained for {model.config.task}; fine-tune it with --task vqa")
    pipeline = build_pipeline(*InferenceOptions.from_args(args).apply(model, processor))
    answers = pipeline(args.image, args.question, top_k=args.top_k)
    return json.dumps(answers) if args.json else "\n".join(map(format_answer, answers))


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_answer_command(argv))
