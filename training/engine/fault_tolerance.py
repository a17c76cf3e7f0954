"""Tracks the failures that a run tolerates up to a limit (unreadable images, non-finite steps), and SIGTERM."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mapvl.training.utils.errors import UsageError

logger = logging.getLogger("mapvl")

MIN_ROWS_FOR_RATIO_CHECK = 200
MAX_LOGGED_IMAGES = 100_000
MAX_NON_FINITE_STEPS = 10


@dataclass
class UnreadableImageTracker:
    """Counts skipped rows, logs each error once, and raises `UsageError` once their ratio exceeds `max_ratio`."""

    max_ratio: float
    row_count: int = 0
    skipped_count: int = 0
    logged_errors: set[str] = field(default_factory=set)

    def record(self, readable_count: int, read_errors: Sequence[str]) -> None:
        self.row_count += readable_count + len(read_errors)
        self.skipped_count += len(read_errors)
        for read_error in read_errors:
            if read_error not in self.logged_errors and len(self.logged_errors) < MAX_LOGGED_IMAGES:
                logger.warning(f"skipped: {read_error}")
                self.logged_errors.add(read_error)
        if read_errors and self.skipped_count > self.max_ratio * max(self.row_count, MIN_ROWS_FOR_RATIO_CHECK):
            raise UsageError(
                f"{self.skipped_count} of {self.row_count} training rows have an unreadable image, which is more than "
                f"--max_bad_share {self.max_ratio} allows; the last: {read_errors[-1]}"
            )

    def log_summary(self) -> None:
        if self.skipped_count:
            logger.warning(
                f"skipped {self.skipped_count} of {self.row_count} rows, "
                f"for {len(self.logged_errors)} unreadable images"
            )


@dataclass
class NonFiniteStepTracker:
    """Logs each skipped step, and raises `UsageError` after `MAX_NON_FINITE_STEPS` consecutive ones."""

    consecutive_count: int = 0

    def record(self, step: int, is_finite: bool) -> None:
        self.consecutive_count = 0 if is_finite else self.consecutive_count + 1
        if not is_finite:
            logger.warning(f"step {step} was skipped, because its loss or gradient is not finite")
        if self.consecutive_count >= MAX_NON_FINITE_STEPS:
            raise UsageError(
                f"{self.consecutive_count} steps in a row were not finite; lower --learning_rate, or use --bf16"
            )


@contextmanager
def capture_sigterm() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM sets. Outside the main thread, which alone receives signals, it stays unset."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def handle_signal(*_: Any) -> None:
        received.set()

    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
