"""SwinBERT's weights (Lin et al., CVPR 2022) as a SwinPDE whose PDE is the identity."""

import math
from pathlib import Path
from typing import Any

from mapvl.modeling import SwinPDEConfig, SwinPDEForConditionalGeneration
from mapvl.training.data.readers.text_files import read_json
from mapvl.training.engine.checkpoints import make_config
from mapvl.training.initialization.bert import convert_bert_for_swinpde
from mapvl.training.initialization.state_dict import (
    StateDict,
    count_layers,
    extract_prefixed_weights,
    infer_num_heads,
    load_converted_state_dict,
    rename_key,
    report_missing_keys,
)
from mapvl.training.initialization.swin import convert_video_swin
from mapvl.training.utils.errors import UsageError

VIDEO_MASK_KEY = "learn_vid_att.weight"
RENAMES = {r"^fc\.": "projection.0.", r"^trans_encoder\.bert\.img_embedding": "projection.1"}
CAPTION_LENGTH = 20  # with [CLS] and [SEP]


def read_training_settings(source: Path) -> dict[str, Any]:
    """Returns the `log/args.json` that a release has beside its `best-checkpoint` directory, or `{}`."""
    path = source.absolute().parent.parent / "log" / "args.json"
    settings = read_json(path) if path.is_file() else {}
    return settings if isinstance(settings, dict) else {}


def convert_to_swinpde(
    weights: StateDict, num_heads: int | None, settings: dict[str, Any]
) -> SwinPDEForConditionalGeneration:
    swin_config, state_dict = convert_video_swin(extract_prefixed_weights(weights, "swin."))
    bert_weights = extract_prefixed_weights(weights, "trans_encoder.")
    with report_missing_keys("SwinBERT"):
        config = make_config(
            swin_config | infer_clip_sizes(weights, swin_config, settings) | infer_config_sizes(bert_weights, num_heads)
        )
        state_dict |= {rename_key(name, RENAMES): tensor for name, tensor in weights.items()}
        state_dict |= convert_bert_for_swinpde(bert_weights)
    assert isinstance(config, SwinPDEConfig)
    if VIDEO_MASK_KEY in weights:
        state_dict["video_mask.bias"] = weights[VIDEO_MASK_KEY].view(config.num_video_tokens, -1)
    model = SwinPDEForConditionalGeneration(config)
    load_converted_state_dict(model.swinpde, state_dict, optional="video_pde")
    model.generation_config.update(max_length=CAPTION_LENGTH, forced_eos_token_id=config.eos_token_id)
    return model.eval()


def infer_clip_sizes(weights: StateDict, swin_config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the clip's config values. The learned mask's size gives the token count, and so the frame count."""
    image_size = settings.get("img_res", 224)
    if VIDEO_MASK_KEY not in weights:
        return {"image_size": image_size, "num_frames": settings.get("max_num_frames", 32), "video_mask": "none"}
    patch_frames, patch_side, _ = swin_config["patch_size"]
    num_tokens = math.isqrt(len(weights[VIDEO_MASK_KEY]))
    grid_side = math.ceil(image_size / patch_side / 2 ** (len(swin_config["swin_depths"]) - 1))
    num_time_steps, remainder = divmod(num_tokens, grid_side**2)
    if remainder:
        raise UsageError(f"{num_tokens} video tokens do not divide into frames of {image_size} px; pass --image_size")
    mask_form = "hard" if settings.get("sparse_mask_soft2hard") else "swinbert"
    return {"image_size": image_size, "num_frames": num_time_steps * patch_frames, "video_mask": mask_form}


def infer_config_sizes(bert_weights: StateDict, num_heads: int | None) -> dict[str, Any]:
    vocab_size, hidden_size = bert_weights["bert.embeddings.word_embeddings.weight"].shape
    return {
        "model_type": "swinpde",
        "projection_dim": bert_weights["bert.img_embedding.weight"].shape[1],
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": len(bert_weights["bert.encoder.layer.0.intermediate.dense.weight"]),
        "num_attention_heads": infer_num_heads(hidden_size, num_heads),
        "num_pde_heads": math.gcd(6, hidden_size // 2),
        "num_hidden_layers": count_layers(bert_weights, "bert.encoder.layer."),
        "max_position_embeddings": len(bert_weights["bert.embeddings.position_embeddings.weight"]),
        "task": "caption",
        "trained_parts": ["generation"],
        "recipe": "swinpde-base",
    }
