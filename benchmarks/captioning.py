"""Captioning at base size, with random weights and captions of a fixed length."""

from typing import Any

import torch
from transformers import BlipConfig, BlipForConditionalGeneration

from benchmarks.literal_swinbert import generate_literal_greedy
from benchmarks.measurement import DEVICE, BenchmarkResult, measure_seconds
from benchmarks.workload import use_bf16_on_gpu
from mapvl.modeling import SwinPDEConfig, SwinPDEModel, UniVLConfig, UniVLForConditionalGeneration

NEW_TOKEN_COUNT = 20


def build_base_captioners() -> tuple[UniVLForConditionalGeneration, BlipForConditionalGeneration]:
    torch.manual_seed(0)
    univl = UniVLForConditionalGeneration(UniVLConfig(image_size=384, task="caption")).eval()
    # BlipConfig's defaults are the base captioner's, apart from these two.
    config = BlipConfig(text_config={"num_attention_heads": 12}, vision_config={"initializer_range": 0.02})
    use_bf16_on_gpu(univl, blip := BlipForConditionalGeneration(config).eval())
    return univl.to(DEVICE), blip.to(DEVICE)


@torch.no_grad()
def benchmark_univl_caption(image_count: int = 1) -> BenchmarkResult:
    univl, blip = build_base_captioners()
    settings: dict[str, Any] = {
        "pixel_values": torch.randn(image_count, 3, 384, 384).to(DEVICE, blip.dtype),
        "num_beams": 5,
    }
    settings |= {"min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT}
    jobs = [lambda: univl.generate(**settings), lambda: blip.generate(**settings)]
    if {tuple(job().shape) for job in jobs} != {(image_count, 1 + NEW_TOKEN_COUNT)}:
        raise AssertionError("the two models generated captions of different lengths")
    our_seconds, blip_seconds = measure_seconds(*jobs, rounds=7 if image_count == 1 else 3)
    note = f"{image_count} image(s) against BLIP, whose decoder has cross-attention in 12 layers and UniVL's in 6"
    return BenchmarkResult("univl-caption" + "-batch" * (image_count > 1), our_seconds, blip_seconds, "s", note)


@torch.no_grad()
def benchmark_swinpde_caption() -> BenchmarkResult:
    torch.manual_seed(0)
    model, video = SwinPDEModel(SwinPDEConfig()).eval().to(DEVICE), torch.randn(1, 32, 3, 224, 224).to(DEVICE)
    num_new_tokens = NEW_TOKEN_COUNT - 1  # SwinBERT counts [CLS].
    jobs = [
        lambda: model.generate(pixel_values_videos=video, min_new_tokens=num_new_tokens, max_new_tokens=num_new_tokens),
        lambda: generate_literal_greedy(model, video, num_new_tokens),
    ]
    if not torch.equal(*(job() for job in jobs)):
        raise AssertionError("the two methods generated different tokens")
    use_bf16_on_gpu(model)
    our_seconds, literal_seconds = measure_seconds(*jobs)
    return BenchmarkResult(
        "swinpde-caption",
        our_seconds,
        literal_seconds,
        "s",
        "one clip, against the whole joint transformer for each token",
    )
