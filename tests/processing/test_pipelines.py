"""mapvl's pipelines and the built-in ones, checked against the models, and the commands that use them."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from transformers import pipeline

from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from tests.helpers import ROOT, run_cli, run_cli_expecting_error, run_without_mapvl, write_noise_image

TEXTS = ["a red circle", "a blue square at the top and a green cross", "[SEP] cross"]


@pytest.fixture
def image_files(tmp_path):
    return [str(write_noise_image(tmp_path / f"{seed}.png", seed)) for seed in range(3)]


@pytest.fixture
def directories(map_checkpoint, finetuned_map_runs, univl_runs, swinpde_checkpoint):
    runs = {"map": finetuned_map_runs, "univl": univl_runs}
    finetuned = {f"{model}-{task}": directory for model in runs for task, (directory, _) in runs[model].items()}
    return finetuned | {"map-pretraining": map_checkpoint, "swinpde": swinpde_checkpoint}


def test_batched_answers_match_single_input_answers(directories, image_files):
    for name, directory in directories.items():
        pipe = build_pipeline(*load_checkpoint(str(directory)))
        inputs = [{"image": image_file, "text": text} for image_file, text in zip(image_files, TEXTS, strict=True)]
        if pipe.task == "image-text-matching":
            inputs = [{"image": image_file, "text": TEXTS[row:]} for row, image_file in enumerate(image_files)]
        elif pipe.task == "visual-reasoning":
            inputs = [item | {"image": [item["image"], image_files[0]]} for item in inputs]
        elif pipe.task in ("captioning", "image-labelling"):
            inputs = [[image_file, image_files[0]] for image_file in image_files] if pipe.takes_video else image_files
        batched = pipe(inputs, batch_size=2)
        assert list(pipe(iter(inputs), batch_size=2)) == batched, name
        for item, answers in zip(inputs, batched, strict=True):
            single_answers = pipe({"video": item} if pipe.takes_video else item)
            assert answers == [pytest.approx(answer, abs=1e-4) for answer in single_answers], name
            assert all("confidence" in answer for answer in answers)


@pytest.mark.parametrize("name", ["map-pretraining", "map-entailment", "univl-vqa", "univl-caption", "swinpde"])
def test_used_pipeline_gives_same_answers_after_pickle_and_deepcopy(directories, name):
    pipe = build_pipeline(*load_checkpoint(str(directories[name])))
    media = next(directories[name].glob("example-*"))
    expected = pipe(media, TEXTS[0])
    assert pickle.loads(pickle.dumps(pipe))(media, TEXTS[0]) == copy.deepcopy(pipe)(media, TEXTS[0]) == expected


@pytest.mark.parametrize("name", ["map-vqa", "univl-vqa", "univl-entailment"])
def test_pipeline_encodes_an_image_once_for_all_its_texts_in_a_batch(directories, image_files, name):
    pipe, image_counts = build_pipeline(*load_checkpoint(str(directories[name]))), []
    pipe.model.base_model.image_tower.register_forward_hook(lambda _, __, states: image_counts.append(len(states)))
    inputs = [{"image": image_files[index], "text": text} for index, text in zip((1, 0, 1), TEXTS, strict=True)]
    batched = pipe(inputs)
    assert image_counts == [2]
    for item, answers in zip(inputs, batched, strict=True):
        assert answers == [pytest.approx(answer, abs=1e-4) for answer in pipe(item)]


def test_matching_pipeline_encodes_texts_again_after_weights_change(map_checkpoint, image_files):
    model, processor = load_checkpoint(str(map_checkpoint))
    pipe = build_pipeline(model, processor)
    before = pipe(image_files[0], TEXTS)
    model.get_input_embeddings().weight.data.normal_()
    assert before != pipe(image_files[0], TEXTS) == build_pipeline(model, processor)(image_files[0], TEXTS)


def test_format_1_checkpoint_runs_installed_pipeline_with_installed_model(image_files, tmp_path):
    directory = shutil.copytree(ROOT / "tests" / "stored" / "map-format-1", tmp_path / "checkpoint")
    config = json.loads((directory / "config.json").read_text())
    config["custom_pipelines"] = {"image-text-matching": {"impl": "pipelines.MatchingPipeline", "pt": ["AutoModel"]}}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "pipelines.py").write_text("raise SystemExit('the format 1 pipeline was imported')")
    pipe = pipeline(model=str(directory), trust_remote_code=True)
    assert pipe(image_files[0], TEXTS) == build_pipeline(*load_checkpoint(str(directory)))(image_files[0], TEXTS)
    pipe.save_pretrained(tmp_path / "saved")
    (entry,) = json.loads((tmp_path / "saved" / "config.json").read_text())["custom_pipelines"].values()
    assert entry["impl"] == "pipelines.ImageTextMatchingPipeline"


def test_answers_and_confidences_match_model_outputs(directories, image_files):
    model, processor = load_checkpoint(str(directories["map-vqa"]))
    model.config.calibration = {
        "labels": [{"num_candidates": 1, "coefficients": {"log_odds": 0.5}, "thresholds": [-2.5] * 50}]
    }
    prediction = model.classify(**processor(image_files[0], TEXTS[0], return_tensors="pt"))
    answers = build_pipeline(model, processor)(image=image_files[0], question=TEXTS[0], top_k=None)
    assert answers[0]["answer"] == model.config.id2label[prediction.best.item()]
    assert answers[0]["confidence"] == pytest.approx(prediction.confidence.item())
    assert sum(answer["in_set"] for answer in answers) == prediction.prediction_set.sum()

    model, processor = load_checkpoint(str(directories["map-pretraining"]), base_only=True)
    inputs = processor(image_files[0], TEXTS, return_tensors="pt")
    answers = sorted(build_pipeline(model, processor)(image_files[0], TEXTS), key=lambda a: TEXTS.index(a["label"]))
    expected = {
        "score": model(**inputs).logits_per_image[0].softmax(0),
        "match": model.match(**inputs).logits.softmax(1)[:, 1],
    }
    for name, values in expected.items():
        assert [answer[name] for answer in answers] == pytest.approx(values.tolist(), abs=1e-5)


@pytest.mark.parametrize("name", ["map-pretraining", "univl-pretraining", "map-retrieval"])
def test_built_in_pipelines_match_model_outputs(directories, image_files, name):
    directory, texts = str(directories[name]), TEXTS[:2]
    model, processor = load_checkpoint(directory, base_only=True)
    output = model(**processor(image_files, texts, return_tensors="pt"))
    ranked = pipeline("zero-shot-image-classification", directory)(
        image_files, texts, hypothesis_template="{}", batch_size=2
    )
    assert [row[0]["score"] for row in ranked] == pytest.approx(
        output.logits_per_image.softmax(1).amax(1).tolist(), abs=1e-4
    )
    images = pipeline("image-feature-extraction", directory)(image_files, pool=True, batch_size=2)
    torch.testing.assert_close(torch.tensor(images)[:, 0], output.image_embeds, atol=1e-4, rtol=0)
    vectors = pipeline("feature-extraction", directory)(texts, batch_size=2)
    torch.testing.assert_close(torch.tensor(vectors)[:, 0], output.text_embeds, atol=1e-4, rtol=0)


def test_built_in_and_saved_pipelines_run_without_mapvl(directories, image_files, tmp_path):
    captioner, matcher, image_file = (
        str(directories["univl-caption"]),
        str(directories["map-pretraining"]),
        image_files[0],
    )
    code = f"""
from functools import partial
import transformers
pipeline = partial(transformers.pipeline, trust_remote_code=True)
pipeline(model={captioner!r}).save_pretrained("again")
print(pipeline(model="again")({image_file!r})[0]["generated_text"])
print(pipeline("image-text-to-text", {captioner!r})({image_file!r}, text="")[0]["generated_text"])
print(len(pipeline("zero-shot-image-classification", {matcher!r})({image_file!r}, ["a", "b"])))
"""
    caption = run_cli("caption", image_file, "--model", captioner, "--json")[0]["caption"]
    assert run_without_mapvl(code, tmp_path).stdout.splitlines() == [caption, caption, "2"]


def test_commands_return_requested_number_of_answers(directories, image_files):
    clip = directories["swinpde"] / "example-1.mp4"
    for model, files in ((directories["univl-pretraining"], image_files), (directories["swinpde"], [str(clip)])):
        rows = run_cli("caption", *files, "--model", model, "--num_captions", 6, "--json")
        assert [row["path"] for row in rows] == [file for file in files for _ in range(6)]
    for name in ("map-vqa", "univl-vqa"):
        answers = run_cli("answer", image_files[0], "how many shapes?", "--model", directories[name], "--json")
        assert len(answers) == 3
        assert answers[0]["score"] >= answers[1]["score"] >= answers[2]["score"]


def test_invalid_inputs_raise_errors_that_name_cause(directories, image_files, tmp_path):
    (tmp_path / "page.jpg").write_text("<html>")
    assert "does not caption" in run_cli_expecting_error("caption", image_files[0], "--model", directories["map-vqa"])
    assert "page.jpg" in run_cli_expecting_error(
        "caption", image_files[0], tmp_path / "page.jpg", "--model", directories["univl-caption"]
    )
    assert "--task vqa" in run_cli_expecting_error(
        "answer", image_files[0], "what?", "--model", directories["univl-caption"]
    )
    with pytest.raises(ValueError, match="takes 2 image"):
        build_pipeline(*load_checkpoint(str(directories["map-reasoning"])))(image_files[0], "true")
    with pytest.raises(ValueError, match="one text for each input"):
        build_pipeline(*load_checkpoint(str(directories["map-vqa"])))(image_files[0])
