"""How RND-PPO's actors mark the first visit to an observation within an episode."""

import zlib
from dataclasses import replace

import numpy as np

from rlfleet.agents.acting import ActingState
from rlfleet.agents.base import Decision, Situation
from rlfleet.agents.on_policy.acting import SamplingPolicy
from rlfleet.agents.rnd_ppo.settings import FIRST_VISIT
from rlfleet.core.spaces import Array, Step

# The table has a fixed size, since an episode may never end. It takes 16 KiB an environment.
_SLOTS = 4096


class EpisodicVisits:
    """Remembers the hashes of each episode's observations. A newer one takes an older one's slot,
    so a long episode forgets some."""

    def __init__(self, envs: int) -> None:
        self._hashes = np.zeros((envs, _SLOTS), np.uint32)

    def visit(self, step: Step) -> Array:
        """Records each environment's observation, and returns whether it is new in its episode."""
        hashes = [0] * len(self._hashes)
        for rows in step.observations.values():
            hashes = [zlib.crc32(row.tobytes(), h) for row, h in zip(rows, hashes, strict=True)]
        codes = np.array(hashes, np.uint32)
        places = np.arange(len(codes)), codes % _SLOTS
        # The slot implies the lowest bit, so that bit can mark a slot as used.
        codes |= 1
        self._hashes[step.first] = 0
        is_new: Array = self._hashes[places] != codes
        self._hashes[places] = codes
        return is_new


class FirstVisitPolicy(SamplingPolicy):
    """Also stores whether each observation is new in its episode.

    The record of visits belongs to the newest initial state alone.
    """

    _visits: EpisodicVisits

    def initial_state(self, envs: int) -> ActingState:
        self._visits = EpisodicVisits(envs)
        return super().initial_state(envs)

    def act(self, step: Step, state: ActingState, situation: Situation) -> Decision[ActingState]:
        decision = super().act(step, state, situation)
        if situation.evaluating:
            return decision
        return replace(decision, extras={**decision.extras, FIRST_VISIT: self._visits.visit(step)})
