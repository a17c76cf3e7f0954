"""Index selection that reads tensor values where that is free, and has static shapes everywhere else."""

import torch
from torch import Tensor


def allows_dynamic_shapes(tensor: Tensor, training: bool) -> bool:
    """Whether a shape may depend on the values of tensors on `tensor`'s device.

    It may not in a compiled graph, on the meta device, or while training on an accelerator, where reading a value
    makes the host wait for the device.
    """
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return tensor.device.type == "cpu" or not training


def select_indices(mask: Tensor, dynamic: bool, limit: int | None = None) -> Tensor | None:
    """Returns indices that include every true entry of the 1-D `mask`, in order, or `None` for all indices.

    Args:
        dynamic: whether the mask's values may be read, to return exactly the true entries.
        limit: an upper bound on the number of true entries. The result then has that length: the true entries,
            followed by false ones.
    """
    if limit is not None:
        return (~mask).to(torch.uint8).argsort(stable=True)[:limit]
    return mask.nonzero()[:, 0] if dynamic and not mask.all() else None


def select_rows(values: Tensor, indices: Tensor | None) -> Tensor:
    """Returns the rows `indices` of `values`, or all rows for `None`."""
    return values if indices is None else values.index_select(0, indices)


def deduplicate_indices(indices: Tensor, num_rows: int, dynamic: bool) -> tuple[Tensor | None, Tensor]:
    """Returns the rows to compute (`None` for all `num_rows`), and `indices` renumbered within those rows."""
    if dynamic:
        return indices.unique(return_inverse=True)
    if len(indices) < num_rows:
        return indices, torch.arange(len(indices), device=indices.device)
    return None, indices


def get_max_length(attention_mask: Tensor, dynamic: bool) -> int:
    """Returns the number of columns that the texts of a right-padded `attention_mask` need."""
    return int(attention_mask.sum(1).max()) if dynamic else attention_mask.shape[1]
