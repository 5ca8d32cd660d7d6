"""How R2D2 acts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlfleet.agents.base import Decision, Policy, Situation
from rlfleet.agents.frames import FrameHistory
from rlfleet.agents.r2d2.errors import td_errors, training_rewards
from rlfleet.agents.r2d2.network import R2D2Network
from rlfleet.agents.r2d2.settings import R2D2Settings
from rlfleet.core.spaces import Array, EnvSpec, Step
from rlfleet.rl.exploration import epsilon_greedy, ladder_epsilons
from rlfleet.rl.priorities import mixed_priorities

_FLOAT16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class R2D2State:
    frames: FrameHistory
    previous_action: NDArray[np.int64]
    lstm: Tensor


class R2D2Policy(Policy[R2D2State]):
    def __init__(
        self, network: R2D2Network, settings: R2D2Settings, env: EnvSpec, rng: np.random.Generator
    ) -> None:
        self._network = network
        self._settings = settings
        self._env = env
        self._rng = rng

    def initial_state(self, envs: int) -> R2D2State:
        return R2D2State(
            FrameHistory.blank(self._env, envs, self._network.preprocessor.history),
            np.zeros(envs, np.int64),
            torch.zeros(envs, 2, self._settings.network.lstm_size),
        )

    def act(self, step: Step, state: R2D2State, situation: Situation) -> Decision[R2D2State]:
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
        extras = {
            # A cell can grow by one a step, which a very long episode takes past float16.
            "state": state.lstm.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half().numpy(),
            "q_taken": q[np.arange(len(q)), actions],
            "q_best": q.max(-1),
        }
        return Decision(actions, extras, R2D2State(frames, actions, lstm))

    def first_priorities(self, windows: Mapping[str, Array]) -> Array:
        steps = {name: torch.from_numpy(column) for name, column in windows.items()}
        errors, valid = td_errors(
            steps,
            q_taken=steps["q_taken"][:-1],
            next_values=steps["q_best"][1:],
            settings=self._settings,
        )
        weight = self._settings.priority_max_weight
        return mixed_priorities(errors, valid, max_weight=weight).numpy()

    def end_episode(self, env: int, episode_return: float, situation: Situation) -> bool:
        # The top half of the ladder plays badly on purpose, and so ends the most episodes.
        return bool(situation.rungs[env] >= min(0.5, situation.rungs.max()))

    def figures(self, situation: Situation) -> dict[str, float]:
        ladder = self._ladder(situation)
        return {"epsilon_min": float(ladder.min()), "epsilon_max": float(ladder.max())}

    def _epsilons(self, situation: Situation) -> NDArray[np.float64] | float:
        if situation.evaluating:
            return self._settings.evaluation_epsilon
        # An untrained network repeats one action, which would make a poor warm-up.
        return self._ladder(situation) if situation.updates else 1.0

    def _ladder(self, situation: Situation) -> NDArray[np.float64]:
        settings = self._settings
        return ladder_epsilons(
            situation.rungs, base=settings.epsilon, spread=settings.epsilon_spread
        )
