"""Converts BLIP's image encoder to a ViT, and its image-grounded text encoder to UniVL's fusion layers."""

import torch
from transformers import BlipConfig, BlipForQuestionAnswering, ViTConfig

from mapvl.modeling.layers import LAYER_NORM_EPS
from mapvl.training.engine.checkpoints import suppress_loading_logs
from mapvl.training.initialization.bert import BERT_SIZES, convert_bert_for_univl
from mapvl.training.initialization.state_dict import (
    ConfigValues,
    StateDict,
    extract_prefixed_weights,
    rename_key,
    split_qkv,
)
from mapvl.training.utils.errors import UsageError, format_list

VIT_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("image_size", "patch_size", "hidden_act", "layer_norm_eps"),
)
VIT_RENAMES = {
    r"^embeddings\.class_embedding": "embeddings.cls_token",
    r"^embeddings\.position_embedding": "embeddings.position_embeddings",
    r"^embeddings\.patch_embedding": "embeddings.patch_embeddings.projection",
    r"^encoder\.": "",
    r"\.self_attn\.projection": ".attention.o_proj",
    r"\.self_attn\.": ".attention.",
    r"\.layer_norm1": ".layernorm_before",
    r"\.layer_norm2": ".layernorm_after",
    r"^post_layernorm": "layernorm",
}


def load_blip_image_encoder(name: str, config: BlipConfig, drop_blocks: int) -> tuple[ConfigValues, StateDict]:
    """Returns the config values and weights of an image tower. BLIP's image encoder is a ViT with other names."""
    vision_config = ViTConfig(**{field: getattr(config.vision_config, field) for field in VIT_FIELDS})
    vision_config.num_hidden_layers -= drop_blocks
    weights = extract_prefixed_weights(read_blip_weights(name, "--image_tower", "vision_model."), "vision_model.")
    return {"vision_config": vision_config}, {
        f"image_tower.backbone.{rename_key(key, VIT_RENAMES)}": tensor
        for key, tensor in split_qkv(weights, "qkv.").items()
    }


def load_blip_fusion_encoder(name: str, config: BlipConfig) -> tuple[ConfigValues, StateDict]:
    """Returns the config values and weights of a UniVL in which every layer attends to the image, as in BLIP.

    BLIP's answer decoder is not loaded, apart from its vocabulary head. That head is tied to the encoder's embeddings.
    """
    text_config = config.text_config
    for field, expected in (("hidden_act", "gelu"), ("layer_norm_eps", LAYER_NORM_EPS)):
        if (value := getattr(text_config, field)) != expected:
            raise UsageError(f"--text_tower {name} has {field}={value}, but UniVL's layers have {expected}")
    weights = read_blip_weights(name, "--text_tower", "text_encoder.")
    bert = {f"bert.{key}": tensor for key, tensor in extract_prefixed_weights(weights, "text_encoder.").items()}
    bert |= {f"cls.{key}": tensor for key, tensor in extract_prefixed_weights(weights, "text_decoder.cls.").items()}
    bert["cls.predictions.decoder.weight"] = bert["bert.embeddings.word_embeddings.weight"]
    bert["bert.embeddings.token_type_embeddings.weight"] = torch.zeros(1, text_config.hidden_size)  # BLIP has none.
    sizes = {field: getattr(text_config, field) for field in BERT_SIZES}
    sizes |= {"num_text_layers": 0, "num_fusion_layers": text_config.num_hidden_layers}
    return sizes, convert_bert_for_univl(bert, num_text_layers=0)


def read_blip_weights(name: str, option: str, required_prefix: str) -> StateDict:
    """Returns the fp32 weights that the checkpoint `name` has, which must include all under `required_prefix`."""
    with suppress_loading_logs():
        blip, loading_info = BlipForQuestionAnswering.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    missing_keys = loading_info["missing_keys"]
    if required_keys := sorted(key for key in missing_keys if key.startswith(required_prefix)):
        raise UsageError(f"{option} {name} lacks the weights {format_list(required_keys, 3)}")
    return {key: tensor for key, tensor in blip.state_dict().items() if key not in missing_keys}
