"""MAP's downstream tasks against the literal method, which encodes the image and the text again for each pair.

The baseline is batched, pads only to the longest text and has mapvl's PDE queries, all in its favor.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.literal import use_plain_attention
from benchmarks.measurement import DEVICE, BenchmarkResult, measure_seconds
from benchmarks.workload import build_base_batch_encoder, build_base_model, make_caption_examples, use_bf16_on_gpu
from mapvl.modeling import MapForQuestionAnswering, MapModel
from mapvl.training.data.batch_encoder import TOWERS, Batch, BatchEncoder
from mapvl.training.data.examples import Example
from mapvl.training.evaluation.ranking import (
    Gallery,
    collect_rerank_pairs,
    compute_blockwise_top_k,
    embed_gallery,
    iterate_similarity_blocks,
    match_pairs,
)

IMAGE_COUNT, TEXT_COUNT, TOP_K = 1000, 5000, 128
BATCH_SIZE, LITERAL_BATCH_SIZE = 32, 8


@dataclass(frozen=True)
class RetrievalCosts:
    """The seconds for one image, text and pair and for the whole shortlist, and the number of pairs to rerank."""

    image: float
    text: float
    pair: float
    literal_pair: float
    shortlist: float
    reranked_pair_count: int


def build_unshared_batch(batch_encoder: BatchEncoder, examples: Sequence[Example]) -> Batch:
    """Returns a batch with a copy of the image for each text."""
    image_inputs = batch_encoder.get_image_inputs([example.media_file for example in examples])
    text_inputs = batch_encoder.get_text_inputs([example.text for example in examples])
    return batch_encoder.move_to_device(image_inputs | text_inputs, DEVICE)


@cache
@torch.no_grad()
def measure_retrieval_costs() -> RetrievalCosts:
    model = build_base_model(MapModel)
    batch_encoder = build_base_batch_encoder(model.config)
    examples, image_examples = make_caption_examples(1, TOP_K), make_caption_examples(8, 1)
    gallery = Gallery.from_examples(examples)
    pairs = torch.cartesian_prod(torch.arange(1), torch.arange(TOP_K))
    literal_batch = build_unshared_batch(batch_encoder, examples[:LITERAL_BATCH_SIZE])

    def run_literal() -> Tensor:
        with use_plain_attention(model):
            return model.match(**literal_batch).scores

    def encode_examples(rows: Sequence[Example]) -> None:
        with batch_encoder.temporary_feature_cache(model) as cached_encoder:
            embeddings = embed_gallery(model, cached_encoder, Gallery.from_examples(rows), BATCH_SIZE)
            list(iterate_similarity_blocks(model, embeddings))

    with tempfile.TemporaryDirectory() as directory:
        cached_encoder = batch_encoder.with_feature_cache(model, examples, TOWERS, Path(directory))

        def rerank_pairs() -> Tensor:
            return match_pairs(
                model,
                cached_encoder,
                gallery.media_files,
                gallery.texts,
                pairs,
                BATCH_SIZE,
                lambda output: output.scores,
            )

        torch.testing.assert_close(
            rerank_pairs()[:LITERAL_BATCH_SIZE], run_literal(), rtol=0, atol=1e-4, check_device=False
        )
        use_bf16_on_gpu(model)
        rerank_seconds, literal_seconds, image_seconds, text_seconds = measure_seconds(
            rerank_pairs, run_literal, lambda: encode_examples(image_examples), lambda: encode_examples(examples)
        )

    image_embeds, text_embeds = (
        torch.randn(count, 2 * model.config.hidden_size) for count in (IMAGE_COUNT, TEXT_COUNT)
    )

    def iterate_blocks() -> Iterator[Tensor]:
        return (
            model.compute_similarity(block.to(DEVICE), text_embeds.to(DEVICE)).cpu()
            for block in image_embeds.split(BATCH_SIZE)
        )

    pair_count = len(collect_rerank_pairs(compute_blockwise_top_k(iterate_blocks(), TOP_K), TOP_K)[0])
    (shortlist_seconds,) = measure_seconds(
        lambda: collect_rerank_pairs(compute_blockwise_top_k(iterate_blocks(), TOP_K), TOP_K)
    )
    return RetrievalCosts(
        image_seconds / len(image_examples),
        text_seconds / TOP_K,
        rerank_seconds / TOP_K,
        literal_seconds / LITERAL_BATCH_SIZE,
        shortlist_seconds,
        pair_count,
    )


def benchmark_rerank() -> BenchmarkResult:
    costs = measure_retrieval_costs()
    note = f"for each pair; one image with {TOP_K} texts, from the towers' stored states"
    return BenchmarkResult("map-rerank", 1000 * costs.pair, 1000 * costs.literal_pair, "ms", note)


def benchmark_retrieval() -> BenchmarkResult:
    costs = measure_retrieval_costs()
    our_seconds = (
        IMAGE_COUNT * costs.image + TEXT_COUNT * costs.text + costs.shortlist + costs.reranked_pair_count * costs.pair
    )
    note = (
        f"{IMAGE_COUNT} images by {TEXT_COUNT} texts, K = {TOP_K} in both directions: "
        f"{costs.reranked_pair_count} pairs on random embeddings, against all of them; "
        "both sides scaled up from timed samples"
    )
    return BenchmarkResult(
        "map-retrieval", our_seconds / 3600, IMAGE_COUNT * TEXT_COUNT * costs.literal_pair / 3600, "h", note
    )


@torch.no_grad()
def benchmark_vqa() -> BenchmarkResult:
    model = build_base_model(MapForQuestionAnswering, num_labels=3129)
    unshared_batch = build_unshared_batch(build_base_batch_encoder(model.config), make_caption_examples(1, 5))
    shared_batch = unshared_batch | {"pixel_values": unshared_batch["pixel_values"][:1]}

    def run_literal() -> Tensor:
        with use_plain_attention(model):
            return model(**unshared_batch).logits

    torch.testing.assert_close(model(**shared_batch).logits, run_literal(), rtol=0, atol=1e-4)
    use_bf16_on_gpu(model)
    our_seconds, literal_seconds = measure_seconds(lambda: model(**shared_batch), run_literal, rounds=11)
    return BenchmarkResult("map-vqa", our_seconds, literal_seconds, "s", "five questions on one image")
