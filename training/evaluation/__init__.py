"""Prediction, retrieval ranking and calibration fitting."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mapvl.training.evaluation.evaluator import evaluate_model

__all__ = ["evaluate_model"]


def __getattr__(name: str) -> Any:
    """Imports `evaluate_model` on first use: it imports the tasks, which import this package's other modules."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mapvl.training.evaluation.evaluator import evaluate_model

    return evaluate_model
