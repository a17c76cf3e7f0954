"""The layout of a batch of texts for the text transformer: each token's position, and the tokens it attends to."""

from typing import NamedTuple

import torch
from torch import Tensor

from .compile_utils import select_indices, select_rows
from .losses import IGNORE_INDEX


class PackingIndex(NamedTuple):
    """Maps a padded batch to a flat list of tokens and back. Only attention needs the padded form.

    With static shapes, the list may also hold entries outside `token_mask`. Their values are meaningless.
    """

    token_mask: Tensor  # (batch_size, length)
    indices: Tensor | None  # into the flattened batch, or `None` for all entries

    def pack(self, padded: Tensor) -> Tensor:
        """(batch_size, length, ...) -> (tokens, ...)."""
        return select_rows(padded.flatten(0, 1), self.indices)

    def unpack(self, packed: Tensor) -> Tensor:
        """(tokens, ...) -> (batch_size, length, ...), with zeros in the entries that were not packed."""
        if self.indices is not None:
            packed = packed.new_zeros(self.token_mask.numel(), *packed.shape[1:]).index_copy_(0, self.indices, packed)
        return packed.unflatten(0, self.token_mask.shape)


def build_packing_index(token_mask: Tensor, dynamic: bool, limit: int | None = None) -> PackingIndex:
    """Packs the true entries of `token_mask`. `dynamic` and `limit` are those of `select_indices`."""
    return PackingIndex(token_mask, select_indices(token_mask.flatten(), dynamic, limit))


def select_targets(labels: Tensor, dynamic: bool, max_targets: int | None = None) -> PackingIndex:
    """Packs the entries of `labels` (batch_size, length) that are not `IGNORE_INDEX`."""
    return build_packing_index(labels != IGNORE_INDEX, dynamic, max_targets)


class PackedTextInputs(NamedTuple):
    """The input of the text transformer.

    Attributes:
        input_ids, position_ids: (batch_size, length).
        tokens: the tokens that are computed.
        attention_bias: (batch_size, 1, length, cached + length), added to the attention scores.
        outputs: the tokens whose final state is used, within the columns from `output_start`. The last layer computes
            no others.
        extra_embeddings: (N, hidden_size), the word embeddings of the ids from `vocab_size` upward.
    """

    input_ids: Tensor
    position_ids: Tensor
    tokens: PackingIndex
    attention_bias: Tensor
    outputs: PackingIndex
    output_start: int = 0
    extra_embeddings: Tensor | None = None

    @property
    def output_columns(self) -> slice:
        return slice(self.output_start, self.output_start + self.outputs.token_mask.shape[1])

    def select_outputs(self, hidden_states: Tensor) -> Tensor:
        """Packed states of `tokens` -> packed states of `outputs`."""
        return self.outputs.pack(self.tokens.unpack(hidden_states)[:, self.output_columns])


def compute_position_ids(attention_mask: Tensor) -> Tensor:
    """Numbers each row's tokens from 0. Padding takes no position, wherever it is."""
    return (attention_mask.long().cumsum(1) - 1).clamp_min(0)


def build_attention_bias(attention_mask: Tensor) -> Tensor:
    """Converts a boolean mask (batch_size, queries, keys) to a bias (batch_size, 1, queries, keys) of 0 and -inf.

    The last keys are the queries. Each query attends to itself, so that no row is fully masked.
    """
    keys = torch.arange(attention_mask.shape[2], device=attention_mask.device)
    is_self = keys[-attention_mask.shape[1] :, None] == keys
    return torch.where(attention_mask | is_self, 0.0, -torch.inf)[:, None]


def build_text_inputs(
    input_ids: Tensor,
    attention_mask: Tensor,
    dynamic: bool = True,
    is_causal: Tensor | bool = False,
    outputs: PackingIndex | None = None,
    output_start: int = 0,
    extra_embeddings: Tensor | None = None,
) -> PackedTextInputs:
    """Lays out texts under the bidirectional or the causal mask.

    Args:
        attention_mask: (batch_size, cached + length). It also covers earlier tokens whose keys and values are cached.
        dynamic: whether to skip padding, which makes shapes depend on the mask's values.
        is_causal: for all rows, or (batch_size,) for each.
        outputs, output_start, extra_embeddings: see `PackedTextInputs`. By default every token is an output.
    """
    length, mask, key_positions = input_ids.shape[1], attention_mask.bool(), compute_position_ids(attention_mask)
    position_ids = key_positions[:, -length:]
    bias = build_attention_bias(mask[:, None] & build_order_mask(position_ids, key_positions, is_causal))
    tokens = build_packing_index(mask[:, -length:], dynamic)
    outputs = tokens if outputs is None else outputs
    return PackedTextInputs(input_ids, position_ids, tokens, bias, outputs, output_start, extra_embeddings)


def build_order_mask(query_positions: Tensor, key_positions: Tensor, is_causal: Tensor | bool) -> Tensor:
    """Returns (batch_size, queries, keys): the earlier keys in a causal row, and all keys in any other."""
    is_earlier = key_positions[:, None] < query_positions[..., None]
    if isinstance(is_causal, Tensor):
        return is_earlier | ~is_causal[:, None, None]
    return is_earlier if is_causal else torch.ones_like(is_earlier)


def build_pseudo_masked_inputs(
    input_ids: Tensor,
    attention_mask: Tensor,
    targets: PackingIndex,
    mask_token_id: int,
    dynamic: bool = True,
    is_causal: Tensor | bool = True,
    position_ids: Tensor | None = None,
    branch_ids: Tensor | None = None,
    extra_embeddings: Tensor | None = None,
) -> PackedTextInputs:
    """Appends a `[MASK]` for each target token, which has its position and attends to the true tokens before it.

    These are UniLMv2's pseudo-masks. Each computes what an appended `[MASK]` would in decoding, so one pass predicts
    a whole text. They are the result's outputs.

    Args:
        targets: the tokens to predict, within the last columns of `input_ids`.
        branch_ids: (length,), which lets several continuations share a prefix. A token attends to branch 0 and its own.
    """
    length, num_queries = input_ids.shape[1], targets.token_mask.shape[1]
    position_ids = compute_position_ids(attention_mask) if position_ids is None else position_ids
    position_ids = torch.cat([position_ids, position_ids[:, length - num_queries :]], dim=1)
    input_ids = torch.cat([input_ids, input_ids.new_full(targets.token_mask.shape, mask_token_id)], dim=1)
    token_mask = torch.cat([attention_mask.bool(), targets.token_mask], dim=1)
    key_mask = torch.cat([attention_mask.bool(), torch.zeros_like(targets.token_mask)], dim=1)

    allowed = key_mask[:, None] & build_order_mask(position_ids, position_ids, is_causal)
    if branch_ids is not None:
        branch_ids = torch.cat([branch_ids, branch_ids[length - num_queries :]])
        allowed = allowed & ((branch_ids == 0) | (branch_ids == branch_ids[:, None]))
    tokens = build_packing_index(token_mask, dynamic)
    return PackedTextInputs(
        input_ids, position_ids, tokens, build_attention_bias(allowed), targets, length, extra_embeddings
    )


def move_padding_left(input_ids: Tensor, attention_mask: Tensor, pad_token_id: int) -> tuple[Tensor, Tensor]:
    """Moves each row's tokens to its end, where generation continues. Returns the ids and their mask."""
    order = attention_mask.to(torch.uint8).argsort(dim=1, stable=True)
    input_ids = input_ids.masked_fill(attention_mask == 0, pad_token_id)
    return input_ids.gather(1, order), attention_mask.long().gather(1, order)
