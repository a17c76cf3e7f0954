"""`mapvl search`: searches the images in a directory by text or by image."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from mapvl.terminal import escape_control_characters, format_percent, parse_positive_int
from mapvl.training.utils.errors import UsageErrorParser, check_writable, run_program
from mapvl.training.utils.inference_options import InferenceOptions, add_inference_options
lazy from mapvl.search.contact_sheet import render_contact_sheet
lazy from mapvl.search.image_index import NO_MATCH_NOTICE, ImageIndex, parse_query


def run_search_command(argv: Sequence[str]) -> str:
    description = "Prints the confidence, the score and the path of the best images."
    parser = UsageErrorParser(prog="mapvl search", description=description)
    parser.add_argument("directory", type=Path, help="Its subdirectories are searched too.")
    parser.add_argument("query", help="A text, or the path of an image.")
    parser.add_argument("--model", help="A checkpoint that is trained for retrieval. By default, SigLIP 2.")
    parser.add_argument("--top_k", type=parse_positive_int, default=10, help="The number of results.")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="Skip files and directories by name, path or glob pattern. May be repeated.",
    )
    parser.add_argument("--prune", action="store_true", help="Delete the vectors of missing and excluded files.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    parser.add_argument("--html", type=Path, metavar="FILE", help="Also write the results as a page of thumbnails.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the --html file.")
    add_inference_options(parser)
    args = parser.parse_args(argv)
    check_writable(args.html, args.overwrite)
    query = parse_query(args.query)  # An invalid query fails before a model is downloaded.

    options = InferenceOptions.from_args(args)
    index = ImageIndex(
        args.directory, args.model, exclude=args.exclude, precision=options.precision, reduced_jpeg=options.reduced_jpeg
    )
    if args.prune:
        logging.getLogger("mapvl").info(f"deleted {index.prune()} vectors from the index")
    hits, has_match = index.rank_images(query, args.top_k)
    if args.html:
        images = [(hit["path"], format_percent(hit["confidence"])) for hit in hits]
        page = render_contact_sheet(args.query, "" if has_match else NO_MATCH_NOTICE, images)
        args.html.write_text(page, encoding="utf-8", errors="replace")
    if args.json:
        return json.dumps(hits)
    return "\n".join(
        f"{format_percent(hit['confidence'])}  {hit['score']:7.2f}  {escape_control_characters(hit['path'])}"
        for hit in hits
    )


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_search_command(argv))
