"""Labeled images from class directories, tables and Hub datasets."""

import datasets
import pytest

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.utils.errors import UsageError
from tests.helpers import write_noise_image


def read_labels(source):
    splits = read_dataset(str(source), ExampleSchema.LABEL)
    return {split: sorted(example.answers[0] for example in examples) for split, examples in splits.items()}


def write_images(root, *paths):
    for seed, path in enumerate(paths):
        write_noise_image(root / path, seed)
    return root


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{name}/{index}.png",
        "{name}/{split}/{index}.JPG",
        "data/{split}/{name}/images/{index}.jpg",
        "seg_{split}/seg_{split}/{name}/{index}.png",
    ],
)
def test_class_directory_is_found_at_any_depth(pattern, tmp_path):
    rows = [("train", "Sweet Pea"), ("train", "bullet train"), ("train", "test tube"), ("train", "train")]
    rows += [("val", "sweet pea"), ("val", "test tube")]
    write_images(
        tmp_path, *(pattern.format(split=split, name=name, index=index) for index, (split, name) in enumerate(rows))
    )
    (tmp_path / "cat_to_name.json").write_text("{}")
    assert read_labels(tmp_path) == {
        "train": ["bullet train", "sweet pea", "test tube", "train"],
        "validation": ["sweet pea", "test tube"],
    }


def test_images_without_split_directories_are_training_data(tmp_path):
    assert read_labels(write_images(tmp_path, "bus/1.png", "train/1.png", "train/red/2.png")) == {
        "train": ["bus", "train", "train"]
    }


def test_single_split_directory_gives_that_split(tmp_path):
    write_images(tmp_path, "test/a/1.png", "test/b/1.png")
    assert read_labels(tmp_path) == read_labels(tmp_path / "test") == {"test": ["a", "b"]}


def test_unlabeled_test_images_are_skipped(tmp_path):
    assert read_labels(write_images(tmp_path, "train/a/1.png", "train/b/1.png", "test/1.png")) == {"train": ["a", "b"]}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["train/a/1.png", "train/b/1.png", "train/stray.png"], r"stray\.png is not in a class directory"),
        (["train/a/1.png", "val/a/1.png", "extra/a/1.png"], "'extra', which is beside split directories"),
        (["train/1.png", "val/1.png"], "and no class directories"),
    ],
)
def test_ambiguous_layout_raises_usage_error(paths, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_labels(write_images(tmp_path, *paths))


def test_label_table_overrides_class_directories(tmp_path):
    write_images(tmp_path, "2020/1.png", "2021/2.png")
    (tmp_path / "labels.csv").write_text("\ufeffMy flowers\n\nFile Name;Class\n2020\\1.png;007\n;\n2.png;NA\n", "utf-8")
    assert read_labels(tmp_path) == {"train": ["007", "na"]}


def test_hub_dataset_gives_class_names_and_skips_unlabeled_rows(tmp_path, monkeypatch):
    images = [{"bytes": write_noise_image(tmp_path / "a.png", seed).read_bytes(), "path": None} for seed in range(3)]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["apple_pie", "waffles"]))
    rows = datasets.Dataset.from_dict({"image": images, "label": [1, 0, -1]}, features)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": rows, "validation": rows.select([0])})
    assert read_labels("someone/food") == {"train": ["apple_pie", "waffles"], "validation": ["waffles"]}
