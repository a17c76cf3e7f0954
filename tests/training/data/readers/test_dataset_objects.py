"""`datasets.Dataset` and `DatasetDict` objects as data sources."""

import logging
import pickle

import datasets
import numpy as np
import pytest
from PIL import Image

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.readers.table import ReadingOptions
from mapvl.training.data.shards import list_shards
from mapvl.training.data.sources import get_dataset_name
from mapvl.training.utils.errors import UsageError
from tests.helpers import write_noise_image

ROW_COUNT = 12
VIEWS = {
    "unchanged": lambda dataset: dataset,
    "slice": lambda dataset: dataset.select(range(3, 7)),
    "select": lambda dataset: dataset.select([7, 2, 2, 11]),
    "shuffle": lambda dataset: dataset.shuffle(seed=0).select(range(5)),
    "filter": lambda dataset: dataset.filter(lambda label: label == 1, input_columns="label"),
    "split": lambda dataset: dataset.train_test_split(4, seed=0)["test"],
    "concatenate": lambda dataset: datasets.concatenate_datasets([dataset.select([5, 1]), dataset.shuffle(seed=1)]),
    "format": lambda dataset: dataset.shuffle(seed=2).with_format("torch"),
}


def make_dataset():
    """Row `i` has a solid image of gray level `i`, `i % 3 + 1` captions, and a pair of images."""
    images = [Image.new("RGB", (4, 4), (index,) * 3) for index in range(ROW_COUNT)]
    columns = {
        "image": images,
        "captions": [[f"caption {index}-{number}" for number in range(index % 3 + 1)] for index in range(ROW_COUNT)],
        "label": [index % 2 for index in range(ROW_COUNT)],
        "images": [[images[index], images[index - 1]] for index in range(ROW_COUNT)],
        "statement": [f"statement {index}" for index in range(ROW_COUNT)],
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
    return dataset.cast_column("label", datasets.ClassLabel(names=["False", "True"]))


def get_gray_level(image):
    return image.getpixel((0, 0))[0]


def summarize_examples(examples):
    return [([get_gray_level(file.open()) for file in row.media_files], row.text, row.answers) for row in examples]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("memory_mapped", [False, True])
def test_view_gives_same_rows_as_iterating_dataset(tmp_path, view, memory_mapped):
    dataset = make_dataset()
    if memory_mapped:
        dataset.save_to_disk(tmp_path, num_shards=3)
        dataset = datasets.load_from_disk(tmp_path)
    dataset = VIEWS[view](dataset)
    rows, labels = list(dataset.with_format(None)), [("false",), ("true",)]
    expected = {
        ExampleSchema.CAPTION: [([get_gray_level(row["image"])], text, ()) for row in rows for text in row["captions"]],
        ExampleSchema.LABEL: [([get_gray_level(row["image"])], "", labels[row["label"]]) for row in rows],
        ExampleSchema.STATEMENT: [
            (list(map(get_gray_level, row["images"])), row["statement"], labels[row["label"]]) for row in rows
        ],
    }
    for schema, expected_rows in expected.items():
        examples = read_dataset(dataset, schema)["train"]
        assert summarize_examples(pickle.loads(pickle.dumps(examples))) == expected_rows


@pytest.mark.parametrize("kind", ["opened", "bytes", "absolute", "relative", "feature", "relative_feature", "video"])
def test_media_column_gives_undecoded_file_content(tmp_path, monkeypatch, kind):
    path = write_noise_image(tmp_path / "images/a.gif", 0)
    monkeypatch.chdir(tmp_path)
    with Image.open(path) as image:
        values = {"opened": image, "bytes": path.read_bytes(), "absolute": str(path), "feature": str(path)}
        dataset = datasets.Dataset.from_dict({"file": [values.get(kind, "images/a.gif")], "text": ["x"]})
    if kind in ("feature", "relative_feature", "video"):
        dataset = dataset.cast_column("file", datasets.Video() if kind == "video" else datasets.Image())
    (example,) = read_dataset(dataset, ExampleSchema.VIDEO if kind == "video" else ExampleSchema.CAPTION)["train"]
    monkeypatch.chdir(tmp_path / "images")
    assert example.media_file.read_bytes() == path.read_bytes()


def test_relative_paths_resolve_in_image_dir_regardless_of_split(tmp_path):
    path = write_noise_image(tmp_path / "train/a.png", 0)
    dataset = datasets.Dataset.from_dict({"image": ["a.png"], "text": ["x"]})
    splits = read_dataset(dataset, ExampleSchema.CAPTION, ReadingOptions(image_dir=tmp_path), split="validation")
    assert splits["validation"][0].media_file.read == path


def test_assigned_splits_override_split_column(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mapvl"), "handlers", [caplog.handler])
    dataset = make_dataset().add_column("split", ["train"] * 9 + ["test"] * 3)

    def count_rows(source, **options):
        return {split: len(rows) for split, rows in read_dataset(source, ExampleSchema.LABEL, **options).items()}

    assert count_rows(dataset, split="val") == {"validation": 12}
    assert "has the values test, train" in caplog.text
    assert count_rows(dataset.train_test_split(5, seed=0)) == {"train": 7, "test": 5}
    assert count_rows(datasets.DatasetDict(test=dataset)) == {"train": 9, "test": 3}


def test_columns_hidden_by_format_are_not_read():
    dataset = make_dataset().select([1]).add_column("text", ["visible"]).with_format("numpy", ["image", "text"])
    assert [example.text for example in read_dataset(dataset, ExampleSchema.CAPTION)["train"]] == ["visible"]


def test_streamed_dataset_gives_same_rows_as_read_dataset():
    dataset = make_dataset().shuffle(seed=0)
    shards = list_shards(dataset, ExampleSchema.CAPTION, ReadingOptions(), split="validation")
    expected = [("validation", example) for example in read_dataset(dataset, ExampleSchema.CAPTION)["train"]]
    assert [row for shard in shards for row in shard.read()] == expected


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda dataset: dataset.with_transform(dict), "has a transform"),
        (lambda dataset: dataset.to_iterable_dataset(), "not IterableDataset"),
        (lambda _: np.zeros(3), "not ndarray"),
        (lambda dataset: dataset.select([]), "no rows"),
        (lambda dataset: dataset.select_columns("image"), r"in-memory dataset\[train\] has no text column"),
    ],
)
def test_unusable_object_raises_usage_error(convert, message):
    with pytest.raises(UsageError, match=message):
        read_dataset(convert(make_dataset()), ExampleSchema.CAPTION)


def test_dataset_name_comes_from_metadata():
    dataset = datasets.Dataset.from_dict({"text": ["x"]}, info=datasets.DatasetInfo(dataset_name="flowers"))
    assert get_dataset_name(dataset) == get_dataset_name(datasets.DatasetDict(train=dataset)) == "flowers"
