"""R2D2's loss. An item is a sequence, with its burn-in and stored LSTM state."""

import torch
from torch import Tensor

from rlfleet.agents.base import Loss
from rlfleet.agents.batch import Batch, Splitter
from rlfleet.agents.q_learning.learning import QObjective, SequenceUnroller
from rlfleet.agents.q_learning.td_errors import n_step_targets
from rlfleet.agents.r2d2.acting import R2D2Network
from rlfleet.agents.r2d2.settings import R2D2Settings
from rlfleet.core.table import Window
from rlfleet.nets.indexing import gather_actions
from rlfleet.rl.distributional import munchausen_bonus, soft_maximum
from rlfleet.rl.priorities import mixed_priorities
from rlfleet.rl.returns import double_q_values
from rlfleet.rl.value_transforms import rescale, unrescale


class R2D2Objective(QObjective[R2D2Settings, R2D2Network]):
    """Minimizes the rescaled n-step TD error over each sequence (Kapturowski et al. 2019).

    The target is h(R_n + gamma^n h^-1(Q_target(s', a*))), where h is the value rescaling and a* is
    the online network's greedy action. With `munchausen`, it is h of btr's target, which is
    computed from h^-1(Q).
    """

    def __init__(self, network: R2D2Network, settings: R2D2Settings, window: Window) -> None:
        preprocessor = network.preprocessor
        super().__init__(network, settings, online=network, preprocessor=preprocessor)
        self._window = window
        self._sequences = SequenceUnroller(settings, window, preprocessor.history)
        self.optimizers = {"adam": self._adam(network)}

    def prepare(self, batch: Batch, updates: int, splitter: Splitter) -> Batch:
        batch = self._sequences.with_shifts(batch, self.progress)
        return super().prepare(batch, updates, splitter)

    def loss(self, part: Batch) -> Loss:
        settings, sequences = self.settings, self._sequences
        inputs = self.online.inputs(sequences.frames(part), **sequences.context(part))
        inputs, state = sequences.augmented(inputs, part), part.items["state"].float()
        target_q = sequences.target_q(self.target, inputs, state)
        q = sequences.online_q(self.online, inputs, state)

        actions = part.steps["action"][self._window.before : -1]
        q_taken = gather_actions(q[:-1], actions)
        targets, valid = self._targets(part, q.detach(), target_q, actions)
        td_errors = torch.where(valid, targets - q_taken, 0.0)
        priorities = mixed_priorities(
            td_errors.detach(), valid, max_weight=settings.priority_max_weight
        )
        statistics = {"q": q_taken[0].detach(), "priority": priorities}
        return Loss(sequences.losses(td_errors, part.items["weight"]), priorities, statistics)

    def _targets(
        self, part: Batch, q: Tensor, target_q: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the rescaled targets, and which are valid. `target_q` starts a row after `q`."""
        settings, n = self.settings, self.settings.n_step
        if not settings.munchausen:
            values = double_q_values(online_q=q[1:], target_q=target_q)
            return n_step_targets(part.steps, values, settings, n=n, rescaled=True)
        temperature, scale = settings.munchausen_temperature, settings.munchausen_scale
        values = soft_maximum(unrescale(target_q), temperature)
        returns, valid = n_step_targets(part.steps, values, settings, n=n, rescaled=False)
        bonus = munchausen_bonus(unrescale(q[:-1]), actions, temperature=temperature, scale=scale)
        return rescale(returns + bonus), valid
