"""Converts a SigLIP or a CLIP to a MAP that gives the same logits."""

from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import normalizers
from transformers import (
    AutoTokenizer,
    ImageProcessingMixin,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from mapvl.modeling import MapConfig, MapvlPreTrainedModel
from mapvl.processing import MapImageProcessor
from mapvl.training.initialization.state_dict import ConfigValues, StateDict, load_converted_state_dict
from mapvl.training.initialization.towers import PIXEL_STATISTICS, load_pretrained_model, load_tower_config
from mapvl.training.utils.errors import UsageError

RECIPE = "map-siglip"


@dataclass(frozen=True)
class DualEncoder:
    """The config values, `MapModel` weights and preprocessing that a dual encoder determines."""

    config_values: ConfigValues
    state_dict: StateDict
    tokenizer: PreTrainedTokenizerBase
    image_processor: MapImageProcessor

    @classmethod
    def load(cls, name: str, option: str) -> DualEncoder:
        """Loads the directory or Hub ID `name`. Error messages refer to it by `option`."""
        config = load_tower_config(name, option)
        if config.model_type not in ("siglip", "clip"):
            raise UsageError(f"{option} {name} is a {config.model_type}, not a SigLIP or a CLIP")
        text_config, vision_config = config.text_config, config.vision_config
        if config.model_type == "siglip" and text_config.projection_size != text_config.hidden_size:
            raise UsageError(
                f"{option} {name} has a text projection_size other than its hidden_size, which is not supported"
            )
        image_processor = build_image_processor(name, option, vision_config)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if tokenizer.pad_token_id is None:
            raise UsageError(f"{option} {name} has no tokenizer with a padding token")
        if config.model_type == "siglip" and isinstance(tokenizer, PreTrainedTokenizerFast):
            tokenizer = build_lowercasing_tokenizer(tokenizer)
        source = load_pretrained_model(name, option, config)
        text_config.update({key: getattr(tokenizer, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")})

        if config.model_type == "clip":
            projections = {"image": source.visual_projection.weight, "text": source.text_projection.weight}
        else:
            projections = dict.fromkeys(("image", "text"), torch.eye(text_config.hidden_size))
        hidden_size = len(projections["text"])
        weights = {"modality_embeddings.weight": torch.zeros(2, hidden_size)}
        for modality, tower in (("image", source.vision_model), ("text", source.text_model)):
            weights |= tower.state_dict(prefix=f"{modality}_tower.backbone.")
            weights[f"{modality}_projection.weight"] = projections[modality].detach()
            weights[f"{modality}_projection.bias"] = torch.zeros(hidden_size)

        # Means of norm sqrt(D) have the squared distance 2 D (1 - cosine), and an untrained PDE gives both modalities
        # the same standard deviation. So with this a and b of Eq. 5, the logit is the source's scale * cosine + bias.
        scale, bias = source.logit_scale.exp().item(), getattr(source, "logit_bias", torch.zeros(())).item()
        temperature = MapConfig.initial_temperature
        values = {
            "vision_config": vision_config,
            "text_config": text_config,
            "base_models": [] if Path(name).exists() else [name],
            "image_size": image_processor.image_size,
            "max_text_length": text_config.max_position_embeddings,
            "hidden_size": hidden_size,
            "normalize_means": True,
            "initial_temperature": temperature,
            "distance_scale": -temperature * scale / (2 * hidden_size),
            "distance_shift": temperature * (scale + bias),
        }
        return cls(values, weights, tokenizer, image_processor)

    def load_into(self, model: MapvlPreTrainedModel) -> None:
        load_converted_state_dict(model.base_model, self.state_dict, optional="(?!(image|text)_(tower|projection))")


def build_lowercasing_tokenizer(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Returns SigLIP 2's `tokenizer` with lower-casing, for Transformers' pipelines, which bypass the processor.

    The result has the generic class, because `GemmaTokenizer` replaces a stored normalizer when it is loaded.
    """
    backend = tokenizer.backend_tokenizer
    steps = [normalizers.Lowercase(), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    special_tokens = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)


def build_image_processor(name: str, option: str, vision_config: PreTrainedConfig) -> MapImageProcessor:
    """Returns an image processor that gives the same pixels as that of the dual encoder `name`."""
    stored, _ = ImageProcessingMixin.get_image_processor_dict(name)
    image_size = vision_config.image_size
    do_center_crop = stored.get("do_center_crop", vision_config.model_type == "clip_vision_model")
    size = stored.get("size", image_size)
    if {*(size.values() if isinstance(size, dict) else [size])} - {None} != {image_size}:
        raise UsageError(f"{option} {name} resizes images to {size}, but its tower takes {image_size} px")
    mean, std = PIXEL_STATISTICS[vision_config.model_type]
    settings = {"resample": stored.get("resample", int(MapImageProcessor.resample)), "floor_crop_offset": True}
    return MapImageProcessor(
        image_size, bool(do_center_crop), stored.get("image_mean", mean), stored.get("image_std", std), **settings
    )
