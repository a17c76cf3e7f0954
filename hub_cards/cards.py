"""Renders a checkpoint's model card from the templates in this directory."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata, resources
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import PreTrainedConfig

# The line of a card's code that names the checkpoint. Publishing replaces whatever matches the pattern.
LOCAL_CHECKPOINT_LINE = 'checkpoint = "."  # this directory, or a Hub ID'
LOCAL_CHECKPOINT_PATTERN = re.compile(r'^checkpoint = "\."  # this .*$', re.MULTILINE)
# The Hub rejects a card whose `model-index` has any other `dataset.type`.
DATASET_TYPE_PATTERN = r"(?:[\w-]+/)?[\w.-]+"
# The Hub's `pipeline_tag` for each built-in task. A card for another task has none.
PIPELINE_TAGS = {
    **dict.fromkeys(("pretraining", "retrieval"), "zero-shot-image-classification"),
    **dict.fromkeys(("vqa", "entailment", "reasoning"), "visual-question-answering"),
    "classification": "image-classification",
    "caption": "image-to-text",
}
# The licenses that the towers' own cards state.
LICENSES = {
    "FacebookAI/roberta-base": "MIT",
    **dict.fromkeys(
        (
            *("facebook/dinov2-small", "google/siglip-base-patch16-224", "google/vit-base-patch16-224"),
            "google/siglip2-base-patch16-224",
            *("google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"),
            *("microsoft/swin-tiny-patch4-window7-224", "microsoft/swin-base-patch4-window7-224"),
        ),
        "Apache 2.0",
    ),
}


@dataclass
class TrainingSummary:
    """What a card reports about training. A converted checkpoint has a `source`, and no datasets or settings."""

    recipe: str
    datasets: Sequence[str] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    metrics: Mapping[str, object] = field(default_factory=dict)
    shuffled_image_metrics: Mapping[str, object] = field(default_factory=dict)
    source: str | None = None


@dataclass(frozen=True)
class WidgetExample:
    """An example on a card: `files` in the checkpoint, their `texts`, and the pipeline's `answers`, if any."""

    files: Sequence[str]
    texts: Sequence[str]
    answers: Sequence[Mapping[str, Any]]

    def to_widget(self, pipeline_tag: str | None) -> dict[str, Any]:
        """Returns an entry in the Hub's widget schema. Only mapvl's demo uses the extra key `second_src`."""
        entry: dict[str, Any] = {"example_title": self.files[0], "src": self.files[0]}
        if pipeline_tag == "zero-shot-image-classification" or len(self.texts) > 1:
            entry["candidate_labels"] = ", ".join(collapse_to_one_line(text).replace(",", "") for text in self.texts)
        elif self.texts:
            entry["text"] = collapse_to_one_line(self.texts[0])
        if len(self.files) > 1:
            entry["second_src"] = self.files[1]
        if "generated_text" in self.answers[0]:
            return entry | {"output": {"text": self.answers[0]["generated_text"]}}
        output = [{"label": get_answer_text(answer), "score": round(answer["score"], 4)} for answer in self.answers]
        return entry | {"output": output}


def get_answer_text(answer: Mapping[str, Any]) -> str:
    """Returns the label, answer or caption, which is the first value in a pipeline's answer."""
    return collapse_to_one_line(next(iter(answer.values())))


def build_model_card(config: PreTrainedConfig, summary: TrainingSummary, examples: Sequence[WidgetExample] = ()) -> str:
    """Returns the content of a checkpoint's `README.md`.

    Args:
        config: the checkpoint's config. Its `task` may be any name, such as one that a user registered.
        examples: the card's code runs the first. Without any, the code only loads the model and the processor.
    """
    pipeline_tag = "video-text-to-text" if config.model_type == "swinpde" else PIPELINE_TAGS.get(config.task)
    task = slugify(config.task or "")
    metrics = {name: value for name, value in summary.metrics.items() if name != "examples" and value is not None}
    dataset_name = collapse_to_one_line(" + ".join(summary.datasets))
    answered_examples = [example for example in examples if example.answers]
    eval_results = [
        EvalResult(
            task_type=pipeline_tag or task,
            task_name=task,
            dataset_type=get_dataset_type(dataset_name),
            dataset_name=dataset_name,
            dataset_split="validation",
            metric_type=name,
            metric_value=value,
        )
        for name, value in metrics.items()
    ]
    card_data = ModelCardData(
        library_name="transformers",
        pipeline_tag=pipeline_tag,
        base_model=config.base_models or None,
        base_model_relation="finetune" if config.base_models else None,  # The Hub shows several as a merge otherwise.
        tags=["mapvl", config.model_type, "vision-language", task],
        model_name=f"{config.model_type}-{task}" if eval_results else None,
        eval_results=eval_results or None,
        widget=[example.to_widget(pipeline_tag) for example in answered_examples] or None,
    )
    card = ModelCard.from_template(
        card_data,
        template_str=read_template(config.model_type),
        config=config,
        task=task,
        trained_components=config.trained_parts or [],
        summary=summary,
        metrics=metrics,
        code_example=examples[0] if examples else None,
        answered_examples=answered_examples,
        local_checkpoint_line=LOCAL_CHECKPOINT_LINE,
        licenses=LICENSES,
        transformers_version=metadata.version("transformers"),
        format_code_span=format_code_span,
        format_python_literal=format_python_literal,
        get_answer_text=get_answer_text,
    )
    return str(card)


def get_dataset_type(name: str) -> str:
    """Returns a valid `dataset.type`: the Hub ID in `name` without its subset or revision, or a slug of `name`."""
    match = re.fullmatch(rf"({DATASET_TYPE_PATTERN})(?:[:@]\S*)?", name, re.ASCII)
    return match[1] if match else slugify(name)


def slugify(name: str) -> str:
    return "-".join(re.findall(r"[\w.]+", name, re.ASCII)) or "custom"


def read_template(name: str) -> str:
    """Returns a template with its `include` tags expanded, because `ModelCard.from_template` has no loader."""
    template = (resources.files(__package__) / f"{name}.md").read_text(encoding="utf-8")
    return re.sub(r"\{% include \"(\w+)\" %\}\n", lambda match: read_template(match[1]), template)


def format_code_span(text: str) -> str:
    """Formats a user's text as a Markdown code span, in which no character is markup."""
    text = collapse_to_one_line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def collapse_to_one_line(text: str) -> str:
    return " ".join(text.split())


def format_python_literal(value: str | Sequence[str]) -> str:
    """Formats a user's text as a one-line Python literal with no backtick, which could close a code block."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\x60")
