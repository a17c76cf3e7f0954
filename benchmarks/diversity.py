"""Compares sampling SwinPDE's Gaussians with sampling its tokens, at the temperature that gives the same CIDEr.

python benchmarks/diversity.py runs/swinpde-small --dataset msrvtt
"""

import argparse
import json
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from mapvl.modeling import SwinPDEPreTrainedModel
from mapvl.training.data.batch_encoder import DEFAULT_CACHE_DIR, BatchEncoder, evaluation_mode
from mapvl.training.data.examples import ExampleSchema
from mapvl.training.data.loading import read_dataset, select_split
from mapvl.training.engine.checkpoints import load_checkpoint
from mapvl.training.tasks import EvalOptions
from mapvl.training.tasks.video_captioning import evaluate_diversity
from mapvl.training.utils.errors import UsageError, run_program

BISECTION_STEPS = 6


def compare_sampling_methods(args: argparse.Namespace) -> str:
    model, processor = load_checkpoint(args.checkpoint)
    if not isinstance(model, SwinPDEPreTrainedModel):
        raise UsageError(f"{args.checkpoint} is a {model.config.model_type}, not a SwinPDE")
    examples = select_split(args.dataset, read_dataset(args.dataset, ExampleSchema.VIDEO), "validation", "--dataset")
    batch_encoder = BatchEncoder(processor)
    batch_encoder = batch_encoder.with_feature_cache(model.base_model, examples, ["image_tower"], DEFAULT_CACHE_DIR)
    options = EvalOptions(batch_size=160, num_captions=args.num_captions)

    with evaluation_mode(model):
        gaussian_metrics = evaluate_diversity(
            model, batch_encoder, examples, options, generator=torch.Generator().manual_seed(0)
        )
        records, low, high = [], 0.0, 1.0
        for _ in range(BISECTION_STEPS):
            torch.manual_seed(0)
            temperature = (low + high) / 2
            token_metrics = evaluate_diversity(
                model, batch_encoder, examples, options, do_sample=True, temperature=temperature, top_k=0
            )
            cider_difference = float(token_metrics["sample_cider"] or 0) - float(gaussian_metrics["sample_cider"] or 0)
            records.append((abs(cider_difference), temperature, token_metrics))
            low, high = (temperature, high) if cider_difference > 0 else (low, temperature)
    _, temperature, token_metrics = min(records, key=lambda record: record[:2])
    return json.dumps({"gaussians": gaussian_metrics, "tokens": token_metrics | {"temperature": temperature}})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--dataset", default="scenes")
    parser.add_argument("--num_captions", type=int, default=5)
    run_program(lambda: compare_sampling_methods(parser.parse_args()))
