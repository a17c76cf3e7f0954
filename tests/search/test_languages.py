"""The default search model's released weights, on real images. This is the only test that downloads a model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mapvl import ImageIndex
from mapvl.converters.checkpoint import ConversionOptions, convert_dual_encoder
from mapvl.search import default_model
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset

# For a word in all captions of an image: a query in English, German, Chinese and Russian.
QUERIES = {
    "dog": ["A Dog", "Ein Hund", "一只狗", "Собака"],
    "snowboard": ["A Snowboarder", "Ein Snowboardfahrer im Schnee", "一个单板滑雪的人", "Сноубордист"],
    "motorcycle": ["A Motorcycle", "Ein Motorrad", "一辆摩托车", "Мотоцикл"],
    "baby": ["A Baby", "Ein Säugling", "一个婴儿", "Младенец"],
}


def download_default_model():
    """Returns its directory in the user's cache. The download needs another process, since this one is offline."""
    environment = {name: value for name, value in os.environ.items() if name not in ("HF_HOME", "HF_HUB_OFFLINE")}
    code = f"import huggingface_hub as hub; print(hub.snapshot_download({default_model.SOURCE!r}))"
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        pytest.skip(f"cannot download {default_model.SOURCE}: {process.stderr.strip().splitlines()[-1]}")
    return Path(process.stdout.strip())


def test_german_chinese_and_russian_queries_find_the_image_that_english_finds(shared, tmp_path):
    captions = {}
    for example in read_dataset(shared / "data/flickr8k", ExampleSchema.CAPTION, split="validation")["validation"]:
        captions.setdefault(example.media_file, []).append(example.text.lower())
    for word in QUERIES:
        image = max(captions, key=lambda file, word=word: sum(word in text for text in captions[file]))
        (tmp_path / f"{word}.jpg").write_bytes(image.read_bytes())

    model, processor, _ = convert_dual_encoder(download_default_model(), ConversionOptions())
    index = ImageIndex(tmp_path, model, processor, cache_dir=tmp_path / ".index")
    for word, queries in QUERIES.items():
        assert [Path(index.search(query, top_k=1)[0]["path"]).stem for query in queries] == [word] * len(queries)
