"""Training through the command line."""

import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoModel, CLIPConfig, CLIPModel, TrainerCallback

from mapvl.modeling import MapForPreTraining, MapModel
from mapvl.processing import MapProcessor
from mapvl.training.command_line import parse_training_arguments
from mapvl.training.data.batch_encoder import TOWERS, BatchEncoder
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.engine.optimizer import build_optimizer_groups
from mapvl.training.initialization.tokenizers import build_tokenizer
from tests.helpers import (
    IMAGE_TOWERS,
    RELIABILITY_METRICS,
    SIZES,
    load_weights,
    make_tiny_map_config,
    run_cli,
    run_cli_expecting_error,
    write_noise_image,
)

SHORT_RUN = ("--max_steps", 4, "--global_batch_size", 8, "--logging_steps", 1)


def read_log_history(directory):
    return json.loads((directory / "trainer_state.json").read_text())["log_history"]


@pytest.fixture
def pretrain(caption_dataset, tmp_path):
    def run(name, *options, command=run_cli):
        result = command(
            "pretrain", "--dataset", caption_dataset, "--output_dir", tmp_path / name, *SHORT_RUN, *options
        )
        return tmp_path / name if command is run_cli else result

    return run


@pytest.fixture
def interrupt_pretraining(pretrain, monkeypatch):
    """Starts a run that gets Ctrl-C just after its second step was saved."""

    class InterruptAfterSave(TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyboardInterrupt

    def run(*argv):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(
                "transformers.trainer.DEFAULT_CALLBACKS",
                [*sys.modules["transformers.trainer"].DEFAULT_CALLBACKS, InterruptAfterSave],
            )
            pretrain(*argv, "--save_steps", 2)

    return run


def test_short_run_beats_the_shuffled_image_baseline(map_checkpoint, caption_dataset):
    metrics, shuffled_metrics = (
        run_cli("eval", map_checkpoint, "--dataset", caption_dataset, *extra) for extra in ((), ("--shuffle_images",))
    )
    assert set(metrics) == {
        "dataset",
        "examples",
        *RELIABILITY_METRICS,
        *(f"{side}_r{k}" for side in ("ir", "tr") for k in (1, 5, 10)),
    }
    assert metrics["ir_r5"] > shuffled_metrics["ir_r5"] + 20
    assert set(run_cli("eval", map_checkpoint, "--dataset", caption_dataset, "--task", "pretraining")) == {
        "dataset",
        "examples",
        "itm_accuracy",
        "mlm_accuracy",
    }


def test_default_reranking_is_never_below_the_shortlist(map_checkpoint, finetuned_map_runs, caption_dataset):
    for directory in (map_checkpoint, finetuned_map_runs["retrieval"][0]):
        default, alone = (
            run_cli("eval", directory, "--dataset", caption_dataset, *extra) for extra in ((), ("--rerank", 0))
        )
        assert all(default[name] >= alone[name] for name in alone.keys() - RELIABILITY_METRICS - {"dataset"})


def test_each_loss_term_and_the_model_selection_metrics_are_logged(pretrain):
    entries = read_log_history(pretrain("run", "--eval_steps", 2, "--held_back_share", 0.1))
    assert {"loss", "contrastive_loss", "itm_loss", "mlm_loss", "entropy_loss"} <= set(entries[0])
    assert max(entry.get("learning_rate", 0) for entry in entries) == pytest.approx(1.5e-3)  # The PDEs' is lower.
    assert [entry["step"] for entry in entries if entry.keys() >= {"eval_ir_r1", "eval_loss"}] == [2, 4]


def test_short_run_skips_a_large_validation_split_but_is_calibrated(tmp_path):
    result = run_cli("pretrain", "--output_dir", tmp_path, *SHORT_RUN)
    assert (result["dataset"], result["validation"]) == ("scenes", {})
    assert MapModel.from_pretrained(tmp_path).config.calibration
    assert run_cli("plot", tmp_path, "--output", tmp_path / "plot.png")["dataset"] == "scenes"


def test_resumed_run_ends_with_the_weights_of_an_uninterrupted_run(pretrain, interrupt_pretraining, tmp_path):
    options = ("--dropout", 0.1, "--augment", "--per_device_train_batch_size", 4)
    interrupt_pretraining("resumed", *options)
    (tmp_path / "resumed/checkpoint-3").mkdir()  # An incomplete save.
    assert "differs in learning_rate" in pretrain(
        "resumed", *options, "--learning_rate", 1, command=run_cli_expecting_error
    )
    assert not list(tmp_path.rglob("training_args.bin"))
    resumed = pretrain("resumed", *options)
    assert read_log_history(resumed)[-1]["step"] == 4
    torch.testing.assert_close(load_weights(resumed), load_weights(pretrain("uninterrupted", *options)), rtol=0, atol=0)


def test_final_checkpoint_is_replaced_only_with_overwrite_and_after_training(pretrain, interrupt_pretraining):
    directory = pretrain("run")
    before = load_weights(directory)
    assert "--overwrite" in pretrain("run", command=run_cli_expecting_error)
    interrupt_pretraining("run", "--overwrite", "--seed", 1)
    torch.testing.assert_close(load_weights(directory), before, rtol=0, atol=0)
    pretrain("run", "--overwrite", "--seed", 1)
    assert not torch.equal(load_weights(directory)["map.itm_head.weight"], before["map.itm_head.weight"])


def test_output_directory_with_other_files_raises_usage_error(pretrain, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/README.md").write_text("mine")
    assert "README.md" in pretrain("mine", command=run_cli_expecting_error)


def test_learning_rate_and_weight_decay_follow_the_parameter_group(tmp_path):
    args = parse_training_arguments(
        ["--recipe", "map-base", "--task", "vqa", "--output_dir", str(tmp_path)], pretraining=False
    )
    assert args.examples_per_step == 512
    model = MapForPreTraining(make_tiny_map_config())
    groups = build_optimizer_groups(model, args, is_sharded=False)
    settings = {id(weight): (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    expected = {
        "map.text_tower.backbone.embeddings.word_embeddings.weight": (5e-6, 0.01),
        "map.fusion.text_stream.0.self_attention.norm.weight": (2.5e-5, 0),
        "map.fused_text_pde.input_projection.0.weight": (2e-4, 0.01),
        "map.itm_head.bias": (2.5e-4, 0),
    }
    for name, expected_settings in expected.items():
        assert settings[id(model.get_parameter(name))] == pytest.approx(expected_settings)


def test_cached_features_give_the_losses_of_frozen_towers(pretrain, tmp_path):
    frozen = ("--freeze", *TOWERS, "--feature_cache_dir", tmp_path / "cache")
    cached = pretrain("cached", *frozen, "--augment")
    plain = pretrain("plain", *frozen, "--cache_features", "false")
    assert len(list((tmp_path / "cache").iterdir())) == 2
    assert [entry.get("loss") for entry in read_log_history(cached)[:4]] == pytest.approx(
        [entry.get("loss") for entry in read_log_history(plain)[:4]], rel=1e-4
    )


def test_feature_cache_is_reused_only_for_equal_tower_size_and_data(map_checkpoint, caption_dataset, tmp_path):
    model, processor = MapModel.from_pretrained(map_checkpoint), MapProcessor.from_pretrained(map_checkpoint)
    data, encoded = shutil.copytree(caption_dataset / "validation", tmp_path / "data"), []
    model.image_tower.register_forward_hook(lambda _, __, states: encoded.append(len(states)))

    def count_newly_encoded():
        examples, plain = read_dataset(str(data), ExampleSchema.CAPTION)["train"], BatchEncoder(processor)
        encoded.clear()
        cached, count = plain.with_feature_cache(model, examples, TOWERS, tmp_path / "cache"), sum(encoded)
        image_files = [example.media_file for example in examples]
        torch.testing.assert_close(
            cached.get_image_inputs(image_files)["image_states"],
            model.encode_image(**plain.move_to_device(plain.get_image_inputs(image_files), model.device)),
        )
        return count

    assert [count_newly_encoded(), count_newly_encoded()] == [20, 0]
    write_noise_image(next(data.glob("*.png")), 0)
    assert count_newly_encoded() == 1
    processor.image_processor.image_size = 64
    assert count_newly_encoded() == 20
    model.image_tower.backbone.layernorm.bias.data += 1
    assert count_newly_encoded() == 20


@pytest.mark.parametrize("kind", [*IMAGE_TOWERS, "clip"])
def test_towers_start_from_their_checkpoints(pretrain, tmp_path, kind):
    tokenizer, config = build_tokenizer([]), make_tiny_map_config("clip_vision_model" if kind == "clip" else kind)
    config.text_config.vocab_size, config.text_config.pad_token_id = len(tokenizer), 0
    if kind == "clip":
        clip_model = CLIPModel(CLIPConfig(vision_config=config.vision_config.to_dict(), text_config=SIZES))
        clip_model.save_pretrained(tmp_path / "image")
        image = clip_model.vision_model
    else:
        (image := AutoModel.from_config(config.vision_config)).save_pretrained(tmp_path / "image")
    (text := AutoModel.from_config(config.text_config)).save_pretrained(tmp_path / "text")
    tokenizer.save_pretrained(tmp_path / "text")
    towers = ("--image_tower", tmp_path / "image", "--text_tower", tmp_path / "text", "--drop_image_blocks", 1)
    directory = pretrain("run", *towers, "--freeze", *TOWERS, "--max_steps", 1)

    model = MapModel.from_pretrained(directory)
    assert model.config.vision_config.num_hidden_layers == 1
    for tower, source in ((model.image_tower, image), (model.text_tower, text)):
        assert all(torch.equal(value, source.state_dict()[name]) for name, value in tower.backbone.state_dict().items())
    for path in directory.iterdir():
        assert path.is_dir() or str(tmp_path).encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    "options",
    [
        ("--global_batch_size", 1),
        ("--pde_variant", "none"),
        ("--contrastive_weight", 0, "--itm_weight", 0),
        ("--mlm_weight", 0, "--itm_weight", 0),
        ("--bf16", "--activation_checkpointing", "--dataloader_num_workers", 1, "--freeze", "image_tower"),
    ],
)
def test_other_settings_train_to_finite_weights(pretrain, options):
    assert all(tensor.isfinite().all() for tensor in load_weights(pretrain("run", *options)).values())


@pytest.mark.parametrize("thread_options", [(), ("--num_cpu_threads_per_process", "1")])
def test_accelerate_launch_uses_every_core_unless_threads_are_requested(tmp_path, thread_options):
    script = tmp_path / "threads.py"
    script.write_text(
        "import torch, mapvl.training.utils.hardware as cpu; cpu.use_all_cores(); print(torch.get_num_threads())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", *thread_options, script]
    threads = int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    assert (threads > 1) == (not thread_options and min(os.process_cpu_count(), psutil.cpu_count(logical=False)) > 1)


@pytest.mark.parametrize(
    ("options", "expected_words"),
    [
        (("--recipe", "map-huge"), ("map-huge", "map-base, map-siglip, map-small, map-tiny")),
        (("--dataset", "/no/such.csv"), ("/no/such.csv does not exist", "contains")),
        (("--text_column", "words"), ("'words'", "file_name, text")),
        (("--train_split", "test"), ("no test split", "train, validation")),
        (("--learning_rat", "1"), ("--learning_rat", "learning_rate")),
        (("--hidden_size", "wide"), ("hidden_size", "wide")),
        (("--pde_variant", "tanh"), ("tanh", "softmax")),
        (("--max_text_length", 100), ("--max_text_length", "64")),
        (("--image_tower", "no/such-tower"), ("--image_tower no/such-tower",)),
        (("--contrastive_weight", 0, "--mlm_weight", 0, "--itm_weight", 0), ("every loss",)),
    ],
)
def test_invalid_option_exits_with_one_line_that_names_it(pretrain, tmp_path, options, expected_words):
    line = pretrain("run", *options, command=run_cli_expecting_error)
    assert all(word in line for word in expected_words), line
    assert not (tmp_path / "run").exists()


def test_unreadable_evaluation_image_is_reported_with_its_row(map_checkpoint, caption_dataset, tmp_path):
    data = shutil.copytree(caption_dataset / "validation", tmp_path / "val")
    name = (data / "metadata.csv").read_text().splitlines()[1].split(",")[0]
    (data / name).write_text("<html>")
    assert "line 2): its content is not an image" in run_cli_expecting_error("eval", map_checkpoint, "--dataset", data)
    (data / name).unlink()
    assert f"{name} ({data}/metadata.csv, line 2): No such file" in run_cli_expecting_error(
        "eval", map_checkpoint, "--dataset", data
    )
    assert "no test split; it has validation" in run_cli_expecting_error(
        "eval", map_checkpoint, "--dataset", data, "--split", "test"
    )


def test_empty_freeze_unfreezes_the_towers_and_caps_the_micro_batch():
    args = parse_training_arguments(["--recipe", "map-small", "--freeze"], pretraining=True)
    assert (args.freeze, args.examples_per_step, args.per_device_train_batch_size) == ([], 384, 64)
