"""Agent57's hyperparameters and presets."""

from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from rlfleet.agents.ngu import settings as ngu
from rlfleet.agents.ngu.settings import ArmDiscount, NGUSettings
from rlfleet.agents.presets import extend_presets
from rlfleet.core.settings import NonNegativeNumber, Section, Share
from rlfleet.core.units import Count
from rlfleet.rl.exploration import discount_ladder, two_part_discount_ladder

Episodes = Annotated[Count, Field(ge=1, le=100_000)]

# The first quarter of the two-part discount ladder needs two ends.
_FEWEST_ARMS_FOR_TWO_PARTS = 8


class BanditSettings(Section):
    """The hyperparameters of the meta-controller, a sliding-window UCB bandit."""

    window: Episodes = 160
    """Each environment's bandit remembers this many of its latest episodes."""
    epsilon: Share = 0.5
    """The bandit plays a random arm with this probability."""
    bonus: NonNegativeNumber = 1
    """The UCB exploration bonus is this, divided by the square root of an arm's episode count."""
    evaluator_window: Episodes = 3600
    """The evaluator's bandit uses this in place of `window`."""
    evaluator_epsilon: Share = 0.01
    """The evaluator's bandit uses this in place of `epsilon`."""


class Agent57Settings(NGUSettings):
    """Agent57's hyperparameters."""

    bandit: BanditSettings = BanditSettings()

    first_discount: ArmDiscount | None = None
    """If set, this is arm 0's discount factor, and the first quarter of the arms fall from it to
    `discount`."""

    @model_validator(mode="after")
    def _windows_hold_every_arm(self) -> Self:
        for name in ("window", "evaluator_window"):
            if getattr(self.bandit, name) <= self.network.arms:
                raise ValueError(
                    f"bandit.{name} must be more than network.arms ({self.network.arms}), or the "
                    f"bandit would only ever try the arms in turn. Set agent.bandit.{name} to "
                    f"{5 * self.network.arms} or so"
                )
        return self

    def discounts(self) -> NDArray[np.float64]:
        arms, first, middle = self.network.arms, self.first_discount, self.discount
        if first is None:
            return super().discounts()
        last = min(middle, self.last_discount)
        if arms < _FEWEST_ARMS_FOR_TWO_PARTS:
            return discount_ladder(arms, first=first, last=last)
        return two_part_discount_ladder(arms, first=first, middle=middle, last=last)


PRESETS = extend_presets(
    ngu.PRESETS,
    fast={
        "agent": {
            "network": {"separate_values": True},
            "beta": 0.1,
            "bandit": {"evaluator_window": 40, "evaluator_epsilon": 0.2},
        }
    },
    fast_image={
        "agent": {"episodic_intrinsic_return": False, "epsilon_spread": 3},
        "actor": {"envs": 32},
    },
    paper={
        "agent": {
            "network": {"separate_values": True},
            "sequence_length": 160,
            "sequence_stride": 80,
            "importance_exponent": 0,
            "first_discount": 0.9999,
        },
        "run": {"steps": 22_500_000_000},
        "replay": {"min_steps": 500_000},
    },
)
