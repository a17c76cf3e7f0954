"""`MapvlTrainer`, the `Trainer` of every model and task."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import TrainOutput
lazy from peft import PeftConfig

from mapvl.processing import MapProcessor
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data import data_preparation
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import Example, get_unique_media
from mapvl.training.data.sources import DatasetSource
from mapvl.training.data.splits import DatasetSplits
from mapvl.training.engine import callbacks as loop_callbacks
from mapvl.training.engine import resuming
from mapvl.training.engine.adapters import describe_peft_config
from mapvl.training.engine.best_step import BestStepCallback, choose_selection_interval
from mapvl.training.engine.checkpoints import write_checkpoint_files
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.fault_tolerance import capture_sigterm
from mapvl.training.engine.finalization import FinalCheckpoint, build_training_summary, check_destination, finalize_run
from mapvl.training.engine.global_batch import GlobalBatch
from mapvl.training.engine.model_setup import build_for_training, load_for_evaluation
from mapvl.training.engine.optimizer import build_optimizer_groups
from mapvl.training.engine.output_directory import (
    STAGING_NAME,
    remove_old_checkpoints,
)
from mapvl.training.engine.parallelism import gather_state_dict, migrate_fsdp_checkpoint
from mapvl.training.engine.run_evaluator import RunEvaluator
from mapvl.training.engine.run_spec import ModelSource, RunSpec, resolve_trainer_arguments, resolve_training_sources
from mapvl.training.engine.step_checkpoints import stage_step_checkpoint
from mapvl.training.engine.step_loader import StepLoader
from mapvl.training.engine.throughput import TrainingMeter, Workload
from mapvl.training.engine.training_loop import LoaderLayout, TrainingLoop
from mapvl.training.engine.weight_interpolation import InitialWeights
from mapvl.training.tasks import Metrics
from mapvl.training.utils.errors import UsageError
from mapvl.training.utils.process_group import ProcessGroup

logger = logging.getLogger("mapvl")


class MapvlTrainer(Trainer):
    """Trains a model for one task, then calibrates it and saves it with its card.

    Args:
        model: a checkpoint's name, a loaded model, a PEFT model, or `None` for `args.model` or the recipe's towers.
            A loaded model is trained in place if it has the task's class and sizes. Otherwise `trainer.model` is a new
            model that starts from its weights. A PEFT model trains what PEFT has not frozen, whatever `args.freeze` is.
        args: the options. The trainer works on a copy, `trainer.args`.
        train_dataset: a `datasets.Dataset` or `DatasetDict`, anything that `--dataset` takes, or a list of them. By
            default `args.dataset`.
        eval_dataset: replaces the validation split of `train_dataset`. Its images are never trained on.
        processing_class: the processor of a loaded model.
        peft_config: adapters to add, in place of `args.lora_rank`. Without `target_modules` it gets the default ones.
        callbacks, optimizers, optimizer_cls_and_kwargs: as in `Trainer`.

    Attributes:
        run_result: after `train()`, the dict that `mapvl pretrain` and `mapvl finetune` print.

    Example:
        >>> args = MapvlTrainingArguments.from_recipe("map-tiny", task="vqa", output_dir="runs/vqa", max_steps=50)
        >>> trainer = MapvlTrainer("runs/quickstart", args, train_dataset=train, eval_dataset=validation)
        >>> trainer.train()
        >>> trainer.evaluate()["eval_accuracy"]
    """

    args: MapvlTrainingArguments
    model: nn.Module
    model_wrapped: nn.Module
    control: Any
    optimizer: Any

    def __init__(
        self,
        model: ModelSource = None,
        args: MapvlTrainingArguments | None = None,
        *,
        train_dataset: DatasetSource | list[DatasetSource] | None = None,
        eval_dataset: DatasetSource | None = None,
        processing_class: MapProcessor | None = None,
        peft_config: PeftConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
    ) -> None:
        if not isinstance(args := args or MapvlTrainingArguments(), MapvlTrainingArguments):
            raise UsageError(f"args must be MapvlTrainingArguments, not {type(args).__name__}")
        if isinstance(model, nn.Module) != (processing_class is not None):
            raise UsageError("pass processing_class with a loaded model, and only then; a checkpoint has its own")
        self.spec = spec = RunSpec.resolve(model, args, peft_config)
        self.task, args = spec.task, spec.args
        sources = resolve_training_sources(spec, train_dataset, has_eval_dataset=eval_dataset is not None)

        with resuming.lock_for_run(args) if sources else nullcontext():
            with args.main_process_first(desc="reading data"):
                read = data_preparation.read_evaluation_examples
                self.eval_examples = [] if eval_dataset is None else read(eval_dataset, self.task, args)
                load = data_preparation.load_training_data
                self.data = data = (
                    load(sources, self.eval_examples, self.task, args, spec.initial_config) if sources else None
                )
            self.trained_model = (
                build_for_training(spec, processing_class, data)
                if data
                else load_for_evaluation(spec, processing_class)
            )
            super().__init__(
                model=self.trained_model.module,
                args=resolve_trainer_arguments(args, data.num_rows if data else None),
                train_dataset=data.splits.train if data else None,
                eval_dataset=self.eval_examples,
                processing_class=self.trained_model.processor,
                callbacks=callbacks,
                optimizers=optimizers,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            )
        self.host_group, self.loader_group = (HostGroup.create(args.world_size, args.ddp_timeout) for _ in range(2))
        self.batch_encoder = BatchEncoder(self.trained_model.processor, process_group=ProcessGroup.from_default_group())
        self.selection_examples = data.splits.selection if data else []
        self.evaluator = RunEvaluator(self.task, self.trained_model.model, self.args, self.accelerator, self.host_group)
        self.selection_metrics_by_step: dict[int, Metrics] = {}
        self.best_step: BestStepCallback | None = None
        self.loop: TrainingLoop | None = None
        self.run_description: dict[str, Any] = {}
        self.run_result: dict[str, Any] = {}
        summary = build_training_summary(spec.recipe.name, data.dataset_names if data else [], self.args)
        self.final_checkpoint = FinalCheckpoint(self.trained_model, summary, args.save_adapter)
        self.meter = TrainingMeter(self.host_group)
        self.first_group_lr_scale = 1.0

    # The stages of a run

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainOutput:
        """Trains, and leaves a calibrated checkpoint with its card in `args.output_dir`.

        Args:
            resume_from_checkpoint: a `checkpoint-N` directory, or `True` for the newest in `args.output_dir`. Without
                it, an unfinished run with the same settings in that directory is resumed.

        Returns:
            The number of steps, the mean training loss and the speed.
        """
        if self.data is None:
            raise UsageError("this trainer can only evaluate; pass train_dataset to train")
        args, directory = copy.copy(self.args), Path(self.args.output_dir)
        if resume_from_checkpoint:
            args.resume_from_checkpoint = str(resume_from_checkpoint)
        # A missing token is reported before training.
        destination = check_destination(args) if self.spec.args.push_to_hub and args.should_save else None

        with resuming.lock_for_run(args):
            description = resuming.describe_run(args, self.spec.config_values, self.data)
            description |= describe_peft_config(self.spec.peft_config)
            earlier_run = resuming.read_earlier_run(args)
            if set(resuming.list_changed_settings(earlier_run, description)) - {"stream_layout", "max_steps"}:
                earlier_run = {}
            layout = LoaderLayout.choose(self.spec.args, earlier_run, self.host_group)
            description |= layout.describe(args)
            checkpoint = resuming.find_resume_checkpoint(args, description)

            splits = self.prepare_data(self.data, layout)
            initial_weights = self.record_initial_weights(splits)
            self.loop = loop = self.create_loop(self.data, layout, earlier_run.get(resuming.HARDWARE_KEY, {}))
            self.run_description = description | loop.describe_settings()
            with args.main_process_first(local=False, desc="preparing the output directory"):
                if args.should_save:
                    resuming.mark_run_started(directory, self.run_description, checkpoint)
            self.best_step = self.create_best_step_callback(checkpoint)
            output = self.run_loop(loop, checkpoint)

            if self.best_step:
                self.state.best_global_step = self.best_step.restore_best_step(self.state.global_step)
            if initial_weights:
                initial_weights.interpolate_until_no_regression(self.trained_model.model, self.evaluate_selection)
            self.final_checkpoint = finalize_run(
                self.final_checkpoint, self.evaluator, self.batch_encoder, splits, self.state
            )
            if args.should_save:
                resuming.mark_run_finished(directory)

        summary = self.final_checkpoint.summary
        self.run_result = {
            "output_dir": str(directory),
            "dataset": " + ".join(self.data.dataset_names),
            "validation": summary.metrics,
            "shuffle_images": summary.shuffled_image_metrics,
        }
        if destination:
            self.run_result["url"] = self.final_checkpoint.publish(directory, destination)
        return output

    def prepare_data(self, data: data_preparation.TrainingData, layout: LoaderLayout) -> DatasetSplits:
        """Fills the caches of `batch_encoder`, and returns the splits that the run trains and evaluates on."""
        args, splits, model = self.args, data.splits, self.trained_model.model.to(self.args.device)
        amount = "a stream" if args.streaming else f"{len(splits.train)} rows of {count_images(splits.train)} images"
        logger.info(
            f"training on {amount} for {args.max_steps} steps of {args.examples_per_step}; holding out "
            f"{count_images(splits.selection)} images for model selection and {count_images(splits.calibration)} for "
            "calibration"
        )
        splits = data_preparation.limit_evaluation_for_short_run(splits, args.max_steps * args.examples_per_step)
        encoder = BatchEncoder(
            self.trained_model.processor, args.augment, process_group=self.batch_encoder.process_group
        )
        frozen_towers = self.trained_model.get_frozen_towers(args)
        encoder = data_preparation.cache_frozen_features(model, self.task, encoder, splits, frozen_towers, args)
        if not (args.streaming or layout.num_workers):
            encoder = encoder.with_pixel_cache(count_images(data_preparation.list_examples(splits)))
        splits = data_preparation.drop_unreadable_holdout(splits, encoder, args.max_bad_share)
        self.batch_encoder, self.selection_examples = encoder, splits.selection
        return splits

    def record_initial_weights(self, splits: DatasetSplits) -> InitialWeights | None:
        """Returns the weights that `never_worse` may return to."""
        if self.args.never_worse and not splits.selection:
            logger.warning("--never_worse has no effect, because no image is held out; see --held_back_share")
        is_needed = self.args.never_worse and splits.selection
        return InitialWeights.from_model(self.trained_model.model) if is_needed else None

    def create_best_step_callback(self, checkpoint: str | None) -> BestStepCallback | None:
        """Returns the callback of `keep_best_step`, which continues from `checkpoint`'s best step."""
        if not (interval := choose_selection_interval(self.args, len(self.selection_examples))):
            return None
        callback = BestStepCallback(
            self.trained_model.model,
            interval,
            lambda: self.task.compute_selection_score(self.evaluate_selection_once()),
            self.full_model_context,
        )
        if checkpoint:
            callback.load_candidate(Path(checkpoint))
        return callback

    def create_loop(
        self, data: data_preparation.TrainingData, layout: LoaderLayout, recorded: dict[str, Any]
    ) -> TrainingLoop:
        if (
            self.args.activation_checkpointing
        ):  # `Trainer` enables it only later, and the measured memory depends on it.
            options = dict(self.args.activation_checkpointing_kwargs or {})
            placement = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
            model: Any = self.model
            model.activation_checkpointing_enable(activation_checkpointing_kwargs=options or None, **placement)
        loop = TrainingLoop(
            self.trained_model,
            self.task,
            data,
            self.batch_encoder,
            layout,
            self.args,
            self.spec.args,
            recorded,
            self.accelerator,
            (self.host_group, self.loader_group),
        )
        logger.info(loop.settings.format_summary(self.args))
        # `Trainer` and the reporting integrations show these.
        self._train_batch_size = self.args.per_device_train_batch_size = loop.settings.micro_batch_size
        self.args.dataloader_num_workers = loop.settings.num_workers
        return loop

    def run_loop(self, loop: TrainingLoop, checkpoint: str | None) -> TrainOutput:
        """Runs the optimizer steps, from `checkpoint` if there is one."""
        assert self.data is not None
        if checkpoint and self.is_fsdp_enabled:
            self.trained_model.load_weights(checkpoint)
        self.meter, self.selection_metrics_by_step = TrainingMeter(self.host_group), {}
        with ExitStack() as stack:
            sigterm = stack.enter_context(capture_sigterm())
            stack.enter_context(loop.activate(resuming.get_checkpoint_step(checkpoint), self.is_fsdp_enabled))
            first_callbacks = [
                self.meter,
                loop_callbacks.EpochCallback(self.data.num_rows),
                loop_callbacks.NonFiniteGradientCallback(self.accelerator, self.host_group),
                loop_callbacks.ParameterClampCallback(loop.step.module.model),
                *filter(None, [self.best_step]),
            ]
            last_callback = loop_callbacks.TerminationCallback(sigterm, self.host_group)
            self.callback_handler.callbacks[1:1] = first_callbacks  # After `DefaultFlowCallback`, before the user's.
            self.add_callback(last_callback)
            for callback in (*first_callbacks, last_callback):
                stack.callback(self.remove_callback, callback)
            # `Trainer` does not wrap a model again whose `model_wrapped` is another module. Under FSDP it saves and
            # loads the optimizer's state through `model`.
            self.model_wrapped = loop.step.wrapped_module
            self.model = self.model_wrapped if self.is_fsdp_enabled else self.model
            try:
                output = super().train(stack.enter_context(migrate_fsdp_checkpoint(checkpoint)))
            finally:
                self.model = self.model_wrapped = self.trained_model.module
                self.is_in_train = False

        best_checkpoint = self.state.best_model_checkpoint
        if self.is_fsdp_enabled and not (best_checkpoint and self.args.load_best_model_at_end):
            self.trained_model.model.load_state_dict(gather_state_dict(loop.step.module))
        self.trained_model.module.to(self.args.device).eval()
        if self.args.should_save and self.args.save_total_limit == 1:
            remove_old_checkpoints(Path(self.args.output_dir), 1, [best_checkpoint])
        return output

    # Evaluation

    def evaluate(
        self, eval_dataset: DatasetSource | None = None, ignore_keys: object = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluates the model, and logs the result. Every process must call it.

        Args:
            eval_dataset: by default the trainer's `eval_dataset`. Without one, it is the model-selection split during
                training, and afterwards the validation split if there is one.
            ignore_keys: has no effect. `Trainer` passes it.

        Returns:
            `eval_loss`, and each of the task's metrics as `eval_NAME`. During training, retrieval is not reranked.
        """
        # The feature cache may lack the images and texts of any split but this one.
        examples, batch_encoder = self.selection_examples, self.batch_encoder
        validation = self.data.splits.validation if self.data and not self.is_in_train else self.eval_examples
        if eval_dataset is not None:
            validation = data_preparation.read_evaluation_examples(eval_dataset, self.task, self.args)
        if validation:
            examples = validation
            batch_encoder = BatchEncoder(batch_encoder.processor, process_group=batch_encoder.process_group)
        if not (examples or self.is_in_train):
            raise UsageError("there is no validation split and no held-out image to evaluate on; pass eval_dataset")

        with self.full_model_context():
            if not examples:
                metrics = {}
            elif not self.is_in_train:
                metrics = self.evaluator.compute_final_metrics(examples, batch_encoder)
            elif validation:
                metrics = self.evaluator.compute_training_metrics(examples, batch_encoder)
            else:
                metrics = self.evaluate_selection_once()
            metrics = {"loss": self.evaluator.compute_loss(examples, batch_encoder)} | metrics
        logs = {
            f"{metric_key_prefix}_{name}": value for name, value in metrics.items() if isinstance(value, int | float)
        }
        self.log(dict(logs))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, logs)
        return logs

    def evaluate_selection(self) -> Metrics:
        return self.evaluator.compute_training_metrics(self.selection_examples, self.batch_encoder)

    def evaluate_selection_once(self) -> Metrics:
        """Like `evaluate_selection`, but logging and `keep_best_step` share one evaluation of each step."""
        if (step := self.state.global_step) not in self.selection_metrics_by_step:
            self.selection_metrics_by_step[step] = self.host_group.gather(self.evaluate_selection())[0]
        return self.selection_metrics_by_step[step]

    @contextmanager
    def full_model_context(self) -> Iterator[None]:
        """Makes the unsharded, uncompiled model usable between two steps. Every process must enter it."""
        if not (self.is_in_train and self.loop):
            yield
            return
        model = self.trained_model.model
        self.loop.loader.prefetcher.wait_until_idle()  # Its thread also uses the tokenizer.
        if self.is_fsdp_enabled:
            model.load_state_dict(gather_state_dict(self.loop.step.module))
        try:
            with torch.compiler.set_stance("force_eager") if self.loop.settings.compile_layers else nullcontext():
                yield
        finally:
            if self.is_fsdp_enabled:
                model.to("cpu")

    # Trainer's documented hooks

    def get_train_dataloader(self) -> StepLoader:
        assert self.loop is not None
        return self.loop.loader

    def get_total_train_batch_size(self, args: MapvlTrainingArguments) -> int:
        return args.examples_per_step

    def get_batch_samples(self, batches: Iterator[GlobalBatch], *_: Any) -> tuple[list[dict[str, GlobalBatch]], None]:
        """To `Trainer`, all micro-batches of a step are one batch."""
        return [{"global_batch": next(batches)}], None

    def training_step(self, _: nn.Module, inputs: dict[str, GlobalBatch], *__: Any) -> Tensor:
        assert self.loop is not None
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        loop, batch, settings = self.loop, inputs["global_batch"], self.loop.settings
        losses = loop.compute_gradient(batch, self.state.global_step)
        if loop.settings != settings:
            self.args.per_device_train_batch_size = loop.settings.micro_batch_size
            self.run_description |= loop.describe_settings()
            if self.args.should_save:
                resuming.update_marker(Path(self.args.output_dir), loop.describe_settings())
        model_flops = loop.profile.model_flops * batch.num_examples
        flops = self.floating_point_ops(inputs) * self.args.world_size
        self.meter.record_step(losses, batch.num_examples, model_flops, flops, loop.loader.wait_seconds)
        return losses["loss"].nan_to_num(0, 0, 0) if losses else torch.zeros((), device=self.args.device)

    def floating_point_ops(self, inputs: dict[str, GlobalBatch]) -> float:
        """Returns one process's FLOPs in a step, including the additional forward pass of gradient caching."""
        assert self.loop is not None
        batch, profile = inputs["global_batch"], self.loop.profile
        flops = profile.model_flops + profile.embedding_flops * self.loop.step.needs_embedding_pass(batch)
        return flops * batch.num_examples / self.args.world_size

    @property
    def workload(self) -> Workload:
        """The examples, FLOPs and seconds of the current or last call of `train()`."""
        return self.meter.workload

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds each loss term and the speed since the last log, and to the final log the speed of the whole run."""
        if "learning_rate" in logs:  # `Trainer` logs that of the first parameter group.
            logs["learning_rate"] /= self.first_group_lr_scale
        if "loss" in logs:
            logs |= self.meter.finish_interval()
        elif "train_runtime" in logs:
            logs |= self.workload.compute_rates(Workload(), self.args.world_size)
        epoch, self.state.epoch = self.state.epoch, None if self.args.streaming else self.state.epoch
        super().log(logs, start_time)  # It logs `state.epoch` unless that is `None`, and a stream has no epochs.
        self.state.epoch = epoch

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            chosen = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            groups = self.build_optimizer_groups()
            group_rate, peak_rate = groups[0]["lr"], self.args.learning_rate
            self.first_group_lr_scale = group_rate / peak_rate if group_rate and peak_rate else 1.0
            self.optimizer = chosen[0](groups, **chosen[1])
        return self.optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_fsdp_enabled:  # Accelerate has just matched the parameters by address, which empty shards share.
            for group, expected in zip(self.optimizer.param_groups, self.build_optimizer_groups(), strict=True):
                group["params"] = expected["params"]
        return super().create_scheduler(*args, **kwargs)

    def build_optimizer_groups(self) -> list[dict[str, Any]]:
        if not (self.loop and self.is_fsdp_enabled):
            return build_optimizer_groups(self.trained_model.model, self.args, is_sharded=False)
        # A sharded optimizer state loads only if it has an entry for every parameter, and unused ones never get one.
        return build_optimizer_groups(
            self.loop.step.module.model, self.args, True, self.loop.unused_parameters.values()
        )

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Saves the model, its processor and its card, by default in `args.output_dir`. Every process must call it."""
        directory = Path(output_dir or self.args.output_dir)
        with self.full_model_context():
            if self.args.should_save and _internal_call:  # `_save_checkpoint` stages a step's files itself.
                model, adapter_files = self.trained_model.export()
                write_checkpoint_files(directory, model, self.trained_model.processor, adapter_files)
            elif self.args.should_save:
                self.final_checkpoint.save(directory)

    def push_to_hub(self) -> str | None:
        """Publishes the checkpoint that `train()` left, as `args.push_to_hub` does. Returns its URL on rank 0."""
        if not self.run_result:
            raise UsageError("there is no final checkpoint to publish; call train() first")
        directory = Path(self.args.output_dir)
        return self.final_checkpoint.publish(directory, check_destination(self.args)) if self.args.should_save else None

    # Trainer's private methods. It has no hook that makes its checkpoints atomic or changes how they are loaded.

    def _get_output_dir(self, trial: Any) -> str:
        """`Trainer` deletes any `checkpoint-N` in this directory, so it gets only the staging directory."""
        return str(Path(self.args.output_dir, STAGING_NAME))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Installs the step's directory once every process has written its files."""
        with stage_step_checkpoint(self.args, self.state, self.run_description, self.best_step):
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
        self.accelerator.wait_for_everyone()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """`Trainer` would silently skip the weights whose names on disk differ from those in memory."""
        if not self.is_fsdp_enabled:  # `run_loop` loaded them before sharding.
            self.trained_model.load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self.trained_model.load_weights(self.state.best_model_checkpoint)


def count_images(examples: Sequence[Example]) -> int:
    return len(get_unique_media(examples))
