"""`mapvl publish`: uploads a checkpoint, and on request its demo."""

import json
from collections.abc import Sequence
from pathlib import Path

from mapvl.training.utils.errors import UsageError, UsageErrorParser, run_program
lazy from mapvl.publishing import list_published_files, publish_checkpoint


def run_publish_command(argv: Sequence[str]) -> str:
    description = "Uploads a checkpoint with its code, its model card and a handler for Inference Endpoints."
    parser = UsageErrorParser(prog="mapvl publish", description=description)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("repo_id", metavar="org/name")
    parser.add_argument("--public", action="store_true", help="Make the repository public. By default it is private.")
    parser.add_argument("--space", action="store_true", help="Also publish the demo, as a Space of the same name.")
    parser.add_argument("--dry_run", action="store_true", help="List the files and their sizes, and upload nothing.")
    args = parser.parse_args(argv)
    if not args.checkpoint.is_dir():
        raise UsageError(f"{args.checkpoint} is not a directory")
    if args.dry_run:
        return json.dumps(list_published_files(args.checkpoint, args.repo_id, args.space), indent=1)
    return json.dumps(publish_checkpoint(args.checkpoint, args.repo_id, args.public, args.space))


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_publish_command(argv))
