"""How R2D2 learns."""

import copy

import torch
from torch import Tensor, nn

from rlfleet.agents.base import Loss, Objective
from rlfleet.agents.batch import Batch, Reducer
from rlfleet.agents.r2d2.errors import td_errors, training_rewards
from rlfleet.agents.r2d2.network import Inputs, R2D2Network
from rlfleet.agents.r2d2.settings import R2D2Settings
from rlfleet.core.table import Window
from rlfleet.rl.priorities import importance_weights, mixed_priorities
from rlfleet.rl.returns import double_q_values

# Image statistics come from this many first batches, and are frozen from then on.
CALIBRATION_UPDATES = 50


class R2D2Objective(Objective):
    def __init__(self, network: R2D2Network, settings: R2D2Settings, window: Window) -> None:
        self._online = network
        self._target = copy.deepcopy(network).requires_grad_(False)
        for module in self._target.modules():
            if isinstance(module, nn.LSTM):
                module.flatten_parameters()
        self._settings = settings
        self._window = window
        # Early windows of an episode have less burn-in, so it starts at one of these rows.
        self._starts = sorted(range(window.burn_in, 0, -window.stride))
        self.modules = {"network": network, "target": self._target}
        self.optimizers = {
            "adam": torch.optim.Adam(
                network.parameters(),
                lr=settings.learning_rate,
                eps=settings.adam_epsilon,
                fused=True,
            )
        }
        self.max_gradient_norm = settings.max_gradient_norm

    def prepare(self, batch: Batch, updates: int, reducer: Reducer) -> Batch:
        probability = batch.items["probability"]
        weights = importance_weights(
            probability,
            smallest=reducer.min(probability.min()),
            exponent=self._settings.importance_exponent,
        )
        if updates < CALIBRATION_UPDATES:
            preprocessor = self._online.preprocessor
            preprocessor.calibrate(batch.observations, batch.steps["valid"], reducer.sum)
        return batch.with_items(weight=weights)

    def loss(self, part: Batch) -> Loss:
        settings, window = self._settings, self._window
        inputs, state = self._inputs(part), part.items["state"].float()
        with torch.no_grad():
            features, _ = self._target.unroll(inputs, state, self._starts)
            target_q = self._target.head(features[window.burn_in + 1 :])
        q = self._online_q(inputs, state)

        actions = part.steps["action"][window.before : -1].long()
        q_taken = q[:-1].gather(-1, actions[..., None]).squeeze(-1)
        errors, valid = td_errors(
            part.steps,
            q_taken=q_taken,
            next_values=double_q_values(online_q=q[1:].detach(), target_q=target_q),
            settings=settings,
        )
        scale = 0.5 / window.length if settings.mean_over_time else 0.5
        losses = errors.square().sum(0) * (part.items["weight"] * scale)

        priorities = mixed_priorities(
            errors.detach(), valid, max_weight=settings.priority_max_weight
        )
        return Loss(losses, priorities, {"q": q_taken[0].detach(), "td_error": priorities})

    def after_step(self, updates: int) -> None:
        if updates % self._settings.target_period == 0:
            self._target.load_state_dict(self._online.state_dict())

    def should_publish(self, updates: int) -> bool:
        return updates % self._settings.publish_period == 0

    def _inputs(self, part: Batch) -> Inputs:
        """For the rows from the burn-in on."""
        history = self._window.history
        first_frame = history - self._online.preprocessor.history
        return self._online.inputs(
            {name: rows[first_frame:] for name, rows in part.observations.items()},
            previous_action=part.steps["action"][history - 1 : -1],
            previous_reward=training_rewards(part.steps["reward"][history:], self._settings),
            first=part.steps["first"][history:],
        )

    def _online_q(self, inputs: Inputs, state: Tensor) -> Tensor:
        burn_in = self._window.burn_in
        if burn_in:
            with torch.no_grad():
                _, state = self._online.unroll(inputs[:burn_in], state, self._starts)
        q: Tensor = self._online(inputs[burn_in:], state)[0]
        return q
