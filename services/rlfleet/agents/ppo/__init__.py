"""Proximal policy optimisation (Schulman et al. 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rlfleet.agents.base import Objective
from rlfleet.agents.onpolicy.agent import OnPolicyAgent
from rlfleet.agents.ppo.presets import PRESETS
from rlfleet.agents.ppo.settings import PPOSettings
from rlfleet.core.settings import Preset
from rlfleet.core.spaces import EnvKind

if TYPE_CHECKING:
    from rlfleet.agents.onpolicy.network import ActorCritic


class PPO(OnPolicyAgent[PPOSettings]):
    summary = "Proximal policy optimisation, feed-forward or recurrent"
    settings_model = PPOSettings

    @classmethod
    def preset(cls, name: Preset, kind: EnvKind) -> dict[str, Any]:
        return PRESETS[name][kind]

    def objective(self, network: ActorCritic) -> Objective:
        from rlfleet.agents.ppo.objective import PPOObjective

        return PPOObjective(network, self.settings, self.env)
