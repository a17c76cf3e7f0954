"""Writes a validation split as large JPEGs, on which `--reduced_jpeg` has an effect.

python benchmarks/enlarge.py flickr8k enlarged/validation
"""

import csv
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from PIL import Image, ImageOps

from mapvl.training.data.examples import ExampleSchema, get_unique_media
from mapvl.training.data.loading import read_dataset

# A quarter of this is 375 px, which is also the short side of a 12-megapixel image at an eighth.
SHORT_SIDE = 1500


def enlarge_images(dataset: str, output_directory: Path) -> None:
    examples = read_dataset(dataset, ExampleSchema.CAPTION)["validation"]
    output_directory.mkdir(parents=True)
    for image_file in get_unique_media(examples):
        ImageOps.cover(image_file.open(), (SHORT_SIDE, SHORT_SIDE), Image.Resampling.LANCZOS).save(
            output_directory / f"{image_file.digest}.jpg", quality=95
        )
    with open(output_directory / "metadata.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("file_name", "caption"), *((f"{e.media_file.digest}.jpg", e.text) for e in examples)]
        )


if __name__ == "__main__":
    enlarge_images(sys.argv[1], Path(sys.argv[2]))
