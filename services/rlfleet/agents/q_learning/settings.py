"""Hyperparameters and presets that the Q-learning agents share. The defaults are R2D2's."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rlfleet.agents.presets import PAPER_LEARNER, SMALL_ENCODER, extend_presets
from rlfleet.agents.settings import (
    AdamEpsilon,
    BatchSize,
    Discount,
    EvaluationEpsilon,
    ImportanceExponent,
    PrioritizedSettings,
    PriorityExponent,
    ReplayRatio,
    TargetPeriod,
)
from rlfleet.core.schedules import Scheduled
from rlfleet.core.settings import NonNegativeNumber, PositiveCount, PositiveNumber, Share
from rlfleet.core.spaces import EnvSpec
from rlfleet.core.table import Column, Window
from rlfleet.core.trees import Tree
from rlfleet.core.units import Count, Number
from rlfleet.nets.settings import EncoderSettings

# An actor keeps these Q-values to compute initial priorities from n-step TD errors.
CACHED_VALUES = {
    "q_taken": Column(dtype="float32", kept="on_actor"),
    "q_best": Column(dtype="float32", kept="on_actor"),
}


Munchausen = Annotated[
    bool,
    Field(
        description="Targets are Munchausen's: they add the log-policy to the reward, and "
        "bootstrap from a soft value. Otherwise they use double Q-learning."
    ),
]
MunchausenTemperature = Annotated[
    PositiveNumber,
    Field(
        description="This is the temperature of the softmax policy (Munchausen's `tau`). It suits "
        "rewards near 1."
    ),
]
MunchausenScale = Annotated[
    Share,
    Field(description="The log-policy has this weight in the reward (Munchausen's `alpha`)."),
]


class QNetworkSettings(EncoderSettings):
    """The shape of any Q-network."""

    head_size: PositiveCount = 512
    """Each branch of the head has this many hidden units."""


class FeedForwardNetworkSettings(QNetworkSettings):
    """The shape of a feed-forward Q-network."""

    dense_encoder: bool = False
    """The encoder ends with a hidden layer, as it always does with `hidden_sizes`. Otherwise the
    head reads the torso, and `features` and `layer_norm` have no effect."""
    dueling: bool = True
    """The head is a dueling one, which makes Q-values from a state value and advantages."""


class RecurrentNetworkSettings(QNetworkSettings):
    """The shape of a recurrent Q-network."""

    lstm_size: Annotated[Count, Field(ge=0)] = 512
    """The LSTM has this hidden size. Zero leaves the LSTM out."""
    previous_action: bool = True
    """The LSTM reads the previous action, beside the previous reward."""
    skip_connection: bool = False
    """The head reads the encoder's output too, beside the LSTM's."""


class QSettings(PrioritizedSettings):
    """The hyperparameters of every Q-learning agent."""

    batch_size: BatchSize = 64
    replay_ratio: ReplayRatio = 0.8

    discount: Discount = 0.997
    target_period: TargetPeriod = 2500

    adam_epsilon: AdamEpsilon = 1e-3

    priority_exponent: PriorityExponent = 0.9
    importance_exponent: ImportanceExponent = 0.6

    epsilon: Scheduled[Share] = 0.4
    """This is the largest epsilon of epsilon-greedy exploration. As in Ape-X, each environment
    has its own from a ladder. It may be a schedule, which moves the whole ladder."""
    epsilon_spread: NonNegativeNumber = 7
    """The smallest epsilon is `epsilon` to the power of 1 plus this (Ape-X's `alpha`). Zero gives
    every environment the same epsilon."""
    evaluation_epsilon: EvaluationEpsilon = 0.001


class SequenceSettings(QSettings):
    """The hyperparameters of Q-learning from sequences."""

    network: RecurrentNetworkSettings = RecurrentNetworkSettings()

    burn_in: Annotated[Count, Field(ge=0, le=10_000)] = 40
    """This many steps warm the LSTM up before the trained ones (`burn_in_length`)."""
    sequence_length: Annotated[Count, Field(ge=1, le=10_000)] = 80
    """Each sequence has this many trained steps (`trace_length`)."""
    sequence_stride: PositiveCount = 40
    """A new sequence starts every this many steps (`sequence_period`)."""
    mean_over_time: bool = False
    """A sequence's loss is divided by `sequence_length`. This changes the effect of gradient
    clipping and of Adam's epsilon."""
    priority_max_weight: Share = 0.9
    """A sequence's largest TD error has this weight in its priority (`max_priority_weight`, R2D2's
    eta). The rest goes to the mean TD error."""
    max_shift: Scheduled[Annotated[Number, Field(ge=0, le=1000)]] = 0
    """Any images that the Q-network trains on are shifted at random by up to this many of its
    input's pixels each way, as in DrQ. All frames of a sequence move together. It may be a
    schedule, and a fraction makes the last pixel rarer."""

    @model_validator(mode="after")
    def _trains_every_step(self) -> Self:
        if self.sequence_stride > self.sequence_length:
            raise ValueError(
                f"sequence_stride ({self.sequence_stride}) is longer than sequence_length "
                f"({self.sequence_length}), so some steps would never be trained. "
                f"Set agent.sequence_stride to {self.sequence_length} or less"
            )
        return self

    def window(self, env: EnvSpec) -> Window:
        return Window(
            # At least one row, for the previous action.
            history=max(1, self.network.frame_history(env)),
            burn_in=self.burn_in,
            length=self.sequence_length,
            stride=self.sequence_stride,
        )


_PAPER: Tree = {
    "run": {"steps": 2_500_000_000},
    "actor": {"envs": 16, "weights_period": 400},
    "replay": {"min_steps": 200_000, "max_steps": 4_000_000},
    "learner": PAPER_LEARNER,
}

_FAST: Tree = {
    "agent": {
        "network": SMALL_ENCODER | {"head_size": 128},
        "batch_size": 16,
        "replay_ratio": 4,
        "discount": 0.99,
        "target_period": 50,
        "learning_rate": 5e-4,
        "adam_epsilon": 1e-6,
        "importance_exponent": 0.3,
        "evaluation_epsilon": 0.0,
        "publish_period": 32,
    },
    "run": {"steps": 1_000_000},
    "replay": {"min_steps": 5_000, "max_steps": 100_000},
}

_FAST_ATARI: Tree = {
    "agent": {"discount": 0.98, "clip_rewards": True, "evaluation_epsilon": 0.001},
    "env": {"kwargs": {"frame_size": 42, "terminal_on_life_loss": True}},
    "run": {"steps": 10_000_000},
    "actor": {"envs": 32},
    "learner": {"precision": "auto"},
}

_FAST_VECTOR: Tree = {
    "agent": {
        "batch_size": 32,
        "replay_ratio": 8,
        "discount": 0.997,
        "learning_rate": 2.5e-4,
        "importance_exponent": 0.6,
        "epsilon_spread": 3,
    },
    "run": {"steps": 200_000},
    "replay": {"min_steps": 1_000, "max_steps": 200_000},
}


COMMON = extend_presets(
    {
        "fast": {"atari": _FAST, "image": _FAST, "vector": _FAST},
        "paper": {"atari": _PAPER, "image": _PAPER, "vector": _PAPER},
    },
    fast_atari=_FAST_ATARI,
    fast_vector=_FAST_VECTOR,
    paper_atari={"env": {"kwargs": {"full_action_space": True}}},
)

RECURRENT = extend_presets(
    COMMON,
    fast={
        "agent": {
            "network": {"lstm_size": 128, "skip_connection": True},
            "burn_in": 1,
            "sequence_length": 8,
            "sequence_stride": 4,
            "mean_over_time": True,
        }
    },
)
