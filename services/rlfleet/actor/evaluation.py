"""Playing whole episodes with the evaluation policy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    figures: dict[str, float]
    """What the policy says of how it played."""


@torch.inference_mode()
def play_episodes(
    policy: Policy[Any],
    envs: VectorEnv,
    *,
    updates: int,
    max_steps: int = DEFAULT_MAX_EPISODE_STEPS,
    on_step: Callable[[], None] = lambda: None,
) -> Scores:
    """One scored episode in each environment, after any practice that the policy wants."""
    situation = Situation(np.ones(envs.count), updates, evaluating=True)
    while policy.wants_practice():
        _play_round(policy, envs, replace(situation, practising=True), max_steps, on_step)
    return _play_round(policy, envs, situation, max_steps, on_step)


def _play_round(
    policy: Policy[Any],
    envs: VectorEnv,
    situation: Situation,
    max_steps: int,
    on_step: Callable[[], None],
) -> Scores:
    """Each environment's first episode. Taking the first few to end would favour short ones."""
    tally = EpisodeReturns(envs.count)
    finished: dict[int, float] = {}
    state, step = policy.initial_state(envs.count), envs.reset()
    for _ in range(max_steps):
        on_step()
        decision = policy.act(step, state, situation)
        state, step = decision.state, envs.step(decision.actions)
        for env, episode_return in tally.add(step):
            if env not in finished:
                finished[env] = episode_return
                policy.end_episode(env, episode_return, situation)
        if len(finished) == envs.count:
            break
    capped = [env for env in range(envs.count) if env not in finished]
    for env in capped:
        finished[env] = float(tally.running[env])
        policy.end_episode(env, finished[env], situation)
    returns = [finished[env] for env in range(envs.count)]
    return Scores(returns, len(capped), policy.figures(situation))
