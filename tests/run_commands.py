"""Runs several commands in one launch, so that they share its start-up time.

Three flags among a command's options are for this script: `--sharded` selects FSDP, `--out_of_memory` makes the last
process run out of memory in its micro-batches of more than four examples, and `--falling_scores` makes each step score
below the previous one on a model-selection split of any size.
"""

import json
import os
import sys
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState

from mapvl import cli
from mapvl.training.engine.grad_cache import GradCacheStep
from mapvl.training.tasks.base import SelectionScore, Task

initialize_state, run_forward = AcceleratorState.__init__, GradCacheStep.forward


def initialize_sharded_state(self, *args, **kwargs):
    """Accelerate selects FSDP only on accelerators, although PyTorch runs it on CPU processes too."""
    initialize_state(self, *args, **kwargs)
    self.distributed_type = DistributedType.FSDP
    options = {"state_dict_type": "FULL_STATE_DICT", "reshard_after_forward": True, "auto_wrap_policy": "NO_WRAP"}
    self.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False, **options)


def run_forward_with_little_memory(step, micro_batch, with_losses=True):
    if os.environ["RANK"] == "1" and with_losses and len(micro_batch.rows) > 4:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return run_forward(step, micro_batch, with_losses)


@contextmanager
def use_falling_scores():
    scores = (SelectionScore(-index, 0) for index in count())
    with (
        mock.patch.object(Task, "compute_selection_score", side_effect=scores),
        mock.patch("mapvl.training.engine.best_step.MIN_SELECTION_ROWS", 1),
    ):
        yield


PATCHES = {
    "--falling_scores": use_falling_scores,
    "--sharded": lambda: mock.patch.object(AcceleratorState, "__init__", initialize_sharded_state),
    "--out_of_memory": lambda: mock.patch.object(GradCacheStep, "forward", run_forward_with_little_memory),
}

for command in json.loads(sys.argv[1]):
    sys.argv[1:] = [word for word in command if word not in PATCHES]
    with ExitStack() as stack:
        for flag in PATCHES.keys() & command:
            stack.enter_context(PATCHES[flag]())
        cli.main()
