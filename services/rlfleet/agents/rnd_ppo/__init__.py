"""PPO with an intrinsic reward from random network distillation (RND; Burda et al. 2019)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlfleet.agents.base import Objective, Policy
from rlfleet.agents.on_policy import OnPolicyAgent
from rlfleet.agents.rnd_ppo.settings import PRESETS, RNDPPOSettings

if TYPE_CHECKING:
    from rlfleet.agents.on_policy.networks import ActorCritic


class RNDPPO(OnPolicyAgent[RNDPPOSettings]):
    """PPO with one value head for the extrinsic reward and one for the intrinsic reward."""

    summary = "PPO with a bonus for new states, for sparse rewards"
    settings_model = RNDPPOSettings
    presets = PRESETS
    value_heads = 2

    def policy(self, network: ActorCritic, rng: np.random.Generator) -> Policy[Any]:
        from rlfleet.agents.on_policy.networks import AgentNetwork
        from rlfleet.agents.rnd_ppo.acting import FirstVisitPolicy

        if not self.settings.first_visits_only:
            return super().policy(network, rng)
        assert isinstance(network, AgentNetwork)
        return FirstVisitPolicy(network, self.settings, self.env, rng)

    def objective(self, network: ActorCritic) -> Objective:
        from rlfleet.agents.rnd_ppo.learning import RNDPPOObjective

        return RNDPPOObjective(network, self.settings, self.env)
