"""The stages after the last optimizer step: save, fit the calibration, evaluate, write the card and publish."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from mapvl.hub_cards import TrainingSummary
from mapvl.hub_cards.publishing import Destination, stage_checkpoint
from mapvl.modeling import MapPreTrainedModel, RetrievalConfig
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import Example
from mapvl.training.data.splits import DatasetSplits
from mapvl.training.data.streaming import ROWS_WITH_CONTENT
from mapvl.training.engine import resuming
from mapvl.training.engine.model_card_examples import save_with_card
from mapvl.training.engine.model_setup import TrainedModel
from mapvl.training.engine.run_evaluator import RunEvaluator
from mapvl.training.evaluation.neighbor_banks import fit_neighbor_banks

logger = logging.getLogger("mapvl")

CARD_SETTINGS = (
    *("max_steps", "examples_per_step", "learning_rate", "tower_lr_scale", "fusion_lr_scale", "pde_lr_scale"),
    *("head_lr_scale", "warmup_steps", "weight_decay", "freeze", "augment", "mixed_precision", "seed"),
)
LORA_CARD_SETTINGS = ("lora_rank", "lora_learning_rate")


@dataclass(frozen=True)
class FinalCheckpoint:
    """A model, and what its card says about it.

    Attributes:
        card_examples: the rows from which the card takes `num_card_examples` examples.
        extra_files: further files, by name.
        save_adapter: whether the model's adapters are also saved alone.
    """

    trained_model: TrainedModel
    summary: TrainingSummary
    save_adapter: bool = False
    card_examples: Sequence[Example] = ()
    num_card_examples: int = 1
    extra_files: Mapping[str, bytes] = field(default_factory=dict)

    def save(self, directory: Path) -> None:
        model, adapter_files = self.trained_model.export()
        processor, files = (
            self.trained_model.processor,
            (adapter_files if self.save_adapter else {}) | dict(self.extra_files),
        )
        save_with_card(directory, model, processor, self.summary, self.card_examples, self.num_card_examples, files)

    def publish(self, directory: Path, destination: Destination) -> str:
        """Uploads the checkpoint that was saved in `directory`, and returns its URL."""
        model, _ = self.trained_model.export()
        with stage_checkpoint(model, self.trained_model.processor, directory, destination.repo_id) as files:
            return destination.upload(files)


def finalize_run(
    checkpoint: FinalCheckpoint,
    evaluator: RunEvaluator,
    batch_encoder: BatchEncoder,
    splits: DatasetSplits,
    state: TrainerState,
) -> FinalCheckpoint:
    """Saves the model, calibrates and evaluates it, and saves it again with the results. Every process must call it."""
    args, task, model, options = evaluator.args, evaluator.task, evaluator.model, evaluator.options
    directory, summary = Path(args.output_dir), checkpoint.summary
    if isinstance(model.config, RetrievalConfig):  # Reranking is off until calibration has chosen its depth.
        options, model.config.rerank_top_k = replace(options, rerank=model.config.rerank_top_k), 0
    if state.best_global_step and (args.keep_best_step or args.load_best_model_at_end):
        summary = replace(summary, settings={**summary.settings, "best_global_step": state.best_global_step})
    state_json = json.dumps(asdict(state), indent=2, sort_keys=True).encode()
    checkpoint = replace(checkpoint, summary=summary, extra_files={TRAINER_STATE_NAME: state_json})
    if args.should_save:  # An unreadable validation image must not cost the trained weights.
        resuming.mark_final_save_started(directory)
        checkpoint.save(directory)

    with evaluator.inference_context():
        if isinstance(model, MapPreTrainedModel) and model.config.neighbor_weight and model.is_trained("contrastive"):
            batch_size, row_count = options.get_batch_size(model.device), args.max_steps * args.examples_per_step
            banks = fit_neighbor_banks(model.base_model, batch_encoder, splits, batch_size, row_count)
            model.base_model.set_neighbor_banks(banks)
        result = task.fit_calibration(model, batch_encoder, splits, options)
        model.config.update(result.to_config_values())
        metrics, shuffled_metrics = task.evaluate_with_shuffled_baseline(
            model, batch_encoder, splits.validation, evaluator.options
        )
    if reason := result.missing_reason:
        logger.warning(f"the checkpoint has no calibration, so it gives no confidence or prediction set: {reason}")
    checkpoint = replace(
        checkpoint,
        summary=replace(summary, metrics=metrics, shuffled_image_metrics=shuffled_metrics),
        card_examples=(splits.validation or splits.train[:ROWS_WITH_CONTENT]) if args.card_examples else (),
        num_card_examples=args.card_examples or 1,
    )
    if args.should_save:
        checkpoint.save(directory)
    evaluator.accelerator.wait_for_everyone()
    return checkpoint


def build_training_summary(
    recipe_name: str, dataset_names: Sequence[str], args: MapvlTrainingArguments
) -> TrainingSummary:
    settings = {name: getattr(args, name) for name in (*CARD_SETTINGS, *(LORA_CARD_SETTINGS if args.lora_rank else ()))}
    return TrainingSummary(recipe_name, [get_public_dataset_name(name) for name in dataset_names], settings)


def get_public_dataset_name(dataset: str) -> str:
    """Returns the name for a card, which omits the directory of a local dataset."""
    path = Path(dataset).expanduser()
    return path.resolve().name if path.exists() else dataset


def check_destination(args: MapvlTrainingArguments) -> Destination:
    """Returns the Hub repository of the run, after checking the permission to write to it."""
    return Destination.check(args.hub_model_id or Path(args.output_dir).resolve().name, args.public, args.hub_token)
