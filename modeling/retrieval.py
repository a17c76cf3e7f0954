"""What MAP and UniVL share: two towers whose embeddings are compared, and fusion that scores pairs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .calibration import DEFAULT_COVERAGE, CalibratedPredictionOutput, calibrate_logits
from .configuration_base import RetrievalConfig
from .forward_options import with_forward_options
from .gaussian import Gaussian
from .losses import contrastive_loss
from .outputs import ContrastiveEmbeddings, FeaturesOutput, LossTerm, LossTerms, MatchOutput, RetrievalOutput
from .pair_sampling import build_default_pairs, concatenate_texts, infer_positive_pair_mask
from .pde import clamp_straight_through
from .pretrained import MapvlPreTrainedModel
from .towers import move_padding_right

TEMPERATURE_RANGE = (0.001, 0.5)

# The source of MAP's samples: a row of integer keys for each item, a generator, or by default fixed noise in
# evaluation mode and the global generator in training mode.
Noise = Tensor | torch.Generator | None
# For `images` and `texts`: the corrupted versions of some examples as that tower's inputs, and their `indices` in the
# batch. An index of -1 marks padding.
CorruptedInputs = dict[str, dict[str, Tensor]]


class EncodedBatch(NamedTuple):
    """A batch after the towers, in which image i belongs with text i. Further texts serve only as negatives."""

    image: Tensor  # (images, tokens, size)
    text: Tensor  # (texts, length, hidden_size), padded on the right
    attention_mask: Tensor  # (texts, length)
    mlm_inputs: Any = None  # in pre-training, what the model's masked language modeling takes as input


class Temperature(nn.Module):
    """Divides scores by the learned tau of Eq. 6, clamped to a range that always contains `initial`."""

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.initial = initial
        minimum, maximum = TEMPERATURE_RANGE
        self.log_range = math.log(min(minimum, initial / 2)), math.log(max(maximum, 2 * initial))
        self.log_value = nn.Parameter(torch.tensor(math.log(initial)))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.log_value, math.log(self.initial))

    def forward(self, scores: Tensor) -> Tensor:
        return scores / clamp_straight_through(self.log_value.to(scores.dtype), *self.log_range).exp()


class RetrievalPreTrainedModel(MapvlPreTrainedModel):
    """The base of every MAP and UniVL class.

    The pre-training and retrieval classes compute their loss in four public stages: `encode_batch`,
    `get_contrastive_embeds`, `compute_contrastive_losses` and `compute_fusion_losses`. Only the third involves the
    whole batch, so a trainer can run the others on micro-batches.
    """

    config: RetrievalConfig

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Temperature):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    @torch.no_grad()
    def clamp_parameters(self) -> None:
        temperature = self.base_model.temperature
        temperature.log_value.clamp_(*temperature.log_range)

    def retrieve(
        self, image_embeds: Tensor, text_embeds: Tensor, queries: str = "text", coverage: float = DEFAULT_COVERAGE
    ) -> CalibratedPredictionOutput:
        """Finds the best image for each text, or the best text for each image.

        Args:
            image_embeds, text_embeds: each side's `pooler_output`.
            queries: `text` or `image`.
            coverage: the probability with which a prediction set should contain the match.

        Returns:
            The best candidate for each query, with a confidence and a prediction set if the model is calibrated.

        Example:
            >>> output = model(**processor(images=images, text=["a dog"], return_tensors="pt"))
            >>> model.retrieve(output.image_embeds, output.text_embeds).best
        """
        if queries not in ("text", "image"):
            raise ValueError(f"queries must be 'text' or 'image', not {queries!r}")
        logits = self.base_model.compute_similarity(image_embeds, text_embeds)
        logits, query_embeds = (logits.T, text_embeds) if queries == "text" else (logits, image_embeds)
        mean_log_std = self.get_gaussian(query_embeds).mean_log_std if self.config.has_pde else None
        return calibrate_logits(logits, mean_log_std, self.get_calibration(f"{queries}_queries"), coverage)

    def get_gaussian(self, embeds: Tensor) -> Gaussian:
        """Returns the Gaussians in the `pooler_output` of a MAP."""
        return Gaussian.from_coordinates(embeds[..., : 2 * self.config.hidden_size])

    def encode_batch(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> EncodedBatch:
        """Runs both towers."""
        image = self.base_model.embed_image(pixel_values, image_states)
        return EncodedBatch(image, *self.base_model.embed_text(input_ids, attention_mask, text_states, inputs_embeds))

    def append_texts(self, batch: EncodedBatch, **text_inputs: Tensor) -> EncodedBatch:
        """Returns `batch` with further negative texts, given as `input_ids`, `attention_mask` and `text_states`."""
        text, mask = concatenate_texts((batch.text, batch.attention_mask), self.base_model.embed_text(**text_inputs))
        return EncodedBatch(batch.image, text, mask, batch.mlm_inputs)

    def get_contrastive_embeds(
        self, batch: EncodedBatch, corrupted_inputs: CorruptedInputs | None = None
    ) -> ContrastiveEmbeddings:
        """Returns the embeddings of the batch. `corrupted_inputs` is for MAP's ambiguity loss."""
        model = self.base_model
        return ContrastiveEmbeddings(
            model.project_image_features(batch.image).pooler_output,
            model.project_text_features(batch.text, batch.attention_mask).pooler_output,
        )

    def compute_contrastive_losses(
        self, embeds: ContrastiveEmbeddings, positive_pair_mask: Tensor
    ) -> tuple[Tensor, LossTerms]:
        """Returns the logits (images, texts) and the losses across a batch. Their one parameter is the temperature."""
        logits = self.base_model.compute_similarity(embeds.image_embeds, embeds.text_embeds)
        loss = contrastive_loss(logits, positive_pair_mask[:, : len(logits)])
        return logits, {"contrastive": LossTerm(loss, self.config.contrastive_weight)}

    def compute_fusion_losses(
        self, batch: EncodedBatch, pairs: Tensor, positive_pair_mask: Tensor, example_seeds: Tensor | None = None
    ) -> tuple[LossTerms, dict[str, Tensor]]:
        """Returns the losses that need fusion, and their logits by output field.

        Args:
            pairs: (..., 2), indices of an image and a text of `batch`.
            positive_pair_mask: (images, texts), true where the text describes the image.
            example_seeds: (texts,), from which MAP's noise is generated.
        """
        raise NotImplementedError(f"{type(self).__name__} is not a pre-training or retrieval class")

    def regularize_pair_gaussians(self, gaussians: list[Gaussian]) -> LossTerms:
        """Returns the loss terms of the Gaussians that `score_pairs` sampled."""
        return {}

    @property
    def has_contrastive_loss(self) -> bool:
        """Whether the loss includes `compute_contrastive_losses`."""
        return True

    def resolve_positive_pair_mask(
        self, batch: EncodedBatch, images: Tensor | None, input_ids: Tensor | None, attention_mask: Tensor | None
    ) -> Tensor:
        """Returns the default `positive_pair_mask`. `images` are the batch's pixel values or states."""
        if len(batch.image) != len(batch.text):
            raise ValueError(f"the loss needs one text for each image, not {len(batch.text)} for {len(batch.image)}")
        assert images is not None
        mask = batch.attention_mask if input_ids is None else self.get_attention_mask(input_ids, attention_mask)
        return infer_positive_pair_mask(images, input_ids, mask)


class RetrievalModel(RetrievalPreTrainedModel):
    """The base of `MapModel` and `UniVLModel`.

    Every method takes a modality either raw, or as the states that `encode_image` or `encode_text` returned.
    """

    task_name = "retrieval"
    image_tower: Any
    text_tower: Any
    temperature: Temperature

    def get_trainable_components(self) -> list[str]:
        return ["contrastive"]

    @with_forward_options
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        return_loss: bool = False,
    ) -> RetrievalOutput | FeaturesOutput:
        """Scores every image against every text, or returns the `pooler_output` of one modality alone.

        Args:
            return_loss: adds the contrastive loss, for a batch in which image i belongs with text i.

        Example:
            >>> inputs = processor(images=["cat.jpg"], text=["a cat", "a dog"], return_tensors="pt")
            >>> model(**inputs).logits_per_image.softmax(-1)
        """
        if input_ids is None and text_states is None and inputs_embeds is None:
            features = self.project_image_features(self.embed_image(pixel_values, image_states))
            return FeaturesOutput(pooler_output=features.pooler_output)
        if pixel_values is None and image_states is None:
            features = self.project_text_features(
                *self.embed_text(input_ids, attention_mask, text_states, inputs_embeds)
            )
            return FeaturesOutput(pooler_output=features.pooler_output)

        batch = self.encode_batch(input_ids, pixel_values, attention_mask, image_states, text_states, inputs_embeds)
        embeds = self.get_contrastive_embeds(batch)
        if not return_loss:
            return build_retrieval_output(self.compute_similarity(embeds.image_embeds, embeds.text_embeds), embeds)
        images = pixel_values if image_states is None else image_states
        positive_pair_mask = self.resolve_positive_pair_mask(batch, images, input_ids, attention_mask)
        logits = self.compute_similarity(embeds.image_embeds, embeds.text_embeds)
        terms = {"contrastive": LossTerm(contrastive_loss(logits, positive_pair_mask))}
        return build_retrieval_output(logits, embeds, **self.reduce_losses(terms))

    @with_forward_options
    def match(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        text_states: Tensor | None = None,
        pairs: Tensor | None = None,
        generator: torch.Generator | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> MatchOutput:
        """Scores pairs with the fusion layers.

        Args:
            pairs: (pairs, 2), an image index and a text index. By default image i is paired with text i, and a single
                image or text with each of the other side.
            generator: draws MAP's samples, in place of the fixed noise.

        Returns:
            For each pair, the `logits` of no match and match, and the `scores` that reranking uses.

        Example:
            >>> model.match(**inputs).logits.softmax(-1)[:, 1]
        """
        batch = self.encode_batch(input_ids, pixel_values, attention_mask, image_states, text_states, inputs_embeds)
        pairs = build_default_pairs(len(batch.image), len(batch.text), batch.image.device) if pairs is None else pairs
        output, _ = self.score_pairs(batch, pairs, generator)
        return MatchOutput(logits=output.logits.mean(0), scores=output.scores.mean(0))

    def encode_image(self, pixel_values: Tensor) -> Tensor:
        """Returns the image tower's states (batch_size, 1 + patches, size), to pass back in as `image_states`."""
        return self.image_tower(pixel_values)

    def encode_text(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        """Returns the text tower's states (batch_size, length, size), to pass back in as `text_states`."""
        raise NotImplementedError

    def embed_image(self, pixel_values: Tensor | None = None, image_states: Tensor | None = None) -> Tensor:
        """Returns the image tokens that the heads and fusion take as input."""
        return self.resolve_image_states(pixel_values, image_states)

    def resolve_image_states(self, pixel_values: Tensor | None, image_states: Tensor | None) -> Tensor:
        """Returns `image_states`, or else `encode_image(pixel_values)`."""
        if image_states is not None:
            return image_states
        if pixel_values is None:
            raise ValueError("pass pixel_values or image_states")
        return self.encode_image(pixel_values)

    def embed_text(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the text tokens that the heads and fusion take as input, padded on the right, and their mask."""
        mask = self.get_attention_mask(input_ids, attention_mask, inputs_embeds)
        if text_states is None:
            text_states = self.encode_text(input_ids, mask, inputs_embeds)
        return text_states, move_padding_right(mask, mask)

    def project_image_features(self, image: Tensor) -> Any:
        """`embed_image`'s tokens -> an output with `pooler_output`."""
        raise NotImplementedError

    def project_text_features(self, text: Tensor, attention_mask: Tensor) -> Any:
        """`embed_text`'s tokens -> an output with `pooler_output`."""
        raise NotImplementedError

    def get_image_features(self, pixel_values: Tensor | None = None, image_states: Tensor | None = None) -> Any:
        raise NotImplementedError

    def get_text_features(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, text_states: Tensor | None = None
    ) -> Any:
        raise NotImplementedError

    def average_text_embeds(self, text_embeds: Tensor) -> Tensor:
        """Merges the `pooler_output` of each class's prompts (classes, prompts, size) into one (classes, size).

        Example:
            >>> prompts = processor(text=["a cat", "a cat's face", "a dog", "a dog's face"], return_tensors="pt")
            >>> classes = model.average_text_embeds(model(**prompts).pooler_output.unflatten(0, (2, 2)))
            >>> model.retrieve(image_embeds, classes, queries="image").best
        """
        return nn.functional.normalize(text_embeds.mean(1), dim=-1)

    def compute_similarity(self, image_embeds: Tensor, text_embeds: Tensor) -> Tensor:
        """Returns the contrastive logits (images, texts), from each side's `pooler_output`."""
        raise NotImplementedError

    def score_pairs(
        self, batch: EncodedBatch, pairs: Tensor, noise: Noise = None
    ) -> tuple[MatchOutput, list[Gaussian]]:
        """Fuses `pairs` (..., 2). Returns outputs (1 + samples, ...), and the Gaussians that were sampled."""
        raise NotImplementedError

    def get_image_index_modules(self) -> list[nn.Module]:
        """Returns the modules whose weights identify a search index. Changing this list orphans existing indexes."""
        raise NotImplementedError


def build_retrieval_output(logits: Tensor, embeds: ContrastiveEmbeddings, **losses: Any) -> RetrievalOutput:
    return RetrievalOutput(
        logits_per_image=logits,
        logits_per_text=logits.T,
        image_embeds=embeds.image_embeds,
        text_embeds=embeds.text_embeds,
        **losses,
    )
