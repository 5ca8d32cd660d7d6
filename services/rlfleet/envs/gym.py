"""Gymnasium environments, stepped one after another in the actor's own process."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlfleet.core.errors import Refusal, RunFailure
from rlfleet.core.spaces import ActionSpec, Array, EnvSpec, Step
from rlfleet.envs.base import VectorEnv
from rlfleet.envs.observations import BadValue, leaves_of

log = logging.getLogger(__name__)

GymEnv = gymnasium.Env[Any, Any]

# An environment has recovered from its faults once it ends an episode or takes this many steps.
_STEPS_TO_RECOVER = 1000
_FAULTS_IN_A_ROW = 10
_LARGEST_REWARD = float(np.finfo(np.float32).max)


@dataclass
class _Slot:
    env: GymEnv | None
    seed: int | None
    needs_reset: bool = True
    episode_step: int = 0
    faults: int = 0


class GymEnvs(VectorEnv):
    """An environment that raises or returns bad numbers is named, dropped and built again.

    With `strict`, the first fault is raised instead.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[], GymEnv],
        *,
        count: int,
        seed: int,
        strict: bool = False,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.count = count
        self._name = name
        self._build = build
        self._strict = strict
        self._on_progress = on_progress
        self._rng = np.random.default_rng(seed)
        self._busy = 0

        env = build()
        self._slots = [_Slot(None if i else env, self._new_seed()) for i in range(count)]
        self._leaves = list(leaves_of(env.observation_space))
        if not self._leaves:
            raise Refusal(f"The observation space of {name} is empty. Give it something to show.")
        observations = {leaf.name: leaf.spec for leaf in self._leaves}
        has_image = any(spec.kind == "image" for spec in observations.values())
        self._first_action = int(np.ravel(getattr(env.action_space, "start", 0))[0])
        self.spec = EnvSpec(
            kind="image" if has_image else "vector",
            observations=observations,
            action=_action_spec(env.action_space),
        )

    def reset(self) -> Step:
        for slot in self._slots:
            slot.needs_reset = True
        return self.step(np.zeros(self.count, np.int64))

    def step(self, actions: Array) -> Step:
        step = Step(
            {
                n: np.empty((self.count, *s.shape), s.dtype)
                for n, s in self.spec.observations.items()
            },
            np.zeros(self.count, np.float32),
            *np.zeros((3, self.count), bool),
        )
        for index, action in enumerate(actions.tolist()):
            self._busy = index
            while not self._try_step(index, action, step):
                pass
        return step

    def close(self) -> None:
        for slot in self._slots:
            self._discard(slot)

    def whereabouts(self) -> str:
        step = self._slots[self._busy].episode_step
        return f"environment {self._busy} of {self._name}, at step {step} of its episode"

    def _try_step(self, index: int, action: int, step: Step) -> bool:
        slot = self._slots[index]
        self._on_progress()
        try:
            if slot.needs_reset:
                self._start_episode(slot, index, step)
            else:
                self._advance(slot, index, action, step)
        except Exception as error:
            if self._strict:
                raise
            self._replace(slot, error)
            return False
        return True

    def _start_episode(self, slot: _Slot, index: int, step: Step) -> None:
        slot.episode_step = 0
        if slot.env is None:
            slot.env = self._build()
        result = slot.env.reset(seed=slot.seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise BadValue("reset() must return (observation, info)")
        self._write_observation(result[0], index, step)
        step.first[index] = True
        slot.seed, slot.needs_reset = None, False

    def _advance(self, slot: _Slot, index: int, action: int, step: Step) -> None:
        assert slot.env is not None
        slot.episode_step += 1
        result = slot.env.step(action + self._first_action)
        if len(result) != 5:
            raise BadValue(
                "step() must return (observation, reward, terminated, truncated, info), "
                f"not {len(result)} values"
            )
        observation, raw_reward, terminated, truncated, _ = result
        reward = raw_reward if type(raw_reward) is float else float(np.asarray(raw_reward).item())
        if not abs(reward) <= _LARGEST_REWARD:
            raise BadValue(f"reward is not finite ({reward})")
        self._write_observation(observation, index, step)
        slot.needs_reset = bool(terminated or truncated)
        step.reward[index] = reward
        step.terminal[index] = bool(terminated)
        step.last[index] = slot.needs_reset
        if slot.needs_reset or slot.episode_step >= _STEPS_TO_RECOVER:
            slot.faults = 0

    def _write_observation(self, observation: Any, index: int, step: Step) -> None:
        for leaf in self._leaves:
            step.observations[leaf.name][index] = leaf.read(observation)

    def _replace(self, slot: _Slot, error: Exception) -> None:
        is_bad_value = isinstance(error, BadValue)
        cause = str(error) if is_bad_value else f"it raised {type(error).__name__}: {error}"
        fault = f"In {self.whereabouts()}, {cause}."
        self.faults += 1
        slot.faults += 1
        if slot.faults >= _FAULTS_IN_A_ROW:
            raise RunFailure(f"{fault} That is its {slot.faults}th fault in a row.") from error
        log.warning(
            "%s The episode is dropped and the environment replaced.",
            fault,
            exc_info=None if is_bad_value else error,
        )
        self._discard(slot)
        slot.seed, slot.needs_reset = self._new_seed(), True

    def _discard(self, slot: _Slot) -> None:
        env, slot.env = slot.env, None
        # A broken environment may well fail to close too.
        with contextlib.suppress(Exception):
            if env is not None:
                env.close()

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**31 - 1))


def _action_spec(space: spaces.Space[Any]) -> ActionSpec:
    if isinstance(space, spaces.Discrete):
        return ActionSpec(kind="discrete", count=int(space.n), description=str(space))
    is_continuous = isinstance(space, spaces.Box)
    return ActionSpec(kind="continuous" if is_continuous else "other", description=str(space))
