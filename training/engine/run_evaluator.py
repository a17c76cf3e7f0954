"""Evaluates the model of a run, during training and after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from accelerate import Accelerator

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.batch_encoder import BatchEncoder, evaluation_mode
from mapvl.training.data.examples import Example
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.evaluation_loss import compute_evaluation_loss
from mapvl.training.engine.grad_cache import GradCacheStep, TrainingModule
from mapvl.training.tasks import AnyTask, EvalOptions, Metrics


@dataclass(frozen=True)
class RunEvaluator:
    """Runs `task`'s evaluation with the batch sizes and the precision of `args`. Every process must call it."""

    task: AnyTask
    model: MapvlPreTrainedModel
    args: MapvlTrainingArguments
    accelerator: Accelerator
    host_group: HostGroup

    @property
    def options(self) -> EvalOptions:
        return EvalOptions(
            batch_size=self.args.per_device_eval_batch_size,
            listed_answers=self.args.listed_answers,
            rerank_by_itm_only=self.args.rerank_by_itm_only,
        )

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        with evaluation_mode(self.model.to(self.args.device)), self.accelerator.autocast():
            yield

    def compute_training_metrics(self, examples: list[Example], batch_encoder: BatchEncoder) -> Metrics:
        """Returns the metrics that are logged during training, for which retrieval is not reranked."""
        with self.inference_context():
            return self.task.compute_training_metrics(self.model, batch_encoder, examples, self.options)

    def compute_final_metrics(self, examples: list[Example], batch_encoder: BatchEncoder) -> Metrics:
        task, inputs = self.task, (self.model, batch_encoder, examples, self.options)
        with self.inference_context():
            # For pre-training, only the former also evaluates retrieval with reranking.
            return (
                task.evaluate_with_shuffled_baseline(*inputs)[0] if task.pair_sampler_class else task.evaluate(*inputs)
            )

    def compute_loss(self, examples: list[Example], batch_encoder: BatchEncoder) -> float | None:
        args = self.args
        with evaluation_mode(self.model.to(args.device)):
            module = TrainingModule(self.model, self.task.pair_sampler_class is not None)
            step = GradCacheStep(module, module, self.accelerator, batch_encoder, self.host_group)
            micro_batch_size = min(args.per_device_train_batch_size or 1, args.per_device_eval_batch_size)
            return compute_evaluation_loss(step, self.task, examples, args, micro_batch_size)
