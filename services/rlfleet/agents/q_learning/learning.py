"""What the Q-learning objectives share: importance weights, and burn-in for sequences."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from rlfleet.agents.batch import Batch, Splitter
from rlfleet.agents.off_policy import OffPolicyObjective, OnlineT
from rlfleet.agents.q_learning.acting import QSettingsT, RecurrentInputs, RecurrentQ
from rlfleet.agents.q_learning.settings import SequenceSettings
from rlfleet.core.schedules import Schedule, value_at
from rlfleet.core.table import Window
from rlfleet.nets.augmentation import random_shifts, shifted
from rlfleet.rl.priorities import importance_weights


class QObjective(OffPolicyObjective[QSettingsT, OnlineT]):
    """Adds each item's importance-sampling weight to the batch, as `weight`."""

    is_capturable = True

    def prepare(self, batch: Batch, updates: int, splitter: Splitter) -> Batch:
        exponent = self.settings.importance_exponent
        weights = importance_weights(batch.items["probability"], exponent=exponent)
        return super().prepare(batch.with_items(weight=weights), updates, splitter)

    def _adam(
        self, module: nn.Module, *, lr: float | None = None, weight_decay: float = 0
    ) -> torch.optim.Adam:
        return torch.optim.Adam(
            module.parameters(),
            lr=self.settings.learning_rate if lr is None else lr,
            eps=self.settings.adam_epsilon,
            weight_decay=weight_decay,
            fused=True,
        )


class SequenceUnroller:
    """Unrolls recurrent Q-networks over sequences, from a stored state and through a burn-in."""

    def __init__(self, settings: SequenceSettings, window: Window, frame_history: int) -> None:
        self._settings, self._window = settings, window
        self._first_frame = window.history - frame_history
        # A captured graph must shift from the start, even if the schedule begins at zero.
        self._is_shifting = isinstance(settings.max_shift, Schedule) or settings.max_shift > 0
        # Early windows of an episode have less burn-in, so it starts at one of these rows.
        self._starts = sorted(range(window.burn_in, 0, -window.stride))

    def frames(self, part: Batch) -> dict[str, Tensor]:
        """Returns the frames that fill the stacks of the rows from the burn-in on."""
        return {name: rows[self._first_frame :] for name, rows in part.observations.items()}

    def context(self, part: Batch) -> dict[str, Tensor]:
        """Returns the network's other inputs at those rows."""
        history = self._window.history
        return {
            "previous_action": part.steps["action"][history - 1 : -1],
            "previous_reward": self._settings.training_rewards(part.steps["reward"][history:]),
            "first": part.steps["first"][history:],
        }

    def with_shifts(self, batch: Batch, progress: float) -> Batch:
        """Draws each sequence's shift. This belongs in `prepare`, so that `loss` is capturable."""
        if not self._is_shifting:
            return batch
        max_shift = value_at(self._settings.max_shift, progress)
        device = batch.steps["valid"].device
        return batch.with_items(shift=random_shifts(len(batch), max_shift, device))

    def augmented(self, inputs: RecurrentInputs, part: Batch) -> RecurrentInputs:
        """Shifts the images after preprocessing, so that centering cancels a still background."""
        if not self._is_shifting:
            return inputs
        shifts = part.items["shift"]
        observations = [shifted(x, shifts) if x.ndim == 5 else x for x in inputs.observations]
        return replace(inputs, observations=observations)

    def online_q(self, network: RecurrentQ, inputs: RecurrentInputs, state: Tensor) -> Tensor:
        """Returns Q-values from the first trained row on. No gradient reaches the burn-in."""
        burn_in = self._window.burn_in
        if burn_in:
            with torch.no_grad():
                _, state = network.unroll(inputs[:burn_in], state, self._starts)
        q: Tensor = network(inputs[burn_in:], state)[0]
        return q

    @torch.no_grad()
    def target_q(self, network: RecurrentQ, inputs: RecurrentInputs, state: Tensor) -> Tensor:
        """Returns Q-values from the row after the first trained one on."""
        features, _ = network.unroll(inputs, state, self._starts)
        rows = slice(self._window.burn_in + 1, None)
        return network.q_values(features[rows], inputs[rows])

    def losses(self, errors: Tensor, weights: Tensor) -> Tensor:
        """Returns half the weighted sum of each sequence's squared TD errors: [T, B] to [B]."""
        scale = 0.5 / self._window.length if self._settings.mean_over_time else 0.5
        return errors.square().sum(0) * (weights * scale)
