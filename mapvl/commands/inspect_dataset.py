"""`mapvl inspect`: prints the report that a run logs for a dataset, and its first examples."""

import json
from collections.abc import Sequence
from pathlib import Path

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import DatasetReader
from mapvl.training.data.readers.table import DEFAULT_ENCODING, ReadingOptions
from mapvl.training.tasks import TASKS
from mapvl.training.utils.errors import UsageErrorParser, run_program

PRINTED_EXAMPLES_PER_SPLIT = 3


def get_task_schemas() -> dict[str, ExampleSchema]:
    """Returns the schema of each registered task. `caption` means images, so video captioning has a name of its own."""
    image_schemas = {task.name: task.schema for task in TASKS if task.schema is not ExampleSchema.VIDEO}
    return {task.name: task.schema for task in TASKS} | image_schemas | {"video_caption": ExampleSchema.VIDEO}


def run_inspect_command(argv: Sequence[str]) -> str:
    schemas = get_task_schemas()
    parser = UsageErrorParser(prog="mapvl inspect", description="Show how a dataset is read.", allow_abbrev=False)
    parser.add_argument("dataset", help="A Hub id, directory, file or `scenes`.")
    parser.add_argument("--task", choices=schemas, default="caption", help="Selects the columns to read.")
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    for role in ("image", "text", "answer"):
        parser.add_argument(f"--{role}_column", nargs="+", action="extend", default=[], help=f"The {role} column.")
    parser.add_argument("--image_dir", type=Path, help="The image directory, if it is outside the dataset.")
    parser.add_argument("--encoding", default=DEFAULT_ENCODING, help="The encoding of text files, such as cp1252.")
    args = parser.parse_args(argv)

    columns = (tuple(args.image_column), tuple(args.text_column), tuple(args.answer_column))
    options = ReadingOptions(*columns, args.image_dir and args.image_dir.expanduser(), args.encoding)
    reader = DatasetReader(args.dataset, schemas[args.task], options)
    reader.read_splits()
    report = reader.report
    if args.json:
        report.log()
        return json.dumps(report.to_dict())
    lines = list(report.format_lines())
    for split in report.splits:
        examples = [example for example in report.examples if example["split"] == split]
        lines += [json.dumps(example, ensure_ascii=False) for example in examples[:PRINTED_EXAMPLES_PER_SPLIT]]
    return "\n".join(lines).encode(errors="backslashreplace").decode()  # A file name may not be valid UTF-8.


def main(argv: Sequence[str]) -> None:
    run_program(lambda: run_inspect_command(argv))
