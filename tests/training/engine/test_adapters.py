"""LoRA: which layers it adapts, merging, and loading the adapter alone."""

import copy
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import AutoConfig, AutoModel, AutoProcessor

from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.modeling import MapForQuestionAnswering, MapForRetrieval, MapModel, UniVLForConditionalGeneration
from mapvl.training.engine.adapters import add_adapters, choose_adapted_groups
from mapvl.training.tasks import TASKS
from mapvl.training.utils.errors import UsageError
from tests.helpers import (
    IMAGE_TOWERS,
    load_weights,
    make_inputs_with_special_tokens,
    make_random_inputs,
    make_tiny_map_config,
    make_tiny_univl_config,
    perturb_weights,
    write_dataset,
)


def make_args(output_directory, recipe="map-tiny", task="pretraining", **options):
    defaults = {"max_steps": 2, "global_batch_size": 4, "warmup_steps": 0, "eval_strategy": "no", "save_strategy": "no"}
    return MapvlTrainingArguments.from_recipe(recipe, task, output_dir=output_directory, **defaults | options)


def list_adapted_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


@torch.no_grad()
def perturb_trainable_weights(model):
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter) * parameter.requires_grad)
    return model.eval()


@pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.model_type}-{task.name}")
def test_every_task_trains_only_adapters_in_its_image_tower(task, request, tmp_path, monkeypatch):
    if task.model_type == "swinpde":
        checkpoint = request.getfixturevalue("swinpde_checkpoint")
        dataset = shutil.copytree(request.getfixturevalue("video_dataset") / "validation", tmp_path / "data")
    else:
        checkpoint = request.getfixturevalue({"map": "map_checkpoint", "univl": "univl_runs"}[task.model_type])
        checkpoint = checkpoint if task.model_type == "map" else checkpoint["pretraining"][0]
        dataset = write_dataset(tmp_path / "data", task.name, [("train", 8)])
    options = {"max_steps": 1, "global_batch_size": 4, "lora_rank": 2, "held_back_share": 0}
    args = make_args(tmp_path / "run", f"{task.model_type}-tiny", task.name, **options)
    trainer = MapvlTrainer(checkpoint, args, train_dataset=dataset)
    tower = trainer.trained_model.model.base_model.image_tower
    initial_weights = copy.deepcopy(tower.state_dict())
    monkeypatch.setattr("mapvl.training.engine.trainer.finalize_run", lambda checkpoint, *_: checkpoint)
    trainer.train()
    changed = {name for name, weight in tower.state_dict().items() if not torch.equal(weight, initial_weights[name])}
    assert {f"{name}.lora_B.default.weight" for name in list_adapted_layers(tower)} <= changed
    assert changed
    assert all(".lora_" in name for name in changed)


@pytest.mark.parametrize("image_tower", IMAGE_TOWERS)
def test_every_default_adapter_of_a_tower_gets_a_gradient(image_tower):
    model = perturb_weights(MapModel(make_tiny_map_config(image_tower)))
    add_adapters(model, LoraConfig(r=2), choose_adapted_groups({}), None)
    model(**make_random_inputs(), return_loss=True).loss.backward()
    layers = list_adapted_layers(model)
    assert {name.partition(".")[0] for name in layers} == {"image_tower", "text_tower"}
    assert len(layers) >= 2 * 2 * 6  # Each layer of each tower has six linear layers.
    assert all(layer.lora_B["default"].weight.grad is not None for layer in layers.values())


@pytest.mark.parametrize(
    ("trained_parts", "is_fusion_adapted"), [(["contrastive"], False), (["contrastive", "matching"], True)]
)
def test_untrained_fusion_trains_in_full(trained_parts, is_fusion_adapted):
    model = MapForRetrieval(make_tiny_map_config())
    add_adapters(model, LoraConfig(r=2), choose_adapted_groups({"trained_parts": trained_parts}), None)
    assert bool(list_adapted_layers(model.map.fusion)) == is_fusion_adapted
    assert model.map.fusion.text_stream[0].feed_forward.norm.weight.requires_grad != is_fusion_adapted


@pytest.mark.parametrize(
    ("options", "is_tied"),
    [
        ({}, True),
        ({"target_modules": ["decoder"]}, False),
        ({"target_modules": ["word_embeddings", "query"]}, False),
        ({"target_modules": ["query"], "modules_to_save": ["mlm_head"]}, False),
    ],
)
def test_merging_with_tied_embeddings_changes_no_output(options, is_tied, tmp_path):
    model = perturb_weights(UniVLForConditionalGeneration(make_tiny_univl_config()))
    config, inputs = LoraConfig(r=2, **options), make_inputs_with_special_tokens()
    peft_model = get_peft_model(model, config) if options else add_adapters(model, config, ["text_tower"], None)
    expected_logits = perturb_trainable_weights(peft_model)(**inputs).logits
    peft_model.merge_and_unload().save_pretrained(tmp_path)
    merged = UniVLForConditionalGeneration.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(**inputs).logits, expected_logits, rtol=1e-4, atol=1e-4)
    assert (merged.get_output_embeddings().weight is merged.get_input_embeddings().weight) == is_tied


@pytest.fixture(scope="module")
def base_checkpoint(map_checkpoint, tmp_path_factory):
    """A calibrated checkpoint that lets a run hold out enough images to be calibrated too."""
    directory = shutil.copytree(map_checkpoint, tmp_path_factory.mktemp("base") / "checkpoint")
    calibration = {"images": [{"num_candidates": 2}]}
    AutoConfig.from_pretrained(directory, calibration=calibration, calibration_share=0.25).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def train_vqa(base_checkpoint, finetuned_map_runs):
    def train(directory, checkpoint=None, lora_alpha=4, **options):
        options |= {"learning_rate": 0.01, "calibration_share": 0.15, "save_strategy": "steps", "save_steps": 1}
        args = make_args(directory, task="vqa", save_total_limit=2, **options)
        config, dataset = LoraConfig(r=2, lora_alpha=lora_alpha), finetuned_map_runs["vqa"][1] / "train"
        MapvlTrainer(base_checkpoint, args, train_dataset=dataset, peft_config=config).train(checkpoint)
        return directory

    return train


@pytest.fixture(scope="module")
def vqa_run(train_vqa, finetuned_map_runs, tmp_path_factory):
    """The output directory of a LoRA run, and inputs for its model."""
    directory = train_vqa(tmp_path_factory.mktemp("lora") / "run", save_adapter=True)
    images = sorted(map(str, finetuned_map_runs["vqa"][1].glob("validation/*.png")))[:2]
    processor = AutoProcessor.from_pretrained(directory)
    return directory, processor(images=images, text=["what color is it?", "how many?"], return_tensors="pt")


def load_with_transformers(checkpoint, adapter):
    model = AutoModel.from_pretrained(checkpoint)
    model.load_adapter(str(adapter))
    return model


@pytest.mark.parametrize(
    "load",
    [
        lambda checkpoint, adapter: PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), adapter),
        lambda _, adapter: AutoModel.from_pretrained(adapter),
        load_with_transformers,
    ],
    ids=["PeftModel", "from_pretrained", "load_adapter"],
)
def test_adapter_of_a_task_class_loads_into_auto_model_without_the_old_calibration(load, vqa_run, base_checkpoint):
    directory, inputs = vqa_run
    model, base = load(base_checkpoint, directory / "adapter"), AutoModel.from_pretrained(base_checkpoint)
    merged = AutoModel.from_pretrained(directory, trained_parts=None)
    logits = model(**inputs).logits_per_image
    torch.testing.assert_close(logits, merged(**inputs).logits_per_image, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits, base(**inputs).logits_per_image, atol=0.01)
    assert base.config.calibration
    assert model.config.calibration is None


def test_adapter_with_its_config_restores_the_task_head(vqa_run, base_checkpoint):
    directory, inputs = vqa_run
    config = AutoConfig.from_pretrained(directory / "adapter/model_config.json")
    base = MapForQuestionAnswering.from_pretrained(base_checkpoint, config=config)
    logits = PeftModel.from_pretrained(base, directory / "adapter")(**inputs).logits
    expected_logits = MapForQuestionAnswering.from_pretrained(directory)(**inputs).logits
    torch.testing.assert_close(logits, expected_logits, rtol=1e-4, atol=1e-4)


def test_only_the_final_checkpoint_is_calibrated(vqa_run):
    directory, _ = vqa_run
    assert AutoConfig.from_pretrained(directory).calibration.keys() == {"labels"}
    assert AutoConfig.from_pretrained(directory / "checkpoint-1").calibration is None


def test_lora_run_resumes_exactly_and_only_with_equal_adapters(vqa_run, train_vqa, tmp_path):
    directory, _ = vqa_run
    with pytest.raises(UsageError, match="differs in peft_config"):
        train_vqa(tmp_path, directory / "checkpoint-1", lora_alpha=8)
    train_vqa(tmp_path, directory / "checkpoint-1")
    torch.testing.assert_close(load_weights(tmp_path), load_weights(directory), rtol=0, atol=0)
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("options", "peft_config", "cached_towers"),
    [
        ({"lora_rank": 2}, None, []),
        ({"lora_rank": 2, "freeze": ["image_tower"]}, None, ["image_tower"]),
        ({"lora_rank": 2, "lora_targets": ["image_tower"]}, None, ["text_tower"]),
        ({}, LoraConfig(r=2), []),
        ({}, LoraConfig(r=2, target_modules=r".*text_tower.*\.query"), ["image_tower"]),
    ],
)
def test_only_a_frozen_tower_without_adapters_is_cached(
    options, peft_config, cached_towers, map_checkpoint, caption_dataset, tmp_path
):
    args = make_args(tmp_path / "run", "map-small", **options)
    trainer = MapvlTrainer(map_checkpoint, args, train_dataset=caption_dataset, peft_config=peft_config)
    assert trainer.trained_model.get_frozen_towers(trainer.args) == cached_towers
    assert trainer.args.per_device_train_batch_size == 64


def test_adapters_have_their_own_learning_rate_unless_one_is_passed(map_checkpoint, caption_dataset, tmp_path):
    for options, expected_rates in (({}, {2e-3, 1.5e-3}), ({"learning_rate": 1e-4}, {1e-4})):
        args = make_args(tmp_path, lora_rank=2, **options)
        optimizer = MapvlTrainer(map_checkpoint, args, train_dataset=caption_dataset).create_optimizer()
        assert {group["lr"] for group in optimizer.param_groups} == expected_rates


@pytest.mark.parametrize(
    ("options", "peft_config", "message"),
    [
        ({"lora_rank": -1}, None, "--lora_rank must be at least 0"),
        ({"lora_rank": 2, "lora_targets": ["head"]}, None, "--lora_targets takes"),
        ({"lora_rank": 2, "lora_targets": ["fusion"], "freeze": ["fusion"]}, None, "no layer is left"),
        ({"save_adapter": True}, None, "needs --lora_rank"),
        ({"lora_rank": 2}, LoraConfig(), "not both"),
        ({}, {"r": 2}, "must be a PeftConfig"),
        ({}, LoraConfig(target_modules=["c_attn"]), "c_attn"),
        ({}, PromptTuningConfig(num_virtual_tokens=2), "cannot be merged"),
    ],
)
def test_invalid_adapter_options_raise_usage_error(
    options, peft_config, message, map_checkpoint, caption_dataset, tmp_path
):
    with pytest.raises(UsageError, match=message):
        MapvlTrainer(
            map_checkpoint, make_args(tmp_path, **options), train_dataset=caption_dataset, peft_config=peft_config
        )
