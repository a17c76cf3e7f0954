"""The optimizer's parameter groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from mapvl.modeling import MapvlPreTrainedModel, ParameterGroup
from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.engine.adapters import list_adapter_parameters


def build_optimizer_groups(
    model: MapvlPreTrainedModel, args: MapvlTrainingArguments, is_sharded: bool, excluded: Iterable[nn.Parameter] = ()
) -> list[dict[str, Any]]:
    """Groups the trainable parameters by learning rate and weight decay. Vectors and scalars do not decay.

    A saved optimizer state identifies parameters by position, so the order of the groups and within them must not
    change.

    Args:
        is_sharded: puts scalars in separate groups, since a fused optimizer cannot mix them with sharded weights.
        excluded: trainable parameters to omit.
    """
    scales = {
        ParameterGroup.IMAGE_TOWER: args.tower_lr_scale,
        ParameterGroup.TEXT_TOWER: args.tower_lr_scale,
        ParameterGroup.FUSION: args.fusion_lr_scale,
        ParameterGroup.PDE: args.pde_lr_scale,
        ParameterGroup.HEAD: args.head_lr_scale,
    }
    rate_by_id = {
        id(parameter): args.learning_rate * scales[group]
        for group, parameters in model.get_parameter_groups().items()
        for parameter in parameters
    }
    if args.lora_learning_rate is not None:
        rate_by_id |= dict.fromkeys(map(id, list_adapter_parameters(model)), args.lora_learning_rate)
    groups = defaultdict[tuple[float, bool, bool], list[nn.Parameter]](list)
    excluded_ids = set(map(id, excluded))
    for parameter in model.parameters():
        if parameter.requires_grad and id(parameter) not in excluded_ids:
            groups[rate_by_id[id(parameter)], parameter.ndim > 1, is_sharded and parameter.ndim == 0].append(parameter)
    return [
        {"params": parameters, "lr": rate, "weight_decay": args.weight_decay * decays}
        for (rate, decays, _), parameters in sorted(groups.items(), key=lambda item: item[0])
    ]
