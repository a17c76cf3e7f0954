"""The results that the models return."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from torch import Tensor
from transformers.utils import ModelOutput

LayerOutputs = tuple[Tensor, ...] | None


class LossCount(Enum):
    """The items that a loss is a mean over."""

    EXAMPLES = "examples"
    PAIRS = "pairs"  # the rows of `pairs`
    TOKENS = "tokens"  # the predicted tokens


@dataclass(frozen=True)
class LossTerm:
    """One term of a loss, which adds `weight * value` to it. `value` is a mean over the batch's `count`."""

    value: Tensor
    weight: float = 1.0
    count: LossCount = LossCount.EXAMPLES


LossTerms = dict[str, LossTerm]


class ContrastiveEmbeddings(NamedTuple):
    """What the losses across a batch take as input. Each tensor has one row per example.

    Attributes:
        image_embeds, text_embeds: each side's `pooler_output`.
        log_std_delta: (batch_size, 2), for MAP's ambiguity loss: how much corruption raised the mean log standard
            deviation of the image and of the text.
        is_corrupted: (batch_size, 2), 1.0 where that side has a corrupted version.
    """

    image_embeds: Tensor
    text_embeds: Tensor
    log_std_delta: Tensor | None = None
    is_corrupted: Tensor | None = None


@dataclass
class RecordedOutput(ModelOutput):
    """The fields that `output_hidden_states` and `output_attentions` add. They come last in a tuple.

    Hidden states are a stack's input and each layer's output. Attentions are (batch_size, num_heads, queries, keys).

    Attributes:
        hidden_states, attentions: of the text in fusion. If fusion did not run, those of the text tower, and if that
            did not run either, those of the image tower.
        cross_attentions: from the text to the image or video, in each fusion layer.
        text_hidden_states, text_attentions: of the text tower.
        image_hidden_states, image_attentions: of the image tower. Video Swin has hidden states for each stage, and
            attentions for each group of equally sized windows.
        fused_image_hidden_states, fused_image_attentions, image_cross_attentions: of MAP's image stream in fusion.
    """

    hidden_states: LayerOutputs = None
    attentions: LayerOutputs = None
    cross_attentions: LayerOutputs = None
    text_hidden_states: LayerOutputs = None
    text_attentions: LayerOutputs = None
    image_hidden_states: LayerOutputs = None
    image_attentions: LayerOutputs = None
    fused_image_hidden_states: LayerOutputs = None
    fused_image_attentions: LayerOutputs = None
    image_cross_attentions: LayerOutputs = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in RecordedOutput.__annotations__:
            if name in self:
                self.move_to_end(name)


@dataclass
class FeaturesOutput(RecordedOutput):
    """The embedding of each image or text, and for UniVL the tower's states."""

    last_hidden_state: Tensor | None = None
    pooler_output: Tensor = None  # type: ignore[assignment]


@dataclass
class GaussianOutput(RecordedOutput):
    mean: Tensor = None  # type: ignore[assignment]
    std: Tensor = None  # type: ignore[assignment]


@dataclass
class MatchOutput(RecordedOutput):
    """For each pair: the `logits` of no match and match, and the `scores` that retrieval ranks by."""

    logits: Tensor = None  # type: ignore[assignment]
    scores: Tensor = None  # type: ignore[assignment]


@dataclass
class RetrievalOutput(RecordedOutput):
    """`losses` holds the terms of `loss` before weighting, here and in the outputs below."""

    loss: Tensor | None = None
    logits_per_image: Tensor | None = None
    logits_per_text: Tensor | None = None
    image_embeds: Tensor | None = None
    text_embeds: Tensor | None = None
    losses: dict[str, Tensor] | None = None
    loss_terms: LossTerms | None = None


@dataclass
class PreTrainingOutput(RecordedOutput):
    """`itm_logits` has a row for each pair.

    `mlm_logits` has a row for each masked token, in order. Further rows follow where `max_targets` is larger than their
    number, and where shapes are static and it is not given, there is a row for every position.
    """

    loss: Tensor | None = None
    logits_per_image: Tensor | None = None
    itm_logits: Tensor | None = None
    mlm_logits: Tensor | None = None
    losses: dict[str, Tensor] | None = None
    loss_terms: LossTerms | None = None


@dataclass
class LogitsOutput(RecordedOutput):
    """Of a classifier or a captioner.

    Attributes:
        sample_logits: (num_samples, batch_size, num_labels), MAP's logits for each sample (Fig. 10).
        mean_log_std: (batch_size,), of the Gaussians that MAP's head took as input.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    sample_logits: Tensor | None = None
    mean_log_std: Tensor | None = None
    losses: dict[str, Tensor] | None = None
    loss_terms: LossTerms | None = None
