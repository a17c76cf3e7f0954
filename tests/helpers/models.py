"""Tiny configs and random model inputs."""

import torch

from mapvl.modeling import MapConfig, SwinPDEConfig, UniVLConfig

SIZES = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TOWERS = {
    "vit": SIZES,
    "dinov2": {"hidden_size": 24, "mlp_ratio": 2, "num_hidden_layers": 2, "num_attention_heads": 2},
    "clip_vision_model": SIZES,
    "siglip_vision_model": SIZES,
}
TEXT_TOWERS = {
    "bert": SIZES,
    "roberta": SIZES,
    "distilbert": {"dim": 24, "hidden_dim": 32, "n_layers": 2, "n_heads": 2},
    "electra": SIZES | {"embedding_size": 16},
}


def make_tiny_map_config(image_tower="vit", text_tower="bert", **values):
    defaults = {
        "vision_config": {"model_type": image_tower, "image_size": 32, "patch_size": 8, **IMAGE_TOWERS[image_tower]},
        "text_config": {"model_type": text_tower, "vocab_size": 60, "pad_token_id": 1, **TEXT_TOWERS[text_tower]},
        "image_size": 32,
        "max_text_length": 12,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_fusion_layers": 2,
        "num_pde_heads": 2,
    }
    return MapConfig(**defaults | values)


def make_tiny_univl_config(**values):
    """Token ids 0 to 3 are [CLS], [PAD], [SEP] and [MASK]. The image tower's `hidden_size` is below the model's."""
    defaults = {
        "vision_config": {"model_type": "vit", "image_size": 32, "patch_size": 8, **SIZES},
        "image_size": 32,
        "vocab_size": 60,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_text_layers": 2,
        "num_fusion_layers": 2,
        "max_position_embeddings": 32,
        "max_text_length": 12,
        "projection_dim": 16,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "mask_token_id": 3,
    }
    return UniVLConfig(**defaults | values)


def make_tiny_swinpde_config(**values):
    """Has the token ids of `make_tiny_univl_config`. A video is 3 x 3 x 3 tokens, so its windows need padding."""
    video = {"num_frames": 6, "image_size": 24, "window_size": [2, 4, 4], "projection_dim": 12, "num_pde_heads": 2}
    swin = {"swin_width": 8, "swin_depths": [2, 2], "swin_heads": [1, 2], "num_hidden_layers": 2}
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "initializer_range", "max_text_length")
    text = {name: getattr(make_tiny_univl_config(), name) for name in (*names, *SwinPDEConfig.derived_fields)}
    return SwinPDEConfig(**video | swin | text | values)


def make_frame_tower_values(image_tower="siglip_vision_model"):
    """Returns the fields with which a tiny SwinPDE encodes each frame as a summary token and 2 x 2 patches."""
    vision_config = {"model_type": image_tower, "image_size": 24, "patch_size": 8, **IMAGE_TOWERS[image_tower]}
    return {"vision_config": vision_config, "image_grid": 2}


def make_random_inputs(lengths=(7, 3, 5, 4), side=32):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    input_ids = torch.randint(5, 60, mask.shape).masked_fill(mask == 0, 1)
    return {"pixel_values": torch.randn(len(lengths), 3, side, side), "input_ids": input_ids, "attention_mask": mask}


def make_inputs_with_special_tokens(lengths=(7, 3, 5, 4)):
    """Returns random inputs whose texts begin with [CLS] and end with [SEP]."""
    inputs = make_random_inputs(lengths)
    inputs["input_ids"][:, 0] = 0
    inputs["input_ids"][torch.arange(len(lengths)), torch.tensor(lengths) - 1] = 2
    return inputs


def select_unpadded_row(inputs, row):
    """Returns one row of a batch, without its padding."""
    length = inputs["attention_mask"][row].sum()
    return {
        name: values[row, None] if values.ndim > 2 else values[row, None, :length] for name, values in inputs.items()
    }


def perturb_weights(model):
    """Adds noise to all weights, so that no zero-initialized layer hides a bug. Returns `model` in evaluation mode."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()
