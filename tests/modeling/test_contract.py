"""Every model class keeps Transformers' contract, both as an installed class and as a checkpoint's own code."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from mapvl import modeling
from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor, SwinPDEProcessor, UniVLProcessor
from tests.helpers import (
    make_frame_tower_values,
    make_tiny_map_config,
    make_tiny_swinpde_config,
    make_tiny_univl_config,
    perturb_weights,
)
from tests.modeling import contract

PROMPT = {"method": "lcp", "first_prompt_id": 50, "prompt_length": 2, "template_ids": [[], [50, 51]]}
PROMPT |= {"label_token_ids": [[7, 2], [8, 9, 2]]}
RETRIEVAL = ["contrastive", "matching"]
# For each case: the class, config fields, the kind of labels, and the components that training gives.
CASES = {
    "map": (modeling.MapModel, {}, None, ["contrastive"]),
    "map-pretraining": (modeling.MapForPreTraining, {}, None, [*RETRIEVAL, "sampling"]),
    "map-retrieval": (modeling.MapForRetrieval, {}, None, [*RETRIEVAL, "sampling"]),
    "map-vqa": (modeling.MapForQuestionAnswering, {}, "classes", ["vqa", "sampling"]),
    "map-reasoning": (
        modeling.MapForSequenceClassification,
        {"images_per_example": 2},
        "classes",
        ["reasoning", "sampling"],
    ),
    "map-classification": (modeling.MapForImageClassification, {}, "classes", ["classification"]),
    "univl": (modeling.UniVLModel, {}, None, ["contrastive"]),
    "univl-pretraining": (modeling.UniVLForPreTraining, {}, None, RETRIEVAL),
    "univl-retrieval": (modeling.UniVLForRetrieval, {}, None, RETRIEVAL),
    "univl-caption": (modeling.UniVLForConditionalGeneration, {}, "tokens", ["generation"]),
    "univl-vqa": (modeling.UniVLForQuestionAnswering, PROMPT | {"task": "vqa"}, "classes", ["vqa"]),
    "univl-classification": (modeling.UniVLForImageClassification, {}, "classes", ["classification"]),
    "univl-entailment": (modeling.UniVLForSequenceClassification, {}, "classes", ["entailment"]),
    "swinpde": (modeling.SwinPDEModel, {}, None, []),
    "swinpde-caption": (modeling.SwinPDEForConditionalGeneration, {}, "tokens", ["generation", "sampling"]),
    "swinpde-frame-tower": (
        modeling.SwinPDEForConditionalGeneration,
        make_frame_tower_values(),
        "tokens",
        ["generation", "sampling"],
    ),
}


def make_tokenizer():
    """Has the special ids of the tiny configs."""
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[MASK]", "[UNK]", *dict.fromkeys(" ".join(contract.TEXTS).split())]
    tokens += [f"[unused{index}]" for index in range(60 - len(tokens))]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def make_model_and_processor(model_class, **values):
    make_config, processor_class, image_processor = {
        "map": (make_tiny_map_config, MapProcessor, MapImageProcessor(32)),
        "univl": (make_tiny_univl_config, UniVLProcessor, MapImageProcessor(32)),
        "swinpde": (make_tiny_swinpde_config, SwinPDEProcessor, SwinPDEImageProcessor(24, num_frames=6)),
    }[model_class.config_class.model_type]
    return perturb_weights(model_class(make_config(**values))), processor_class(image_processor, make_tokenizer(), 12)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("contract"), {}
    for name, (model_class, values, labels, trains) in CASES.items():
        torch.manual_seed(0)
        record = {"trained_parts": [], "calibration": {"labels": [{"num_candidates": 2}]}}
        for component in make_model_and_processor(model_class, **values | record):
            component.save_pretrained(root / name)
        cases[name] = contract.Case(str(root / name), model_class._auto_class, labels, trains)
    (root / "cases.json").write_text(json.dumps({name: vars(case) for name, case in cases.items()}))
    return root, cases


@pytest.fixture(scope="module")
def results_without_mapvl(cases):
    root, _ = cases
    environment = os.environ | {"HF_MODULES_CACHE": str(root / "modules")}
    process = subprocess.run(
        [sys.executable, "-P", contract.__file__, root], env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    return json.loads((root / "results.json").read_text())


def test_cases_cover_every_model_class():
    classes = {getattr(modeling, name) for name in modeling.__all__ if "For" in name or name.endswith("Model")}
    concrete = {model_class for model_class in classes if model_class._auto_class}
    assert concrete == {model_class for model_class, *_ in CASES.values()}


@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize("name", CASES)
def test_installed_class_keeps_contract(cases, name, check, tmp_path):
    contract.CHECKS[check](cases[1][name], tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_checkpoint_code_keeps_contract_without_mapvl(results_without_mapvl, name):
    failures = [results_without_mapvl[f"{name}-{check}"] for check in contract.CHECKS]
    assert not any(failures), "\n".join(filter(None, failures))


@pytest.mark.parametrize("name", ["map-pretraining", "univl-pretraining", "map-retrieval", "univl-retrieval"])
def test_trainer_with_processor_as_collator_teaches_itm_to_reject_wrong_pairs(cases, name, tmp_path):
    case, rows = cases[1][name], [0, 1, 2, 3]
    model, inputs = case.load_model(dropout=0.0), case.make_inputs()
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=60, learning_rate=3e-3, report_to="none", use_cpu=True, save_strategy="no"
    )
    transformers.Trainer(model, arguments, lambda _: inputs, train_dataset=rows).train()
    scores = model.eval().base_model.match(**inputs, pairs=torch.cartesian_prod(torch.arange(4), torch.arange(4)))
    is_match = scores.logits.argmax(-1).view(4, 4).bool()
    assert is_match.diagonal().sum() >= 3
    assert is_match.fill_diagonal_(False).sum() <= 3


def test_forward_without_backward_keeps_calibration(cases):
    case = cases[1]["map-vqa"]
    model = case.load_model().train()
    model(**case.collate([0, 1]))
    assert model.eval().config.calibration
    assert model.config.trained_parts == []


def test_training_head_on_frozen_base_keeps_other_components(cases):
    case = cases[1]["univl-entailment"]
    model = case.load_model(trained_parts=["contrastive"]).train()
    model.base_model.requires_grad_(False)
    model(**case.collate([0, 1])).loss.backward()
    assert model.eval().config.trained_parts == ["contrastive", "entailment"]


@pytest.mark.parametrize("name", CASES)
def test_parameter_groups_partition_parameters(name):
    model, _ = make_model_and_processor(CASES[name][0], **CASES[name][1])
    groups = model.get_parameter_groups()
    assert sorted(id(parameter) for group in groups.values() for parameter in group) == sorted(
        map(id, model.parameters())
    )
    assert [*map(id, groups["image_tower"])] == [*map(id, model.base_model.image_tower.parameters())]
    model.undeclared = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"undeclared\.weight"):
        model.get_parameter_groups()


def test_unknown_forward_argument_and_disabled_interpolation_raise(cases):
    case = cases[1]["map-pretraining"]
    model = case.load_unrestricted_model()
    with pytest.raises(TypeError, match="lables"):
        model(**case.make_inputs(), lables=None)
    with pytest.raises(ValueError, match="interpolate_pos_encoding"):
        model(**case.make_inputs(image_size=48), interpolate_pos_encoding=False)
