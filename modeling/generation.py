"""Generation by appending `[MASK]` (UniVL 3.3) on Transformers' `generate`, and the teacher forcing that matches it."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from .calibration import CalibratedGenerationOutput, compute_sequence_confidence
from .compile_utils import allows_dynamic_shapes
from .configuration_base import GenerativeConfig
from .forward_options import recording
from .losses import IGNORE_INDEX, compute_token_losses, masked_lm_loss
from .outputs import LossCount, LossTerm, RecordedOutput
from .pair_sampling import resolve_pair_indices
from .pretrained import MapvlPreTrainedModel
from .text_inputs import (
    PackingIndex,
    build_packing_index,
    build_pseudo_masked_inputs,
    build_text_inputs,
    compute_position_ids,
    move_padding_left,
    select_targets,
)
from .text_transformer import VisualKeyValueCache
from .typed_bases import GenerationBase

# (num_prompts, 1): the prompts whose beam search has not ended, in this thread. `generate` passes that to no model.
IS_SEARCHING: ContextVar[Tensor | None] = ContextVar("is_searching", default=None)


class TextBatch(NamedTuple):
    """Texts as ids. Those that came as `inputs_embeds` have ids from `vocab_size` upward, into `extra_embeddings`."""

    input_ids: Tensor
    attention_mask: Tensor
    extra_embeddings: Tensor | None = None

    def select(self, indices: Tensor) -> "TextBatch":
        return TextBatch(self.input_ids[indices], self.attention_mask[indices], self.extra_embeddings)


@dataclass
class GenerationState:
    """What all steps of one `generate` call share. Each prompt is repeated for its beams or samples."""

    prompts: TextBatch
    visual_cache: VisualKeyValueCache
    cross_attentions: list[tuple[Tensor, ...]] = field(default_factory=list)


@dataclass
class DecodingStepOutput(RecordedOutput):
    logits: Tensor = None  # type: ignore[assignment]
    cache: Cache | None = None


class GenerativePreTrainedModel(MapvlPreTrainedModel, GenerationBase):
    """A model whose base model has `compute_token_logits`, `get_text_embeddings` and `mlm_head`.

    Each concrete class must also list `GenerationBase` as a direct base. Otherwise the Auto classes replace it by a
    subclass that they create at run time, which cannot be pickled.
    """

    config: GenerativeConfig

    @classmethod
    def can_generate(cls) -> bool:
        return True

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.get_text_embeddings().word_embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.base_model.get_text_embeddings().word_embeddings = embeddings

    def get_output_embeddings(self) -> nn.Linear:
        return self.base_model.mlm_head.decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        self.base_model.mlm_head.decoder = decoder

    def resolve_texts(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, inputs_embeds: Tensor | None
    ) -> TextBatch:
        if inputs_embeds is None:
            if input_ids is None:
                raise ValueError("pass input_ids or inputs_embeds")
            return TextBatch(input_ids, self.get_attention_mask(input_ids, attention_mask))
        if input_ids is not None:
            raise ValueError("pass input_ids or inputs_embeds, not both")
        embeddings = inputs_embeds.flatten(0, 1)
        ids = torch.arange(len(embeddings), device=embeddings.device).view(inputs_embeds.shape[:2])
        return TextBatch(
            ids + self.config.vocab_size, self.get_attention_mask(None, attention_mask, inputs_embeds), embeddings
        )

    def pair_with_texts(
        self,
        visual_states: Tensor,
        visual_index: Tensor | None,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
    ) -> tuple[Tensor, Tensor, TextBatch]:
        """Returns each example's index into `visual_states`, its index into the texts, and its text.

        Without a text, each example has `[CLS]` alone.
        """
        device = visual_states.device
        if input_ids is None and inputs_embeds is None:
            num_texts = 1 if visual_index is None else len(visual_index)
            input_ids = torch.full((num_texts, 1), self.config.bos_token_id, device=device)
        texts = self.resolve_texts(input_ids, attention_mask, inputs_embeds)
        visual_indices, text_indices = resolve_pair_indices(
            len(visual_states), len(texts.input_ids), visual_index, device
        )
        return visual_indices, text_indices, texts.select(text_indices)

    # Teacher forcing

    def compute_teacher_forced_logits(
        self, texts: TextBatch, targets: PackingIndex, visual_cache: VisualKeyValueCache, **layout: Tensor
    ) -> Tensor:
        """Returns the logits that decoding would give for each of `targets`, packed, from one pass.

        Args:
            targets: within the last columns of `texts`.
            layout: `position_ids` and `branch_ids` of `build_pseudo_masked_inputs`.
        """
        input_ids, attention_mask, extra_embeddings = texts
        inputs = build_pseudo_masked_inputs(
            input_ids,
            attention_mask.bool() & (input_ids != self.config.eos_token_id),  # No token attends to [SEP].
            targets,
            self.config.mask_token_id,
            allows_dynamic_shapes(input_ids, self.training),
            position_ids=layout.get("position_ids", compute_position_ids(attention_mask)),
            branch_ids=layout.get("branch_ids"),
            extra_embeddings=extra_embeddings,
        )
        return self.base_model.compute_token_logits(inputs, visual_cache)

    def compute_caption_logits(self, texts: TextBatch, visual_cache: VisualKeyValueCache) -> Tensor:
        """Returns (batch_size, length - 1, vocab_size), where step t predicts token t + 1. Padding gets zeros."""
        is_target = is_continuation(texts.attention_mask)[:, 1:]
        targets = build_packing_index(is_target, allows_dynamic_shapes(is_target, self.training))
        logits = targets.unpack(self.compute_teacher_forced_logits(texts, targets, visual_cache))
        return logits * is_target[..., None] if targets.indices is None else logits

    def compute_caption_loss(
        self,
        texts: TextBatch,
        visual_cache: VisualKeyValueCache,
        labels: Tensor,
        max_targets: int | None = None,
        masked_input_ids: Tensor | None = None,
    ) -> LossTerm:
        """Returns the mean loss on `labels`: by pseudo-masks, or by the `[MASK]` tokens of `masked_input_ids`."""
        dynamic = allows_dynamic_shapes(labels, self.training)
        labels = labels.masked_fill(~is_continuation(texts.attention_mask), IGNORE_INDEX)[:, 1:]
        targets = select_targets(labels, dynamic, max_targets)
        if masked_input_ids is None:
            logits = self.compute_teacher_forced_logits(texts, targets, visual_cache)
        else:
            inputs = build_text_inputs(masked_input_ids, texts.attention_mask, dynamic, True, targets, output_start=1)
            logits = self.base_model.compute_token_logits(inputs, visual_cache)
        return LossTerm(masked_lm_loss(logits, targets.pack(labels)), 1.0, LossCount.TOKENS)

    # Decoding

    def build_prompts(
        self, texts: TextBatch, num_new_tokens: int, template_ids: list[list[int]] | None = None
    ) -> TextBatch:
        """Returns `[CLS]` and each text inside the template, without `[SEP]` and padded on the left.

        A text is truncated so that the whole template and `num_new_tokens` more tokens fit in the model's positions.
        """
        config, (input_ids, attention_mask, extra_embeddings) = self.config, texts
        prefix, suffix = template_ids or ([], [])
        capacity = config.max_position_embeddings - 1 - len(prefix) - len(suffix)
        if num_new_tokens > capacity:
            raise ValueError(f"{num_new_tokens} new tokens do not fit; the model's positions leave room for {capacity}")
        is_kept = attention_mask.bool() & (input_ids != config.bos_token_id) & (input_ids != config.eos_token_id)
        if extra_embeddings is not None:  # The first and the last embedding are those of [CLS] and [SEP].
            counts = attention_mask.cumsum(1)
            is_kept = is_kept & (counts > 1) & (counts < counts[:, -1:])
        is_kept = is_kept & (is_kept.cumsum(1) <= capacity - num_new_tokens)
        start, end = (
            torch.tensor(ids, dtype=torch.long).to(input_ids.device, non_blocking=True).expand(len(input_ids), -1)
            for ids in ([config.bos_token_id, *prefix], suffix)
        )
        mask = F.pad(is_kept, (start.shape[1], end.shape[1]), value=True)
        ids, mask = move_padding_left(torch.cat([start, input_ids, end], dim=1), mask, config.pad_token_id)
        if allows_dynamic_shapes(ids, self.training):
            length = max(input_ids.shape[1], int(mask.sum(1).max()))
            ids, mask = ids[:, -length:], mask[:, -length:]
        return TextBatch(ids, mask, extra_embeddings)

    def get_generation_option(self, name: str, options: dict[str, Any], config: GenerationConfig | None) -> Any:
        """Returns the value of `name` that Transformers' `generate` will use."""
        values = (options.get(name), getattr(config, name, None), getattr(self.generation_config, name))
        return next((value for value in values if value is not None), None)

    def get_default_max_new_tokens(self) -> int:
        return min(self.config.max_text_length, self.config.max_position_embeddings // 2)

    def generate_from_prompts(
        self,
        texts: TextBatch,
        visual_cache: VisualKeyValueCache,
        generation_config: GenerationConfig | None,
        options: dict[str, Any],
        template_ids: list[list[int]] | None = None,
        mean_log_std: Tensor | None = None,
    ) -> Any:
        """Runs Transformers' `generate` on `build_prompts(texts)`.

        With a template or with `inputs_embeds`, the sequences hold only the new tokens. The option `output_confidence`
        makes the result a `CalibratedGenerationOutput`.
        """
        output_confidence = options.pop("output_confidence", False)
        options.pop("interpolate_pos_encoding", None)
        max_new_tokens, max_length, num_beams, length_penalty = (
            self.get_generation_option(name, options, generation_config)
            for name in ("max_new_tokens", "max_length", "num_beams", "length_penalty")
        )
        if max_new_tokens is None and max_length is None:
            max_new_tokens = self.get_default_max_new_tokens()
        elif max_new_tokens is None or (options.get("max_length") and not options.get("max_new_tokens")):
            max_new_tokens = max_length - (0 if template_ids else texts.input_ids.shape[1])
        options = options | {"max_new_tokens": max_new_tokens, "max_length": None}
        if options.get("do_sample") and generation_config is None:  # Beams are the default only without sampling.
            num_beams = options.setdefault("num_beams", 1)
        if template_ids and (num_beams or 1) > 1 and length_penalty is None:
            options["length_penalty"] = 0.0  # The answer is the likeliest sequence, whatever its length.

        prompts = self.build_prompts(texts, max_new_tokens, template_ids)
        state = GenerationState(prompts, visual_cache)
        IS_SEARCHING.set(None)
        input_ids = prompts.input_ids.masked_fill(prompts.input_ids >= self.config.vocab_size, self.config.pad_token_id)
        output = GenerationBase.generate(
            self, input_ids, generation_config, attention_mask=prompts.attention_mask, generation_state=state, **options
        )
        sequences = output if isinstance(output, Tensor) else output.sequences
        start = input_ids.shape[1] if template_ids or texts.extra_embeddings is not None else 0
        if output_confidence:
            return self.score_sequences(sequences, state, mean_log_std, start)
        if isinstance(output, Tensor):
            return sequences[:, start:]
        output.sequences = sequences[:, start:]
        if state.cross_attentions:  # Transformers collects them only for encoder-decoder models.
            output["cross_attentions"] = tuple(state.cross_attentions)
        return output

    def score_sequences(
        self, sequences: Tensor, state: GenerationState, mean_log_std: Tensor | None, start: int
    ) -> CalibratedGenerationOutput:
        """Scores finished `sequences` in a new pass, so that no search or sampling option distorts their likelihood."""
        prompt_ids, prompt_mask, extra_embeddings = state.prompts
        num_copies, new_ids = len(sequences) // len(prompt_ids), sequences[:, prompt_ids.shape[1] :]
        is_end = (new_ids == self.config.eos_token_id).long()
        is_generated = is_end.cumsum(1) - is_end == 0
        texts = TextBatch(
            torch.cat([prompt_ids.repeat_interleave(num_copies, dim=0), new_ids], dim=1),
            torch.cat([prompt_mask.bool().repeat_interleave(num_copies, dim=0), is_generated], dim=1),
            extra_embeddings,
        )
        targets = build_packing_index(is_generated, dynamic=True)
        logits = self.compute_teacher_forced_logits(texts, targets, state.visual_cache)
        token_log_probs = F.pad(-targets.unpack(compute_token_losses(logits, targets.pack(new_ids))), (1, 0))
        mean_log_std = None if mean_log_std is None else mean_log_std.repeat_interleave(num_copies)
        calibration = self.get_calibration("generation")
        return compute_sequence_confidence(
            sequences[:, start:], token_log_probs, is_generated, mean_log_std, calibration
        )

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        generation_state: GenerationState,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        flags = {name: bool(kwargs.get(name)) for name in ("output_hidden_states", "output_attentions")}
        return {
            "decoding_step": {"input_ids": input_ids, "attention_mask": mask, "cache": cache, "state": generation_state}
            | flags
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Routes `generate`'s calls to `decode_next_token`, so that each class keeps the `forward` of its task."""
        if "decoding_step" in kwargs:
            return self.decode_next_token(**kwargs["decoding_step"])
        return super().__call__(*args, **kwargs)

    def _check_early_stop_heuristic(self, *args: Any, **kwargs: Any) -> Tensor:
        IS_SEARCHING.set(is_searching := super()._check_early_stop_heuristic(*args, **kwargs))
        return is_searching

    def decode_next_token(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        cache: Cache | None,
        state: GenerationState,
        output_hidden_states: bool,
        output_attentions: bool,
    ) -> DecodingStepOutput:
        """Appends `[MASK]` to the tokens that the cache lacks, predicts it, and removes it from the cache again.

        A batch continues until its last search ends. The beams of ended searches count as padding, with zero logits.
        """
        prompt_ids, _, extra_embeddings = state.prompts
        num_copies = len(input_ids) // len(prompt_ids)
        if extra_embeddings is not None:
            input_ids = torch.cat([prompt_ids.repeat_interleave(num_copies, 0), input_ids[:, prompt_ids.shape[1] :]], 1)
        num_cached = 0 if cache is None else cache.get_seq_length()
        # A prompt's beams are equal in the first step, so one of them is computed.
        is_shared = cache is not None and not (num_cached or output_hidden_states or output_attentions)
        stride = num_copies if is_shared else 1
        input_ids = F.pad(input_ids[::stride, num_cached:], (0, 1), value=self.config.mask_token_id)
        mask = F.pad(attention_mask[::stride], (0, 1), value=1)
        if (is_searching := IS_SEARCHING.get()) is not None and is_searching.any():
            mask = mask * is_searching.repeat_interleave(num_copies // stride, dim=0)
        outputs = build_packing_index(mask[:, -1:].bool(), dynamic=True)
        inputs = build_text_inputs(input_ids, mask, True, True, outputs, input_ids.shape[1] - 1, extra_embeddings)
        with recording(output_hidden_states, output_attentions) as recorder:
            logits = outputs.unpack(self.base_model.compute_token_logits(inputs, state.visual_cache, cache))
        if cache is not None:
            cache.crop(-1)
        if cache is not None and stride > 1:
            cache.batch_repeat_interleave(stride)
            logits = logits.repeat_interleave(stride, dim=0)

        recorded = recorder.get_outputs()
        if output_attentions:
            state.cross_attentions.append(recorded["cross_attentions"])
        return DecodingStepOutput(
            logits=logits,
            cache=cache,
            hidden_states=recorded.get("text_hidden_states", ())[:-1] + recorded.get("hidden_states", ()) or None,
            attentions=recorded.get("text_attentions", ()) + recorded.get("attentions", ()) or None,
        )


def is_continuation(attention_mask: Tensor) -> Tensor:
    """Marks each row's tokens after its first, which are the ones that a captioner predicts."""
    return attention_mask.bool() & (compute_position_ids(attention_mask) > 0)
