"""Confidences and standard deviations through the models and the command line."""

import pytest
import torch

from mapvl.modeling import MapForPreTraining, MapModel, SwinPDEModel, UniVLForConditionalGeneration
from mapvl.modeling.losses import ambiguity_loss
from mapvl.processing import MapProcessor
from mapvl.training.data.corruptions import IMAGE_CORRUPTIONS, corrupt_image, corrupt_text
from mapvl.training.data.examples import ExampleSchema, MediaFile
from mapvl.training.data.synthetic import scenes
from mapvl.training.engine.weight_interpolation import InitialWeights
from mapvl.training.tasks import find_task
from tests.helpers import (
    make_inputs_with_special_tokens,
    make_random_inputs,
    make_tiny_map_config,
    make_tiny_swinpde_config,
    make_tiny_univl_config,
    perturb_weights,
    run_cli,
    run_cli_expecting_error,
    select_unpadded_row,
    write_dataset,
    write_noise_image,
)

CALIBRATION_METRICS = ("ece", "error_auroc", "coverage", "set_size")
GENERATION_CALIBRATION = {
    "generation": [{"num_candidates": 1, "coefficients": {"mean_token_log_prob": 1.0, "bias": 3.0}}]
}


@pytest.mark.parametrize(
    ("recipe", "task", "options", "kind"),
    [
        ("map-tiny", "pretraining", (), "text_queries"),
        ("map-tiny", "vqa", (), "labels"),
        ("map-tiny", "reasoning", (), "labels"),
        ("univl-tiny", "retrieval", (), "image_queries"),
        ("univl-tiny", "entailment", (), "labels"),
        ("univl-tiny", "vqa", ("--max_text_length", 12), "generation"),
        ("univl-tiny", "caption", ("--max_text_length", 12), "generation"),
    ],
)
def test_training_stores_a_calibration_that_evaluation_uses(tmp_path, recipe, task, options, kind):
    data, directory = write_dataset(tmp_path / "data", task), tmp_path / "run"
    command = ("pretrain",) if task == "pretraining" else ("finetune", "--task", task)
    short_run = ("--max_steps", 3, "--global_batch_size", 8, "--calibration_share", 0.25, *options)
    trained = run_cli(*command, "--recipe", recipe, "--dataset", data, "--output_dir", directory, *short_run)[
        "validation"
    ]
    config = find_task(recipe.partition("-")[0], task).model_class.config_class.from_pretrained(directory)
    assert kind in config.calibration

    scores = run_cli("eval", directory, "--dataset", data)
    assert 0 <= scores["ece"] <= 100
    assert [scores[name] for name in CALIBRATION_METRICS] == pytest.approx(
        [trained[name] for name in CALIBRATION_METRICS], abs=0.2
    )
    if kind != "generation":
        assert run_cli("eval", directory, "--dataset", data, "--coverage", 0.5)["set_size"] < scores["set_size"]


def test_calibration_is_neither_inherited_nor_fitted_on_trained_images(caption_dataset, tmp_path):
    short_run = ("--dataset", caption_dataset, "--max_steps", 2, "--global_batch_size", 8)
    run_cli("pretrain", *short_run, "--output_dir", tmp_path / "first", "--calibration_share", 0.2)
    assert MapModel.from_pretrained(tmp_path / "first").config.calibration
    second = ("--model", tmp_path / "first", "--output_dir", tmp_path / "second", "--calibration_share", 0)
    assert run_cli("pretrain", *short_run, *second)["validation"]["ece"] is None
    third = ("--model", tmp_path / "second", "--output_dir", tmp_path / "third", "--calibration_share", 0.2)
    run_cli("pretrain", *short_run, *third)
    assert MapModel.from_pretrained(tmp_path / "third").config.calibration is None
    assert "--coverage" in run_cli_expecting_error(
        "eval", tmp_path / "third", "--dataset", caption_dataset, "--coverage", 90
    )


def test_retrieve_ranks_by_logits():
    model, inputs = perturb_weights(MapModel(make_tiny_map_config())), make_random_inputs()
    output = model(**inputs)
    by_text, by_image = (model.retrieve(output.image_embeds, output.text_embeds, side) for side in ("text", "image"))
    assert torch.equal(by_text.logits, output.logits_per_text)
    assert torch.equal(by_image.best, output.logits_per_image.argmax(1))
    expected = model.get_image_features(inputs["pixel_values"]).log_std.mean(1)
    torch.testing.assert_close(by_image.calibration_features["mean_log_std"], expected)
    assert by_text.confidence is None


def test_caption_log_odds_match_beam_search_scores():
    model, inputs = (
        perturb_weights(UniVLForConditionalGeneration(make_tiny_univl_config(calibration=GENERATION_CALIBRATION))),
        make_inputs_with_special_tokens(),
    )
    with torch.no_grad():
        model.univl.mlm_head.decoder.bias[model.config.eos_token_id] += 3  # Some captions end early.
    options = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0, "max_new_tokens": 4}
    searched = model.generate(**inputs, **options, output_scores=True, return_dict_in_generate=True)
    output = model.generate(**inputs, **options, output_confidence=True)
    assert torch.equal(output.sequences, searched.sequences)
    torch.testing.assert_close(
        output.calibration_features["log_odds"].sigmoid().log(), searched.sequences_scores, atol=1e-4, rtol=0
    )
    alone = model.generate(**select_unpadded_row(inputs, 1), **options, output_confidence=True)
    torch.testing.assert_close(alone.confidence, output.confidence[2:4])


def test_each_sampled_video_caption_has_a_confidence():
    model, videos = perturb_weights(SwinPDEModel(make_tiny_swinpde_config())), torch.randn(2, 6, 3, 24, 24)
    assert model.generate(pixel_values_videos=videos, output_confidence=True).confidence is None
    model.config.calibration = GENERATION_CALIBRATION
    output = model.generate(pixel_values_videos=videos, num_return_sequences=3, output_confidence=True)
    expected = model.get_video_features(videos).log_std.mean((1, 2)).repeat_interleave(3)
    torch.testing.assert_close(output.calibration_features["mean_log_std"], expected)
    assert ((output.confidence > 0) & (output.confidence < 1)).all()


def test_ambiguity_loss_raises_std_of_missed_and_corrupted_queries():
    mean_log_std, corrupted = torch.zeros(3, requires_grad=True), torch.zeros(1, requires_grad=True)
    logits = torch.tensor([[9.0, 0, 0], [9, 0, 0], [0, 0, 9]])  # Only the second query misses.
    is_corrupted = torch.tensor([False, False, True])
    ambiguity_loss(mean_log_std, logits, torch.eye(3).bool(), corrupted - mean_log_std, is_corrupted).backward()
    assert mean_log_std.grad[1] < 0 < mean_log_std.grad[0] < mean_log_std.grad[2]
    assert corrupted.grad < 0


def test_unknown_calibration_feature_raises():
    calibration = {"generation": [{"num_candidates": 1, "coefficients": {"mean_step": 1.0, "bias": 3.0}}]}
    model = SwinPDEModel(make_tiny_swinpde_config(calibration=calibration)).eval()
    with pytest.raises(ValueError, match="mean_step"):
        model.generate(pixel_values_videos=torch.randn(1, 6, 3, 24, 24), output_confidence=True)


def test_ambiguity_loss_is_off_by_default():
    inputs = make_random_inputs()
    assert "ambiguity" not in MapForPreTraining(make_tiny_map_config())(**inputs).losses
    assert "ambiguity" in MapForPreTraining(make_tiny_map_config(ambiguity_weight=1))(**inputs).losses


def test_training_raises_std_of_corrupted_captions(caption_dataset, tmp_path):
    options = ("--max_steps", 40, "--global_batch_size", 32, "--ambiguity_weight", 0.2)
    run_cli("pretrain", "--dataset", caption_dataset, "--output_dir", tmp_path, *options)
    model, processor = MapModel.from_pretrained(tmp_path), MapProcessor.from_pretrained(tmp_path)
    texts = [example.text for example in scenes.generate_splits(ExampleSchema.CAPTION)["test"]]
    original, corrupted = (
        model.get_text_features(**processor(text=rows, return_tensors="pt")).std.mean(1)
        for rows in (texts, [corrupt_text(text, 1) for text in texts])
    )
    assert (corrupted > original).float().mean() > 0.85


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (64, 48)])
@pytest.mark.parametrize("kind", IMAGE_CORRUPTIONS)
def test_corrupt_image_is_deterministic(tmp_path, kind, size):
    media_file = MediaFile("image", write_noise_image(tmp_path / "photo.png", 0, size))
    first, second = (corrupt_image(media_file, 1, [kind]) for _ in range(2))
    assert first == second
    assert size == (1, 1) or first.open().tobytes() != media_file.open().tobytes()
    assert corrupt_image(media_file, 0) is None


def test_corrupt_text_generalizes_one_word_and_keeps_word_count():
    versions = {corrupt_text(f"the Dog and {number}", 1).removesuffix(f" and {number}") for number in range(60)}
    assert versions == {"the animal", "the thing", "the something", "the one"}
    assert corrupt_text("rain", 1) is None


@pytest.mark.parametrize(("limit", "expected"), [(9.0, 4.0), (2.5, 2.0), (0.5, 0.0)])
def test_weight_interpolation_keeps_largest_coefficient_without_regression(limit, expected):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    start = InitialWeights.from_model(model)
    torch.nn.init.constant_(model.weight, 4.0)
    start.interpolate_until_no_regression(model, lambda: {"ir_r1": 50, "tr_r1": 50 - (model.weight.item() > limit)})
    assert model.weight.item() == expected
