"""Retrace for a family of policies, which actors and the learner share so that they agree.

A stream is one Q-network with the reward that it learns. There is either one, for the mixed reward,
or two, for the extrinsic and the intrinsic reward. Streams are the last axis, or the last before
the actions.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlfleet.agents.ngu.settings import NGUSettings
from rlfleet.rl.priorities import mixed_priorities
from rlfleet.rl.returns import epsilon_greedy_probabilities, retrace_returns
from rlfleet.rl.value_transforms import rescale, unrescale


class RetraceLoss:
    """Computes transformed Retrace TD errors with each arm's beta and discount (Badia et al.
    2020)."""

    def __init__(self, settings: NGUSettings, device: torch.device) -> None:
        self._settings = settings
        self._betas = torch.tensor(settings.betas(), dtype=torch.float32, device=device)
        self._discounts = torch.tensor(settings.discounts(), dtype=torch.float32, device=device)

    def mix(self, by_stream: Tensor, arm: Tensor) -> Tensor:
        """Returns Q_extrinsic + beta Q_intrinsic in rescaled space.

        It reduces [T, B, streams, ...] to [T, B, ...]. `arm` is [B].
        """
        if not self._settings.network.separate_values:
            return by_stream[:, :, 0]
        beta = self._betas[arm].view(-1, *[1] * (by_stream.ndim - 3))
        return torch.addcmul(by_stream[:, :, 0], beta, by_stream[:, :, 1])

    def target_policy(self, q: Tensor, arm: Tensor) -> Tensor:
        """Returns the target policy as [T, B, actions]. Every stream backs up this one policy."""
        return epsilon_greedy_probabilities(self.mix(q, arm), self._settings.target_epsilon)

    def td_errors(
        self,
        steps: Mapping[str, Tensor],
        arm: Tensor,
        *,
        q_taken: Tensor,
        next_values: Tensor,
        later_q: Tensor,
        later_likelihoods: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns the [T, B, streams] TD errors of the last T transitions, and which are valid.

        `later_q` and `later_likelihoods` are the target network's value and the target policy's
        probability of each action but the first. Only `next_values` are not in rescaled space.
        """
        next_rows = slice(-len(q_taken), None)
        valid = steps["valid"][next_rows]
        ratios = later_likelihoods / steps["behaviour"][next_rows][:-1]
        returns = retrace_returns(
            rewards=self._rewards(steps["reward"][next_rows], steps["intrinsic"][next_rows], arm),
            discounts=self._continues(steps["terminal"][next_rows]) * self._discounts[arm, None],
            next_values=next_values,
            q_taken=unrescale(later_q),
            traces=self._settings.trace_decay * ratios.clamp(max=1)[..., None],
            valid=valid[..., None],
        )
        return torch.where(valid[..., None], rescale(returns) - q_taken, 0.0), valid

    def priorities(self, td_errors: Tensor, valid: Tensor, arm: Tensor) -> Tensor:
        weight = self._settings.priority_max_weight
        return mixed_priorities(self.mix(td_errors, arm), valid, max_weight=weight)

    def _continues(self, terminal: Tensor) -> Tensor:
        """Returns whether each stream bootstraps from a row, as [T, B, streams or 1]."""
        settings = self._settings
        if settings.network.separate_values and not settings.episodic_intrinsic_return:
            return torch.stack([~terminal, torch.ones_like(terminal)], dim=-1)
        return ~terminal[..., None]

    def _rewards(self, extrinsic: Tensor, intrinsic: Tensor, arm: Tensor) -> Tensor:
        extrinsic = self._settings.training_rewards(extrinsic)
        if self._settings.network.separate_values:
            return torch.stack([extrinsic, intrinsic], dim=-1)
        return torch.addcmul(extrinsic, self._betas[arm], intrinsic)[..., None]


def expected_values(q: Tensor, policy: Tensor) -> Tensor:
    """Returns the policy's [T, B, streams] values, from rescaled [T, B, streams, actions]."""
    return (unrescale(q) * policy[:, :, None]).sum(-1)


def gather_stream_q(q: Tensor, actions: Tensor) -> Tensor:
    """Returns each stream's Q-value, [T, B, streams], for actions [T, B]."""
    return q.take_along_dim(actions.long()[..., None, None], dim=-1).squeeze(-1)
