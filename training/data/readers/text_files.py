"""Decodes text files, and parses JSON and JSON Lines."""

import io
import json
import sys
from pathlib import Path
from typing import Any

from mapvl.training.data.readers.table import (
    DEFAULT_ENCODING,
    LocatedRecord,
    NotATableError,
    enumerate_records,
    normalize_column_name,
)
from mapvl.training.utils.errors import UsageError


class JsonLines(list[tuple[str, Any]]):
    """The location and the parsed value of each non-blank line."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """Reads a text file. `encoding` is the value of `--encoding`, or `None` for a file that must be UTF-8."""
    return decode_text(path.read_bytes(), encoding, str(path))


def decode_text(content: bytes, encoding: str | None, location: str) -> str:
    """Decodes `content` with universal newlines, and removes a byte order mark."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding or DEFAULT_ENCODING).read().removeprefix("\ufeff")
    except LookupError:
        raise UsageError(f"--encoding {encoding!r} is not a text encoding that Python supports") from None
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        hint = "pass its encoding, such as --encoding cp1252 or --encoding utf-16" if encoding else "save it as UTF-8"
        raise UsageError(
            f"{location}, line {line_number}: not {(encoding or DEFAULT_ENCODING).upper()} text; {hint}"
        ) from None


def parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{location}: not valid JSON: {error.msg}") from error
    except RecursionError:
        raise UsageError(f"{location}: the JSON is nested too deeply") from None
    except ValueError:
        raise UsageError(f"{location}: a number has more than {sys.get_int_max_str_digits():,} digits") from None


def read_json(path: Path, encoding: str | None = None) -> Any:
    """Returns a JSON document, or `JsonLines`. A `.json` file may be either, since NLVR2's are JSON Lines."""
    text = read_text(path, encoding)
    try:
        return parse_json(text, str(path))
    except UsageError as error:
        if path.suffix.lower() == ".json":
            if not isinstance(cause := error.__cause__, json.JSONDecodeError):
                raise
            if cause.msg != "Extra data":
                raise UsageError(f"{path}, line {cause.lineno}: not valid JSON: {cause.msg}") from None
    lines = ((f"line {number}", line) for number, line in enumerate(text.split("\n"), start=1) if line.strip())
    return JsonLines((location, parse_json(line, f"{path}, {location}")) for location, line in lines)


def extract_json_rows(path: Path, document: Any) -> list[LocatedRecord]:
    """Returns the records of `JsonLines`, a list, an object that wraps one list, or an object that is one record."""
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list) and value]
        is_wrapper = len(lists) == 1 and isinstance(lists[0][0], dict) and not {"image", "file_name"} & set(document)
        document = lists[0] if is_wrapper else [document]
    if not isinstance(document, list):
        raise NotATableError(f"{path}: expected rows, found {type(document).__name__}")
    rows = document if isinstance(document, JsonLines) else enumerate_records("row", document)
    for location, record in rows:
        if not isinstance(record, dict):
            error_type = UsageError if any(isinstance(value, dict) for _, value in rows) else NotATableError
            raise error_type(f"{path}, {location}: expected an object, found {type(record).__name__}")
    return [
        (location, {normalize_column_name(name): value for name, value in record.items()})
        for location, record in rows
        if record
    ]
