"""Adds PEFT adapters to a run's model: which layers get one, and which modules train in full."""

import copy
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from torch import nn
lazy import peft
lazy from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists

from mapvl.modeling import MapvlPreTrainedModel, ParameterGroup
from mapvl.training.utils.errors import UsageError

LORA_SCALE = 2  # `lora_alpha / r`
# A checkpoint that has only these components, such as a converted SigLIP, has random fusion layers.
COMPONENTS_WITHOUT_FUSION = {"contrastive", "sampling"}
# The model indexes these or iterates over them, which PEFT's wrapper of a module does not support.
CONTAINER_TYPES = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def unwrap_peft_model(module: Any) -> MapvlPreTrainedModel:
    """Returns the model inside a PEFT model, whose layers include the adapters. Any other model is unchanged."""
    return cast(MapvlPreTrainedModel, module.get_base_model() if is_peft_model(module) else module)


def build_lora_config(rank: int) -> peft.LoraConfig:
    return peft.LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank)


def check_peft_config(config: object) -> None:
    if not isinstance(config, peft.PeftConfig):
        raise UsageError(f"peft_config must be a PeftConfig such as LoraConfig, not a {type(config).__name__}")
    if not hasattr(config, "target_modules") or config.is_adaption_prompt:
        raise UsageError(f"peft_config is a {type(config).__name__}, whose adapters cannot be merged into the weights")


def describe_peft_config(config: peft.PeftConfig | None) -> dict[str, Any]:
    """Returns its entry in the run's description: the fields that are set, as JSON values."""
    if config is None:
        return {}
    values = {name: value for name, value in config.to_dict().items() if value and name != "peft_version"}
    return {
        "peft_config": json.loads(
            json.dumps(values, default=lambda item: sorted(item) if isinstance(item, set) else str(item))
        )
    }


def choose_adapted_groups(initial_config: Mapping[str, Any]) -> list[ParameterGroup]:
    """Returns the groups that have trained weights to adapt. `initial_config` is empty for a new model."""
    towers, components = [ParameterGroup.IMAGE_TOWER, ParameterGroup.TEXT_TOWER], initial_config.get("trained_parts")
    has_trained_fusion = initial_config and (components is None or set(components) - COMPONENTS_WITHOUT_FUSION)
    return [*towers, ParameterGroup.FUSION, ParameterGroup.PDE] if has_trained_fusion else towers


def add_adapters(
    model: MapvlPreTrainedModel, config: peft.PeftConfig, adapted_groups: Collection[str], base_name: str | None
) -> nn.Module:
    """Changes `model` in place, and returns the PEFT model around it. `config` is not changed.

    Unless `config` has `target_modules`, they are the trainable linear layers of `adapted_groups`. The task's head and
    the trainable modules of the other groups become `modules_to_save`. Tied embeddings stay frozen.

    Args:
        base_name: the checkpoint that a saved adapter names as its base.
    """
    config = copy.deepcopy(config)
    groups = model.get_parameter_groups()
    adapted = {parameter for group in adapted_groups for parameter in groups.get(ParameterGroup(group), ())}
    task_parameters = {parameter for module in model.get_task_modules() for parameter in module.parameters()}
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad} - find_tied_parameters(model)
    if not (config.target_modules or getattr(config, "target_parameters", None)):
        config.target_modules = set(find_linear_layers(model, (trainable & adapted) - task_parameters))
        if not config.target_modules:
            raise UsageError("no layer is left for LoRA, because --freeze covers all of --lora_targets")
    targets = [module for name, module in model.named_modules() if check_target_module_exists(config, name)]
    if config.target_modules and config.target_modules != "all-linear" and not targets:
        raise UsageError(f"peft_config.target_modules={config.target_modules!r} matches no module of the model")
    adapted.update(parameter for module in targets for parameter in module.parameters())
    saved_names = find_covering_modules(model, trainable - (adapted - task_parameters))
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *saved_names])) or None
    try:
        peft_model = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise UsageError(f"peft_config does not fit the model: {str(error).splitlines()[0]}") from None
    peft_model.active_peft_config.base_model_name_or_path = base_name
    return peft_model


def get_portable_name(model: MapvlPreTrainedModel, name: str) -> str:
    """Returns a module's name in the base model. PEFT matches by suffix, so it finds the module in every class."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def find_tied_parameters(model: nn.Module) -> set[nn.Parameter]:
    unique_names = dict(model.named_parameters())
    return {item for name, item in model.named_parameters(remove_duplicate=False) if name not in unique_names}


def find_linear_layers(model: MapvlPreTrainedModel, parameters: set[nn.Parameter]) -> Iterator[str]:
    """Yields the names of the linear layers whose weight is in `parameters`."""
    # `MultiheadAttention`, in SigLIP's pooling head, reads this layer's weight and so would bypass an adapter.
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and module.weight in parameters and module not in bypassed:
            yield get_portable_name(model, name)


def find_covering_modules(model: MapvlPreTrainedModel, parameters: set[nn.Parameter]) -> list[str]:
    """Returns the names of the outermost modules that PEFT can wrap and whose parameters are all in `parameters`."""
    all_names = [f".{name}" for name, _ in model.named_modules()]

    def visit(parent: nn.Module, prefix: str) -> Iterator[str]:
        for child_name, module in parent.named_children():
            name, own_parameters = get_portable_name(model, prefix + child_name), set(module.parameters())
            if own_parameters.isdisjoint(parameters):
                continue
            is_ambiguous = any(module.children()) and sum(other.endswith(f".{name}") for other in all_names) > 1
            if own_parameters <= parameters and not (isinstance(module, CONTAINER_TYPES) or is_ambiguous):
                yield name
            else:
                yield from visit(module, f"{prefix}{child_name}.")

    return list(visit(model, ""))


def list_adapter_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Returns the trainable parameters of the adapters, without those of `modules_to_save`."""
    if not hasattr(model, "peft_config"):
        return []
    layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    return [parameter for layer in layers for parameter in layer.parameters() if parameter.requires_grad]
