"""Measures how a MAP's standard deviation responds to corruption, and whether its confidence detects a missing match.

python benchmarks/uncertainty.py runs/map-siglip --dataset flickr8k
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import numpy as np
import torch
from PIL import Image, ImageFilter

from mapvl.modeling import MapModel
from mapvl.training.data.batch_encoder import DEFAULT_CACHE_DIR, TOWERS, BatchEncoder
from mapvl.training.data.corruptions import corrupt_image
from mapvl.training.data.examples import Example, ExampleSchema
from mapvl.training.data.loading import read_dataset, select_split
from mapvl.training.engine.checkpoints import load_checkpoint
from mapvl.training.evaluation.calibration import compute_auroc
from mapvl.training.evaluation.ranking import Gallery, GalleryEmbeddings, embed_gallery
from mapvl.training.utils.errors import UsageError, run_program

BATCH_SIZE = 256
HYPONYMS = {
    "person": "man woman boy girl child kid guy lady toddler baby",
    "people": "men women boys girls children kids guys ladies",
    "animal": "dog puppy cat horse bird cow",
    "animals": "dogs puppies cats horses birds cows",
    "vehicle": "bike bicycle motorcycle car truck bus boat",
    "toy": "ball frisbee",
    "garment": "shirt jacket dress coat sweater",
    "place": "beach park street field",
}
HYPERNYMS = {noun: hypernym for hypernym, nouns in HYPONYMS.items() for noun in nouns.split()}
NOUN_PATTERN = re.compile(rf"\b(an? )?({'|'.join(HYPERNYMS)})\b", re.IGNORECASE)


def generalize_text(text: str) -> str:
    def replace_noun(match: re.Match[str]) -> str:
        hypernym = HYPERNYMS[match[2].lower()]
        return (f"{match[1][0]}{'n' * (hypernym[0] == 'a')} " if match[1] else "") + hypernym

    return NOUN_PATTERN.sub(replace_noun, text, count=1)


def halve_text(text: str, rng: np.random.Generator) -> str:
    words = text.split()
    return " ".join(words[index] for index in sorted(rng.permutation(len(words))[: (len(words) + 1) // 2]))


def blur_image(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(min(image.size) / 50))


def occlude_half(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    halves = [(0, 0, 1, 2), (1, 0, 2, 2), (0, 0, 2, 1), (0, 1, 2, 2)]
    occluded = image.copy()
    occluded.paste("gray", tuple((np.tile(image.size, 2) * halves[rng.integers(4)] // 2).tolist()))
    return occluded


def embed_examples(
    model: MapModel, batch_encoder: BatchEncoder, bf16: bool, examples: list[Example]
) -> GalleryEmbeddings:
    return embed_gallery(
        model,
        batch_encoder.with_feature_cache(model, examples, TOWERS, DEFAULT_CACHE_DIR, bf16),
        Gallery.from_examples(examples),
        BATCH_SIZE,
    )


def measure_uncertainty(args: argparse.Namespace) -> str:
    model, processor = load_checkpoint(args.checkpoint, base_only=True)
    if not isinstance(model, MapModel):
        raise UsageError(f"{args.checkpoint} is a {model.config.model_type}, not a MAP")
    encode = partial(embed_examples, model, BatchEncoder(processor), args.bf16_features)
    examples = select_split(args.dataset, read_dataset(args.dataset, ExampleSchema.CAPTION), "validation", "--dataset")
    gallery, rng, ratios = Gallery.from_examples(examples), np.random.default_rng(0), {}
    embeds = encode(examples)

    def compute_wider_ratio(corrupted: torch.Tensor, original: torch.Tensor) -> float:
        """Returns how often the corrupted embedding has the larger mean standard deviation."""
        is_wider = model.get_gaussian(corrupted).std.mean(1) > model.get_gaussian(original).std.mean(1)
        return is_wider.double().mean().item()

    text_corruptions: dict[str, Callable[[str], str]] = {
        "words_removed": partial(halve_text, rng=rng),
        "noun_generalised": generalize_text,
    }
    for name, corrupt_text in text_corruptions.items():
        corrupted_texts = {
            row: text
            for row in range(0, len(examples), 5)
            if (text := corrupt_text(gallery.texts[row])) != gallery.texts[row]
        }
        texts = encode([Example(examples[0].media_files, text) for text in corrupted_texts.values()]).texts
        ratios[name] = compute_wider_ratio(texts, embeds.texts[[*corrupted_texts]])
    for name, corruption in {"image_blurred": blur_image, "image_half_covered": occlude_half}.items():
        image_files = filter(
            None, (corrupt_image(image_file, 1, [corruption]) for image_file in gallery.media_files[: args.images])
        )
        images = encode([Example((image_file,), gallery.texts[0]) for image_file in image_files]).images
        ratios[name] = compute_wider_ratio(images, embeds.images[: args.images])

    is_correct = model.retrieve(embeds.images, embeds.texts).best == gallery.text_to_image_index
    aurocs = {
        "length_error_auroc": compute_auroc(torch.tensor([len(text.split()) for text in gallery.texts]), is_correct)
    }
    # Without every second image, half of the queries have no match.
    output, has_match = model.retrieve(embeds.images[::2], embeds.texts), gallery.text_to_image_index % 2 == 0
    aurocs["softmax_presence_auroc"] = compute_auroc(output.calibration_features["log_odds"], has_match)
    aurocs["presence_auroc"] = None if output.confidence is None else compute_auroc(output.confidence, has_match)
    return json.dumps({name: value and round(100 * value, 1) for name, value in (ratios | aurocs).items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--dataset", default="scenes")
    parser.add_argument("--images", type=int, default=300, help="How many images to corrupt.")
    parser.add_argument("--bf16_features", action="store_true")
    with torch.no_grad():
        run_program(lambda: measure_uncertainty(parser.parse_args()))
