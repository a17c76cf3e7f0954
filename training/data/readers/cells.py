"""Parses the value of one table cell."""

import ast
import math
import re
from typing import Any

from mapvl.training.utils.errors import UsageError, format_list

QUOTED_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
STRING_LIST_LITERAL = re.compile(rf"\[\s*(?:{QUOTED_STRING}\s*(?:,\s*)?)+\]")
SURROGATE = re.compile(r"[\ud800-\udfff]")
TEXT_KEYS = ("raw", "answer", "caption", "text")


class SkippedRowError(Exception):
    """A row yields no example. The message is the reason under which the report counts it."""


def format_cell(value: object) -> str:
    """Converts `value` to text. A float such as 7.0 becomes `7`, since workbooks and pandas store integers so."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def parse_cell_values(cell: Any) -> list[Any]:
    """Returns the non-empty values of a scalar, a list, or a list literal such as a CSV export writes."""
    if isinstance(cell, str) and STRING_LIST_LITERAL.fullmatch(cell):
        try:
            cell = [ast.literal_eval(item) for item in re.findall(QUOTED_STRING, cell)]
        except SyntaxError:
            return [cell]
    return [item for item in (cell if isinstance(cell, list) else [cell]) if not is_empty(item)]


def is_empty(value: object) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def parse_cell_texts(cell: Any) -> list[str]:
    """Returns the non-empty texts of `cell` with normalized whitespace. An object has its text under a `TEXT_KEYS`."""
    texts = []
    for item in parse_cell_values(cell):
        if isinstance(item, dict):
            key = next((key for key in TEXT_KEYS if key in item), None)
            if key is None:
                raise UsageError(f"expected text, found an object with {format_list(item)}")
            texts += parse_cell_texts(item[key])
        elif isinstance(item, list):
            texts += parse_cell_texts(item)
        elif text := " ".join(format_cell(item).split()):
            if SURROGATE.search(text):
                raise SkippedRowError("unpaired surrogate in text")
            texts.append(text)
    return texts
