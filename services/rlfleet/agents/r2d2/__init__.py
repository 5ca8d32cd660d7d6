"""R2D2: recurrent, prioritized, distributed Q-learning (Kapturowski et al. 2019)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlfleet.agents.base import Agent, Objective, Policy, PortablePolicy
from rlfleet.agents.presets import extend_presets
from rlfleet.agents.q_learning.settings import CACHED_VALUES, RECURRENT
from rlfleet.agents.r2d2.settings import R2D2Settings
from rlfleet.core.table import Column, DataSpec

if TYPE_CHECKING:
    from rlfleet.agents.r2d2.acting import R2D2Network

_PRESETS = extend_presets(
    RECURRENT,
    fast_atari={
        "agent": {
            "munchausen": True,
            "max_shift": [["350k", 0], ["500k", 1]],
            "learning_rate": "cosine 5e-4 to 1e-4 over 1M",
        }
    },
    # The large network's weights are read once for each batch, so a larger batch makes a step
    # cheaper.
    paper_atari={"actor": {"envs": 32}},
)


class R2D2(Agent[R2D2Settings, "R2D2Network"]):
    """Recurrent Q-learning. As in every agent, torch loads on first use, so that checking settings
    stays quick."""

    summary = "Recurrent Q-learning from prioritized replay"
    reads_masks = True
    settings_model = R2D2Settings
    presets = _PRESETS

    def data_spec(self) -> DataSpec:
        settings = self.settings
        shape = (2, settings.network.lstm_size)
        state = Column(shape=shape, dtype="float16", kept="at_window_start")
        return settings.data_spec(settings.window(self.env), {"state": state, **CACHED_VALUES})

    def network(self) -> R2D2Network:
        from rlfleet.agents.r2d2.acting import R2D2Network

        return R2D2Network(self.env, self.settings.network)

    def policy(self, network: R2D2Network, rng: np.random.Generator) -> Policy[Any]:
        from rlfleet.agents.r2d2.acting import R2D2Policy

        return R2D2Policy(network, self.settings, self.env, rng)

    def objective(self, network: R2D2Network) -> Objective:
        from rlfleet.agents.r2d2.learning import R2D2Objective

        return R2D2Objective(network, self.settings, self.data_spec().window)

    def portable_policy(self, network: R2D2Network) -> PortablePolicy:
        from rlfleet.agents.r2d2.acting import R2D2Step

        return R2D2Step(network, self.settings)
