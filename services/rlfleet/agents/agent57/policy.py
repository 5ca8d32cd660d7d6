"""Agent57 acts as NGU does, but learns which arm to play."""

from functools import partial

import numpy as np

from rlfleet.agents.agent57.bandit import Bandits, Indices
from rlfleet.agents.agent57.settings import BanditSettings
from rlfleet.agents.base import Situation
from rlfleet.agents.ngu.network import NGUNetwork
from rlfleet.agents.ngu.policy import NGUPolicy


class Agent57Policy(NGUPolicy):
    practises = True


class MetaController:
    """A bandit for each environment of an actor, or one for all those of an evaluator."""

    def __init__(
        self, network: NGUNetwork, settings: BanditSettings, rng: np.random.Generator
    ) -> None:
        self._network, self._settings = network, settings
        self._new_bandits = partial(Bandits, arms=network.arms, bonus=settings.bonus, rng=rng)
        self._evaluators = self._new_bandits(
            1, window=settings.evaluator_window, epsilon=settings.evaluator_epsilon
        )
        self._actors: Bandits | None = None
        # Environments and actors begin on different arms, so that all are played from the start.
        self._first_arm = int(rng.integers(network.arms))

    def choose(self, envs: Indices, situation: Situation) -> Indices:
        if not situation.evaluating:
            return self._bandits(situation).choose(envs, self._first_arm + envs)
        if situation.practising:
            return self._evaluators.choose(np.zeros_like(envs), envs)
        counts, means = self._evaluators.tally(np.zeros(1, np.int64))
        if counts.any():
            # If these weights are kept as the best, they must be played with the same arm.
            self._network.evaluation_arm.fill_(int(means.argmax()))
        return np.full_like(envs, int(self._network.evaluation_arm))

    def record(self, env: int, arm: int, episode_return: float, situation: Situation) -> None:
        if situation.practising:
            self._evaluators.record(0, arm, episode_return)
        # The warm-up's random play says nothing about an arm.
        elif situation.updates and not situation.evaluating:
            self._bandits(situation).record(env, arm, episode_return)

    def _bandits(self, situation: Situation) -> Bandits:
        settings = self._settings
        self._actors = self._actors or self._new_bandits(
            len(situation.rungs), window=settings.window, epsilon=settings.epsilon
        )
        return self._actors
