"""What every model shares: loading, saving with its code, parameter groups and the record of trained components."""

from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .calibration import CalibrationParameters
from .configuration_base import MapvlConfig
from .layers import ConstantLinear, LearnedBias
from .losses import sum_loss_terms
from .migration import WEIGHT_RENAMES
from .outputs import LossTerms
from .pde import HeadAttention, PdePath, ProbabilityDistributionEncoder
from .precision import set_precision
from .text_transformer import PackedAttention
from .typed_bases import ModelBase

# For each task: the name of its pipeline, the class in `pipelines.py`, and the Auto class that loads its model.
PIPELINES = {
    **dict.fromkeys(
        (None, "pretraining", "retrieval"), ("image-text-matching", "ImageTextMatchingPipeline", "AutoModel")
    ),
    "vqa": ("visual-question-answering", "VisualQuestionAnsweringPipeline", "AutoModelForVisualQuestionAnswering"),
    "entailment": ("visual-entailment", "ClassificationPipeline", "AutoModelForSequenceClassification"),
    "reasoning": ("visual-reasoning", "ClassificationPipeline", "AutoModelForSequenceClassification"),
    "classification": ("image-labelling", "ClassificationPipeline", "AutoModelForImageClassification"),
    "caption": ("captioning", "CaptioningPipeline", "AutoModel"),
}


class UntrainedPartError(ValueError):
    """An output was requested from weights that are random, or whose inputs have changed since they were trained."""


class ParameterGroup(StrEnum):
    """The groups that have a learning rate of their own and can be frozen. A tied weight belongs to the first."""

    IMAGE_TOWER = "image_tower"
    TEXT_TOWER = "text_tower"
    FUSION = "fusion"
    PDE = "pde"
    HEAD = "head"


ModuleGroups = Mapping[ParameterGroup, Iterable[nn.Module | None]]


class TrainingTracker:
    """Records which components a backward pass through `forward`'s loss has reached. A compiled graph can update it."""

    def __init__(self) -> None:
        self.components: dict[str, bool] = {}
        self.is_config_stale = False

    def mark_trained(self, components: Iterable[str]) -> None:
        for component in components:
            self.components[component] = True
        self.is_config_stale = True


class MapvlPreTrainedModel(ModelBase):
    """The base class of all models."""

    config: MapvlConfig
    main_input_name = "input_ids"
    input_modalities = ("image", "text")
    accepts_loss_kwargs = False  # The losses are means, so Trainer must divide them for gradient accumulation.
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["PostNorm", "TextLayer", "SwinBlock", "ProbabilityDistributionEncoder", "MaskedLMHead"]

    auto_map: ClassVar[dict[str, str]]  # the classes that open every checkpoint that this class saves
    task_name: str  # the `config.task` that this class trains
    components: tuple[str, ...]  # the names in `config.trained_parts` whose weights this class holds

    def __init__(self, config: MapvlConfig) -> None:
        super().__init__(config)
        self.training_tracker = TrainingTracker()

    @classmethod
    def from_pretrained(cls, *args: Any, use_kernels: bool = False, **kwargs: Any) -> Any:
        """Loads a checkpoint of any format. `use_kernels` is off, because Hub kernels need a network on a GPU."""
        kwargs["key_mapping"] = WEIGHT_RENAMES | (kwargs.get("key_mapping") or {})
        result = super().from_pretrained(*args, use_kernels=use_kernels, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        # `save_pretrained` reverses the conversions of loading, but must write the current format.
        model._weight_conversions = [
            conversion
            for conversion in model._weight_conversions
            if conversion.source_patterns[0] not in WEIGHT_RENAMES
        ]
        return result

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Saves a config that lists only the classes and the trained components that are saved with it."""
        self.update_training_record()
        config, trained_parts = self.config, self.config.trained_parts
        config.auto_map = dict(self.auto_map)
        name, class_name, auto_class = self.get_pipeline_spec()
        pipelines = {name: {"impl": f"pipelines.{class_name}", "pt": [auto_class]}}
        config.custom_pipelines = pipelines if auto_class in ("AutoModel", self._auto_class) else {}
        config.trained_parts = trained_parts and [part for part in trained_parts if part in self.components]
        try:
            super().save_pretrained(*args, **kwargs)
        finally:
            config.trained_parts = trained_parts

    def get_pipeline_spec(self) -> tuple[str, str, str]:
        """Returns the entry of `PIPELINES` for `config.task`. A task that has none gets that of this class's task."""
        if self.config.task is None:
            return PIPELINES["caption" if "video" in self.input_modalities else None]
        return PIPELINES.get(self.config.task) or PIPELINES.get(self.task_name, PIPELINES[None])

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ConstantLinear | HeadAttention | LearnedBias):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def with_precision(self, precision: str) -> Self:
        """Converts the model in place for inference, and returns it.

        Args:
            precision: `fp32`, `bf16` or `int8`. Returning to `fp32` restores the exact weights.
        """
        set_precision(self, precision)
        return self

    def get_attention_mask(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        """Returns `attention_mask`, or by default all of `inputs_embeds` or the `input_ids` that are not padding."""
        if attention_mask is not None:
            return attention_mask
        if inputs_embeds is not None:
            return torch.ones_like(inputs_embeds[..., 0], dtype=torch.long)
        if input_ids is None:
            raise ValueError("pass input_ids, inputs_embeds, or text_states together with their attention_mask")
        return (input_ids != self.config.get_text_config().pad_token_id).long()

    # PEFT adapters

    @property
    def _checkpoint_conversion_mapping(self) -> dict[str, str]:
        """PEFT renames an adapter's weights by it, so that one that was trained on a task class fits the base model."""
        return {rf"^{self.base_model_prefix}\.": ""} if self.base_model is self else {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # PEFT has no hook, but each of its ways to add adapters ends by setting this.
            self.drop_fitted_values()
            self.untie_adapted_embeddings()

    def untie_adapted_embeddings(self) -> None:
        """Gives the decoder its own weight if PEFT changes it or the embeddings, since merging would change both."""
        if not getattr(self.config, "tie_word_embeddings", False) or (decoder := self.get_output_embeddings()) is None:
            return
        embeddings = self.get_input_embeddings()
        if any(hasattr(module, "base_layer") for module in (*embeddings.modules(), *decoder.modules())):
            shared = set(embeddings.parameters())
            for module in decoder.modules():
                if isinstance(module, nn.Linear) and module.weight in shared:
                    module.weight = nn.Parameter(module.weight.detach().clone(), module.weight.requires_grad)
            self.config.update({"tie_word_embeddings": False})
        else:  # `modules_to_save` may have replaced either by a copy.
            self.config.update({"tie_word_embeddings": decoder.weight is embeddings.weight})

    # Trained components and calibration

    def is_trained(self, component: str) -> bool:
        """Whether `config.trained_parts` lists `component`. A model built from a bare config has no restrictions."""
        return self.config.trained_parts is None or component in self.config.trained_parts

    def is_component_available(self, component: str) -> bool:
        """Whether `component` may give outputs: always in training mode, and otherwise if it is trained."""
        return self.training or self.is_trained(component)

    def check_component_trained(self, component: str) -> None:
        if not self.is_component_available(component):
            raise UntrainedPartError(
                f"this checkpoint's {component} part is not trained (config.trained_parts: "
                f"{', '.join(self.config.trained_parts or ['nothing'])}); train it first"
            )

    def get_calibration(self, kind: str) -> CalibrationParameters | None:
        """Returns the stored calibration of one kind of prediction."""
        self.update_training_record()
        return (self.config.calibration or {}).get(kind)

    def get_trainable_components(self) -> list[str]:
        """Returns the components that this class's complete loss trains, as `config.trained_parts` names them."""
        raise NotImplementedError

    def reduce_losses(self, terms: LossTerms, omitted_components: Collection[str] = ()) -> dict[str, Any]:
        """Returns the loss fields of an output, and arranges that training on the loss updates the config.

        Args:
            omitted_components: trainable components whose inputs this batch lacks.
        """
        if not terms:  # Such as pre-training by MLM alone, on a batch without labels.
            return {"loss": next(self.parameters()).sum() * 0, "losses": {}, "loss_terms": terms}
        loss = sum_loss_terms(terms)
        if self.training and loss.requires_grad:
            components = [name for name in self.get_trainable_components() if name not in omitted_components]
            tracker = self.training_tracker
            if torch.compiler.is_compiling():
                tracker.mark_trained(components)
            else:
                loss.register_hook(lambda _: tracker.mark_trained(components))
        return {"loss": loss, "losses": {name: term.value for name, term in terms.items()}, "loss_terms": terms}

    def train(self, mode: bool = True) -> Self:
        self.update_training_record()
        return super().train(mode)

    def drop_fitted_values(self) -> None:
        """Removes what was fitted after training, and is valid only for the weights of that time."""
        self.config.calibration = None

    def update_training_record(self) -> None:
        """After training on `forward`'s loss in any loop: records what it trained, and drops the old calibration.

        Other components stay listed only if the base model under them is frozen.
        """
        config, tracker = self.config, self.training_tracker
        if not tracker.is_config_stale:
            return
        tracker.is_config_stale = False
        self.drop_fitted_values()
        config.task = self.task_name
        if config.trained_parts is not None:
            is_base_frozen = not any(parameter.requires_grad for parameter in self.base_model.parameters())
            kept = config.trained_parts if is_base_frozen else []
            config.trained_parts = list(dict.fromkeys([*kept, *tracker.components]))

    # What a trainer needs to know about the modules

    def get_module_groups(self) -> ModuleGroups:
        """Declares the modules of each parameter group. A task class adds its head to those of its base model."""
        groups = dict(self.base_model.get_module_groups())
        return groups | {ParameterGroup.HEAD: [*groups[ParameterGroup.HEAD], *self.get_task_modules()]}

    def get_task_modules(self) -> list[nn.Module]:
        """Returns the modules that a checkpoint of another task may lack, and that are then initialized anew."""
        return []

    def get_parameter_groups(self) -> dict[ParameterGroup, list[nn.Parameter]]:
        """Returns every parameter under exactly one group, in the order of `parameters()`."""
        module_groups, group_by_id = self.get_module_groups(), dict[int, ParameterGroup]()
        for group in ParameterGroup:
            for module in module_groups.get(group, ()):
                for parameter in () if module is None else module.parameters():
                    group_by_id.setdefault(id(parameter), group)
        groups: dict[ParameterGroup, list[nn.Parameter]] = {group: [] for group in module_groups}
        for name, parameter in self.named_parameters():
            if id(parameter) not in group_by_id:
                raise ValueError(f"{name} is in no parameter group; add its module to get_task_modules()")
            groups[group_by_id[id(parameter)]].append(parameter)
        return groups

    def freeze(self, names: Collection[str]) -> None:
        """Freezes the parameter groups `names`. The name `pde_mean` stands for the mean path of each PDE."""
        for group, parameters in self.get_parameter_groups().items():
            for parameter in parameters if group in names else ():
                parameter.requires_grad_(False)
        for module in self.modules() if "pde_mean" in names else ():
            if isinstance(module, ProbabilityDistributionEncoder) and module.variant != "none":
                module.mean_path.requires_grad_(False)

    def get_layers(self) -> list[nn.Module]:
        """Returns the repeated blocks, towers included. They are the units to compile."""
        block_types = GradientCheckpointingLayer | PdePath
        return [module for module in self.modules() if isinstance(module, block_types)]

    def get_sharding_units(self) -> list[nn.Module]:
        """Returns modules, innermost first, whose weights are used only while they are called. FSDP can wrap each."""
        attentions = [module for module in self.modules() if isinstance(module, PackedAttention)]
        return [*(linear for module in attentions for linear in (module.key, module.value)), *self.get_layers()]

    def clamp_parameters(self) -> None:
        """Moves bounded parameters back into their range. A trainer calls it after each optimizer step."""
