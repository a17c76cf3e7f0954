"""Evaluates a model on one split of a dataset."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mapvl.modeling import MapvlConfig, MapvlPreTrainedModel
from mapvl.modeling.calibration import DEFAULT_COVERAGE
from mapvl.modeling.migration import FORMAT_VERSION
from mapvl.processing import MapProcessor
from mapvl.training.data.arguments import DataArguments
from mapvl.training.data.batch_encoder import BatchEncoder, evaluation_mode
from mapvl.training.data.default_dataset import format_dataset_names, resolve_checkpoint_datasets
from mapvl.training.data.loading import read_dataset, select_split
from mapvl.training.data.readers.table import DEFAULT_ENCODING
from mapvl.training.data.sampler import shuffle_example_images
from mapvl.training.data.sources import DatasetSource, get_dataset_name
from mapvl.training.engine.adapters import unwrap_peft_model
from mapvl.training.engine.checkpoints import load_checkpoint, load_model, load_processor, make_config, read_config
from mapvl.training.tasks import AnyTask, EvalOptions, EvaluationResult, Metrics, find_task
from mapvl.training.tasks.zero_shot import ZeroShotClassification
from mapvl.training.utils.errors import UsageError, check_writable
from mapvl.training.utils.inference_options import InferenceOptions
from mapvl.training.utils.process_group import ProcessGroup


def evaluate_model(
    model: MapvlPreTrainedModel,
    processor: MapProcessor,
    dataset: DatasetSource | Sequence[DatasetSource],
    task: str | None = None,
    **options: Any,
) -> Metrics:
    """Evaluates a model on its current device, and returns the dict that `mapvl eval` prints.

    Args:
        model: loaded through any Auto class, with or without `trust_remote_code`, or a PEFT model. It is not changed.
        dataset: a `datasets.Dataset`, whose rows are all used, a `DatasetDict`, anything that `--dataset` takes, or a
            list of these.
        task: by default the model's own, and `retrieval` for a pre-trained model. `classification` is zero-shot for a
            model that retrieves.
        options: the keyword arguments of `run_evaluation`, such as `split`, `rerank` and `batch_size`.

    Returns:
        The name of the `dataset`, the number of `examples`, the task's metrics and those of the confidence.

    Example:
        >>> model = AutoModel.from_pretrained("runs/quickstart", trust_remote_code=True)
        >>> processor = AutoProcessor.from_pretrained("runs/quickstart", trust_remote_code=True)
        >>> evaluate_model(model, processor, "scenes", task="retrieval", split="test")["ir_r1"]
    """
    return run_evaluation(model, processor, dataset, task, **options).metrics


def run_evaluation(
    model: MapvlPreTrainedModel,
    processor: MapProcessor,
    dataset: DatasetSource | Sequence[DatasetSource],
    task: str | None = None,
    *,
    split: str = "validation",
    shuffle_images: bool = False,
    batch_size: int | None = None,
    rerank: int | None = None,
    coverage: float = DEFAULT_COVERAGE,
    closed_set: bool | None = None,
    listed_answers: int | None = None,
    extra_scores: Sequence[str] = (),
    num_captions: int = 1,
    hypothesis_template: str | Sequence[str] = (),
    predictions: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    image_column: str | Sequence[str] = (),
    text_column: str | Sequence[str] = (),
    answer_column: str | Sequence[str] = (),
    image_dir: str | os.PathLike[str] | None = None,
    encoding: str = DEFAULT_ENCODING,
    distributed: bool = False,
) -> EvaluationResult:
    """Like `evaluate_model`, but also returns the record of each prediction.

    The options are those of `mapvl eval`, except for two.

    Args:
        batch_size: `--per_device_eval_batch_size`. By default 64 on a CPU, and 256 on an accelerator.
        distributed: splits the work across the processes of `torch.distributed`, which must all make this call.
    """
    options = EvalOptions(
        batch_size=batch_size,
        rerank=rerank,
        closed_set=closed_set,
        listed_answers=listed_answers,
        extra_scores=to_list(extra_scores),
        num_captions=num_captions,
        coverage=coverage,
        hypothesis_template=to_list(hypothesis_template),
    )
    model = unwrap_peft_model(model)
    if model.config.format_version < FORMAT_VERSION:
        model, processor = reload_with_installed_code(model, processor)
    with evaluation_mode(model):  # This also updates the config's record of any training in the caller's own loop.
        config, checkpoint = model.config, model.config.to_dict().get("_name_or_path")
    resolved_task = resolve_evaluation_task(config, task)
    check_options_apply(resolved_task, config, options, predictions is not None)
    resolved_task.check_usable(config, checkpoint or "the model")
    model = add_task_head(model, resolved_task, checkpoint)

    sources = to_list(dataset)
    reading_options = DataArguments(
        image_column=to_list(image_column),
        text_column=to_list(text_column),
        answer_column=to_list(answer_column),
        image_dir=None if image_dir is None else os.fspath(image_dir),
        encoding=encoding,
    ).get_reading_options()
    examples = []
    for source in sources:
        splits = read_dataset(source, resolved_task.schema, reading_options, split)
        examples += select_split(get_dataset_name(source), splits, split, "--split")
    if not examples:
        raise UsageError("dataset is an empty list")
    if shuffle_images:
        examples = shuffle_example_images(examples)

    group = ProcessGroup.from_default_group() if distributed else ProcessGroup()
    path = Path(predictions) if predictions else resolved_task.get_default_predictions_path(examples)
    group.gather_results(lambda: check_writable(path if group.rank == 0 else None, overwrite))
    with evaluation_mode(model):
        outputs = resolved_task.predict(model, BatchEncoder(processor, process_group=group), examples, options)
        if path and group.rank == 0:
            path.write_text(json.dumps(resolved_task.format_predictions(outputs, examples)), encoding="utf-8")
        result = resolved_task.compute_metrics(model, outputs, examples, options)
    metrics = {"dataset": format_dataset_names(sources), **result.task_metrics}
    return replace(result, task_metrics=metrics | ({"predictions": str(path)} if path else {}))


def evaluate_checkpoint(
    checkpoint: str,
    dataset: DatasetSource | Sequence[DatasetSource] = (),
    task: str | None = None,
    inference_options: InferenceOptions | None = None,
    **options: Any,
) -> EvaluationResult:
    """Loads `checkpoint` with the class of `task`, and calls `run_evaluation`.

    `dataset` may be empty for a checkpoint that was trained on `scenes`.
    """
    config = make_config(read_config(checkpoint))
    resolved_task = resolve_evaluation_task(config, task)
    resolved_task.check_usable(config, checkpoint)
    sources = resolve_checkpoint_datasets(to_list(dataset), checkpoint)
    model = load_model(checkpoint, resolved_task.model_class, config, dtype=torch.float32)
    model, processor = (inference_options or InferenceOptions()).apply(model, load_processor(checkpoint, config))
    return run_evaluation(model, processor, sources, resolved_task.name, **options)


def to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def resolve_evaluation_task(config: MapvlConfig, name: str | None) -> AnyTask:
    """Returns the task `name`. The default is `config.task`, but retrieval for a pre-trained model.

    Classification is zero-shot unless the model was trained for it.
    """
    if name is None and config.task not in (None, "pretraining"):
        name = config.task
    is_classifier = "classification" in (config.trained_parts or (config.task,))
    if name == "classification" and config.model_type != "swinpde" and not is_classifier:
        return ZeroShotClassification(find_task(config.model_type, "retrieval").model_class)
    return find_task(config.model_type, name or ("caption" if config.model_type == "swinpde" else "retrieval"))


def check_options_apply(task: AnyTask, config: MapvlConfig, options: EvalOptions, writes_predictions: bool) -> None:
    """Raises `UsageError` for an option that was given, and that `task` would ignore."""
    supported = task.get_optional_eval_options(config)
    for name, is_given, purpose in (
        ("predictions", writes_predictions, "answers and captions"),
        ("extra_scores", bool(options.extra_scores), "captions"),
        ("num_captions", options.num_captions > 1, "SwinPDE's captions"),
        ("closed_set", options.closed_set is not None, "a checkpoint with a prompt"),
        ("hypothesis_template", bool(options.hypothesis_template), "zero-shot classification"),
    ):
        if is_given and name not in supported:
            raise UsageError(f"--{name} is for {purpose}, and not for this model's task {task.name}")


def reload_with_installed_code(
    model: MapvlPreTrainedModel, processor: MapProcessor
) -> tuple[MapvlPreTrainedModel, MapProcessor]:
    """Copies objects whose classes come from a checkpoint of an earlier format, and so lack the current methods."""
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
        new_model, new_processor = load_checkpoint(directory)
    new_model.config.update({"_name_or_path": model.config.to_dict().get("_name_or_path")})
    return new_model.to(model.device), new_processor


def add_task_head(model: MapvlPreTrainedModel, task: AnyTask, checkpoint: str | None) -> MapvlPreTrainedModel:
    """Returns `model`, or if its class lacks the head of `task`, its base model under the head in `checkpoint`."""
    has_head = model._auto_class == task.model_class._auto_class
    if has_head or task.head_component is None or not model.is_trained(task.head_component):
        return model
    stored_config = make_config(read_config(checkpoint)) if checkpoint else None
    if checkpoint is None or stored_config is None or stored_config.architectures != [task.model_class.__name__]:
        raise UsageError(
            f"{type(model).__name__} has no head for {task.name}; load the model with {task.model_class._auto_class}"
        )
    task_model = load_model(checkpoint, task.model_class, stored_config, dtype=model.dtype).to(model.device)
    task_model.config = model.config
    task_model.add_module(task.model_class.base_model_prefix, model.base_model)
    return task_model.train(model.training)
