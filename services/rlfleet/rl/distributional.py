"""Losses for distributional Q-learning, and Munchausen's soft targets."""

import math

import torch
from torch import Tensor


def quantile_midpoints(count: int) -> Tensor:
    """Returns QR-DQN's fixed fractions, (i - 1/2) / count."""
    return (torch.arange(count) + 0.5) / count


def quantile_huber_loss(quantiles: Tensor, fractions: Tensor, targets: Tensor) -> Tensor:
    """Returns each item's quantile regression loss (Dabney et al. 2018, IQN, equation 3).

    `quantiles` [B, N] stand for `fractions`, and `targets` [B, M] are samples of the return. The
    loss is summed over the quantiles, and averaged over the samples.
    """
    errors = targets[:, None, :] - quantiles[:, :, None]
    weights = (fractions[..., None] - (errors.detach() < 0).float()).abs_()
    return (weights * huber(errors)).sum((1, 2)) / targets.shape[1]


def huber(errors: Tensor) -> Tensor:
    """Returns the Huber loss with a threshold of 1."""
    zeros = errors.new_zeros(()).expand_as(errors)
    return torch.nn.functional.huber_loss(errors, zeros, reduction="none")


def hl_gauss(values: Tensor, edges: Tensor) -> Tensor:
    """Returns the histogram [B, bins] of a Gaussian around each value (Farebrother et al. 2024).

    Its standard deviation is 0.75 bins. A value beyond the evenly spaced `edges` moves to the
    nearest one.
    """
    std = 0.75 * (edges[1] - edges[0])
    below = torch.erf((edges - values.clamp(edges[0], edges[-1])[:, None]) / (std * math.sqrt(2)))
    return below.diff(dim=-1) / (below[:, -1:] - below[:, :1])


def soft_maximum(q: Tensor, temperature: float) -> Tensor:
    """Returns the soft value, T logsumexp(Q / T). Actions are the last axis."""
    return temperature * (q / temperature).logsumexp(-1)


def scaled_log_policy(q: Tensor, temperature: float) -> Tensor:
    """Returns T log softmax(Q / T), which is Q less the soft value. Actions are the last axis."""
    return q - soft_maximum(q, temperature)[..., None]


def munchausen_bonus(q: Tensor, actions: Tensor, *, temperature: float, scale: float) -> Tensor:
    """Returns the clipped log-policy that is added to the reward (Vieillard et al. 2020)."""
    taken = scaled_log_policy(q, temperature).gather(-1, actions.long()[..., None])[..., 0]
    return scale * taken.clamp(min=-1)


def soft_values(samples: Tensor, q: Tensor, *, temperature: float) -> Tensor:
    """Returns samples [B, M] of the entropy-regularized value, from samples [B, M, actions] of the
    return and their means `q` (Vieillard et al. 2020, M-IQN)."""
    log_policy = scaled_log_policy(q, temperature)[:, None]
    return ((log_policy / temperature).exp() * (samples - log_policy)).sum(-1)
