"""Reads another project's state dict safely, infers sizes from it, and loads it into a mapvl model."""

import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from mapvl.training.data.loading import make_path_not_found_error
from mapvl.training.utils.errors import UsageError, format_list

StateDict = dict[str, Tensor]
ConfigValues = dict[str, Any]

# PyTorch Lightning keys a callback's state by its class.
LIGHTNING_CALLBACK = "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"
RELEASED_HIDDEN_SIZE, RELEASED_NUM_HEADS = 768, 12


class PickleStub:
    """A placeholder for a class that a pickle references but does not instantiate."""


def read_state_dict(path: Path) -> StateDict:
    """Reads safetensors, or a pickle that contains only tensors and built-in containers."""
    if not path.exists():
        raise make_path_not_found_error(path)
    if path.is_dir():
        raise UsageError(f"{path} is a directory; pass one of its files: {format_list(sorted(path.iterdir()))}")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([(PickleStub, LIGHTNING_CALLBACK)]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].strip().partition(" was not an allowed")[0]
        raise UsageError(f"{path} is not a file of plain weights, so it is not loaded: {cause[:200]}") from None
    except (SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise UsageError(f"{path} is corrupt or not a checkpoint: {error}") from None
    weights: Any = content.get("state_dict", content.get("model", content)) if isinstance(content, dict) else {}
    return {name: tensor for name, tensor in weights.items() if isinstance(tensor, Tensor)}


def rename_key(name: str, renames: Mapping[str, str]) -> str:
    """Applies each regular expression in `renames` and its replacement, in order."""
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def extract_prefixed_weights(weights: StateDict, prefix: str) -> StateDict:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def count_layers(weights: StateDict, prefix: str) -> int:
    """Returns the number of distinct layer indices that follow `prefix`."""
    return len({name.partition(".")[0] for name in extract_prefixed_weights(weights, prefix)})


def infer_num_heads(hidden_size: int, num_heads: int | None) -> int:
    """Returns `num_heads` if it is given, and otherwise that of the released checkpoints. No weight's shape has it."""
    if num_heads is None and hidden_size != RELEASED_HIDDEN_SIZE:
        raise UsageError(
            f"cannot infer num_attention_heads from the checkpoint for hidden_size={hidden_size} (the default of "
            f"{RELEASED_NUM_HEADS} applies only to hidden_size={RELEASED_HIDDEN_SIZE}); pass --num_attention_heads"
        )
    return num_heads or RELEASED_NUM_HEADS


def split_qkv(weights: StateDict, fused_name: str) -> StateDict:
    """Splits each tensor with `fused_name` in its name into Transformers' `q_proj`, `k_proj` and `v_proj`."""
    return weights | {
        name.replace(fused_name, f"{letter}_proj."): chunk
        for name, tensor in weights.items()
        if fused_name in name
        for letter, chunk in zip("qkv", tensor.chunk(3), strict=True)
    }


@contextmanager
def report_missing_keys(project: str) -> Iterator[None]:
    """Converts a `KeyError` from a state dict to a `UsageError` that names the weight of `project`."""
    try:
        yield
    except KeyError as error:
        raise UsageError(f"it lacks {project}'s weight {error}") from None


def load_converted_state_dict(model: nn.Module, weights: StateDict, optional: str | None = None) -> None:
    """Loads every weight of `model`. Only those whose names match `optional` may be absent."""
    expected = model.state_dict()
    invalid_names = [
        name
        for name, tensor in expected.items()
        if (weights[name].shape != tensor.shape if name in weights else not (optional and re.match(optional, name)))
    ]
    if invalid_names:
        raise UsageError(f"its weights for {format_list(invalid_names, 3)} are missing or have another shape")
    model.load_state_dict({name: weights.get(name, tensor) for name, tensor in expected.items()})
