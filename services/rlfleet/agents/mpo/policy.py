"""How MPO acts."""

import numpy as np

from rlfleet.agents.base import Decision, Policy, Situation
from rlfleet.agents.frames import FrameHistory
from rlfleet.agents.mpo.network import MPONetwork
from rlfleet.agents.mpo.settings import MPOSettings
from rlfleet.core.spaces import EnvSpec, Step
from rlfleet.rl.distributions import Categoricals, Gaussians


class MPOPolicy(Policy[FrameHistory]):
    def __init__(
        self, network: MPONetwork, settings: MPOSettings, env: EnvSpec, rng: np.random.Generator
    ) -> None:
        self._network, self._settings, self._env, self._rng = network, settings, env, rng

    def initial_state(self, envs: int) -> FrameHistory:
        return FrameHistory.blank(self._env, envs, self._network.preprocessor.history)

    def act(self, step: Step, state: FrameHistory, situation: Situation) -> Decision[FrameHistory]:
        frames, rng = state.push(step), self._rng
        parameters = self._network.policy(self._network.preprocessor(frames.tensors()))
        if not self._network.is_discrete:
            gaussians = Gaussians(*parameters.chunk(2, dim=-1))
            actions = gaussians.mean if situation.evaluating else gaussians.sample(rng)
            return Decision(actions.numpy(), {}, frames)
        policy = Categoricals(parameters, [self._env.action.count])
        if situation.evaluating:
            actions = policy.best(rng, self._settings.evaluation_epsilon)
        else:
            actions = policy.or_random(policy.sample(rng), rng, self._settings.epsilon)
        return Decision(actions[:, 0].numpy(), {}, frames)
