"""Transformers models as towers. Each returns a summary token followed by its sequence."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel

from .forward_options import get_recorder
from .layers import build_padding_bias, select_attention_kernel

IMAGE_TOWER_TYPES = ("vit", "dinov2", "clip_vision_model", "siglip_vision_model")
# The text towers of dual encoders, by class name, since AutoModel does not know SigLIP's.
DUAL_ENCODER_TEXT_TYPES = {"clip_text_model": "CLIPTextModel", "siglip_text_model": "SiglipTextModel"}
# These take a ready attention bias. Given a 2-D mask, they read it on the host to see whether it has any padding.
TEXT_TYPES_WITH_BIAS_INPUT = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra")


def get_backbone_options(config: PreTrainedConfig) -> dict[str, bool]:
    """Returns the constructor arguments that omit BERT's and ViT's unused pooling layer."""
    has_pooler = "add_pooling_layer" in inspect.signature(MODEL_MAPPING[type(config)].__init__).parameters
    return {"add_pooling_layer": False} if has_pooler else {}


class Tower(nn.Module):
    modality: str

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.backbone: PreTrainedModel = (
            getattr(transformers, DUAL_ENCODER_TEXT_TYPES[config.model_type])._from_config(config)
            if config.model_type in DUAL_ENCODER_TEXT_TYPES
            else AutoModel.from_config(config, **get_backbone_options(config))
        )
        self.hidden_size: int = config.hidden_size

    @property
    def settings(self) -> dict[str, Any]:
        """What the output depends on, besides the weights."""
        values = self.backbone.config.to_dict() | {"hidden_size": self.hidden_size}
        return {name: value for name, value in values.items() if name not in ("_name_or_path", "dtype")}

    def run_backbone(self, length: int, device: torch.device, **inputs: Any) -> Any:
        if (recorder := get_recorder()) is None:
            # A checkpointed layer runs again in the backward pass, outside this context, so it keeps the default.
            is_checkpointed = (
                self.training and not torch.compiler.is_compiling() and self.backbone.is_activation_checkpointing
            )
            with nullcontext() if is_checkpointed else select_attention_kernel(length, device):
                return self.backbone(**inputs, return_dict=True)
        with use_eager_attention(self.backbone) if recorder.attentions else nullcontext():
            output = self.backbone(
                **inputs,
                return_dict=True,
                output_hidden_states=recorder.hidden_states,
                output_attentions=recorder.attentions,
            )
        for name in ("hidden_states", "attentions"):
            for index, tensor in enumerate(output.get(name) or ()):
                recorder.add(f"{self.modality}_{name}", index, tensor)
        return output


@contextmanager
def use_eager_attention(model: PreTrainedModel) -> Iterator[None]:
    """Switches to the one attention implementation that returns its weights."""
    previous = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(previous)


class ImageTower(Tower):
    """A ViT, DINOv2, CLIP or SigLIP image encoder at any resolution, its patches optionally averaged to a grid."""

    modality = "image"

    def __init__(self, config: PreTrainedConfig, grid_size: int | None) -> None:
        super().__init__(config)
        self.grid_size = grid_size
        if config.model_type == "siglip_vision_model":
            self.backbone.head.attention.__class__ = PoolingAttention

    def forward(self, pixel_values: Tensor) -> Tensor:
        """(batch_size, 3, height, width) -> (batch_size, 1 + patches, hidden_size)."""
        config = self.backbone.config
        options = {} if config.model_type == "dinov2" else {"interpolate_pos_encoding": True}
        rows, columns = (side // config.patch_size for side in pixel_values.shape[-2:])
        pixel_values = pixel_values.to(self.backbone.dtype)
        output = self.run_backbone(rows * columns, pixel_values.device, pixel_values=pixel_values, **options)
        states = output.last_hidden_state
        if config.model_type == "clip_vision_model":  # CLIP itself normalizes only [CLS].
            states = self.backbone.post_layernorm(states)
        elif config.model_type == "siglip_vision_model":  # SigLIP has no [CLS].
            states = torch.cat([output.pooler_output[:, None], states], dim=1)
        if self.grid_size is None:
            return states
        patches = states[:, 1:].mT.unflatten(2, (rows, columns))
        return torch.cat([states[:, :1], F.adaptive_avg_pool2d(patches, self.grid_size).flatten(2).mT], dim=1)


class FrameTower(ImageTower):
    """An image tower that encodes each frame of a video independently."""

    def forward(self, pixel_values: Tensor) -> Tensor:
        """(batch_size, frames, 3, height, width) -> (batch_size, frames * (1 + patches), hidden_size)."""
        return super().forward(pixel_values.flatten(0, 1)).reshape(len(pixel_values), -1, self.hidden_size)


class PoolingAttention(nn.MultiheadAttention):
    """The attention of SigLIP's pooling head, with the same weights and output.

    PyTorch's `forward` reads the weights of `out_proj` without calling it, which bypasses offloading hooks and
    adapters. It also copies frozen weights for each patch.
    """

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        projections = zip((query, key, value), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        query, key, value = (
            F.linear(*arguments).unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for arguments in projections
        )
        return self.out_proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)), None


class TextTower(Tower):
    """Any BERT-like text encoder, or CLIP's or SigLIP's."""

    modality = "text"

    def forward(self, input_ids: Tensor | None, attention_mask: Tensor, inputs_embeds: Tensor | None = None) -> Tensor:
        """Returns (batch_size, length, hidden_size), padded on the right wherever the input's padding was."""
        config, (_, length) = self.backbone.config, attention_mask.shape
        inputs = {
            name: move_padding_right(values, attention_mask)
            for name, values in (("input_ids", input_ids), ("inputs_embeds", inputs_embeds))
            if values is not None
        }
        mask = move_padding_right(attention_mask, attention_mask)
        if config.model_type in DUAL_ENCODER_TEXT_TYPES:
            return self.run_dual_encoder(mask, **inputs)
        if config.model_type in TEXT_TYPES_WITH_BIAS_INPUT and config._attn_implementation in ("sdpa", "eager"):
            inputs["attention_mask"] = build_padding_bias(mask, self.backbone.dtype)  # type: ignore[assignment]
        return self.run_backbone(length, mask.device, **{"attention_mask": mask} | inputs).last_hidden_state

    def run_dual_encoder(
        self, mask: Tensor, input_ids: Tensor | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        """Runs a tower that pools at the end of the text. The pooled state goes first, and the last state is dropped.

        Neither tower takes a mask: CLIP is causal, and SigLIP was trained on padding up to its last position.
        """
        config, (_, length) = self.backbone.config, mask.shape
        if input_ids is None:  # The ids only tell CLIP where to pool.
            input_ids = torch.where(mask.cumsum(1) == mask.sum(1, keepdim=True), config.eos_token_id or 0, 0)
        num_missing = max(0, config.max_position_embeddings - length) if config.model_type == "siglip_text_model" else 0
        input_ids = F.pad(
            input_ids.masked_fill(mask == 0, config.pad_token_id), (0, num_missing), value=config.pad_token_id
        )
        with nullcontext() if inputs_embeds is None else self.substitute_embeddings(inputs_embeds, mask):
            output = self.run_backbone(length, mask.device, input_ids=input_ids)
        return torch.cat([output.pooler_output[:, None], output.last_hidden_state[:, : length - 1]], dim=1)

    def substitute_embeddings(self, inputs_embeds: Tensor, mask: Tensor) -> Any:
        """Returns a context in which the unmasked tokens get `inputs_embeds`, which these backbones do not accept."""

        def substitute(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
            padding = (0, 0, 0, embeddings.shape[1] - mask.shape[1])
            return torch.where(F.pad(mask[..., None], padding).bool(), F.pad(inputs_embeds, padding), embeddings)

        return self.backbone.get_input_embeddings().register_forward_hook(substitute)


def mix_mean_into_summary(states: Tensor, attention_mask: Tensor | None, weight: float) -> Tensor:
    """Interpolates the summary token toward the mean of all tokens, since a frozen tower's `[CLS]` omits much."""
    if not weight:
        return states
    token_weights = torch.ones_like(states[..., 0]) if attention_mask is None else attention_mask.to(states.dtype)
    mean = (token_weights / token_weights.sum(1, keepdim=True))[:, None] @ states
    return torch.cat([(1 - weight) * states[:, :1] + weight * mean, states[:, 1:]], dim=1)


def move_padding_right(values: Tensor, attention_mask: Tensor) -> Tensor:
    """Moves the unmasked tokens of `values` (batch_size, length, ...) to the front of each row."""
    order = (attention_mask == 0).to(torch.uint8).argsort(dim=1, stable=True)
    return values.gather(1, order if values.ndim == 2 else order[..., None].expand_as(values))
