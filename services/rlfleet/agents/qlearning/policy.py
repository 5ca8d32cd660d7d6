"""Acting on the Ape-X ladder of epsilons."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlfleet.agents.base import Policy, Situation, StateT
from rlfleet.agents.frames import FrameHistory
from rlfleet.agents.qlearning.settings import QSettings
from rlfleet.core.spaces import Array, EnvSpec
from rlfleet.rl.exploration import ladder_epsilons

QSettingsT = TypeVar("QSettingsT", bound=QSettings)

_FLOAT16_MAX = torch.finfo(torch.float16).max


class LadderPolicy(Policy[StateT], Generic[QSettingsT, StateT]):
    def __init__(self, settings: QSettingsT, env: EnvSpec, rng: np.random.Generator) -> None:
        self._settings = settings
        self._env = env
        self._rng = rng

    def end_episode(self, env: int, episode_return: float, situation: Situation) -> bool:
        # The top half of the ladder plays badly on purpose, and so ends the most episodes.
        is_low = situation.rungs[env] >= min(0.5, situation.rungs.max())
        return bool(is_low or not self._settings.epsilon_spread)

    def figures(self, situation: Situation) -> dict[str, float]:
        if situation.evaluating:
            return {}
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


@dataclass(frozen=True)
class RecurrentState:
    frames: FrameHistory
    previous_action: NDArray[np.int64]
    lstm: Tensor

    @property
    def stored_lstm(self) -> Array:
        # A cell can grow by one a step, which a very long episode takes past float16.
        return self.lstm.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half().numpy()


def cached_values(q: Array, actions: Array) -> dict[str, Array]:
    """All of [environments, actions] that n-step first priorities need."""
    return {"q_taken": q[np.arange(len(q)), actions], "q_best": q.max(-1)}
