"""A run's length follows its data, and it ends with its best step."""

import json
import math

import pytest
import torch
from transformers import TrainerCallback

from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.training.engine.best_step import choose_selection_interval
from mapvl.training.engine.run_spec import resolve_trainer_arguments
from mapvl.training.recipe import BUILT_IN_RECIPES, Recipe
from mapvl.training.tasks import TASKS, find_task
from mapvl.training.tasks.base import SelectionScore, Task
from mapvl.training.utils.errors import UsageError
from tests.helpers import load_weights


@pytest.mark.parametrize("name", sorted(BUILT_IN_RECIPES))
def test_built_in_recipe_has_a_length_for_every_task_of_its_model(name):
    recipe = Recipe.load(name)
    for task in (task.name for task in TASKS if task.model_type == recipe.resolve_model_type()):
        assert task in recipe.sections
        settings = recipe.get_task_settings(task)
        if name.endswith("-tiny") or (name, task) == ("map-base", "pretraining"):  # The paper gives its steps.
            assert "max_steps" in settings, task
        else:
            assert settings.keys() >= {"num_train_epochs", "min_steps", "keep_best_step", "learning_rate"}, task
            assert settings.keys().isdisjoint({"max_steps", "max_train_examples"}), task


@pytest.mark.parametrize(
    ("row_count", "options", "expected_steps"),
    [
        (38_400, {}, 700),
        (384_000, {}, 7000),
        (384, {}, 150),
        (384, {"max_steps": 3}, 3),
        (384, {"num_train_epochs": 2}, 2),
        (384, {"num_train_epochs": 2, "min_steps": 5}, 5),
    ],
)
def test_length_follows_the_rows_unless_an_option_sets_it(tmp_path, row_count, options, expected_steps):
    args = MapvlTrainingArguments.from_recipe("map-small", output_dir=tmp_path, **options)
    assert resolve_trainer_arguments(args, row_count).max_steps == expected_steps


@pytest.mark.parametrize(
    ("row_count", "options", "expected_interval"),
    [
        (100, {}, 100),
        (100, {"max_steps": 20}, 40),
        (100, {"selection_steps": 7}, 7),
        (19, {}, None),
        (100, {"keep_best_step": False}, None),
        (100, {"load_best_model_at_end": True}, None),
    ],
)
def test_selection_interval_limits_the_cost_of_scoring(row_count, options, expected_interval):
    args = MapvlTrainingArguments.from_recipe("map-small", **{"max_steps": 1000, "global_batch_size": 10} | options)
    assert choose_selection_interval(args, row_count) == expected_interval


def test_selection_score_is_the_mean_of_the_available_metrics():
    metrics = {"examples": 100, "ir_r1": 10.0, "tr_r1": 30.0, "ir_r5": 90.0, "mlm_accuracy": None}
    score = find_task("map", "pretraining").compute_selection_score(metrics)
    assert score == pytest.approx((20, 100 * math.sqrt(0.2 * 0.8 / 100)))
    assert find_task("univl", "caption").compute_selection_score({"examples": 25, "cider": 150.0}) == (150, 30)
    assert find_task("map", "vqa").compute_selection_score({"examples": 25, "accuracy": None}) is None


@pytest.fixture
def train(map_checkpoint, caption_dataset, tmp_path):
    def run(name, resume_from_checkpoint=None, callbacks=(), **options):
        defaults = {"max_steps": 3, "global_batch_size": 8, "warmup_steps": 0, "eval_strategy": "no"}
        defaults |= {"keep_best_step": True, "selection_steps": 1, "save_steps": 1, "save_total_limit": 3}
        args = MapvlTrainingArguments.from_recipe("map-tiny", output_dir=tmp_path / name, **defaults | options)
        trainer = MapvlTrainer(map_checkpoint, args, train_dataset=caption_dataset, callbacks=list(callbacks))
        trainer.train(resume_from_checkpoint)
        return tmp_path / name

    return run


@pytest.fixture
def set_scores(monkeypatch):
    """Makes the next evaluations return the given scores, each with a standard error of 1."""
    monkeypatch.setattr("mapvl.training.engine.best_step.MIN_SELECTION_ROWS", 1)

    def set_values(*values):
        scores = iter(values)
        monkeypatch.setattr(Task, "compute_selection_score", lambda *_: SelectionScore(next(scores), 1))

    return set_values


def read_kept_step(directory):
    return json.loads((directory / "trainer_state.json").read_text())["best_global_step"]


def test_best_step_is_restored_also_after_resuming(train, set_scores):
    set_scores(50, 40, 48)
    directory = train("run")
    assert read_kept_step(directory) == 1
    torch.testing.assert_close(load_weights(directory), load_weights(directory / "checkpoint-1"), rtol=0, atol=0)

    set_scores(48)
    resumed = train("resumed", directory / "checkpoint-2")
    torch.testing.assert_close(load_weights(resumed), load_weights(directory), rtol=0, atol=0)

    (directory / "checkpoint-2/best_step.safetensors").write_bytes(b"truncated")
    with pytest.raises(UsageError, match=r"best_step\.safetensors is damaged"):
        train("damaged", directory / "checkpoint-2")


def test_last_step_is_kept_within_one_standard_error(train, set_scores):
    set_scores(50, 40, 49.5)
    directory = train("run")
    assert read_kept_step(directory) == 3
    torch.testing.assert_close(load_weights(directory), load_weights(directory / "checkpoint-3"), rtol=0, atol=0)


def test_run_whose_weights_degrade_ends_with_an_earlier_step(train, monkeypatch):
    class WeightEraser(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 1:
                torch.nn.init.zeros_(model.map.image_projection.weight)

    monkeypatch.setattr("mapvl.training.engine.best_step.MIN_SELECTION_ROWS", 1)
    options = {"max_steps": 2, "learning_rate": 1e-6, "itm_weight": 0, "mlm_weight": 0, "save_strategy": "no"}
    directory = train("run", callbacks=[WeightEraser()], **options)
    assert read_kept_step(directory) == 1
    assert load_weights(directory)["map.image_projection.weight"].abs().mean() > 0.01
    assert "best_global_step" in (directory / "README.md").read_text()
