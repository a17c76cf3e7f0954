"""Transformers' base classes, with the inherited members that mapvl uses declared for the type checker.

mypy skips Transformers, so every attribute of a direct subclass would be `Any`, a misspelled one included.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

if TYPE_CHECKING:
    from dataclasses import dataclass

    @dataclass(init=False)
    class ConfigBase:
        model_type: ClassVar[str]
        architectures: list[str] | None = None
        id2label: dict[int, str] = ...  # type: ignore[assignment]
        label2id: dict[str, int] = ...  # type: ignore[assignment]
        num_labels: int = ...  # type: ignore[assignment]
        problem_type: str | None = None
        auto_map: dict[str, str] = ...  # type: ignore[assignment]
        custom_pipelines: dict[str, Any] = ...  # type: ignore[assignment]

        def __init__(self, **values: Any) -> None: ...
        def __post_init__(self, **values: Any) -> None: ...
        @classmethod
        def get_config_dict(cls, name: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]: ...
        def get_text_config(self) -> Any: ...
        def to_dict(self) -> dict[str, Any]: ...
        def update(self, values: dict[str, Any]) -> None: ...

    class ModelBase(nn.Module):
        config: Any
        config_class: ClassVar[Any]
        base_model: Any
        base_model_prefix: ClassVar[str]
        generation_config: Any
        device: torch.device
        dtype: torch.dtype
        _auto_class: ClassVar[str | None]

        def __init__(self, config: Any) -> None: ...
        def __getattr__(self, name: str) -> object: ...  # type: ignore[override]
        @classmethod
        def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any: ...
        @classmethod
        def can_generate(cls) -> bool: ...
        def save_pretrained(self, *args: Any, **kwargs: Any) -> None: ...
        def post_init(self) -> None: ...
        def get_input_embeddings(self) -> nn.Embedding: ...
        def get_output_embeddings(self) -> nn.Linear | None: ...
        def _init_weights(self, module: nn.Module) -> None: ...
        def to(self, *args: Any, **kwargs: Any) -> Self: ...

    class GenerationBase:
        def generate(self, *args: Any, **kwargs: Any) -> Any: ...
        def _check_early_stop_heuristic(self, *args: Any, **kwargs: Any) -> torch.Tensor: ...

else:
    ConfigBase, ModelBase, GenerationBase = PreTrainedConfig, PreTrainedModel, GenerationMixin
