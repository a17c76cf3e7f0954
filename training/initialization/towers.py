"""Loads what a new model takes from pre-trained towers: config values, weights, tokenizer and pixel settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_MAPPING,
    AutoConfig,
    BertForMaskedLM,
    ImageProcessingMixin,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.image_utils import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    IMAGENET_STANDARD_MEAN,
    IMAGENET_STANDARD_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)

from mapvl.modeling import MapvlConfig, RetrievalConfig, SwinPDEConfig, UniVLConfig
from mapvl.modeling.towers import IMAGE_TOWER_TYPES, get_backbone_options
from mapvl.training.data.examples import Example
from mapvl.training.engine.checkpoints import make_config, suppress_loading_logs
from mapvl.training.initialization.bert import BERT_SIZES, convert_bert_for_swinpde, convert_bert_for_univl
from mapvl.training.initialization.blip import load_blip_fusion_encoder, load_blip_image_encoder
from mapvl.training.initialization.state_dict import ConfigValues, StateDict, read_state_dict
from mapvl.training.initialization.swin import convert_video_swin, inflate_swin
from mapvl.training.initialization.tokenizers import build_tokenizer, get_special_token_ids, load_tokenizer
from mapvl.training.utils.errors import UsageError, format_list

PIXEL_STATISTICS = {
    "vit": (IMAGENET_STANDARD_MEAN, IMAGENET_STANDARD_STD),
    "dinov2": (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    "clip_vision_model": (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD),
    "swin": (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    "siglip_vision_model": (IMAGENET_STANDARD_MEAN, IMAGENET_STANDARD_STD),
}


def load_image_tower(name: str, drop_blocks: int) -> tuple[ConfigValues, StateDict]:
    """Returns the config values and weights of the image tower `name`, without its last `drop_blocks` blocks."""
    config = load_tower_config(name, "--image_tower")
    if config.model_type == "blip":
        return load_blip_image_encoder(name, config, drop_blocks)
    config = getattr(config, "vision_config", config)
    if config.model_type not in IMAGE_TOWER_TYPES:
        raise UsageError(f"--image_tower {name} is a {config.model_type}, not one of {format_list(IMAGE_TOWER_TYPES)}")
    config.num_hidden_layers -= drop_blocks
    if hasattr(config, "stage_names"):  # DINOv2 lists its blocks.
        config = type(config)(**config.to_dict() | {"out_features": None, "out_indices": None, "stage_names": None})
    tower = load_pretrained_model(name, "--image_tower", config)
    return {"vision_config": tower.config}, tower.state_dict(prefix="image_tower.backbone.")


def load_video_tower(name: str, config_values: ConfigValues, drop_blocks: int) -> tuple[ConfigValues, StateDict]:
    """Returns the same for SwinPDE, which also takes a Swin."""
    if not Path(name).is_file():
        config = load_tower_config(name, "--image_tower")
        if getattr(config, "vision_config", config).model_type in IMAGE_TOWER_TYPES:
            return load_image_tower(name, drop_blocks)
        if config.model_type != "swin":
            expected_types = format_list(("swin", *IMAGE_TOWER_TYPES))
            raise UsageError(f"--image_tower {name} is a {config.model_type}, not one of {expected_types}")
    values, weights = load_video_swin(name, config_values)
    return values | {"vision_config": None}, weights


def load_video_swin(name: str, config_values: ConfigValues) -> tuple[ConfigValues, StateDict]:
    """Returns the same for a Video Swin file, or for a 2-D Swin, inflated to `patch_size` and `window_size`."""
    if Path(name).is_file():
        weights = read_state_dict(Path(name))
        try:
            return convert_video_swin(weights)
        except UsageError as error:
            raise UsageError(f"--image_tower {name}: {error}") from None
    config = load_tower_config(name, "--image_tower")
    expected_values = {"mlp_ratio": 4, "qkv_bias": True, "use_absolute_embeddings": False}
    if unsupported_fields := [key for key, value in expected_values.items() if getattr(config, key, None) != value]:
        field = unsupported_fields[0]
        raise UsageError(f"--image_tower {name} is not a standard Swin: {field}={getattr(config, field, None)}")
    target_config = make_config(
        {key: config_values[key] for key in ("model_type", "patch_size", "window_size") if key in config_values}
    )
    assert isinstance(target_config, SwinPDEConfig)
    weights = load_pretrained_model(name, "--image_tower", config).state_dict()
    return inflate_swin(weights, config.window_size, target_config.patch_size[0], target_config.window_size[0])


def load_text_tower(
    name: str | None, config_values: ConfigValues, examples: Sequence[Example]
) -> tuple[PreTrainedTokenizerBase, ConfigValues, StateDict]:
    """Returns MAP's tokenizer, config values and text weights. Without a `name`, the tokenizer is built anew."""
    if name:
        if (config := load_tower_config(name, "--text_tower")).model_type == "blip":
            raise UsageError(f"--text_tower {name} is a BLIP, whose fusion layers fit only UniVL")
        tower = load_pretrained_model(name, "--text_tower", config)
        return load_tokenizer(name), {"text_config": tower.config}, tower.state_dict(prefix="text_tower.backbone.")
    tokenizer = build_tokenizer(example.text for example in examples)
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return tokenizer, {"text_config": {"model_type": "bert"} | config_values.get("text_config", {}) | sizes}, {}


def load_text_layers(
    name: str | None, config_values: ConfigValues, examples: Sequence[Example]
) -> tuple[PreTrainedTokenizerBase, ConfigValues, StateDict]:
    """Returns the same for UniVL or SwinPDE, whose layers start from BERT's or BLIP's. Further layers stay random."""
    if not name:
        tokenizer = build_tokenizer(
            (text for example in examples for text in (example.text, *example.answers)), for_prompts=True
        )
        return tokenizer, get_special_token_ids(tokenizer) | {"vocab_size": len(tokenizer)}, {}
    config = load_tower_config(name, "--text_tower")
    if config.model_type == "blip" and config_values["model_type"] == "univl":
        sizes, weights = load_blip_fusion_encoder(name, config)
    else:
        sizes, weights = load_bert_layers(name, config, config_values)
    if conflicts := [size for size in sizes if config_values.get(size, sizes[size]) != sizes[size]]:
        raise UsageError(
            f"--text_tower {name} sets {format_list(conflicts)}; omit those from the options and the recipe"
        )
    tokenizer = load_tokenizer(name)
    return tokenizer, sizes | get_special_token_ids(tokenizer), weights


def load_bert_layers(
    name: str, config: PreTrainedConfig, config_values: ConfigValues
) -> tuple[ConfigValues, StateDict]:
    """Returns the sizes of the BERT `name`, and its weights under the names of `config_values["model_type"]`."""
    if (config.model_type, getattr(config, "hidden_act", None)) != ("bert", "gelu"):
        raise UsageError(f"--text_tower {name} is a {config.model_type}, but this model needs a BERT with GELU")
    is_univl, num_text_layers = (
        config_values["model_type"] == "univl",
        config_values.get("num_text_layers", UniVLConfig.num_text_layers),
    )
    if is_univl and num_text_layers > config.num_hidden_layers:
        raise UsageError(f"--num_text_layers {num_text_layers} is more than the {config.num_hidden_layers} of {name}")
    with suppress_loading_logs():
        bert, loading_info = BertForMaskedLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if missing_keys := [key for key in loading_info["missing_keys"] if not key.startswith("cls.")]:
        raise UsageError(f"--text_tower {name} lacks the weights {format_list(sorted(missing_keys), 3)}")
    weights = {key: tensor for key, tensor in bert.state_dict().items() if key not in loading_info["missing_keys"]}
    weights.setdefault("cls.predictions.decoder.weight", weights["bert.embeddings.word_embeddings.weight"])
    converted = convert_bert_for_univl(weights, num_text_layers) if is_univl else convert_bert_for_swinpde(weights)
    return {size: getattr(config, size) for size in BERT_SIZES}, converted


def load_tower_config(name: str, option: str) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {option} {name}: {error}") from None


def load_pretrained_model(name: str, option: str, config: PreTrainedConfig) -> PreTrainedModel:
    """Loads the base model `name` in fp32, and raises `UsageError` if it lacks a weight."""
    with suppress_loading_logs():
        tower, loading_info = MODEL_MAPPING[type(config)].from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **get_backbone_options(config)
        )
    if loading_info["missing_keys"]:
        raise UsageError(f"{option} {name} lacks the weights {format_list(sorted(loading_info['missing_keys']), 3)}")
    # A published config must not have a local path, or the labels of a head that was not loaded.
    tower.config.name_or_path, tower.config.architectures, tower.config.num_labels = "", None, 2
    return tower


def get_pixel_settings(tower: str | None, config: MapvlConfig) -> dict[str, Any]:
    """Returns the `image_mean`, `image_std` and `resample` of the tower's saved processor.

    A tower without one gets the statistics of its model type. Video Swin keeps the `resample` of SwinPDE's processor.
    """
    assert isinstance(config, RetrievalConfig | SwinPDEConfig)
    model_type = "swin" if config.vision_config is None else config.vision_config.model_type
    mean, std = PIXEL_STATISTICS[model_type]
    stored: dict[str, Any] = {}
    if tower is not None and (not Path(tower).exists() or any(Path(tower).glob("*processor_config.json"))):
        stored, _ = ImageProcessingMixin.get_image_processor_dict(tower)
    resample = None if model_type == "swin" else stored.get("resample")
    return {
        "image_mean": stored.get("image_mean", mean),
        "image_std": stored.get("image_std", std),
        "resample": resample,
    }
