"""Transformer building blocks, in BERT's post-norm arrangement."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_layers import GradientCheckpointingLayer

from .forward_options import get_attention_recorder
from .precision import Int8Linear

LAYER_NORM_EPS = 1e-12
MAX_SHORT_SEQUENCE_LENGTH = 64


class ConstantLinear(nn.Linear):
    """A linear layer whose output is initially the constant `value`."""

    def __init__(self, in_features: int, out_features: int, value: float = 0.0) -> None:
        self.value = value
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.bias, self.value)


class LearnedBias(nn.Module):
    """A learned tensor that is initialized to zero. Calling the module returns it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(shape))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self) -> Tensor:
        return self.bias


def select_attention_kernel(length: int, device: torch.device) -> AbstractContextManager[object]:
    """Selects the unfused kernel for short sequences on oneDNN, where it batches the heads and is faster."""
    if device.type != "cpu" or torch.compiler.is_compiling() or length > MAX_SHORT_SEQUENCE_LENGTH:
        return nullcontext()
    matmul = getattr(torch.backends.mkldnn, "matmul", None)  # Inference Endpoints run torch 2.6, which lacks it.
    return sdpa_kernel(SDPBackend.MATH) if matmul is not None and matmul.fp32_precision == "bf16" else nullcontext()


def build_padding_bias(attention_mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Converts an `attention_mask` (batch_size, keys) to a bias (batch_size, 1, 1, keys) on the attention scores."""
    if attention_mask is None:
        return None
    bias = torch.zeros(attention_mask.shape, dtype=dtype, device=attention_mask.device)
    return bias.masked_fill(attention_mask == 0, -torch.inf)[:, None, None]


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, name: str, layer_key: Hashable
) -> Tensor:
    """Computes scaled dot-product attention, and records its weights as output `name` if they were requested."""
    if (recorder := get_attention_recorder()) is None:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)
    scores = query @ key.mT * query.shape[-1] ** -0.5
    weights = (scores if bias is None else scores + bias).softmax(-1)
    recorder.add(name, layer_key, weights)
    return F.dropout(weights, dropout).to(value.dtype) @ value


class AttentionBase(nn.Module):
    """The four projections of multi-head attention. `output_name` is the output field that holds its weights."""

    def __init__(
        self, hidden_size: int, num_heads: int, dropout: float, output_name: str, context_size: int | None = None
    ) -> None:
        super().__init__()
        self.hidden_size, self.num_heads, self.head_dim = hidden_size, num_heads, hidden_size // num_heads
        self.dropout, self.output_name = dropout, output_name
        self.query = nn.Linear(hidden_size, hidden_size)
        # A key bias would shift a whole row of scores, which softmax cancels.
        self.key = nn.Linear(context_size or hidden_size, hidden_size, bias=False)
        self.value = nn.Linear(context_size or hidden_size, hidden_size)
        self.output = nn.Linear(hidden_size, hidden_size)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if get_attention_recorder() is not None:
            return compute_attention(query, key, value, bias, dropout, self.output_name, self)
        with select_attention_kernel(min(query.shape[2], key.shape[2]), query.device):
            return F.scaled_dot_product_attention(query, key, value, bias, dropout, scale=self.head_dim**-0.5)

    def split_heads(self, states: Tensor) -> Tensor:
        """(batch_size, length, hidden_size) -> (batch_size, num_heads, length, head_dim)."""
        return states.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)


class Attention(AttentionBase):
    """Multi-head attention from `hidden_states` (batch_size, queries, hidden_size) to `context`, or to themselves.

    Between a few tokens and hundreds of patches, most of the work is projecting the patches. Matrix products are
    associative, so on a CPU those projections are applied to the tokens instead, with the same result.
    """

    reorder = True

    def forward(self, hidden_states: Tensor, context: Tensor | None = None, key_mask: Tensor | None = None) -> Tensor:
        context = hidden_states if context is None else context
        if self.should_reorder(hidden_states, context):
            return self.attend_with_few_queries(hidden_states, context, build_padding_bias(key_mask, context.dtype))
        if self.should_reorder(context, hidden_states):
            return self.attend_with_few_keys(hidden_states, context, build_padding_bias(key_mask, context.dtype))
        query, key, value = map(self.split_heads, (self.query(hidden_states), self.key(context), self.value(context)))
        return self.merge_heads(self.attend(query, key, value, build_padding_bias(key_mask, query.dtype)))

    def should_reorder(self, short: Tensor, long: Tensor) -> bool:
        """Reordering saves the long side two projections, but makes every head as wide as the model."""
        if not self.reorder or torch.compiler.is_compiling() or short.device.type != "cpu":
            return False
        short_length, long_length, size = short.shape[1], long.shape[1], self.hidden_size
        return (
            short_length * (size + (self.num_heads - 1) * long_length) < 0.75 * long_length * size
            and get_attention_recorder() is None
            and all(map(is_plain_linear, (self.query, self.key, self.value, self.output)))
        )

    def attend_with_few_queries(self, hidden_states: Tensor, context: Tensor, bias: Tensor | None) -> Tensor:
        query = self.split_heads(self.query(hidden_states))
        query = torch.einsum("bhqd,hdw->bhqw", query, self.split_parameter(self.key.weight))
        attended = self.attend(query.flatten(1, 2)[:, None], context[:, None], context[:, None], bias)
        heads = torch.einsum("bhqw,hdw->bhqd", attended.reshape(query.shape), self.split_parameter(self.value.weight))
        return self.merge_heads(heads + self.split_parameter(self.value.bias)[:, None])

    def attend_with_few_keys(self, hidden_states: Tensor, context: Tensor, bias: Tensor | None) -> Tensor:
        key, value = self.split_heads(self.key(context)) * self.head_dim**-0.5, self.split_heads(self.value(context))
        offset = torch.einsum("bhkd,hd->bhk", key, self.split_parameter(self.query.bias))[..., None]
        key = torch.einsum("bhkd,hdw->bhkw", key, self.split_parameter(self.query.weight))
        value = torch.einsum("bhkd,hdw->bhkw", value, self.split_parameter(self.output.weight.T))
        if bias is not None:
            offset = offset + bias.mT
        scores = torch.baddbmm(offset.flatten(1, 2), key.flatten(1, 2), hidden_states.mT)  # (B, heads * keys, queries)
        weights = F.dropout(scores.unflatten(1, (self.num_heads, -1)).softmax(2), self.dropout, self.training)
        return torch.baddbmm(self.output.bias, weights.flatten(1, 2).mT, value.flatten(1, 2))

    def split_parameter(self, parameter: Tensor) -> Tensor:
        return parameter.unflatten(0, (self.num_heads, -1))

    def merge_heads(self, heads: Tensor) -> Tensor:
        return self.output(heads.transpose(1, 2).flatten(2))


def is_plain_linear(module: nn.Module) -> bool:
    """Whether `module` may be replaced by its weight and bias: no adapter, hook or offloading changes its call."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return type(module) in (nn.Linear, Int8Linear) and not any(hooks) and "forward" not in vars(module)


class FeedForward(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int, zero_init: bool = False) -> None:
        super().__init__()
        self.fc1 = nn.Linear(hidden_size, intermediate_size)
        self.fc2 = (ConstantLinear if zero_init else nn.Linear)(intermediate_size, hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        states = self.fc1(hidden_states)
        # This is the model's largest tensor. On a CPU, allocating a second one costs more than the GELU.
        in_place = not (states.requires_grad or torch.compiler.is_compiling() or self.fc1._forward_hooks)
        return self.fc2(torch.ops.aten.gelu_(states) if in_place else F.gelu(states))


class PostNorm(GradientCheckpointingLayer):
    """`LayerNorm(x + sublayer(x, ...))`. Activation checkpointing keeps only its inputs."""

    def __init__(self, sublayer: Any, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.sublayer = sublayer
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(hidden_size, eps=LAYER_NORM_EPS)

    def forward(self, hidden_states: Tensor, *inputs: object) -> Tensor:
        return self.norm(hidden_states + self.dropout(self.sublayer(hidden_states, *inputs)))


class MaskedLMHead(nn.Module):
    """Projects to the size of the word embeddings first, so that its decoder can share or copy them."""

    def __init__(self, hidden_size: int, embeddings: nn.Embedding) -> None:
        super().__init__()
        self.transform = nn.Linear(hidden_size, embeddings.embedding_dim)
        self.norm = nn.LayerNorm(embeddings.embedding_dim, eps=LAYER_NORM_EPS)
        self.decoder = nn.Linear(embeddings.embedding_dim, embeddings.num_embeddings)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.decoder(self.norm(F.gelu(self.transform(hidden_states))))
