"""The state of one call of `train()`: its hardware settings, its data loader and its wrapped model."""

import copy
import gc
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from mapvl.training.arguments import MapvlTrainingArguments
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.data_preparation import TrainingData, find_readable_examples
from mapvl.training.data.examples import Example
from mapvl.training.engine.compilation import compile_layers
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.fault_tolerance import UnreadableImageTracker
from mapvl.training.engine.global_batch import GlobalBatch
from mapvl.training.engine.grad_cache import GradCacheStep, Losses, TrainingModule
from mapvl.training.engine.hardware_settings import (
    MIN_FLOPS_TO_COMPILE,
    HardwareSettings,
    choose_num_workers,
    count_usable_cores,
    get_local_world_size,
    get_max_resident_bytes,
    has_device_memory,
)
from mapvl.training.engine.model_setup import TrainedModel
from mapvl.training.engine.out_of_memory import OutOfMemoryGuard
from mapvl.training.engine.parallelism import shard_module, wrap_in_ddp
from mapvl.training.engine.profiling import StepProfile, StepProfiler
from mapvl.training.engine.resuming import HARDWARE_KEY
from mapvl.training.engine.step_loader import BatchBuilder, StepLoader
from mapvl.training.tasks import AnyTask
from mapvl.training.utils.errors import UsageError, format_list

logger = logging.getLogger("mapvl")

NUM_PROBE_EXAMPLES = 4
ROWS_TO_FIND_LONGEST_TEXT = 2000
MAX_STREAM_BLOCK_SIZE = 256
# The optimizer allocates its state in the first step, so memory is most likely to run out in the first two.
STEPS_WITHOUT_OVERLAP = 2


@dataclass(frozen=True)
class LoaderLayout:
    """How the data is read. It is known before the model has run, and it determines the order of a stream."""

    num_workers: int
    stream_blocks_per_step: int | None

    @classmethod
    def choose(cls, requested: MapvlTrainingArguments, earlier_run: dict[str, Any], group: HostGroup) -> LoaderLayout:
        """Takes each value from the `requested` arguments, or from `earlier_run`, or from the hardware."""
        _, stream_workers, stream_blocks, _ = earlier_run.get("stream_layout") or [None] * 4
        default = choose_num_workers(requested.device, count_usable_cores(), get_local_world_size())
        recorded = earlier_run.get(HARDWARE_KEY, {}).get("num_workers", stream_workers)
        candidates = (requested.dataloader_num_workers, recorded, min(group.gather(default)))
        num_workers = next(count for count in candidates if count is not None)
        default_blocks = math.ceil(requested.examples_per_step / group.size / MAX_STREAM_BLOCK_SIZE)
        return cls(num_workers, (stream_blocks or default_blocks) if requested.streaming else None)

    def describe(self, args: MapvlTrainingArguments) -> dict[str, Any]:
        """Returns its entry in the run's description."""
        layout = [args.world_size, max(1, self.num_workers), self.stream_blocks_per_step, args.shuffle_buffer]
        return {"stream_layout": layout if args.streaming else None}


class TrainingLoop:
    """Measures the model, chooses the hardware settings, and then computes the gradient of each step.

    Args:
        args: the trainer's resolved arguments.
        requested: the user's arguments, in which `None` stands for a hardware default.
        recorded: the `HardwareSettings` of the run that this one resumes, or an empty dict.
        host_groups: one group for this thread, and one for the loader's.
    """

    def __init__(
        self,
        trained_model: TrainedModel,
        task: AnyTask,
        data: TrainingData,
        batch_encoder: BatchEncoder,
        layout: LoaderLayout,
        args: MapvlTrainingArguments,
        requested: MapvlTrainingArguments,
        recorded: dict[str, Any],
        accelerator: Accelerator,
        host_groups: tuple[HostGroup, HostGroup],
    ) -> None:
        self.args, self.requested, self.accelerator, self.host_group = args, requested, accelerator, host_groups[0]
        self.frozen_towers = trained_model.get_frozen_towers(args)
        self.unreadable_images = UnreadableImageTracker(args.max_bad_share)
        self.unused_parameters: dict[str, nn.Parameter] = {}
        self.is_sharded, self.steps_at_this_size = False, 0
        module = TrainingModule(trained_model.model, task.pair_sampler_class is not None)
        self.step = GradCacheStep(module, module, accelerator, batch_encoder)

        train = data.splits.train
        readable = find_readable_examples(train, batch_encoder, NUM_PROBE_EXAMPLES)

        def create_builder(examples: Sequence[Example], static_shapes: bool) -> BatchBuilder:
            config = module.model.config
            return BatchBuilder.from_task(task, config, batch_encoder, examples, readable[0], args, static_shapes)

        self.set_training_mode()
        # Several processes must run the same layers in every micro-batch.
        profiler = StepProfiler(self.step, create_builder(readable, args.world_size > 1), readable)
        micro_batch_size = self.choose_micro_batch_size(profiler, recorded, train)
        self.profile, micro_batch_size = self.profile_step(profiler, micro_batch_size, train)
        is_compiled = self.choose_compilation(recorded)
        self.settings = HardwareSettings(
            args.mixed_precision,
            micro_batch_size,
            requested.per_device_train_batch_size,
            layout.num_workers,
            is_compiled,
        )
        builder = create_builder(train, is_compiled or args.world_size > 1)
        self.loader = StepLoader(
            data.source, builder, args, host_groups[1], layout.stream_blocks_per_step, self.profile.input_bytes
        )

    @property
    def examples_per_process(self) -> int:
        return math.ceil(self.args.examples_per_step / self.args.world_size)

    def choose_micro_batch_size(
        self, profiler: StepProfiler, recorded: dict[str, Any], examples: Sequence[Example]
    ) -> int:
        requested_size = self.requested.per_device_train_batch_size
        if recorded and requested_size in (None, recorded["requested_micro_batch_size"]):
            size = recorded["micro_batch_size"]
        elif requested_size:
            size = requested_size
        elif not self.requested.global_batch_size:  # The step consists of micro-batches of Transformers' default size.
            size = self.examples_per_process // self.requested.gradient_accumulation_steps
        else:
            size = profiler.find_micro_batch_size(
                self.examples_per_process,
                self.args.examples_per_step,
                find_longest_text(examples[:ROWS_TO_FIND_LONGEST_TEXT]),
                get_max_resident_bytes(self.args.device),
            )
        return min(self.examples_per_process, *self.host_group.gather(size))

    def profile_step(
        self, profiler: StepProfiler, micro_batch_size: int, examples: Sequence[Example]
    ) -> tuple[StepProfile, int]:
        """Returns the profile, and `micro_batch_size`, which is reduced if not even the profiled examples fit."""
        args, guard = self.args, OutOfMemoryGuard(HostGroup())
        num_examples = min(args.examples_per_step, max(NUM_PROBE_EXAMPLES, args.itm_every, args.mlm_every))
        # Like a real step, it has padding, and negative texts from another micro-batch if there is one.
        text = find_longest_text(examples[:micro_batch_size])
        size = num_examples if micro_batch_size >= args.examples_per_step else math.ceil(num_examples / 2)
        size = min(size, micro_batch_size)
        while not (profile := guard.attempt(partial(profiler.profile, num_examples, size, text))):
            size = micro_batch_size = self.halve(size)
        return self.host_group.gather(profile)[0], min(self.host_group.gather(micro_batch_size))

    def choose_compilation(self, recorded: dict[str, Any]) -> bool:
        if self.requested.torch_compile is not None:
            return self.requested.torch_compile
        flops = self.profile.model_flops * self.examples_per_process * self.args.max_steps
        # FSDP's hooks inside a layer would break its graph.
        is_supported = self.args.device.type == "cuda" and not self.accelerator.is_fsdp2
        return recorded.get("compile_layers", is_supported and flops >= MIN_FLOPS_TO_COMPILE)

    @contextmanager
    def activate(self, first_step: int, use_fsdp: bool) -> Iterator[None]:
        """Wraps and compiles the model, and loads data from `first_step` on. FSDP shards a copy of the model."""
        module, device = self.step.module, self.args.device
        wrapped_module: nn.Module = module
        synchronized_parameters = []
        if use_fsdp:
            wrapped_module = module = copy.deepcopy(module)
            self.step.module.to("cpu")
            shard_module(module, self.accelerator)
        trainable = {name: item for name, item in module.named_parameters() if item.requires_grad}
        if self.args.world_size > 1 and not self.args.ddp_find_unused_parameters:
            self.unused_parameters = {name: trainable.pop(name) for name in self.profile.unused_parameters}
        if self.args.world_size > 1 and not use_fsdp:
            synchronized_parameters = list(trainable.values())
            wrapped_module = wrap_in_ddp(module, self.unused_parameters.values(), self.accelerator)
        self.is_sharded = use_fsdp
        self.step = replace(
            self.step,
            module=module,
            wrapped_module=wrapped_module,
            host_group=self.host_group,
            synchronized_parameters=synchronized_parameters,
            max_resident_bytes=get_max_resident_bytes(device),
        )
        with ExitStack() as stack:
            if self.settings.compile_layers:
                backend, mode = self.requested.torch_compile_backend or "inductor", self.requested.torch_compile_mode
                strict = bool(self.requested.torch_compile)
                stack.enter_context(compile_layers(module.model.get_layers(), backend, mode, strict))
            stack.enter_context(closing(self.loader)).start(first_step, self.settings)
            yield
        self.unreadable_images.log_summary()

    def compute_gradient(self, batch: GlobalBatch, step_index: int) -> Losses:
        """Computes the gradient of `batch`. If memory runs out, it reloads the step in smaller micro-batches."""
        self.set_training_mode()
        self.unreadable_images.record(batch.num_examples, batch.read_errors)
        guard = OutOfMemoryGuard(self.host_group)

        def backward() -> Losses:
            with guard.collective_section() if self.is_sharded else nullcontext():
                return self.step.backward(batch, self.steps_at_this_size >= STEPS_WITHOUT_OVERLAP)

        while (losses := guard.attempt(backward)) is None:
            self.step.module.zero_grad()
            micro_batch_size = self.halve(math.ceil(self.examples_per_process / len(batch.micro_batches)))
            self.settings, self.steps_at_this_size = replace(self.settings, micro_batch_size=micro_batch_size), 0
            self.loader.start(step_index, self.settings)
            batch = self.loader.prefetcher.fetch()
        self.steps_at_this_size += 1
        if names := [name for name, parameter in self.unused_parameters.items() if parameter.grad is not None]:
            raise UsageError(f"only some steps use {format_list(names, 3)}; pass --ddp_find_unused_parameters true")
        return losses

    def halve(self, micro_batch_size: int) -> int:
        """Releases the memory of a failed pass, and returns the next size to try."""
        if micro_batch_size == 1:
            raise UsageError(
                "out of memory with a micro-batch of one example; pass --activation_checkpointing, or --freeze a tower"
            )
        gc.collect()
        if has_device_memory(self.args.device):
            torch.get_device_module(self.args.device).empty_cache()
        smaller_size = math.ceil(micro_batch_size / 2)
        logger.warning(f"out of memory with micro-batch size {micro_batch_size}; continuing with {smaller_size}")
        return smaller_size

    def set_training_mode(self) -> None:
        """A frozen tower stays in evaluation mode, because without dropout its output equals the cached features."""
        model = self.step.module.train().model
        for name in self.frozen_towers:
            model.base_model.get_submodule(name).eval()

    def describe_settings(self) -> dict[str, Any]:
        """Returns their entry in the run's description."""
        return {HARDWARE_KEY: asdict(self.settings)}


def find_longest_text(examples: Sequence[Example]) -> str:
    return max((example.text for example in examples), key=len)
