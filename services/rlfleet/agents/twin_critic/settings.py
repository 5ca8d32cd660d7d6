"""The hyperparameters and presets that SAC and TD3 share."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from rlfleet.agents.presets import EMPTY_PRESETS, PAPER_LEARNER, SMALL_ENCODER, extend_presets
from rlfleet.agents.settings import (
    LearningRate,
    MaxGradientNorm,
    NStep,
    OffPolicySettings,
    ReplayRatio,
)
from rlfleet.core.settings import PositiveCount
from rlfleet.core.units import Count, Number
from rlfleet.nets.settings import EncoderSettings, Sizes

PolicyDelay = Annotated[
    PositiveCount, Field(description="The actor takes a step once in this many updates.")
]
AveragingPeriod = Annotated[
    PositiveCount,
    Field(description="The target networks move by `tau` once in this many updates."),
]


class TwinCriticNetworkSettings(EncoderSettings):
    """The shape of the actor and the critics."""

    hidden_sizes: Sizes = (256, 256)
    """The actor and each critic have hidden layers of these widths (`net_arch`). They read the
    encoder's features if there are images or your own encoder, and otherwise the vectors."""
    critics: Annotated[Count, Field(ge=1, le=64)] = 2
    """Targets take the lowest value of this many critics (`n_critics`)."""
    critic_layer_norm: bool = False
    """The critics' hidden layers have LayerNorm."""
    standardise_vectors: bool = False
    """Vector observations are normalized by the running mean and standard deviation of the
    sampled batches (`norm_obs`)."""

    @model_validator(mode="before")
    @classmethod
    def _features_are_the_last_hidden_layer(cls, values: Any) -> Any:
        """They are not, since the hidden layers come after the encoder here."""
        return values


class TwinCriticSettings(OffPolicySettings):
    """The hyperparameters of both agents."""

    network: TwinCriticNetworkSettings = TwinCriticNetworkSettings()

    replay_ratio: ReplayRatio = 256
    learning_rate: LearningRate = 3e-4
    # The papers do not clip, and ordinary gradients stay far below this.
    max_gradient_norm: MaxGradientNorm = 1e6
    n_step: NStep = 1
    policy_delay: PolicyDelay = 1
    target_period: AveragingPeriod = 1
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.005
    """The target networks move this share of the way to the online ones (Polyak averaging)."""


COMMON = extend_presets(
    EMPTY_PRESETS,
    fast={
        "agent": {
            "network": SMALL_ENCODER | {"hidden_sizes": [128, 128], "standardise_vectors": True},
            "batch_size": 128,
            "replay_ratio": 128,
            "learning_rate": [["60%", 1e-3], ["100%", 1e-4]],
            "policy_delay": 2,
            "target_period": 2,
            "tau": 0.03,
            "publish_period": 50,
        },
        "run": {"steps": 100_000},
        "actor": {"envs": 4},
        "replay": {"min_steps": 5_000},
    },
    fast_image={
        "agent": {
            "network": {"critic_layer_norm": True},
            "replay_ratio": 32,
            "n_step": 3,
            "learning_rate": 5e-4,
        },
        "replay": {"max_steps": 100_000},
    },
    paper={"run": {"steps": 1_000_000}, "actor": {"envs": 1}, "learner": PAPER_LEARNER},
)
