"""Training data that is streamed from shards."""

import tracemalloc
from collections import Counter
from dataclasses import replace
from itertools import islice

import datasets
import numpy as np
import pytest

from mapvl.training.data import shards as shards_module
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.readers.table import ReadingOptions
from mapvl.training.data.sampler import BatchPartitioning, WorkerInfo
from mapvl.training.data.shards import Shard, Stripe, list_shards
from mapvl.training.data.splits import HoldoutRatios
from mapvl.training.data.streaming import open_stream, shuffle_with_buffer
from tests.helpers import run_cli_expecting_error, write_shards

ROWS = [(f"caption {number}", f"image {number}".encode()) for number in range(96)]


def create_stream(*sources, holdout_ratio=0.0, train_split="train", buffer_size=16):
    shards = [shard for name in sources for shard in list_shards(str(name), ExampleSchema.CAPTION, ReadingOptions())]
    return open_stream(shards, train_split, HoldoutRatios(holdout_ratio, holdout_ratio), buffer_size, seed=0)


@pytest.mark.parametrize(
    ("suffix", "shard_count", "reader_count"), [("tar", 3, 2), ("parquet", 4, 6), ("parquet", 16, 2)]
)
def test_readers_together_yield_each_row_once_per_epoch(tmp_path, monkeypatch, suffix, shard_count, reader_count):
    monkeypatch.setattr(shards_module, "ROWS_PER_READ", 5)
    stream, _ = create_stream(write_shards(tmp_path, suffix, ROWS, shard_count))
    readers = [stream.iterate_rows(index, reader_count) for index in range(reader_count)]
    first, second = ([row for reader in readers for row in islice(reader, 96 // reader_count)] for _ in range(2))
    for epoch in (first, second):
        assert Counter((row.text, row.media_file.read_bytes()) for row in epoch) == Counter(ROWS)
    assert first != second


@pytest.mark.parametrize(("shard_count", "reader_count", "stride"), [(331, 112, 3), (15, 14, 8), (113, 14, 1)])
def test_coprime_shard_and_reader_counts_give_few_balanced_stripes(tmp_path, shard_count, reader_count, stride):
    stream, _ = create_stream(write_shards(tmp_path, "tar", ROWS, 1))
    stream = replace(stream, shards=[Shard(str(index), "train", None) for index in range(shard_count)])
    expected = Counter((shard, Stripe(start, stride)) for shard in stream.shards for start in range(stride))
    totals = np.zeros(reader_count)
    for epoch in range(3):
        assigned = [list(stream.assign_stripes(epoch, index, reader_count)) for index in range(reader_count)]
        assert Counter(item for stripes in assigned for item in stripes) == expected
        totals += list(map(len, assigned))
        assert np.ptp(totals) <= 1


def test_every_reader_yields_rows_if_readers_outnumber_rows(tmp_path):
    stream, _ = create_stream(write_shards(tmp_path, "tar", ROWS[:3], 1))
    for index in range(8):
        assert {row.text for row in islice(stream.iterate_rows(index, 8), 30)} == {text for text, _ in ROWS[:3]}


def test_shuffle_buffer_permutes_items_within_its_size():
    shuffled = list(shuffle_with_buffer(range(1000), 10, np.random.default_rng(0)))
    assert shuffled != sorted(shuffled) == list(range(1000))
    assert max(item - position for position, item in enumerate(shuffled)) == 9


def test_shuffle_buffer_holds_no_images_of_tar_shard(tmp_path):
    rows = [(text, image * 20_000) for text, image in ROWS]
    stream, _ = create_stream(write_shards(tmp_path, "tar", rows, 1), buffer_size=96)
    tracemalloc.start()
    example = next(stream.iterate_rows(0, 1))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < sum(len(image) for _, image in rows) / 10
    assert (example.text, example.media_file.read_bytes()) in rows


def test_resumed_worker_yields_same_micro_batches(tmp_path):
    stream, _ = create_stream(write_shards(tmp_path, "parquet", ROWS, 4))
    partitioning = BatchPartitioning(global_batch_size=10, accumulation_steps=2, world_size=2, rank=1)
    worker_info = WorkerInfo(partitioning, worker_id=1, num_workers=2)
    resumed, uninterrupted = (list(stream.iterate_micro_batches(worker_info, range(start, 60, 2))) for start in (21, 1))
    assert resumed == uninterrupted[10:]


def test_held_out_and_validation_images_are_excluded_from_stream(tmp_path):
    write_shards(tmp_path / "one", "parquet", ROWS, 2)
    write_shards(tmp_path / "two", "tar", [("other text", image) for _, image in ROWS[:10]], 1, "validation")
    stream, splits = create_stream(tmp_path / "one", tmp_path / "two", holdout_ratio=0.1)
    groups = (splits.selection, splits.calibration, splits.validation, islice(stream.iterate_rows(0, 1), 200))
    image_sets = [{row.media_file for row in rows} for rows in groups]
    assert all(image_sets)
    assert sum(map(len, image_sets)) == len(set().union(*image_sets)) == 96


def test_stream_of_two_splits_skips_validation_and_excludes_test_images(tmp_path):
    for split, rows in (("train", ROWS[:20]), ("validation", ROWS[20:30]), ("test", ROWS[15:25])):
        write_shards(tmp_path, "tar", rows, 1, split)
    stream, splits = create_stream(tmp_path, train_split="train+validation")
    assert {row.text for row in islice(stream.iterate_rows(0, 1), 60)} == {text for text, _ in ROWS[:15] + ROWS[25:30]}
    assert splits.validation == []


def test_image_directory_mixes_with_shards(tmp_path, caption_dataset):
    stream, splits = create_stream(write_shards(tmp_path, "tar", ROWS, 2), caption_dataset)
    assert len(set(islice(stream.iterate_rows(0, 1), 96 + 240))) == 96 + 240
    assert len(splits.validation) == 40


def test_invalid_streaming_run_ends_in_usage_error(tmp_path):
    shards = write_shards(tmp_path / "shards", "tar", ROWS, 1)
    command = ("pretrain", "--dataset", shards, "--streaming", "--output_dir", tmp_path / "run")
    assert "--max_steps" in run_cli_expecting_error(*command, "--num_train_epochs", 1)
    assert "rows has readable images: cannot read" in run_cli_expecting_error(*command)
    (shards / "train-0.tar").write_bytes((shards / "train-0.tar").read_bytes()[:5000])
    assert "train-0.tar" in run_cli_expecting_error(*command)


def test_hub_dataset_has_one_shard_per_file(tmp_path, monkeypatch):
    files = {"train": [*map(str, write_shards(tmp_path, "parquet", ROWS, 3).iterdir())]}
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **options: load("parquet", data_files=files, **options))
    stream, _ = create_stream("org/name")
    assert len(stream.shards) == 3
    assert len({row.text for index in range(3) for row in islice(stream.iterate_rows(index, 3), 32)}) == 96
