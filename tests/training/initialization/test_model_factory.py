"""Starting a run from a loaded model."""

import pytest
import torch
from transformers import AutoProcessor

from mapvl.modeling import MapForPreTraining
from mapvl.training.initialization.model_factory import build_from_checkpoint, build_from_model
from mapvl.training.tasks import find_task
from mapvl.training.utils.errors import UsageError
from tests.helpers import ROOT

CHECKPOINT = str(ROOT / "tests" / "stored" / "map-format-1")


@pytest.mark.parametrize(
    ("task_name", "config_values", "is_in_place"),
    [
        ("pretraining", {"itm_weight": 0.5, "max_text_length": 6}, True),
        ("pretraining", {"dropout": 0.25}, False),
        ("retrieval", {}, False),
    ],
)
def test_loaded_model_gives_same_start_as_its_checkpoint(task_name, config_values, is_in_place):
    loaded, loaded_processor = MapForPreTraining.from_pretrained(CHECKPOINT), AutoProcessor.from_pretrained(CHECKPOINT)
    arguments = (find_task("map", task_name), config_values | {"task": task_name}, [])
    expected_model, expected_processor = build_from_checkpoint(CHECKPOINT, *arguments)
    model, processor = build_from_model(loaded, loaded_processor, *arguments)

    assert (model is loaded) == is_in_place
    assert type(model) is type(expected_model)
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
    assert all(getattr(model.config, name) == value for name, value in config_values.items())
    assert processor.to_dict() == expected_processor.to_dict()
    assert loaded.config.dropout != 0.25


def test_model_with_adapters_that_must_be_rebuilt_raises_usage_error():
    model, processor = MapForPreTraining.from_pretrained(CHECKPOINT), AutoProcessor.from_pretrained(CHECKPOINT)
    model.peft_config = {}  # As `peft.get_peft_model` sets it.
    with pytest.raises(UsageError, match="changes dropout"):
        build_from_model(model, processor, find_task("map", "pretraining"), {"dropout": 0.25}, [])
    with pytest.raises(UsageError, match="trains a MapForRetrieval"):
        build_from_model(model, processor, find_task("map", "retrieval"), {}, [])
