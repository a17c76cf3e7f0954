"""With `static_shapes`, each task's training step has few shapes, one graph and no host synchronization."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from accelerate.utils import recursively_apply

from mapvl.modeling.losses import sum_loss_terms
from mapvl.modeling.outputs import ContrastiveEmbeddings
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.dataloader import MicroBatchCollator
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.sampler import EpochSampler
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.global_batch import GlobalBatch
from mapvl.training.engine.grad_cache import TrainingModule
from mapvl.training.initialization.tokenizers import build_tokenizer
from tests.training.task_setups import TASK_VARIANTS, build_task_setup

CPU, META = torch.device("cpu"), torch.device("meta")


def iterate_steps(setup, steps, micro_batch_count, static_shapes=True):
    """Yields the `GlobalBatch` of each list of examples in `steps`, as the trainer builds it."""
    collate = MicroBatchCollator(
        setup.build_collator(static_shapes),
        lambda batch: setup.task.count_target_tokens(setup.model.config, batch),
        setup.examples[0],
        seed=0,
    )
    create_pair_sampler, start = setup.build_pair_sampler_factory(static_shapes), 0
    for examples in steps:
        block = collate(examples, range(start, start := start + len(examples)), micro_batch_count)
        yield GlobalBatch.from_blocks([block], create_pair_sampler, HostGroup())


def build_loss_function(setup):
    """Returns the function from a micro-batch's inputs to its loss, the contrastive terms included."""
    module = TrainingModule(setup.model.train(), setup.task.pair_sampler_class is not None)

    def compute_loss(batch, pair_inputs, loss_ratios):
        embeds, losses = module(batch, pair_inputs, loss_ratios)
        if not embeds:
            return losses["loss"]
        mask = pair_inputs["positive_pair_mask"]
        _, terms = setup.model.compute_contrastive_losses(ContrastiveEmbeddings(*embeds), mask)
        return losses.get("loss", 0) + sum_loss_terms(terms)

    return compute_loss


def get_loss_inputs(setup, micro_batch, device):
    move = setup.batch_encoder.move_to_device
    pair_inputs = micro_batch.pair_inputs and move(micro_batch.pair_inputs, device)
    return move(micro_batch.batch, device), pair_inputs, micro_batch.loss_ratios


def describe_shapes(micro_batch):
    """Returns all that a compiled graph specializes on: the names, the tensors' shapes, and the integers."""
    return repr(recursively_apply(lambda tensor: tuple(tensor.shape), [micro_batch.batch, micro_batch.pair_inputs]))


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_training_step_is_one_graph_and_runs_on_the_meta_device(variant):
    setup = build_task_setup(variant, **({} if variant.startswith("swinpde") else {"num_fusion_layers": 1}))
    (step,) = iterate_steps(setup, [setup.examples[:8]], micro_batch_count=2)
    compute_loss, inputs = build_loss_function(setup), get_loss_inputs(setup, step.micro_batches[0], CPU)
    torch.compiler.reset()
    compiled_loss = torch.compile(compute_loss, fullgraph=True, backend="eager")(*inputs)
    torch.testing.assert_close(compiled_loss, compute_loss(*inputs))

    setup.model.to(META)
    compute_loss(*get_loss_inputs(setup, step.micro_batches[0], META)).backward()
    assert all(weight.grad.is_meta for weight in setup.model.base_model.image_tower.parameters() if weight.ndim > 3)


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_static_shapes_give_the_gradient_of_exact_shapes(variant):
    """With pairs, the last of the three micro-batches has no anchor and no masked text."""
    setup = build_task_setup(variant).with_arguments(itm_every=3, mlm_every=3, mlm_probability=0.4)
    compute_loss, gradients = build_loss_function(setup), []
    for static_shapes in (False, True):
        setup.model.zero_grad()
        (step,) = iterate_steps(setup, [setup.examples[:6]], 3, static_shapes)
        for micro_batch in step.micro_batches:
            compute_loss(*get_loss_inputs(setup, micro_batch, CPU)).backward()
        gradients.append({name: weight.grad for name, weight in setup.model.named_parameters()})
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_shapes_depend_only_on_the_text_length(variant):
    setup, rng = build_task_setup(variant).with_arguments(mlm_every=2, itm_every=2), np.random.default_rng(0)
    steps = [
        [replace(setup.examples[row], text="red " * rng.integers(max_length)) for row in rng.integers(30, size=12)]
        for max_length in (4, 5, 6, 12, 13, 14, 20, 21, 22, 40, 41, 42)
    ]
    micro_batches = [item for step in iterate_steps(setup, steps, 3) for item in step.micro_batches]
    lengths = {micro_batch.batch["input_ids"].shape[1] for micro_batch in micro_batches}
    assert lengths == {8, 16, 24, 32}
    assert len(set(map(describe_shapes, micro_batches))) == 4


@pytest.mark.parametrize("variant", ["map-pretraining", "univl-pretraining-pseudo-masks", "univl-caption"])
def test_epoch_of_flickr8k_has_at_most_four_shape_variants(variant, shared, monkeypatch):
    setup = build_task_setup(variant, ambiguity_weight=0) if "map" in variant else build_task_setup(variant)
    setup.examples = read_dataset(shared / "data/flickr8k", ExampleSchema.CAPTION)["train"]
    setup.batch_encoder.processor.tokenizer = build_tokenizer([example.text for example in setup.examples])
    monkeypatch.setattr(BatchEncoder, "load_resized_pixels", lambda *_: np.zeros((1, 1, 3), np.uint8))  # No decoding.
    sampler, starts = EpochSampler(setup.examples, seed=0), range(0, len(setup.examples), 128)
    steps = ([sampler[position] for position in range(start, start + 128)] for start in starts)
    variants = {describe_shapes(item) for step in iterate_steps(setup, steps, 2) for item in step.micro_batches}
    assert 2 <= len(variants) <= 4
