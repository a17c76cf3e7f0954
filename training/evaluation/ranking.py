"""Retrieval in both directions: a shortlist by the towers' embeddings, reranked by fusion.

The image tower runs once for each image. Similarities are computed in blocks, and only each query's best are kept.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mapvl.modeling import RetrievalModel
from mapvl.modeling.outputs import MatchOutput
from mapvl.training.data.batch_encoder import Batch, BatchEncoder, iterate_batches, show_progress
from mapvl.training.data.examples import Example, MediaFile, get_unique_media
from mapvl.training.metrics import load_metric

RECALL_AT = (1, 5, 10)
IMAGES_PER_BLOCK = 256
PAIRS_PER_BLOCK = 2**16
BATCHES_PER_IMAGE_GROUP = 4


@dataclass(frozen=True)
class Gallery:
    """Distinct images, texts, and the index (texts,) of each text's image."""

    media_files: list[MediaFile]
    texts: list[str]
    text_to_image_index: Tensor

    @classmethod
    def from_examples(cls, examples: Sequence[Example], media_files: list[MediaFile] | None = None) -> Gallery:
        """`media_files` gives the order of the images, by default that of `examples`."""
        media_files = media_files or get_unique_media(examples)
        index_by_file = {media_file: index for index, media_file in enumerate(media_files)}
        text_to_image_index = torch.tensor([index_by_file[example.media_file] for example in examples])
        return cls(media_files, [example.text for example in examples], text_to_image_index)


@dataclass(frozen=True)
class Shortlist:
    """The best `items` (queries, candidates) and their `scores`, best first.

    `match_scores` (queries, top_k) holds fusion's scores of the first candidates, if they were reranked.
    """

    items: Tensor
    scores: Tensor
    match_scores: Tensor | None = None

    def get_ranking(self, top_k: int, weight: float | None) -> Tensor:
        """Returns `items`, with the first `top_k` in the order of `get_reranked`."""
        if self.match_scores is None or top_k == 0:
            return self.items
        best = self.get_reranked(top_k, weight).items
        return torch.cat([best, self.items[:, best.shape[1] :]], dim=1)

    def get_reranked(self, top_k: int, weight: float | None) -> Shortlist:
        """Returns the first `top_k`, sorted by `scores + weight * match_scores`, or without a weight by the latter."""
        assert self.match_scores is not None
        match_scores = self.match_scores[:, :top_k]
        combined = match_scores if weight is None else self.scores[:, : match_scores.shape[1]] + weight * match_scores
        scores, order = combined.sort(dim=1, descending=True, stable=True)
        return Shortlist(self.items.gather(1, order), scores, match_scores.gather(1, order))


@dataclass(frozen=True)
class GalleryEmbeddings:
    """The `pooler_output` of each image and of each text, on the model's device."""

    images: Tensor
    texts: Tensor


@dataclass(frozen=True)
class Shortlists:
    images: Shortlist  # for each text
    texts: Shortlist  # for each image
    embeds: GalleryEmbeddings | None = None


def build_shortlists(
    model: RetrievalModel, batch_encoder: BatchEncoder, gallery: Gallery, top_k: int, batch_size: int
) -> Shortlists:
    """Ranks `gallery` in both directions. A model whose contrastive component is untrained fuses every pair.

    Args:
        batch_encoder: with feature caches, or else the towers run again for each batch of pairs.
        top_k: the number of each query's candidates that get `match_scores`.
    """

    def score_pairs(pairs: Tensor) -> Tensor:
        media_files, texts = gallery.media_files, gallery.texts
        return match_pairs(model, batch_encoder, media_files, texts, pairs, batch_size, lambda output: output.scores)

    group = batch_encoder.process_group
    if not model.is_trained("contrastive"):
        texts = torch.arange(len(gallery.texts))
        blocks = torch.arange(len(gallery.media_files)).split(group.size * max(1, PAIRS_PER_BLOCK // len(texts)))
        rows = (score_pairs(torch.cartesian_prod(block, texts)).view(len(block), -1) for block in blocks)
        return compute_blockwise_top_k(rows, max(RECALL_AT))
    embeds = embed_gallery(model, batch_encoder, gallery, batch_size)
    # Rounding may differ between devices, and all ranks must rerank the same pairs.
    shortlists = group.broadcast_value(
        compute_blockwise_top_k(iterate_similarity_blocks(model, embeds), max(top_k, *RECALL_AT))
    )
    if top_k == 0:
        return replace(shortlists, embeds=embeds)

    pairs, text_query_rows, image_query_rows = collect_rerank_pairs(shortlists, top_k)
    match_scores = score_pairs(pairs)
    return Shortlists(
        replace(shortlists.images, match_scores=match_scores[text_query_rows]),
        replace(shortlists.texts, match_scores=match_scores[image_query_rows]),
        embeds,
    )


def collect_rerank_pairs(shortlists: Shortlists, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the distinct pairs (pairs, 2) that either direction reranks, and each direction's indices into them."""
    images, texts = shortlists.images.items[:, :top_k], shortlists.texts.items[:, :top_k]
    text_count = len(images)
    from_texts = images * text_count + torch.arange(text_count)[:, None]
    from_images = torch.arange(len(texts))[:, None] * text_count + texts
    flat_indices, inverse = torch.cat([from_texts.flatten(), from_images.flatten()]).unique(return_inverse=True)
    text_query_rows, image_query_rows = inverse.split([images.numel(), texts.numel()])
    pairs = torch.stack([flat_indices // text_count, flat_indices % text_count], dim=1)
    return pairs, text_query_rows.view(images.shape), image_query_rows.view(texts.shape)


def embed_gallery(
    model: RetrievalModel, batch_encoder: BatchEncoder, gallery: Gallery, batch_size: int
) -> GalleryEmbeddings:
    """Embeds each image, and its texts, on the rank that the image is assigned to."""
    ranks = batch_encoder.process_group.assign_ranks(media_file.digest for media_file in gallery.media_files)
    return GalleryEmbeddings(
        embed_images(model, batch_encoder, gallery.media_files, batch_size),
        embed_texts(model, batch_encoder, gallery.texts, batch_size, ranks[gallery.text_to_image_index]),
    )


def embed_images(
    model: RetrievalModel, batch_encoder: BatchEncoder, media_files: Sequence[MediaFile], batch_size: int
) -> Tensor:
    """Returns each image's `pooler_output`, which is computed on the rank that the image is assigned to."""

    def embed_shard(rows: Tensor) -> Tensor:
        batch_encoder.cache_images(model, shard := [media_files[row] for row in rows.tolist()])
        batches = map(batch_encoder.get_image_inputs, iterate_batches(shard, batch_size, "Image features"))
        return embed_batches(model.get_image_features, batch_encoder, batches, model.device)

    ranks = batch_encoder.process_group.assign_ranks(media_file.digest for media_file in media_files)
    return batch_encoder.process_group.map_rows(embed_shard, ranks).to(model.device)


def embed_texts(
    model: RetrievalModel,
    batch_encoder: BatchEncoder,
    texts: Sequence[str],
    batch_size: int,
    ranks: Tensor | None = None,
) -> Tensor:
    """Returns each text's `pooler_output`. `ranks` (texts,) says where it is computed, by default on each in turn."""

    def embed_shard(rows: Tensor) -> Tensor:
        batch_encoder.cache_texts(model, shard := [texts[row] for row in rows.tolist()])
        batches = map(batch_encoder.get_text_inputs, iterate_batches(shard, batch_size, "Text features"))
        return embed_batches(model.get_text_features, batch_encoder, batches, model.device)

    group = batch_encoder.process_group
    ranks = torch.arange(len(texts)) % group.size if ranks is None else ranks
    return group.map_rows(embed_shard, ranks).to(model.device)


def embed_batches(
    get_features: Callable[..., Batch], batch_encoder: BatchEncoder, batches: Iterator[Batch], device: torch.device
) -> Tensor:
    outputs = (get_features(**batch_encoder.move_to_device(batch, device)) for batch in batches)
    return torch.cat([output["pooler_output"] for output in outputs]).cpu()


def iterate_similarity_blocks(model: RetrievalModel, embeds: GalleryEmbeddings) -> Iterator[Tensor]:
    """Yields the similarities (images, texts) in blocks of rows, on the model's device."""
    return (model.compute_similarity(block, embeds.texts) for block in embeds.images.split(IMAGES_PER_BLOCK))


def compute_blockwise_top_k(blocks: Iterator[Tensor], count: int) -> Shortlists:
    """Returns the `count` best of each row and each column, on the CPU, of a matrix that comes in blocks of rows."""
    by_image, by_text, start = [], None, 0
    for block in blocks:
        by_image.append(block.topk(min(count, block.shape[1])))
        scores, items = block.T, torch.arange(start, start + len(block), device=block.device).expand(block.shape[1], -1)
        if by_text is not None:
            scores, items = torch.cat([by_text.scores, scores], dim=1), torch.cat([by_text.items, items], dim=1)
        best = scores.topk(min(count, scores.shape[1]))
        by_text, start = Shortlist(items.gather(1, best.indices), best.values), start + len(block)
    assert by_text is not None
    scores, items = (torch.cat(tensors).cpu() for tensors in zip(*by_image, strict=True))
    return Shortlists(Shortlist(by_text.items.cpu(), by_text.scores.cpu()), Shortlist(items, scores))


def match_pairs(
    model: RetrievalModel,
    batch_encoder: BatchEncoder,
    media_files: Sequence[MediaFile],
    texts: Sequence[str],
    pairs: Tensor,
    batch_size: int,
    get_values: Callable[[MatchOutput], Tensor],
) -> Tensor:
    """Returns one number for each of `pairs` (pairs, 2), which `get_values` takes from the output of `model.match`.

    A pair is scored on the rank that its image is assigned to.
    """
    group = batch_encoder.process_group
    lengths = torch.tensor([len(row) for row in batch_encoder.tokenize_texts(texts)])

    def match_shard(shard_rows: Tensor) -> Tensor:
        shard = pairs[shard_rows]
        shard_images, image_numbers = shard[:, 0].unique(return_inverse=True)
        batch_encoder.cache_images(model, [media_files[index] for index in shard_images.tolist()])
        batch_encoder.cache_texts(model, [texts[index] for index in shard[:, 1].unique().tolist()])
        # A batch should have few images, since an image's pairs share part of fusion, and little padding.
        images_per_group = max(1, BATCHES_PER_IMAGE_GROUP * batch_size * len(shard_images) // len(shard))
        order = (image_numbers // images_per_group * (lengths.max() + 1) + lengths[shard[:, 1]]).argsort(stable=True)
        values = []
        for rows in show_progress(order.split(batch_size), "Fusing"):
            image_rows, image_index = shard[rows, 0].unique(return_inverse=True)
            text_rows, text_index = shard[rows, 1].unique(return_inverse=True)
            batch = batch_encoder.get_image_inputs([media_files[index] for index in image_rows.tolist()])
            batch |= batch_encoder.get_text_inputs([texts[index] for index in text_rows.tolist()])
            batch["pairs"] = torch.stack([image_index, text_index], dim=1)
            values.append(get_values(model.match(**batch_encoder.move_to_device(batch, model.device))).float())
        return torch.cat(values).cpu()[order.argsort()]

    ranks = group.assign_ranks(media_file.digest for media_file in media_files)
    return group.map_rows(match_shard, ranks[pairs[:, 0]])


def compute_recalls(shortlists: Shortlists, gallery: Gallery, top_k: int, weight: float | None) -> dict[str, float]:
    """Returns recall at 1, 5 and 10 of image retrieval (`ir`) and of text retrieval (`tr`), after reranking."""
    images, texts = (
        side.get_ranking(top_k, weight)[:, : max(RECALL_AT)] for side in (shortlists.images, shortlists.texts)
    )
    # Both directions compare image indices, so an image's every caption is a correct result.
    directions = {
        "ir": (images, gallery.text_to_image_index),
        "tr": (gallery.text_to_image_index[texts], torch.arange(len(texts))),
    }
    recalls: dict[str, float] = {}
    for name, (retrieved, expected) in directions.items():
        result = load_metric("recall").compute(predictions=retrieved.tolist(), references=expected[:, None].tolist())
        recalls |= {f"{name}_{key}": round(value, 2) for key, value in result.items()}
    return recalls
