"""The examples that dataloader workers receive."""

import pickle
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import datasets
import pytest

from mapvl.training.data import packed_examples
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset
from mapvl.training.data.packed_examples import PackedExamples
from mapvl.training.data.readers.table import ReadingOptions
from mapvl.training.data.sampler import EpochSampler
from mapvl.training.data.shards import list_shards
from mapvl.training.data.synthetic import scenes
from tests.helpers import make_numbered_example


def test_unpickled_examples_equal_originals():
    pairs = scenes.generate_splits(ExampleSchema.STATEMENT)["test"][:6]
    examples = [*pairs, replace(make_numbered_example(1, "café"), answers=("a", "b"), id=7)]
    unpickled = pickle.loads(pickle.dumps(PackedExamples(examples)))
    assert list(unpickled) == examples
    assert (unpickled[-1], unpickled[1:5:2]) == (examples[-1], examples[1:5:2])
    assert unpickled[5].media_files[1].read_bytes() == examples[5].media_files[1].read_bytes()
    assert list(pickle.loads(pickle.dumps(PackedExamples([])))) == []


def test_large_sequence_does_not_use_original_objects(monkeypatch):
    """A forked worker would copy the memory page of each object that it uses."""
    monkeypatch.setattr(packed_examples, "MIN_EAGERLY_PACKED_ROWS", 3)
    examples = [make_numbered_example(number) for number in range(3)]
    packed = PackedExamples(examples)
    assert list(packed) == examples
    assert packed[0].media_file is not examples[0].media_file


def test_in_memory_image_table_is_pickled_once():
    images = [bytes([number]) * 10_000 for number in range(50)]
    dataset = datasets.Dataset.from_dict({"image": images, "captions": [["x", "y"]] * 50})
    pickled = pickle.dumps(PackedExamples(read_dataset(dataset, ExampleSchema.CAPTION)["train"]))
    assert len(pickled) < 1.2 * 50 * 10_000
    assert [example.media_file.read_bytes() for example in pickle.loads(pickled)[::2]] == images


@pytest.mark.parametrize("streaming", [False, True])
def test_message_to_worker_does_not_grow_with_row_count(streaming):
    row_count = 6000
    paths, texts = ([f"{prefix}{number}" for number in range(row_count)] for prefix in ("image", "caption "))
    dataset = datasets.Dataset.from_dict({"image": paths, "text": texts})
    if streaming:
        message = ForkingPickler.dumps(list_shards(dataset, ExampleSchema.CAPTION, ReadingOptions()))
        assert [example.text for shard in pickle.loads(message) for _, example in shard.read()] == texts
    else:
        sampler = EpochSampler(read_dataset(dataset, ExampleSchema.CAPTION)["train"], seed=0)
        received = pickle.loads(message := ForkingPickler.dumps(sampler))
        assert [received[position].text for position in range(50)] == [sampler[position].text for position in range(50)]
    assert len(message) < row_count
