"""Diagonal Gaussians, which are the PDE's output, and the noise that samples them."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
import torch
from torch import Tensor

LOW_32_BITS = 0xFFFFFFFF


class ModelRngStream(IntEnum):
    """Separates the random numbers that one seed gives. Stored checkpoints' outputs depend on these values."""

    IMAGE = 0
    TEXT = 1
    TOKEN = 2
    NEGATIVES = 3


@dataclass(frozen=True)
class Gaussian:
    """A batch of diagonal Gaussians over the last dimension. A `log_std` of minus infinity makes them points."""

    mean: Tensor
    log_std: Tensor

    @classmethod
    def from_coordinates(cls, coordinates: Tensor) -> Self:
        """The inverse of `to_coordinates`."""
        mean, std = coordinates.chunk(2, dim=-1)
        return cls(mean, std.log())

    @property
    def std(self) -> Tensor:
        return self.log_std.exp()

    @property
    def mean_log_std(self) -> Tensor:
        """The size of each Gaussian as one number."""
        return upcast_to_float32(self.log_std).mean(-1)

    def entropy(self) -> Tensor:
        """Eq. 12, in nats and at least fp32."""
        return self.mean.shape[-1] / 2 * (math.log(2 * math.pi) + 1) + upcast_to_float32(self.log_std).sum(-1)

    def sample(self, noise: Tensor | None = None) -> Tensor:
        """Eq. 13. `noise` is standard normal and may have leading dimensions. By default it is drawn anew."""
        if noise is None:
            noise = torch.randn_like(self.mean)
        return self.mean + self.std * noise.to(self.mean)

    def to_coordinates(self) -> Tensor:
        """Returns `[mean; std]`, the space in which the 2-Wasserstein distance is Euclidean."""
        return torch.cat([upcast_to_float32(self.mean), upcast_to_float32(self.log_std).exp()], dim=-1)

    def wasserstein(self, other: Self) -> Tensor:
        """Eq. 4, the squared 2-Wasserstein distance of every pair: (N, D), (M, D) -> (N, M)."""
        return compute_squared_distances(self.to_coordinates(), other.to_coordinates())


def upcast_to_float32(values: Tensor) -> Tensor:
    """Returns `values` in at least fp32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def multiply_without_autocast(rows: Tensor, columns: Tensor) -> Tensor:
    """Returns `rows @ columns.T` in the inputs' own precision."""
    with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
        return rows @ columns.T


def compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """Returns all squared Euclidean distances by one matrix product, which half precision would cancel to noise."""
    squared_norms = rows.norm(dim=-1).square()[:, None] + columns.norm(dim=-1).square()  # Copies no large index.
    return torch.add(squared_norms, multiply_without_autocast(rows, columns), alpha=-2).clamp_min(0)


def mix_bits(values: Tensor) -> Tensor:
    """A bijective hash of 32-bit integers. They are held in int64, and no product overflows it."""
    values = (values ^ values >> 16) * 0x21F0AAAD & LOW_32_BITS
    values = (values ^ values >> 15) * 0x735A2D97 & LOW_32_BITS
    return values ^ values >> 15


def generate_keyed_uniform(keys: Tensor, stream: int, size: int) -> Tensor:
    """Returns uniform numbers (N, size) strictly between 0 and 1, equal on every device.

    Entry (i, j) is a hash of `stream`, of row i of the non-negative int64 `keys` (N, any), and of j. It depends on
    neither the other rows nor `size`, so any partitioning of a batch gives an example the same numbers.
    """
    low, high = (mix_bits(keys.new_full((len(keys), 1), 2 * int(stream) + lane)) for lane in (1, 2))
    for column in keys.split(1, dim=1):
        low = mix_bits(low ^ column & LOW_32_BITS)
        high = mix_bits(high ^ low ^ column >> 32)
    bits = mix_bits(mix_bits(torch.arange(size, device=keys.device) ^ low) ^ high)
    return ((bits >> 9).float() + 0.5) / 2**23


def generate_keyed_noise(keys: Tensor, stream: int, num_samples: int, size: int) -> Tensor:
    """Returns standard normal noise (num_samples, N, size). Item i depends only on row i of `keys` (N, any)."""
    uniform = generate_keyed_uniform(keys, stream, num_samples * size)
    return (math.sqrt(2) * torch.erfinv(2 * uniform - 1)).unflatten(1, (num_samples, size)).transpose(0, 1)


@torch.compiler.assume_constant_result
def generate_fixed_noise(stream: int, num_samples: int, size: int) -> Tensor:
    """Returns the noise (num_samples, 1, size) of inference. NumPy keeps `RandomState` stable across releases."""
    return torch.from_numpy(np.random.RandomState(stream).standard_normal((num_samples, 1, size)).astype(np.float32))
