"""The `mapvl` command. It imports torch only once a command needs it."""

import importlib
import sys

from mapvl import __version__
from mapvl.training.utils.errors import UsageError, UsageErrorParser, exit_with_error, program_context

# For each command: the module whose `main(argv)` runs it, and its line in `mapvl --help`.
COMMANDS = {
    "pretrain": ("mapvl.training.pretrain", "pre-train a model on captioned images"),
    "finetune": (
        "mapvl.training.finetune",
        "fine-tune for retrieval, vqa, entailment, reasoning, captions or classification",
    ),
    "eval": ("mapvl.commands.eval_checkpoint", "evaluate a checkpoint"),
    "inspect": ("mapvl.commands.inspect_dataset", "show how a dataset is read, without training"),
    "convert": ("mapvl.commands.convert", "convert another project's checkpoint to mapvl's format"),
    "search": ("mapvl.commands.search", "search the images in a directory by text or by image"),
    "caption": ("mapvl.commands.caption", "caption images or videos"),
    "answer": ("mapvl.commands.answer", "answer a question about an image"),
    "plot": ("mapvl.commands.plot", "draw Gaussians as ellipses, training curves or a reliability diagram"),
    "publish": ("mapvl.commands.publish", "upload a checkpoint to the Hub"),
    "demo": ("mapvl.commands.demo", "try a checkpoint in the browser"),
}


@program_context()
def main() -> None:
    parser = UsageErrorParser(prog="mapvl", description="Vision-language models that know how sure they are.")
    parser.add_argument("--version", action="version", version=f"mapvl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    try:
        command = parser.parse_args(sys.argv[1:2]).command
    except UsageError as error:
        exit_with_error(error)
    importlib.import_module(COMMANDS[command][0]).main(sys.argv[2:])
