"""`mapvl plot`: saves a figure of a checkpoint."""

import json
from collections.abc import Sequence
from pathlib import Path

from mapvl.training.utils.errors import UsageError, UsageErrorParser, check_writable, format_list, run_program
lazy from mapvl.figures import use_plot_style
lazy from mapvl.plotting import plot_dataset_ellipses, plot_ellipses, plot_reliability, plot_training_curves
lazy from mapvl.training.data.default_dataset import resolve_checkpoint_datasets

OUTPUT_SUFFIXES = (".png", ".jpg", ".pdf", ".svg")


def run_plot_command(argv: Sequence[str]) -> str:
    parser = UsageErrorParser(prog="mapvl plot", description="Saves a figure of a checkpoint.")
    parser.add_argument("checkpoint", help="A checkpoint directory or a Hub id.")
    parser.add_argument("--kind", choices=["ellipses", "curves", "reliability"], default="ellipses")
    parser.add_argument("--images", nargs="+", default=[], metavar="FILE", help="For ellipses.")
    parser.add_argument("--texts", nargs="+", default=[], metavar="TEXT", help="For ellipses.")
    parser.add_argument("--dataset", help="For reliability, or for ellipses without --images and --texts.")
    parser.add_argument("--split", default="validation", help="The split of --dataset.")
    parser.add_argument(
        "--output", type=Path, help=f"A file that ends in {format_list(OUTPUT_SUFFIXES)}. By default, KIND.png."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace the --output file.")
    args = parser.parse_args(argv)
    output_path = args.output or Path(f"{args.kind}.png")
    if output_path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UsageError(f"--output {output_path} must end in one of {format_list(OUTPUT_SUFFIXES)}")
    check_writable(output_path, args.overwrite)

    result = {"output": str(output_path)}
    with use_plot_style():
        if args.kind == "curves":
            figure = plot_training_curves(Path(args.checkpoint))
        elif args.kind == "ellipses" and (args.images or args.texts):
            figure = plot_ellipses(args.checkpoint, args.images, args.texts)
        else:
            result["dataset"] = args.dataset or resolve_checkpoint_datasets((), args.checkpoint)[0]
            plot_dataset = plot_dataset_ellipses if args.kind == "ellipses" else plot_reliability
            figure = plot_dataset(args.checkpoint, result["dataset"], args.split)
        figure.savefig(output_path)
    return json.dumps(result)


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_plot_command(argv))
