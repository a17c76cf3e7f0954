"""UniVL from BLIP's encoders, checked against Transformers' BLIP."""

import csv
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoTokenizer, BlipConfig, BlipForQuestionAnswering, BlipImageProcessorPil

from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from mapvl.training.initialization.model_factory import build_from_towers
from mapvl.training.initialization.tokenizers import build_tokenizer
from mapvl.training.tasks import find_task
from mapvl.training.utils.errors import UsageError
from tests.helpers import SIZES, perturb_weights, run_without_mapvl, write_dataset, write_noise_image

QUESTIONS = ["what color is the circle?", "how many", "is there a red cross at the top?"]
PIPELINE_SCRIPT = """
import json, transformers
print(json.dumps([transformers.pipeline(model=path, trust_remote_code=True)(%r) for path in %r]))
"""


@pytest.fixture(scope="module")
def blip_directory(tmp_path_factory):
    """A tiny random BLIP. As in the released one, its vocabulary has two more tokens than its tokenizer."""
    directory, tokenizer = tmp_path_factory.mktemp("blip"), build_tokenizer(QUESTIONS, for_prompts=True)
    text_config = SIZES | {"hidden_size": 32, "vocab_size": len(tokenizer) + 2, "bos_token_id": len(tokenizer)}
    config = BlipConfig(text_config=text_config, vision_config=SIZES | {"image_size": 48, "patch_size": 16})
    torch.manual_seed(0)
    for component in (perturb_weights(BlipForQuestionAnswering(config)), tokenizer, BlipImageProcessorPil()):
        component.save_pretrained(directory)
    return str(directory)


def convert_blip(directory, task="entailment", **config_values):
    task = find_task(config_values.setdefault("model_type", "univl"), task)
    config_values |= task.get_fixed_config_values()
    model, processor = build_from_towers(
        task, config_values, [], image_tower=directory, text_tower=directory, center_crop=False
    )
    return model.eval(), processor


@torch.no_grad()
def assert_states_match_blip(directory, images, questions, image_sizes):
    """Each side uses its own preprocessing. Returns both models."""
    blip = BlipForQuestionAnswering.from_pretrained(directory)
    model, processor = convert_blip(directory, method="lc")
    texts = AutoTokenizer.from_pretrained(directory)(
        questions, padding=True, return_token_type_ids=False, return_tensors="pt"
    )
    is_token = texts["attention_mask"].bool()
    for size in image_sizes:
        image_processor = BlipImageProcessorPil.from_pretrained(directory, size={"height": size, "width": size})
        pixel_values = image_processor(images, return_tensors="pt")["pixel_values"]
        image_states = blip.vision_model(pixel_values, interpolate_pos_encoding=True).last_hidden_state
        fused_states = blip.text_encoder(**texts, encoder_hidden_states=image_states).last_hidden_state

        inputs = processor(images, questions, image_size=size, return_tensors="pt")
        inputs["image_states"] = model.univl.encode_image(inputs.pop("pixel_values"))
        torch.testing.assert_close(inputs["image_states"], image_states, rtol=0, atol=1e-4)
        states = model(**inputs, output_hidden_states=True).hidden_states[-1]
        torch.testing.assert_close(states[is_token], fused_states[is_token], rtol=0, atol=1e-4)
        torch.testing.assert_close(model(**inputs).logits, model.classifier(fused_states[:, 0]), rtol=0, atol=1e-4)
    return blip, model


def test_states_and_vocabulary_head_match_blip(blip_directory, tmp_path):
    images = [Image.open(write_noise_image(tmp_path / f"{seed}.png", seed, (70, 50))) for seed in range(3)]
    blip, model = assert_states_match_blip(blip_directory, images, QUESTIONS, image_sizes=(48, 32))
    assert (model.config.num_text_layers, model.config.num_fusion_layers) == (0, 2)
    blip.text_decoder.cls.predictions.decoder.weight = blip.text_encoder.embeddings.word_embeddings.weight
    states = torch.randn(3, 32)
    torch.testing.assert_close(model.univl.mlm_head(states), blip.text_decoder.cls(states))


def test_states_match_released_blip_on_real_inputs(shared):
    cache_directory = Path.home() / ".cache" / "huggingface" / "hub"
    weights = try_to_load_from_cache("Salesforce/blip-vqa-base", "model.safetensors", cache_directory)
    if not isinstance(weights, str):
        pytest.skip(f"Salesforce/blip-vqa-base is not in {cache_directory}")
    directory = shared / "data" / "daquar" / "validation"
    with open(directory / "metadata.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:100:50]
    images = [Image.open(directory / row["file_name"]) for row in rows]
    assert_states_match_blip(str(Path(weights).parent), images, [row["question"] for row in rows], image_sizes=[224])


@pytest.mark.parametrize("has_adapters", [False, True])
def test_vocabulary_head_initially_scores_labels_by_the_logits_of_their_tokens(blip_directory, has_adapters):
    model, processor = convert_blip(blip_directory, method="lc", use_vocabulary_head=True)
    if has_adapters:
        get_peft_model(model, LoraConfig(target_modules=["transform"], modules_to_save=["classifier"]))
        find_task("univl", "entailment").initialize_head(model, BatchEncoder(processor), [])
    states, head = torch.randn(3, 32), model.univl.mlm_head
    token_logits = head(states) - head.decoder.bias
    rows = processor.tokenizer(list(model.config.label2id), add_special_tokens=False)["input_ids"]
    expected = torch.stack([token_logits[:, ids].mean(1) for ids in rows], dim=1)
    torch.testing.assert_close(model.classifier(states).log_softmax(1), expected.log_softmax(1))


def test_contrastive_text_states_match_blip_without_cross_attention(blip_directory):
    model, processor = convert_blip(blip_directory, "retrieval")
    texts = processor(text=QUESTIONS, return_tensors="pt")
    expected = BlipForQuestionAnswering.from_pretrained(blip_directory).text_encoder(**texts).last_hidden_state
    is_token = texts["attention_mask"].bool()
    torch.testing.assert_close(model.univl.get_text_features(**texts).last_hidden_state[is_token], expected[is_token])


@pytest.mark.parametrize(
    ("task", "config_values", "message"),
    [
        ("entailment", {"num_text_layers": 1, "hidden_size": 48}, "sets hidden_size, num_text_layers"),
        ("entailment", {"model_type": "map"}, "fit only UniVL"),
    ],
)
def test_settings_that_do_not_fit_blip_raise_usage_error(blip_directory, task, config_values, message):
    with pytest.raises(UsageError, match=message):
        convert_blip(blip_directory, task, **config_values)


def train_recipe(blip_directory, tmp_path, task, **options):
    """Runs two steps of the recipe on the tiny BLIP, and returns the checkpoint's directory."""
    options |= {"image_tower": blip_directory, "text_tower": blip_directory, "image_size": 32}
    options |= {"max_steps": 2, "global_batch_size": 8, "save_strategy": "no", "output_dir": tmp_path / task}
    dataset = write_dataset(tmp_path / "data" / task, task, rows=(("train", 24), ("validation", 4)))
    args = MapvlTrainingArguments.from_recipe("univl-blip", task, **options)
    MapvlTrainer(args=args, train_dataset=str(dataset)).train()
    return str(tmp_path / task)


@pytest.mark.parametrize("task", ["pretraining", "retrieval", "caption"])
def test_recipe_trains_the_fusion_layers_for_each_task(blip_directory, tmp_path, task):
    model, _ = load_checkpoint(train_recipe(blip_directory, tmp_path, task))
    initial_model, _ = convert_blip(blip_directory)
    weights = [item.univl.fusion.layers[0].cross_attention.sublayer.key.weight for item in (model, initial_model)]
    assert 0 < (weights[0] - weights[1]).abs().max() < 1e-3


def test_checkpoints_with_linear_head_and_prompt_run_in_pipeline_without_mapvl(blip_directory, tmp_path):
    directories = [
        train_recipe(blip_directory, tmp_path / method, task, method=method)
        for task, method in (("vqa", "lc"), ("vqa", "lcp"), ("entailment", "nlp"))
    ]
    inputs = {"image": str(write_noise_image(tmp_path / "image.png", 0)), "text": QUESTIONS[0]}
    results = json.loads(run_without_mapvl(PIPELINE_SCRIPT % (inputs, directories), tmp_path).stdout)
    for directory, answers in zip(directories, results, strict=True):
        expected = build_pipeline(*load_checkpoint(directory))(inputs)
        assert answers == [pytest.approx(answer, abs=1e-5) for answer in expected]
