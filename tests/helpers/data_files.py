"""Small datasets, in memory and on disk."""

import csv
import io
import tarfile
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mapvl.training.data.examples import Example, ExampleSchema, MediaFile
from mapvl.training.data.synthetic import scenes

SCENE_SCHEMAS = {
    **dict.fromkeys(("pretraining", "retrieval", "caption"), ExampleSchema.CAPTION),
    "vqa": ExampleSchema.QUESTION,
    "entailment": ExampleSchema.HYPOTHESIS,
    "reasoning": ExampleSchema.STATEMENT,
    "classification": ExampleSchema.LABEL,
}


def make_numbered_example(number, text="x"):
    """Returns an example whose media file contains the digits of `number`, and so cannot be decoded."""
    return Example((MediaFile(str(number), partial(str.encode, str(number))),), text)


def write_noise_image(path, seed, size=(40, 40)):
    """Writes a smooth random image that depends on `seed`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def write_dataset(directory, task, rows=(("train", 240), ("validation", 40))):
    """Writes the first rows of `scenes` for `task`, as an image directory for each split."""
    splits = scenes.generate_splits(SCENE_SCHEMAS[task])
    for split, count in rows:
        (directory / split).mkdir(parents=True)
        with open(directory / split / "metadata.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow([*(("left", "right") if task == "reasoning" else ("file_name",)), "text", "label"])
            for example in splits[split][:count]:
                names = [f"{image_file.digest}.png" for image_file in example.media_files]
                for image_file, name in zip(example.media_files, names, strict=True):
                    image_file.open().save(directory / split / name)
                writer.writerow([*names, example.text, *example.answers])
    return directory


def write_shards(directory, suffix, rows, shard_count, split="train"):
    """Writes `rows` of (caption, image bytes) to `shard_count` files. `suffix` is `parquet` or `tar`."""
    directory.mkdir(parents=True, exist_ok=True)
    for number in range(shard_count):
        shard_rows, path = rows[number::shard_count], directory / f"{split}-{number}.{suffix}"
        if suffix == "parquet":
            pq.write_table(
                pa.table({"caption": [row[0] for row in shard_rows], "jpg": [row[1] for row in shard_rows]}), path
            )
            continue
        with tarfile.open(path, "w") as shard:
            for key, (caption, image) in enumerate(shard_rows):
                for extension, content in (("txt", caption.encode()), ("jpg", image)):
                    (member := tarfile.TarInfo(f"{key:06}.{extension}")).size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return directory


def make_scene_rows(split, count):
    """Returns (caption, image bytes) for the first `count` images of `scenes`."""
    return [
        (row.text, row.media_file.read_bytes())
        for row in scenes.generate_splits(ExampleSchema.CAPTION)[split][: 2 * count : 2]
    ]
