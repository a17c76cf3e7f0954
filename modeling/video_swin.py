"""Video Swin (Liu et al., CVPR 2022): attention within 3-D windows, which every second block shifts by half."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_swinpde import SwinPDEConfig
from .forward_options import record_hidden_states
from .layers import FeedForward, compute_attention


def pad_to_multiples(grid: Tensor, sizes: Sequence[int]) -> Tensor:
    """Appends zeros to the time, height and width of `grid` (batch_size, time, height, width, channels)."""
    time, height, width = (-length % size for length, size in zip(grid.shape[1:4], sizes, strict=True))
    return F.pad(grid, (0, 0, 0, width, 0, height, 0, time)) if time or height or width else grid


def partition_windows(grid: Tensor, window_size: Sequence[int]) -> Tensor:
    """(batch_size, time, height, width, channels) -> (batch_size * windows, tokens per window, channels)."""
    for axis in (3, 2, 1):
        grid = grid.unflatten(axis, (-1, window_size[axis - 1]))
    return grid.permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(-1, math.prod(window_size), grid.shape[-1])


def merge_windows(windows: Tensor, window_size: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The inverse of `partition_windows`, for a grid of `shape`."""
    counts = [length // size for length, size in zip(shape[1:4], window_size, strict=True)]
    return windows.reshape(-1, *counts, *window_size, shape[-1]).permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(shape)


class Segment(NamedTuple):
    """`length` tokens of an axis, in windows of `window_size` that begin at `offset` within a full window."""

    length: int
    offset: int
    window_size: int


def split_axis(length: int, window_size: int, shift: int) -> list[Segment]:
    """Splits an axis into segments of equally sized windows.

    The original rolls the grid, and masks the two ends from each other in the window that they then share. Here each
    end is a short window of its own, which gives the same result with less than half the products.
    """
    if not shift:
        return [Segment(length, 0, window_size)]
    rest = window_size - shift
    return [Segment(shift, rest, shift), Segment(length - window_size, 0, window_size), Segment(rest, 0, rest)]


class WindowAttention(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int, window_size: Sequence[int], is_shifted: bool) -> None:
        super().__init__()
        self.num_heads, self.window_size, self.is_shifted = num_heads, window_size, is_shifted
        self.num_relative_positions = math.prod(2 * size - 1 for size in window_size)
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size)
        self.proj = nn.Linear(hidden_size, hidden_size)
        self.relative_position_bias_table = nn.Embedding(self.num_relative_positions, num_heads)

    def forward(self, grid: Tensor) -> Tensor:
        """(batch_size, time, height, width, channels) in and out. An axis that fits in one window is not shifted."""
        axes = list(zip(grid.shape[1:4], self.window_size, strict=True))
        window_size = [min(length, size) for length, size in axes]
        shifts = [size // 2 if self.is_shifted and length > size else 0 for length, size in axes]
        padded = pad_to_multiples(grid, window_size)
        segments = [split_axis(*axis) for axis in zip(padded.shape[1:4], window_size, shifts, strict=True)]
        bias = self.build_position_bias(math.prod(window_size), grid.device).view(-1, *window_size, *window_size)
        attended = self.attend(self.qkv(padded), segments, bias)
        return self.proj(attended[:, : grid.shape[1], : grid.shape[2], : grid.shape[3]])

    def attend(
        self, qkv: Tensor, segments: Sequence[list[Segment]], bias: Tensor, path: tuple[int, ...] = ()
    ) -> Tensor:
        """Splits along each axis in turn until all windows have one size. `bias` is (num_heads, *window, *window)."""
        if len(path) < 3:
            axis, results = 1 + len(path), []
            for index, part in enumerate(qkv.split([segment.length for segment in segments[axis - 1]], axis)):
                _, offset, size = segments[axis - 1][index]
                part_bias = bias.narrow(axis, offset, size).narrow(axis + 3, offset, size)
                results.append(self.attend(part, segments, part_bias, (*path, index)))
            return results[0] if len(results) == 1 else torch.cat(results, axis)
        window_size = bias.shape[1:4]
        windows = partition_windows(qkv, window_size).unflatten(-1, (3, self.num_heads, -1))
        query, key, value = windows.permute(2, 0, 3, 1, 4).unbind()
        bias = bias.reshape(1, self.num_heads, query.shape[2], -1).to(query.dtype)
        heads = compute_attention(query, key, value, bias, 0.0, "image_attentions", (self, path)).transpose(1, 2)
        return merge_windows(heads, window_size, (*qkv.shape[:4], qkv.shape[4] // 3))

    def build_position_bias(self, num_tokens: int, device: torch.device) -> Tensor:
        """Returns (num_heads, num_tokens ** 2). As in the original, a smaller window crops the full one."""
        _, height, width = self.window_size
        tokens = torch.arange(num_tokens, device=device)
        time, row, column = tokens // (height * width), tokens // width % height, tokens % width
        offsets = (time * (2 * height - 1) + row) * (2 * width - 1) + column
        indices = offsets[:, None] - offsets + self.num_relative_positions // 2
        table = self.relative_position_bias_table(torch.arange(self.num_relative_positions, device=device))
        return table.T.contiguous().index_select(1, indices.flatten())


class SwinBlock(GradientCheckpointingLayer):
    def __init__(self, hidden_size: int, num_heads: int, window_size: Sequence[int], is_shifted: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(hidden_size)
        self.attn = WindowAttention(hidden_size, num_heads, window_size, is_shifted)
        self.norm2 = nn.LayerNorm(hidden_size)
        self.mlp = FeedForward(hidden_size, 4 * hidden_size)

    def forward(self, grid: Tensor, drop_path_scales: Tensor | None = None) -> Tensor:
        """`drop_path_scales` (2, batch_size, 1, 1, 1, 1) multiplies the two residual branches."""
        branch = self.attn(self.norm1(grid))
        grid = grid + (branch if drop_path_scales is None else branch * drop_path_scales[0])
        branch = self.mlp(self.norm2(grid))
        return grid + (branch if drop_path_scales is None else branch * drop_path_scales[1])


class PatchMerging(nn.Module):
    """Halves height and width, and doubles the channels."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * hidden_size)
        self.reduction = nn.Linear(4 * hidden_size, 2 * hidden_size, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        grid = pad_to_multiples(grid, (1, 2, 2))
        # The four patches of each 2 x 2 block, column by column.
        merged = grid.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 2, 4, 5, 3, 6).flatten(4)
        return self.reduction(self.norm(merged))


class VideoSwin(nn.Module):
    def __init__(self, config: SwinPDEConfig) -> None:
        super().__init__()
        self.patch_size, self.grid_size, self.hidden_size = (
            config.patch_size,
            config.image_grid,
            config.swin_output_size,
        )
        self.drop_path_rate, self.num_blocks = config.drop_path_rate, sum(config.swin_depths)
        # What the output depends on, besides the weights.
        self.settings: dict[str, Any] = {
            "patch_size": config.patch_size,
            "window_size": config.window_size,
            "swin_heads": config.swin_heads,
            "image_grid": config.image_grid,
            "hidden_size": self.hidden_size,
        }

        self.patch_embed = nn.Linear(3 * math.prod(config.patch_size), config.swin_width)
        self.patch_norm = nn.LayerNorm(config.swin_width)
        self.stages, self.downsample = nn.ModuleList(), nn.ModuleList()
        for stage, (depth, num_heads) in enumerate(zip(config.swin_depths, config.swin_heads, strict=True)):
            size = config.swin_width * 2**stage
            self.stages.append(
                nn.ModuleList(SwinBlock(size, num_heads, config.window_size, n % 2 == 1) for n in range(depth))
            )
            self.downsample.append(PatchMerging(size) if size < self.hidden_size else nn.Identity())
        self.norm = nn.LayerNorm(self.hidden_size)

    def forward(self, pixel_values_videos: Tensor) -> Tensor:
        """(batch_size, frames, 3, height, width) -> (batch_size, tokens, hidden_size), by time, row and column."""
        pixels = pad_to_multiples(pixel_values_videos.to(self.norm.weight.dtype).movedim(2, -1), self.patch_size)
        counts = [length // size for length, size in zip(pixels.shape[1:4], self.patch_size, strict=True)]
        patches = partition_windows(pixels, self.patch_size).view(len(pixels), *counts, -1)
        grid, block_index = self.patch_norm(self.patch_embed(patches)), 0
        for stage, (blocks, downsample) in enumerate(zip(self.stages, self.downsample, strict=True)):
            record_hidden_states("image_hidden_states", stage, grid.flatten(1, 3))
            for block in blocks.children():
                grid = block(grid, self.sample_drop_path_scales(grid, block_index))
                block_index += 1
            grid = downsample(grid)
        grid = self.norm(grid)
        record_hidden_states("image_hidden_states", len(self.stages), grid.flatten(1, 3))
        if self.grid_size is not None:
            pooled_size = (grid.shape[1], self.grid_size, self.grid_size)
            grid = F.adaptive_avg_pool3d(grid.movedim(-1, 1), pooled_size).movedim(1, -1)
        return grid.flatten(1, 3)

    def sample_drop_path_scales(self, grid: Tensor, block_index: int) -> Tensor | None:
        """The rate rises linearly over the blocks. It is drawn here, so that compiled blocks share one graph."""
        if not (self.training and self.drop_path_rate):
            return None
        rate = self.drop_path_rate * block_index / max(1, self.num_blocks - 1)
        return F.dropout(grid.new_ones(2, len(grid), 1, 1, 1, 1), rate)
