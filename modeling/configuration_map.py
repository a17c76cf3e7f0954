"""MAP's configuration."""

from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from .configuration_base import PdeConfig, RetrievalConfig

CLIP_VIT_B16_WITHOUT_LAST_BLOCK = {"patch_size": 16, "num_hidden_layers": 11}
ROBERTA_BASE = {"vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5}


@strict
class MapConfig(RetrievalConfig, PdeConfig):
    """MAP's sizes, objectives and training record. The defaults are the paper's base model."""

    model_type = "map"
    sub_configs_defaults = {
        "vision_config": SubConfigSpec(AutoConfig, "clip_vision_model", CLIP_VIT_B16_WITHOUT_LAST_BLOCK),
        "text_config": SubConfigSpec(AutoConfig, "roberta", ROBERTA_BASE),
    }

    text_config: Any = None
    image_size: int = 288
    cross_attention_reads_layer_input: bool = False
    num_samples: int = 5

    ambiguity_weight: float | int = 0.0
    distance_scale: float | int = -0.005  # a of Eq. 5
    distance_shift: float | int = 6.0  # b of Eq. 5
    normalize_means: bool = False
    neighbor_weight: float | int = 0.0
    neighbor_bank_sizes: dict[str, int] | None = None

    num_negatives: int = 15
    images_per_example: int = 1
    hypothesis_templates: list[str] | None = None

    minimum_values = {"num_samples": 0, "ambiguity_weight": 0, "neighbor_weight": 0}
    derived_fields: ClassVar[tuple[str, ...]] = ("hypothesis_templates", "neighbor_bank_sizes")

    def validate_map(self) -> None:
        if self.distance_scale >= 0:
            raise ValueError(f"distance_scale must be negative, not {self.distance_scale}")
