"""MAP (Fig. 4): two towers, a PDE on each, the cross-modal transformer, and a PDE on each of its two streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .calibration import DEFAULT_COVERAGE, CalibratedPredictionOutput, calibrate_logits
from .compile_utils import allows_dynamic_shapes, deduplicate_indices, get_max_length, select_indices, select_rows
from .configuration_map import MapConfig
from .forward_options import get_recorder, record_hidden_states, with_forward_options
from .gaussian import Gaussian, ModelRngStream, compute_squared_distances, generate_fixed_noise, generate_keyed_noise
from .layers import Attention, ConstantLinear, FeedForward, LearnedBias, MaskedLMHead, PostNorm
from .losses import (
    IGNORE_INDEX,
    ambiguity_loss,
    answer_loss,
    entropy_regulariser,
    itm_loss,
    masked_lm_loss,
    sampled_cross_entropy,
)
from .neighbor_bank import NeighborBank
from .outputs import (
    ContrastiveEmbeddings,
    LogitsOutput,
    LossCount,
    LossTerm,
    LossTerms,
    MatchOutput,
    RecordedOutput,
)
from .pair_sampling import build_default_pairs, concatenate_texts
from .pde import ProbabilityDistributionEncoder
from .pretrained import ModuleGroups, ParameterGroup
from .retrieval import (
    CorruptedInputs,
    EncodedBatch,
    Noise,
    RetrievalModel,
    RetrievalPreTrainedModel,
    Temperature,
)
from .retrieval_objectives import ForPreTraining, ForRetrieval
from .towers import DUAL_ENCODER_TEXT_TYPES, ImageTower, TextTower, mix_mean_into_summary, move_padding_right

CLS_POSITION = 0
TEXT_MODALITY, IMAGE_MODALITY = 0, 1


@dataclass
class MapFeatures(RecordedOutput):
    """Gaussians of images or texts. Euclidean distance on `pooler_output` ranks as the model does.

    `pooler_output` is `[mean; std]`, and with nearest-neighbor normalization has two further coordinates.
    """

    pooler_output: Tensor = None  # type: ignore[assignment]
    mean: Tensor = None  # type: ignore[assignment]
    std: Tensor = None  # type: ignore[assignment]
    log_std: Tensor = None  # type: ignore[assignment]

    @property
    def gaussian(self) -> Gaussian:
        return Gaussian(self.mean, self.log_std)


class FusedStates(NamedTuple):
    """Both streams after fusion, with one row for each pair."""

    image: Tensor
    text: Tensor
    attention_mask: Tensor


class FusionLayer(nn.Module):
    """One layer of one stream. The two names are the output fields of its attention weights."""

    def __init__(self, config: MapConfig, self_attention_name: str, cross_attention_name: str) -> None:
        super().__init__()
        size, num_heads, dropout = config.hidden_size, config.num_attention_heads, config.dropout
        self.self_attention = PostNorm(Attention(size, num_heads, dropout, self_attention_name), size, dropout)
        self.cross_attention = PostNorm(Attention(size, num_heads, dropout, cross_attention_name), size, dropout)
        self.feed_forward = PostNorm(FeedForward(size, config.intermediate_size), size, dropout)


class CrossModalTransformer(nn.Module):
    """The dual-stream transformer of Eq. 2."""

    def __init__(self, config: MapConfig) -> None:
        super().__init__()
        self.reads_layer_input = config.cross_attention_reads_layer_input
        layers = range(config.num_fusion_layers)
        self.image_stream: Any = nn.ModuleList(
            FusionLayer(config, "fused_image_attentions", "image_cross_attentions") for _ in layers
        )
        self.text_stream: Any = nn.ModuleList(FusionLayer(config, "attentions", "cross_attentions") for _ in layers)

    def forward(
        self, image: Tensor, text: Tensor, attention_mask: Tensor, pairs: Tensor, num_image_outputs: int | None = None
    ) -> FusedStates:
        """Fuses `pairs` (pairs, 2) of an index into `image` and an index into `text`.

        Args:
            num_image_outputs: the last layer computes the image stream for only this many leading pairs.
        """
        image_indices, text_indices = pairs.unbind(1)
        for index, (image_layer, text_layer) in enumerate(zip(self.image_stream, self.text_stream, strict=True)):
            attended_image = image_layer.self_attention(image)
            attended_text = text_layer.self_attention(text, None, attention_mask)
            if index == 0:  # So far neither stream depends on the other, so each item was computed once for all pairs.
                attended_image, attended_text = (
                    select_rows(attended_image, image_indices),
                    select_rows(attended_text, text_indices),
                )
                attention_mask = attention_mask[text_indices]
                if self.reads_layer_input or get_recorder() is not None:
                    image, text = select_rows(image, image_indices), select_rows(text, text_indices)
                    record_fused_states(0, image, text)
            image_context, text_context = (image, text) if self.reads_layer_input else (attended_image, attended_text)

            text = text_layer.feed_forward(text_layer.cross_attention(attended_text, image_context))
            key_mask = attention_mask
            if index == len(self.image_stream) - 1 and num_image_outputs is not None and get_recorder() is None:
                attended_image, text_context, key_mask = (
                    states[:num_image_outputs] for states in (attended_image, text_context, key_mask)
                )
            image = image_layer.feed_forward(image_layer.cross_attention(attended_image, text_context, key_mask))
            record_fused_states(index + 1, image, text)
        return FusedStates(image[:num_image_outputs], text, attention_mask)


def record_fused_states(index: int, image: Tensor, text: Tensor) -> None:
    record_hidden_states("fused_image_hidden_states", index, image)
    record_hidden_states("hidden_states", index, text)


class MapPreTrainedModel(RetrievalPreTrainedModel):
    """The base of every MAP class."""

    config: MapConfig
    base_model_prefix = "map"
    auto_map = {"AutoConfig": "configuration_map.MapConfig", "AutoModel": "modeling_map.MapModel"}
    components: tuple[str, ...] = ("contrastive", "matching", "sampling")
    # Each class opens every checkpoint, and ignores the heads of the other classes.
    _keys_to_ignore_on_load_unexpected = [r"^mlm_head\.", r"^classifier\.", r"^second_image_type_embedding\."]

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.text_tower.backbone.get_input_embeddings()

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.base_model.text_tower.backbone.set_input_embeddings(embeddings)

    def drop_fitted_values(self) -> None:
        super().drop_fitted_values()
        self.base_model.set_neighbor_banks({})

    def add_sampling_component(self, components: list[str]) -> list[str]:
        """Adds `sampling` to trained `components` if one of them takes samples as input."""
        is_sampled = self.config.num_samples and self.config.has_pde and set(components) - {"contrastive"}
        return [*components, "sampling"] if is_sampled else components

    def count_regularized_gaussians(self) -> int:
        """Returns the number of Gaussian batches that the entropy regularizer averages over."""
        return 4  # An image's and a text's, before and after fusion.

    def compute_entropy_terms(
        self, name: str, gaussians: Sequence[Gaussian], count: LossCount, mask: Tensor | None = None
    ) -> LossTerms:
        """Returns Eq. 10 on `gaussians` as the term `name`. All of a loss's entropy terms sum to their mean."""
        config = self.config
        if not (config.entropy_weight and config.has_pde):
            return {}
        threshold = config.entropy_floor * config.hidden_size
        total = torch.stack([entropy_regulariser(gaussian, threshold, mask) for gaussian in gaussians]).sum()
        return {name: LossTerm(total / self.count_regularized_gaussians(), config.entropy_weight, count)}

    def regularize_pair_gaussians(self, gaussians: list[Gaussian]) -> LossTerms:
        return self.compute_entropy_terms("itm_entropy", gaussians, LossCount.PAIRS)

    def get_contrastive_embeds(
        self, batch: EncodedBatch, corrupted_inputs: CorruptedInputs | None = None
    ) -> ContrastiveEmbeddings:
        embeds, model = super().get_contrastive_embeds(batch), self.base_model
        if not (self.config.ambiguity_weight and self.config.has_pde) or len(batch.image) != len(batch.text):
            return embeds
        deltas, flags = [], []
        for side, side_embeds, encode in (
            ("images", embeds.image_embeds, model.get_image_features),
            ("texts", embeds.text_embeds, model.get_text_features),
        ):
            mean_log_std = F.pad(self.get_gaussian(side_embeds).mean_log_std, (0, 1))  # The index -1 is padding.
            delta, flag = torch.zeros_like(mean_log_std), torch.zeros_like(mean_log_std)
            if inputs := dict((corrupted_inputs or {}).get(side, {})):
                indices = inputs.pop("indices") % len(mean_log_std)
                delta = delta.scatter(0, indices, encode(**inputs).gaussian.mean_log_std - mean_log_std[indices])
                flag = flag.scatter(0, indices, 1.0)
            deltas.append(delta[:-1])
            flags.append(flag[:-1])
        return ContrastiveEmbeddings(*embeds[:2], torch.stack(deltas, dim=1), torch.stack(flags, dim=1))

    def compute_contrastive_losses(
        self, embeds: ContrastiveEmbeddings, positive_pair_mask: Tensor
    ) -> tuple[Tensor, LossTerms]:
        """Returns the logits, and D-VLC with the entropy regularizer and the ambiguity loss of its Gaussians."""
        logits, terms = super().compute_contrastive_losses(embeds, positive_pair_mask)
        if not self.config.has_pde:
            return logits, terms
        gaussians = [self.get_gaussian(embeds.image_embeds), self.get_gaussian(embeds.text_embeds)]
        if embeds.log_std_delta is not None and embeds.is_corrupted is not None:
            mask = positive_pair_mask[:, : len(logits)]
            losses = [
                ambiguity_loss(
                    gaussians[side].mean_log_std,
                    *scores,
                    embeds.log_std_delta[:, side],
                    embeds.is_corrupted[:, side] > 0,
                )
                for side, scores in enumerate([(logits, mask), (logits.T, mask.T)])
            ]
            terms["ambiguity"] = LossTerm(torch.stack(losses).mean(), self.config.ambiguity_weight)
        return logits, terms | self.compute_entropy_terms("entropy", gaussians, LossCount.EXAMPLES)


class MapModel(MapPreTrainedModel, RetrievalModel):
    """MAP without task heads: Gaussian embeddings, their similarity, and matching by fusion.

    Example:
        >>> model = AutoModel.from_pretrained("runs/quickstart", trust_remote_code=True)
        >>> image = model.get_image_features(pixel_values)
        >>> image.mean, image.std
    """

    _auto_class = "AutoModel"

    def __init__(self, config: MapConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.image_tower = ImageTower(config.vision_config, config.image_grid)
        self.text_tower = TextTower(config.text_config)
        self.tower_dropout = nn.Dropout(config.tower_dropout)
        self.image_projection = nn.Linear(self.image_tower.hidden_size, size)
        self.text_projection = nn.Linear(self.text_tower.hidden_size, size)
        self.modality_embeddings = nn.Embedding(2, size)
        self.fusion = CrossModalTransformer(config)
        self.image_pde, self.text_pde, self.fused_image_pde, self.fused_text_pde = (
            ProbabilityDistributionEncoder(size, config.num_pde_heads, config.pde_variant, config.intermediate_size)
            for _ in range(4)
        )
        self.temperature = Temperature(config.initial_temperature)
        self.image_pooler = nn.Linear(size, size)
        self.text_pooler = nn.Linear(size, size)
        self.itm_head = nn.Linear(2 * size, 2)
        self.rank_head = ConstantLinear(2 * size, 1)
        bank_sizes = config.neighbor_bank_sizes or {}
        self.neighbor_banks = nn.ModuleDict(
            {modality: NeighborBank(torch.zeros(count, size)) for modality, count in bank_sizes.items()}
        )
        self.post_init()

    def get_module_groups(self) -> ModuleGroups:
        projections = [self.image_projection, self.text_projection, self.image_pooler, self.text_pooler]
        return {
            ParameterGroup.IMAGE_TOWER: [self.image_tower],
            ParameterGroup.TEXT_TOWER: [self.text_tower],
            ParameterGroup.FUSION: [self.fusion, self.modality_embeddings, *projections],
            ParameterGroup.PDE: [self.image_pde, self.text_pde, self.fused_image_pde, self.fused_text_pde],
            ParameterGroup.HEAD: [self.temperature, self.itm_head, self.rank_head],
        }

    def get_image_index_modules(self) -> list[nn.Module]:
        modules = [self.image_tower, self.image_projection, self.modality_embeddings, self.image_pde, self.image_pooler]
        return [*modules, self.neighbor_banks]

    def set_neighbor_banks(self, banks: Mapping[str, NeighborBank]) -> None:
        """Replaces the banks that give the penalty of an `image` and of a `text`. An empty mapping removes them."""
        self.neighbor_banks.clear()
        self.neighbor_banks.update({modality: bank.to(self.device) for modality, bank in banks.items()})
        self.config.neighbor_bank_sizes = {modality: len(bank.queries) for modality, bank in banks.items()} or None

    # The towers

    def encode_text(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds, or text_states")
        return self.text_tower(
            input_ids, self.get_attention_mask(input_ids, attention_mask, inputs_embeds), inputs_embeds
        )

    def embed_image(self, pixel_values: Tensor | None = None, image_states: Tensor | None = None) -> Tensor:
        states = self.resolve_image_states(pixel_values, image_states)
        states = mix_mean_into_summary(states, None, self.config.image_mean_share)
        return self.add_modality_embedding(self.image_projection(self.tower_dropout(states)), IMAGE_MODALITY)

    def embed_text(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        states, mask = super().embed_text(input_ids, attention_mask, text_states, inputs_embeds)
        states = mix_mean_into_summary(states, mask, self.config.text_mean_share)
        return self.add_modality_embedding(self.text_projection(self.tower_dropout(states)), TEXT_MODALITY), mask

    def add_modality_embedding(self, tokens: Tensor, modality: int) -> Tensor:
        return tokens + self.modality_embeddings(torch.full((1,), modality, device=tokens.device))

    # Before fusion

    @with_forward_options
    def get_image_features(
        self, pixel_values: Tensor | None = None, image_states: Tensor | None = None, per_token: bool = False
    ) -> MapFeatures:
        """Returns the Gaussian of each image, or with `per_token` those of its summary token and of each patch."""
        return self.project_features("image", self.embed_image(pixel_values, image_states), None, per_token)

    @with_forward_options
    def get_text_features(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        text_states: Tensor | None = None,
        per_token: bool = False,
        inputs_embeds: Tensor | None = None,
    ) -> MapFeatures:
        """Returns the Gaussian of each text, or with `per_token` that of each of its tokens."""
        text, mask = self.embed_text(input_ids, attention_mask, text_states, inputs_embeds)
        return self.project_features("text", text, mask, per_token)

    def project_image_features(self, image: Tensor) -> MapFeatures:
        return self.project_features("image", image, None)

    def project_text_features(self, text: Tensor, attention_mask: Tensor) -> MapFeatures:
        return self.project_features("text", text, attention_mask)

    def project_features(
        self, modality: str, tokens: Tensor, attention_mask: Tensor | None, per_token: bool = False
    ) -> MapFeatures:
        self.check_component_trained("contrastive")
        pde = self.image_pde if modality == "image" else self.text_pde
        gaussian = self.compute_gaussian(pde, tokens, attention_mask, per_token)
        embeds = gaussian.to_coordinates() if per_token else self.build_embeds(modality, gaussian)
        return MapFeatures(pooler_output=embeds, mean=gaussian.mean, std=gaussian.std, log_std=gaussian.log_std)

    def build_embeds(self, modality: str, gaussian: Gaussian) -> Tensor:
        """Returns `pooler_output`. In evaluation mode, neighbor banks add a coordinate for each modality.

        An item has the square root of its penalty in that of its own modality, and 0 in the other. The squared
        distance of an image and a text then includes both penalties.
        """
        coordinates = gaussian.to_coordinates()
        if self.training or len(self.neighbor_banks) == 0:
            return coordinates
        extra = coordinates.new_zeros(len(coordinates), 2)
        if modality in self.neighbor_banks:
            extra[:, int(modality == "text")] = self.neighbor_banks[modality](gaussian.mean).sqrt()
        return torch.cat([coordinates, extra], dim=1)

    def compute_gaussian(
        self, pde: nn.Module, tokens: Tensor, attention_mask: Tensor | None, per_token: bool = False
    ) -> Gaussian:
        """Returns the Gaussians before fusion, whether or not the contrastive component is trained."""
        return self.normalize_mean(pde(tokens, attention_mask, None if per_token else CLS_POSITION))

    def normalize_mean(self, gaussian: Gaussian) -> Gaussian:
        if not self.config.normalize_means:
            return gaussian
        return Gaussian(F.normalize(gaussian.mean, dim=-1) * self.config.hidden_size**0.5, gaussian.log_std)

    def average_text_embeds(self, text_embeds: Tensor) -> Tensor:
        """The average is the 2-Wasserstein barycenter of the Gaussians."""
        return self.build_embeds("text", self.normalize_mean(self.get_gaussian(text_embeds.mean(1))))

    def compute_similarity(self, image_embeds: Tensor, text_embeds: Tensor) -> Tensor:
        """Eq. 5, divided by the temperature: (images, texts)."""
        distances = compute_squared_distances(image_embeds, text_embeds)
        return self.temperature(self.config.distance_scale * distances + self.config.distance_shift)

    # After fusion

    def fuse(self, batch: EncodedBatch, pairs: Tensor, num_image_outputs: int | None = None) -> FusedStates:
        """Runs the cross-modal transformer on `pairs` (pairs, 2). Inference skips unused items and padding."""
        dynamic = not self.training and allows_dynamic_shapes(pairs, self.training)
        images: Tensor | None
        texts: Tensor | None
        if get_recorder() is not None:  # Outputs get one row for each pair.
            images, texts = pairs.unbind(1)
            image_indices = text_indices = torch.arange(len(pairs), device=pairs.device)
            length = batch.text.shape[1]
        else:
            images, image_indices = deduplicate_indices(pairs[:, 0], len(batch.image), dynamic)
            texts, text_indices = deduplicate_indices(pairs[:, 1], len(batch.text), dynamic)
            length = get_max_length(select_rows(batch.attention_mask, texts), dynamic)
        text, mask = (select_rows(values[:, :length], texts) for values in (batch.text, batch.attention_mask))
        pairs = torch.stack([image_indices, text_indices], dim=1)
        return self.fusion(select_rows(batch.image, images), text, mask, pairs, num_image_outputs)

    def sample_embeddings(self, gaussian: Gaussian, stream: ModelRngStream, noise: Noise = None) -> Tensor:
        """Returns the mean and `config.num_samples` samples of Gaussians (N, D): (1 + num_samples, N, D)."""
        num_samples, size = self.config.num_samples, self.config.hidden_size
        if not (num_samples and self.config.has_pde):
            return gaussian.mean[None]
        self.check_component_trained("sampling")
        if isinstance(noise, Tensor):
            normal = generate_keyed_noise(noise, stream, num_samples, size)
        elif noise is not None or self.training:
            device = gaussian.mean.device if noise is None else noise.device
            normal = torch.randn(num_samples, len(gaussian.mean), size, generator=noise, device=device)
        else:
            normal = generate_fixed_noise(int(stream), num_samples, size)
        return torch.cat([gaussian.mean[None], gaussian.sample(normal)])

    def pool(self, fused: FusedStates, noise: Noise = None) -> tuple[Tensor, list[Gaussian]]:
        """Returns Eq. 9's input (1 + num_samples, pairs, 2 * hidden_size), and the two `[CLS]` Gaussians behind it."""
        num_pairs = len(fused.image)
        text = self.fused_text_pde(fused.text[:num_pairs], fused.attention_mask[:num_pairs], CLS_POSITION)
        image = self.fused_image_pde(fused.image, None, CLS_POSITION)
        text_samples = self.text_pooler(self.sample_embeddings(text, ModelRngStream.TEXT, noise))
        image_samples = self.image_pooler(self.sample_embeddings(image, ModelRngStream.IMAGE, noise))
        return torch.cat([text_samples, image_samples], dim=-1).tanh(), [text, image]

    def compute_itm_logits(self, pooled: Tensor) -> Tensor:
        self.check_component_trained("matching")
        return self.itm_head(pooled)

    def score_pairs(
        self, batch: EncodedBatch, pairs: Tensor, noise: Noise = None
    ) -> tuple[MatchOutput, list[Gaussian]]:
        """The score is the log-odds of a match, plus a correction that retrieval fine-tuning learns."""
        noise = noise.flatten(0, -2) if isinstance(noise, Tensor) else noise
        pooled, gaussians = self.pool(self.fuse(batch, pairs.flatten(0, -2)), noise)
        pooled = pooled.unflatten(1, pairs.shape[:-1])
        logits = self.compute_itm_logits(pooled)
        scores = logits[..., 1] - logits[..., 0] + self.rank_head(pooled)[..., 0]
        return MatchOutput(logits=logits, scores=scores), gaussians


class MaskedTexts(NamedTuple):
    """The texts that have masked tokens, after the text tower."""

    image_indices: Tensor
    text: Tensor
    attention_mask: Tensor
    labels: Tensor
    max_targets: int | None


class MapForPreTraining(MapPreTrainedModel, ForPreTraining):
    """MAP's pre-training objective (III-C): D-VLC, D-ITM and D-MLM, from one pass of each tower and of fusion."""

    auto_map = MapPreTrainedModel.auto_map | {"AutoModelForZeroShotImageClassification": "modeling_map.MapForRetrieval"}
    components = (*MapPreTrainedModel.components, "masked_words")

    def __init__(self, config: MapConfig) -> None:
        super().__init__(config)
        self.map = MapModel(config)
        # A dual encoder has no mask token, and with SigLIP 2's vocabulary the unused head would take 786 MB.
        has_mlm_head = config.mlm_weight or config.text_config.model_type not in DUAL_ENCODER_TEXT_TYPES
        self.mlm_head = MaskedLMHead(config.hidden_size, self.get_input_embeddings()) if has_mlm_head else None
        self.post_init()

    def get_mlm_head(self) -> MaskedLMHead:
        if self.mlm_head is None:
            raise ValueError("this model was built with mlm_weight=0, so it has no MLM head")
        return self.mlm_head

    def get_output_embeddings(self) -> nn.Linear | None:
        return None if self.mlm_head is None else self.mlm_head.decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        self.get_mlm_head().decoder = decoder

    def get_task_modules(self) -> list[nn.Module]:
        return [] if self.mlm_head is None else [self.mlm_head]

    def get_trainable_components(self) -> list[str]:
        return self.add_sampling_component(super().get_trainable_components())

    def count_regularized_gaussians(self) -> int:
        config = self.config
        return 2 * bool(config.contrastive_weight) + 2 * bool(config.itm_weight) + bool(config.mlm_weight)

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
        """Runs both towers. The masked texts share the text tower's pass with the unmasked ones."""
        if is_causal is not None:
            raise ValueError("is_causal is for UniVL; MAP has no causal mask")
        model, mask = self.map, self.get_attention_mask(input_ids, attention_mask, inputs_embeds)
        indices = None if labels is None else self.select_masked_texts(labels, max_masked_texts)
        if labels is None or indices is None:
            return super().encode_batch(input_ids, pixel_values, mask, image_states, text_states, inputs_embeds)

        image, num_texts, masked_mask = model.embed_image(pixel_values, image_states), len(mask), mask[indices]
        all_masks = torch.cat([mask, masked_mask])
        if masked_input_ids is not None and input_ids is not None and text_states is None:
            states = model.encode_text(torch.cat([input_ids, masked_input_ids[indices]]), all_masks)
        else:
            states = model.encode_text(input_ids, mask, inputs_embeds) if text_states is None else text_states
            masked = (
                states[indices]
                if masked_input_ids is None
                else model.encode_text(masked_input_ids[indices], masked_mask)
            )
            states = torch.cat([states, masked])
        text, all_masks = model.embed_text(None, all_masks, states)
        labels = move_padding_right(labels, mask)[indices]
        masked_texts = MaskedTexts(indices, text[num_texts:], all_masks[num_texts:], labels, max_targets)
        return EncodedBatch(image, text[:num_texts], all_masks[:num_texts], masked_texts)

    def compute_fusion_losses(
        self, batch: EncodedBatch, pairs: Tensor, positive_pair_mask: Tensor, example_seeds: Tensor | None = None
    ) -> tuple[LossTerms, dict[str, Tensor]]:
        """D-ITM and D-MLM. The masked texts' pairs follow `pairs` through fusion, and their image stream is unused."""
        config, model, masked = self.config, self.map, batch.mlm_inputs
        pairs = all_pairs = pairs if self.has_itm_loss else pairs[:0]
        if masked is not None:
            text_indices = len(batch.text) + torch.arange(len(masked.text), device=pairs.device)
            all_pairs = torch.cat([pairs, torch.stack([masked.image_indices, text_indices], dim=1)])
            texts = concatenate_texts((batch.text, batch.attention_mask), (masked.text, masked.attention_mask))
            batch = EncodedBatch(batch.image, *texts)
        terms: LossTerms = {}
        outputs: dict[str, Tensor] = {}
        if len(all_pairs) == 0:
            return terms, outputs
        fused = model.fuse(batch, all_pairs, num_image_outputs=len(pairs))

        if len(pairs):  # D-ITM
            pooled, gaussians = model.pool(fused, None if example_seeds is None else example_seeds[pairs])
            logits = model.compute_itm_logits(pooled)
            terms["itm"] = LossTerm(itm_loss(logits, pairs, positive_pair_mask), config.itm_weight, LossCount.PAIRS)
            terms |= self.regularize_pair_gaussians(gaussians)
            outputs["itm_logits"] = logits.mean(0)

        if masked is not None:  # D-MLM
            self.check_component_trained("masked_words")
            length = fused.text.shape[1]
            labels = F.pad(masked.labels, (0, length - masked.labels.shape[1]), value=IGNORE_INDEX).flatten()
            targets = select_indices(
                labels != IGNORE_INDEX, allows_dynamic_shapes(labels, self.training), masked.max_targets
            )
            targets = torch.arange(len(labels), device=labels.device) if targets is None else targets
            tokens = model.fused_text_pde(fused.text[len(pairs) :], fused.attention_mask[len(pairs) :], targets)
            keys = None
            if example_seeds is not None:
                keys = torch.stack([example_seeds[masked.image_indices[targets // length]], targets % length], dim=1)
            logits = self.get_mlm_head()(model.sample_embeddings(tokens, ModelRngStream.TOKEN, keys))
            terms["mlm"] = LossTerm(masked_lm_loss(logits, labels[targets]), config.mlm_weight, LossCount.TOKENS)
            terms |= self.compute_entropy_terms(
                "mlm_entropy", [tokens], LossCount.TOKENS, labels[targets] != IGNORE_INDEX
            )
            outputs["mlm_logits"] = logits.detach().mean(0)
        return terms, outputs


class MapForRetrieval(MapPreTrainedModel, ForRetrieval):
    """`MapModel` with the losses of retrieval fine-tuning."""

    def __init__(self, config: MapConfig) -> None:
        super().__init__(config)
        self.map = MapModel(config)
        self.post_init()

    def get_trainable_components(self) -> list[str]:
        return self.add_sampling_component(super().get_trainable_components())


class MapForSequenceClassification(MapPreTrainedModel):
    """Labels a statement about one image (entailment), or with `images_per_example=2` about two (reasoning)."""

    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: MapConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.task_name = self.get_task_name()
        self.components = (*self.components, self.task_name)
        self.map = MapModel(config)
        self.classifier = nn.Sequential(
            nn.Linear(2 * size * config.images_per_example, 2 * size),
            nn.LayerNorm(2 * size),
            nn.GELU(),
            nn.Linear(2 * size, config.num_labels),
        )
        # The second image's modality embedding, minus the first's.
        self.second_image_type_embedding = LearnedBias(size) if config.images_per_example == 2 else None
        self.post_init()

    def get_task_name(self) -> str:
        return "reasoning" if self.config.images_per_example == 2 else "entailment"

    def get_task_modules(self) -> list[nn.Module]:
        return [module for module in (self.classifier, self.second_image_type_embedding) if module is not None]

    def get_module_groups(self) -> ModuleGroups:
        groups = dict(super().get_module_groups())
        return groups | {ParameterGroup.FUSION: [*groups[ParameterGroup.FUSION], self.second_image_type_embedding]}

    def get_trainable_components(self) -> list[str]:
        return self.add_sampling_component([self.task_name])

    def count_regularized_gaussians(self) -> int:
        return 2 * self.config.images_per_example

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
        example_seeds: Tensor | None = None,
        generator: torch.Generator | None = None,
        inputs_embeds: Tensor | None = None,
        output_mean_log_std: bool = False,
    ) -> LogitsOutput:
        """Classifies each text (Eq. 8).

        Args:
            image_index: (batch_size, images_per_example), each text's images. By default they are taken in order, left
                before right, and a single image or pair serves every text.
            labels: (batch_size,) classes, or (batch_size, num_labels) soft scores.
            example_seeds: (batch_size,), from which each example's noise is generated.
            generator: draws the samples, in place of the fixed noise.

        Example:
            >>> inputs = processor(images="cat.jpg", text="there is an animal", return_tensors="pt")
            >>> model.config.id2label[model(**inputs).logits.argmax().item()]
        """
        self.check_component_trained(self.task_name)
        model = self.map
        batch = self.encode_batch(input_ids, pixel_values, attention_mask, image_states, text_states, inputs_embeds)
        image_index, text_indices = self.resolve_image_index(batch, image_index)

        pooled, gaussians = [], []
        for slot, image_indices in enumerate(image_index.unbind(1)):
            if slot and self.second_image_type_embedding is not None:
                batch = EncodedBatch(batch.image + self.second_image_type_embedding(), batch.text, batch.attention_mask)
            fused = model.fuse(batch, torch.stack([image_indices, text_indices], dim=1))
            noise = (
                generator
                if example_seeds is None
                else torch.stack([example_seeds, torch.full_like(example_seeds, slot)], dim=1)
            )
            slot_pooled, slot_gaussians = model.pool(fused, noise)
            pooled.append(slot_pooled)
            gaussians += slot_gaussians
        logits = self.classifier(torch.cat(pooled, dim=-1))  # (1 + num_samples, batch_size, num_labels)

        outputs: dict[str, Any] = {"logits": logits.mean(0), "sample_logits": logits[1:]}
        if output_mean_log_std:
            outputs["mean_log_std"] = torch.stack([gaussian.mean_log_std for gaussian in gaussians]).mean(0)
        if labels is not None:
            terms = {self.task_name: LossTerm(self.compute_label_loss(logits, labels))}
            outputs |= self.reduce_losses(terms | self.compute_entropy_terms("entropy", gaussians, LossCount.EXAMPLES))
        return LogitsOutput(**outputs)

    def resolve_image_index(self, batch: EncodedBatch, image_index: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns each example's images (examples, images_per_example) and its text (examples,)."""
        count, device = self.config.images_per_example, batch.text.device
        if image_index is not None:
            return image_index.reshape(len(batch.text), count), torch.arange(len(batch.text), device=device)
        if len(batch.image) % count:
            raise ValueError(f"this model takes {count} images for each text, but got {len(batch.image)}")
        groups, text_indices = build_default_pairs(len(batch.image) // count, len(batch.text), device).unbind(1)
        return groups[:, None] * count + torch.arange(count, device=device), text_indices

    def classify(self, coverage: float = DEFAULT_COVERAGE, **inputs: Any) -> CalibratedPredictionOutput:
        """Returns the best label for `forward`'s `inputs`, with its confidence and a prediction set of `coverage`."""
        output = self(**inputs, output_mean_log_std=self.config.has_pde, return_dict=True)
        return calibrate_logits(output.logits, output.mean_log_std, self.get_calibration("labels"), coverage)

    def compute_label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return sampled_cross_entropy(logits, labels)


class MapForQuestionAnswering(MapForSequenceClassification):
    """Chooses among the answers in `config.id2label`."""

    _auto_class = "AutoModelForVisualQuestionAnswering"

    def get_task_name(self) -> str:
        return "vqa"

    def compute_label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return answer_loss(logits, labels, self.config.problem_type)


class MapForImageClassification(MapPreTrainedModel):
    """Labels an image by a linear head on the mean of its Gaussian. It runs neither the text tower nor fusion."""

    _auto_class = "AutoModelForImageClassification"
    task_name = "classification"
    components = (*MapPreTrainedModel.components, task_name)

    def __init__(self, config: MapConfig) -> None:
        super().__init__(config)
        self.map = MapModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def get_task_modules(self) -> list[nn.Module]:
        return [self.classifier]

    def get_trainable_components(self) -> list[str]:
        return [self.task_name]

    @torch.no_grad()
    def initialize_classifier(self, prompt_embeds: Tensor) -> None:
        """Sets the head to the zero-shot classifier of `prompt_embeds` (num_labels, prompts, size).

        Apart from a term that all classes share, Eq. 5 is linear in the image's mean. The standard deviations are
        left out.
        """
        means = self.get_gaussian(self.map.average_text_embeds(prompt_embeds)).mean
        slope = self.map.temperature(means.new_tensor(self.config.distance_scale))
        weight, bias = -2 * slope * means, slope * means.square().sum(1)
        self.classifier.weight.copy_(weight - weight.mean(0))  # Small logits lose less in half precision.
        self.classifier.bias.copy_(bias - bias.mean())

    @with_forward_options
    def forward(
        self,
        pixel_values: Tensor | None = None,
        image_states: Tensor | None = None,
        image_index: Tensor | None = None,
        labels: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        text_states: Tensor | None = None,
        example_seeds: Tensor | None = None,
    ) -> LogitsOutput:
        """Classifies each image.

        Args:
            image_index: (batch_size,), each example's image. By default they are taken in order.
            labels: (batch_size,) classes, or (batch_size, num_labels) soft scores.
            input_ids, attention_mask, text_states, example_seeds: ignored. The collators and pipelines pass them.

        Example:
            >>> logits = model(**processor(images="rose.jpg", return_tensors="pt")).logits
            >>> model.config.id2label[logits.argmax().item()]
        """
        self.check_component_trained(self.task_name)
        gaussian = self.map.compute_gaussian(self.map.image_pde, self.map.embed_image(pixel_values, image_states), None)
        logits = select_rows(self.classifier(gaussian.mean), None if image_index is None else image_index.flatten())
        if labels is None:
            return LogitsOutput(logits=logits)
        terms = {self.task_name: LossTerm(sampled_cross_entropy(logits[None], labels))}
        return LogitsOutput(logits=logits, **self.reduce_losses(terms))

    def classify(self, coverage: float = DEFAULT_COVERAGE, **inputs: Any) -> CalibratedPredictionOutput:
        """Returns the best label for `forward`'s `inputs`, with its confidence and a prediction set of `coverage`."""
        return calibrate_logits(self(**inputs, return_dict=True).logits, None, self.get_calibration("labels"), coverage)
