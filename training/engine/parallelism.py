"""Wraps the training module for several processes: in DDP, or sharded layer by layer with FSDP."""

import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME_BIN
from transformers.utils import CONFIG_NAME
lazy from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
lazy from torch.distributed.fsdp import fully_shard

from mapvl.modeling.migration import WEIGHT_RENAMES
from mapvl.training.engine.grad_cache import TrainingModule
from mapvl.training.engine.output_directory import read_json_object
from mapvl.training.utils.errors import UsageError


def wrap_in_ddp(
    module: TrainingModule, unused_parameters: Collection[nn.Parameter], accelerator: Accelerator
) -> nn.Module:
    """Returns `module` inside DDP, which leaves out `unused_parameters`, so that they get no gradient and no decay."""
    for parameter in unused_parameters:  # DDP selects its parameters once, by this flag.
        parameter.requires_grad_(False)
    try:
        return accelerator.prepare_model(module)
    finally:
        for parameter in unused_parameters:
            parameter.requires_grad_(True)


def shard_module(module: TrainingModule, accelerator: Accelerator) -> None:
    """Shards `module` in place. A layer's full weights exist only while it runs, and the weights stay in fp32.

    Every process must then run the same layers in the same order, which static shapes ensure.
    """
    if not accelerator.is_fsdp2:
        raise UsageError("only fsdp_version 2 is supported; see training/launch/fsdp.yaml")
    for unit in module.model.get_sharding_units():
        fully_shard(unit, reshard_after_forward=True)
    # FSDP cannot shard a scalar. Each process computes the temperature's full gradient.
    scalars = {parameter for parameter in module.parameters() if parameter.ndim == 0}
    fully_shard(module, reshard_after_forward=False, ignored_params=scalars)


def gather_state_dict(module: TrainingModule) -> dict[str, Tensor]:
    """Returns the full weights of the sharded `module`'s model, on every process."""
    state_dict = get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))
    return {name.removeprefix("model."): value for name, value in state_dict.items() if isinstance(value, Tensor)}


@contextmanager
def migrate_fsdp_checkpoint(checkpoint: str | None) -> Iterator[str | None]:
    """Yields `checkpoint`, or a temporary version of it if its optimizer state has FSDP's names of format 1."""
    source = Path(checkpoint or "")
    is_format_1 = checkpoint and read_json_object(source / CONFIG_NAME).get("format_version") == 1
    if not (is_format_1 and (source / OPTIMIZER_NAME_BIN).is_file()):
        yield checkpoint
        return

    def rename(name: str) -> str:
        for pattern, replacement in WEIGHT_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        return f"model.{name}"

    state = torch.load(source / OPTIMIZER_NAME_BIN, map_location="cpu", weights_only=True, mmap=True)
    state["state"] = {rename(name): values for name, values in state["state"].items()}
    for group in state["param_groups"]:
        group["params"] = [*map(rename, group["params"])]
    with tempfile.TemporaryDirectory() as directory:
        torch.save(state, Path(directory, OPTIMIZER_NAME_BIN))
        for path in source.resolve().iterdir():
            if path.name != OPTIMIZER_NAME_BIN:
                Path(directory, path.name).symlink_to(path)
        yield directory
