"""`MapvlTrainer` with a base recipe, from encoded files to optimizer steps, against the paper's literal method."""

import gc
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import training_workload
from benchmarks.literal import compute_literal_loss
from benchmarks.literal_swinbert import compute_literal_swinpde_loss
from benchmarks.literal_univl import compute_literal_univl_loss
from benchmarks.measurement import DEVICE, ON_GPU, BenchmarkResult, measure_seconds
from benchmarks.step_timer import StepTimer, TimingFinished
from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.modeling import MapvlPreTrainedModel
from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor
from mapvl.training.data.batch_encoder import Batch
from mapvl.training.engine.checkpoints import make_config, make_processor
from mapvl.training.engine.hardware_settings import choose_mixed_precision
from mapvl.training.tasks import find_task

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first key that a device's name contains applies.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
MAX_STEPS = 100_000  # The run is long enough for the default of `torch_compile`. The timer ends it.
TINY_BATCH_SIZE = 4
AGREEMENT_TOLERANCE = 0.01  # relative; a GPU computes convolutions in TF32


@dataclass(frozen=True)
class ThroughputOptions:
    """`training_options` override the recipe, as in `MapvlTrainingArguments.from_recipe`."""

    tiny: bool = False
    profile: bool = False
    training_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingWorkload:
    """One row.

    Attributes:
        file_count: how many files a GPU trains on, which is several steps' worth.
        cpu_batch_size: replaces the recipe's global batch size on a CPU.
        literal_batch_sizes: those that the baseline tries on a GPU, until memory runs out.
    """

    name: str
    recipe: str
    task: str
    compute_literal_loss: Callable[[Any, Batch], Tensor]
    file_count: int
    cpu_batch_size: int
    literal_batch_sizes: tuple[int, ...]


WORKLOADS = (
    TrainingWorkload(
        "map-pretrain-throughput",
        "map-base",
        "pretraining",
        compute_literal_loss,
        12_288,
        4,
        (16, 32, 64, 96, 128, 192),
    ),
    TrainingWorkload(
        "univl-pretrain-throughput",
        "univl-base",
        "pretraining",
        compute_literal_univl_loss,
        8192,
        4,
        (64, 128, 192, 256, 384),
    ),
    TrainingWorkload(
        "swinpde-finetune-throughput",
        "swinpde-base",
        "caption",
        compute_literal_swinpde_loss,
        512,
        1,
        (2, 4, 8, 12, 16, 24),
    ),
)


def benchmark_throughput(workload: TrainingWorkload, options: ThroughputOptions) -> BenchmarkResult:
    """Times the baseline, and then the trainer on the same model."""
    torch.compiler.reset()
    logger = logging.getLogger("mapvl")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
    logger.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as directory:
        args = build_arguments(workload, options, Path(directory, "run"))
        model, processor = build_random_model(args, options.tiny)
        has_full_batch = ON_GPU and not options.tiny
        file_count = workload.file_count if has_full_batch else 128
        captions = training_workload.generate_captions(file_count, len(processor.tokenizer))

        check_literal_agreement(workload, model, build_literal_batch(model, processor, args, captions[:2]))
        batch_sizes = workload.literal_batch_sizes if has_full_batch else (args.examples_per_step,)
        literal_rates = measure_literal_rates(workload, model, processor, args, [captions[:n] for n in batch_sizes])
        logger.info(f"{workload.name}: the literal method's examples/s by batch size: {literal_rates}")

        (dataset := Path(directory, "data")).mkdir()
        if args.streaming:
            captions = training_workload.add_long_captions(captions) if has_full_batch else captions
            training_workload.write_jpeg_shards(dataset, captions)
        else:
            training_workload.write_mp4_clips(dataset, captions)
        rate, note = measure_trainer(model, processor, args, dataset, options)
    literal_batch_size = max(literal_rates, key=literal_rates.__getitem__)
    note += f"; baseline: forward and backward at batch {literal_batch_size}, with inputs on the device"
    note += f"; options {options.training_options}" if options.training_options else ""
    return BenchmarkResult(workload.name, rate, literal_rates[literal_batch_size], "examples/s", note, is_rate=True)


def build_arguments(workload: TrainingWorkload, options: ThroughputOptions, output_dir: Path) -> MapvlTrainingArguments:
    """Returns the recipe's arguments. On a GPU, nothing that affects the speed of a step is changed."""
    values: dict[str, Any] = {"output_dir": output_dir, "max_steps": MAX_STEPS, "disable_tqdm": True}
    values |= {"streaming": workload.task == "pretraining", "eval_strategy": "no", "save_strategy": "no"}
    if options.tiny:
        values |= {"global_batch_size": TINY_BATCH_SIZE, "image_size": 32, "shuffle_buffer": 16}
    elif not ON_GPU:
        values |= {"global_batch_size": workload.cpu_batch_size, "shuffle_buffer": 16}
    return MapvlTrainingArguments.from_recipe(workload.recipe, workload.task, **values | options.training_options)


def build_random_model(args: MapvlTrainingArguments, tiny: bool) -> tuple[MapvlPreTrainedModel, MapProcessor]:
    """Returns the recipe's model on the device. The configs' default towers have the base recipes' sizes."""
    assert args.model_type is not None and args.task is not None
    sizes = training_workload.TINY_SIZES | training_workload.TINY_CONFIG_VALUES[args.model_type] if tiny else {}
    config = make_config({"model_type": args.model_type} | sizes | (args.config_overrides or {}))
    text_config = config.get_text_config()
    tokenizer = training_workload.build_full_size_tokenizer(text_config.vocab_size)
    text_config.pad_token_id = tokenizer.pad_token_id
    processor_class = SwinPDEImageProcessor if args.model_type == "swinpde" else MapImageProcessor
    processor = make_processor(config, processor_class(do_center_crop=args.center_crop), tokenizer)
    torch.manual_seed(0)
    return find_task(args.model_type, args.task).model_class(config).to(DEVICE), processor


def build_literal_batch(
    model: MapvlPreTrainedModel, processor: MapProcessor, args: MapvlTrainingArguments, captions: list[str]
) -> Batch:
    """Returns a batch on the device that both the model's `forward` and the literal method take."""
    image_processor = processor.image_processor
    frames = [image_processor.num_frames] if isinstance(image_processor, SwinPDEImageProcessor) else []
    pixel_shape = (*frames, 3, model.config.image_size, model.config.image_size)
    batch = training_workload.build_device_batch(processor, captions, pixel_shape, args.mlm_probability)
    if args.task == "pretraining":
        batch |= training_workload.build_pair_inputs(len(captions))
    if args.model_type == "univl":
        batch["is_causal"] = torch.arange(len(captions), device=DEVICE) % 2 == 0
    return batch


@torch.no_grad()
def check_literal_agreement(workload: TrainingWorkload, model: MapvlPreTrainedModel, batch: Batch) -> None:
    """Checks in evaluation mode, which has no dropout, that the literal method computes the model's loss."""
    model.eval()
    literal_loss = workload.compute_literal_loss(model, batch)
    torch.testing.assert_close(model(**batch).loss, literal_loss, rtol=AGREEMENT_TOLERANCE, atol=0)


def measure_literal_rates(
    workload: TrainingWorkload,
    model: MapvlPreTrainedModel,
    processor: MapProcessor,
    args: MapvlTrainingArguments,
    caption_batches: list[list[str]],
) -> dict[int, float]:
    """Returns the examples a second at each batch size that fits.

    The baseline has no optimizer, whose time gradient accumulation would amortize and whose memory would limit it.
    """
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(choose_mixed_precision(args, None))

    def run_step(batch: Batch) -> None:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
            loss = workload.compute_literal_loss(model, batch)
        loss.backward()

    def measure_rate(captions: list[str]) -> float:
        step = partial(run_step, build_literal_batch(model, processor, args, captions))
        return len(captions) / measure_seconds(step, rounds=2)[0]

    model.train()
    rates = {}
    with suppress(torch.OutOfMemoryError):
        for captions in caption_batches:
            rates[len(captions)] = round(measure_rate(captions), 3)
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()  # The trainer chooses its micro-batch size from the free memory.
    if not rates:
        raise RuntimeError(f"the literal method runs out of memory at batch size {len(caption_batches[0])}")
    return rates


def measure_trainer(
    model: MapvlPreTrainedModel,
    processor: MapProcessor,
    args: MapvlTrainingArguments,
    dataset: Path,
    options: ThroughputOptions,
) -> tuple[float, str]:
    """Returns the trainer's examples a second in steady state, and the row's note."""
    start_time = time.perf_counter()
    trainer = MapvlTrainer(model, args, train_dataset=dataset, processing_class=processor)
    warmup_seconds, min_seconds = (4, 10) if ON_GPU and not options.tiny else (0, 0)
    timer = StepTimer(trainer, warmup_seconds, min_steps=3, min_seconds=min_seconds, with_profile=options.profile)
    trainer.add_callback(timer)
    with suppress(TimingFinished):
        trainer.train()

    first, last = timer.timed_records[0], timer.timed_records[-1]
    seconds, settings = last.time - first.time, last.settings
    # These are rates over wall-clock time, so they include the logging and the callbacks between steps.
    tflops = (last.workload.flops - first.workload.flops) / seconds / 1e12
    model_tflops = (last.workload.model_flops - first.workload.model_flops) / seconds / 1e12
    data_wait_ratio = (last.workload.data_wait_seconds - first.workload.data_wait_seconds) / seconds
    rate = (last.workload.num_examples - first.workload.num_examples) / seconds
    note = (
        f"{rate:.4g} examples/s over {len(timer.timed_records) - 1} steps of {args.examples_per_step}; "
        f"{tflops:.4g} TFLOP/s, or {model_tflops:.4g} without gradient caching's second forward pass; "
        f"{format_peak_ratios(tflops, model_tflops)}; data wait {data_wait_ratio:.1%}; "
        f"the loader alone about {timer.loader_rate:.0f} examples/s; "
        f"{settings.format_summary(trainer.args)}; startup {first.time - start_time:.0f} s with warm-up"
    )
    return rate, note


def format_peak_ratios(tflops: float, model_tflops: float) -> str:
    device_name = torch.cuda.get_device_name() if ON_GPU else "this CPU"
    if peak := next((peak for key, peak in PEAK_TFLOPS.items() if key in device_name), None):
        return f"{tflops / peak:.1%} and {model_tflops / peak:.1%} of the bf16 peak of {peak} TFLOP/s"
    return f"no bf16 peak is listed for {device_name}"
