"""PPO's own settings."""

from typing import TypeVar

from rlfleet.agents.onpolicy.settings import OnPolicySettings
from rlfleet.core.settings import NonNegativeNumber, PositiveNumber


class PPOSettings(OnPolicySettings):
    clip: PositiveNumber = 0.1
    """How far a step's probability may move, as a share, before it gets no more gradient."""
    clip_values: bool = False
    """The same for values, in their own units."""
    entropy_weight: NonNegativeNumber = 0.01
    """Of the bonus for an undecided policy."""


PPOSettingsT = TypeVar("PPOSettingsT", bound=PPOSettings)
