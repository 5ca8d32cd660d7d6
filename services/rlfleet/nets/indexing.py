"""Indexing that does not make the host wait for a GPU."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def is_free_to_read(tensor: Tensor) -> bool:
    """Returns whether reading the tensor's values is free, as on a CPU. A GPU would stall."""
    return tensor.is_cpu


def rows_to_compute(is_needed: Tensor) -> Tensor:
    """Returns indices that include every needed row of a flat mask. The caller masks out any
    others."""
    if not is_free_to_read(is_needed):
        return torch.arange(len(is_needed), device=is_needed.device)
    rows = is_needed.nonzero()[:, 0]
    # Layers cannot take a batch of none.
    return rows if len(rows) else rows.new_zeros(1)


def device_indices(indices: Sequence[int], device: torch.device) -> Tensor:
    """Returns a cached index tensor. A Python list would be uploaded anew at every call."""
    return _on_device(tuple(indices), device)


def one_hot(indices: Tensor, count: int) -> Tensor:
    """Returns float32 one-hot codes. Torch's own reads the indices on a CPU, to check their
    range."""
    return (indices[..., None] == torch.arange(count, device=indices.device)).float()


def gather_actions(q: Tensor, actions: Tensor) -> Tensor:
    """Returns each action's entry in the last axis, such as Q(s, a)."""
    return q.gather(-1, actions.long()[..., None]).squeeze(-1)


@cache
def _on_device(indices: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(indices, device=device)


def gather_steps(column: Tensor, rows: Tensor, items: Tensor) -> Tensor:
    """Returns `column[rows, items]`, for a column that starts with [T, B]."""
    if not column.is_contiguous():
        return column[rows, items]
    # This copies whole frames, where indexing copies byte by byte.
    places = rows * column.shape[1] + items
    frames = column.flatten(0, 1).index_select(0, places.flatten())
    return frames.view(*places.shape, *column.shape[2:])
