"""The Probability Distribution Encoder (MAP paper, III-A and Fig. 3)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .gaussian import Gaussian, upcast_to_float32
from .layers import ConstantLinear, FeedForward, build_padding_bias, select_attention_kernel

# Table 8's alternatives to softmax. Each is divided by its row sum, and each gives a padded key no weight.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda scores: F.relu(scores).square(),
    "sigmoid": torch.sigmoid,
}
PDE_VARIANTS = ("softmax", *ACTIVATIONS, "mlp", "none")

# Just above the entropy floor of Eq. 10, which lies at -1.03 in each coordinate.
INITIAL_LOG_STD = -1.0
# Far outside what training reaches. Within it, distances and samples stay finite, also in fp16.
LOG_STD_RANGE = (-30.0, 5.0)

Positions = int | Tensor | None


class HeadAttention(nn.Module):
    """Eq. 1 up to the concatenation: each head attends within its own slice, with its own `W_qkv`."""

    def __init__(self, num_heads: int, head_dim: int, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.qkv = nn.Parameter(torch.empty(3, num_heads, head_dim, head_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.qkv, std=self.qkv.shape[-1] ** -0.5)

    def forward(self, slices: Tensor, attention_mask: Tensor | None, positions: Positions) -> Tensor:
        """(batch_size, length, num_heads, head_dim) -> (..., num_heads * head_dim) at `positions`."""
        queries = slices[:, positions, None] if isinstance(positions, int) else slices
        query = torch.einsum("bqhd,hde->bhqe", queries, self.qkv[0])
        key, value = (torch.einsum("bkhd,hde->bhke", slices, self.qkv[index]) for index in (1, 2))
        bias = build_padding_bias(attention_mask, query.dtype)

        if self.activation == "softmax":
            with select_attention_kernel(query.shape[2], query.device):
                heads = F.scaled_dot_product_attention(query, key, value, bias)
        else:
            scores = upcast_to_float32(query @ key.mT) * query.shape[-1] ** -0.5
            weights = ACTIVATIONS[self.activation](scores if bias is None else scores + bias)
            heads = (weights / weights.sum(-1, keepdim=True).clamp_min(1e-6)).to(value.dtype) @ value
        return select_positions(heads.transpose(1, 2).flatten(2), 0 if isinstance(positions, int) else positions)


class PdePath(nn.Module):
    """One of the two paths: attention across the sequence, `W_O`, then a feed-forward block across features."""

    def __init__(
        self, hidden_size: int, num_heads: int, intermediate_size: int, variant: str, initial_value: float
    ) -> None:
        super().__init__()
        self.attention = None if variant == "mlp" else HeadAttention(num_heads, hidden_size // (2 * num_heads), variant)
        self.output_projection = ConstantLinear(hidden_size // 2, hidden_size, initial_value)
        self.norm = nn.LayerNorm(hidden_size)
        self.feed_forward = FeedForward(hidden_size, intermediate_size, zero_init=True)

    def forward(
        self, slices: Tensor, attention_mask: Tensor | None, positions: Positions, residual: Tensor | float = 0.0
    ) -> Tensor:
        attended = slices.flatten(-2) if self.attention is None else self.attention(slices, attention_mask, positions)
        hidden_states = residual + self.output_projection(attended)
        return hidden_states + self.feed_forward(self.norm(hidden_states))


class ProbabilityDistributionEncoder(nn.Module):
    """Turns each token's hidden state into a Gaussian. Until it is trained, the mean equals the input.

    Args:
        hidden_size: D, a multiple of `2 * num_heads`.
        num_heads: k.
        variant: a row of Table 8 (`softmax`, `relu`, `relu2`, `sigmoid`, `mlp`), or `none` for points (Table 7).
        intermediate_size: of the feed-forward blocks, by default 4 D.

    Example:
        >>> pde = ProbabilityDistributionEncoder(hidden_size=768)
        >>> pde(torch.randn(2, 10, 768)).std.shape
        torch.Size([2, 10, 768])
    """

    def __init__(
        self, hidden_size: int, num_heads: int = 6, variant: str = "softmax", intermediate_size: int | None = None
    ) -> None:
        super().__init__()
        if variant not in PDE_VARIANTS:
            raise ValueError(f"unknown PDE variant {variant!r}; choose from {', '.join(PDE_VARIANTS)}")
        self.variant, self.num_heads = variant, num_heads
        if variant == "none":
            return
        if hidden_size % (2 * num_heads):
            raise ValueError(f"hidden_size={hidden_size} must be a multiple of {2 * num_heads} (twice num_heads)")
        intermediate_size = intermediate_size or 4 * hidden_size
        self.input_projection = nn.Sequential(nn.Linear(hidden_size, hidden_size), nn.GELU(), nn.LayerNorm(hidden_size))
        self.mean_path = PdePath(hidden_size, num_heads, intermediate_size, variant, 0.0)
        self.log_std_path = PdePath(hidden_size, num_heads, intermediate_size, variant, INITIAL_LOG_STD)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, positions: Positions = None
    ) -> Gaussian:
        """Computes the Gaussians of the tokens at `positions`.

        Args:
            hidden_states: (batch_size, length, hidden_size).
            attention_mask: (batch_size, length), 0 for padding.
            positions: `None` for all tokens; an `int` for that token of each row; a boolean mask (batch_size, length);
                or indices into the flattened batch.

        Returns:
            Gaussians (batch_size, length, hidden_size) for all tokens, and otherwise (selected, hidden_size).
        """
        selected = select_positions(hidden_states, positions)
        if self.variant == "none":
            return Gaussian(selected, torch.full_like(selected, -torch.inf))
        projected = self.input_projection(selected if self.variant == "mlp" else hidden_states)
        mean_half, log_std_half = projected.unflatten(-1, (self.num_heads, 2, -1)).unbind(-2)
        return Gaussian(
            mean=self.mean_path(mean_half, attention_mask, positions, residual=selected),
            log_std=clamp_straight_through(self.log_std_path(log_std_half, attention_mask, positions), *LOG_STD_RANGE),
        )


def clamp_straight_through(values: Tensor, minimum: float, maximum: float) -> Tensor:
    """Clamps `values` but passes the gradient unchanged, so that a loss can bring an extreme value back."""
    clamped = values.detach().clamp(minimum, maximum)
    return clamped + (values - values.detach()) if values.requires_grad else clamped


def select_positions(states: Tensor, positions: Positions) -> Tensor:
    if positions is None:
        return states
    if isinstance(positions, int):
        return states[:, positions]
    return states[positions] if positions.dtype == torch.bool else states.flatten(0, 1).index_select(0, positions)
