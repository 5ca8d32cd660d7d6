"""BTR's hyperparameters and presets. The defaults are the paper's, but for the encoder."""

from typing import Annotated, Literal

from pydantic import Field

from rlfleet.agents.presets import DEEPER_ATARI, extend_presets
from rlfleet.agents.q_learning.settings import (
    COMMON,
    FeedForwardNetworkSettings,
    Munchausen,
    MunchausenScale,
    MunchausenTemperature,
    QSettings,
)
from rlfleet.agents.settings import (
    AdamEpsilon,
    BatchSize,
    ImportanceExponent,
    MaxGradientNorm,
    NStep,
    PriorityExponent,
    ReplayRatio,
    TargetPeriod,
)
from rlfleet.core.settings import PositiveCount, PositiveNumber, Share
from rlfleet.core.trees import merge
from rlfleet.core.units import Count


class BTRNetworkSettings(FeedForwardNetworkSettings):
    """The shape of BTR's network."""

    distribution: Literal["iqn", "quantile", "hl_gauss", "scalar"] = "iqn"
    """The head gives quantiles at random fractions (IQN), quantiles at fixed ones (QR-DQN), a
    histogram that is trained by cross-entropy (HL-Gauss), or only the mean."""
    quantiles: Annotated[Count, Field(ge=1, le=1000)] = 8
    """`iqn` and `quantile` give this many quantiles for each action."""
    bins: Annotated[Count, Field(ge=2, le=10_000)] = 51
    """`hl_gauss` has this many bins."""
    max_value: PositiveNumber = 10
    """The bins of `hl_gauss` reach from minus this value to plus it."""
    noisy: bool = False
    """The head's layers have learned Gaussian noise (NoisyNet), which actors explore with."""
    spectral_norm: bool = False
    """The residual convolutions of the `impala` encoder have spectral normalization."""


class BTRSettings(QSettings):
    """BTR's hyperparameters."""

    network: BTRNetworkSettings = BTRNetworkSettings()

    batch_size: BatchSize = 256
    replay_ratio: ReplayRatio = 4
    target_period: TargetPeriod = 500
    adam_epsilon: AdamEpsilon = 0.005 / 256
    max_gradient_norm: MaxGradientNorm = 10
    priority_exponent: PriorityExponent = 0.2
    importance_exponent: ImportanceExponent = 0.2

    n_step: NStep = 3
    initial_n_step: Annotated[Count, Field(ge=1, le=1000)] | None = None
    """The n-step return starts at this length, and moves geometrically to `n_step`."""
    initial_discount: Share | None = None
    """The discount starts here, and its distance from 1 moves geometrically to that of
    `discount`."""
    anneal_updates: PositiveCount = 10_000
    """`initial_n_step` and `initial_discount` are annealed over this many updates, as in BBF."""

    munchausen: Munchausen = True
    munchausen_temperature: MunchausenTemperature = 0.03
    munchausen_scale: MunchausenScale = 0.9

    def n_step_at(self, updates: int) -> int:
        return round(self._annealed(self.initial_n_step or self.n_step, self.n_step, updates))

    def discount_at(self, updates: int) -> float:
        first = self.discount if self.initial_discount is None else self.initial_discount
        return 1 - self._annealed(1 - first, 1 - self.discount, updates)

    def _annealed(self, first: float, last: float, updates: int) -> float:
        done = min(1.0, updates / self.anneal_updates)
        return float(first ** (1 - done) * last**done)


PRESETS = extend_presets(
    COMMON,
    fast={
        "agent": {
            "network": {"dense_encoder": True, "distribution": "quantile", "quantiles": 16},
            "batch_size": 128,
            "target_period": 100,
            "adam_epsilon": 1.5e-4,
            "priority_exponent": 0.4,
            "importance_exponent": 0.4,
        }
    },
    fast_atari=merge(
        DEEPER_ATARI,
        {
            "agent": {
                "batch_size": 96,
                "replay_ratio": 3,
                "learning_rate": "cosine 5e-4 to 1e-4 over 1M",
                "discount": 0.99,
                "initial_discount": 0.97,
                "initial_n_step": 10,
            },
            "replay": {"min_steps": 10_000, "max_steps": 1_000_000},
        },
    ),
    fast_vector={"agent": {"batch_size": 256, "discount": 0.99, "learning_rate": 1e-3}},
    paper={
        "agent": {
            "network": {
                "encoder": "impala",
                "impala_channels": [32, 64, 64],
                "impala_grid": 6,
                "spectral_norm": True,
                "noisy": True,
            },
            "epsilon": "exponential 1 to 0.01 scale 2M",
            "epsilon_spread": 0,
        },
        "run": {"steps": 50_000_000},
        "actor": {"weights_period": 64},
        "replay": {"max_steps": 2**20},
    },
    paper_atari={
        "agent": {"clip_rewards": True},
        "env": {"kwargs": {"full_action_space": False, "repeat_action_probability": 0.25}},
    },
)
