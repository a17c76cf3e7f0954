"""Compiles a model's repeated layers for the duration of training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

# Each kind of layer needs a graph for every combination of gradient mode, optional argument and weight size, and a
# second one once an input size has changed, which is dynamic from then on.
RECOMPILE_LIMIT = 64


def call_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@contextmanager
def compile_layers(layers: Sequence[nn.Module], backend: str, mode: str | None, strict: bool) -> Iterator[None]:
    """Compiles each layer's `forward`, so that its hooks stay outside the graphs. Layers of one kind share them.

    Args:
        strict: whether a compiler error is raised. Otherwise that layer runs eagerly.
    """
    layers = [layer for layer in layers if "forward" not in vars(layer)]  # Another library has replaced the others'.
    compiled_functions: dict[str, Callable[..., Any]] = {}
    settings = {
        "recompile_limit": RECOMPILE_LIMIT,
        "accumulated_recompile_limit": 16 * RECOMPILE_LIMIT,
        "optimize_ddp": False,  # It splits a graph to overlap communication, and a layer is small enough.
        "suppress_errors": not strict,
    }
    try:
        for layer in layers:
            kind = "_".join(type(module).__name__ for module in (layer, *layer.children()))
            if kind not in compiled_functions:
                # Dynamo tracks graphs and changing sizes for each code object, and Transformers' layers share one.
                # With a copy for each kind, the texts' lengths do not make the image tower's sizes dynamic.
                function = FunctionType(call_forward.__code__.replace(co_name=kind), globals())
                compiled_functions[kind] = torch.compile(function, backend=backend, mode=mode)
            vars(layer)["forward"] = partial(compiled_functions[kind], layer)
        with torch._dynamo.config.patch(settings):
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
