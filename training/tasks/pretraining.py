"""Pre-training by a contrastive loss, masked language modeling (MLM) and image-text matching (ITM)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mapvl.modeling import (
    MapConfig,
    MapForPreTraining,
    RetrievalConfig,
    RetrievalPreTrainedModel,
    UniVLConfig,
    UniVLForPreTraining,
)
from mapvl.modeling.gaussian import generate_keyed_uniform
from mapvl.modeling.losses import IGNORE_INDEX
from mapvl.processing import MapProcessor
from mapvl.training.data.batch_encoder import Batch, BatchEncoder, iterate_batches
from mapvl.training.data.caption_index import CaptionIndex
from mapvl.training.data.collators import TargetEncoder, encode_no_targets, get_example_seeds
from mapvl.training.data.example_arrays import compute_caption_ids, compute_image_ids
from mapvl.training.data.examples import Example
from mapvl.training.data.masking import MaskingOptions, TokenMasker
from mapvl.training.data.pair_sampler import ItmPairSampler
from mapvl.training.data.sampler import DataRngStream, SeededExample
from mapvl.training.evaluation.ranking import Gallery, match_pairs
from mapvl.training.tasks.base import EvalOptions, EvaluationResult, Metrics
from mapvl.training.tasks.retrieval import PairTask, Retrieval
from mapvl.training.utils.errors import UsageError

MAX_NEGATIVE_SAMPLING_ATTEMPTS = 20


@dataclass(frozen=True)
class MlmTargetEncoder:
    """Masks one example in `masker.options.interval`, and bounds the number of texts and tokens that MLM predicts.

    Attributes:
        causal_probability: for UniVL, with which a masked text gets the causal attention mask.
        pseudo_masks: whether a causal text predicts all of its tokens.
        static_text_length: if given, the bounds hold for any batch of the same size with texts of up to this length.
            Otherwise they are exact.
    """

    masker: TokenMasker
    causal_probability: float | None = None
    pseudo_masks: bool = False
    static_text_length: int | None = None

    def __call__(self, seeded_examples: Sequence[SeededExample], batch: Batch) -> Batch:
        seeds, interval = batch["example_seeds"], self.masker.options.interval
        is_masked = torch.tensor([seeded_example.position for seeded_example in seeded_examples]) % interval == 0
        targets: Batch = self.masker(batch["input_ids"], seeds, is_masked)
        if self.causal_probability is not None:
            draws = generate_keyed_uniform(seeds[:, None], DataRngStream.CAUSAL, 1)[:, 0]
            targets["is_causal"] = is_masked & (draws < self.causal_probability)

        if (length := self.static_text_length) is None:
            counts = count_mlm_targets(batch | targets, self.pseudo_masks)
            return targets | {"max_masked_texts": int(counts.count_nonzero()), "max_targets": int(counts.sum())}
        # Positions are consecutive unless an unreadable example was skipped.
        text_count = max(math.ceil(len(seeds) / interval), int(is_masked.sum()))
        predicts_all = self.pseudo_masks and self.causal_probability
        targets_per_text = length if predicts_all else max(1, self.masker.count_max_targets(length))
        return targets | {"max_masked_texts": text_count, "max_targets": text_count * targets_per_text}


def count_mlm_targets(batch: Batch, pseudo_masks: bool) -> Tensor:
    """Returns the number of predicted tokens in each text. With `pseudo_masks`, a causal text has all but its first."""
    counts = (batch["labels"] != IGNORE_INDEX).sum(1)
    return torch.where(batch["is_causal"], batch["attention_mask"].sum(1) - 1, counts) if pseudo_masks else counts


@dataclass(frozen=True)
class PretrainingPredictions:
    """Whether each ITM prediction and each MLM prediction is correct. An untrained component makes none."""

    itm_correctness: Tensor
    mlm_correctness: Tensor


class Pretraining[ConfigT: RetrievalConfig, ModelT: RetrievalPreTrainedModel](
    PairTask[ConfigT, ModelT, PretrainingPredictions]
):
    name = "pretraining"
    evaluated_components = ("matching", "masked_words")
    head_component = "masked_words"
    pair_sampler_class = ItmPairSampler
    selection_metrics = (*Retrieval.selection_metrics, "itm_accuracy", "mlm_accuracy")

    def derive_config_values(self, config: ConfigT, processor: MapProcessor) -> dict[str, Any]:
        if config.mlm_weight and processor.tokenizer.mask_token_id is None:
            raise UsageError("this model's tokenizer has no mask token; pass --mlm_weight 0")
        return {}

    def predict(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> PretrainingPredictions:
        batch_size, itm, mlm = options.get_batch_size(model.device), torch.empty(0), torch.empty(0)
        with batch_encoder.temporary_feature_cache(model) as encoder:
            if model.is_trained("matching"):
                itm = predict_matches(model, encoder, examples, batch_size)
            if model.is_trained("masked_words"):
                mlm = predict_masked_tokens(model, encoder, examples, batch_size)
        return PretrainingPredictions(itm, mlm)

    def compute_metrics(
        self, model: ModelT, predictions: PretrainingPredictions, examples: Sequence[Example], options: EvalOptions
    ) -> EvaluationResult:
        """An accuracy is `None` if there are no predictions."""
        metrics: Metrics = {"examples": len(examples)}
        for name, correctness in (("itm", predictions.itm_correctness), ("mlm", predictions.mlm_correctness)):
            accuracy = round(100 * correctness.double().mean().item(), 2) if len(correctness) else None
            metrics[f"{name}_accuracy"] = accuracy
        return EvaluationResult(metrics)

    def compute_training_metrics(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> Metrics:
        """Adds the recalls of retrieval."""
        with batch_encoder.temporary_feature_cache(model) as encoder:
            metrics = self.evaluate(model, encoder, examples, options)
            return metrics | Retrieval(self.model_class).compute_training_metrics(model, encoder, examples, options)

    def evaluate_with_shuffled_baseline(
        self, model: ModelT, batch_encoder: BatchEncoder, examples: Sequence[Example], options: EvalOptions
    ) -> tuple[Metrics, Metrics]:
        """Adds the metrics of retrieval."""
        with batch_encoder.temporary_feature_cache(model) as encoder:
            own = super().evaluate_with_shuffled_baseline(model, encoder, examples, options)
            retrieval = Retrieval(self.model_class).evaluate_with_shuffled_baseline(model, encoder, examples, options)
        return own[0] | retrieval[0], own[1] | retrieval[1]


class MapPretraining(Pretraining[MapConfig, MapForPreTraining]):
    @torch.no_grad()
    def initialize_head(
        self, model: MapForPreTraining, batch_encoder: BatchEncoder, examples: Sequence[Example]
    ) -> None:
        if model.mlm_head is not None:
            model.mlm_head.decoder.weight.copy_(model.get_input_embeddings().weight)

    def build_target_encoder(
        self, config: MapConfig, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        if not config.mlm_weight:
            return encode_no_targets
        length = config.max_text_length if static_shapes else None
        return MlmTargetEncoder(TokenMasker(tokenizer, masking), static_text_length=length)

    def count_target_tokens(self, config: MapConfig, batch: Batch) -> int:
        return int(count_mlm_targets(batch, pseudo_masks=False).sum()) if config.mlm_weight else 0


class UniVLPretraining(Pretraining[UniVLConfig, UniVLForPreTraining]):
    """UniVL's MLM head is part of its base model, so there is no head to initialize."""

    def build_target_encoder(
        self, config: UniVLConfig, tokenizer: PreTrainedTokenizerBase, masking: MaskingOptions, static_shapes: bool
    ) -> TargetEncoder:
        if not config.mlm_weight:
            return encode_no_targets
        masker = TokenMasker(tokenizer, masking, masks_end_token=True)
        length = config.max_text_length if static_shapes else None
        return MlmTargetEncoder(masker, config.causal_share, config.pseudo_masks, length)

    def count_target_tokens(self, config: UniVLConfig, batch: Batch) -> int:
        return int(count_mlm_targets(batch, config.pseudo_masks).sum()) if config.mlm_weight else 0


def predict_matches(
    model: RetrievalPreTrainedModel, batch_encoder: BatchEncoder, examples: Sequence[Example], batch_size: int
) -> Tensor:
    """Scores each text with its own image and with a random one that it does not describe. Returns the correctness."""
    gallery, text_count = Gallery.from_examples(examples), len(examples)
    image_ids = compute_image_ids(Example((media_file,), "") for media_file in gallery.media_files)
    positive_pairs = CaptionIndex.from_examples(examples).find_positive_pairs(image_ids, compute_caption_ids(examples))
    candidates = np.random.default_rng(0).integers(len(image_ids), size=(text_count, MAX_NEGATIVE_SAMPLING_ATTEMPTS))
    is_negative = ~np.isin(candidates * text_count + np.arange(text_count)[:, None], positive_pairs)
    if not len(rows := np.flatnonzero(is_negative.any(1))):
        return torch.empty(0)
    negative_images, texts = torch.from_numpy(candidates[rows, is_negative[rows].argmax(1)]), torch.from_numpy(rows)
    pairs = torch.stack([torch.cat([negative_images, gallery.text_to_image_index[texts]]), texts.repeat(2)], dim=1)
    predictions = match_pairs(
        model.base_model,
        batch_encoder,
        gallery.media_files,
        gallery.texts,
        pairs,
        batch_size,
        lambda output: output.logits.argmax(-1),
    )
    return predictions == torch.arange(2).repeat_interleave(len(texts))


def predict_masked_tokens(
    model: RetrievalPreTrainedModel, batch_encoder: BatchEncoder, examples: Sequence[Example], batch_size: int
) -> Tensor:
    """Returns the correctness of each masked token. The masks depend only on the texts and their order."""
    masker, group = TokenMasker(batch_encoder.processor.tokenizer, MaskingOptions()), batch_encoder.process_group

    def predict_shard(rows: Tensor) -> Tensor:
        shard = [SeededExample(examples[row], row, seed=0) for row in rows.tolist()]
        shard.sort(key=lambda seeded_example: len(seeded_example.example.text))
        batch_encoder.cache_images(model, (seeded_example.example.media_file for seeded_example in shard))
        batch_encoder.cache_texts(model, [seeded_example.example.text for seeded_example in shard])
        correctness = [torch.empty(0, dtype=torch.bool)]
        for items in iterate_batches(shard, batch_size, "Masked tokens"):
            batch = batch_encoder.get_image_inputs([item.example.media_file for item in items])
            batch |= batch_encoder.get_text_inputs([item.example.text for item in items])
            batch |= masker(batch["input_ids"], get_example_seeds(items))
            if len(labels := batch["labels"][batch["labels"] != IGNORE_INDEX]):
                batch["pairs"] = torch.empty(0, 2, dtype=torch.long)  # No ITM.
                output = model(**batch_encoder.move_to_device(batch, model.device), return_loss=False)
                correctness.append(output.mlm_logits.argmax(-1).cpu() == labels)
        return torch.cat(correctness)

    shards, _ = group.map_indices(predict_shard, group.assign_ranks(example.media_file.digest for example in examples))
    return torch.cat(shards)
