"""Parses command-line numbers, and formats results and file names for a terminal."""

import json
from argparse import ArgumentTypeError
from collections.abc import Mapping
from typing import Any


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def escape_control_characters(text: str) -> str:
    """Quotes `text` if it is not printable. A file name or a label may contain line breaks and escape sequences."""
    return text if text.isprintable() else json.dumps(text)


def format_percent(confidence: float | None) -> str:
    return "   -" if confidence is None else f"{confidence:4.0%}"


def format_answer(answer: Mapping[str, Any]) -> str:
    """Returns one line for a pipeline's result, whose first value is its text."""
    return f"{format_percent(answer['confidence'])}  {escape_control_characters(next(iter(answer.values())))}"
