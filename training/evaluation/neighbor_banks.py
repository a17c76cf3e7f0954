"""Fits MAP's nearest-neighbor normalization: banks from the training split, thresholds from the selection split."""

import logging
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from mapvl.modeling import MapModel
from mapvl.modeling.neighbor_bank import NeighborBank, compute_hubness
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.examples import get_unique_media
from mapvl.training.data.splits import DatasetSplits
from mapvl.training.evaluation.ranking import Gallery, embed_gallery, embed_images, embed_texts

logger = logging.getLogger("mapvl")

# A text can be reconstructed from its embedding, so a bank holds only means of this many distinct items.
GROUP_SIZE = 8
MIN_BANK_ITEMS, MAX_BANK_ITEMS = 256, 16_384
MIN_SELECTION_IMAGES = 50
THRESHOLD_QUANTILE = 0.02


def fit_neighbor_banks(
    model: MapModel, batch_encoder: BatchEncoder, splits: DatasetSplits, batch_size: int, max_rows: int
) -> dict[str, NeighborBank]:
    """Returns the argument of `set_neighbor_banks` for a `model` that has no banks. It is collective.

    A modality gets no bank if there is too little data.

    Args:
        max_rows: a further limit on the number of training rows to encode.
    """
    if (image_count := len(get_unique_media(splits.selection))) < MIN_SELECTION_IMAGES:
        logger.info(
            f"nearest-neighbor normalization is off: fitting it takes {MIN_SELECTION_IMAGES} images in the selection "
            f"split, which has {image_count}"
        )
        return {}
    rows = random.Random(0).sample(range(len(splits.train)), min(len(splits.train), max_rows, MAX_BANK_ITEMS))
    examples = [splits.train[row] for row in rows]
    media_files = [file for file in get_unique_media(examples) if not batch_encoder.get_read_error(file)]
    texts = [example.text for example in examples]
    # Texts that differ only in case or beyond the truncation have the same tokens, and count as one.
    token_ids = (row.tobytes() for row in batch_encoder.tokenize_texts(texts))
    texts = list(dict(zip(token_ids, texts, strict=True)).values())
    query_embeds = {}
    if len(texts) >= MIN_BANK_ITEMS:
        query_embeds["image"] = embed_texts(model, batch_encoder, texts, batch_size)
    if len(media_files) >= MIN_BANK_ITEMS:
        query_embeds["text"] = embed_images(model, batch_encoder, media_files, batch_size)

    held_out = embed_gallery(model, batch_encoder, Gallery.from_examples(splits.selection), batch_size)
    banks = {}
    for modality, embeds in query_embeds.items():
        items = model.get_gaussian(held_out.images if modality == "image" else held_out.texts)
        banks[modality] = build_bank(model.get_gaussian(embeds).mean, items.mean, model.config.neighbor_weight)
    logger.info(f"nearest-neighbor normalization applies to {' and '.join(banks) or 'no'} embeddings")
    return batch_encoder.process_group.broadcast_value(banks)


def build_bank(query_means: Tensor, item_means: Tensor, weight: float) -> NeighborBank:
    """Returns a bank on the CPU whose penalty equals a cosine lower by `weight` times the hubness.

    Args:
        query_means: of training queries.
        item_means: of held-out gallery items, which determine the threshold.
    """
    queries = average_nearest_groups(F.normalize(query_means, dim=-1))
    distance_per_cosine = 2 * query_means.norm(dim=-1).mean() * item_means.norm(dim=-1).mean()
    threshold = compute_hubness(item_means, queries).quantile(THRESHOLD_QUANTILE)
    return NeighborBank(queries.cpu(), weight * distance_per_cosine.item(), threshold.item())


def average_nearest_groups(directions: Tensor) -> Tensor:
    """Divides unit vectors into disjoint groups of `GROUP_SIZE` near ones, and returns their means.

    Each group consists of the first remaining vector and its nearest remaining ones. Any left over are dropped.
    """
    is_used, means = torch.zeros(len(directions), dtype=torch.bool, device=directions.device), []
    for _ in range(len(directions) // GROUP_SIZE):
        similarities = directions @ directions[is_used.byte().argmin()]
        members = similarities.masked_fill(is_used, -torch.inf).topk(GROUP_SIZE).indices
        is_used[members] = True
        means.append(directions[members].mean(0))
    return torch.stack(means)
