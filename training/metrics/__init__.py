"""Metrics as local `evaluate` modules. Each file also loads alone, with `evaluate.load(path)`.

The loader of `evaluate` scans their source, and requires one import on each line.
"""

from functools import cache
from pathlib import Path

import evaluate


@cache
def load_metric(name: str) -> evaluate.EvaluationModule:
    return evaluate.load(str(Path(__file__).with_name(f"{name}.py")), keep_in_memory=True)
