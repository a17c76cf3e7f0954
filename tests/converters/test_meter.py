import json
import os
import sys
import types

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, BertTokenizer

from mapvl.converters.checkpoint import read_answers
from mapvl.modeling import UntrainedPartError
from mapvl.training.tasks import find_task
from tests.helpers import run_cli, run_cli_expecting_error

HEADS = {
    "pretraining": ("mlm_score", "itm_score"),
    "retrieval": ("rank_output", "itm_score"),
    "vqa": ("vqa_classifier",),
    "entailment": ("snli_classifier",),
    "reasoning": ("nlvr2_classifier",),
}


@pytest.fixture(scope="module")
def reference(shared):
    return load_file(shared / "oracles/meter/io.safetensors")


@pytest.fixture
def inputs(reference):
    return {
        "pixel_values": reference["in.image"],
        "input_ids": reference["in.text_ids"],
        "attention_mask": reference["in.text_mask"],
    }


@pytest.fixture
def write_release(shared, tmp_path, monkeypatch):
    """Returns a function that writes a PyTorch Lightning file with one task's heads, and returns its command."""

    def write_file(task):
        weights = load_file(shared / "oracles/meter/weights.safetensors")
        if task == "reasoning":
            weights |= load_file(shared / "oracles/meter/weights_nlvr2.safetensors")
        other_heads = tuple({head for heads in HEADS.values() for head in heads} - set(HEADS[task]))
        state = {name: tensor for name, tensor in weights.items() if not name.startswith(other_heads)}
        module = types.ModuleType("pytorch_lightning.callbacks.model_checkpoint")
        module.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": module.__name__})
        with monkeypatch.context() as patch:
            for name in ("pytorch_lightning", "pytorch_lightning.callbacks", module.__name__):
                patch.setitem(sys.modules, name, module)
            torch.save(
                {"state_dict": state, "callbacks": {module.ModelCheckpoint: {"best": 1}}}, tmp_path / "meter.ckpt"
            )
        tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *map(str, range(195)), "[MASK]"]
        BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(
            tmp_path / "tokenizer"
        )
        options = ("--tokenizer", tmp_path / "tokenizer", "--num_attention_heads", 4, "--output_dir", tmp_path / "out")
        return "convert", tmp_path / "meter.ckpt", *options

    return write_file


@pytest.fixture
def convert_and_load(write_release, tmp_path):
    def convert_task(task, *options):
        assert run_cli(*write_release(task), *options)["task"] == task
        return find_task("map", task).model_class.from_pretrained(tmp_path / "out")

    return convert_task


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_pretraining_checkpoint_reproduces_itm_and_mlm_outputs(convert_and_load, inputs, reference):
    model, token_mask = convert_and_load("pretraining"), reference["in.text_mask"].bool()
    assert_close(model.map.match(**inputs).logits, reference["out.itm_logits"])
    assert_close(
        model.map.match(**inputs | {"pixel_values": reference["in.image_large"]}).logits, reference["large.itm_logits"]
    )
    masked = inputs | {"input_ids": reference["in.text_ids_mlm"]}
    assert_close(model(**masked, labels=reference["in.mlm_labels"]).losses["mlm"], reference["out.mlm_loss"])
    assert_close(
        model(**masked, labels=reference["in.text_ids"].masked_fill(~token_mask, -100)).mlm_logits,
        reference["out.mlm_logits"][token_mask],
    )


def test_retrieval_checkpoint_scores_pairs_and_raises_for_shortlist(
    convert_and_load, inputs, reference, caption_dataset, tmp_path
):
    convert_and_load("retrieval")
    model = AutoModel.from_pretrained(tmp_path / "out")
    assert_close(model.match(**inputs).scores, reference["out.rank_score"][:, 0])
    with pytest.raises(UntrainedPartError, match="contrastive"):
        model(**inputs)
    assert run_cli("eval", tmp_path / "out", "--dataset", caption_dataset)["examples"] == 40
    assert "contrastive part is not trained" in run_cli_expecting_error(
        "eval", tmp_path / "out", "--dataset", caption_dataset, "--rerank", 0
    )
    model.config.num_samples = 5
    with pytest.raises(UntrainedPartError, match="sampling"):
        model.match(**inputs)


def test_vqa_checkpoint_requires_answers_and_reproduces_logits(
    write_release, convert_and_load, inputs, reference, tmp_path
):
    answers = tmp_path / "answers.txt"
    assert "--answers" in run_cli_expecting_error(*write_release("vqa"))
    answers.write_text("yes\nno\n")
    assert "37 answers, but --answers lists 2" in run_cli_expecting_error(*write_release("vqa"), "--answers", answers)
    answers.write_text("\n".join(f"answer {index}" for index in range(37)))
    model = convert_and_load("vqa", "--answers", answers)
    assert_close(model(**inputs).logits, reference["out.vqa_logits"])
    assert model.config.id2label[36] == "answer 36"


def test_entailment_checkpoint_reproduces_logits(convert_and_load, inputs, reference):
    model = convert_and_load("entailment")
    assert_close(model(**inputs).logits, reference["out.snli_logits"])
    assert list(model.config.id2label.values()) == ["contradiction", "neutral", "entailment"]


def test_reasoning_checkpoint_reproduces_logits(convert_and_load, inputs, reference):
    pairs = torch.stack([reference["in.image"], reference["in.image2"]], dim=1).flatten(0, 1)
    assert_close(
        convert_and_load("reasoning")(**inputs | {"pixel_values": pairs}).logits, reference["out.nlvr2_logits"]
    )


def test_fine_tuning_converted_checkpoint_enables_sampling(convert_and_load, finetuned_map_runs, tmp_path):
    convert_and_load("pretraining")
    options = (
        "--dataset",
        finetuned_map_runs["entailment"][1],
        "--max_steps",
        1,
        "--global_batch_size",
        2,
        "--image_size",
        64,
    )
    run_cli(
        "finetune", "--model", tmp_path / "out", "--task", "entailment", "--output_dir", tmp_path / "tuned", *options
    )
    config = json.loads((tmp_path / "tuned/config.json").read_text())
    assert (config["num_samples"], config["trained_parts"]) == (5, ["entailment", "sampling"])


def test_pickle_with_code_raises_usage_error_without_running_it(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "extra": CreatesDirectory()}, tmp_path / "bad.ckpt")
    assert "bad.ckpt is not a file of plain weights" in run_cli_expecting_error(
        "convert", tmp_path / "bad.ckpt", "--output_dir", tmp_path / "out"
    )
    assert not (tmp_path / "ran").exists()


def test_file_with_several_heads_requires_task(shared, tmp_path):
    assert "--task" in run_cli_expecting_error(
        "convert", shared / "oracles/meter/weights.safetensors", "--output_dir", tmp_path / "out"
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffyes\r\n\r\n007\r\n\r\n"),
        ("a.json", '["yes", "", "007"]'),
        ("a.json", '{"2": "007", "0": "yes", "1": ""}'),
        ("a.json", '{"007": 2, "yes": 0, "": 1}'),
    ],
)
def test_each_answer_file_format_gives_the_same_list(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_answers(tmp_path / name) == ["yes", "", "007"]
