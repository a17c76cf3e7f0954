"""`mapvl convert`: converts another project's checkpoint to mapvl's format."""

import json
from collections.abc import Sequence
from pathlib import Path

from mapvl.converters.checkpoint import ConversionOptions, convert_checkpoint
from mapvl.converters.meter import HEADS
from mapvl.training.utils.errors import UsageErrorParser, run_program


def run_convert_command(argv: Sequence[str]) -> str:
    description = "Converts SigLIP, CLIP or METER to MAP, ALBEF to UniVL, or SwinBERT to SwinPDE."
    parser = UsageErrorParser(prog="mapvl convert", description=description)
    parser.add_argument("source", type=Path, help="A weights file; for SigLIP and CLIP, a Hub id or a directory.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--overwrite", action="store_true", help="Replace mapvl's checkpoint in --output_dir.")
    parser.add_argument("--answers", type=Path, help="For METER's VQA: the answers in the order of the head's outputs.")
    parser.add_argument("--task", choices=list(HEADS), help="Which of METER's heads to keep, if it has several.")
    parser.add_argument("--tokenizer", help="By default, that of the project's releases.")
    parser.add_argument("--num_attention_heads", type=int, help="Required for a hidden size other than 768.")
    parser.add_argument("--image_size", type=int, help="For SwinBERT, if its frames are not of the released 224 px.")
    args = parser.parse_args(argv)
    options = ConversionOptions(args.answers, args.task, args.tokenizer, args.num_attention_heads, args.image_size)
    config = convert_checkpoint(args.source, args.output_dir, options, args.overwrite)
    return json.dumps({"output_dir": str(args.output_dir), "task": config.task, "trained_parts": config.trained_parts})


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_convert_command(argv))
