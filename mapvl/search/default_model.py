"""The built-in search models: SigLIP 2 and SigLIP, converted to MAP, with calibrations that ship with the package."""

import json
import logging
from importlib import resources
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.processing import MapProcessor
from mapvl.training.engine.checkpoints import load_checkpoint
lazy from mapvl.converters.checkpoint import convert_checkpoint

SOURCE = "google/siglip2-base-patch16-224"  # the default
CALIBRATION_FILE_NAMES = {
    SOURCE: "siglip2_calibration.json",
    "google/siglip-base-patch16-224": "siglip_calibration.json",
}
MODELS_DIRECTORY = Path(HF_HOME, "mapvl")


def load_default_model(source: str = SOURCE) -> tuple[MapvlPreTrainedModel, MapProcessor]:
    """Returns the calibrated base model and its processor. `source` is a key of `CALIBRATION_FILE_NAMES`."""
    model, processor = load_checkpoint(str(prepare_default_checkpoint(source)), base_only=True)
    model.config.calibration = load_default_calibration(source)
    return model, processor


def prepare_default_checkpoint(source: str = SOURCE) -> Path:
    """Returns the checkpoint's directory. The first call downloads and converts `source`."""
    directory = get_checkpoint_directory(source)
    if not (directory / "config.json").is_file():
        logging.getLogger("mapvl").info(f"converting {source} into {directory}, which happens once")
        convert_checkpoint(source, directory, overwrite=True)
    return directory


def get_checkpoint_directory(source: str) -> Path:
    return MODELS_DIRECTORY / source.partition("/")[2]


def find_built_in_source(name: str) -> str | None:
    """Returns the built-in model whose Hub ID or whose converted checkpoint's directory is `name`."""
    for source in CALIBRATION_FILE_NAMES:
        if name == source or Path(name).resolve() == get_checkpoint_directory(source).resolve():
            return source
    return None


def load_default_calibration(source: str = SOURCE) -> dict[str, Any]:
    return json.loads((resources.files(__package__) / CALIBRATION_FILE_NAMES[source]).read_bytes())["calibration"]
