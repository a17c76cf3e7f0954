"""UniVL's classification methods: a linear head (LC), a natural-language prompt (NLP) or a learned one (LCP)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import CalibratedGenerationOutput, UniVLConfig, UniVLForSequenceClassification, UniVLModel
from mapvl.modeling.gaussian import generate_keyed_uniform
from mapvl.modeling.layers import MaskedLMHead
from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.modeling.modeling_univl import pad_token_ids
from mapvl.processing import MapProcessor
from mapvl.training.data.batch_encoder import TOKENIZER_LOCK, Batch, BatchEncoder
from mapvl.training.data.collators import TargetEncoder
from mapvl.training.data.examples import Example
from mapvl.training.data.masking import MaskingOptions
from mapvl.training.data.sampler import DataRngStream, SeededExample
from mapvl.training.tasks.base import EvalOptions
from mapvl.training.tasks.classification import Classification, Entailment, ImageClassification, PredictFunction
from mapvl.training.tasks.vqa import QuestionAnswering
from mapvl.training.utils.errors import UsageError

TEXT_PLACEHOLDER = "{text}"
MAX_ANSWER_TOKENS = 24


def tokenize_answers(tokenizer: PreTrainedTokenizerBase, answers: Sequence[str]) -> list[list[int]]:
    """Returns each answer's token ids, followed by `[SEP]`. Underscores, as in `apple_pie`, become spaces."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "truncation": True}
    rows = tokenizer([answer.replace("_", " ") for answer in answers], max_length=MAX_ANSWER_TOKENS, **options)
    return [[*ids, tokenizer.sep_token_id] for ids in rows["input_ids"]]


@dataclass(frozen=True)
class AnswerTokenEncoder:
    """Labels each example with the tokens of one of its answers, chosen at random, padded to at least `min_length`."""

    tokenizer: PreTrainedTokenizerBase
    min_length: int = 0

    def __call__(self, seeded_examples: Sequence[SeededExample], batch: Batch) -> Batch:
        draws = generate_keyed_uniform(batch["example_seeds"][:, None], DataRngStream.ANSWER, 1)[:, 0].tolist()
        candidates = (seeded_example.example.answers for seeded_example in seeded_examples)
        answers = [row[int(draw * len(row))] for row, draw in zip(candidates, draws, strict=True)]
        with TOKENIZER_LOCK:
            labels = pad_token_ids(tokenize_answers(self.tokenizer, answers))
        return {"labels": F.pad(labels, (0, max(0, self.min_length - labels.shape[1])), value=IGNORE_INDEX)}


class Prompted(Classification[UniVLConfig, UniVLForSequenceClassification]):
    """Adds prompts to a classification task. With the method `lc`, it leaves that task unchanged.

    Attributes:
        template: the default of `config.template`.
        has_closed_label_set: whether every target is one of the labels. It is the default of `config.closed_set`.
    """

    template: str
    has_closed_label_set = True

    def derive_config_values(self, config: UniVLConfig, processor: MapProcessor) -> dict[str, Any]:
        method, tokenizer = config.method or ("nlp" if config.template else "lcp"), processor.tokenizer
        if config.template is not None and method != "nlp":
            raise UsageError(f"--template is for --method nlp, not {method}")
        closed_set = self.has_closed_label_set if config.closed_set is None else config.closed_set
        values: dict[str, Any] = {"method": method, "closed_set": closed_set}
        if method == "lc":
            return values
        if method == "nlp":
            values["template"] = config.template or self.template
            template_ids = self.tokenize_template(values["template"], tokenizer)
        else:
            prompt_ids = find_unused_tokens(tokenizer, config.prompt_length)
            values["first_prompt_id"] = prompt_ids[0]
            template_ids = [prompt_ids, []] if config.prompt_position == "begin" else [[], prompt_ids]
        reserved_length = 1 + sum(map(len, template_ids)) + 1 + MAX_ANSWER_TOKENS
        if reserved_length >= config.max_position_embeddings:
            raise UsageError(
                f"the prompt and an answer take {reserved_length} tokens, "
                f"which leaves none of the model's {config.max_position_embeddings} positions for the text"
            )
        label_token_ids = tokenize_answers(tokenizer, list(config.id2label.values()))
        return values | {"template_ids": template_ids, "label_token_ids": label_token_ids}

    def tokenize_template(self, template: str, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
        """Returns the token ids before the text, and those after it."""
        expected_count = self.template.count(TEXT_PLACEHOLDER)
        has_other_placeholder = re.search(r"\{\w*\}", template.replace(TEXT_PLACEHOLDER, ""))
        if template.count(TEXT_PLACEHOLDER) != expected_count or has_other_placeholder:
            expected = f"{TEXT_PLACEHOLDER} once and no other" if expected_count else "no"
            raise UsageError(
                f"--template {template!r} must contain {expected} placeholder, as {self.template!r} does; "
                "the answer follows it"
            )
        prefix, _, suffix = template.partition(TEXT_PLACEHOLDER)
        return tokenizer([prefix, suffix], add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def initialize_head(
        self, model: UniVLForSequenceClassification, batch_encoder: BatchEncoder, examples: Sequence[Example]
    ) -> None:
        super().initialize_head(model, batch_encoder, examples)
        base_model: UniVLModel = model.base_model
        if base_model.prompt is not None:
            base_model.prompt.reset_parameters()
        if model.classifier is not None and model.config.use_vocabulary_head:
            labels = list(model.config.id2label.values())
            label_token_ids = tokenize_answers(batch_encoder.processor.tokenizer, labels)
            for module in model.classifier.modules():  # PEFT may have wrapped the classifier and a copy of it.
                if isinstance(module, nn.Sequential):
                    copy_vocabulary_head(base_model.mlm_head, module, label_token_ids)

    def uses_text_states(self, config: UniVLConfig) -> bool:
        return config.num_text_layers > 0 and not config.template_ids  # Embeddings alone are not worth caching.

    def build_target_encoder(
        self, config: UniVLConfig, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        if not config.template_ids:
            return super().build_target_encoder(config, tokenizer, masking, static_shapes)
        label_length = max(map(len, config.label_token_ids or ()), default=0)
        max_length = label_length if self.has_closed_label_set else MAX_ANSWER_TOKENS + 1
        return AnswerTokenEncoder(tokenizer, max_length if static_shapes else 0)

    def count_target_tokens(self, config: UniVLConfig, batch: Batch) -> int:
        return int((batch["labels"] != IGNORE_INDEX).sum()) if config.template_ids else 0

    def get_optional_eval_options(self, config: UniVLConfig) -> set[str]:
        return super().get_optional_eval_options(config) | ({"closed_set"} if config.template_ids else set())

    def get_predict_function(
        self, model: UniVLForSequenceClassification, batch_encoder: BatchEncoder, options: EvalOptions
    ) -> PredictFunction:
        config, processor = model.config, batch_encoder.processor
        if not config.template_ids or (config.closed_set if options.closed_set is None else options.closed_set):
            return super().get_predict_function(model, batch_encoder, options)
        # A listed answer keeps its spelling. Of two with the same tokens, the first is the more frequent.
        labels = reversed(list(zip(config.label_token_ids or (), config.id2label.values(), strict=True)))
        label_by_text = {processor.decode(ids, skip_special_tokens=True): label for ids, label in labels}

        def generate_labels(batch: Batch) -> tuple[list[str], CalibratedGenerationOutput]:
            output = model.generate(**batch, output_confidence=True)
            with TOKENIZER_LOCK:
                texts = processor.batch_decode(output.sequences, skip_special_tokens=True)
            return [label_by_text.get(text, text) for text in texts], output

        return generate_labels


@torch.no_grad()
def copy_vocabulary_head(head: MaskedLMHead, classifier: nn.Sequential, label_token_ids: list[list[int]]) -> None:
    """Makes `classifier` score each label by the mean logit that `head` gives its tokens. Its last bias is kept."""
    transform, _, norm, output = classifier
    for target, source in ((transform, head.transform), (norm, head.norm)):
        target.load_state_dict({"weight": source.weight, "bias": source.bias})
    weight = torch.stack([head.decoder.weight[ids[:-1] or ids].mean(0) for ids in label_token_ids])  # Without [SEP].
    output.get_parameter("weight").copy_(weight - weight.mean(0))


def find_unused_tokens(tokenizer: PreTrainedTokenizerBase, count: int) -> list[int]:
    """Returns the ids of `count` consecutive tokens from `[unused0]`."""
    vocabulary = tokenizer.get_vocab()
    first_id, available_count = vocabulary.get("[unused0]"), 0
    while first_id is not None and vocabulary.get(f"[unused{available_count}]") == first_id + available_count:
        available_count += 1
    if count > available_count:
        raise UsageError(
            f"--prompt_length {count} is more than the tokenizer's {available_count} consecutive [unused] tokens"
        )
    return list(range(first_id, first_id + count))


class PromptedQuestionAnswering(Prompted, QuestionAnswering[UniVLConfig, UniVLForSequenceClassification]):
    template = f"{TEXT_PLACEHOLDER} Answer:"
    has_closed_label_set = False


class PromptedEntailment(Prompted, Entailment[UniVLConfig, UniVLForSequenceClassification]):
    template = f"{TEXT_PLACEHOLDER} Relationship:"


class PromptedImageClassification(Prompted, ImageClassification[UniVLConfig, UniVLForSequenceClassification]):
    template = "a photo of"

    def derive_config_values(self, config: UniVLConfig, processor: MapProcessor) -> dict[str, Any]:
        values = super().derive_config_values(config, processor)
        label_by_ids: dict[tuple[int, ...], str] = {}
        for ids, label in zip(values.get("label_token_ids", ()), config.id2label.values(), strict=False):
            if (other := label_by_ids.setdefault(tuple(ids), label)) != label:
                raise UsageError(
                    f"the classes {other!r} and {label!r} have the same tokens, so a prompt cannot distinguish them; "
                    "rename one, or pass --method lc"
                )
        return values
