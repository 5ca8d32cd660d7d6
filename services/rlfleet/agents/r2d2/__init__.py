"""R2D2: recurrent, prioritised, distributed Q-learning (Kapturowski et al. 2019)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlfleet.agents.base import Agent, Objective, Policy
from rlfleet.agents.r2d2.presets import PRESETS
from rlfleet.agents.r2d2.settings import R2D2Settings
from rlfleet.core.settings import Preset
from rlfleet.core.spaces import EnvKind
from rlfleet.core.table import Column, DataSpec, Window

if TYPE_CHECKING:
    from rlfleet.agents.r2d2.network import R2D2Network


class R2D2(Agent[R2D2Settings, "R2D2Network"]):
    """The parts that need torch load on first use, so that checking settings stays quick."""

    summary = "Recurrent Q-learning from prioritised replay"
    settings_model = R2D2Settings

    @classmethod
    def preset(cls, name: Preset, kind: EnvKind) -> dict[str, Any]:
        return PRESETS[name][kind]

    def data_spec(self) -> DataSpec:
        settings = self.settings
        state_shape = (2, settings.network.lstm_size)
        return DataSpec(
            window=Window(
                history=max(1, settings.network.frame_history(self.env)),
                burn_in=settings.burn_in,
                length=settings.sequence_length,
                stride=settings.sequence_stride,
            ),
            chunk_length=max(16, settings.sequence_stride),
            extras={
                "state": Column(shape=state_shape, dtype="float16", kept="at_window_start"),
                "q_taken": Column(dtype="float32", kept="on_actor"),
                "q_best": Column(dtype="float32", kept="on_actor"),
            },
            batch_size=settings.batch_size,
            replay_ratio=settings.replay_ratio,
            priority_exponent=settings.priority_exponent,
        )

    def network(self) -> R2D2Network:
        from rlfleet.agents.r2d2.network import R2D2Network

        return R2D2Network(self.env, self.settings.network)

    def policy(self, network: R2D2Network, rng: np.random.Generator) -> Policy[Any]:
        from rlfleet.agents.r2d2.policy import R2D2Policy

        return R2D2Policy(network, self.settings, self.env, rng)

    def objective(self, network: R2D2Network) -> Objective:
        from rlfleet.agents.r2d2.objective import R2D2Objective

        return R2D2Objective(network, self.settings, self.data_spec().window)
