"""UniVL (Fig. 1): a visual encoder, a text encoder, and a multimodal encoder that both classifies and generates."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from .calibration import DEFAULT_COVERAGE, CalibratedPredictionOutput, calibrate_logits
from .compile_utils import allows_dynamic_shapes, deduplicate_indices, get_max_length, select_rows
from .configuration_univl import UniVLConfig
from .forward_options import get_recorder, pause_recording, with_forward_options
from .gaussian import Gaussian, multiply_without_autocast, upcast_to_float32
from .generation import GenerativePreTrainedModel, TextBatch, is_continuation
from .layers import LAYER_NORM_EPS, LearnedBias, MaskedLMHead
from .losses import (
    IGNORE_INDEX,
    answer_loss,
    compute_token_losses,
    itm_loss,
    masked_lm_loss,
    sampled_cross_entropy,
)
from .outputs import FeaturesOutput, LogitsOutput, LossCount, LossTerm, LossTerms, MatchOutput
from .pair_sampling import resolve_pair_indices
from .pretrained import ModuleGroups, ParameterGroup
from .retrieval import (
    EncodedBatch,
    Noise,
    RetrievalModel,
    RetrievalPreTrainedModel,
    Temperature,
)
from .retrieval_objectives import ForPreTraining, ForRetrieval
from .text_inputs import (
    PackedTextInputs,
    PackingIndex,
    build_pseudo_masked_inputs,
    build_text_inputs,
    compute_position_ids,
    select_targets,
)
from .text_transformer import TextEmbeddings, TextLayer, VisualKeyValueCache, run_text_layers
from .towers import ImageTower, mix_mean_into_summary, move_padding_right
from .typed_bases import GenerationBase

NUM_BEAMS = 5
LABELS_PER_PASS = 8


class TextEncoder(nn.Module):
    """Section 2.2."""

    def __init__(self, config: UniVLConfig) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        # What the output depends on, besides the weights.
        self.settings = {"hidden_size": config.hidden_size, "num_attention_heads": config.num_attention_heads}
        self.embeddings = TextEmbeddings(config)
        self.layers = nn.ModuleList(
            TextLayer(config, index, "text_attentions") for index in range(config.num_text_layers)
        )

    def forward(self, inputs: PackedTextInputs, offsets: Tensor | float = 0.0, cache: Cache | None = None) -> Tensor:
        return run_text_layers(self.layers, self.embeddings(inputs, offsets), inputs, cache)


class MultimodalEncoder(nn.Module):
    """Section 2.3. Every layer attends to the same image states, which the text never changes."""

    def __init__(self, config: UniVLConfig, image_hidden_size: int) -> None:
        super().__init__()
        indices = range(config.num_text_layers, config.num_hidden_layers)
        self.layers: Any = nn.ModuleList(TextLayer(config, index, "attentions", image_hidden_size) for index in indices)

    def forward(
        self,
        hidden_states: Tensor,
        inputs: PackedTextInputs,
        visual_cache: VisualKeyValueCache | None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Returns the final states of `inputs.outputs`, or without an image those of all tokens."""
        return run_text_layers(self.layers, hidden_states, inputs, cache, visual_cache)


class UniVLPreTrainedModel(GenerativePreTrainedModel, RetrievalPreTrainedModel):
    """The base of every UniVL class. Each holds all the weights that generation needs, so each has `generate`."""

    config: UniVLConfig
    base_model_prefix = "univl"
    auto_map = {
        "AutoConfig": "configuration_univl.UniVLConfig",
        "AutoModel": "modeling_univl.UniVLModel",
        "AutoModelForImageTextToText": "modeling_univl.UniVLForConditionalGeneration",
    }
    _keys_to_ignore_on_load_unexpected = [r"^classifier\."]

    def __init__(self, config: UniVLConfig) -> None:
        super().__init__(config)
        self.generation_config.num_beams = NUM_BEAMS
        self.components = ("contrastive", "matching", "masked_words", "generation")
        if config.template_ids and config.task:  # A prompt needs no head.
            self.components += (config.task,)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Also stores a generation length, without which Transformers' pipeline requests 256 tokens."""
        if self.generation_config.max_new_tokens is None and self.generation_config.max_length is None:
            self.generation_config.max_new_tokens = self.get_default_max_new_tokens()
        super().save_pretrained(*args, **kwargs)

    def get_task_modules(self) -> list[nn.Module]:
        return [] if self.base_model.prompt is None else [self.base_model.prompt]

    def freeze(self, names: Collection[str]) -> None:
        """Freezes the parameter groups `names`. A learned prompt always trains."""
        super().freeze(names)
        if self.base_model.prompt is not None:
            self.base_model.prompt.requires_grad_(True)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        image_index: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Generates a caption or an answer for each image.

        A checkpoint with a template inserts each text into it. Any other takes a text as the start of a caption.

        Args:
            image_index: (texts,), each text's image. By default they are taken in order.
            options: those of Transformers' `generate`, and `output_confidence`.

        Returns:
            Token ids: the answers alone, or whole captions. With `output_confidence`, a `CalibratedGenerationOutput`.

        Example:
            >>> ids = model.generate(**processor(images="cat.jpg", return_tensors="pt"))
            >>> processor.batch_decode(ids, skip_special_tokens=True)
        """
        config, model = self.config, self.base_model
        self.check_component_trained(config.task if config.template_ids and config.task else "generation")
        image = model.embed_image(pixel_values, image_states)
        image_indices, _, texts = self.pair_with_texts(image, image_index, input_ids, attention_mask, inputs_embeds)
        visual_cache = model.build_visual_kv_cache(image, image_indices)
        return self.generate_from_prompts(texts, visual_cache, generation_config, options, config.template_ids)


class UniVLModel(UniVLPreTrainedModel, RetrievalModel, GenerationBase):
    """UniVL without a linear task head: embeddings, their similarity, matching and generation."""

    _auto_class = "AutoModel"
    _tied_weights_keys = {"mlm_head.decoder.weight": "text_tower.embeddings.word_embeddings.weight"}

    def __init__(self, config: UniVLConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.image_tower = ImageTower(config.vision_config, config.image_grid)
        self.text_tower = TextEncoder(config)
        self.tower_dropout = nn.Dropout(config.tower_dropout)
        self.fusion = MultimodalEncoder(config, self.image_tower.hidden_size)
        self.image_head = nn.Linear(self.image_tower.hidden_size, config.projection_dim)
        self.text_head = nn.Linear(size, config.projection_dim)
        self.temperature = Temperature(config.initial_temperature)
        self.itm_head = nn.Linear(size, 2)
        self.mlm_head = MaskedLMHead(size, self.get_input_embeddings())
        # Added to the embeddings of the [unused] tokens. As a separate parameter, it trains while they are frozen.
        self.prompt = LearnedBias(config.prompt_length, size) if config.method == "lcp" else None
        self.post_init()

    def get_text_embeddings(self) -> TextEmbeddings:
        return self.text_tower.embeddings

    def get_module_groups(self) -> ModuleGroups:
        heads = [self.image_head, self.text_head, self.temperature, self.itm_head, self.mlm_head, self.prompt]
        return {
            ParameterGroup.IMAGE_TOWER: [self.image_tower],
            ParameterGroup.TEXT_TOWER: [self.text_tower],
            ParameterGroup.FUSION: [self.fusion],
            ParameterGroup.HEAD: heads,
        }

    def get_image_index_modules(self) -> list[nn.Module]:
        return [self.image_tower, self.image_head]

    # Each modality alone

    def encode_text(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        input_ids, mask, extra_embeddings = self.resolve_texts(input_ids, attention_mask, inputs_embeds)
        input_ids, mask = move_padding_right(input_ids, mask), move_padding_right(mask, mask)
        dynamic = allows_dynamic_shapes(mask, self.training)
        inputs = build_text_inputs(input_ids, mask, dynamic, extra_embeddings=extra_embeddings)
        return inputs.tokens.unpack(self.text_tower(inputs))

    @with_forward_options
    def get_image_features(
        self, pixel_values: Tensor | None = None, image_states: Tensor | None = None
    ) -> FeaturesOutput:
        """Returns a `pooler_output` of unit length, whose dot product with a text's ranks as the logits do."""
        return self.project_image_features(self.embed_image(pixel_values, image_states))

    @with_forward_options
    def get_text_features(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> FeaturesOutput:
        """Returns a `pooler_output` of unit length, whose dot product with an image's ranks as the logits do."""
        return self.project_text_features(*self.embed_text(input_ids, attention_mask, text_states, inputs_embeds))

    def project_image_features(self, image: Tensor) -> FeaturesOutput:
        return self.project_features(self.image_head, image, None, self.config.image_mean_share)

    def project_text_features(self, text: Tensor, attention_mask: Tensor) -> FeaturesOutput:
        """Without text-only layers, the fusion layers encode the text with no cross-attention, as BLIP's do for ITC."""
        if not self.config.num_text_layers:
            inputs = build_text_inputs(attention_mask, attention_mask, allows_dynamic_shapes(text, self.training))
            with pause_recording():
                text = inputs.tokens.unpack(self.fusion(inputs.tokens.pack(text), inputs, None))
        return self.project_features(self.text_head, text, attention_mask, self.config.text_mean_share)

    def project_features(
        self, head: nn.Module, states: Tensor, attention_mask: Tensor | None, mean_weight: float
    ) -> FeaturesOutput:
        self.check_component_trained("contrastive")
        summary = self.tower_dropout(mix_mean_into_summary(states, attention_mask, mean_weight)[:, 0])
        embeds = F.normalize(upcast_to_float32(head(summary)), dim=-1)
        return FeaturesOutput(last_hidden_state=states, pooler_output=embeds)

    def compute_similarity(self, image_embeds: Tensor, text_embeds: Tensor) -> Tensor:
        return self.temperature(multiply_without_autocast(image_embeds, text_embeds))

    # Both together

    def build_visual_kv_cache(self, image: Tensor, indices: Tensor | None = None) -> VisualKeyValueCache:
        """Returns the cache for texts whose images are the rows `indices` of `image`. An image is projected once."""
        dynamic = allows_dynamic_shapes(image, self.training)
        if indices is not None:
            rows, indices = deduplicate_indices(indices, len(image), dynamic)
            image = select_rows(image, rows)
        image = self.tower_dropout(image)
        cache = VisualKeyValueCache([layer.project_visual_states(image) for layer in self.fusion.layers])
        return cache.share_rows(indices, dynamic)

    def get_fused_cls_states(
        self, batch: EncodedBatch, text_indices: Tensor, visual_cache: VisualKeyValueCache
    ) -> Tensor:
        """Returns the multimodal `[CLS]` state (texts, hidden_size) of the texts `text_indices` of `batch`."""
        dynamic, mask = allows_dynamic_shapes(text_indices, self.training), batch.attention_mask[text_indices]
        mask = mask[:, : get_max_length(mask, dynamic and get_recorder() is None)]
        text = batch.text[:, : mask.shape[1]].index_select(0, text_indices)
        outputs = PackingIndex(mask[:, :1].bool(), None)
        inputs = build_text_inputs(mask, mask, dynamic, outputs=outputs)  # Ids are unused.
        return self.fusion(inputs.tokens.pack(text), inputs, visual_cache)

    def compute_itm_logits(self, cls_states: Tensor) -> Tensor:
        self.check_component_trained("matching")
        return self.itm_head(cls_states)

    def score_pairs(
        self, batch: EncodedBatch, pairs: Tensor, noise: Noise = None
    ) -> tuple[MatchOutput, list[Gaussian]]:
        """The score is the log-odds of a match. In `pairs` (images, candidates, 2), a row shares its image's keys."""
        visual_cache = self.build_visual_kv_cache(batch.image, pairs[:, 0, 0] if pairs.ndim == 3 else pairs[:, 0])
        cls_states = self.get_fused_cls_states(batch, pairs[..., 1].flatten(), visual_cache)
        logits = self.compute_itm_logits(cls_states).view(1, *pairs.shape)
        return MatchOutput(logits=logits, scores=logits[..., 1] - logits[..., 0]), []

    def compute_token_logits(
        self, inputs: PackedTextInputs, visual_cache: VisualKeyValueCache, cache: Cache | None = None
    ) -> Tensor:
        """Returns the logits (outputs, vocab_size) of `inputs.outputs`."""
        offsets: Tensor | float = 0.0
        if self.prompt is not None:
            indices = inputs.tokens.pack(inputs.input_ids) - self.config.first_prompt_id
            clamped = indices.clamp(0, self.config.prompt_length - 1)
            offsets = F.embedding(clamped, self.prompt()) * (indices == clamped)[:, None]
        return self.mlm_head(self.fusion(self.text_tower(inputs, offsets, cache), inputs, visual_cache, cache))


class MaskedTexts(NamedTuple):
    """The texts that have masked tokens, and the `labels` of `inputs.outputs`."""

    image_indices: Tensor
    inputs: PackedTextInputs
    labels: Tensor


class UniVLForPreTraining(UniVLPreTrainedModel, ForPreTraining, GenerationBase):
    """UniVL's pre-training objective (2.5): ITC, ITM and MLM. ITC and ITM never use the causal mask."""

    auto_map = UniVLPreTrainedModel.auto_map | {
        "AutoModelForZeroShotImageClassification": "modeling_univl.UniVLForRetrieval"
    }

    def __init__(self, config: UniVLConfig) -> None:
        super().__init__(config)
        self.univl = UniVLModel(config)
        self.post_init()

    def get_trainable_components(self) -> list[str]:
        trains_generation = self.config.mlm_weight and self.config.causal_share
        return super().get_trainable_components() + (["generation"] if trains_generation else [])

    def encode_batch(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        masked_input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        is_causal: Tensor | None = None,
        max_masked_texts: int | None = None,
        max_targets: int | None = None,
    ) -> EncodedBatch:
        """Runs both towers, and lays out the masked texts.

        With `config.pseudo_masks`, a causal text predicts every token after its first, whatever its `labels`.
        """
        batch = super().encode_batch(input_ids, pixel_values, attention_mask, image_states, text_states, inputs_embeds)
        if labels is None:
            return batch
        ids, mask, extra_embeddings = self.resolve_texts(input_ids, attention_mask, inputs_embeds)
        masked_ids = ids if masked_input_ids is None else masked_input_ids
        labels, length = labels.masked_fill(mask == 0, IGNORE_INDEX), ids.shape[1]
        has_pseudo_masks = self.config.pseudo_masks and is_causal is not None
        is_causal = torch.zeros_like(labels[:, 0], dtype=torch.bool) if is_causal is None else is_causal
        if has_pseudo_masks:  # Their labels follow those of the text's own positions.
            if input_ids is None:
                raise ValueError("causal texts with config.pseudo_masks are their own labels, so pass input_ids")
            causal_rows = is_causal[:, None]
            pseudo_labels = ids.masked_fill(~(is_continuation(mask) & causal_rows), IGNORE_INDEX)[:, 1:]
            labels = torch.cat([labels.masked_fill(causal_rows, IGNORE_INDEX), pseudo_labels], dim=1)
            masked_ids = torch.where(causal_rows, ids, masked_ids)
        if (indices := self.select_masked_texts(labels, max_masked_texts)) is None:
            return batch

        dynamic = allows_dynamic_shapes(labels, self.training)
        masked_ids, mask, labels, is_causal = (values[indices] for values in (masked_ids, mask, labels, is_causal))
        targets = select_targets(labels, dynamic, max_targets)
        if has_pseudo_masks:
            pseudo_masks = PackingIndex(labels[:, length:] != IGNORE_INDEX, None)
            inputs = build_pseudo_masked_inputs(
                masked_ids, mask, pseudo_masks, self.config.mask_token_id, dynamic, is_causal
            )
            inputs = inputs._replace(outputs=targets, output_start=0)
        else:
            inputs = build_text_inputs(masked_ids, mask, dynamic, is_causal, targets, 0, extra_embeddings)
        return EncodedBatch(*batch[:3], MaskedTexts(indices, inputs, targets.pack(labels)))

    def compute_fusion_losses(
        self, batch: EncodedBatch, pairs: Tensor, positive_pair_mask: Tensor, example_seeds: Tensor | None = None
    ) -> tuple[LossTerms, dict[str, Tensor]]:
        """ITM and MLM, which share the images' keys and values."""
        config, model, masked = self.config, self.univl, batch.mlm_inputs
        has_itm, dynamic = self.has_itm_loss and len(pairs) > 0, allows_dynamic_shapes(pairs, self.training)
        terms: LossTerms = {}
        outputs: dict[str, Tensor] = {}
        if not has_itm and masked is None:
            return terms, outputs
        visual_cache = model.build_visual_kv_cache(batch.image)

        if has_itm:
            cls_states = model.get_fused_cls_states(batch, pairs[:, 1], visual_cache.select(pairs[:, 0], dynamic))
            logits = outputs["itm_logits"] = model.compute_itm_logits(cls_states)
            terms["itm"] = LossTerm(
                itm_loss(logits[None], pairs, positive_pair_mask), config.itm_weight, LossCount.PAIRS
            )

        if masked is not None:
            self.check_component_trained("masked_words")
            logits = model.compute_token_logits(masked.inputs, visual_cache.select(masked.image_indices, dynamic))
            terms["mlm"] = LossTerm(masked_lm_loss(logits, masked.labels), config.mlm_weight, LossCount.TOKENS)
            outputs["mlm_logits"] = logits.detach()
        return terms, outputs


class UniVLForRetrieval(UniVLPreTrainedModel, ForRetrieval, GenerationBase):
    """`UniVLModel` with the losses of retrieval fine-tuning."""

    def __init__(self, config: UniVLConfig) -> None:
        super().__init__(config)
        self.univl = UniVLModel(config)
        self.post_init()


class UniVLForConditionalGeneration(UniVLPreTrainedModel, GenerationBase):
    """`UniVLModel` with the captioning loss."""

    _auto_class = "AutoModelForImageTextToText"
    task_name = "caption"

    def __init__(self, config: UniVLConfig) -> None:
        super().__init__(config)
        self.univl = UniVLModel(config)
        self.post_init()

    def get_trainable_components(self) -> list[str]:
        return ["generation"]

    @with_forward_options
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        image_index: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        max_targets: int | None = None,
    ) -> LogitsOutput:
        """Predicts each token from the image and the tokens before it.

        Args:
            image_index: (batch_size,), each text's image. By default they are taken in order.
            labels: `input_ids`, with -100 for tokens that have no loss. Padding never has one.
            max_targets: an upper bound on the number of tokens that have a loss, as in pre-training.

        Returns:
            With `labels` the loss, and without them `logits` (batch_size, length - 1, vocab_size), in which step t
            predicts token t + 1.
        """
        self.check_component_trained("generation")
        image = self.univl.embed_image(pixel_values, image_states)
        image_indices, text_indices, texts = self.pair_with_texts(
            image, image_index, input_ids, attention_mask, inputs_embeds
        )
        visual_cache = self.univl.build_visual_kv_cache(image, image_indices)
        if labels is None:
            return LogitsOutput(logits=self.compute_caption_logits(texts, visual_cache))
        term = self.compute_caption_loss(texts, visual_cache, labels[text_indices], max_targets)
        return LogitsOutput(**self.reduce_losses({"caption": term}))


class UniVLForSequenceClassification(UniVLPreTrainedModel, GenerationBase):
    """Labels a statement about an image, by a linear head (LC) or by a written (NLP) or learned (LCP) prompt (2.4)."""

    _auto_class = "AutoModelForSequenceClassification"
    task_name = "entailment"

    def __init__(self, config: UniVLConfig) -> None:
        super().__init__(config)
        self.components += (self.task_name,)
        self.univl = UniVLModel(config)
        self.classifier = None if config.template_ids else build_classifier(config)
        self.post_init()

    def get_task_modules(self) -> list[nn.Module]:
        return super().get_task_modules() + ([] if self.classifier is None else [self.classifier])

    def get_trainable_components(self) -> list[str]:
        return [self.task_name]

    @with_forward_options
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        text_states: Tensor | None = None,
        image_index: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        best_only: bool = False,
    ) -> LogitsOutput:
        """Scores each label: by the linear head, or by its log-likelihood after the prompt.

        Args:
            image_index: (batch_size,), each text's image. By default they are taken in order, or one serves all texts.
            labels: (batch_size,) classes. A linear head also takes (batch_size, num_labels) soft scores. A prompt also
                takes (batch_size, length) token ids of any answers, each ending with `[SEP]` and padded with -100.
            best_only: a prompt stops scoring once the best label is known, which is much faster. The other labels may
                then get upper bounds as `logits`.

        Returns:
            `logits` (batch_size, num_labels). A prompt omits them in training mode and for token ids, where it
            computes only the loss.
        """
        self.check_component_trained(self.task_name)
        config, model = self.config, self.univl
        image = model.embed_image(pixel_values, image_states)
        if input_ids is None and text_states is None and inputs_embeds is None:  # The processor's empty text.
            shape = (1 if image_index is None else len(image_index), 1)
            input_ids = F.pad(
                torch.full(shape, config.bos_token_id, device=image.device), (0, 1), value=config.eos_token_id
            )

        if self.classifier is not None:
            batch = EncodedBatch(image, *model.embed_text(input_ids, attention_mask, text_states, inputs_embeds))
            image_indices, text_indices = resolve_pair_indices(len(image), len(batch.text), image_index, image.device)
            visual_cache = model.build_visual_kv_cache(image, image_indices)
            logits = self.classifier(model.get_fused_cls_states(batch, text_indices, visual_cache))
            if labels is None:
                return LogitsOutput(logits=logits)
            terms = {self.task_name: LossTerm(self.compute_label_loss(logits[None], labels))}
            return LogitsOutput(logits=logits, **self.reduce_losses(terms))

        if input_ids is None and inputs_embeds is None:
            raise ValueError("a prompt is encoded together with its text, so pass input_ids and not text_states")
        image_indices, _, texts = self.pair_with_texts(image, image_index, input_ids, attention_mask, inputs_embeds)
        return self.score_prompts(texts, model.build_visual_kv_cache(image, image_indices), labels, best_only)

    def classify(self, coverage: float = DEFAULT_COVERAGE, **inputs: Any) -> CalibratedPredictionOutput:
        """Returns the best label for `forward`'s `inputs`, with its confidence and a prediction set of `coverage`."""
        return calibrate_logits(self(**inputs, return_dict=True).logits, None, self.get_calibration("labels"), coverage)

    def compute_label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return sampled_cross_entropy(logits, labels)

    def score_prompts(
        self, texts: TextBatch, visual_cache: VisualKeyValueCache, labels: Tensor | None, best_only: bool
    ) -> LogitsOutput:
        """`forward` for a checkpoint with a prompt."""
        if labels is not None and labels.ndim == 2:
            answers = labels
        else:
            answers = pad_token_ids(self.config.label_token_ids or []).to(texts.input_ids.device, non_blocking=True)
        prompts = self.build_prompts(texts, answers.shape[1], self.config.template_ids)
        if labels is None:
            score_labels = self.score_labels_until_best if best_only else self.score_labels
            return LogitsOutput(logits=score_labels(prompts, visual_cache, answers))

        logits = self.score_labels(prompts, visual_cache, answers) if labels.ndim == 1 and not self.training else None
        answers = answers[labels] if labels.ndim == 1 else answers
        log_likelihood = self.compute_log_likelihoods(prompts, visual_cache, answers[:, None]).sum()
        term = LossTerm(-log_likelihood / (answers != IGNORE_INDEX).sum().clamp_min(1), 1.0, LossCount.TOKENS)
        return LogitsOutput(logits=logits, **self.reduce_losses({self.task_name: term}))

    def compute_log_likelihoods(self, prompts: TextBatch, visual_cache: VisualKeyValueCache, answers: Tensor) -> Tensor:
        """Returns (batch_size, k) for `answers` (batch_size, k, length), which share one pass over their prompt."""
        (prompt_ids, prompt_mask, extra_embeddings), length = prompts, answers.shape[2]
        labels = answers.flatten(1)
        steps = torch.arange(labels.shape[1], device=labels.device)
        targets = select_targets(labels, allows_dynamic_shapes(labels, self.training))
        texts = TextBatch(
            torch.cat([prompt_ids, labels.masked_fill(~targets.token_mask, self.config.pad_token_id)], dim=1),
            torch.cat([prompt_mask.bool(), targets.token_mask], dim=1),
            extra_embeddings,
        )
        answer_positions = prompt_mask.sum(1, keepdim=True) + steps % length
        logits = self.compute_teacher_forced_logits(
            texts,
            targets,
            visual_cache,
            position_ids=torch.cat([compute_position_ids(prompt_mask), answer_positions], dim=1),
            branch_ids=F.pad(1 + steps // length, (prompt_ids.shape[1], 0)),
        )
        return -targets.unpack(compute_token_losses(logits, targets.pack(labels))).view(answers.shape).sum(-1)

    def score_labels(self, prompts: TextBatch, visual_cache: VisualKeyValueCache, label_ids: Tensor) -> Tensor:
        """The paper's "1 in 3" for `label_ids` (num_labels, length) of any length: (batch_size, num_labels)."""
        chunks = (chunk.expand(len(prompts.input_ids), -1, -1) for chunk in label_ids.split(LABELS_PER_PASS))
        return torch.cat([self.compute_log_likelihoods(prompts, visual_cache, chunk) for chunk in chunks], dim=1)

    def score_labels_until_best(
        self, prompts: TextBatch, visual_cache: VisualKeyValueCache, label_ids: Tensor
    ) -> Tensor:
        """Like `score_labels`, but a label that cannot be the best gets the log-likelihood of its first token.

        That is an upper bound. So labels are scored in its order, and a row stops once its best label exceeds the next.
        """
        prompt_ids, prompt_mask, extra_embeddings = prompts
        texts = TextBatch(F.pad(prompt_ids, (0, 1)), F.pad(prompt_mask, (0, 1), value=1), extra_embeddings)
        next_token = PackingIndex(texts.attention_mask[:, -1:].bool(), None)
        log_probs = upcast_to_float32(self.compute_teacher_forced_logits(texts, next_token, visual_cache)).log_softmax(
            -1
        )
        upper_bounds = log_probs[:, label_ids[:, 0]]
        sorted_bounds, order = upper_bounds.sort(descending=True, stable=True)
        scores = torch.full_like(upper_bounds, -torch.inf)
        for start in range(0, len(label_ids), LABELS_PER_PASS):
            if not len(rows := (scores.amax(1) < sorted_bounds[:, start]).nonzero()[:, 0]):
                break
            chosen = order[rows, start : start + LABELS_PER_PASS]
            scores[rows[:, None], chosen] = self.compute_log_likelihoods(
                prompts.select(rows), visual_cache.select(rows), label_ids[chosen]
            )
        return torch.where(scores.isinf(), upper_bounds, scores)


class UniVLForImageClassification(UniVLForSequenceClassification, GenerationBase):
    """Labels an image. It takes no text."""

    _auto_class = "AutoModelForImageClassification"
    task_name = "classification"


class UniVLForQuestionAnswering(UniVLForSequenceClassification, GenerationBase):
    """`forward` chooses among `config.id2label`. With a prompt, `generate` can give any answer."""

    _auto_class = "AutoModelForVisualQuestionAnswering"
    task_name = "vqa"

    def compute_label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return answer_loss(logits, labels, self.config.problem_type)


def build_classifier(config: UniVLConfig) -> nn.Sequential:
    """Returns LC's linear head. With `use_vocabulary_head`, the transform of a `MaskedLMHead` precedes it."""
    size = config.hidden_size
    if not config.use_vocabulary_head:
        return nn.Sequential(nn.Linear(size, config.num_labels))
    return nn.Sequential(
        nn.Linear(size, size), nn.GELU(), nn.LayerNorm(size, eps=LAYER_NORM_EPS), nn.Linear(size, config.num_labels)
    )


def pad_token_ids(rows: list[list[int]]) -> Tensor:
    """Returns `rows` as labels (rows, longest), padded with `IGNORE_INDEX`."""
    length = max(len(row) for row in rows)
    return torch.tensor([[*row, *[IGNORE_INDEX] * (length - len(row))] for row in rows])
