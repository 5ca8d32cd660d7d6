"""Running recurrent Q-networks over replayed sequences: stored state, then burn-in."""

import torch
from torch import Tensor

from rlfleet.agents.batch import Batch
from rlfleet.agents.qlearning.errors import training_rewards
from rlfleet.agents.qlearning.network import Inputs, RecurrentQ
from rlfleet.agents.qlearning.settings import SequenceSettings
from rlfleet.core.table import Window


class Sequences:
    def __init__(self, settings: SequenceSettings, window: Window, frame_history: int) -> None:
        self._settings, self._window = settings, window
        self._first_frame = window.history - frame_history
        # Early windows of an episode have less burn-in, so it starts at one of these rows.
        self._starts = sorted(range(window.burn_in, 0, -window.stride))

    def frames(self, part: Batch) -> dict[str, Tensor]:
        """The observations that fill the stacks of the rows from the burn-in on."""
        return {name: rows[self._first_frame :] for name, rows in part.observations.items()}

    def context(self, part: Batch) -> dict[str, Tensor]:
        """What else the network reads at those rows."""
        history = self._window.history
        return {
            "previous_action": part.steps["action"][history - 1 : -1],
            "previous_reward": training_rewards(part.steps["reward"][history:], self._settings),
            "first": part.steps["first"][history:],
        }

    def online_q(self, network: RecurrentQ, inputs: Inputs, state: Tensor) -> Tensor:
        """From the anchor on. No gradient reaches the burn-in."""
        burn_in = self._window.burn_in
        if burn_in:
            with torch.no_grad():
                _, state = network.unroll(inputs[:burn_in], state, self._starts)
        q: Tensor = network(inputs[burn_in:], state)[0]
        return q

    @torch.no_grad()
    def target_q(self, network: RecurrentQ, inputs: Inputs, state: Tensor) -> Tensor:
        """From the row after the anchor on."""
        features, _ = network.unroll(inputs, state, self._starts)
        rows = slice(self._window.burn_in + 1, None)
        return network.q_values(features[rows], inputs[rows])

    def losses(self, errors: Tensor, weights: Tensor) -> Tensor:
        """Half the squared errors of each item: [T, B] to [B]."""
        scale = 0.5 / self._window.length if self._settings.mean_over_time else 0.5
        return errors.square().sum(0) * (weights * scale)
