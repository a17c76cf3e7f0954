"""Reads and writes checkpoints. It always uses the installed code, and never runs a checkpoint's own."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import nn
from transformers import MODEL_MAPPING, AutoProcessor, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME
from transformers.utils import logging as transformers_logging

import mapvl.modeling as modeling
from mapvl.modeling import CONFIGS, MapConfig, MapvlConfig, MapvlPreTrainedModel, SwinPDEConfig, UniVLConfig
from mapvl.processing import MapImageProcessor, MapProcessor, SwinPDEImageProcessor, SwinPDEProcessor, UniVLProcessor
from mapvl.training.data.loading import is_hub_id, make_path_not_found_error
from mapvl.training.engine.output_directory import STAGING_NAME, install_files
from mapvl.training.utils.errors import UsageError, format_list
lazy import mapvl.processing.pipelines as pipelines


@contextmanager
def suppress_loading_logs() -> Iterator[None]:
    """Hides Transformers' table of unused and newly initialized weights, which the callers check themselves."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def make_config(values: dict[str, Any]) -> MapvlConfig:
    """Returns the config of `values["model_type"]`, or raises `UsageError` for an invalid field."""
    try:
        return CONFIGS[values.get("model_type", "map")](**values)
    except (StrictDataclassError, ValueError, TypeError) as error:
        raise UsageError(str(error.__cause__ or error)) from None


def read_config(source: str) -> dict[str, Any]:
    """Returns the config fields of the checkpoint in a directory or on the Hub."""
    path = Path(source)
    if not path.exists() and not is_hub_id(source):
        raise make_path_not_found_error(path)
    if path.exists() and not (path / CONFIG_NAME).is_file():
        found = (
            f"it holds {format_list(sorted(os.listdir(path)))}" if path.is_dir() else "it is a file (see mapvl convert)"
        )
        raise UsageError(f"{source} is not a checkpoint directory with a {CONFIG_NAME}; {found}")
    values, _ = MapvlConfig.get_config_dict(source)
    if values.get("model_type") not in CONFIGS:
        raise UsageError(
            f"{source} holds a model of type {values.get('model_type')!r}, not one of {format_list(CONFIGS)}"
        )
    return values


def make_processor(
    config: MapvlConfig, image_processor: MapImageProcessor, tokenizer: PreTrainedTokenizerBase
) -> MapProcessor:
    """Returns the processor of `config`'s model type, after setting the sizes of `image_processor`."""
    image_processor.image_size = config.image_size
    if isinstance(config, SwinPDEConfig) and isinstance(image_processor, SwinPDEImageProcessor):
        image_processor.num_frames = config.num_frames
        return SwinPDEProcessor(image_processor, tokenizer, config.max_text_length)
    if isinstance(config, UniVLConfig):
        return UniVLProcessor(image_processor, tokenizer, config.max_text_length, config.use_albef_preprocessing)
    # SigLIP was trained on lower-case text, and SigLIP 2's tokenizer keeps the case.
    do_lower_case = isinstance(config, MapConfig) and config.text_config.model_type == "siglip_text_model"
    return MapProcessor(image_processor, tokenizer, config.max_text_length, do_lower_case)


def load_processor(source: str, config: MapvlConfig) -> MapProcessor:
    """Loads the checkpoint's processor, with the image and text sizes of `config`."""
    stored = AutoProcessor.from_pretrained(source, trust_remote_code=False)
    return make_processor(config, stored.image_processor, stored.tokenizer)


def load_model(source: str, model_class: Any, config: MapvlConfig, **options: Any) -> MapvlPreTrainedModel:
    """Loads a checkpoint whose base model must fit `config`. Missing heads, or those of another size, are random."""
    try:
        with suppress_loading_logs():
            model, report = model_class.from_pretrained(
                source, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
            )
    except SafetensorError as error:
        raise UsageError(f"the weights in {source} are damaged: {error}") from None
    missing_keys = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    task_modules = model.get_task_modules()
    heads = tuple(f"{name}." for name, module in model.named_modules() if module in task_modules)
    if incompatible := sorted(name for name in missing_keys if not name.startswith(heads)):
        raise UsageError(f"the weights in {source} do not fit these settings: {format_list(incompatible, 3)}")
    return model


@suppress_loading_logs()
def load_checkpoint(source: str, base_only: bool = False) -> tuple[MapvlPreTrainedModel, MapProcessor]:
    """Loads the model of the checkpoint's own task in fp32, or its base model, and the processor."""
    config = make_config(read_config(source))
    names = [name for name in config.architectures or () if name in modeling.__all__ and not base_only]
    model_class = getattr(modeling, names[0]) if names else MODEL_MAPPING[type(config)]
    return load_model(source, model_class, config, dtype=torch.float32), load_processor(source, config)


def build_pipeline(model: MapvlPreTrainedModel, processor: MapProcessor) -> Any:
    """Returns the pipeline that `transformers.pipeline` builds for the saved checkpoint, from the installed code."""
    name, implementation, _ = model.get_pipeline_spec()
    return getattr(pipelines, implementation)(model=model, processor=processor, task=name, device=model.device)


def check_finite(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise UsageError(f"the weight {name} is not finite, so nothing was saved; lower --learning_rate")


@contextmanager
def wrap_write_errors(target: Path) -> Iterator[None]:
    """Converts each library's error for a full disk to `OSError`. `tokenizers` raises a plain `Exception`."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError | RuntimeError | SafetensorError) or type(error) is Exception):
            raise
        free = shutil.disk_usage(target.parent).free / 1e9
        raise OSError(
            f"cannot write {target}, with {free:.1f} GB free; earlier checkpoints are intact: {error}"
        ) from None


def fsync_directory(directory: Path) -> None:
    """Flushes the files in `directory`, since a rename could otherwise reach the disk before their contents."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def staged_save(
    directory: Path, staging_directory: Path, install: Callable[[Path, Path], None] = install_files
) -> Iterator[None]:
    """Moves what the block writes in `staging_directory` to `directory`. A failure leaves `directory` unchanged."""
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        with wrap_write_errors(directory):
            yield
            fsync_directory(staging_directory)
            install(staging_directory, directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_checkpoint_files(
    directory: Path, model: MapvlPreTrainedModel, processor: MapProcessor, files: Mapping[str, bytes]
) -> None:
    """Writes the model, the processor, and `files` under their relative paths."""
    check_finite(model)
    model.save_pretrained(directory)
    processor.save_pretrained(str(directory))
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def save_checkpoint(
    directory: Path, model: MapvlPreTrainedModel, processor: MapProcessor, files: Mapping[str, bytes]
) -> None:
    """Replaces the checkpoint in `directory` by a staged save of the model, the processor and `files`."""
    staging_directory = directory / f"{STAGING_NAME}{secrets.token_hex(4)}"
    with staged_save(directory, staging_directory):
        write_checkpoint_files(staging_directory, model, processor, files)
