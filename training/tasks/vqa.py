"""Visual question answering (VQA), as classification over a list of answers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import MapvlConfig, RetrievalConfig
from mapvl.training.data.batch_encoder import Batch, BatchEncoder
from mapvl.training.data.collators import TargetEncoder
from mapvl.training.data.examples import Example, ExampleSchema
from mapvl.training.data.masking import MaskingOptions
from mapvl.training.data.sampler import SeededExample
from mapvl.training.evaluation.calibration import NO_CANDIDATE_INDEX
from mapvl.training.metrics import load_metric
from mapvl.training.metrics.vqa_accuracy import compute_consensus_accuracy, normalize_answer, score_answer
from mapvl.training.tasks.base import EvalOptions, EvaluationResult, Metrics
from mapvl.training.tasks.classification import Classification, Classifier, LabelPredictions, build_label_config
from mapvl.training.utils.errors import UsageError

if TYPE_CHECKING:
    from mapvl.training.arguments import MapvlTrainingArguments

DEFAULT_SUBMISSION_PATH = Path("vqa_submission.json")
ROWS_PER_BLOCK = 1024


def get_majority_answer(example: Example) -> str:
    return Counter(map(normalize_answer, example.answers)).most_common(1)[0][0]


def build_answer_list(examples: Sequence[Example], min_count: int, limit: int) -> list[str]:
    """Returns the most frequent majority answers. Those that normalize alike get their most frequent spelling."""
    counts: Counter[str] = Counter()
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        for answer in example.answers:
            spellings[normalize_answer(answer)][answer] += 1
        counts[get_majority_answer(example)] += 1
    frequent_answers = [answer for answer, count in counts.most_common(limit) if count >= min_count]
    return [spellings[answer].most_common(1)[0][0] for answer in frequent_answers]


class SoftTargetEncoder:
    """Labels each answer of `config.id2label` with the VQA accuracy that predicting it would get."""

    def __init__(self, config: MapvlConfig) -> None:
        self.num_labels = config.num_labels
        self.column_by_answer = {normalize_answer(answer): column for column, answer in config.id2label.items()}

    def __call__(self, seeded_examples: Sequence[SeededExample], batch: Batch) -> Batch:
        return {"labels": self.compute_scores([seeded_example.example for seeded_example in seeded_examples])}

    def compute_scores(self, examples: Sequence[Example]) -> Tensor:
        """Returns (examples, num_labels). An answer outside the list has no column."""
        scores = np.zeros((len(examples), self.num_labels), dtype=np.float32)
        for row, example in enumerate(examples):
            for answer, count in Counter(map(normalize_answer, example.answers)).items():
                if answer in self.column_by_answer:
                    scores[row, self.column_by_answer[answer]] = compute_consensus_accuracy(count, len(example.answers))
        return torch.from_numpy(scores)


class QuestionAnswering[ConfigT: RetrievalConfig, ModelT: Classifier](Classification[ConfigT, ModelT]):
    name = head_component = "vqa"
    evaluated_components = (name,)
    schema = ExampleSchema.QUESTION

    def get_config_values(self, examples: Sequence[Example], args: MapvlTrainingArguments) -> dict[str, Any]:
        if unlabeled := next((example for example in examples if not example.answers), None):
            raise UsageError(
                f"cannot train on questions without answers, such as {unlabeled.text!r} on {unlabeled.media_file.name}"
            )
        answers = build_answer_list(examples, args.min_answer_count, args.max_answers)
        if len(answers) < 2:
            raise UsageError(
                f"only {len(answers)} answer(s) occur --min_answer_count {args.min_answer_count} times; "
                "at least 2 are needed"
            )
        return build_label_config(answers)

    @torch.no_grad()
    def initialize_head(self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example]) -> None:
        """Also sets each bias to its answer's prior, which a short run would otherwise spend most of its steps on."""
        super().initialize_head(model, batch_encoder, examples)
        if not isinstance(model.classifier, torch.nn.Sequential):  # A prompt has no head.
            return
        encoder, totals = SoftTargetEncoder(model.config), torch.zeros(model.config.num_labels)
        for start in range(0, len(examples), ROWS_PER_BLOCK):
            totals += encoder.compute_scores(examples[start : start + ROWS_PER_BLOCK]).sum(0)
        model.classifier[-1].get_parameter("bias").copy_(torch.logit((totals + 1) / (len(examples) + 2)))

    def build_target_encoder(
        self, config: ConfigT, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        return SoftTargetEncoder(config)

    def has_target(self, config: ConfigT, example: Example) -> bool:
        return bool(example.answers)

    def get_optional_eval_options(self, config: ConfigT) -> set[str]:
        return super().get_optional_eval_options(config) | {"predictions"}

    def compute_metrics(
        self, model: ModelT, predictions: LabelPredictions, examples: Sequence[Example], options: EvalOptions
    ) -> EvaluationResult:
        """The accuracy is `None` for a split without answers."""
        if not all(example.answers for example in examples):
            return EvaluationResult({"examples": len(examples), "accuracy": None})
        pairs = list(zip(predictions.labels, examples, strict=True))
        metrics: Metrics = {"examples": len(examples), "accuracy": compute_vqa_accuracy(pairs)}
        if options.listed_answers:
            listed = set(map(normalize_answer, list(model.config.id2label.values())[: options.listed_answers]))
            for name, is_listed in (("listed", True), ("unlisted", False)):
                subset = [pair for pair in pairs if (get_majority_answer(pair[1]) in listed) == is_listed]
                metrics |= {f"{name}_examples": len(subset), f"{name}_accuracy": compute_vqa_accuracy(subset)}
        return EvaluationResult(metrics, predictions.records)

    def get_default_predictions_path(self, examples: Sequence[Example]) -> Path | None:
        """A split without answers can be scored only by the VQA server."""
        return None if all(example.answers for example in examples) else DEFAULT_SUBMISSION_PATH

    def format_predictions(self, predictions: LabelPredictions, examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [
            {"question_id": get_question_id(example, row), "answer": answer}
            for row, (example, answer) in enumerate(zip(examples, predictions.labels, strict=True))
        ]

    def evaluate_with_shuffled_baseline(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> tuple[Metrics, Metrics]:
        labeled_examples = [example for example in examples if example.answers]
        return super().evaluate_with_shuffled_baseline(model, batch_encoder, labeled_examples, options)

    def score_prediction(self, label: str, example: Example) -> float:
        return score_answer(label, list(example.answers)) if example.answers else 0.0

    def get_target_index_function(self, model: ModelT) -> Callable[[Example], int]:
        columns = SoftTargetEncoder(model.config).column_by_answer
        return lambda example: (
            columns.get(get_majority_answer(example), NO_CANDIDATE_INDEX) if example.answers else NO_CANDIDATE_INDEX
        )


def compute_vqa_accuracy(pairs: Sequence[tuple[str, Example]]) -> float | None:
    """Returns the accuracy of `pairs` of a predicted answer and its example, or `None` if there are none."""
    if not pairs:
        return None
    predictions, references = [answer for answer, _ in pairs], [list(example.answers) for _, example in pairs]
    return round(load_metric("vqa_accuracy").compute(predictions=predictions, references=references)["accuracy"], 2)


def get_question_id(example: Example, row: int) -> int | str:
    """Returns the id as the integer that the VQA server expects, if it is one. Without an id, it is `row`."""
    if example.id is None:
        return row
    return int(example.id) if str(example.id).isdecimal() and str(int(example.id)) == str(example.id) else example.id
