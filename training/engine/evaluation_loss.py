"""The training loss on evaluation examples."""

import copy
import random
from collections.abc import Sequence
from dataclasses import replace

from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.examples import Example
from mapvl.training.engine.grad_cache import GradCacheStep
from mapvl.training.engine.step_loader import BatchBuilder
from mapvl.training.tasks import AnyTask


def compute_evaluation_loss(
    step: GradCacheStep, task: AnyTask, examples: Sequence[Example], args: MapvlTrainingArguments, micro_batch_size: int
) -> float | None:
    """Returns the mean loss of the `examples` that have a target, or `None` if none has. Every process must call it.

    The examples form global batches of the training size, so that a contrastive loss is comparable with training's.
    Their order, masks and pairs are the same in every call. Images are neither augmented, corrupted nor replaced.
    """
    config, args = step.module.model.config, copy.copy(args)
    if not (examples := [example for example in examples if task.has_target(config, example)]):
        return None
    random.Random(0).shuffle(examples)
    args.degraded_share = args.wrong_image_share = 0.0
    batch_encoder = replace(step.batch_encoder, augment=False)
    builder = BatchBuilder.from_task(task, config, batch_encoder, examples, examples[0], args, static_shapes=False)
    total = 0.0
    for start in range(0, len(examples), args.examples_per_step):
        rows = examples[start : start + args.examples_per_step]
        losses = step.compute_losses(builder.build_global_batch(rows, micro_batch_size, step.host_group, start))
        total += len(rows) * float(losses.get("loss", 0))
    return sum(step.host_group.gather(total)) / step.host_group.size / len(examples)
