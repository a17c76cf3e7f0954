"""Reads and checks the outputs of a run: weights, model cards and metrics."""

import re

from safetensors.torch import load_file

MARKUP_INJECTION_TEXT = '<script>alert(1)</script> {{ 7 * 7 }} $x^$ "it\'s" ```\n---\n# y'
RELIABILITY_METRICS = {
    "ece",
    "error_auroc",
    "softmax_error_auroc",
    "std_error_auroc",
    "coverage",
    "set_size",
    "top_k_size",
}


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def extract_python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def extract_card_code(directory):
    """Returns a program that runs the model card's first Python block in the checkpoint's `directory`."""
    code = extract_python_blocks((directory / "README.md").read_text(encoding="utf-8"))[0]
    return f"import contextlib\nwith contextlib.chdir({str(directory)!r}):\n    exec({code!r})\n"
