"""MAP's pre-training step against the literal one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.literal import compute_literal_loss
from benchmarks.measurement import (
    DEVICE,
    ON_GPU,
    BenchmarkResult,
    count_operations,
    measure_activation_gigabytes,
    measure_seconds,
)
from benchmarks.workload import build_base_batch_encoder, build_base_model, make_caption_examples
from mapvl import MapvlTrainingArguments
from mapvl.modeling import MapForPreTraining
from mapvl.training.data.example_arrays import ExampleArrays
from mapvl.training.data.sampler import SeededExample
from mapvl.training.tasks import find_task

BATCH_SIZE, GPU_BATCH_SIZE = 4, 48
AUTHORS_GFLOP_PER_PAIR = 992


def build_forward_functions(
    batch_size: int = BATCH_SIZE,
) -> tuple[MapForPreTraining, Callable[[], Tensor], Callable[[], Tensor]]:
    """Returns a model, and functions that compute its loss on one batch by `forward` and by the literal method."""
    model, task = build_base_model(MapForPreTraining), find_task("map", "pretraining")
    batch_encoder, examples = build_base_batch_encoder(model.config), make_caption_examples(batch_size, 1)
    args = MapvlTrainingArguments(mlm_probability=0.15)
    collate = task.build_collator(model.config, batch_encoder, examples, args, static_shapes=False)

    def seed_with_masked_token(index: int) -> SeededExample:
        """`forward` skips the fusion of a text without a masked token, so no text of this batch may lack one."""
        candidates = (SeededExample(examples[index], index, seed) for seed in range(100))
        return next(candidate for candidate in candidates if (collate([candidate])["labels"] >= 0).any())

    seeded_examples = [seed_with_masked_token(index) for index in range(batch_size)]
    batch = collate(seeded_examples)
    create_pair_sampler = task.build_pair_sampler_factory(
        model.config, batch_encoder, examples, args, static_shapes=False
    )
    assert create_pair_sampler is not None
    pair_sampler = create_pair_sampler([ExampleArrays.from_examples(seeded_examples, batch)])
    pair_inputs, _ = pair_sampler.build_micro_batch_inputs(range(batch_size), pair_sampler.sample_pairs(None, DEVICE))
    batch = batch_encoder.move_to_device(batch | pair_inputs, DEVICE)
    return model, lambda: model(**batch).loss, partial(compute_literal_loss, model, batch)


def benchmark_pretrain_step() -> BenchmarkResult:
    model, our_forward, literal_forward = build_forward_functions()

    def run_step(forward: Callable[[], Tensor], bf16: bool = False) -> Tensor:
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            loss = forward()
        loss.backward()
        return loss.detach()

    def measure_step(forward: Callable[[], Tensor]) -> tuple[float, Tensor, Tensor]:
        """Returns the GFLOP for each pair, the loss and the gradient."""
        with count_operations() as counter:
            loss = run_step(forward)
        gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
        return counter.get_total_flops() / 1e9 / BATCH_SIZE, loss, gradient

    (our_gflop, our_loss, our_gradient), (gflop, loss, gradient) = (
        measure_step(our_forward),
        measure_step(literal_forward),
    )
    torch.testing.assert_close(our_loss, loss, rtol=1e-4, atol=0)
    assert (our_gradient - gradient).norm() < 1e-3 * gradient.norm(), "the gradients differ"
    assert abs(gflop / AUTHORS_GFLOP_PER_PAIR - 1) < 0.1, f"the baseline does {gflop:.0f} GFLOP a pair"

    batch_size = GPU_BATCH_SIZE if ON_GPU else BATCH_SIZE
    if ON_GPU:
        model, our_forward, literal_forward = build_forward_functions(batch_size)
    our_seconds, literal_seconds = measure_seconds(
        partial(run_step, our_forward, ON_GPU), partial(run_step, literal_forward, ON_GPU)
    )
    note = (
        f"forward and backward, batch {batch_size}; {our_gflop:.0f} against {gflop:.0f} GFLOP a pair, "
        f"which mapvl computes at {our_gflop * batch_size / our_seconds / 1000:.3g} TFLOP/s"
    )
    return BenchmarkResult("map-pretrain-step", our_seconds, literal_seconds, "s", note)


def benchmark_pretrain_memory() -> BenchmarkResult:
    model, our_forward, literal_forward = build_forward_functions()
    sizes = measure_activation_gigabytes(model, our_forward), measure_activation_gigabytes(model, literal_forward)
    return BenchmarkResult(
        "map-pretrain-memory", *sizes, "GB", f"activations saved for the backward pass, batch {BATCH_SIZE}"
    )
