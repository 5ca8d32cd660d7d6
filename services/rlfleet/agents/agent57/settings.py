"""Agent57's own settings."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from rlfleet.agents.ngu.settings import NGUSettings, NonNegative
from rlfleet.core.settings import Section, Share
from rlfleet.core.units import Count
from rlfleet.rl.families import discount_ladder, two_part_discount_ladder

Episodes = Annotated[Count, Field(ge=1, le=100_000)]

# Its first quarter needs two ends.
_FEWEST_ARMS_FOR_TWO_PARTS = 8


class BanditSettings(Section):
    window: Episodes = 160
    """The latest episodes that the bandit of each environment remembers."""
    epsilon: Share = 0.5
    """How often it plays a random arm."""
    bonus: NonNegative = 1
    """What an arm that has been played once gets on top of its return."""
    evaluator_window: Episodes = 3600
    """The same as `window`, for the evaluator's bandit."""
    evaluator_epsilon: Share = 0.01
    """The same as `epsilon`, for the evaluator's bandit."""


class Agent57Settings(NGUSettings):
    bandit: BanditSettings = BanditSettings()

    first_discount: Share | None = None
    """Arm 0's gamma, if it is not `discount`. The first quarter of the arms fall from it to
    `discount`."""

    def discounts(self) -> NDArray[np.float64]:
        arms, first, last = self.network.arms, self.first_discount, self.last_discount
        if first is None:
            return super().discounts()
        if arms < _FEWEST_ARMS_FOR_TWO_PARTS:
            return discount_ladder(arms, first=first, last=last)
        return two_part_discount_ladder(arms, first=first, middle=self.discount, last=last)
