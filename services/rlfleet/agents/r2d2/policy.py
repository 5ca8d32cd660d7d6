"""How R2D2 acts."""

from collections.abc import Mapping

import numpy as np
import torch

from rlfleet.agents.base import Decision, Situation
from rlfleet.agents.frames import FrameHistory
from rlfleet.agents.qlearning.errors import n_step_errors, training_rewards
from rlfleet.agents.qlearning.policy import LadderPolicy, RecurrentState, cached_values
from rlfleet.agents.r2d2.network import R2D2Network
from rlfleet.agents.r2d2.settings import R2D2Settings
from rlfleet.core.spaces import Array, EnvSpec, Step
from rlfleet.rl.exploration import epsilon_greedy
from rlfleet.rl.priorities import mixed_priorities


class R2D2Policy(LadderPolicy[R2D2Settings, RecurrentState]):
    def __init__(
        self, network: R2D2Network, settings: R2D2Settings, env: EnvSpec, rng: np.random.Generator
    ) -> None:
        super().__init__(settings, env, rng)
        self._network = network

    def initial_state(self, envs: int) -> RecurrentState:
        return RecurrentState(
            FrameHistory.blank(self._env, envs, self._network.preprocessor.history),
            np.zeros(envs, np.int64),
            torch.zeros(envs, 2, self._settings.network.lstm_size),
        )

    def act(
        self, step: Step, state: RecurrentState, situation: Situation
    ) -> Decision[RecurrentState]:
        frames = state.frames.push(step)
        inputs = self._network.inputs(
            frames.tensors(),
            previous_action=torch.from_numpy(state.previous_action[None]),
            previous_reward=training_rewards(torch.from_numpy(step.reward[None]), self._settings),
            first=torch.from_numpy(step.first[None]),
        )
        q_values, lstm = self._network(inputs, state.lstm)
        q = q_values[0].numpy()
        actions = epsilon_greedy(q, self._epsilons(situation), self._rng)
        extras = {"state": state.stored_lstm, **cached_values(q, actions)}
        return Decision(actions, extras, RecurrentState(frames, actions, lstm))

    def first_priorities(self, windows: Mapping[str, Array]) -> Array:
        steps = {name: torch.from_numpy(column) for name, column in windows.items()}
        errors, valid = n_step_errors(
            steps,
            q_taken=steps["q_taken"][:-1],
            next_values=steps["q_best"][1:],
            settings=self._settings,
            n=self._settings.n_step,
        )
        weight = self._settings.priority_max_weight
        return mixed_priorities(errors, valid, max_weight=weight).numpy()
