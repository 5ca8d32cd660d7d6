"""The Ape-X epsilon ladder (Horgan et al. 2018), spread over every environment of a fleet."""

import numpy as np
from numpy.typing import NDArray


def ladder_rungs(*, slot: int, fleet_size: int, envs: int) -> NDArray[np.float64]:
    """Each environment's place on the ladder, from 0 (explores most) to 1.

    Actors interleave, so each spans the ladder, and losing one leaves no gap in it.
    """
    places = np.arange(envs, dtype=np.float64) * fleet_size + slot
    return places / max(1, envs * fleet_size - 1)


def ladder_epsilons(
    rungs: NDArray[np.float64], *, base: float, spread: float
) -> NDArray[np.float64]:
    return base ** (1 + spread * rungs)


def epsilon_greedy(
    q: NDArray[np.float32], epsilons: NDArray[np.float64] | float, rng: np.random.Generator
) -> NDArray[np.int64]:
    """One action for each row of q, which is [environments, actions]."""
    count, actions = q.shape
    explore = rng.random(count) < epsilons
    return np.where(explore, rng.integers(actions, size=count), q.argmax(-1))


def behaviour_probabilities(
    q: NDArray[np.float32], actions: NDArray[np.int64], epsilons: NDArray[np.float64] | float
) -> NDArray[np.float64]:
    """How likely `epsilon_greedy` was to choose each action, by the coin or otherwise."""
    by_chance = epsilons / np.float64(q.shape[-1])
    return np.where(actions == q.argmax(-1), 1 - epsilons + by_chance, by_chance)
