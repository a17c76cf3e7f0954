"""`evaluate_model`, and the stages of a task's evaluation."""

import json

import datasets
import pytest
import torch
from torch import nn
from transformers import AutoModel, AutoProcessor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from mapvl.modeling import MapvlPreTrainedModel
from mapvl.training.data.batch_encoder import evaluation_mode
from mapvl.training.data.splits import DatasetSplits, HoldoutRatios
from mapvl.training.evaluation import evaluate_model
from mapvl.training.tasks import EvalOptions
from mapvl.training.utils.errors import UsageError
from tests.helpers import run_cli
from tests.training.task_setups import build_task_setup

VARIANTS = ["map-pretraining", "map-vqa", "univl-vqa-lcp", "univl-caption", "swinpde-caption"]


def build_dataset(examples, media_column="image"):
    columns = {media_column: [example.media_file.read_bytes() for example in examples]}
    columns["text"] = [example.text for example in examples]
    if examples[0].answers:
        columns["answers"] = [list(example.answers) for example in examples]
    return datasets.Dataset.from_dict(columns)


def build_splits(examples):
    return DatasetSplits([], examples[:60], examples[60:120], examples[120:130], HoldoutRatios(0.1, 0.1))


def test_evaluate_model_returns_what_the_command_prints(map_checkpoint, caption_dataset):
    model, processor = AutoModel.from_pretrained(map_checkpoint), AutoProcessor.from_pretrained(map_checkpoint)
    expected = run_cli("eval", map_checkpoint, "--dataset", caption_dataset, "--rerank", 5, "--coverage", 0.8)
    assert evaluate_model(model.train(), processor, caption_dataset, rerank=5, coverage=0.8) == expected
    assert model.training


@pytest.mark.parametrize("variant", VARIANTS)
def test_auto_model_and_checkpoint_code_give_the_metrics_of_the_task_class(variant, tmp_path):
    setup = build_task_setup(variant)
    model, processor, task = setup.model, setup.batch_encoder.processor, setup.task.name
    model.config.trained_parts = model.get_trainable_components()
    dataset = build_dataset(setup.examples[:9], "video" if variant == "swinpde-caption" else "image")
    expected = evaluate_model(model, processor, dataset, task)
    assert expected["examples"] == (5 if variant == "univl-caption" else 9)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    def load_with_checkpoint_code(installed):
        module_name = type(installed).__module__.rpartition(".")[2]
        saved_class = get_class_from_dynamic_module(f"{module_name}.{type(installed).__name__}", tmp_path)
        return saved_class.from_pretrained(tmp_path, trust_remote_code=True)

    remote_models = [load_with_checkpoint_code(model), load_with_checkpoint_code(model.base_model)]
    remote_processor = load_with_checkpoint_code(processor)
    assert not any(isinstance(remote_model, MapvlPreTrainedModel) for remote_model in remote_models)
    for loaded_model in (AutoModel.from_pretrained(tmp_path), *remote_models):
        assert evaluate_model(loaded_model, remote_processor, dataset, task) == expected


def test_base_model_without_a_checkpoint_raises_an_error_that_names_the_auto_class():
    setup = build_task_setup("map-vqa")
    with pytest.raises(UsageError, match="AutoModelForVisualQuestionAnswering"):
        evaluate_model(setup.model.base_model, setup.batch_encoder.processor, build_dataset(setup.examples[:3]))


def test_split_selects_from_a_dataset_dict_and_predictions_are_written(tmp_path):
    setup, path = build_task_setup("univl-vqa-lcp"), tmp_path / "answers.json"
    splits = datasets.DatasetDict(validation=build_dataset(setup.examples[:2]), test=build_dataset(setup.examples[:3]))
    arguments = (setup.model, setup.batch_encoder.processor, splits)
    assert evaluate_model(*arguments)["examples"] == 2
    assert evaluate_model(*arguments, split="test", closed_set=True, predictions=path)["examples"] == 3
    assert {row["answer"] for row in json.loads(path.read_text())} <= setup.model.config.label2id.keys()
    assert setup.model.config.closed_set is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictions": "unused.json"}, "--predictions is for answers and captions"),
        ({"extra_scores": "meteor"}, "--extra_scores is for captions"),
        ({"num_captions": 2}, "--num_captions is for SwinPDE"),
        ({"closed_set": True}, "--closed_set is for a checkpoint with a prompt"),
        ({"rerank": -1}, "--rerank must be at least 0"),
        ({"batch_size": 0}, "must be at least 1"),
        ({"coverage": 1}, "--coverage must be above 0"),
        ({"task": "caption"}, "map has no task caption"),
    ],
)
def test_invalid_option_raises_usage_error(options, message):
    setup = build_task_setup("map-retrieval")
    with pytest.raises(UsageError, match=message):
        evaluate_model(setup.model, setup.batch_encoder.processor, "scenes", **options)


@pytest.mark.parametrize("variant", ["map-pretraining", "map-vqa", "univl-caption"])
def test_calibration_is_returned_and_no_stage_changes_the_config(variant):
    setup = build_task_setup(variant, rerank_top_k=5)
    task, model, splits = setup.task, setup.model, build_splits(setup.examples)

    initial_config = model.config.to_dict()
    with evaluation_mode(model):
        result = task.fit_calibration(model, setup.batch_encoder, splits, EvalOptions())
        before, _ = task.evaluate_with_shuffled_baseline(model, setup.batch_encoder, splits.validation, EvalOptions())
        assert model.config.to_dict() == initial_config
        model.config.update(result.to_config_values())
        after, _ = task.evaluate_with_shuffled_baseline(model, setup.batch_encoder, splits.validation, EvalOptions())
    assert (before["ece"], result.missing_reason) == (None, None)
    assert after["ece"] is not None


@torch.no_grad()
def test_rerank_by_itm_only_keeps_the_depth_and_fits_no_weight():
    setup = build_task_setup("univl-retrieval", rerank_weight=3.0)
    options = EvalOptions(rerank=7, rerank_by_itm_only=True)
    result = setup.task.fit_calibration(setup.model, setup.batch_encoder, build_splits(setup.examples), options)
    assert (result.rerank_top_k, result.rerank_weight) == (7, None)
    assert result.calibration.keys() == {"text_queries", "image_queries", "reranked_7"}


@pytest.mark.parametrize("variant", ["map-pretraining", "univl-vqa-lcp"])
def test_evaluation_inherits_autocast_except_for_a_persistent_cache(variant, tmp_path):
    setup, dtypes = build_task_setup(variant, rerank_top_k=3), {}
    task, model, splits = setup.task, setup.model, build_splits(setup.examples)
    encoder = setup.batch_encoder.with_feature_cache(model, [], ["image_tower"], tmp_path)
    for name in ("image_tower", "text_tower"):
        layer = next(item for item in model.base_model.get_submodule(name).modules() if isinstance(item, nn.Linear))
        layer.register_forward_hook(lambda _, __, output, name=name: dtypes.update({name: output.dtype}))
    with evaluation_mode(model), torch.autocast("cpu", torch.bfloat16):
        model.config.update(task.fit_calibration(model, encoder, splits, EvalOptions()).to_config_values())
        metrics, _ = task.evaluate_with_shuffled_baseline(model, encoder, splits.validation, EvalOptions())
    assert 0 <= metrics["ece"] <= 100
    assert dtypes == {"image_tower": torch.float32, "text_tower": torch.bfloat16}
