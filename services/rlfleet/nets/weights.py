"""Tensors as safetensors bytes. Nothing is ever pickled."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """A copy on the host that later updates do not touch."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    # A sum is finite only if every term is, and costs far less than a test of each.
    for name, tensor in tensors.items():
        if not tensor.sum().isfinite() and not tensor.isfinite().all():
            return name
    return None


def encode(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(tensors, metadata)


def decode(data: bytes) -> Tensors:
    return safetensors.torch.load(data)
