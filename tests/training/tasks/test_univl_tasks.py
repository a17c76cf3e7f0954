"""UniVL's tasks through the command line, and its checkpoints where mapvl is not installed."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoProcessor, BertConfig, BertForMaskedLM

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.splits import sample_few_shot
from mapvl.training.data.synthetic import scenes
from mapvl.training.initialization.tokenizers import build_tokenizer
from mapvl.training.tasks import find_task
from tests.helpers import (
    RELIABILITY_METRICS,
    SIZES,
    extract_card_code,
    perturb_weights,
    run_cli,
    run_cli_expecting_error,
    run_without_mapvl,
    write_dataset,
    write_noise_image,
)

SHORT_RUN_OPTIONS = ("--max_steps", 2, "--global_batch_size", 8)


@pytest.fixture
def build_finetune_command(univl_runs, tmp_path):
    def build_command(task, *options, start="pretraining"):
        paths = ("--model", univl_runs[start][0], "--dataset", univl_runs[task][1], "--output_dir", tmp_path / "out")
        return "finetune", "--task", task, *paths, *SHORT_RUN_OPTIONS, *options

    return build_command


def test_eval_returns_the_metric_names_of_each_task(univl_runs):
    keys = {
        name: set(run_cli("eval", directory, "--dataset", data)) ^ {"dataset", "examples", *RELIABILITY_METRICS}
        for name, (directory, data) in univl_runs.items()
    }
    recalls = {f"{side}_r{k}" for side in ("ir", "tr") for k in (1, 5, 10)}
    assert keys.pop("pretraining") == keys.pop("retrieval") == recalls
    assert keys.pop("caption") == {"cider", "bleu4", "rouge_l"}
    assert all(names - {"outside_share"} == {"accuracy"} for names in keys.values())


def test_pretrained_checkpoint_generates_captions(univl_runs, tmp_path):
    directory, data = univl_runs["pretraining"]
    metrics = run_cli(
        "eval", directory, "--dataset", data, "--task", "caption", "--predictions", tmp_path / "captions.json"
    )
    rows = json.loads((tmp_path / "captions.json").read_text())
    assert len(rows) == metrics["examples"] == 20
    assert all(row["caption"].startswith("a ") and " at the " in row["caption"] for row in rows)


@pytest.mark.parametrize("method", ["lc", "nlp", "lcp"])
def test_each_method_learns_labels_that_depend_only_on_the_image(method, univl_runs, tmp_path):
    for seed in range(48):
        path = (
            tmp_path
            / "data"
            / ("train" if seed < 40 else "val")
            / ("dark_night", "Bright Day")[seed % 2]
            / f"{seed}.png"
        )
        write_noise_image(path, seed)
        Image.open(path).point(lambda value, seed=seed: value // 4 + 190 * (seed % 2)).save(path)
    paths = ("--model", univl_runs["pretraining"][0], "--dataset", tmp_path / "data", "--output_dir", tmp_path / "out")
    options = ("--method", method, "--max_steps", 60, "--global_batch_size", 8, "--learning_rate", 2e-3)
    assert run_cli("finetune", "--task", "classification", *paths, *options)["validation"]["accuracy"] == 100
    if method != "lc":
        assert (
            run_cli("eval", tmp_path / "out", "--dataset", tmp_path / "data", "--closed_set", "false")["accuracy"]
            == 100
        )


def test_method_and_template_are_stored_and_inherited_only_within_a_task(univl_runs, build_finetune_command, tmp_path):
    def describe_prompt(directory):
        config, processor = AutoConfig.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
        return config.method, *(processor.decode(ids) for ids in config.template_ids or ())

    assert describe_prompt(univl_runs["entailment"][0]) == ("nlp", "is it so that", "?")
    assert describe_prompt(univl_runs["classification"][0]) == ("lcp", "[unused0] [unused1] [unused2] [unused3]", "")
    assert describe_prompt(univl_runs["vqa-lc"][0]) == ("lc",)
    for task, start, options, expected in [
        ("entailment", "entailment", (), ("nlp", "is it so that", "?")),
        ("entailment", "entailment", ("--method", "lc"), ("lc",)),
        ("vqa", "entailment", ("--method", "nlp"), ("nlp", "", "answer:")),
        ("caption", "vqa", (), (None,)),
    ]:
        run_cli(*build_finetune_command(task, "--overwrite", *options, start=start))
        assert describe_prompt(tmp_path / "out") == expected


@pytest.mark.parametrize(
    "frozen", [("image_tower",), ("text_tower",), ("fusion",), ("image_tower", "text_tower", "fusion", "head")]
)
def test_frozen_encoders_are_unchanged_while_the_prompt_trains(frozen, univl_runs, build_finetune_command, tmp_path):
    run_cli(*build_finetune_command("vqa", "--freeze", *frozen))
    before, after = (
        load_file(directory / "model.safetensors") for directory in (univl_runs["pretraining"][0], tmp_path / "out")
    )
    changed_modules = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert changed_modules - {"mlm_head"} == {"image_tower", "text_tower", "fusion"} - set(frozen)
    assert after["univl.prompt.bias"].abs().sum(1).all()


def test_special_tokens_in_a_text_are_tokenized_as_text(univl_runs):
    processor = AutoProcessor.from_pretrained(univl_runs["vqa"][0])
    tokens = processor.tokenizer.convert_ids_to_tokens(processor(text="[MASK] [SEP] [unused0] [PAD]")["input_ids"][0])
    assert [token for token in tokens if len(token) > 1 and token.startswith("[")] == ["[CLS]", "[SEP]"]


def test_decoding_restores_punctuation(univl_runs):
    processor, text = AutoProcessor.from_pretrained(univl_runs["vqa"][0]), "the cat's t-shirt, at 2:30 or 1.5."
    assert processor.batch_decode(processor(text=text)["input_ids"], skip_special_tokens=True) == [text]


def test_few_shot_subsets_are_balanced_and_nested():
    examples = scenes.generate_splits(ExampleSchema.LABEL)["test"]
    one, two = (sample_few_shot(examples, shots, None, seed=3) for shots in (1, 2))
    assert sorted(example.answers for example in two) == sorted(2 * list({example.answers for example in examples}))
    assert set(one) < set(two) != set(sample_few_shot(examples, 2, None, seed=4))
    assert set(sample_few_shot(examples, None, 10, seed=3)) < set(sample_few_shot(examples, None, 11, seed=3))


def test_listed_and_unlisted_accuracy_average_to_the_total(univl_runs):
    metrics = run_cli("eval", univl_runs["vqa-lc"][0], "--dataset", univl_runs["vqa-lc"][1], "--listed_answers", 2)
    subsets = [(metrics[f"{name}_examples"], metrics[f"{name}_accuracy"]) for name in ("listed", "unlisted")]
    assert min(count for count, _ in subsets) > 0
    assert sum(count * accuracy for count, accuracy in subsets) / 40 == pytest.approx(metrics["accuracy"], abs=0.02)


def test_bert_checkpoint_initializes_both_encoders_and_the_head(caption_dataset, tmp_path):
    tokenizer = build_tokenizer([], for_prompts=True)
    bert = perturb_weights(BertForMaskedLM(BertConfig(**SIZES | {"num_hidden_layers": 3}, vocab_size=len(tokenizer))))
    for component in (tokenizer, bert):
        component.save_pretrained(tmp_path / "bert")
    vision = {"model_type": "vit", "patch_size": 16, **SIZES}
    model = {
        "model_type": "univl",
        "vision_config": vision,
        "image_size": 32,
        "num_text_layers": 2,
        "num_fusion_layers": 2,
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps({"model": model}))
    command = (
        "pretrain",
        "--recipe",
        tmp_path / "recipe.yaml",
        "--text_tower",
        tmp_path / "bert",
        "--dataset",
        caption_dataset,
    )
    run_cli(*command, "--output_dir", tmp_path / "out", "--learning_rate", 0, *SHORT_RUN_OPTIONS)
    loaded_model = AutoModel.from_pretrained(tmp_path / "out")
    assert torch.equal(
        loaded_model.fusion.layers[0].feed_forward.sublayer.fc1.weight,
        bert.bert.encoder.layer[2].intermediate.dense.weight,
    )
    states = torch.randn(3, 24)
    torch.testing.assert_close(loaded_model.mlm_head(states), bert.cls(states))
    assert "more than the 3" in run_cli_expecting_error(
        *command, "--output_dir", tmp_path / "no", "--num_text_layers", 4
    )
    assert "sets hidden_size" in run_cli_expecting_error(*command, "--output_dir", tmp_path / "no", "--hidden_size", 48)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("vqa", ("--method", "soft"), "is not one of lc, nlp, lcp"),
        ("vqa", ("--template", "Answer:"), "must contain {text} once"),
        ("vqa", ("--template", "{text} is {answer}"), "no other placeholder"),
        ("vqa", ("--method", "lcp", "--template", "{text}?"), "is for --method nlp"),
        ("vqa", ("--template", "{text}" + " a" * 80), "leaves none of the model's 96 positions"),
        ("vqa", ("--prompt_length", 33), "32 consecutive [unused] tokens"),
        ("vqa", ("--num_samples", 3), "belongs to map, and this model is univl"),
        ("vqa", ("--recipe", "map-tiny"), "not univl, map"),
        ("vqa", ("--task", "reasoning"), "univl has no task reasoning"),
        ("classification", ("--shots", 0), "--shots must be at least 1"),
    ],
)
def test_invalid_options_raise_usage_error(task, options, message, build_finetune_command):
    assert message in run_cli_expecting_error(*build_finetune_command(task, *options))


def test_classes_with_equal_tokens_raise_usage_error(build_finetune_command, tmp_path):
    for seed, name in enumerate(["\u732b", "\u72ac"] * 4):
        write_noise_image(tmp_path / "pets" / name / f"{seed}.png", seed)
    assert "have the same tokens" in run_cli_expecting_error(
        *build_finetune_command("classification", "--dataset", tmp_path / "pets")
    )


def test_finetuning_from_a_recipe_trains_only_its_own_task(tmp_path):
    data = write_dataset(tmp_path / "data", "vqa")
    run_cli(
        "finetune",
        "--recipe",
        "univl-tiny",
        "--task",
        "vqa",
        "--dataset",
        data,
        "--output_dir",
        tmp_path / "out",
        *SHORT_RUN_OPTIONS,
    )
    assert "not trained for caption" in run_cli_expecting_error("eval", tmp_path / "out", "--task", "caption")


LOADING_SCRIPT = """
import torch, transformers
results = {}
for name, (path, auto) in %r.items():
    _, report = transformers.AutoModel.from_pretrained(path, trust_remote_code=True, output_loading_info=True)
    assert not report["missing_keys"], report
    for stage in ("saved", "saved again"):
        processor = transformers.AutoProcessor.from_pretrained(path, trust_remote_code=True)
        inputs = processor(images="image.jpg", text=["a red", "a"], return_tensors="pt")
        generative_model = transformers.AutoModelForImageTextToText.from_pretrained(path, trust_remote_code=True)
        assert generative_model.generation_config.num_beams == 5
        generated_ids = None if name in ("retrieval", "vqa-lc") else generative_model.generate(**inputs)
        model = getattr(transformers, auto).from_pretrained(path, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules.")
        output = model(**processor(images="image.jpg", text="a red", return_tensors="pt"))
        results[name, stage] = generated_ids, output.get("logits", output.get("logits_per_image"))
        model.save_pretrained(path := "again_" + name)
        processor.save_pretrained(path)
torch.save(results, "results.pt")
"""


def test_each_checkpoint_and_its_card_code_run_without_mapvl(univl_runs, tmp_path):
    image_file = write_noise_image(tmp_path / "image.jpg", 0)
    classes = {name: find_task("univl", name.removesuffix("-lc")).model_class for name in univl_runs}
    checkpoints = {name: (str(directory), classes[name]._auto_class) for name, (directory, _) in univl_runs.items()}
    cards = [extract_card_code(directory) for directory, _ in univl_runs.values()]
    assert len(
        run_without_mapvl("\n".join([LOADING_SCRIPT % checkpoints, *cards]), tmp_path).stdout.splitlines()
    ) >= len(cards)
    results = torch.load(tmp_path / "results.pt")
    assert len(results) == 2 * len(univl_runs)
    for (name, _), (generated_ids, logits) in results.items():
        model, processor = (
            classes[name].from_pretrained(univl_runs[name][0]),
            AutoProcessor.from_pretrained(univl_runs[name][0]),
        )
        output = model(**processor(image_file, "a red", return_tensors="pt"))
        torch.testing.assert_close(logits, output.get("logits", output.get("logits_per_image")), rtol=1e-5, atol=1e-4)
        assert generated_ids is None or torch.equal(
            generated_ids, model.generate(**processor(image_file, ["a red", "a"], return_tensors="pt"))
        )
