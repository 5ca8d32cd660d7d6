"""Epsilon-greedy exploration, Ape-X's epsilon ladder, and the betas and discounts of NGU's arms."""

import numpy as np
from numpy.typing import NDArray

from rlfleet.rl.masks import LOWEST_ALLOWED


def ladder_rungs(*, slot: int, fleet_size: int, envs: int) -> NDArray[np.float64]:
    """Returns each environment's place on the epsilon ladder, from 0 (explores most) to 1.

    Actors interleave, so each spans the ladder, and losing one leaves no gap in it.
    """
    places = np.arange(envs, dtype=np.float64) * fleet_size + slot
    return places / max(1, envs * fleet_size - 1)


def ladder_epsilons(
    rungs: NDArray[np.float64], *, base: float, spread: float
) -> NDArray[np.float64]:
    """Returns Ape-X's epsilons, base^(1 + spread x rung), for `Situation.rungs`."""
    return base ** (1 + spread * rungs)


def epsilon_greedy(
    q: NDArray[np.float32], epsilons: NDArray[np.float64] | float, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Returns an action for each row of [environments, actions] Q-values, never a masked one."""
    explore = rng.random(len(q)) < epsilons
    allowed_so_far = (q > LOWEST_ALLOWED).cumsum(-1)
    nth = rng.integers(np.maximum(1, allowed_so_far[:, -1]))
    random: NDArray[np.int64] = (allowed_so_far > nth[:, None]).argmax(-1)
    return np.where(explore, random, q.argmax(-1))


class ExtendedEpsilonGreedy:
    """Temporally extended epsilon-greedy (ez-greedy; Dabney et al. 2021).

    A random action is played n times, up to `max_repeat`, with a probability in proportion to
    1 / n^2.
    """

    def __init__(self, envs: int, max_repeat: int) -> None:
        self._cumulative_weights = np.cumsum(np.arange(1, max_repeat + 1) ** -2.0)
        self._actions, self._repeats_left = np.zeros((2, envs), np.int64)

    def reset(self, first: NDArray[np.bool_]) -> None:
        """Ends the repeats in the environments where an episode begins."""
        self._repeats_left[first] = 0

    def select(
        self, q: NDArray[np.float32], epsilon: float, rng: np.random.Generator
    ) -> NDArray[np.int64]:
        """Returns an action for each row of Q-values. A repeat ends if its action is masked."""
        envs, weights = len(q), self._cumulative_weights
        if len(weights) == 1:
            # With no further draws, a seeded run acts as it does with plain epsilon-greedy.
            return epsilon_greedy(q, epsilon, rng)
        repeating = (self._repeats_left > 0) & (q[np.arange(envs), self._actions] > LOWEST_ALLOWED)
        exploring = rng.random(envs) < epsilon
        repeats = exploring * weights.searchsorted(weights[-1] * rng.random(envs))
        self._repeats_left = np.where(repeating, self._repeats_left - 1, repeats)
        new_actions = epsilon_greedy(q, exploring.astype(np.float64), rng)
        self._actions = np.where(repeating, self._actions, new_actions)
        return self._actions


def behavior_probabilities(
    q: NDArray[np.float32], actions: NDArray[np.int64], epsilons: NDArray[np.float64] | float
) -> NDArray[np.float64]:
    """Returns the probability that `epsilon_greedy` chose each action, greedily or at random."""
    by_chance: NDArray[np.float64] = epsilons / np.maximum(1, (q > LOWEST_ALLOWED).sum(-1))
    return np.where(actions == q.argmax(-1), 1 - epsilons + by_chance, by_chance)


def sigmoid_ladder(count: int) -> NDArray[np.float64]:
    """Returns NGU's spacing of betas: from exactly 0 to exactly 1, with most near the ends."""
    inner = np.arange(1, count - 1)
    rungs = 1 / (1 + np.exp(-10 * (2 * inner - (count - 2)) / max(1, count - 2)))
    return np.concatenate([[0.0], rungs, [1.0]])


def discount_ladder(count: int, *, first: float, last: float) -> NDArray[np.float64]:
    """Returns discounts whose horizons are evenly spaced on a logarithmic scale."""
    share = np.linspace(0, 1, count)
    return 1 - (1 - first) ** (1 - share) * (1 - last) ** share


def two_part_discount_ladder(
    count: int, *, first: float, middle: float, last: float
) -> NDArray[np.float64]:
    """Returns Agent57's discounts. The first quarter falls to `middle` on a sigmoid, and the rest
    go on from there."""
    quarter = count // 4
    top = first + (middle - first) * sigmoid_ladder(quarter)
    return np.concatenate([top, discount_ladder(count - quarter, first=middle, last=last)])
