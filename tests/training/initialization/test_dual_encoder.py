"""SigLIP and CLIP converted to MAP, checked against Transformers' built-in models and processors."""

import io
import json
import string

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from mapvl.modeling import MapModel, UntrainedPartError
from mapvl.processing import MapProcessor
from mapvl.training.data.synthetic import scenes
from tests.helpers import SIZES, perturb_weights, run_cli, run_cli_expecting_error, run_without_mapvl, write_noise_image

TEXTS = ["a red circle", "A blue square, left of a green cross.", "cross", "", "a red circle " * 40]
VISION = SIZES | {"image_size": 32, "patch_size": 8}


def build_siglip(directory):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(scenes.list_texts()),
        model_writer=pieces,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(pieces.getvalue())
    tokenizer = transformers.SiglipTokenizer(str(directory / "spiece.model"), model_input_names=["input_ids"])
    text = SIZES | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION))
    torch.nn.init.constant_(model.logit_scale, 3.0)
    return model, tokenizer, transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}, resample=2)


def build_clip(_):
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase + ",."]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.CLIPConfig(
        text_config=SIZES | ids | {"hidden_size": 20}, vision_config=VISION, projection_dim=16
    )
    image_processor = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
    )
    return transformers.CLIPModel(config), tokenizer, image_processor


@pytest.fixture(scope="module", params=[build_siglip, build_clip])
def source(request, tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("source")
    model, tokenizer, image_processor = request.param(directory)
    for component in (perturb_weights(model), tokenizer, image_processor):
        component.save_pretrained(directory)
    return directory, model, tokenizer, image_processor


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted")
    assert run_cli("convert", source[0], "--output_dir", directory)["trained_parts"] == ["contrastive"]
    return directory


def test_converted_model_matches_source_logits(source, converted, tmp_path):
    _, model, tokenizer, image_processor = source
    sizes = [(35, 32), (64, 78), (40, 40), (99, 50)]  # Some leave an odd margin to crop.
    paths = [str(write_noise_image(tmp_path / f"{seed}.png", seed, size)) for seed, size in enumerate(sizes)]
    length = model.config.text_config.max_position_embeddings
    expected = model(
        **tokenizer(TEXTS, padding="max_length", truncation=True, max_length=length, return_tensors="pt"),
        **image_processor([Image.open(path) for path in paths], return_tensors="pt"),
    ).logits_per_image
    code = f"""
import json, transformers
model = transformers.AutoModel.from_pretrained({str(converted)!r}, trust_remote_code=True)
processor = transformers.AutoProcessor.from_pretrained({str(converted)!r}, trust_remote_code=True)
print(json.dumps(model(**processor({paths!r}, {TEXTS!r}, return_tensors="pt")).logits_per_image.tolist()))
"""
    torch.testing.assert_close(
        torch.tensor(json.loads(run_without_mapvl(code, tmp_path).stdout)), expected, atol=1e-3, rtol=0
    )

    converted_model, processor = MapModel.from_pretrained(converted), MapProcessor.from_pretrained(converted)
    for column, text in enumerate(TEXTS):
        inputs = processor(paths, text, return_tensors="pt")
        del inputs["attention_mask"]
        torch.testing.assert_close(
            converted_model(**inputs).logits_per_image[:, 0], expected[:, column], atol=1e-3, rtol=0
        )


def test_converted_siglip_lowercases_text_for_cased_tokenizer(tmp_path):
    model, _, image_processor = build_siglip(tmp_path)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1, "red": 2, "Red": 3}, "<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<pad>")
    for component in (model, tokenizer, image_processor):
        component.save_pretrained(tmp_path / "source")
    run_cli("convert", tmp_path / "source", "--output_dir", tmp_path / "converted")
    processor = MapProcessor.from_pretrained(tmp_path / "converted")
    assert tokenizer("Red")["input_ids"] == [3]
    assert processor.tokenizer("Red")["input_ids"] == [2]  # Transformers' own pipelines use only the tokenizer.
    assert processor(text=["Red", "red"])["input_ids"] == [[2], [2]]


def test_untrained_components_of_converted_model_give_no_output(converted, caption_dataset):
    metrics = run_cli("eval", converted, "--dataset", caption_dataset)
    assert [metrics[name] for name in ("ece", "coverage", "std_error_auroc")] == [None] * 3
    with pytest.raises(UntrainedPartError, match="not trained"):
        MapModel.from_pretrained(converted).match(torch.ones(1, 3, dtype=torch.long), torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize("learning_rate", [1e-3, 30])
def test_siglip_recipe_keeps_towers_frozen_and_does_not_regress(
    source, converted, caption_dataset, tmp_path, capsys, learning_rate
):
    options = ("--max_steps", 4, "--global_batch_size", 32, "--held_back_share", 0.25, "--learning_rate", learning_rate)
    start = ("--model", converted) if learning_rate > 1 else ("--recipe", "map-siglip", "--dual_encoder", source[0])
    run_cli("pretrain", *start, "--dataset", caption_dataset, "--output_dir", tmp_path / "run", *options)
    report = next(line for line in capsys.readouterr().err.splitlines() if "model-selection split go from" in line)
    before, after = map(json.loads, report.partition(" go from ")[2].split(" to "))
    assert all(new >= old for new, old in zip(after, before, strict=True))

    initial_model, trained_model = (MapModel.from_pretrained(directory) for directory in (converted, tmp_path / "run"))
    towers = [name for name in initial_model.state_dict() if "_tower." in name]
    assert all(torch.equal(initial_model.state_dict()[name], trained_model.state_dict()[name]) for name in towers)
    assert not trained_model.text_pde.mean_path.output_projection.weight.any()
    assert trained_model.config.trained_parts == ["contrastive"]
    assert not any(name.startswith("mlm_head") for name in load_file(tmp_path / "run" / "model.safetensors"))


def test_unsupported_source_or_option_raises_usage_error(source, map_checkpoint, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    assert "not a SigLIP or a CLIP" in run_cli_expecting_error(
        "convert", tmp_path / "bert", "--output_dir", tmp_path / "out"
    )
    assert "--tokenizer" in run_cli_expecting_error(
        "convert", source[0], "--tokenizer", "x", "--output_dir", tmp_path / "out"
    )
    assert "its own towers" in run_cli_expecting_error(
        "pretrain", "--model", map_checkpoint, "--dual_encoder", source[0]
    )
