"""The defaults that follow the hardware, recovery from running out of memory, and the logged speed."""

import json
import logging
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import TrainerCallback

from mapvl import MapvlTrainer, MapvlTrainingArguments
from mapvl.training.engine import hardware_settings, profiling
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.grad_cache import GradCacheStep, TrainingModule
from mapvl.training.engine.step_loader import BatchBuilder
from mapvl.training.utils.errors import UsageError
from tests.helpers import load_weights, make_scene_rows, write_shards

CUDA = torch.device("cuda")


@pytest.fixture
def make_trainer(caption_dataset, tmp_path):
    def make(name="run", callbacks=None, dataset=caption_dataset / "train", recipe="map-tiny", **options):
        defaults = {"max_steps": 3, "global_batch_size": 16, "held_back_share": 0, "save_strategy": "no"}
        args = MapvlTrainingArguments.from_recipe(recipe, output_dir=tmp_path / name, **defaults | options)
        return MapvlTrainer(args=args, train_dataset=dataset, callbacks=callbacks)

    return make


class InterruptAfterSave(TrainerCallback):
    def on_save(self, *_, **__):
        raise KeyboardInterrupt


def limit_memory(monkeypatch, max_examples, first_position=0):
    """Makes a training pass over more than `max_examples` run out of memory, once it has accumulated gradients."""
    forward, counter = GradCacheStep.forward, SimpleNamespace(examples=0)

    def forward_with_limit(step, micro_batch, with_losses=True):
        if with_losses and counter.examples >= first_position and len(micro_batch.rows) > max_examples:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        counter.examples += len(micro_batch.rows) * with_losses
        return forward(step, micro_batch, with_losses)

    monkeypatch.setattr(GradCacheStep, "forward", forward_with_limit)


def build_step(trainer, static_shapes=False):
    examples, model = trainer.data.splits.train, trainer.model.train()
    builder = BatchBuilder.from_task(
        trainer.task, model.config, trainer.batch_encoder, examples, examples[0], trainer.args, static_shapes
    )
    module = TrainingModule(model, samples_pairs=True)
    return GradCacheStep(module, module, trainer.accelerator, trainer.batch_encoder), builder, examples


@pytest.mark.parametrize("streaming", [False, True])
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_data_order(make_trainer, tmp_path, monkeypatch, streaming):
    options = {"dataset": write_shards(tmp_path / "shards", "tar", make_scene_rows("train", 40), 4), "optim": "sgd"}
    options |= {"streaming": streaming, "dataloader_num_workers": 2, "per_device_train_batch_size": 8}
    options |= {"learning_rate": 0.1, "warmup_steps": 0, "shuffle_buffer": 5}
    make_trainer("expected", **options).train()
    limit_memory(monkeypatch, 3, first_position=4 + 16 + 8)  # After the profile, in the middle of the second step.
    (trainer := make_trainer(**options)).train()
    assert trainer.loop.settings.micro_batch_size == 2
    torch.testing.assert_close(load_weights(tmp_path / "run"), load_weights(tmp_path / "expected"), rtol=0, atol=1e-5)


def test_out_of_memory_with_one_example_raises_usage_error(make_trainer, monkeypatch):
    limit_memory(monkeypatch, 0)
    with pytest.raises(UsageError, match="--activation_checkpointing"):
        make_trainer().train()


def test_resuming_reuses_the_recorded_settings(make_trainer, tmp_path, monkeypatch, caplog):
    options = {"per_device_train_batch_size": None, "save_strategy": "steps", "save_steps": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        limit_memory(patch, 8)
        make_trainer(callbacks=[InterruptAfterSave()], dataloader_num_workers=1, bf16=True, **options).train()
    assert json.loads((tmp_path / "run/unfinished.json").read_text())["hardware"]["micro_batch_size"] == 8
    monkeypatch.setattr(logging.getLogger("mapvl"), "propagate", True)
    with caplog.at_level(logging.INFO, "mapvl"):
        make_trainer(**options).train()
    assert "hardware: 1 x cpu, bf16, micro-batch size 8, 1 loader workers" in caplog.text
    assert "resuming from" in caplog.text


def test_chosen_micro_batch_is_the_largest_divisor_that_fits(make_trainer, monkeypatch):
    step, builder, examples = build_step(make_trainer(itm_every=1, mlm_every=1))
    profiler, text = profiling.StepProfiler(step, builder, examples[:4]), examples[0].text
    batch = profiler.build_batch(48, 24, text)
    activation_bytes = profiling.measure_peak_bytes(lambda: step.backward(batch), torch.device("cpu"), 2)
    reserved_bytes = 3 * sum(item.nbytes for item in step.module.parameters()) + profiling.BYTES_PER_LOGIT * 128**2
    monkeypatch.setattr(profiling, "get_available_bytes", lambda _: reserved_bytes + activation_bytes)
    assert profiler.find_micro_batch_size(128, 128, text, 0) == 16  # 24 examples fit.
    assert all(item.grad is None for item in step.module.parameters())


@pytest.mark.parametrize(
    ("limit", "step_size", "expected"), [(200, 4096, 128), (50, 48, 48), (20, 101, 20), (-3, 8, 1)]
)
def test_micro_batch_size_prefers_a_divisor_of_the_step(limit, step_size, expected):
    assert hardware_settings.round_micro_batch_size(limit, step_size) == expected


@pytest.mark.parametrize(
    ("device", "cores", "processes", "expected"),
    [("cpu", 64, 1, 0), (CUDA, 16, 1, 14), (CUDA, 64, 8, 6), (CUDA, 2, 2, 1)],
)
def test_worker_count_follows_the_cores_of_each_process(device, cores, processes, expected):
    assert hardware_settings.choose_num_workers(torch.device(device), cores, processes) == expected


@pytest.mark.parametrize(("free_gigabytes", "expected"), [(8, 2), (1.5, 1), (0.064, None)])
def test_prefetching_fits_in_shared_memory(monkeypatch, tmp_path, free_gigabytes, expected):
    monkeypatch.setattr(hardware_settings, "SHARED_MEMORY_DIRECTORY", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_gigabytes * 1e9))
    args = SimpleNamespace(dataloader_prefetch_factor=None, dataloader_pin_memory=True, device=CUDA)
    assert hardware_settings.choose_prefetch_factor(args, 14, 32_000_000, 32) == expected


@pytest.mark.parametrize(
    ("device", "bf16", "launcher", "expected"),
    [
        (CUDA, None, "no", "bf16"),
        (CUDA, False, "bf16", "no"),
        (CUDA, None, "fp16", "fp16"),
        (torch.device("cpu"), None, "no", "no"),
    ],
)
def test_bf16_is_the_default_only_on_a_gpu(monkeypatch, device, bf16, launcher, expected):
    monkeypatch.setattr(hardware_settings, "has_native_bf16", lambda _: True)
    args = SimpleNamespace(device=device, bf16=bf16, fp16=False, mixed_precision=launcher)
    assert hardware_settings.choose_mixed_precision(args, None) == expected


def test_compiled_layers_give_the_eager_weights_with_few_graphs(make_trainer, tmp_path):
    graphs = []

    @torch._dynamo.register_backend
    def count_graphs(graph, _):
        graphs.append(graph)
        return graph

    options = {"optim": "sgd", "learning_rate": 0.1, "warmup_steps": 0, "per_device_train_batch_size": 8}
    options |= {"recipe": "univl-tiny", "max_steps": 2}
    make_trainer("eager", **options).train()
    torch.compiler.reset()
    (trainer := make_trainer(torch_compile_backend="count_graphs", **options)).train()
    layers = trainer.model.get_layers()
    assert 0 < len(graphs) <= 20
    assert not any("forward" in vars(layer) for layer in layers)
    torch.testing.assert_close(load_weights(tmp_path / "run"), load_weights(tmp_path / "eager"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("recipe", ["map-tiny", "univl-tiny"])
def test_step_reads_no_device_value_and_copies_each_image_once(make_trainer, monkeypatch, recipe):
    """Reading a value on the meta device raises."""
    step, builder, examples = build_step(make_trainer(recipe=recipe), static_shapes=True)
    batch, copied_shapes = builder.build_global_batch(examples[:16], 8, HostGroup()), []

    class RecordImageCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].is_cpu and args[0].ndim == 4:
                copied_shapes.append(args[0].shape)
            return function(*args, **kwargs or {})

    monkeypatch.setattr("mapvl.training.engine.grad_cache.seed_generators", lambda *_: None)
    accelerator = SimpleNamespace(device=torch.device("meta"), autocast=nullcontext, backward=torch.Tensor.backward)
    step.module.to("meta")
    with RecordImageCopies():
        losses = replace(step, accelerator=accelerator, max_resident_bytes=10**9).backward(batch)
    assert losses["loss"].is_meta
    assert len(copied_shapes) == 2 * (1 + ("corrupted_inputs" in batch.micro_batches[0].batch))


def test_logged_flops_equal_those_of_a_full_step(make_trainer):
    trainer = make_trainer(per_device_train_batch_size=8, logging_steps=1, max_steps=2, ambiguity_weight=0)
    trainer.train()
    step, builder, examples = build_step(trainer)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step.backward(builder.build_global_batch(examples[:16], 8, HostGroup()))
    log = trainer.state.log_history[1]
    flops_per_example = 1e12 * log["tflops_per_device"] / log["examples_per_second"]
    assert flops_per_example == pytest.approx(counter.get_total_flops() / 16, rel=0.15)
    assert 0.7 < log["model_tflops_per_device"] / log["tflops_per_device"] < 0.95
    assert 0 < log["data_wait_share"] < 1
