"""Playing whole episodes with the evaluation policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlfleet.actor.episodes import EpisodeReturns
from rlfleet.agents.base import Policy, Situation
from rlfleet.core.evaluation import DEFAULT_MAX_EPISODE_STEPS
from rlfleet.envs.base import VectorEnv


@dataclass(frozen=True)
class Scores:
    returns: list[float]
    capped: int
    """Episodes cut short at the step limit."""


@torch.inference_mode()
def play_episodes(
    policy: Policy[Any],
    envs: VectorEnv,
    *,
    updates: int,
    max_steps: int = DEFAULT_MAX_EPISODE_STEPS,
    on_step: Callable[[], None] = lambda: None,
) -> Scores:
    """One episode in each environment. Taking the first few to end would favour short ones."""
    situation = Situation(np.ones(envs.count), updates, evaluating=True)
    tally = EpisodeReturns(envs.count)
    finished: dict[int, float] = {}
    state, step = policy.initial_state(envs.count), envs.reset()
    for _ in range(max_steps):
        on_step()
        decision = policy.act(step, state, situation)
        state, step = decision.state, envs.step(decision.actions)
        for env, episode_return in tally.add(step):
            finished.setdefault(env, episode_return)
        if len(finished) == envs.count:
            break
    returns = [finished.get(env, float(tally.running[env])) for env in range(envs.count)]
    return Scores(returns, capped=envs.count - len(finished))
