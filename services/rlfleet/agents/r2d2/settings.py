"""R2D2's hyperparameters. Its presets build on those of q_learning/settings.py."""

from rlfleet.agents.q_learning.settings import (
    Munchausen,
    MunchausenScale,
    MunchausenTemperature,
    SequenceSettings,
)
from rlfleet.core.settings import PositiveCount


class R2D2Settings(SequenceSettings):
    """R2D2's hyperparameters. The defaults are the paper's."""

    n_step: PositiveCount = 5
    """The n-step return sums this many rewards before it bootstraps, or fewer toward a sequence's
    end."""
    munchausen: Munchausen = False
    munchausen_temperature: MunchausenTemperature = 0.03
    munchausen_scale: MunchausenScale = 0.9
