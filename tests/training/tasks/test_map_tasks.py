"""MAP's tasks through the command line."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from mapvl.processing import MapProcessor
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from tests.helpers import RELIABILITY_METRICS, run_cli, run_cli_expecting_error, write_noise_image

SHORT_RUN_OPTIONS = ("--max_steps", 2, "--global_batch_size", 4)


def read_config_file(directory):
    return json.loads((directory / "config.json").read_text())


@pytest.fixture
def nlvr2(shared, tmp_path):
    rows = (shared / "formats/nlvr2/dev.json").read_text()
    pairs = sorted({json.loads(line)["identifier"].rpartition("-")[0] for line in rows.splitlines()})
    for seed, name in enumerate(f"{pair}-img{side}.png" for pair in pairs for side in (0, 1)):
        write_noise_image(tmp_path / "nlvr2/dev" / name, seed)
    (tmp_path / "nlvr2/dev.json").write_text(rows)
    return tmp_path / "nlvr2"


def test_nlvr2_rows_have_the_left_image_and_then_the_right(nlvr2):
    first = read_dataset(str(nlvr2), ExampleSchema.STATEMENT)["validation"][0]
    assert [image_file.read_bytes() for image_file in first.media_files] == [
        (nlvr2 / f"dev/dev-850-0-img{side}.png").read_bytes() for side in (0, 1)
    ]
    assert (first.id, first.answers) == ("dev-850-0-0", ("false",))


@pytest.mark.parametrize(
    ("task", "data", "rows"),
    [
        ("retrieval", "formats/coco", 100),
        ("vqa", "formats/vqav2", 60),
        ("reasoning", None, 24),
        ("entailment", "data/snli-ve/snli_ve_dev.jsonl", 726),
    ],
)
def test_each_task_trains_and_evaluates_on_its_published_format(
    shared, nlvr2, map_checkpoint, tmp_path, task, data, rows
):
    data = ("--dataset", shared / data if data else nlvr2)
    options = ("--task", task, *data, "--output_dir", tmp_path / "out", *SHORT_RUN_OPTIONS)
    assert "--train_split" in run_cli_expecting_error("finetune", "--model", map_checkpoint, *options)
    run_cli("finetune", "--model", map_checkpoint, *options, "--train_split", "validation")
    assert run_cli("eval", tmp_path / "out", *data)["examples"] == rows


def test_vqa_from_random_towers_beats_the_shuffled_image_baseline(finetuned_map_runs, tmp_path):
    data = finetuned_map_runs["vqa"][1]
    options = ("--task", "vqa", "--dataset", data, "--output_dir", tmp_path / "out", "--max_steps", 150)
    run_cli("finetune", "--recipe", "map-tiny", *options, "--global_batch_size", 32)
    metrics, shuffled_metrics = (
        run_cli("eval", tmp_path / "out", "--dataset", data, "--split", "train", *extra)
        for extra in ((), ("--shuffle_images",))
    )
    assert metrics["accuracy"] > shuffled_metrics["accuracy"] + 5


def test_finetuning_at_a_higher_resolution_stores_it_and_inherits_weights(map_checkpoint, finetuned_map_runs, tmp_path):
    options = (
        "--task",
        "reasoning",
        "--dataset",
        finetuned_map_runs["reasoning"][1],
        "--output_dir",
        tmp_path / "out",
        *SHORT_RUN_OPTIONS,
    )
    run_cli("finetune", "--model", map_checkpoint, *options, "--image_size", 80, "--augment", "--freeze", "fusion")
    assert MapProcessor.from_pretrained(tmp_path / "out").image_processor.image_size == 80
    before, after = (load_file(directory / "model.safetensors") for directory in (map_checkpoint, tmp_path / "out"))
    assert torch.equal(before["map.text_projection.weight"], after["map.text_projection.weight"])
    assert "do not fit" in run_cli_expecting_error(
        "finetune", "--model", map_checkpoint, *options, "--overwrite", "--hidden_size", 48
    )


@pytest.mark.parametrize(("source", "is_inherited"), [("entailment", True), ("vqa", False)])
def test_head_is_inherited_only_from_a_checkpoint_of_the_same_task(finetuned_map_runs, tmp_path, source, is_inherited):
    options = (
        "--task",
        "entailment",
        "--dataset",
        finetuned_map_runs["entailment"][1],
        "--output_dir",
        tmp_path / "out",
        *SHORT_RUN_OPTIONS,
    )
    run_cli("finetune", "--model", finetuned_map_runs[source][0], *options, "--freeze", "head")
    before, after = (
        load_file(directory / "model.safetensors") for directory in (finetuned_map_runs[source][0], tmp_path / "out")
    )
    assert torch.equal(before["classifier.0.weight"], after["classifier.0.weight"]) == is_inherited


def test_checkpoint_stores_its_recipe_file_without_private_values(caption_dataset, finetuned_map_runs, tmp_path):
    recipe = tmp_path / "mine.yaml"
    sizes = "{hidden_size: 24, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 24"
    recipe.write_text(
        f"model:\n  vision_config: {sizes}, model_type: vit}}\n  text_config: {sizes}}}\n  hidden_size: 24\n"
        "  intermediate_size: 24\n  image_size: 32\n  num_fusion_layers: 1\n"
        f"training: {{max_steps: 1, learning_rate: 1e-4, hub_token: secret, feature_cache_dir: {tmp_path}}}\n"
        "vqa: {max_answers: 4}\n"
    )
    run_cli("pretrain", "--recipe", recipe, "--dataset", caption_dataset, "--output_dir", tmp_path / "first")
    recipe.unlink()
    run_cli(
        "finetune",
        "--model",
        tmp_path / "first",
        "--task",
        "vqa",
        "--dataset",
        finetuned_map_runs["vqa"][1],
        "--output_dir",
        tmp_path / "second",
    )
    config = read_config_file(tmp_path / "second")
    assert len(config["id2label"]) == 4
    assert "secret" not in str(config)
    assert str(tmp_path) not in str(config)


def test_answer_outside_the_list_counts_as_incorrect(finetuned_map_runs, tmp_path):
    model, data = finetuned_map_runs["vqa"]
    data = shutil.copytree(data / "validation", tmp_path / "val")
    header, *rows = (data / "metadata.csv").read_text().splitlines()
    before = run_cli("eval", model, "--dataset", data)
    unlisted_rows = [f"{row.rpartition(',')[0]},zebra" for row in rows]
    (data / "metadata.csv").write_text("\n".join([header, *rows, *unlisted_rows]))
    assert before["accuracy"] > 0
    after = run_cli("eval", model, "--dataset", data)
    assert {name: after[name] for name in after.keys() - RELIABILITY_METRICS - {"dataset"}} == {
        "examples": 80,
        "outside_share": 50,
        "accuracy": pytest.approx(before["accuracy"] / 2, abs=0.01),
    }


def test_split_without_answers_writes_a_submission_file(shared, finetuned_map_runs, tmp_path, monkeypatch):
    questions = json.loads((shared / "formats/vqav2/v2_OpenEnded_mscoco_val2014_questions.json").read_text())
    for seed, question in enumerate(questions["questions"]):
        write_noise_image(tmp_path / f"vqa/test2015/COCO_test2015_{question['image_id']:012d}.jpg", seed)
    file = tmp_path / "vqa/v2_OpenEnded_mscoco_test-dev2015_questions.json"
    file.write_text(json.dumps(questions | {"data_subtype": "test-dev2015"}))
    monkeypatch.chdir(tmp_path)
    command = ("eval", finetuned_map_runs["vqa"][0], "--dataset", tmp_path / "vqa", "--split", "test")
    result = run_cli(*command)
    assert result["accuracy"] is None
    submission = json.loads((tmp_path / result["predictions"]).read_text())
    assert [row["question_id"] for row in submission] == [row["question_id"] for row in questions["questions"]]
    assert {row["answer"] for row in submission} <= set(
        read_config_file(finetuned_map_runs["vqa"][0])["id2label"].values()
    )
    assert "--overwrite" in run_cli_expecting_error(*command)


def test_evaluating_an_untrained_task_raises_usage_error(map_checkpoint, finetuned_map_runs, caption_dataset):
    assert "not trained for vqa" in run_cli_expecting_error("eval", map_checkpoint, "--task", "vqa")
    assert "not trained for retrieval" in run_cli_expecting_error(
        "eval", finetuned_map_runs["vqa"][0], "--task", "retrieval"
    )
    assert (
        run_cli("eval", finetuned_map_runs["retrieval"][0], "--task", "pretraining", "--dataset", caption_dataset)[
            "mlm_accuracy"
        ]
        is None
    )
