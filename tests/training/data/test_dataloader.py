import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.dataloader import Prefetcher
from mapvl.training.utils.errors import UsageError
from tests.helpers import load_weights, run_cli


def test_prefetcher_computes_the_next_item_early_and_raises_its_error_on_fetch():
    second_item_started = threading.Event()

    def generate_items():
        yield 1
        second_item_started.set()
        raise UsageError("a corrupt shard")

    with ThreadPoolExecutor(1) as executor:
        prefetcher = Prefetcher(generate_items(), executor)
        assert prefetcher.fetch() == 1
        assert second_item_started.wait(10)
        with pytest.raises(UsageError, match="a corrupt shard"):
            prefetcher.fetch()


def test_workers_and_caches_do_not_change_the_weights(caption_dataset, tmp_path, monkeypatch):
    """Three epochs, with negative texts from other micro-batches."""
    decoded_files, load_pixels = [], BatchEncoder.load_resized_pixels
    monkeypatch.setattr(
        BatchEncoder, "load_resized_pixels", lambda *args: decoded_files.append(args[1]) or load_pixels(*args)
    )

    def train(name, *options):
        steps = ("--max_steps", 6, "--global_batch_size", 16, "--per_device_train_batch_size", 8, "--eval_steps", 5)
        data = ("--dataset", caption_dataset / "train", "--max_train_examples", 32)
        decoded_files.clear()
        run_cli("pretrain", *data, *steps, *options, "--output_dir", tmp_path / name)
        return load_weights(tmp_path / name), len(decoded_files)

    expected, cached_decode_count = train("cached")
    from_shared_memory, _ = train("shared_memory", "--dataloader_num_workers", 2)
    monkeypatch.setattr("mapvl.training.engine.step_loader.choose_prefetch_factor", lambda *_: None)
    from_pipe, _ = train("pipe", "--dataloader_num_workers", 1)
    monkeypatch.setattr("mapvl.training.data.batch_encoder.MAX_CACHED_PIXEL_BYTES", 0)
    uncached, decode_count = train("uncached")
    assert decode_count - cached_decode_count >= 2 * 32
    for weights in (from_shared_memory, from_pipe, uncached):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
