"""SwinPDE's configuration."""

import math
from dataclasses import field
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from .configuration_base import GenerativeConfig, PdeConfig, check_image_tower


@strict
class SwinPDEConfig(GenerativeConfig, PdeConfig):
    """SwinPDE's sizes, objectives and training record. The defaults are the paper's base model."""

    model_type = "swinpde"
    sub_configs_defaults = {"vision_config": SubConfigSpec(AutoConfig, "vit", optional=True)}

    num_frames: int = 32
    vision_config: Any = None  # an image tower that encodes each frame, instead of Video Swin

    # Video Swin. Patch and window sizes are (time, height, width).
    patch_size: list[int] = field(default_factory=lambda: [2, 4, 4])
    window_size: list[int] = field(default_factory=lambda: [8, 7, 7])
    swin_width: int = 128
    swin_depths: list[int] = field(default_factory=lambda: [2, 2, 18, 2])
    swin_heads: list[int] = field(default_factory=lambda: [4, 8, 16, 32])
    drop_path_rate: float | int = 0.2

    projection_dim: int = 512
    noise_scale: float | int = 1.0
    num_hidden_layers: int = 12
    video_mask: str = "log"
    sparsity_weight: float | int = 0.5

    minimum_values = {
        **dict.fromkeys(["num_frames", "swin_width", "projection_dim", "num_hidden_layers"], 1),
        **dict.fromkeys(["sparsity_weight", "noise_scale"], 0),
    }
    unit_interval_fields = ("drop_path_rate",)
    choices = {"video_mask": ("log", "swinbert", "hard", "none")}

    @property
    def swin_output_size(self) -> int:
        return int(self.swin_width * 2 ** (len(self.swin_depths) - 1))

    @property
    def num_video_tokens(self) -> int:
        if self.vision_config is not None:
            grid_size: int = self.image_grid or self.image_size // self.vision_config.patch_size
            return self.num_frames * (1 + grid_size**2)
        frames_per_patch, *patch_sides = self.patch_size
        downsampling = 2 ** (len(self.swin_depths) - 1)
        grid = [self.image_grid or math.ceil(self.image_size / (side * downsampling)) for side in patch_sides]
        return math.ceil(self.num_frames / frames_per_patch) * math.prod(grid)

    def validate_swinpde(self) -> None:
        if self.vision_config is not None:
            check_image_tower(self.vision_config, self.image_size)
        for name in ("patch_size", "window_size"):
            if len(sizes := getattr(self, name)) != 3 or min(sizes) < 1:
                raise ValueError(f"{name} must be three sizes above 0 (time, height, width), not {sizes}")
        if not self.swin_depths or len(self.swin_depths) != len(self.swin_heads):
            raise ValueError("swin_depths and swin_heads must each have one number for each stage")
        if any(heads < 1 or self.swin_width * 2**stage % heads for stage, heads in enumerate(self.swin_heads)):
            raise ValueError(f"swin_heads {self.swin_heads} do not divide swin_width {self.swin_width} and its doubles")
