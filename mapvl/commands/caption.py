"""`mapvl caption`: captions images or videos."""

import json
import os
from collections.abc import Sequence

lazy import torch
lazy from tqdm import tqdm

from mapvl.terminal import escape_control_characters, format_answer, parse_positive_int
from mapvl.training.utils.errors import UsageError, UsageErrorParser, run_program
from mapvl.training.utils.inference_options import InferenceOptions, add_inference_options
lazy from mapvl.processing.pipelines import CaptioningPipeline
lazy from mapvl.training.engine.checkpoints import load_checkpoint


def run_caption_command(argv: Sequence[str]) -> str:
    parser = UsageErrorParser(
        prog="mapvl caption", description="Captions images with a UniVL, or videos with a SwinPDE."
    )
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--model", required=True, help="A checkpoint directory or a Hub id.")
    parser.add_argument("--num_captions", type=parse_positive_int, default=1, help="Captions for each file.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_inference_options(parser)
    args = parser.parse_args(argv)
    if missing_file := next((name for name in args.files if not os.path.isfile(name)), None):
        raise UsageError(f"{missing_file} is not a file")

    model, processor = load_checkpoint(args.model, base_only=True)
    if not (model.can_generate() and model.is_trained("generation")):
        raise UsageError(f"{args.model} does not caption; it is a {model.config.model_type} for {model.config.task}")
    InferenceOptions.from_args(args).apply(model, processor)
    pipeline = CaptioningPipeline(model=model, processor=processor, device=model.device)
    try:
        pipeline.check_num_captions(args.num_captions)
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    torch.manual_seed(0)  # The same command samples the same captions.
    outputs = pipeline(iter(args.files), num_captions=args.num_captions)
    results = list(zip(args.files, tqdm(outputs, total=len(args.files), delay=2, leave=False), strict=True))
    if args.json:
        rows = ((path, answer) for path, answers in results for answer in answers)
        return json.dumps([{"path": path, "caption": answer.pop("generated_text")} | answer for path, answer in rows])
    return "\n".join(
        f"{escape_control_characters(path)}: {format_answer(answer)}" for path, answers in results for answer in answers
    )


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_caption_command(argv))
