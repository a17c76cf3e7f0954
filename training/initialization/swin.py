"""Initial weights for Video Swin: an inflated 2-D Swin, or Kinetics weights in the original or torchvision format."""

import math
import re

import torch

from mapvl.training.initialization.state_dict import (
    ConfigValues,
    StateDict,
    count_layers,
    rename_key,
    report_missing_keys,
)
from mapvl.training.utils.errors import UsageError

ORIGINAL_RENAMES = {
    r"^(swin\.)?backbone\.": "",
    r"^patch_embed\.proj": "patch_embed",
    r"^patch_embed\.norm": "patch_norm",
    r"^layers\.(\d+)\.blocks": r"stages.\1",
    r"^layers\.(\d+)\.downsample": r"downsample.\1",
    r"relative_position_bias_table$": "relative_position_bias_table.weight",
    r"mlp\.(fc1|0)": "mlp.fc1",
    r"mlp\.(fc2|3)": "mlp.fc2",
}
TRANSFORMERS_RENAMES = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.norm": "patch_embed.norm",
    r"^encoder\.": "",
    r"^layernorm": "norm",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    r"attention\.o_proj": "attn.proj",
    r"attention\.(relative_position_bias\.)?": "attn.",
}


def convert_video_swin(weights: StateDict) -> tuple[ConfigValues, StateDict]:
    """Returns the config values and the renamed weights of a Video Swin in the original or torchvision format."""
    converted = {rename_key(rename_torchvision_key(name), ORIGINAL_RENAMES): tensor for name, tensor in weights.items()}
    with report_missing_keys("Video Swin"):
        kernel, table = (
            converted["patch_embed.weight"],
            converted["stages.0.0.attn.relative_position_bias_table.weight"],
        )
        if kernel.ndim != 5:
            raise UsageError("it is a 2-D Swin; pass one in Transformers' format, as a directory or a Hub ID")
        window_size = infer_window_size(len(converted["stages.0.0.attn.relative_position_index"]), len(table))
        return convert_weight_layout(converted, window_size)


def inflate_swin(
    weights: StateDict, window_side: int, patch_frames: int, window_frames: int
) -> tuple[ConfigValues, StateDict]:
    """Returns the same for a 2-D `SwinModel`, such that a static clip gives the hidden states of its one image."""
    converted = {rename_key(name, TRANSFORMERS_RENAMES | ORIGINAL_RENAMES): tensor for name, tensor in weights.items()}
    for name, tensor in list(converted.items()):
        if "q_proj" in name:
            projections = [converted.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            converted[name.replace("q_proj", "qkv")] = torch.cat(projections)
        elif "relative_position_bias_table" in name:
            converted[name] = tensor.repeat(2 * window_frames - 1, 1)
    converted["patch_embed.weight"] = (
        converted["patch_embed.weight"][:, :, None].repeat(1, 1, patch_frames, 1, 1) / patch_frames
    )
    return convert_weight_layout(converted, [window_frames, window_side, window_side])


def rename_torchvision_key(name: str) -> str:
    """Converts torchvision's `features.N`, which numbers the stages and their downsampling layers in one sequence."""

    def format_prefix(match: re.Match[str]) -> str:
        stage, is_downsampling = divmod(int(match[1]), 2)
        return f"layers.{stage}.{'downsample' if is_downsampling else 'blocks'}"

    return re.sub(r"^features\.(\d+)", format_prefix, name)


def infer_window_size(num_tokens: int, num_offsets: int) -> list[int]:
    """Returns the (time, height, width) of a window from its number of tokens and of relative position offsets."""
    for window_side in range(math.isqrt(num_tokens), 0, -1):
        window_frames, remainder = divmod(num_tokens, window_side**2)
        if not remainder and (2 * window_frames - 1) * (2 * window_side - 1) ** 2 == num_offsets:
            return [window_frames, window_side, window_side]
    raise UsageError(f"its windows of {num_tokens} tokens are not square")


def convert_weight_layout(weights: StateDict, window_size: list[int]) -> tuple[ConfigValues, StateDict]:
    """Infers the config values, and converts the patch convolution to the equivalent linear layer."""
    kernel, stages = weights["patch_embed.weight"], range(count_layers(weights, "stages."))
    values = {
        "patch_size": list(kernel.shape[2:]),
        "window_size": window_size,
        "swin_width": len(kernel),
        "swin_depths": [count_layers(weights, f"stages.{stage}.") for stage in stages],
        "swin_heads": [
            weights[f"stages.{stage}.0.attn.relative_position_bias_table.weight"].shape[1] for stage in stages
        ],
    }
    weights = weights | {"patch_embed.weight": kernel.movedim(1, -1).flatten(1)}
    return values, {f"image_tower.{name}": tensor for name, tensor in weights.items()}
