"""`Task`, the interface between a task and the trainer, the evaluator and the model factory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import MapvlConfig, MapvlPreTrainedModel
from mapvl.modeling.calibration import DEFAULT_COVERAGE, CalibrationParameters, get_coverage_index
from mapvl.processing import MapProcessor
from mapvl.processing.class_prompts import parse_hypothesis_templates
from mapvl.training.data.batch_encoder import Batch, BatchEncoder
from mapvl.training.data.collators import Collator, ExampleCollator, TargetEncoder
from mapvl.training.data.corrupted_inputs import get_corruption_probability
from mapvl.training.data.examples import Example, ExampleSchema, get_unique_media
from mapvl.training.data.masking import MaskingOptions
from mapvl.training.data.pair_sampler import PairSampler, PairSamplerFactory
from mapvl.training.data.sampler import shuffle_example_images
from mapvl.training.data.splits import DatasetSplits
from mapvl.training.evaluation.calibration import (
    MIN_CALIBRATION_RECORDS,
    PredictionRecords,
    compute_reliability_metrics,
)
from mapvl.training.utils.errors import UsageError, format_list

if TYPE_CHECKING:  # The arguments' module imports the registry, through the recipes.
    from mapvl.training.arguments import MapvlTrainingArguments

CPU_EVAL_BATCH_SIZE, ACCELERATOR_EVAL_BATCH_SIZE = 64, 256

Metrics = dict[str, float | str | None]


@dataclass(frozen=True)
class EvalOptions:
    """The options of prediction, calibration and metrics. `evaluate_model` documents those that it takes.

    Attributes:
        rerank: the number of candidates to rerank, by default `config.rerank_top_k`. `fit_calibration` takes it as
            the largest depth to consider.
        rerank_by_itm_only: makes `fit_calibration` keep that depth, and order the candidates by ITM alone.
    """

    batch_size: int | None = None
    rerank: int | None = None
    rerank_by_itm_only: bool = False
    closed_set: bool | None = None
    listed_answers: int | None = None
    extra_scores: Sequence[str] = ()
    num_captions: int = 1
    coverage: float = DEFAULT_COVERAGE
    hypothesis_template: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, value, minimum in (
            ("--per_device_eval_batch_size", self.batch_size, 1),
            ("--rerank", self.rerank, 0),
            ("--num_captions", self.num_captions, 1),
        ):
            if value is not None and value < minimum:
                raise UsageError(f"{name} must be at least {minimum}, not {value}")
        try:
            get_coverage_index(self.coverage)
            if self.hypothesis_template:
                parse_hypothesis_templates(self.hypothesis_template)
        except ValueError as error:
            raise UsageError(f"--{error}") from None

    def get_batch_size(self, device: torch.device) -> int:
        return self.batch_size or (CPU_EVAL_BATCH_SIZE if device.type == "cpu" else ACCELERATOR_EVAL_BATCH_SIZE)


@dataclass(frozen=True)
class EvaluationResult:
    """A task's own `task_metrics`, and the `records` of its predictions if their confidence can be evaluated."""

    task_metrics: Metrics
    records: PredictionRecords | None = None

    @property
    def metrics(self) -> Metrics:
        """The task's metrics, followed by those of the confidence."""
        return self.task_metrics | ({} if self.records is None else compute_reliability_metrics(self.records))


@dataclass(frozen=True)
class CalibrationResult:
    """The config values that are fitted after training.

    Attributes:
        calibration: the value of `config.calibration`.
        missing_reason: why `calibration` is `None`.
        rerank_top_k, rerank_weight: the config fields of these names, unless `rerank_top_k` is `None`.
    """

    calibration: dict[str, CalibrationParameters] | None = None
    missing_reason: str | None = None
    rerank_top_k: int | None = None
    rerank_weight: float | None = None

    def to_config_values(self) -> dict[str, Any]:
        """Returns the argument for `config.update`."""
        reranking = {"rerank_top_k": self.rerank_top_k, "rerank_weight": self.rerank_weight}
        return {"calibration": self.calibration} | ({} if self.rerank_top_k is None else reranking)


class SelectionScore(NamedTuple):
    """The score by which `--keep_best_step` compares steps. Higher is better."""

    value: float
    standard_error: float


class Task[ConfigT: MapvlConfig, ModelT: MapvlPreTrainedModel, PredictionsT](ABC):
    """A task's data schema, targets, predictions, calibration and metrics. Only `initialize_head` changes a model.

    The methods that take a `batch_encoder` and a model are collective over `batch_encoder.process_group`.

    Attributes:
        name: the value of `--task` and `config.task`, and the name of its section in a recipe.
        evaluated_components: the names in `config.trained_parts` of which evaluation needs at least one.
        head_component: the name in `config.trained_parts` of the head that only `model_class` has, if any.
        pair_sampler_class: for a task whose loss pairs an example's image with the texts of other examples.
        predicts_from_pairs: whether a prediction depends on which image each text belongs to.
        selection_metrics: the names in `compute_training_metrics` whose mean selects the best step.
    """

    name: str
    schema: ExampleSchema
    evaluated_components: tuple[str, ...]
    head_component: str | None = None
    pair_sampler_class: type[PairSampler] | None = None
    predicts_from_pairs = True
    selection_metrics: tuple[str, ...] = ("accuracy",)

    def __init__(self, model_class: type[ModelT]) -> None:
        self.model_class = model_class

    @property
    def model_type(self) -> str:
        return str(self.model_class.config_class.model_type)

    # Building the model

    def get_fixed_config_values(self) -> dict[str, Any]:
        """Returns the config fields that follow from the task."""
        return {}

    def get_config_values(self, examples: Sequence[Example], args: MapvlTrainingArguments) -> dict[str, Any]:
        """Returns the config fields that follow from the task and its training `examples`."""
        return self.get_fixed_config_values()

    def derive_config_values(self, config: ConfigT, processor: MapProcessor) -> dict[str, Any]:
        """Returns the config fields that follow from the other fields and the tokenizer."""
        return {}

    def initialize_head(self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example]) -> None:  # noqa: B027
        """Initializes the weights of the task's own head."""

    # Training

    def uses_text_states(self, config: ConfigT) -> bool:
        """Whether the text tower takes each text unchanged as input, so that its states can be cached."""
        return True

    @abstractmethod
    def build_target_encoder(
        self, config: ConfigT, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        """Returns the picklable function that builds a batch's labels, for the trainer and `MapvlDataCollator`."""

    def build_collator(
        self,
        config: ConfigT,
        batch_encoder: BatchEncoder,
        examples: Sequence[Example],
        args: MapvlTrainingArguments,
        static_shapes: bool = False,
    ) -> Collator:
        """Returns the picklable collator of training micro-batches. `ExampleCollator` describes `static_shapes`."""
        masking = MaskingOptions(args.mlm_probability, args.mlm_every, args.always_use_mask_token)
        has_pairs = self.pair_sampler_class is not None
        # A frozen tower gets the pixels that a feature cache would hold, so that `cache_features` changes nothing.
        fast_resize = args.streaming or "image_tower" not in args.freeze
        return ExampleCollator(
            replace(batch_encoder, fast_resize=fast_resize),
            self.build_target_encoder(config, batch_encoder.processor.tokenizer, masking, static_shapes),
            static_shapes,
            deduplicate_images=not has_pairs,
            corruption_probability=get_corruption_probability(config, args) if has_pairs else 0.0,
        )

    def build_pair_sampler_factory(
        self,
        config: ConfigT,
        batch_encoder: BatchEncoder,
        examples: Sequence[Example],
        args: MapvlTrainingArguments,
        static_shapes: bool = False,
    ) -> PairSamplerFactory | None:
        """Returns the function that creates each step's `PairSampler`, if the task has a `pair_sampler_class`."""
        return None

    def has_target(self, config: ConfigT, example: Example) -> bool:
        """Whether the collator can label `example`, which may come from an evaluation split."""
        return True

    def count_target_tokens(self, config: ConfigT, batch: Batch) -> int:
        """Returns the number of tokens in a collated `batch` that the `LossCount.TOKENS` terms are a mean over."""
        return 0

    # Evaluation

    def check_usable(self, config: ConfigT, source: str) -> None:
        """Raises `UsageError` unless the checkpoint `source` is trained for this task."""
        if config.trained_parts is not None and not set(self.evaluated_components) & set(config.trained_parts):
            raise UsageError(
                f"{source} is not trained for {self.name}; its trained parts are {format_list(config.trained_parts)}"
            )

    def get_optional_eval_options(self, config: ConfigT) -> set[str]:
        """Returns the names of the options in `check_options_apply` that this task takes."""
        return set()

    @abstractmethod
    def predict(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> PredictionsT:
        """Runs `model`, which is in evaluation mode, on `examples`."""

    @abstractmethod
    def compute_metrics(
        self, model: ModelT, predictions: PredictionsT, examples: Sequence[Example], options: EvalOptions
    ) -> EvaluationResult:
        """Compares `predictions` with `examples`. The metrics are the number of `examples`, and percentages."""

    def fit_calibration(
        self, model: ModelT, batch_encoder: BatchEncoder, splits: DatasetSplits, options: EvalOptions
    ) -> CalibrationResult:
        """Fits the confidence of `model` on the held-out splits."""
        return CalibrationResult(missing_reason=f"the task {self.name} has none")

    def format_predictions(self, predictions: PredictionsT, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Returns the rows of the JSON file `--predictions`, for a task that has that option."""
        raise NotImplementedError

    def get_default_predictions_path(self, examples: Sequence[Example]) -> Path | None:
        """Returns the file that receives the predictions if `--predictions` is not given."""
        return None

    def evaluate(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> Metrics:
        """Runs `predict` and `compute_metrics`."""
        predictions = self.predict(model, batch_encoder, examples, options)
        return self.compute_metrics(model, predictions, examples, options).metrics

    def compute_training_metrics(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> Metrics:
        """Returns the metrics that are logged during training."""
        return self.evaluate(model, batch_encoder, examples, options)

    def compute_selection_score(self, metrics: Metrics) -> SelectionScore | None:
        """Returns the mean of those `selection_metrics` that have a value in `metrics`, if any has."""
        if not (
            values := [float(value) for name in self.selection_metrics if (value := metrics.get(name)) is not None]
        ):
            return None
        score, example_count = fmean(values), float(metrics.get("examples") or 1)
        return SelectionScore(score, self.estimate_score_std(score) / math.sqrt(example_count))

    def estimate_score_std(self, score: float) -> float:
        """Returns the standard deviation of one example's score, if the mean is `score`. By default it is 0 or 100."""
        return math.sqrt(max(0, score * (100 - score)))

    def evaluate_with_shuffled_baseline(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> tuple[Metrics, Metrics]:
        """Returns the metrics of a finished model on `examples`, and on the same examples with shuffled images."""
        if not examples:
            return {}, {}
        predictions = self.predict(model, batch_encoder, examples, options)
        metrics = self.compute_metrics(model, predictions, examples, options).metrics
        if len(get_unique_media(examples)) < 2:
            return metrics, {}
        shuffled_examples = shuffle_example_images(examples)
        if self.predicts_from_pairs:
            predictions = self.predict(model, batch_encoder, shuffled_examples, options)
        return metrics, self.compute_metrics(model, predictions, shuffled_examples, options).metrics


type AnyTask = Task[Any, Any, Any]


def describe_small_calibration_split(splits: DatasetSplits) -> str:
    """Returns the `missing_reason` for a calibration split that is too small."""
    return (
        f"the calibration split has {len(splits.calibration)} rows of {len(get_unique_media(splits.calibration))} "
        f"images, and a fit needs {MIN_CALIBRATION_RECORDS} labeled rows ({MIN_CALIBRATION_RECORDS} images for "
        f"captions). Use more data, or a --calibration_share above {splits.holdout_ratios.calibration:g}; a run from "
        "--model cannot exceed that checkpoint's"
    )
