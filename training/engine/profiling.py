"""Measures a training step on a few examples: its memory, its FLOPs and the parameters that it uses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from mapvl.training.data.examples import Example
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.global_batch import GlobalBatch
from mapvl.training.engine.grad_cache import GradCacheStep
from mapvl.training.engine.hardware_settings import get_available_bytes, has_device_memory, round_micro_batch_size
from mapvl.training.engine.out_of_memory import OutOfMemoryGuard
from mapvl.training.engine.step_loader import BatchBuilder

MEMORY_PROBE_SIZES = (2, 8)
# AdamW's two moments and DDP's buckets, as copies of the trainable parameters. The probe includes the gradients.
OPTIMIZER_COPIES = 3
# The contrastive loss keeps about eight fp32 matrices of the global batch's logits.
BYTES_PER_LOGIT = 32


@dataclass(frozen=True)
class StepProfile:
    """What one example of a step costs.

    Attributes:
        model_flops: of its forward and backward pass.
        embedding_flops: of gradient caching's additional forward pass.
        input_bytes: of its model inputs on the host.
        unused_parameters: the names of the trainable parameters that the task's losses do not depend on.
    """

    model_flops: float
    embedding_flops: float
    input_bytes: int
    unused_parameters: frozenset[str]


@dataclass(frozen=True)
class StepProfiler:
    """Runs `step`, which must not involve other processes, on `examples`. It leaves no gradient behind."""

    step: GradCacheStep
    batch_builder: BatchBuilder
    examples: Sequence[Example]

    def build_batch(self, num_examples: int, micro_batch_size: int, text: str) -> GlobalBatch:
        """Returns a batch in which each micro-batch is padded to the length of `text`, if that is its longest."""
        examples = list(islice(cycle(self.examples), num_examples))
        examples[::micro_batch_size] = [replace(example, text=text) for example in examples[::micro_batch_size]]
        return self.batch_builder.build_global_batch(examples, micro_batch_size, HostGroup())

    def profile(self, num_examples: int, micro_batch_size: int, longest_text: str) -> StepProfile:
        batch, module = self.build_batch(num_examples, micro_batch_size, longest_text), self.step.module
        embedding_flops = count_flops(lambda: self.step.embed(batch)) if module.has_contrastive_loss else 0
        try:
            flops = count_flops(lambda: self.step.backward(batch))
            unused = [name for name, item in module.named_parameters() if item.requires_grad and item.grad is None]
        finally:
            module.zero_grad()
        flops -= embedding_flops if self.step.needs_embedding_pass(batch) else 0
        input_bytes = math.ceil(batch.count_bytes() / num_examples)
        return StepProfile(flops / num_examples, embedding_flops / num_examples, input_bytes, frozenset(unused))

    def find_micro_batch_size(
        self, examples_per_process: int, global_batch_size: int, longest_text: str, max_resident_bytes: int
    ) -> int:
        """Returns the largest micro-batch size that fits, extrapolated from the memory of two small ones."""
        module, device = self.step.module, self.step.accelerator.device

        def measure(size: int) -> int:
            # With two micro-batches, each also encodes negative texts from the other.
            batch = self.build_batch(2 * size, size, longest_text)
            return measure_peak_bytes(lambda: self.step.backward(batch), device, len(batch.micro_batches))

        def find_limit() -> int:
            small_size, large_size = MEMORY_PROBE_SIZES
            batch = self.build_batch(1, 1, longest_text)
            self.step.backward(batch)  # This allocates the gradients and the libraries' workspaces.
            parameter_bytes = sum(item.nbytes for item in module.parameters() if item.requires_grad)
            budget = get_available_bytes(device) - OPTIMIZER_COPIES * parameter_bytes
            budget -= BYTES_PER_LOGIT * global_batch_size**2 * module.has_contrastive_loss
            budget -= min(max_resident_bytes, batch.count_bytes() * examples_per_process)
            small_bytes = max(1, measure(small_size))
            safe_size = int(small_size * budget / small_bytes)  # It counts the constant part again for each example.
            large_size = min(large_size, safe_size)
            if safe_size >= examples_per_process or large_size <= small_size:
                return safe_size
            bytes_per_example = (measure(large_size) - small_bytes) / (large_size - small_size)
            return small_size + int((budget - small_bytes) / bytes_per_example) if bytes_per_example > 0 else safe_size

        if examples_per_process == 1:
            return 1
        try:
            limit = OutOfMemoryGuard(HostGroup()).attempt(find_limit)
        finally:
            module.zero_grad()
        return round_micro_batch_size(limit or 1, examples_per_process)


def measure_peak_bytes(function: Callable[[], object], device: torch.device, num_micro_batches: int) -> int:
    """Returns the additional memory that `function` needs.

    Where the allocator reports no peak, it is the size of the tensors that one micro-batch saves for its backward pass.
    """
    if has_device_memory(device):
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats(device)
        initial_bytes = backend.memory_allocated(device)
        function()
        return backend.max_memory_allocated(device) - initial_bytes

    sizes = []

    def record(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function()
    return sum(sizes) // num_micro_batches


def count_flops(function: Callable[[], object]) -> int:
    """Returns the FLOPs of the matrix products, convolutions and attention in `function`."""
    aten = torch.ops.aten
    cpu_attention = {  # PyTorch has formulas only for the kernels of accelerators.
        aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4])
        ),
    }
    with FlopCounterMode(display=False, custom_mapping=cpu_attention) as counter:
        function()
    return counter.get_total_flops()
