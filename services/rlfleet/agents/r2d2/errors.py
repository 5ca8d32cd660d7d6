"""R2D2's temporal-difference errors, shared so that actor and learner agree on priorities."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlfleet.agents.r2d2.settings import R2D2Settings
from rlfleet.rl.returns import rescaled_n_step_targets


def training_rewards(rewards: Tensor, settings: R2D2Settings) -> Tensor:
    return rewards.clamp(-1, 1) if settings.clip_rewards else rewards


def td_errors(
    steps: Mapping[str, Tensor], *, q_taken: Tensor, next_values: Tensor, settings: R2D2Settings
) -> tuple[Tensor, Tensor]:
    """Errors for the last T transitions of `steps`, zero on padding, and which of them are real."""
    arrivals = slice(-len(q_taken), None)
    valid = steps["valid"][arrivals]
    targets = rescaled_n_step_targets(
        rewards=training_rewards(steps["reward"][arrivals], settings),
        discounts=~steps["terminal"][arrivals] * settings.discount,
        next_values=next_values,
        valid=valid,
        n=settings.n_step,
    )
    return torch.where(valid, targets - q_taken, 0.0), valid
