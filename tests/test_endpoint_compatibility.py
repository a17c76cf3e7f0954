"""Inference Endpoints run a checkpoint's code and its handler on Python 3.11."""

import ast
import subprocess
import sys

import pytest

from tests.helpers import ROOT

FILES = [*sorted(ROOT.glob("modeling/*.py")), *sorted(ROOT.glob("processing/*.py")), ROOT / "hub_cards" / "handler.py"]


def find_python_311_errors(*paths):
    """Ruff reports newer syntax, and an annotation that names something not yet defined or imported for typing only."""
    options = ["--isolated", "--no-cache", "--target-version=py311", "--select=F821,TC004", "--output-format=concise"]
    command = [sys.executable, "-m", "ruff", "check", "--quiet", "--ignore-noqa", *options, *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode in (0, 1) and not result.stderr, result.stderr
    return result.stdout


def test_checkpoint_code_is_valid_python_311():
    for path in FILES:
        ast.parse(path.read_bytes(), path, feature_version=(3, 11))
    assert not find_python_311_errors(*FILES)


@pytest.mark.parametrize(
    "source",
    [
        "class Node:\n    def copy(self) -> Node: ...",
        "def create() -> Node: ...\nclass Node: ...",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import os\ndef read(path: os.PathLike): ...",
        'text = f"{"nested"}"',
        "lazy import os",
    ],
)
def test_newer_python_features_are_detected(source, tmp_path):
    (path := tmp_path / "module.py").write_text(source + "\n")
    assert find_python_311_errors(path)
