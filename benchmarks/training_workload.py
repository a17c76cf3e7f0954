"""The inputs of the training throughput rows, none of which is downloaded: configs, a tokenizer, files and batches."""

import csv
import io
import random
import tarfile
from collections.abc import Sequence
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from transformers import BertTokenizer

from benchmarks.image_loading import encode_jpeg, generate_natural_image
from benchmarks.measurement import DEVICE
from benchmarks.workload import CAPTION_WORD_COUNTS
from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.processing import MapProcessor
from mapvl.training.data.batch_encoder import Batch

JPEG_SIZE, DISTINCT_JPEG_COUNT = (640, 480), 8
SHARD_COUNT = 32
LONG_CAPTION_INTERVAL, LONG_CAPTION_WORD_COUNT = 200, 40
CLIP_SIZE, CLIP_FRAME_RATE, CLIP_SECONDS = (320, 240), 30, 10  # MSR-VTT's format, and its shortest duration

# With the ids that `GenerativeConfig` expects by default.
SPECIAL_TOKENS = ("[PAD]", *(f"[unused{index}]" for index in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]")
TINY_SIZES = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 2}
TINY_TOWER_SIZES = TINY_SIZES | {"num_hidden_layers": 1}
TINY_CONFIG_VALUES: dict[str, dict[str, Any]] = {
    "map": {
        "vision_config": {"model_type": "clip_vision_model", "patch_size": 16} | TINY_TOWER_SIZES,
        "text_config": {"model_type": "roberta", "vocab_size": 1000} | TINY_TOWER_SIZES,
        "num_fusion_layers": 1,
    },
    "univl": {
        "vision_config": {"model_type": "vit", "patch_size": 16} | TINY_TOWER_SIZES,
        "vocab_size": 1000,
        "num_text_layers": 1,
        "num_fusion_layers": 1,
    },
    "swinpde": {
        "swin_width": 8,
        "swin_depths": [1, 1],
        "swin_heads": [1, 2],
        "num_frames": 4,
        "vocab_size": 1000,
        "num_hidden_layers": 2,
    },
}


def list_words(vocab_size: int) -> list[str]:
    """Returns as many distinct words as `vocab_size` leaves beside the special tokens."""
    syllables = map("".join, product("bdfgklmnprstvz", "aeiou"))
    return [*map("".join, islice(product(syllables, repeat=3), vocab_size - len(SPECIAL_TOKENS)))]


def build_full_size_tokenizer(vocab_size: int) -> BertTokenizer:
    """Returns a tokenizer of `vocab_size` tokens, in which each word of `list_words` is one token."""
    return BertTokenizer(vocab={token: index for index, token in enumerate([*SPECIAL_TOKENS, *list_words(vocab_size)])})


def generate_captions(count: int, vocab_size: int) -> list[str]:
    """Returns distinct captions of COCO's length."""
    rng, words = random.Random(0), list_words(vocab_size)
    return [" ".join(rng.choices(words, k=rng.randint(*CAPTION_WORD_COUNTS))) for _ in range(count)]


def add_long_captions(captions: Sequence[str]) -> list[str]:
    """Lengthens a few captions. A real step of thousands has a long one, which sets the step's padded length."""
    return [
        caption if index % LONG_CAPTION_INTERVAL else " ".join(islice(cycle(caption.split()), LONG_CAPTION_WORD_COUNT))
        for index, caption in enumerate(captions)
    ]


def write_jpeg_shards(directory: Path, captions: Sequence[str]) -> None:
    """Writes a JPEG for each caption, as WebDataset shards. Trailing bytes give each its own digest."""
    originals = [encode_jpeg(generate_natural_image(*JPEG_SIZE, seed)) for seed in range(DISTINCT_JPEG_COUNT)]
    jpegs = (original + index.to_bytes(8) for index, original in enumerate(cycle(originals)))
    for shard_index in range(SHARD_COUNT):
        with tarfile.open(directory / f"{shard_index:05}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for index in range(shard_index, len(captions), SHARD_COUNT):
                for suffix, content in (("jpg", next(jpegs)), ("txt", captions[index].encode())):
                    member = tarfile.TarInfo(f"{index:09}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))


def write_mp4_clips(directory: Path, captions: Sequence[str]) -> None:
    """Writes an MP4 file for each caption, and their `metadata.csv`. The clip pans across a generated image."""
    (width, height), frame_count = CLIP_SIZE, CLIP_FRAME_RATE * CLIP_SECONDS
    image = np.asarray(generate_natural_image(width + frame_count, height, seed=0))
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", CLIP_FRAME_RATE, {"preset": "veryfast"}, width=width, height=height)
        for left in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image[:, left : left + width].copy())))
        container.mux(stream.encode())
    rows = [(f"{index:05}.mp4", caption) for index, caption in enumerate(captions)]
    for index, (name, _) in enumerate(rows):  # A `free` box, which decoders skip, gives each file its own digest.
        (directory / name).write_bytes(file.getvalue() + (16).to_bytes(4) + b"free" + index.to_bytes(8))
    with open(directory / "metadata.csv", "w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("file_name", "caption"), *rows])


def build_device_batch(
    processor: MapProcessor, captions: Sequence[str], pixel_shape: Sequence[int], mlm_probability: float
) -> Batch:
    """Returns masked `captions` with random pixels of `pixel_shape` each, on the device."""
    generator = torch.Generator().manual_seed(0)
    batch = dict(processor(text=list(captions), return_tensors="pt"))
    input_ids, tokenizer = batch["input_ids"], processor.tokenizer
    is_maskable = input_ids >= len(SPECIAL_TOKENS)
    is_masked = is_maskable & (torch.rand(input_ids.shape, generator=generator) < mlm_probability)
    is_masked[0, 1] = True  # Even a batch of one has a target.
    batch["masked_input_ids"] = input_ids.masked_fill(is_masked, tokenizer.mask_token_id)
    batch["labels"] = input_ids.masked_fill(~is_masked, IGNORE_INDEX)
    batch["example_seeds"] = torch.arange(len(captions))
    pixels = torch.randn(len(captions), *pixel_shape, device=DEVICE)
    batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
    return batch | {processor.image_processor.pixel_input_name: pixels, "max_targets": int(is_masked.sum())}


def build_pair_inputs(batch_size: int) -> Batch:
    """Returns pre-training's pairs on the device: every second image has the caption of the image before it."""
    indices = torch.arange(batch_size, device=DEVICE)
    pairs = torch.stack([indices, indices - indices % 2], dim=1)
    return {"pairs": pairs, "positive_pair_mask": indices[:, None] == indices}
