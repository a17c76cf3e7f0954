"""ALBEF's pre-trained weights (Li et al., NeurIPS 2021) as a UniVL whose generation component is untrained."""

import math
from typing import Any

from mapvl.modeling import UniVLConfig, UniVLForPreTraining
from mapvl.training.engine.checkpoints import make_config
from mapvl.training.initialization.bert import convert_bert_for_univl
from mapvl.training.initialization.state_dict import (
    StateDict,
    count_layers,
    extract_prefixed_weights,
    infer_num_heads,
    load_converted_state_dict,
    rename_key,
    report_missing_keys,
    split_qkv,
)
from mapvl.training.utils.errors import UsageError

LAYER_PREFIX = "text_encoder.bert.encoder.layer."
VISION_PREFIX, BLOCK_PREFIX = "image_tower.backbone.", r"image_tower.backbone.layers.\1."
RENAMES = {
    r"^visual_encoder\.cls_token": VISION_PREFIX + "embeddings.cls_token",
    r"^visual_encoder\.pos_embed": VISION_PREFIX + "embeddings.position_embeddings",
    r"^visual_encoder\.patch_embed\.proj": VISION_PREFIX + "embeddings.patch_embeddings.projection",
    r"^visual_encoder\.norm": VISION_PREFIX + "layernorm",
    r"^visual_encoder\.blocks\.(\d+)\.norm1": BLOCK_PREFIX + "layernorm_before",
    r"^visual_encoder\.blocks\.(\d+)\.norm2": BLOCK_PREFIX + "layernorm_after",
    r"^visual_encoder\.blocks\.(\d+)\.attn\.proj": BLOCK_PREFIX + "attention.o_proj",
    r"^visual_encoder\.blocks\.(\d+)\.attn": BLOCK_PREFIX + "attention",
    r"^visual_encoder\.blocks\.(\d+)\.mlp": BLOCK_PREFIX + "mlp",
    r"^vision_proj\.": "image_head.",
    r"^text_proj\.": "text_head.",
    r"^itm_head\.": "itm_head.",
}


def convert_to_univl(weights: StateDict, num_heads: int | None) -> UniVLForPreTraining:
    if not {"text_encoder.cls.predictions.bias", "itm_head.weight"} <= weights.keys():
        raise UsageError(
            "ALBEF's pre-training heads are missing; only pre-trained checkpoints convert, not fine-tuned ones"
        )
    with report_missing_keys("ALBEF"):
        config = make_config(infer_config_sizes(weights, num_heads))
        assert isinstance(config, UniVLConfig)
        state_dict = split_qkv({rename_key(name, RENAMES): tensor for name, tensor in weights.items()}, "qkv.")
        state_dict |= convert_bert_for_univl(extract_prefixed_weights(weights, "text_encoder."), config.num_text_layers)
        state_dict["temperature.log_value"] = weights["temp"].float().log()
    model = UniVLForPreTraining(config)
    load_converted_state_dict(model.univl, state_dict)
    return model.eval()


def infer_config_sizes(weights: StateDict, num_heads: int | None) -> dict[str, Any]:
    """Returns the config values that follow from the shapes of `weights`."""
    image_hidden_size, _, patch_size, _ = weights["visual_encoder.patch_embed.proj.weight"].shape
    vocab_size, hidden_size = weights["text_encoder.bert.embeddings.word_embeddings.weight"].shape
    image_size = patch_size * math.isqrt(weights["visual_encoder.pos_embed"].shape[1] - 1)
    num_fusion_layers = sum(
        name.endswith(".crossattention.self.query.weight") for name in extract_prefixed_weights(weights, LAYER_PREFIX)
    )
    return {
        "model_type": "univl",
        "vision_config": {
            "model_type": "vit",
            "image_size": image_size,
            "patch_size": patch_size,
            "hidden_size": image_hidden_size,
            "intermediate_size": len(weights["visual_encoder.blocks.0.mlp.fc1.weight"]),
            "num_hidden_layers": count_layers(weights, "visual_encoder.blocks."),
            "num_attention_heads": infer_num_heads(image_hidden_size, num_heads),
            "layer_norm_eps": 1e-6,
        },
        "image_size": image_size,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": len(weights[f"{LAYER_PREFIX}0.intermediate.dense.weight"]),
        "num_attention_heads": infer_num_heads(hidden_size, num_heads),
        "num_text_layers": count_layers(weights, LAYER_PREFIX) - num_fusion_layers,
        "num_fusion_layers": num_fusion_layers,
        "max_position_embeddings": len(weights["text_encoder.bert.embeddings.position_embeddings.weight"]),
        "projection_dim": len(weights["text_proj.weight"]),
        "use_albef_preprocessing": True,
        "task": "pretraining",
        "trained_parts": ["contrastive", "matching", "masked_words"],
        "recipe": "univl-base",
    }
