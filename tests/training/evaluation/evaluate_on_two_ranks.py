"""Calibration, evaluation and feature caching, as `test_distributed_evaluation.py` runs them on one and two ranks."""

import socket
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist

from mapvl.processing import ImageError
from mapvl.training.data.batch_encoder import TOWERS, evaluation_mode
from mapvl.training.data.examples import get_unique_media
from mapvl.training.data.splits import DatasetSplits, HoldoutRatios
from mapvl.training.tasks import EvalOptions
from mapvl.training.utils.process_group import ProcessGroup
from tests.helpers import make_numbered_example
from tests.training.task_setups import build_task_setup

VARIANTS = ("map-pretraining", "map-vqa", "univl-caption")


def prepare_setup(variant, group):
    """Returns the setup, and the list that receives the batch size of each call of the image tower."""
    setup, batch_sizes = build_task_setup(variant, rerank_top_k=3, num_fusion_layers=1), []
    setup.batch_encoder = replace(setup.batch_encoder, process_group=group)
    setup.model.base_model.image_tower.register_forward_hook(lambda _, __, states: batch_sizes.append(len(states)))
    if setup.model.can_generate():
        setup.model.generation_config.max_new_tokens = 3
    return setup, batch_sizes


def calibrate_and_evaluate(variant, group):
    setup, batch_sizes = prepare_setup(variant, group)
    task, model, examples = setup.task, setup.model, setup.examples
    splits = DatasetSplits([], examples[:60], examples[60:120], examples[120:144], HoldoutRatios(0.1, 0.1))
    with evaluation_mode(model):
        fitted = task.fit_calibration(model, setup.batch_encoder, splits, EvalOptions())
        model.config.update(fitted.to_config_values())
        metrics = task.evaluate_with_shuffled_baseline(model, setup.batch_encoder, splits.validation, EvalOptions())
        single_image_metrics = task.evaluate(model, setup.batch_encoder, examples[:1], EvalOptions())
    return {"metrics": [*metrics, single_image_metrics], "image_count": sum(batch_sizes)}


def cache_features(directory, host_name, group):
    setup, batch_sizes = prepare_setup("map-retrieval", group)
    examples = setup.examples[:24]
    with mock.patch.object(socket, "gethostname", return_value=host_name):
        encoder = setup.batch_encoder.with_feature_cache(setup.model, examples, TOWERS, directory)
    inputs = encoder.get_image_inputs(get_unique_media(examples))
    inputs |= encoder.get_text_inputs([example.text for example in examples])
    return {"inputs": inputs, "image_count": sum(batch_sizes)}


def evaluate_unreadable_image(group):
    setup, _ = prepare_setup("map-retrieval", group)
    try:
        with evaluation_mode(setup.model):
            examples = [setup.examples[0], make_numbered_example(1)]
            setup.task.evaluate(setup.model, setup.batch_encoder, examples, EvalOptions())
    except ImageError as error:
        return str(error)
    return None


def run_rank(rank, directory):
    dist.init_process_group("gloo", init_method=(directory / "rendezvous").as_uri(), rank=rank, world_size=2)
    group = ProcessGroup.from_default_group()
    results = {variant: calibrate_and_evaluate(variant, group) for variant in VARIANTS}
    results["one machine"] = cache_features(directory / "one machine", "host", group)
    results["shared directory"] = cache_features(directory / "shared directory", f"host-{rank}", group)
    results["separate directories"] = cache_features(directory / f"directory-{rank}", f"host-{rank}", group)
    results["error"] = evaluate_unreadable_image(group)
    torch.save(results, directory / f"rank-{rank}.pt")
    dist.destroy_process_group()
