"""Configs, models, the PDE and the losses. Importing this registers the models with Transformers' Auto classes.

These files are saved with every checkpoint, so they import each other only as `from .name import ...`.
"""

import transformers

from .calibration import CalibratedGenerationOutput, CalibratedPredictionOutput
from .configuration_base import GenerativeConfig, MapvlConfig, RetrievalConfig
from .configuration_map import MapConfig
from .configuration_swinpde import SwinPDEConfig
from .configuration_univl import UniVLConfig
from .gaussian import Gaussian
from .generation import GenerativePreTrainedModel
from .modeling_map import (
    MapForImageClassification,
    MapForPreTraining,
    MapForQuestionAnswering,
    MapForRetrieval,
    MapForSequenceClassification,
    MapModel,
    MapPreTrainedModel,
)
from .modeling_swinpde import SwinPDEForConditionalGeneration, SwinPDEModel, SwinPDEPreTrainedModel
from .modeling_univl import (
    UniVLForConditionalGeneration,
    UniVLForImageClassification,
    UniVLForPreTraining,
    UniVLForQuestionAnswering,
    UniVLForRetrieval,
    UniVLForSequenceClassification,
    UniVLModel,
    UniVLPreTrainedModel,
)
from .pde import ProbabilityDistributionEncoder
from .pretrained import MapvlPreTrainedModel, ParameterGroup, UntrainedPartError
from .retrieval import RetrievalModel, RetrievalPreTrainedModel

__all__ = [
    "CONFIGS",
    "CalibratedGenerationOutput",
    "CalibratedPredictionOutput",
    "Gaussian",
    "GenerativeConfig",
    "GenerativePreTrainedModel",
    "MapConfig",
    "MapForImageClassification",
    "MapForPreTraining",
    "MapForQuestionAnswering",
    "MapForRetrieval",
    "MapForSequenceClassification",
    "MapModel",
    "MapPreTrainedModel",
    "MapvlConfig",
    "MapvlPreTrainedModel",
    "ParameterGroup",
    "ProbabilityDistributionEncoder",
    "RetrievalConfig",
    "RetrievalModel",
    "RetrievalPreTrainedModel",
    "SwinPDEConfig",
    "SwinPDEForConditionalGeneration",
    "SwinPDEModel",
    "SwinPDEPreTrainedModel",
    "UniVLConfig",
    "UniVLForConditionalGeneration",
    "UniVLForImageClassification",
    "UniVLForPreTraining",
    "UniVLForQuestionAnswering",
    "UniVLForRetrieval",
    "UniVLForSequenceClassification",
    "UniVLModel",
    "UniVLPreTrainedModel",
    "UntrainedPartError",
]

CONFIGS: dict[str, type[MapvlConfig]] = {
    config.model_type: config for config in (MapConfig, UniVLConfig, SwinPDEConfig)
}

for _name, _config in CONFIGS.items():
    transformers.AutoConfig.register(_name, _config, exist_ok=True)
for _model in map(globals().get, __all__):
    if isinstance(_model, type) and issubclass(_model, MapvlPreTrainedModel) and _model._auto_class:
        getattr(transformers, _model._auto_class).register(_model.config_class, _model, exist_ok=True)
