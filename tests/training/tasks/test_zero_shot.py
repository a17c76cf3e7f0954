"""Zero-shot classification, prompt ensembles, and MAP's fine-tuning from a directory for each class."""

import io
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from mapvl import MapvlTrainer, MapvlTrainingArguments, evaluate_model
from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from tests.helpers import run_cli, run_cli_expecting_error

TEMPLATES = ["a {} at the top left", "{} and a cross"]


@pytest.fixture(scope="module")
def class_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    rng = random.Random(0)
    for split, count in (("train", 200), ("validation", 60)):
        for number in range(count):
            color, shape = rng.choice(list(scenes.COLORS)), rng.choice(scenes.SHAPES)
            content = scenes.render_scene((scenes.SceneObject(rng.choice(scenes.POSITIONS), color, shape),), rng)
            (directory := root / split / f"{color}_shape").mkdir(parents=True, exist_ok=True)
            Image.open(io.BytesIO(content)).save(directory / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def validation(class_directories):
    """The paths of the images, the names of the classes, and each image's class index."""
    paths = sorted(class_directories.glob("validation/*/*.png"))
    names = sorted({path.parent.name for path in paths})
    targets = torch.tensor([names.index(path.parent.name) for path in paths])
    return [*map(str, paths)], [name.replace("_", " ") for name in names], targets


@pytest.fixture(params=["map", "univl"])
def checkpoint(request):
    if request.param == "map":
        return str(request.getfixturevalue("map_checkpoint"))
    return str(request.getfixturevalue("univl_runs")["pretraining"][0])


def compute_accuracy(logits, targets):
    return pytest.approx(100 * (logits.argmax(1) == targets).float().mean().item(), abs=0.01)


def get_scores(answers, labels):
    """Returns the scores (images, labels) of a pipeline's sorted `answers`."""
    rows = [{answer["label"]: answer["score"] for answer in row} for row in answers]
    return torch.tensor([[row[label] for label in labels] for row in rows])


@torch.no_grad()
def compute_ensemble_logits(model, processor, paths, labels):
    """CLIP's prompt ensemble: the mean of each class's embeddings, scaled back to their length."""
    outputs = [
        model(**processor(paths, [template.format(label) for label in labels], return_tensors="pt"))
        for template in TEMPLATES
    ]
    classes = sum(output.text_embeds for output in outputs) / len(outputs)
    size = model.config.hidden_size if model.config.has_pde else classes.shape[1]
    classes[:, :size] = F.normalize(classes[:, :size]) * outputs[0].text_embeds[:, :size].norm(dim=1, keepdim=True)
    return model.compute_similarity(outputs[0].image_embeds, classes)


def test_default_template_agrees_with_transformers_pipeline(checkpoint, class_directories, validation):
    paths, labels, targets = validation
    built_in = transformers.pipeline("zero-shot-image-classification", checkpoint)
    expected = get_scores(built_in(paths, labels, batch_size=60), labels)
    metrics = run_cli("eval", checkpoint, "--dataset", class_directories, "--task", "classification")
    assert (metrics["examples"], metrics["accuracy"]) == (60, compute_accuracy(expected, targets))

    matcher = build_pipeline(*load_checkpoint(checkpoint))
    answers = matcher(paths[:3], candidate_labels=labels, hypothesis_template="This is a photo of {}.")
    torch.testing.assert_close(get_scores(answers, labels), expected[:3], atol=1e-4, rtol=0)


def test_prompt_ensemble_averages_class_embeddings(checkpoint, class_directories, validation):
    (paths, labels, targets), (model, processor) = validation, load_checkpoint(checkpoint, base_only=True)
    expected = compute_ensemble_logits(model, processor, paths, labels)
    options = ("--dataset", class_directories, "--task", "classification", "--hypothesis_template", *TEMPLATES)
    assert run_cli("eval", checkpoint, *options)["accuracy"] == compute_accuracy(expected, targets)

    answers = build_pipeline(model, processor)(paths[:3], labels, hypothesis_template=TEMPLATES)
    torch.testing.assert_close(get_scores(answers, labels), expected[:3].softmax(1), atol=1e-4, rtol=0)


@torch.no_grad()
def test_model_without_contrastive_component_classifies_by_fusion(map_checkpoint, class_directories, validation):
    (paths, labels, targets), (model, processor) = validation, load_checkpoint(str(map_checkpoint), base_only=True)
    model.config.trained_parts = ["matching", "sampling"]
    pairs = torch.cartesian_prod(torch.arange(len(paths)), torch.arange(len(labels)))
    inputs = [processor(paths, [item.format(label) for label in labels], return_tensors="pt") for item in TEMPLATES]
    expected = sum(model.match(**item, pairs=pairs).scores for item in inputs).view(len(paths), -1) / len(TEMPLATES)
    metrics = evaluate_model(model, processor, class_directories, "classification", hypothesis_template=TEMPLATES)
    assert metrics["accuracy"] == compute_accuracy(expected, targets)

    answers = build_pipeline(model, processor)(paths[:3], labels, hypothesis_template=TEMPLATES)
    torch.testing.assert_close(get_scores(answers, labels), expected[:3].softmax(1), atol=1e-4, rtol=0)


@torch.no_grad()
def test_new_head_equals_zero_shot_classifier(map_checkpoint, class_directories, validation, tmp_path):
    model, processor = load_checkpoint(str(map_checkpoint), base_only=True)
    for pde in (model.image_pde, model.text_pde):  # The head ignores the standard deviations, so make them equal.
        for parameter in pde.log_std_path.parameters():
            parameter.zero_()
    args = MapvlTrainingArguments.from_recipe(
        "map-tiny", "classification", output_dir=tmp_path, hypothesis_template=TEMPLATES
    )
    classifier = MapvlTrainer(model, args, train_dataset=class_directories, processing_class=processor).model.eval()
    paths, labels = validation[0][:5], [name.replace("_", " ") for name in classifier.config.id2label.values()]
    torch.testing.assert_close(
        classifier(**processor(paths, return_tensors="pt")).logits.log_softmax(1),
        compute_ensemble_logits(model, processor, paths, labels).log_softmax(1),
        atol=1e-3,
        rtol=0,
    )


def test_fine_tuning_beats_zero_shot_accuracy(map_checkpoint, class_directories, validation, tmp_path):
    options = ("--task", "classification", "--dataset", class_directories)
    zero_shot = run_cli("eval", map_checkpoint, *options)
    result = run_cli("finetune", "--model", map_checkpoint, *options, "--output_dir", tmp_path, "--max_steps", 30)
    accuracy = result["validation"]["accuracy"]
    assert accuracy > max(zero_shot["accuracy"], result["shuffle_images"]["accuracy"]) + 10
    assert run_cli("eval", tmp_path, *options)["accuracy"] == accuracy
    assert "zero-shot" in run_cli_expecting_error("eval", tmp_path, *options, "--hypothesis_template", "a {}")

    paths, labels, targets = validation
    answers = transformers.pipeline(model=str(tmp_path), trust_remote_code=True)(paths, top_k=None)
    is_correct = [
        row[0]["label"] == labels[index].replace(" ", "_") for row, index in zip(answers, targets, strict=True)
    ]
    assert 100 * sum(is_correct) / len(paths) == pytest.approx(accuracy, abs=0.01)


def test_invalid_template_or_checkpoint_raises_usage_error(
    map_checkpoint, finetuned_map_runs, class_directories, tmp_path
):
    options = ("--task", "classification", "--dataset", class_directories)
    for command in (("eval", map_checkpoint), ("finetune", "--model", map_checkpoint, "--output_dir", tmp_path)):
        error = run_cli_expecting_error(*command, *options, "--hypothesis_template", "a photo")
        assert "--hypothesis_template must contain {} once" in error
    assert "not map's pretraining" in run_cli_expecting_error("pretrain", "--hypothesis_template", "{}")
    assert "not trained for classification" in run_cli_expecting_error("eval", finetuned_map_runs["vqa"][0], *options)
