"""How DQN acts."""

from collections.abc import Mapping

import numpy as np
import torch

from rlfleet.agents.base import Decision, Situation
from rlfleet.agents.dqn.network import DQNNetwork
from rlfleet.agents.dqn.settings import DQNSettings
from rlfleet.agents.frames import FrameHistory
from rlfleet.agents.qlearning.errors import n_step_errors
from rlfleet.agents.qlearning.policy import LadderPolicy, cached_values
from rlfleet.core.spaces import Array, EnvSpec, Step
from rlfleet.rl.exploration import epsilon_greedy


class DQNPolicy(LadderPolicy[DQNSettings, FrameHistory]):
    def __init__(
        self, network: DQNNetwork, settings: DQNSettings, env: EnvSpec, rng: np.random.Generator
    ) -> None:
        super().__init__(settings, env, rng)
        self._network = network

    def initial_state(self, envs: int) -> FrameHistory:
        return FrameHistory.blank(self._env, envs, self._network.preprocessor.history)

    def act(self, step: Step, state: FrameHistory, situation: Situation) -> Decision[FrameHistory]:
        frames = state.push(step)
        q = self._network(self._network.preprocessor(frames.tensors())).numpy()
        actions = epsilon_greedy(q, self._epsilons(situation), self._rng)
        return Decision(actions, cached_values(q, actions), frames)

    def first_priorities(self, windows: Mapping[str, Array]) -> Array:
        settings = self._settings
        if not settings.actor_priorities:
            return np.full(windows["valid"].shape[1], self._network.largest_priority.item())
        steps = {name: torch.from_numpy(column) for name, column in windows.items()}
        errors, _ = n_step_errors(
            steps,
            q_taken=steps["q_taken"][0],
            next_values=steps["q_best"][1:],
            settings=settings,
            n=settings.n_step,
            rescaled=settings.network.rescale_values,
        )
        return errors[0].abs().numpy()
