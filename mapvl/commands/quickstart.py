"""The last step of `make quickstart`: reloads a checkpoint through the Auto classes, and searches the test scenes."""

import sys

import torch
from transformers import AutoModel, AutoProcessor

from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.synthetic import scenes

TOP_K = 5


def main(checkpoint: str) -> None:
    model = AutoModel.from_pretrained(checkpoint, trust_remote_code=True)
    processor = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=True)
    captions = {example.media_file: example.text for example in scenes.generate_splits(ExampleSchema.CAPTION)["test"]}
    image_files = list(captions)
    query = captions[image_files[0]]

    with torch.no_grad():
        inputs = processor(images=[image_file.open() for image_file in image_files], text=query, return_tensors="pt")
        best = model(**inputs).logits_per_text[0].softmax(-1).topk(TOP_K)
    print(f"Query: {query}\nThe best of {len(image_files)} test scenes, with their softmax probabilities:")
    for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"  {probability:4.0%}  {image_files[index].name}: {captions[image_files[index]]}")


if __name__ == "__main__":
    main(sys.argv[1])
