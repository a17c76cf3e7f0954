"""The config fields that several models share. `docs/reference/config.md` describes each field."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .migration import FORMAT_VERSION, migrate_config_values
from .pde import PDE_VARIANTS
from .towers import IMAGE_TOWER_TYPES
from .typed_bases import ConfigBase


@strict
class MapvlConfig(ConfigBase):
    """The sizes that every model has, and the record of its training."""

    _auto_class = "AutoConfig"
    keys_to_ignore_at_inference = ["cache", "losses", "loss_terms", "sample_logits", "mlm_logits"]

    # Each class lists its own constraints, and those of all its base classes apply too.
    minimum_values: ClassVar[dict[str, int]] = {"num_attention_heads": 1, "max_text_length": 3, "image_size": 1}
    unit_interval_fields: ClassVar[tuple[str, ...]] = ("tower_dropout", "dropout")
    choices: ClassVar[dict[str, Collection[str | None]]] = {}
    # Fields that follow from the tokenizer, the data or the run, and are therefore not training options.
    derived_fields: ClassVar[tuple[str, ...]] = (
        *("format_version", "task", "trained_parts", "recipe"),
        *("held_back_share", "calibration_share", "calibration", "base_models", "trained_on_scenes"),
    )

    image_size: int = 224
    image_grid: int | None = None
    max_text_length: int = 50
    tower_dropout: float | int = 0.0
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_attention_heads: int = 12
    dropout: float | int = 0.1
    initializer_range: float = 0.02

    format_version: int = FORMAT_VERSION
    task: str | None = None
    trained_parts: list[str] | None = None
    recipe: str | dict[str, Any] | None = None
    held_back_share: float | None = None
    calibration_share: float | None = None
    calibration: dict[str, Any] | None = None
    base_models: list[str] | None = None
    trained_on_scenes: bool | None = None

    @classmethod
    def get_config_dict(cls, name: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Reads a checkpoint's config file, and returns its fields in the current format and the unused `options`."""
        values, unused = super().get_config_dict(name, **options)
        return migrate_config_values(values), unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        return super().from_dict(migrate_config_values(config_dict), **options)  # type: ignore[misc]

    @classmethod
    def from_json_file(cls, json_file: Any) -> Any:
        return cls.from_dict(cls._dict_from_json_file(json_file))  # type: ignore[attr-defined]

    @classmethod
    def get_option_names(cls) -> set[str]:
        """Returns the fields that a recipe or the command line may set."""
        derived = {name for base in cls.__mro__ for name in vars(base).get("derived_fields", ())}
        inherited = {field.name for field in fields(PreTrainedConfig)}
        return {field.name for field in fields(cls)} - inherited - derived | {"problem_type"}

    @property
    def has_pde(self) -> bool:
        """Whether the model encodes Gaussians."""
        return False

    def validate_fields(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"this checkpoint has format {self.format_version}, which needs a newer mapvl")
        for constraints in map(vars, type(self).__mro__):
            for name, minimum in constraints.get("minimum_values", {}).items():
                if getattr(self, name) < minimum:
                    raise ValueError(f"{name} must be at least {minimum}, not {getattr(self, name)}")
            for name in constraints.get("unit_interval_fields", ()):
                if not 0 <= getattr(self, name) <= 1:
                    raise ValueError(f"{name} must lie between 0 and 1, not {getattr(self, name)}")
            for name, allowed in constraints.get("choices", {}).items():
                if getattr(self, name) not in allowed:
                    raise ValueError(f"{name} {getattr(self, name)!r} is not one of {', '.join(filter(None, allowed))}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"hidden_size {self.hidden_size} is not a multiple of num_attention_heads")


@strict
class PdeConfig(MapvlConfig):
    """For a model with a PDE."""

    pde_variant: str = "softmax"
    num_pde_heads: int = 6
    entropy_weight: float | int = 0.01  # alpha of Eq. 14
    entropy_floor: float | int = 300 / 768  # gamma of Eq. 10, per coordinate

    minimum_values = {"num_pde_heads": 1, "entropy_weight": 0}
    choices = {"pde_variant": PDE_VARIANTS}

    @property
    def has_pde(self) -> bool:
        return self.pde_variant != "none"

    def validate_pde(self) -> None:
        if self.has_pde and self.hidden_size % (2 * self.num_pde_heads):
            raise ValueError(f"hidden_size {self.hidden_size} is not a multiple of twice num_pde_heads")


@strict
class RetrievalConfig(MapvlConfig):
    """For a model with an image tower, a text tower and fusion."""

    vision_config: Any = None
    image_mean_share: float | int = 0.0
    text_mean_share: float | int = 0.0
    num_fusion_layers: int = 6

    contrastive_weight: float | int = 1.0
    mlm_weight: float | int = 1.0
    itm_weight: float | int = 1.0
    initial_temperature: float | int = 0.07

    num_negatives: int = 1
    negative_hardness: float | int = 0.0
    rerank_top_k: int = 128
    rerank_weight: float | int | None = None

    minimum_values = {
        **dict.fromkeys(["num_fusion_layers", "num_negatives"], 1),
        **dict.fromkeys(["rerank_top_k", "contrastive_weight", "mlm_weight", "itm_weight"], 0),
    }
    unit_interval_fields: ClassVar[tuple[str, ...]] = ("image_mean_share", "text_mean_share")

    def validate_retrieval(self) -> None:
        check_image_tower(self.vision_config, self.image_size)
        if self.initial_temperature <= 0:
            raise ValueError(f"initial_temperature must be above 0, not {self.initial_temperature}")


@strict
class GenerativeConfig(MapvlConfig):
    """For a model that generates with BERT's embeddings and layers. The defaults are BERT-base's."""

    vocab_size: int = 30522
    max_position_embeddings: int = 512
    pad_token_id: int = 0
    bos_token_id: int = 101  # [CLS]
    eos_token_id: int = 102  # [SEP]
    mask_token_id: int = 103
    tie_word_embeddings: bool = False
    pseudo_masks: bool = False

    derived_fields: ClassVar[tuple[str, ...]] = (
        "vocab_size",
        "pad_token_id",
        "bos_token_id",
        "eos_token_id",
        "mask_token_id",
    )

    def validate_positions(self) -> None:
        if self.max_text_length > self.max_position_embeddings:
            raise ValueError(
                f"max_text_length {self.max_text_length} is more than the {self.max_position_embeddings} positions"
            )


def check_image_tower(vision_config: PreTrainedConfig, image_size: int) -> None:
    """Raises `ValueError` unless `ImageTower` can run `vision_config` on images of `image_size` pixels."""
    if vision_config.model_type not in IMAGE_TOWER_TYPES:
        raise ValueError(f"image tower {vision_config.model_type!r} is not one of {', '.join(IMAGE_TOWER_TYPES)}")
    if image_size < vision_config.patch_size:
        raise ValueError(f"image_size {image_size} is smaller than one patch ({vision_config.patch_size})")
