"""BERT's embeddings and layers, with what decoding needs: any mask, and cached keys and values of text and image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .compile_utils import allows_dynamic_shapes, select_rows
from .configuration_base import GenerativeConfig
from .forward_options import get_attention_recorder, get_recorder, record_hidden_states
from .layers import LAYER_NORM_EPS, AttentionBase, FeedForward, PostNorm
from .text_inputs import PackedTextInputs, PackingIndex

KeysAndValues = tuple[Tensor, Tensor]  # each (batch_size, num_heads, keys, head_dim)

# Queries that are grouped by image are padded to the largest group. Beyond this factor, keys and values are copied.
MAX_QUERY_PADDING_FACTOR = 8


@dataclass(frozen=True)
class VisualKeyValueCache:
    """Each layer's keys and values of the visual tokens. It is not a tensor, so `generate` does not copy it per beam.

    With fewer rows than there are texts, each row serves an equally long run of consecutive texts.

    Attributes:
        row_indices: if set, the cache acts as these rows of `layers`, which were not copied. See `share_rows`.
    """

    layers: Sequence[KeysAndValues]
    row_indices: Tensor | None = None

    def select(self, indices: Tensor | None, dynamic: bool = True) -> "VisualKeyValueCache":
        """Returns the cache for texts whose images are the rows `indices`."""
        num_rows = len(self.layers[0][0])
        if indices is None or num_rows == 1:
            return self
        if self.row_indices is not None:
            return VisualKeyValueCache(self.layers).share_rows(self.row_indices[indices], dynamic)
        if dynamic and torch.equal(indices, torch.arange(num_rows, device=indices.device)):
            return self
        return VisualKeyValueCache(
            [(key.index_select(0, indices), value.index_select(0, indices)) for key, value in self.layers]
        )

    def share_rows(self, indices: Tensor | None, dynamic: bool) -> "VisualKeyValueCache":
        """Like `select`, for layers with cross-attention. With `dynamic` shapes, a repeated row is not copied."""
        num_rows = len(self.layers[0][0])
        if indices is None or not dynamic or not 1 < num_rows < len(indices):
            return self.select(indices, dynamic)
        if num_rows * int(indices.bincount().max()) > MAX_QUERY_PADDING_FACTOR * len(indices):
            return self.select(indices, dynamic)
        return replace(self, row_indices=indices)

    def group_queries(self, packing: PackingIndex) -> PackingIndex:
        """Returns the padded layout in which the tokens of `packing` line up with the rows of `layers`."""
        if self.row_indices is None:
            return packing
        num_texts, length = packing.token_mask.shape
        text_rows = self.row_indices.repeat_interleave(num_texts // len(self.row_indices))
        token_rows = packing.pack(text_rows[:, None].expand(-1, length))
        counts = token_rows.bincount(minlength=len(self.layers[0][0]))
        token_mask = torch.arange(max(1, int(counts.max())), device=counts.device) < counts[:, None]
        return PackingIndex(token_mask, token_mask.flatten().nonzero()[token_rows.argsort(stable=True).argsort(), 0])


class PackedAttention(AttentionBase):
    """Attention from packed tokens to keys and values that are already projected."""

    def project_keys_and_values(self, context: Tensor, packing: PackingIndex | None = None) -> KeysAndValues:
        """Projects `context` (batch_size, keys, size), or packed tokens that come with their `packing`."""
        key, value = self.key(context), self.value(context)
        if packing is None:
            return self.split_heads(key).contiguous(), self.split_heads(value).contiguous()
        return self.split_heads(packing.unpack(key)), self.split_heads(packing.unpack(value))

    def forward(
        self, hidden_states: Tensor, packing: PackingIndex, context: KeysAndValues, bias: Tensor | None = None
    ) -> Tensor:
        key, value = context
        query = packing.unpack(self.query(hidden_states))
        # The texts that share a row of keys, such as the beams of one image, form one long row of queries.
        grouped_query = self.split_heads(query.view(len(key), -1, query.shape[-1]))
        heads = self.attend(grouped_query, key, value, None if bias is None else bias.to(query.dtype))
        return self.output(packing.pack(heads.transpose(1, 2).reshape(query.shape)))


def prepend_visual_keys(visual: KeysAndValues, texts: KeysAndValues, bias: Tensor) -> tuple[KeysAndValues, Tensor]:
    """Follows each row of `visual` by all the texts that it serves. A text attends to that row and to itself."""
    num_rows = len(visual[0])
    key, value = (
        torch.cat([shared, own.unflatten(0, (num_rows, -1)).transpose(1, 2).flatten(2, 3)], dim=2)
        for shared, own in zip(visual, texts, strict=True)
    )
    is_same_text = torch.eye(len(bias) // num_rows, dtype=torch.bool, device=bias.device)[:, None, :, None]
    blocks = torch.where(is_same_text, bias[:, 0].unflatten(0, (num_rows, -1))[:, :, :, None], -torch.inf)
    return (key, value), F.pad(blocks.flatten(3).flatten(1, 2)[:, None], (visual[0].shape[2], 0))


class TextLayer(nn.Module):
    """Self-attention, cross-attention if it has an `image_hidden_size`, and a feed-forward block (UniVL 2.2, 2.3).

    A layer without cross-attention attends to visual tokens in its self-attention, as SwinBERT does.

    Args:
        layer_index: its index in the generation cache.
        output_name: the output field that holds its self-attention weights.
        image_hidden_size: of the states that cross-attention takes as input.
    """

    def __init__(
        self, config: GenerativeConfig, layer_index: int, output_name: str, image_hidden_size: int | None = None
    ) -> None:
        super().__init__()
        size, num_heads, dropout = config.hidden_size, config.num_attention_heads, config.dropout
        self.layer_index = layer_index
        self.self_attention = PostNorm(PackedAttention(size, num_heads, dropout, output_name), size, dropout)
        self.cross_attention = None
        if image_hidden_size is not None:
            attention = PackedAttention(size, num_heads, dropout, "cross_attentions", image_hidden_size)
            self.cross_attention = PostNorm(attention, size, dropout)
        self.feed_forward = PostNorm(FeedForward(size, config.intermediate_size), size, dropout)

    def project_visual_states(self, states: Tensor) -> KeysAndValues:
        """Returns this layer's keys and values of the visual `states` (batch_size, tokens, size)."""
        return (self.cross_attention or self.self_attention).sublayer.project_keys_and_values(states)

    def forward(
        self,
        hidden_states: Tensor,
        inputs: PackedTextInputs,
        cache: Cache | None = None,
        visual: KeysAndValues | None = None,
        outputs_only: bool = False,
        visual_queries: PackingIndex | None = None,
    ) -> Tensor:
        """Packed states (tokens, hidden_size) in and out. With `outputs_only`, those of `inputs.outputs` come out.

        Args:
            visual: without it, cross-attention is skipped.
            visual_queries: the padded layout of cross-attention's queries. By default it has a row for each text.
        """
        packing, bias = inputs.tokens, inputs.attention_bias
        context = self.self_attention.sublayer.project_keys_and_values(hidden_states, packing)
        if cache is not None:
            context = cache.update(*context, self.layer_index)
        if outputs_only:
            hidden_states, packing = inputs.select_outputs(hidden_states), inputs.outputs
            bias = bias[:, :, inputs.output_columns]
        if visual is not None and self.cross_attention is None:
            context, bias = prepend_visual_keys(visual, context, bias)
        hidden_states = self.self_attention(hidden_states, packing, context, bias)
        if visual is not None and self.cross_attention is not None:
            hidden_states = self.cross_attention(hidden_states, visual_queries or packing, visual)
        return self.feed_forward(hidden_states)


def run_text_layers(
    layers: nn.ModuleList,
    hidden_states: Tensor,
    inputs: PackedTextInputs,
    cache: Cache | None = None,
    visual_cache: VisualKeyValueCache | None = None,
) -> Tensor:
    """Runs a stack of `TextLayer`s on packed states. With a `visual_cache` it returns those of `inputs.outputs`."""
    if get_recorder() is not None:
        return run_and_record_text_layers(layers, hidden_states, inputs, cache, visual_cache)
    if visual_cache is None:
        for layer in layers:
            hidden_states = layer(hidden_states, inputs, cache)
        return hidden_states
    token_queries, output_queries = (visual_cache.group_queries(packing) for packing in (inputs.tokens, inputs.outputs))
    for index, layer in enumerate(layers):
        is_last = index == len(layers) - 1
        queries = output_queries if is_last else token_queries
        hidden_states = layer(hidden_states, inputs, cache, visual_cache.layers[index], is_last, queries)
    return hidden_states


def run_and_record_text_layers(
    layers: nn.ModuleList,
    hidden_states: Tensor,
    inputs: PackedTextInputs,
    cache: Cache | None,
    visual_cache: VisualKeyValueCache | None,
) -> Tensor:
    """Computes every token in every layer, with a row of visual keys for each text, so that outputs are complete."""
    name = "text_hidden_states" if visual_cache is None else "hidden_states"
    record_hidden_states(name, 0, inputs.tokens.unpack(hidden_states))
    for index, layer in enumerate(layers):
        visual = None
        if visual_cache is not None:
            key, value = (select_rows(rows, visual_cache.row_indices) for rows in visual_cache.layers[index])
            visual = tuple(rows.repeat_interleave(len(inputs.input_ids) // len(key), dim=0) for rows in (key, value))
        hidden_states = layer(hidden_states, inputs, cache, visual)
        record_hidden_states(name, index + 1, inputs.tokens.unpack(hidden_states))
        if visual is not None and layer.cross_attention is None and (recorder := get_attention_recorder()):
            recorder.split_keys("attentions", "cross_attentions", num_keys=key.shape[2])
    return hidden_states if visual_cache is None else inputs.select_outputs(hidden_states)


class TextEmbeddings(nn.Module):
    """BERT's embeddings. That of its first token type is constant, so `position_embeddings` includes it."""

    def __init__(self, config: GenerativeConfig) -> None:
        super().__init__()
        self.config = config
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, eps=LAYER_NORM_EPS)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, inputs: PackedTextInputs, offsets: Tensor | float = 0.0) -> Tensor:
        """Returns packed embeddings. `offsets` is added to the word embeddings."""
        input_ids, position_ids = inputs.tokens.pack(inputs.input_ids), inputs.tokens.pack(inputs.position_ids)
        self.check_length(position_ids, inputs.attention_bias.shape[-1])
        if inputs.extra_embeddings is None:
            embeddings = self.word_embeddings(input_ids)
        else:
            extra_indices = input_ids - self.config.vocab_size
            embeddings = self.word_embeddings(input_ids.masked_fill(extra_indices >= 0, 0))
            extra = inputs.extra_embeddings[extra_indices.clamp_min(0)]
            embeddings = torch.where(extra_indices[:, None] >= 0, extra, embeddings)
        return self.dropout(self.norm(embeddings + offsets + self.position_embeddings(position_ids)))

    def check_length(self, position_ids: Tensor, num_keys: int) -> None:
        limit = self.config.max_position_embeddings
        if not allows_dynamic_shapes(position_ids, self.training) or num_keys <= limit:
            return
        if (length := int(position_ids.max()) + 1) > limit:
            raise ValueError(f"a text has {length} tokens, but the model has {limit} positions")
