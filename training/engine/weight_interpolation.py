"""`--never_worse`: interpolates between the initial and the trained weights, so that recall does not regress."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mapvl.training.engine.best_step import copy_trainable_weights
from mapvl.training.tasks import Metrics

logger = logging.getLogger("mapvl")

GUARDED_METRICS = ("ir_r1", "tr_r1")
INTERPOLATION_WEIGHTS = (1.0, 0.75, 0.5, 0.25, 0.0)


@dataclass(frozen=True)
class InitialWeights:
    """A copy of the trainable parameters, on the CPU."""

    weights: dict[str, Tensor]

    @classmethod
    def from_model(cls, model: nn.Module) -> InitialWeights:
        return cls(copy_trainable_weights(model))

    @torch.no_grad()
    def interpolate_until_no_regression(self, model: nn.Module, evaluate: Callable[[], Metrics]) -> None:
        """Leaves `model` at the largest interpolation weight at which no guarded metric is below its initial value."""
        trained_weights = InitialWeights.from_model(model).weights

        def compute_recalls(interpolation_weight: float) -> list[float]:
            for name, initial in self.weights.items():
                model.get_parameter(name).copy_(initial.lerp(trained_weights[name], interpolation_weight))
            metrics = evaluate()
            return [float(metrics.get(name) or 0) for name in GUARDED_METRICS]

        initial_recalls = compute_recalls(0.0)
        for interpolation_weight in INTERPOLATION_WEIGHTS:
            recalls = compute_recalls(interpolation_weight)
            if all(recall >= initial for recall, initial in zip(recalls, initial_recalls, strict=True)):
                break
        logger.info(
            f"keeping {interpolation_weight:.0%} of the weight update: IR@1 and TR@1 on the model-selection split go "
            f"from {initial_recalls} to {recalls}"
        )
