"""The n-step TD error, which actors and the learner share so that their priorities agree."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlfleet.agents.q_learning.settings import QSettings
from rlfleet.rl.returns import n_step_returns, rescaled_n_step_targets


def n_step_targets(
    steps: Mapping[str, Tensor], next_values: Tensor, settings: QSettings, *, n: int, rescaled: bool
) -> tuple[Tensor, Tensor]:
    """Returns the targets of the last T transitions of `steps`, and which are valid."""
    next_rows = slice(-len(next_values), None)
    valid = steps["valid"][next_rows]
    targets = (rescaled_n_step_targets if rescaled else n_step_returns)(
        rewards=settings.training_rewards(steps["reward"][next_rows]),
        discounts=~steps["terminal"][next_rows] * settings.discount,
        next_values=next_values,
        valid=valid,
        n=n,
    )
    return targets, valid


def n_step_td_errors(
    steps: Mapping[str, Tensor],
    *,
    q_taken: Tensor,
    next_values: Tensor,
    settings: QSettings,
    n: int,
    rescaled: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the TD errors of the last T transitions of `steps`, and which are valid.

    The errors are zero on padding.
    """
    targets, valid = n_step_targets(steps, next_values, settings, n=n, rescaled=rescaled)
    return torch.where(valid, targets - q_taken, 0.0), valid
