"""Video captioning, and the diversity of several captions of each video."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mean
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import SwinPDEConfig, SwinPDEPreTrainedModel
from mapvl.training.data.batch_encoder import BatchEncoder
from mapvl.training.data.collators import TargetEncoder
from mapvl.training.data.examples import Example, ExampleSchema, MediaFile, get_unique_media
from mapvl.training.data.masking import MaskingOptions, TokenMasker
from mapvl.training.metrics import load_metric
from mapvl.training.metrics.caption_scores import tokenize
from mapvl.training.tasks.base import EvalOptions, EvaluationResult, Metrics
from mapvl.training.tasks.captioning import (
    Captioning,
    CaptionPredictions,
    CaptionTargetEncoder,
    compute_caption_metrics,
    generate_captions,
)
from mapvl.training.utils.errors import UsageError
from mapvl.training.utils.process_group import ProcessGroup


class VideoCaptioning(Captioning[SwinPDEConfig, SwinPDEPreTrainedModel]):
    schema = ExampleSchema.VIDEO

    def build_target_encoder(
        self, config: SwinPDEConfig, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        masker = None if config.pseudo_masks else TokenMasker(tokenizer, masking, masks_end_token=True)
        return CaptionTargetEncoder(masker, static_shapes)

    def get_optional_eval_options(self, config: SwinPDEConfig) -> set[str]:
        return super().get_optional_eval_options(config) | {"num_captions"}

    def predict(
        self,
        model: SwinPDEPreTrainedModel,
        batch_encoder: BatchEncoder,
        examples: Sequence[Example],
        options: EvalOptions,
    ) -> CaptionPredictions:
        if options.num_captions == 1:
            return super().predict(model, batch_encoder, examples, options)
        if not model.config.has_pde:
            raise UsageError(f"--num_captions {options.num_captions} needs a PDE for sampling, and this model has none")
        model.check_component_trained("sampling")
        with batch_encoder.temporary_feature_cache(model) as encoder:
            predictions = super().predict(model, encoder, examples, options)
            # The samples come from one generator, so splitting them across processes would change them.
            encoder, generator = replace(encoder, process_group=ProcessGroup()), torch.Generator().manual_seed(0)
            return replace(predictions, samples=sample_captions(model, encoder, examples, options, generator=generator))

    def compute_metrics(
        self,
        model: SwinPDEPreTrainedModel,
        predictions: CaptionPredictions,
        examples: Sequence[Example],
        options: EvalOptions,
    ) -> EvaluationResult:
        result = super().compute_metrics(model, predictions, examples, options)
        if predictions.samples is None:
            return result
        diversity = compute_diversity_metrics(predictions.samples, examples)
        return replace(result, task_metrics=result.task_metrics | diversity)


def sample_captions(
    model: SwinPDEPreTrainedModel,
    batch_encoder: BatchEncoder,
    examples: Sequence[Example],
    options: EvalOptions,
    **generation_options: Any,
) -> dict[MediaFile, list[str]]:
    """Returns `options.num_captions` captions of each video, which `generate` samples with `generation_options`."""
    count, videos = options.num_captions, get_unique_media(examples)
    batch_size = max(1, options.get_batch_size(model.device) // count)
    generation_options["num_return_sequences"] = count
    return generate_captions(model, batch_encoder, videos, batch_size, **generation_options).captions


def evaluate_diversity(
    model: SwinPDEPreTrainedModel,
    batch_encoder: BatchEncoder,
    examples: Sequence[Example],
    options: EvalOptions,
    **generation_options: Any,
) -> Metrics:
    """Runs `sample_captions` and `compute_diversity_metrics`."""
    captions = sample_captions(model, batch_encoder, examples, options, **generation_options)
    return compute_diversity_metrics(captions, examples)


def compute_diversity_metrics(captions: Mapping[MediaFile, list[str]], examples: Sequence[Example]) -> Metrics:
    """Returns the mean CIDEr, the mean number of distinct captions of a video, and their BLEU-4 against each other."""
    indices = range(len(next(iter(captions.values()))))
    cider = mean(float(compute_caption_metrics(captions, examples, (), index)["cider"] or 0) for index in indices)
    pairs = [(texts[index], texts[:index] + texts[index + 1 :]) for texts in captions.values() for index in indices]
    self_bleu = None
    if any(tokenize(text) for text, _ in pairs):
        predictions, references = zip(*pairs, strict=True)
        scores = load_metric("caption_scores").compute(predictions=predictions, references=references, scores=["bleu"])
        self_bleu = round(scores["bleu4"], 2)
    return {
        "sample_cider": round(cider, 2),
        "distinct_captions": round(mean(len(set(texts)) for texts in captions.values()), 2),
        "self_bleu": self_bleu,
    }
