"""`MapvlTrainer` and `MapvlTrainingArguments`, used from Python."""

import copy
import hashlib
import inspect
import json
import shutil
from dataclasses import fields

import datasets
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForPreTraining, AutoProcessor, Trainer, TrainerCallback, TrainingArguments
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from mapvl import MapvlTrainer, MapvlTrainingArguments, evaluate_model
from mapvl.modeling import MapForPreTraining, MapForQuestionAnswering, MapForSequenceClassification, MapModel
from mapvl.training.command_line import OPTION_GROUPS, run_training_command
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.synthetic import scenes
from mapvl.training.recipe import Recipe
from mapvl.training.utils.errors import UsageError
from tests.helpers import load_weights


def make_dataset(schema, split, row_count):
    rows = scenes.generate_splits(schema)[split][:row_count]
    columns = {"image": [row.media_file.open() for row in rows], "text": [row.text for row in rows]}
    return datasets.Dataset.from_dict(
        columns | ({"label": [row.answers[0] for row in rows]} if rows[0].answers else {})
    )


@pytest.fixture(scope="module")
def captions():
    return make_dataset(ExampleSchema.CAPTION, "train", 24)


@pytest.fixture
def make_args(tmp_path):
    defaults = {"output_dir": tmp_path / "run", "max_steps": 2, "global_batch_size": 8, "warmup_steps": 0}
    return lambda **options: MapvlTrainingArguments.from_recipe("map-tiny", **defaults | options)


class EventRecorder(TrainerCallback):
    def __init__(self):
        self.started_steps, self.evaluated_steps, self.logs = [], [], []

    def on_step_begin(self, args, state, control, **_):
        self.started_steps.append(state.global_step)

    def on_evaluate(self, args, state, control, **_):
        self.evaluated_steps.append(state.global_step)

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


def test_training_on_in_memory_datasets_leaves_a_calibrated_checkpoint(map_checkpoint, make_args, tmp_path):
    train, validation = (make_dataset(ExampleSchema.QUESTION, *split) for split in (("train", 60), ("validation", 12)))
    args = make_args(task="vqa", dropout=0.2, per_device_train_batch_size=4, global_batch_size=8, eval_steps=1)
    initial_args, recorder = copy.copy(args), EventRecorder()
    trainer = MapvlTrainer(map_checkpoint, args, train_dataset=train, eval_dataset=validation, callbacks=[recorder])
    output = trainer.train()
    assert (output.global_step, recorder.started_steps, recorder.evaluated_steps) == (2, [0, 1], [1, 2])
    assert args == initial_args

    model = MapForQuestionAnswering.from_pretrained(tmp_path / "run")
    assert (model.config.dropout, model.config.task) == (0.2, "vqa")
    assert "accuracy" in (tmp_path / "run/README.md").read_text()
    metrics, expected = trainer.evaluate(), evaluate_model(model, trainer.processing_class, validation)
    assert (metrics["eval_accuracy"], metrics["eval_examples"]) == (expected["accuracy"], 12)
    assert metrics["eval_loss"] > 0
    assert trainer.evaluate(validation.select(range(5)), metric_key_prefix="test")["test_examples"] == 5


def test_eval_loss_equals_the_cross_entropy_of_the_logits(finetuned_map_runs, make_args):
    checkpoint, validation = finetuned_map_runs["entailment"][0], make_dataset(ExampleSchema.HYPOTHESIS, "test", 11)
    model = MapForSequenceClassification.from_pretrained(checkpoint, num_samples=0, entropy_weight=0)
    processor = AutoProcessor.from_pretrained(checkpoint)
    args = make_args(task="entailment", per_device_train_batch_size=3, global_batch_size=8)
    trainer = MapvlTrainer(model, args, eval_dataset=validation, processing_class=processor)
    logits = model(
        **processor(images=list(validation["image"]), text=list(validation["text"]), return_tensors="pt")
    ).logits
    labels = torch.tensor([model.config.label2id[label] for label in validation["label"]])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
    with pytest.raises(UsageError, match="pass train_dataset"):
        trainer.train()


def test_eval_dataset_images_are_excluded_from_training(captions, make_args):
    trainer = MapvlTrainer(args=make_args(held_back_share=0), train_dataset=captions, eval_dataset=captions.take(4))
    train, validation = trainer.data.splits.train, trainer.data.splits.validation
    assert (len(train), len(validation)) == (20, 4)
    assert {row.media_file for row in train}.isdisjoint(row.media_file for row in validation)


def test_epoch_strategies_apply_at_the_end_of_each_epoch(captions, make_args):
    args = make_args(max_steps=-1, num_train_epochs=2, global_batch_size=16, held_back_share=0, eval_strategy="epoch")
    trainer = MapvlTrainer(args=args, train_dataset=captions, callbacks=[recorder := EventRecorder()])
    trainer.train()
    assert recorder.evaluated_steps == [2, 3]
    assert trainer.state.epoch == 2


def test_loaded_model_is_trained_in_place_and_keeps_its_frozen_parameters(map_checkpoint, captions, make_args):
    model, processor = MapForPreTraining.from_pretrained(map_checkpoint), AutoProcessor.from_pretrained(map_checkpoint)
    model.map.text_projection.requires_grad_(False)
    trainer = MapvlTrainer(model, make_args(), train_dataset=captions, processing_class=processor)
    trainer.train()
    initial_weights, weights = load_weights(map_checkpoint), model.state_dict()
    assert trainer.model is model
    assert torch.equal(weights["map.text_projection.weight"], initial_weights["map.text_projection.weight"])
    assert not torch.equal(weights["map.image_projection.weight"], initial_weights["map.image_projection.weight"])


def test_model_with_the_checkpoints_own_class_trains_like_its_name(map_checkpoint, captions, make_args, tmp_path):
    checkpoint, processor = tmp_path / "checkpoint", AutoProcessor.from_pretrained(map_checkpoint)
    AutoModelForPreTraining.from_pretrained(map_checkpoint).save_pretrained(checkpoint)
    model = get_class_from_dynamic_module("modeling_map.MapForPreTraining", checkpoint).from_pretrained(checkpoint)
    assert not isinstance(model, MapForPreTraining)
    MapvlTrainer(model, make_args(), train_dataset=captions, processing_class=processor).train()
    MapvlTrainer(map_checkpoint, make_args(output_dir=tmp_path / "named"), train_dataset=captions).train()
    torch.testing.assert_close(load_weights(tmp_path / "run"), load_weights(tmp_path / "named"), rtol=0, atol=0)


def test_peft_model_trains_its_adapters_resumes_and_is_saved_merged(map_checkpoint, captions, make_args, tmp_path):
    processor = AutoProcessor.from_pretrained(map_checkpoint)

    def train(name, resume_from_checkpoint=None):
        torch.manual_seed(0)
        model = MapForPreTraining.from_pretrained(map_checkpoint)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["text_projection"]))
        args = make_args(output_dir=tmp_path / name, save_steps=1, save_total_limit=2)
        MapvlTrainer(model, args, train_dataset=captions, processing_class=processor).train(resume_from_checkpoint)
        return model

    model, initial_weights, weights = train("run"), load_weights(map_checkpoint), load_weights(tmp_path / "run")
    assert [name for name in weights if not torch.equal(weights[name], initial_weights[name])] == [
        "map.text_projection.weight"
    ]
    inputs = processor(images=list(captions["image"][:2]), text=list(captions["text"][:2]), return_tensors="pt")
    merged_logits = AutoModel.from_pretrained(tmp_path / "run")(**inputs).logits_per_image
    torch.testing.assert_close(merged_logits, model(**inputs).logits_per_image, rtol=1e-4, atol=1e-4)
    assert (tmp_path / "run/adapter/adapter_model.safetensors").is_file()
    train("resumed", tmp_path / "run/checkpoint-1")
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), weights, rtol=0, atol=0)


def test_save_model_after_training_keeps_the_card(captions, make_args, tmp_path):
    trainer = MapvlTrainer(args=make_args(max_steps=1), train_dataset=captions)
    trainer.train()
    card = (tmp_path / "run/README.md").read_text()
    shutil.rmtree(tmp_path / "run")
    trainer.save_model()
    assert (tmp_path / "run/README.md").read_text() == card
    assert MapModel.from_pretrained(tmp_path / "run").config.task == "pretraining"


def test_temperature_is_clamped_after_each_optimizer_step(map_checkpoint, captions, make_args):
    trainer = MapvlTrainer(map_checkpoint, make_args(max_steps=1), train_dataset=captions)
    temperature = trainer.model.map.temperature
    temperature.log_value.data.fill_(5)
    trainer.train()
    assert temperature.log_value.item() == pytest.approx(temperature.log_range[1])


def test_recipe_towers_are_ignored_when_the_trainer_gets_a_checkpoint(map_checkpoint, captions, tmp_path):
    args = MapvlTrainingArguments.from_recipe("map-small", output_dir=tmp_path)
    trainer = MapvlTrainer(map_checkpoint, args, train_dataset=captions)
    assert (args.image_tower, trainer.args.image_tower) == ("facebook/dinov2-small", None)
    assert trainer.model.config.hidden_size == 96


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: MapvlTrainingArguments.from_recipe("map-tiny", learning_rat=1), "similar: learning_rate"),
        (lambda: MapvlTrainingArguments.from_recipe("map-tiny", causal_share=1), "belongs to univl"),
        (lambda: MapvlTrainingArguments(recipe="map-tiny"), "from_recipe"),
        (lambda: MapvlTrainer(torch.nn.Linear(1, 1)), "processing_class"),
        (lambda: MapvlTrainer(args=TrainingArguments()), "must be MapvlTrainingArguments"),
    ],
)
def test_invalid_arguments_raise_usage_error(create, message):
    with pytest.raises(UsageError, match=message):
        create()


@pytest.mark.parametrize("task", ["pretraining", "retrieval"])
def test_univl_base_follows_the_paper(task):
    args = MapvlTrainingArguments.from_recipe("univl-base", task)
    assert (args.config_overrides["contrastive_weight"], args.always_use_mask_token, args.rerank_by_itm_only) == (
        2,
        1,
        1,
    )
    stored_recipe = Recipe("custom", Recipe.load("univl-base").sections).to_stored_recipe()
    assert stored_recipe["training"]["always_use_mask_token"]


@pytest.mark.parametrize(
    ("recipe", "task", "expected_digest"),
    [
        ("map-tiny", "pretraining", "17f6238d7823"),
        ("univl-tiny", "pretraining", "df1cc81b94e9"),
        ("swinpde-tiny", "caption", "561d1f9f7cfa"),
    ],
)
def test_optimizer_keeps_the_parameter_order_of_saved_states(tmp_path, recipe, task, expected_digest):
    """The digests are of the order in version 0.1.0's optimizer, after mapping its names to format 2."""
    trainer = MapvlTrainer(args=MapvlTrainingArguments.from_recipe(recipe, task, output_dir=tmp_path))
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    order = [[names[parameter] for parameter in group["params"]] for group in trainer.create_optimizer().param_groups]
    assert hashlib.sha256(json.dumps(order).encode()).hexdigest().startswith(expected_digest)


def test_help_fits_two_screens_and_lists_every_option_of_mapvl():
    short_help, full_help = (run_training_command([flag], pretraining=True) for flag in ("--help", "--help-all"))
    lines = short_help.splitlines()
    assert len(lines) <= 100
    assert max(map(len, lines)) <= 120
    own_options = {item.name for item in fields(MapvlTrainingArguments)} - {
        item.name for item in fields(TrainingArguments)
    }
    assert own_options - set(" ".join(OPTION_GROUPS.values()).split()) == {"config_overrides"}
    assert full_help.startswith(short_help)
    assert all(option in full_help and option not in short_help for option in ("--adam_beta2", "--pde_variant"))


def test_private_overrides_still_exist_and_are_called_upstream():
    overrides = {name for name in vars(MapvlTrainer) if name.startswith("_") and not name.startswith("__")}
    assert overrides == {"_get_output_dir", "_save_checkpoint", "_load_from_checkpoint", "_load_best_model"}
    source = inspect.getsource(Trainer)
    for name in overrides:
        assert f"self.{name}(" in source
        parameters = (list(inspect.signature(getattr(owner, name)).parameters) for owner in (Trainer, MapvlTrainer))
        assert next(parameters) == next(parameters)
