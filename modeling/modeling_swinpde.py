"""SwinPDE (MAP paper, Fig. 5): a PDE on the tokens of a video, and BERT on their samples and the caption together.

The tokens come from Video Swin, as in the paper, or from an image tower on each frame.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from .compile_utils import allows_dynamic_shapes
from .configuration_swinpde import SwinPDEConfig
from .forward_options import pause_recording, with_forward_options
from .gaussian import Gaussian, ModelRngStream, generate_keyed_noise
from .generation import GenerativePreTrainedModel
from .layers import LearnedBias, MaskedLMHead
from .losses import entropy_regulariser
from .outputs import GaussianOutput, LogitsOutput, LossTerm
from .pde import ProbabilityDistributionEncoder
from .pretrained import ModuleGroups, ParameterGroup
from .text_inputs import PackedTextInputs, PackingIndex
from .text_transformer import TextEmbeddings, TextLayer, VisualKeyValueCache, run_text_layers
from .towers import FrameTower
from .typed_bases import GenerationBase
from .video_swin import VideoSwin

SWINBERT_MASKED_SCORE = -10000.0


class VideoMask(LearnedBias):
    """The learned soft mask between video tokens (SwinBERT, 3.2), which all layers and heads share.

    It is the sigmoid of this module's tensor, and a token always attends to itself.
    """

    def __init__(self, num_tokens: int, form: str) -> None:
        super().__init__(num_tokens, num_tokens)
        self.form = form

    def build_attention_bias(self) -> Tensor:
        logits = self().float()
        if self.form == "log":
            return zero_diagonal(F.logsigmoid(logits))
        mask = (logits >= 0).float() if self.form == "hard" else logits.sigmoid()
        return zero_diagonal((1 - mask) * SWINBERT_MASKED_SCORE)

    def compute_sparsity_loss(self) -> Tensor:
        return zero_diagonal(self().float().sigmoid()).mean()


def zero_diagonal(matrix: Tensor) -> Tensor:
    return matrix * ~torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)


class SwinPDEPreTrainedModel(GenerativePreTrainedModel):
    """The base of both SwinPDE classes."""

    config: SwinPDEConfig
    base_model_prefix = "swinpde"
    input_modalities = ("video", "text")
    task_name = "caption"
    components = ("generation", "sampling")
    auto_map = {
        "AutoConfig": "configuration_swinpde.SwinPDEConfig",
        "AutoModel": "modeling_swinpde.SwinPDEModel",
        "AutoModelForImageTextToText": "modeling_swinpde.SwinPDEForConditionalGeneration",
    }

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        attention_mask: Tensor | None = None,
        video_states: Tensor | None = None,
        video_index: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        generator: torch.Generator | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Captions each video from the means of its Gaussians.

        With `num_return_sequences` above 1 or a `generator`, each caption is conditioned on its own sample of the
        Gaussians. With `do_sample`, tokens are sampled instead, as for any other model.

        Args:
            video_index: (texts,), each text's video. By default they are taken in order.
            options: those of Transformers' `generate`, and `output_confidence`.

        Returns:
            Token ids, or with `output_confidence` a `CalibratedGenerationOutput`.

        Example:
            >>> ids = model.generate(**processor(videos="clip.mp4", return_tensors="pt"), num_return_sequences=5)
            >>> processor.batch_decode(ids, skip_special_tokens=True)
        """
        self.check_component_trained("generation")
        config, model = self.config, self.base_model
        video = model.get_video_features(pixel_values_videos, video_states)
        indices, _, texts = self.pair_with_texts(video.mean, video_index, input_ids, attention_mask, inputs_embeds)
        num_captions = self.get_generation_option("num_return_sequences", options, generation_config) or 1
        is_diverse = num_captions > 1 and not self.get_generation_option("do_sample", options, generation_config)
        if generator is None and not (is_diverse and config.has_pde):
            visual_cache = model.build_visual_kv_cache(video.mean).select(indices)
        else:
            self.check_component_trained("sampling")
            if is_diverse:
                examples = torch.arange(len(indices), device=indices.device).repeat_interleave(num_captions)
                indices, texts, options["num_return_sequences"] = indices[examples], texts.select(examples), 1
            gaussians = Gaussian(video.mean[indices], video.log_std[indices])
            device = indices.device if generator is None else generator.device
            noise = torch.randn(gaussians.mean.shape, generator=generator, device=device)
            visual_cache = model.build_visual_kv_cache(gaussians.sample(config.noise_scale * noise))
        mean_log_std = video.mean_log_std.mean(1)[indices] if config.has_pde else None
        return self.generate_from_prompts(texts, visual_cache, generation_config, options, mean_log_std=mean_log_std)


class SwinPDEModel(SwinPDEPreTrainedModel, GenerationBase):
    """SwinPDE without its losses. Every method takes a video raw, or as the states that `encode_video` returned."""

    _auto_class = "AutoModel"
    _tied_weights_keys = {"mlm_head.decoder.weight": "embeddings.word_embeddings.weight"}

    def __init__(self, config: SwinPDEConfig) -> None:
        super().__init__(config)
        size, has_frame_tower = config.hidden_size, config.vision_config is not None
        self.image_tower = FrameTower(config.vision_config, config.image_grid) if has_frame_tower else VideoSwin(config)
        self.tower_dropout = nn.Dropout(config.tower_dropout)
        self.projection = nn.Sequential(
            nn.Linear(self.image_tower.hidden_size, config.projection_dim), nn.Linear(config.projection_dim, size)
        )
        # They are outside the tower, so that they train while it is frozen and its states are cached.
        self.time_embeddings = nn.Embedding(config.num_frames, size) if has_frame_tower else None
        self.video_pde = ProbabilityDistributionEncoder(
            size, config.num_pde_heads, config.pde_variant, config.intermediate_size
        )
        self.video_mask = None if config.video_mask == "none" else VideoMask(config.num_video_tokens, config.video_mask)
        self.dropout = nn.Dropout(config.dropout)
        self.embeddings = TextEmbeddings(config)
        self.layers: Any = nn.ModuleList(
            TextLayer(config, index, "attentions") for index in range(config.num_hidden_layers)
        )
        self.mlm_head = MaskedLMHead(size, self.get_input_embeddings())
        self.post_init()

    def get_text_embeddings(self) -> TextEmbeddings:
        return self.embeddings

    def get_module_groups(self) -> ModuleGroups:
        fusion = [self.projection, self.time_embeddings, self.video_mask, self.embeddings, self.layers]
        return {
            ParameterGroup.IMAGE_TOWER: [self.image_tower],
            ParameterGroup.FUSION: fusion,
            ParameterGroup.PDE: [self.video_pde],
            ParameterGroup.HEAD: [self.mlm_head],
        }

    @with_forward_options
    def forward(self, pixel_values_videos: Tensor | None = None, video_states: Tensor | None = None) -> GaussianOutput:
        """Returns the `mean` and `std` (batch_size, tokens, hidden_size) of each video token."""
        video = self.get_video_features(pixel_values_videos, video_states)
        return GaussianOutput(mean=video.mean, std=video.std)

    def encode_video(self, pixel_values_videos: Tensor) -> Tensor:
        """Returns the image tower's states (batch_size, tokens, size), to pass back in as `video_states`."""
        if pixel_values_videos.ndim != 5 or pixel_values_videos.shape[2] != 3:
            raise ValueError(
                f"videos must be (batch, frames, 3, height, width), not {tuple(pixel_values_videos.shape)}"
            )
        if self.time_embeddings is not None and pixel_values_videos.shape[1] != self.config.num_frames:
            raise ValueError(
                f"the time embeddings are for num_frames={self.config.num_frames}, but the video has "
                f"{pixel_values_videos.shape[1]} frames"
            )
        return self.image_tower(pixel_values_videos)

    def get_video_features(
        self, pixel_values_videos: Tensor | None = None, video_states: Tensor | None = None
    ) -> Gaussian:
        """Returns the Gaussian of each video token: (batch_size, tokens, hidden_size)."""
        if video_states is None:
            if pixel_values_videos is None:
                raise ValueError("pass pixel_values_videos or video_states")
            video_states = self.encode_video(pixel_values_videos)
        tokens = self.projection(self.tower_dropout(video_states))
        if self.time_embeddings is not None:
            times = self.time_embeddings(torch.arange(self.config.num_frames, device=tokens.device))
            tokens = (tokens.unflatten(1, (len(times), -1)) + times[:, None]).flatten(1, 2)
        return self.video_pde(tokens)

    def build_visual_kv_cache(self, video: Tensor) -> VisualKeyValueCache:
        """Returns each layer's keys and values of the tokens `video` (batch_size, tokens, hidden_size).

        Video never attends to text, so this pass serves every decoding step and every beam.
        """
        config, bias = self.config, None
        if self.video_mask is not None:
            if video.shape[1] != config.num_video_tokens:
                raise ValueError(
                    f"the learned mask is for {config.num_video_tokens} video tokens ({config.num_frames} frames of "
                    f"{config.image_size} px), but the video has {video.shape[1]}"
                )
            bias = self.video_mask.build_attention_bias()[None, None]
        tokens = PackingIndex(torch.ones_like(video[..., 0], dtype=torch.bool), None)
        hidden_states, layers = tokens.pack(self.dropout(video)), []
        with pause_recording():
            for index, layer in enumerate(self.layers):
                layers.append(layer.project_visual_states(tokens.unpack(hidden_states)))
                if index < len(self.layers) - 1:
                    hidden_states = layer.feed_forward(layer.self_attention(hidden_states, tokens, layers[-1], bias))
        return VisualKeyValueCache(layers)

    def compute_token_logits(
        self, inputs: PackedTextInputs, visual_cache: VisualKeyValueCache, cache: Cache | None = None
    ) -> Tensor:
        """Returns the logits (outputs, vocab_size) of `inputs.outputs`."""
        return self.mlm_head(run_text_layers(self.layers, self.embeddings(inputs), inputs, cache, visual_cache))


class SwinPDEForConditionalGeneration(SwinPDEPreTrainedModel, GenerationBase):
    """`SwinPDEModel` with the captioning, sparsity and entropy losses."""

    _auto_class = "AutoModelForImageTextToText"

    def __init__(self, config: SwinPDEConfig) -> None:
        super().__init__(config)
        self.swinpde = SwinPDEModel(config)
        self.post_init()

    def get_trainable_components(self) -> list[str]:
        return ["generation", "sampling"] if self.config.has_pde else ["generation"]

    @with_forward_options
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        attention_mask: Tensor | None = None,
        video_states: Tensor | None = None,
        video_index: Tensor | None = None,
        labels: Tensor | None = None,
        masked_input_ids: Tensor | None = None,
        example_seeds: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        max_targets: int | None = None,
    ) -> LogitsOutput:
        """Predicts each token from the video and the tokens before it.

        In training mode each caption is conditioned on one sample of the Gaussians, and otherwise on their means.

        Args:
            video_index: (batch_size,), each text's video. By default they are taken in order.
            labels: `input_ids`, with -100 for tokens that have no loss. Padding never has one.
            masked_input_ids: the texts with the tokens of `labels` masked, which is how SwinBERT trains.
            example_seeds: (batch_size,), from which each example's noise is generated.
            max_targets: an upper bound on the number of tokens that have a loss. With it a compiled model or one on a
                GPU skips the others, without reading `labels` on the host.

        Returns:
            With `labels` the losses, and without them `logits` (batch_size, length - 1, vocab_size), in which step t
            predicts token t + 1.
        """
        self.check_component_trained("generation")
        config, model = self.config, self.swinpde
        video = model.get_video_features(pixel_values_videos, video_states)
        indices, text_indices, texts = self.pair_with_texts(
            video.mean, video_index, input_ids, attention_mask, inputs_embeds
        )
        gaussians = Gaussian(video.mean.index_select(0, indices), video.log_std.index_select(0, indices))
        if self.training and config.has_pde:
            noise = None
            if example_seeds is not None:
                keys = example_seeds[text_indices, None]
                noise = generate_keyed_noise(keys, ModelRngStream.IMAGE, *video.mean.shape[1:]).transpose(0, 1)
            visual_cache = model.build_visual_kv_cache(gaussians.sample(noise))
        else:
            dynamic = allows_dynamic_shapes(indices, self.training)
            visual_cache = model.build_visual_kv_cache(video.mean).select(indices, dynamic)
        if labels is None:
            return LogitsOutput(logits=self.compute_caption_logits(texts, visual_cache))

        masked_ids = None if masked_input_ids is None else masked_input_ids[text_indices]
        terms = {
            "caption": self.compute_caption_loss(texts, visual_cache, labels[text_indices], max_targets, masked_ids)
        }
        if model.video_mask is not None:
            terms["sparsity"] = LossTerm(model.video_mask.compute_sparsity_loss(), config.sparsity_weight)
        if config.has_pde:
            entropy = entropy_regulariser(gaussians, config.entropy_floor * config.hidden_size)
            terms["entropy"] = LossTerm(entropy, config.entropy_weight)
        return LogitsOutput(**self.reduce_losses(terms))
