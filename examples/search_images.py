"""Searches a directory of images, by a text and by an image."""

import tempfile
from pathlib import Path

from sample_data import make_caption_rows, write_rows

from mapvl import ImageIndex


def main(row_count: int = 200) -> None:
    rows = make_caption_rows("validation", row_count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "images")
        write_rows(rows, image_directory)  # The first row's image is 0000.png.

        # Without `model`, the index uses SigLIP 2, which is the better choice for real images.
        index = ImageIndex(image_directory, model="runs/quickstart")
        for query in (rows[0]["caption"], image_directory / "0000.png"):
            print(f"query: {query}")
            for hit in index.search(query, top_k=3):
                print(f"  {Path(hit['path']).name}  score: {hit['score']:.2f}  confidence: {hit['confidence']}")


if __name__ == "__main__":
    main()
