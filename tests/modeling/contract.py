"""Checks of Transformers' model contract on a saved checkpoint. This module must not import mapvl.

Each check takes a `Case` and a scratch directory, and raises if the contract is broken.
"""

import copy
import json
import pickle
import sys
import traceback
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.testing import assert_close

TEXTS = ["a red circle", "two blue squares at the top", "green", "one cross"]
MAIN_OUTPUT_NAMES = ("logits", "logits_per_image", "mean")


@dataclass
class Case:
    """A checkpoint that has no trained components. `trains` lists those that its class trains without masking."""

    directory: str
    auto_class: str
    labels: str | None  # "classes" or "tokens"
    trains: list[str]

    def load_model(self, directory=None, **options):
        auto_class = getattr(transformers, self.auto_class)
        return auto_class.from_pretrained(directory or self.directory, trust_remote_code=True, **options)

    def load_unrestricted_model(self, **options):
        return self.load_model(trained_parts=None, calibration=None, **options)

    @cached_property
    def processor(self):
        return transformers.AutoProcessor.from_pretrained(self.directory, trust_remote_code=True)

    @cached_property
    def config(self):
        return transformers.AutoConfig.from_pretrained(self.directory, trust_remote_code=True)

    @property
    def takes_text(self):
        textless_classes = [("swinpde", "AutoModel"), ("map", "AutoModelForImageClassification")]
        return (self.config.model_type, self.auto_class) not in textless_classes

    def make_inputs(self, rows=range(4), **options):
        images = [np.random.default_rng(row).integers(0, 256, (32, 32, 3), dtype=np.uint8) for row in rows]
        if self.config.model_type == "swinpde":
            images = [[image, image[::-1]] for image in images]
        elif getattr(self.config, "images_per_example", 1) == 2:
            images = [view for image in images for view in (image, image[::-1])]
        texts = [TEXTS[row] for row in rows] if self.takes_text else None
        return dict(self.processor(images, texts, return_tensors="pt", **options))

    def collate(self, rows):
        inputs = self.make_inputs(rows)
        if self.labels is not None:
            inputs["labels"] = inputs["input_ids"] if self.labels == "tokens" else torch.tensor(rows) % 2
        return inputs | ({"return_loss": True} if self.auto_class == "AutoModel" else {})


def get_main_output(output):
    return next(output[name] for name in MAIN_OUTPUT_NAMES if name in output)


@torch.no_grad()
def check_return_dict(case, _):
    model, inputs = case.load_unrestricted_model(), case.make_inputs()
    expected = model(**inputs, return_dict=True).to_tuple()
    for actual in (model(**inputs, return_dict=False), case.load_unrestricted_model(return_dict=False)(**inputs)):
        assert type(actual) is tuple
        assert_close(actual, expected)


@torch.no_grad()
def check_hidden_states_and_attentions(case, _):
    model, inputs = case.load_unrestricted_model(), case.make_inputs()
    plain, output = model(**inputs), model(**inputs, output_hidden_states=True, output_attentions=True)
    assert plain.hidden_states is plain.attentions is plain.cross_attentions is None
    assert_close(get_main_output(output), get_main_output(plain), atol=1e-4, rtol=1e-4)
    assert list(output)[: len(plain)] == list(plain)
    assert len(output.hidden_states) == len(output.image_hidden_states) == 3  # Each stack has two layers.
    assert not torch.equal(output.hidden_states[1], output.hidden_states[2])
    for weights in output.image_attentions:
        assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
    if not case.takes_text:
        return
    if case.auto_class in ("AutoModel", "AutoModelForZeroShotImageClassification"):
        output = model.base_model.match(**inputs, output_hidden_states=True, output_attentions=True)

    num_rows, length, _ = output.hidden_states[0].shape
    assert len(output.attentions) == len(output.cross_attentions) == 2
    for own, cross in zip(output.attentions, output.cross_attentions, strict=True):
        assert own.shape == (num_rows, 2, length, length)
        assert cross.shape == (
            num_rows,
            2,
            length,
            case.config.num_video_tokens if case.config.model_type == "swinpde" else 17,
        )
        total = own.sum(-1) + cross.sum(-1)  # SwinPDE has one softmax over video and text.
        assert_close(total, torch.full_like(total, 1 if case.config.model_type == "swinpde" else 2))


def check_generate_outputs(case, _):
    if not (model := case.load_unrestricted_model()).can_generate():
        return
    inputs = case.make_inputs() | {"min_new_tokens": 3, "max_new_tokens": 3}
    for num_beams in (1, 2):
        options = {"output_attentions": True, "output_hidden_states": True, "return_dict_in_generate": True}
        output = model.generate(**inputs, **options, num_beams=num_beams)
        assert torch.equal(output.sequences, model.generate(**inputs, num_beams=num_beams))
        assert len(output.cross_attentions) == len(output.attentions) == len(output.hidden_states) == 3
        assert len(output.attentions[-1]) == len(output.hidden_states[-1]) - 1 == model.config.num_hidden_layers
        assert output.cross_attentions[-1][0].shape[:3] == (4 * num_beams, 2, 2)  # The last token, and [MASK].


def check_inputs_embeds(case, _):
    if not case.takes_text:
        return
    model, inputs = case.load_unrestricted_model(), case.make_inputs()
    embeds = model.get_input_embeddings()(inputs["input_ids"]).detach().requires_grad_()
    embedded = {name: value for name, value in inputs.items() if name != "input_ids"} | {"inputs_embeds": embeds}
    output = get_main_output(model(**embedded))
    assert_close(output, get_main_output(model(**inputs)), atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(output.square().sum(), embeds)[0].abs().sum() > 0
    if model.can_generate():
        lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
        assert torch.equal(model.generate(**embedded, **lengths), model.generate(**inputs, **lengths)[:, -3:])


@torch.no_grad()
def check_interpolate_pos_encoding(case, _):
    model = case.load_unrestricted_model()
    inputs = case.make_inputs() if case.config.model_type == "swinpde" else case.make_inputs(image_size=48)
    assert_close(get_main_output(model(**inputs, interpolate_pos_encoding=True)), get_main_output(model(**inputs)))


@torch.no_grad()
def check_return_loss(case, _):
    if case.labels is not None or not case.takes_text:
        return
    model, inputs = case.load_unrestricted_model(), case.make_inputs()
    output, targets = model(**inputs, return_loss=True), torch.arange(4)
    logits, cross_entropy = output.logits_per_image, torch.nn.functional.cross_entropy
    expected = (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2
    assert_close(output.loss if case.auto_class == "AutoModel" else output.losses["contrastive"], expected)
    assert model(**inputs, return_loss=False).loss is None


@torch.no_grad()
def check_resize_token_embeddings(case, scratch):
    model, inputs = case.load_unrestricted_model(), case.make_inputs()
    expected, size = get_main_output(model(**inputs)), model.get_input_embeddings().num_embeddings
    model.resize_token_embeddings(size + 5, mean_resizing=False)
    if (decoder := model.get_output_embeddings()) is not None:
        decoder.bias[size:] = -1e4  # The new tokens take no probability from the others.
    model.save_pretrained(scratch)
    reloaded = case.load_model(scratch)
    assert reloaded.get_input_embeddings().num_embeddings == reloaded.config.get_text_config().vocab_size == size + 5
    assert_close(get_main_output(reloaded(**inputs))[..., : expected.shape[-1]], expected, atol=1e-4, rtol=1e-4)
    if case.takes_text:
        inputs["input_ids"][:, 1] = size + 4
        assert get_main_output(reloaded(**inputs)).isfinite().all()


@torch.no_grad()
def check_disk_offloading(case, scratch):
    model, inputs = case.load_unrestricted_model(), case.make_inputs()
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    names = [prefix + name for name, _ in model.base_model.named_children()]
    names += [name for name, module in model.named_children() if prefix and module is not model.base_model]
    device_map = {name: "cpu" if name.endswith("dropout") else "disk" for name in names}
    offloaded = case.load_unrestricted_model(device_map=device_map, offload_folder=scratch)
    assert all(parameter.is_meta for parameter in offloaded.parameters())
    assert_close(get_main_output(offloaded(**inputs)), get_main_output(model(**inputs)), atol=1e-4, rtol=1e-4)
    if model.can_generate():
        assert torch.equal(offloaded.generate(**inputs, max_new_tokens=3), model.generate(**inputs, max_new_tokens=3))
    elif hasattr(model, "match"):
        assert_close(offloaded.match(**inputs).scores, model.match(**inputs).scores, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def check_pickling(case, _):
    model, inputs = case.load_unrestricted_model(), case.make_inputs()
    expected = get_main_output(model(**inputs))
    for clone in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(get_main_output(clone(**inputs)), expected)


def check_pipeline_pickling(case, scratch):
    model = case.load_unrestricted_model(task=None)
    model.config.task = model.task_name
    model.save_pretrained(scratch)
    case.processor.save_pretrained(scratch)
    pipeline = transformers.pipeline(model=str(scratch), trust_remote_code=True, device="cpu")
    image = np.zeros((32, 32, 3), np.uint8)
    media = np.stack([image] * 2) if case.config.model_type == "swinpde" else image
    media = [image, image] if model.task_name == "reasoning" else media
    text = None if model.task_name == "classification" else "a red circle"
    expected = pipeline(media, text)
    assert pickle.loads(pickle.dumps(pipeline))(media, text) == expected


def check_trainer(case, scratch):
    if not case.trains:
        return
    model, rows = case.load_model(), [0, 1, 2, 3]
    assert model.config.calibration
    arguments = transformers.TrainingArguments(
        str(scratch), max_steps=3, learning_rate=1e-3, report_to="none", use_cpu=True, disable_tqdm=True, save_steps=0.9
    )
    trainer = transformers.Trainer(model, arguments, case.collate, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    saved = case.load_model(scratch / "checkpoint-3")
    assert saved.config.calibration is None
    assert saved.config.trained_parts == case.trains
    assert saved.config.task == model.task_name
    assert get_main_output(saved(**case.make_inputs())).isfinite().all()


CHECKS = {name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")}


def run_all_checks(cases, scratch):
    """Returns the traceback of each failed check of each case, and `None` for each that passed."""
    results = {}
    for case_name, fields in cases.items():
        case = Case(**fields)
        assert type(case.load_model()).__module__.startswith("transformers_modules.")
        for check_name, check in CHECKS.items():
            (directory := scratch / f"{case_name}-{check_name}").mkdir()
            try:
                results[directory.name] = check(case, directory)
            except Exception:
                results[directory.name] = traceback.format_exc()
    return results


if __name__ == "__main__":
    sys.modules["mapvl"] = None
    root = Path(sys.argv[1])
    (root / "results.json").write_text(json.dumps(run_all_checks(json.loads((root / "cases.json").read_text()), root)))
