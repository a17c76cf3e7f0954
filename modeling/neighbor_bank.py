"""Nearest-neighbor normalization (Chowdhury et al. 2024, arXiv:2410.24114).

Some gallery items, called hubs, are near many queries, and outrank the true match. An item's *hubness* is its mean
cosine with the nearest of a bank of training queries. A penalty that grows with it is added to the item's distances.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .gaussian import multiply_without_autocast

NEIGHBOR_RATIO = 0.01  # of a bank's rows. Stored checkpoints' outputs depend on this value.


class NeighborBank(nn.Module):
    """The penalty of one modality's items. Its buffers are fitted after training.

    Attributes:
        queries: (size, hidden_size), each the mean direction of several training items of the other modality.
        scale, threshold: the penalty is `scale` times the hubness above `threshold`. So items far from the training
            data, whose hubness is low, gain no advantage over each other.
    """

    queries: Tensor
    scale: Tensor
    threshold: Tensor

    def __init__(self, queries: Tensor, scale: float = 0.0, threshold: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("queries", queries)
        self.register_buffer("scale", queries.new_tensor(scale))
        self.register_buffer("threshold", queries.new_tensor(threshold))

    def forward(self, means: Tensor) -> Tensor:
        """Returns the penalty (items,) of Gaussians with `means` (items, hidden_size), as a squared distance."""
        return self.scale * F.relu(compute_hubness(means, self.queries) - self.threshold)


@torch.no_grad()
def compute_hubness(means: Tensor, queries: Tensor) -> Tensor:
    """Returns each row of `means`' mean similarity to its nearest `queries`, in fp32."""
    similarities = multiply_without_autocast(F.normalize(means.float(), dim=-1), queries.float())
    return similarities.topk(math.ceil(NEIGHBOR_RATIO * len(queries))).values.mean(-1)
