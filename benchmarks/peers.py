"""mapvl's models against Transformers' own, at base size. Only SigLIP has trained weights, which affect no timing."""

import copy
import itertools
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.captioning import NEW_TOKEN_COUNT, build_base_captioners
from benchmarks.measurement import DEVICE, ON_GPU, BenchmarkResult, measure_seconds
from benchmarks.workload import (
    build_base_batch_encoder,
    build_base_model,
    make_caption_examples,
    use_bf16_on_gpu,
    write_images,
)
from mapvl import ImageIndex
from mapvl.modeling import MapModel, MapvlPreTrainedModel
from mapvl.modeling.precision import set_precision
from mapvl.processing import MapImageProcessor, MapProcessor, UniVLProcessor
from mapvl.search import default_model
from mapvl.training.data.batch_encoder import Batch
from mapvl.training.engine.checkpoints import build_pipeline
from mapvl.training.utils.hardware import has_native_bf16
from mapvl.training.utils.inference_options import InferenceOptions

FASTEST_PRECISION = "bf16" if has_native_bf16(DEVICE) else "int8"
PEER_BATCH_SIZE = 8


def copy_at_low_precision(peer: Any) -> Any:
    """Returns a copy of `peer` at `FASTEST_PRECISION`."""
    set_precision(peer := copy.deepcopy(peer), FASTEST_PRECISION)
    return peer


def build_matchers(caption_count: int) -> tuple[MapModel, Any, torch.Tensor, Batch]:
    model = build_base_model(MapModel)
    peer = transformers.BridgeTowerForImageAndTextRetrieval(transformers.BridgeTowerConfig()).eval().to(DEVICE)
    batch_encoder, examples = build_base_batch_encoder(model.config), make_caption_examples(1, caption_count)
    texts = batch_encoder.move_to_device(batch_encoder.get_text_inputs([example.text for example in examples]), DEVICE)
    images = batch_encoder.move_to_device(batch_encoder.get_image_inputs([examples[0].media_file]), DEVICE)
    return model, peer, images["pixel_values"], texts


@torch.no_grad()
def benchmark_match(caption_count: int = 16) -> BenchmarkResult:
    """The baseline is the faster of one pair at a time, as in BridgeTower's docs, and one batch of pairs."""
    model, peer, pixels, texts = build_matchers(caption_count)
    use_bf16_on_gpu(model, peer)
    pixels = pixels.to(peer.dtype)
    rows = [ids[mask == 1][None] for ids, mask in zip(texts["input_ids"], texts["attention_mask"], strict=True)]
    model.match(rows[0], pixels), peer(rows[0], pixel_values=pixels)
    our_seconds, single_seconds, batched_seconds = measure_seconds(
        lambda: model.match(pixel_values=pixels, **texts),
        lambda: [peer(ids, pixel_values=pixels) for ids in rows],
        lambda: peer(pixel_values=pixels.expand(caption_count, -1, -1, -1), **texts),
        rounds=9 if ON_GPU else 3,
    )
    note = (
        f"{caption_count} captions; BridgeTower takes {single_seconds:.3g} s pair by pair, "
        f"and {batched_seconds:.3g} s batched"
    )
    return BenchmarkResult("map-match", our_seconds, min(single_seconds, batched_seconds), "s", note)


@torch.no_grad()
def benchmark_match_single() -> BenchmarkResult:
    fp32_model, peer, pixels, text = build_matchers(1)
    model, low_precision_peer = copy.deepcopy(fp32_model).with_precision(FASTEST_PRECISION), copy_at_low_precision(peer)
    jobs = [
        lambda: model.match(pixel_values=pixels, **text),
        lambda: peer(pixel_values=pixels, **text),
        lambda: fp32_model.match(pixel_values=pixels, **text),
        lambda: low_precision_peer(pixel_values=pixels.to(low_precision_peer.dtype), **text),
    ]
    our_seconds, peer_seconds, fp32_seconds, low_precision_seconds = measure_seconds(*jobs, rounds=9)
    note = (
        f"{FASTEST_PRECISION} against fp32; mapvl's default takes {fp32_seconds:.3g} s, "
        f"and BridgeTower in {FASTEST_PRECISION} {low_precision_seconds:.3g} s"
    )
    return BenchmarkResult("map-match-single", our_seconds, peer_seconds, "s", note)


@torch.no_grad()
def benchmark_search_index(count: int = 200, sample_count: int = 24) -> BenchmarkResult:
    """Indexes `count` new images. The times in the note are scaled up from `sample_count` of them."""
    peer = transformers.AutoModel.from_pretrained(default_model.SOURCE).to(DEVICE)
    peer_processor = transformers.AutoImageProcessor.from_pretrained(default_model.SOURCE)
    fast_model = InferenceOptions(FASTEST_PRECISION, reduced_jpeg=True).apply(*default_model.load_default_model())
    fp32_model = InferenceOptions().apply(*default_model.load_default_model())

    def encode_with_peer(model: Any, files: list[Path]) -> torch.Tensor:
        vectors = []
        for batch in itertools.batched(files, PEER_BATCH_SIZE, strict=False):
            pixels = peer_processor([Image.open(file) for file in batch], return_tensors="pt").to(DEVICE, model.dtype)
            vectors.append(model.get_image_features(**pixels).pooler_output)
        return torch.cat(vectors).cpu()

    with tempfile.TemporaryDirectory() as name:
        root, low_precision_peer = Path(name), copy_at_low_precision(peer)

        def create_index(directory: Path, model: MapvlPreTrainedModel, processor: MapProcessor) -> ImageIndex:
            """Returns an index with no stored vectors."""
            return ImageIndex(directory, model, processor, cache_dir=tempfile.mkdtemp(prefix=".", dir=root))

        sample_files = write_images(root / "few", sample_count)
        files = [*sample_files, *write_images(root / "rest", count - sample_count, seed=1)]
        expected, actual = (
            encode_with_peer(peer, sample_files[:4]),
            create_index(root / "few", *fast_model).get_vectors()[:4].cpu(),
        )
        assert torch.cosine_similarity(expected, actual[:, : expected.shape[1]]).min() > 0.95, "the vectors differ"
        # Creating an index hashes the weights, which belongs to loading the model. A GPU has a second round.
        fast_indexes = [create_index(root, *fast_model) for _ in range(1 + ON_GPU)]
        fp32_indexes = [create_index(root / "few", *fp32_model) for _ in range(1 + ON_GPU)]
        our_seconds, peer_seconds, *sample_seconds = measure_seconds(
            lambda: fast_indexes.pop().update(),
            lambda: encode_with_peer(peer, files),
            lambda: fp32_indexes.pop().update(),
            lambda: encode_with_peer(low_precision_peer, sample_files),
            rounds=1,
        )
    fp32_seconds, low_precision_seconds = (seconds * count / sample_count for seconds in sample_seconds)
    note = (
        f"{FASTEST_PRECISION}, reduced JPEGs; mapvl's default takes {fp32_seconds:.3g} s, "
        f"and SigLIP in {FASTEST_PRECISION} {low_precision_seconds:.3g} s"
    )
    return BenchmarkResult("search-index", our_seconds, peer_seconds, "s", note)


def benchmark_caption_pipeline(count: int = 32) -> BenchmarkResult:
    """Each pipeline has its own default batch size, which for BLIP's is 1. `univl-caption-batch` batches BLIP."""
    model, blip = build_base_captioners()
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    pipeline = build_pipeline(model.base_model, UniVLProcessor(MapImageProcessor(384, do_center_crop=False), tokenizer))
    peer_processor = transformers.BlipProcessor(transformers.BlipImageProcessorPil(), tokenizer)
    peer = transformers.pipeline("image-text-to-text", model=blip, processor=peer_processor)
    settings = {"num_beams": 5, "min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT}
    with tempfile.TemporaryDirectory() as name:
        files = [str(path) for path in write_images(Path(name), count, size=(640, 480))]
        pipeline(files[0], **settings), peer(files[0], text="", generate_kwargs=settings)
        times = measure_seconds(
            lambda: pipeline(files, **settings),
            lambda: [peer(file, text="", generate_kwargs=settings) for file in files],
            rounds=1,
        )
    return BenchmarkResult(
        "univl-caption-pipeline", times[0], times[1], "s", f"{count} files of 640 x 480, at one precision"
    )
