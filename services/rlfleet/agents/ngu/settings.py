"""NGU's hyperparameters and presets."""

from typing import Annotated, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from rlfleet.agents.presets import extend_presets
from rlfleet.agents.q_learning.settings import RECURRENT, RecurrentNetworkSettings, SequenceSettings
from rlfleet.core.schedules import Scheduled
from rlfleet.core.settings import NonNegativeNumber, PositiveCount, Section, Share
from rlfleet.core.units import Count, Number
from rlfleet.rl.exploration import discount_ladder, sigmoid_ladder

# Ladders are spaced by horizon, which a discount of 1 does not have.
ArmDiscount = Annotated[Number, Field(ge=0, lt=1)]


class NGUNetworkSettings(RecurrentNetworkSettings):
    """The shape of NGU's networks."""

    arms: Annotated[Count, Field(ge=2, le=256)] = 32
    """The family has this many policies (the paper's N mixtures). Arm 0 ignores the intrinsic
    reward, and the last weights it most."""
    separate_values: bool = False
    """The extrinsic and the intrinsic reward each have a Q-network of their own, as in Agent57."""
    embedding_size: PositiveCount = 32
    """The episodic memory stores embeddings of this size."""
    novelty_size: PositiveCount = 128
    """The inverse dynamics classifier and RND's output have this width."""
    single_frame_novelty: bool = False
    """The embedding and RND read only the newest frame of each stack. Otherwise an old state
    counts as new whenever it is reached from another one."""

    @property
    def streams(self) -> int:
        return 2 if self.separate_values else 1


class CuriositySettings(Section):
    """The hyperparameters of the intrinsic reward."""

    memory_size: Annotated[Count, Field(ge=1, le=10_000_000)] = 30_000
    """Each environment's episodic memory holds this many of its episode's latest steps."""
    neighbours: PositiveCount = 10
    """The episodic reward compares each step with this many nearest neighbors (`k`)."""
    max_modulator: Annotated[Number, Field(ge=1)] = 5
    """Lifelong novelty from RND multiplies the episodic reward by at most this (`L`). One turns it
    off."""
    statistics_window: PositiveCount | None = None
    """The running statistics of distances and RND errors cover about this many of an actor's latest
    steps. If unset, they cover all."""
    trained_steps: PositiveCount = 5
    """The embedding and the RND predictor train on this many last steps of each sequence."""
    learning_rate: Scheduled[NonNegativeNumber] = 5e-4
    """The embedding and the RND predictor use this learning rate. It may be a schedule."""
    weight_decay: NonNegativeNumber = 1e-5
    """The embedding and its inverse dynamics classifier use this L2 weight decay."""


class NGUSettings(SequenceSettings):
    """NGU's hyperparameters."""

    network: NGUNetworkSettings = NGUNetworkSettings()
    curiosity: CuriositySettings = CuriositySettings()

    beta: NonNegativeNumber = 0.3
    """The last arm multiplies the intrinsic reward by this."""
    discount: ArmDiscount = 0.997
    """Arm 0 uses this discount factor (`gamma`)."""
    last_discount: ArmDiscount = 0.99
    """The last arm's discount factor is this, or `discount` if that is less."""
    episodic_intrinsic_return: bool = True
    """The intrinsic return ends at a terminal state, so exploring arms avoid even a winning one.
    Otherwise it bootstraps there, as at a time limit. That needs `network.separate_values`."""
    trace_decay: Share = 0.95
    """This is Retrace's `lambda`."""
    target_epsilon: Share = 0.01
    """Retrace's epsilon-greedy target policy uses this epsilon."""
    relabel_period: Annotated[Count, Field(ge=2)] | None = None
    """One sequence in this many trains arm 0, whichever arm played it, so that arm 0 learns sooner
    what the exploring arms find. If unset, each trains its own arm."""

    def betas(self) -> NDArray[np.float64]:
        return self.beta * sigmoid_ladder(self.network.arms)

    def discounts(self) -> NDArray[np.float64]:
        last = min(self.discount, self.last_discount)
        return discount_ladder(self.network.arms, first=self.discount, last=last)


NGUSettingsT = TypeVar("NGUSettingsT", bound=NGUSettings)


PRESETS = extend_presets(
    RECURRENT,
    fast={
        "agent": {
            "network": {"arms": 8, "single_frame_novelty": True},
            "curiosity": {"memory_size": 2_000, "statistics_window": 20_000, "trained_steps": 1},
            "beta": 0.003,
            "last_discount": 0.95,
            "relabel_period": 3,
        }
    },
    fast_vector={
        "agent": {
            "network": {"features": 64, "lstm_size": 64, "head_size": 64, "novelty_size": 64},
            "curiosity": {"trained_steps": 8},
            "target_period": 20,
            "last_discount": 0.99,
        },
        "actor": {"envs": 32},
    },
    paper={
        "agent": {
            "network": {"frame_stack": 1},
            "adam_epsilon": 1e-4,
            "target_period": 1500,
            "evaluation_epsilon": 0.01,
        },
        "run": {"steps": 8_750_000_000},
        "actor": {"weights_period": 100},
        "replay": {"min_steps": 250_000, "max_steps": 5_000_000},
    },
)
