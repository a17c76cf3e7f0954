"""The pre-training and retrieval objectives that MAP and UniVL share."""

from typing import Any

import torch
from torch import Tensor

from .compile_utils import allows_dynamic_shapes, select_indices
from .forward_options import with_forward_options
from .losses import IGNORE_INDEX, compute_reranking_losses
from .outputs import LossTerms, PreTrainingOutput, RetrievalOutput
from .pair_sampling import build_itm_pairs, sample_negative_captions
from .retrieval import EncodedBatch, RetrievalPreTrainedModel, build_retrieval_output


class ForPreTraining(RetrievalPreTrainedModel):
    """Pre-training by a contrastive loss, image-text matching (ITM) and masked language modeling (MLM)."""

    _auto_class = "AutoModelForPreTraining"
    task_name = "pretraining"

    @property
    def has_contrastive_loss(self) -> bool:
        return bool(self.config.contrastive_weight) and self.is_component_available("contrastive")

    @property
    def has_itm_loss(self) -> bool:
        return bool(self.config.itm_weight) and self.is_component_available("matching")

    def get_trainable_components(self) -> list[str]:
        config = self.config
        weights = {
            "contrastive": config.contrastive_weight,
            "matching": config.itm_weight,
            "masked_words": config.mlm_weight,
        }
        return [component for component, weight in weights.items() if weight]

    @with_forward_options
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        pairs: Tensor | None = None,
        positive_pair_mask: Tensor | None = None,
        example_seeds: Tensor | None = None,
        labels: Tensor | None = None,
        masked_input_ids: Tensor | None = None,
        is_causal: Tensor | None = None,
        max_masked_texts: int | None = None,
        max_targets: int | None = None,
        return_loss: bool = True,
    ) -> PreTrainingOutput:
        """Computes each loss whose weight is not 0, on a batch in which image i belongs with text i.

        Args:
            pairs: (pairs, 2), the image and text indices that ITM scores. By default each image is scored with its
                own text and with one that does not describe it, and `itm_logits` holds the former.
            positive_pair_mask: (images, texts), true where the text describes the image. By default it follows from
                the equal images and the equal texts in the batch.
            example_seeds: (batch_size,), from which MAP's noise is generated.
            labels: (batch_size, length), the masked tokens and -100 elsewhere. Without them there is no MLM loss.
            masked_input_ids: the texts for MLM. Without them, `input_ids` are taken to be masked already.
            is_causal: (batch_size,), for UniVL: the texts whose MLM uses the causal mask.
            max_masked_texts, max_targets: upper bounds on the number of texts and of tokens that MLM predicts. With
                them a compiled model or one on a GPU skips the rest, without reading `labels` on the host.

        Example:
            >>> model(**processor(images=images, text=captions, return_tensors="pt")).loss.backward()
        """
        mlm_inputs = (masked_input_ids, labels, is_causal, max_masked_texts, max_targets)
        batch = self.encode_batch(
            input_ids, pixel_values, attention_mask, image_states, text_states, inputs_embeds, *mlm_inputs
        )
        if positive_pair_mask is None:
            images = pixel_values if image_states is None else image_states
            positive_pair_mask = self.resolve_positive_pair_mask(batch, images, input_ids, attention_mask)

        logits = None
        terms: LossTerms = {}
        if self.has_contrastive_loss:
            logits, terms = self.compute_contrastive_losses(self.get_contrastive_embeds(batch), positive_pair_mask)
        itm_pairs = build_itm_pairs(positive_pair_mask, self.training) if pairs is None else pairs
        fusion_terms, outputs = self.compute_fusion_losses(batch, itm_pairs, positive_pair_mask, example_seeds)
        if pairs is None and "itm_logits" in outputs:
            outputs["itm_logits"] = outputs["itm_logits"][: len(batch.image)]
        omitted = ("masked_words", "generation") if labels is None else ()
        losses = self.reduce_losses(terms | fusion_terms, omitted) if return_loss else {}
        return PreTrainingOutput(logits_per_image=logits, **outputs, **losses)  # type: ignore[arg-type]

    def encode_batch(self, *args: Any, **kwargs: Any) -> EncodedBatch:
        """Runs both towers. Each model extends it by `forward`'s MLM arguments."""
        return super().encode_batch(*args, **kwargs)

    def select_masked_texts(self, labels: Tensor, max_masked_texts: int | None) -> Tensor | None:
        """Returns row indices that include every text with a label, or `None` if MLM has nothing to compute."""
        if not self.config.mlm_weight:
            return None
        dynamic = allows_dynamic_shapes(labels, self.training)
        indices = select_indices((labels != IGNORE_INDEX).any(1), dynamic, max_masked_texts)
        if indices is None:
            return torch.arange(len(labels), device=labels.device)
        return indices if len(indices) else None


class ForRetrieval(RetrievalPreTrainedModel):
    """Fine-tunes the shortlist and the reranker together. It adds no weights to the base model."""

    _auto_class = "AutoModelForZeroShotImageClassification"
    task_name = "retrieval"

    def get_trainable_components(self) -> list[str]:
        return ["contrastive", "matching"] if self.config.contrastive_weight else ["matching"]

    @with_forward_options
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        text_states: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pairs: Tensor | None = None,
        positive_pair_mask: Tensor | None = None,
        example_seeds: Tensor | None = None,
        return_loss: bool = True,
    ) -> RetrievalOutput:
        """Scores every image against every text, and computes the losses if there is one text for each image.

        In evaluation mode fusion runs only on given `pairs`, so the loss is otherwise that of the shortlist alone.

        Args:
            pairs: (images, candidates, 2), as `sample_negative_captions` returns them. In training mode they are
                sampled by default.
            positive_pair_mask: (images, texts), true where the text describes the image. By default it follows from
                the equal images and the equal texts in the batch.
            example_seeds: (texts,), from which the negatives and MAP's noise are generated.
        """
        config = self.config
        batch = self.encode_batch(input_ids, pixel_values, attention_mask, image_states, text_states, inputs_embeds)
        embeds = self.get_contrastive_embeds(batch)
        if not return_loss or len(batch.image) != len(batch.text):
            return build_retrieval_output(self.base_model.compute_similarity(*embeds[:2]), embeds)

        if positive_pair_mask is None:
            images = pixel_values if image_states is None else image_states
            positive_pair_mask = self.resolve_positive_pair_mask(batch, images, input_ids, attention_mask)
        logits, terms = self.compute_contrastive_losses(embeds, positive_pair_mask)
        if pairs is None and self.training:
            pairs = sample_negative_captions(
                logits, positive_pair_mask, config.num_negatives, config.negative_hardness, example_seeds
            )
        if pairs is not None:
            terms = terms | self.compute_fusion_losses(batch, pairs, positive_pair_mask, example_seeds)[0]
        return build_retrieval_output(logits, embeds, **self.reduce_losses(terms))

    def compute_fusion_losses(
        self, batch: EncodedBatch, pairs: Tensor, positive_pair_mask: Tensor, example_seeds: Tensor | None = None
    ) -> tuple[LossTerms, dict[str, Tensor]]:
        if len(pairs) == 0 or pairs.shape[1] < 2:
            return {}, {}
        output, gaussians = self.base_model.score_pairs(
            batch, pairs, None if example_seeds is None else example_seeds[pairs]
        )
        terms = compute_reranking_losses(output, pairs, positive_pair_mask, self.config.itm_weight)
        return terms | self.regularize_pair_gaussians(gaussians), {}
