"""SwinPDE through the command line, its data, and its checkpoints where mapvl is not installed."""

import io
import json
import shutil
import tarfile

import datasets
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor, BertConfig, BertForMaskedLM, SwinConfig, SwinModel

from mapvl.processing import SwinPDEImageProcessor, SwinPDEProcessor, read_video
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import Example, ExampleSchema, MediaFile
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.synthetic import moving_scenes
from mapvl.training.initialization.tokenizers import build_tokenizer
from mapvl.training.tasks.video_captioning import compute_diversity_metrics
from tests.helpers import SIZES, extract_card_code, run_cli, run_cli_expecting_error, run_without_mapvl
from tests.processing.test_video_reading import write_video


@pytest.fixture
def finetune_command(video_dataset, tmp_path):
    options = ("--max_steps", 2, "--global_batch_size", 4, "--output_dir", tmp_path / "out")
    return "finetune", "--recipe", "swinpde-tiny", "--task", "caption", "--dataset", video_dataset, *options


def test_moving_scene_moves_in_the_direction_of_its_caption():
    steps = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
    for example in moving_scenes.generate_splits()["test"][:40]:
        frames = read_video(example.media_file.get_source(), moving_scenes.FRAMES)
        centers = [np.argwhere(np.asarray(frame).max(-1) > 100).mean(0) for frame in frames]
        assert (np.sign(np.diff(centers, axis=0).round(3)) == steps[example.text.split()[-1]]).all()


def test_num_captions_adds_diversity_metrics_and_changes_no_others(swinpde_checkpoint, video_dataset):
    metrics, shuffled_metrics = (
        run_cli("eval", swinpde_checkpoint, "--dataset", video_dataset, *flag) for flag in ((), ("--shuffle_images",))
    )
    diversity_metrics = run_cli("eval", swinpde_checkpoint, "--dataset", video_dataset, "--num_captions", 3)
    assert metrics["cider"] > shuffled_metrics["cider"]
    assert metrics.items() <= diversity_metrics.items()
    assert diversity_metrics.keys() - metrics.keys() == {"sample_cider", "distinct_captions", "self_bleu"}


def test_diversity_metrics_of_identical_and_of_disjoint_captions():
    first, second = (MediaFile(name, name.encode) for name in "ab")
    examples = [Example((first,), "a dog runs on grass"), Example((second,), "two men cook some rice")]
    identical = compute_diversity_metrics({example.media_file: [example.text] * 3 for example in examples}, examples)
    assert identical == {"sample_cider": 1000, "distinct_captions": 1, "self_bleu": 100}
    disjoint = compute_diversity_metrics(
        {example.media_file: [example.text, "w x y z"] for example in examples}, examples
    )
    assert disjoint == {"sample_cider": 500, "distinct_captions": 2, "self_bleu": 0}


def test_checkpoint_captions_a_file_without_mapvl(swinpde_checkpoint, tmp_path):
    clip, resaved_directory = swinpde_checkpoint / "example-1.mp4", tmp_path / "resaved"
    resaved_directory.mkdir()
    for name in (clip.name, "README.md"):
        shutil.copy(swinpde_checkpoint / name, resaved_directory)
    save = "model.save_pretrained('resaved'); processor.save_pretrained('resaved')\n"
    lines = run_without_mapvl(
        extract_card_code(swinpde_checkpoint) + save + extract_card_code(resaved_directory), tmp_path
    ).stdout.splitlines()
    model, processor = AutoModel.from_pretrained(swinpde_checkpoint), AutoProcessor.from_pretrained(swinpde_checkpoint)
    ids = model.generate(**processor(videos=clip, return_tensors="pt"))
    assert lines[1] == lines[4] == str(processor.batch_decode(ids, skip_special_tokens=True))
    assert lines[0] == lines[3]
    assert lines[2].count(",") == 4


def test_checkpoint_takes_arrays_without_pyav(swinpde_checkpoint, tmp_path):
    code = f"""
sys.modules['av'] = None
import numpy, transformers as t
model = t.AutoModelForImageTextToText.from_pretrained({str(swinpde_checkpoint)!r}, trust_remote_code=True)
processor = t.AutoProcessor.from_pretrained({str(swinpde_checkpoint)!r}, trust_remote_code=True)
print(len(model.generate(**processor(videos=numpy.zeros((2, 5, 9, 9, 3), 'uint8'), return_tensors='pt'))))
try: processor(videos='clip.mp4')
except ValueError as error: print(error)
"""
    count, message = run_without_mapvl(code, tmp_path).stdout.splitlines()
    assert count == "2"
    assert "pip install av" in message


def test_masked_caption_training_without_a_pde_cannot_sample_captions(finetune_command, video_dataset, tmp_path):
    run_cli(
        *finetune_command, "--pde_variant", "none", "--pseudo_masks", "false", "--mlm_probability", 0.5, "--augment"
    )
    error = run_cli_expecting_error("eval", tmp_path / "out", "--dataset", video_dataset, "--num_captions", 2)
    assert "sampling" in error


def test_pretrained_towers_initialize_the_model_with_or_without_a_feature_cache(finetune_command, tmp_path):
    tokenizer = build_tokenizer(["moves up down"])
    bert = BertForMaskedLM(
        BertConfig(
            vocab_size=len(tokenizer),
            max_position_embeddings=64,
            **SIZES | {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 4},
        )
    )
    swin = SwinModel(SwinConfig(image_size=32, embed_dim=8, depths=[1, 2], num_heads=[1, 2], window_size=2))
    for component, name in ((bert, "bert"), (tokenizer, "bert"), (swin, "swin")):
        component.save_pretrained(tmp_path / name)
    towers = ("--image_tower", tmp_path / "swin", "--text_tower", tmp_path / "bert", "--freeze", "image_tower")
    results = []
    for cached in ("true", "false"):
        run_cli(*finetune_command, *towers, "--cache_features", cached, "--learning_rate", 1e-6, "--overwrite")
        results.append(AutoModel.from_pretrained(tmp_path / "out").state_dict())
    torch.testing.assert_close(*results)
    for name, expected in (
        ("layers.1.feed_forward.sublayer.fc1.weight", bert.bert.encoder.layer[1].intermediate.dense.weight),
        ("mlm_head.decoder.weight", bert.cls.predictions.decoder.weight),
        ("image_tower.downsample.0.reduction.weight", swin.encoder.layers[0].downsample.reduction.weight),
    ):
        torch.testing.assert_close(results[0][name], expected, rtol=0, atol=1e-5)
    assert "is a bert, not one of swin, vit" in run_cli_expecting_error(
        *finetune_command, "--image_tower", tmp_path / "bert", "--overwrite"
    )


def test_kinetics_weights_file_initializes_the_backbone(finetune_command, shared, tmp_path):
    stored = load_file(shared / "oracles/swinbert/weights.safetensors")
    kinetics = {name.removeprefix("swin."): tensor for name, tensor in stored.items() if name.startswith("swin.")}
    torch.save({"state_dict": kinetics}, path := tmp_path / "kinetics.pth")
    run_cli(*finetune_command, "--image_tower", path, "--freeze", "image_tower")
    model = AutoModel.from_pretrained(tmp_path / "out")
    assert (model.config.window_size, model.config.swin_depths) == ([4, 3, 3], [2, 2, 4, 2])
    assert torch.equal(model.image_tower.stages[2][3].mlp.fc2.bias, kinetics["backbone.layers.2.blocks.3.mlp.fc2.bias"])
    del kinetics["backbone.norm.bias"]
    torch.save(kinetics, path)
    assert "image_tower.norm.bias" in run_cli_expecting_error(*finetune_command, "--image_tower", path, "--overwrite")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--window_size", "[2,2]"), "three sizes"),
        (("--swin_heads", "[5,5]"), "do not divide"),
        (("--freeze", "text_tower"), "no text_tower"),
        (("--task", "vqa"), "its tasks are caption"),
    ],
)
def test_invalid_options_raise_usage_error(options, message, finetune_command):
    assert message in run_cli_expecting_error(*finetune_command, *options)


def test_all_frames_of_a_clip_get_the_same_random_crop(tmp_path):
    ramp = np.tile(np.linspace(0, 255, 128).astype(np.uint8)[None, :, None], (32, 1, 3))
    clip = MediaFile("ramp", write_video(tmp_path / "a.mp4", range(4), render=lambda _: ramp))
    inputs = BatchEncoder(SwinPDEProcessor(SwinPDEImageProcessor(16, num_frames=4), build_tokenizer([])), augment=True)
    batch = inputs.get_image_inputs([clip] * 8, np.random.default_rng(0).spawn(8))
    brightness = inputs.move_to_device(batch, torch.device("cpu"))["pixel_values_videos"].mean((2, 3, 4))
    assert brightness.std(1).max() < 0.02 < 0.5 < brightness.std(0).min()


def test_moving_scenes_are_distinct():
    clips = [example.media_file for examples in moving_scenes.generate_splits().values() for example in examples]
    assert len(set(clips)) == len(clips)


def test_msr_vtt_has_the_expected_split_sizes(shared):
    splits = read_dataset(str(shared / "data/msrvtt"), ExampleSchema.VIDEO)
    assert {name: len({e.media_file for e in rows}) for name, rows in splits.items()} == {
        "train": 700,
        "validation": 100,
    }
    assert [len(rows) for rows in splits.values()] == [14000, 2000]


@pytest.mark.parametrize("layout", ["table", "by id", "txt", "parquet", "tar", "hub bytes", "hub directory"])
def test_each_dataset_layout_gives_the_same_clips(layout, tmp_path, monkeypatch):
    (root := tmp_path / "data" / "videos").mkdir(parents=True)
    paths = [write_video(root / name, range(length)) for name, length in (("a.MP4", 3), ("b.mkv", 4))]
    expected, source = (
        [(path.read_bytes(), text) for path, text in zip(paths, ("one", "two"), strict=True)],
        root.parent,
    )
    stored = [{"bytes": content, "path": None} for content, _ in expected]
    if layout == "table":
        (source / "captions.csv").write_text("My clips\n\nVideo Path;Caption\nvideos\\a.mp4;one\nb.mkv;two\n")
    elif layout == "by id":
        (root / "a.jpg").touch()  # a thumbnail
        (source / "c.json").write_text(
            json.dumps([{"video_id": "a", "caption": "one"}, {"video_id": "b", "caption": "two"}])
        )
    elif layout == "txt":
        for path, (_, text) in zip(paths, expected, strict=True):
            path.with_suffix(".txt").write_text(text)
    elif layout == "parquet":
        datasets.Dataset.from_dict({"video": stored, "caption": ["one", "two"]}).to_parquet(source / "a.parquet")
    elif layout == "tar":
        with tarfile.open(source / "0.tar", "w") as shard:
            for key, (content, text) in enumerate(expected):
                for suffix, data in (("mp4", content), ("txt", text.encode())):
                    member = tarfile.TarInfo(f"{key}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))
    else:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        cells = stored if layout == "hub bytes" else [{"bytes": None, "path": str(path)} for path in paths]
        rows = datasets.Dataset.from_dict({"video": cells, "caption": ["one", "two"]})
        rows, source = rows.cast_column("video", datasets.Video(decode=False)), "org/clips"
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": rows})
    assert [
        (e.media_file.read_bytes(), e.text) for e in read_dataset(str(source), ExampleSchema.VIDEO)["train"]
    ] == expected
