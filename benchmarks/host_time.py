"""Measures the host time of a step of 4,096, without decoding and the model: `python benchmarks/host_time.py`.

It prints the CPU milliseconds of assembling the step and sampling its pairs, which a thread overlaps with the previous
step, and of the step's own loop over 32 micro-batches. A stub replaces the model, and the batches hold no pixels.
"""

import json
import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.modeling.outputs import ContrastiveEmbeddings, LossTerm, LossTerms
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.global_batch import GlobalBatch
from mapvl.training.engine.grad_cache import GradCacheStep, Losses, TrainingModule
from mapvl.training.engine.step_loader import BatchBuilder

GLOBAL_BATCH_SIZE, MICRO_BATCH_SIZE, ROUNDS = 4096, 128, 9


class StubModule(TrainingModule):
    """Returns embeddings and losses of one number each."""

    def forward(self, *_: object, **__: object) -> tuple[list[Tensor], Losses]:
        loss = torch.zeros((), requires_grad=True) + 1
        return [loss.expand(MICRO_BATCH_SIZE, 1)] * 2, dict.fromkeys(("loss", "itm_loss", "mlm_loss"), loss)


def compute_stub_losses(embeds: ContrastiveEmbeddings, positive_pair_mask: Tensor) -> tuple[Tensor, LossTerms]:
    return embeds.image_embeds, {"contrastive": LossTerm((embeds.image_embeds * embeds.text_embeds).sum())}


def measure_host_milliseconds() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        options = {"output_dir": directory, "itm_every": 1, "mlm_every": 1, "ambiguity_weight": 0, "use_cpu": True}
        trainer = MapvlTrainer(args=MapvlTrainingArguments.from_recipe("map-tiny", "pretraining", **options))
    assert trainer.data is not None
    model, examples, encoder = trainer.trained_model.model, trainer.data.splits.train, trainer.batch_encoder
    vars(model)["compute_contrastive_losses"] = compute_stub_losses
    builder = BatchBuilder.from_task(trainer.task, model.config, encoder, examples, examples[0], trainer.args, True)
    blocks = []
    for start in range(0, GLOBAL_BATCH_SIZE, MICRO_BATCH_SIZE):
        positions = range(start, start + MICRO_BATCH_SIZE)
        (micro_batch,) = builder.collator([examples[position % len(examples)] for position in positions], positions, 1)
        del micro_batch.batch["pixel_values"]
        blocks.append(pickle.dumps([micro_batch]))
    module = StubModule(model.train(), samples_pairs=True)
    step = GradCacheStep(module, module, trainer.accelerator, encoder)

    seconds: dict[str, list[float]] = {"assembly": [], "step": []}
    for _ in range(ROUNDS):
        start_time = time.process_time()
        batch = GlobalBatch.from_blocks([*map(pickle.loads, blocks)], builder.create_pair_sampler, HostGroup())
        assembled_time = time.process_time()
        vars(batch.pair_sampler)["build_positive_pair_mask"] = lambda _: None  # The device fills it.
        step.backward(batch)
        seconds["assembly"].append(assembled_time - start_time)
        seconds["step"].append(time.process_time() - assembled_time)
    milliseconds = {name: round(1000 * statistics.median(values), 1) for name, values in seconds.items()}
    return milliseconds | {"total": round(sum(milliseconds.values()), 1)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(measure_host_milliseconds()))
