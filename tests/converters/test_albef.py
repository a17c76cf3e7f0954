import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForPreTraining, AutoProcessor, BertTokenizer

from tests.helpers import run_cli, run_cli_expecting_error, run_without_mapvl


def write_oracle_tokenizer(directory):
    """Saves a tokenizer of 200 tokens, with BERT's special ids."""
    tokens = [
        "[PAD]",
        *(f"[unused{n}]" for n in range(99)),
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "a",
        "t",
        "shirt",
        "-",
    ]
    tokens += map(str, range(200 - len(tokens)))
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def weights(shared):
    return load_file(shared / "oracles/albef/weights.safetensors")


@pytest.fixture(scope="module")
def converted_directory(weights, tmp_path_factory):
    directory = tmp_path_factory.mktemp("albef")
    torch.save({"model": weights, "config": {"image_res": 48}, "epoch": 29}, directory / "ALBEF.pth")
    options = ("--tokenizer", write_oracle_tokenizer(directory / "tokenizer"), "--num_attention_heads", 4)
    run_cli("convert", directory / "ALBEF.pth", "--output_dir", directory / "out", *options)
    return directory / "out"


def test_converted_weights_reproduce_albef(converted_directory, shared):
    reference, model = (
        load_file(shared / "oracles/albef/io.safetensors"),
        AutoModelForPreTraining.from_pretrained(converted_directory),
    )
    inputs = {
        "pixel_values": reference["in.image"],
        "input_ids": reference["in.text_ids"],
        "attention_mask": reference["in.text_mask"],
    }
    base_model, token_mask, rows = model.univl, reference["in.text_mask"].bool(), torch.arange(3)
    output = model(**inputs, masked_input_ids=reference["in.text_ids_mlm"], labels=reference["in.mlm_labels"])
    actual = {
        "out.image_states": base_model.encode_image(reference["in.image"]),
        "large.image_states": base_model.encode_image(reference["in.image_large"]),
        "out.text_states": base_model.encode_text(reference["in.text_ids"], reference["in.text_mask"])[token_mask],
        "out.image_feat": base_model(**inputs).image_embeds,
        "out.text_feat": base_model(**inputs).text_embeds,
        "out.sim_i2t": output.logits_per_image,
        "out.itm_logits": output.itm_logits,
        "out.itm_logits_all_pairs": base_model.match(**inputs, pairs=torch.cartesian_prod(rows, rows)).logits.view(
            3, 3, 2
        ),
        "out.mlm_logits": output.mlm_logits,
        "out.mlm_loss": output.losses["mlm"],
    }
    reference["out.text_states"], reference["out.mlm_logits"] = (
        reference["out.text_states"][token_mask],
        reference["out.mlm_logits"][reference["in.mlm_labels"] >= 0],
    )
    torch.testing.assert_close(actual, {name: reference[name] for name in actual}, rtol=0, atol=1e-4)


def test_converted_processor_uses_albef_preprocessing(converted_directory):
    processor = AutoProcessor.from_pretrained(converted_directory)
    assert processor(text=["A T-shirt.", "a"])["input_ids"] == [[101, 104, 105, 106], [101, 104, 0, 0]]
    assert not processor.image_processor.do_center_crop


def test_converted_model_generates_only_after_fine_tuning(converted_directory, caption_dataset, tmp_path):
    assert "not trained for caption" in run_cli_expecting_error(
        "eval", converted_directory, "--task", "caption", "--dataset", caption_dataset
    )
    options = ("--max_steps", 2, "--global_batch_size", 4, "--image_size", 48)
    run_cli(
        "finetune",
        "--model",
        converted_directory,
        "--task",
        "caption",
        "--dataset",
        caption_dataset,
        "--output_dir",
        tmp_path,
        *options,
    )
    assert AutoProcessor.from_pretrained(tmp_path)(text="a")["input_ids"] == [[101, 104, 102]]
    code = f"""
import torch, transformers
for path in {[str(converted_directory), str(tmp_path)]}:
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, trust_remote_code=True)
    try:
        print(model.generate(pixel_values=torch.zeros(1, 3, 48, 48))[0, 0].item())
    except ValueError as error:
        print(error)
"""
    before, after = run_without_mapvl(code, tmp_path).stdout.splitlines()
    assert "generation part is not trained" in before
    assert after == "101"


def test_unconvertible_checkpoint_raises_usage_error(weights, tmp_path):
    command = ("convert", tmp_path / "albef.pth", "--output_dir", tmp_path / "out")
    torch.save(
        {name.replace(".bert.", "."): value for name, value in weights.items() if ".cls." not in name}, command[1]
    )
    assert "not fine-tuned ones" in run_cli_expecting_error(*command)
    torch.save({"model": weights}, command[1])
    assert "--num_attention_heads" in run_cli_expecting_error(*command)
    torch.save({"model": {name: value for name, value in weights.items() if name != "vision_proj.bias"}}, command[1])
    assert "image_head.bias" in run_cli_expecting_error(*command, "--num_attention_heads", 4)
    assert not (tmp_path / "out").exists()
