"""Random shifts of images, as in DrQ (Kostrikov et al. 2021)."""

import math

import torch
from torch import Tensor


def random_shifts(items: int, max_shift: float, device: torch.device) -> Tensor:
    """Returns [items, 2] whole pixels, down and right. A whole `max_shift` makes all as likely."""
    # The host's generator follows run.seed, is checkpointed, and is the same on every rank.
    shifts = (torch.rand(items, 2) - 0.5) * (2 * max_shift + 1)
    most = math.ceil(max_shift)
    return shifts.round().clamp(-most, most).long().to(device, non_blocking=True)


def shifted(images: Tensor, shifts: Tensor) -> Tensor:
    """Moves each item of [T, B, H, W, C] images by its shift. The edge pixels fill the gap."""
    steps, items, height, width, channels = images.shape
    rows, columns = (
        (torch.arange(size, device=images.device) - shift[:, None]).clamp(0, size - 1)
        for size, shift in zip((height, width), shifts.unbind(-1), strict=True)
    )
    pixels = (rows[:, :, None] * width + columns[:, None]).view(items, -1, 1)
    # With the channels in the index, the copy's inner loop runs over a whole image.
    places = (pixels * channels + torch.arange(channels, device=images.device)).view(items, -1)
    return images.flatten(2).gather(2, places.expand(steps, -1, -1)).view(images.shape)
