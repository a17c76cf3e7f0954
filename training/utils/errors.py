"""Ends a program on a usage error with one line, a non-zero status and no traceback."""

import argparse
import logging
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import NoReturn

from mapvl.training.utils.hardware import limit_openmp_spinning, use_all_cores, use_fastest_matmul, use_huge_pages
lazy from mapvl.modeling import UntrainedPartError
lazy from mapvl.processing import ImageError


class UsageError(ValueError):
    """An error in the options or the data. The message names the cause."""


class UsageErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def format_list(names: Iterable[object], limit: int = 12) -> str:
    """Joins the first `limit` of `names` for a one-line message."""
    shown = [str(name) for name in islice(names, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "") or "nothing"


def check_writable(path: Path | None, overwrite: bool) -> None:
    if path and path.exists() and not overwrite:
        raise UsageError(f"{path} exists; pass --overwrite, or name another file")
    if path and not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: its directory does not exist")


@contextmanager
def program_context() -> Iterator[None]:
    """Wraps an entry point from before its first import of torch: sets the thread wait policy and handles Ctrl-C."""
    try:
        limit_openmp_spinning()
        yield
    except KeyboardInterrupt:
        print("mapvl: interrupted", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None


@program_context()
def run_program(program: Callable[[], str | None]) -> None:
    """Runs `program` with its logs on standard error, and prints its result on standard output."""
    use_huge_pages()
    use_all_cores()
    use_fastest_matmul()
    logger = logging.getLogger("mapvl")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
    logger.setLevel(logging.INFO)
    try:
        with redirect_stdout(sys.stdout if {"-h", "--help"} & set(sys.argv) else sys.stderr):
            result = program()
    except KeyboardInterrupt:  # Matching the next clause would restart an interrupted import of torch.
        raise
    except (UsageError, ImageError, UntrainedPartError, OSError) as error:
        exit_with_error(error)
    if result is not None:
        print(result)


def exit_with_error(error: Exception) -> NoReturn:
    print("mapvl: error:", " ".join(str(error).split()), file=sys.stderr)
    raise SystemExit(2)
