"""DQN's own settings."""

from typing import Annotated

from pydantic import Field

from rlfleet.agents.qlearning.settings import QNetworkSettings, QSettings
from rlfleet.core.settings import PositiveNumber
from rlfleet.core.units import Count


class DQNNetworkSettings(QNetworkSettings):
    dense_encoder: bool = False
    """End the encoder with a hidden layer. Otherwise the head reads the torso, and `features` and
    `layer_norm` have no effect."""
    dueling: bool = True
    """Make Q-values from a state value and advantages."""
    rescale_values: bool = False
    """Learn values on R2D2's compressed scale, which suits returns of any size."""


class DQNSettings(QSettings):
    network: DQNNetworkSettings = DQNNetworkSettings()

    n_step: Annotated[Count, Field(ge=1, le=1000)] = 3
    """Rewards in a target before it bootstraps. Fewer at an episode's end."""
    double_q: bool = True
    """The online network chooses the action to bootstrap from, and the target network values it."""
    actor_priorities: bool = True
    """Actors give each new transition its error as its priority. Otherwise it gets the largest
    priority that the learner has seen."""
    huber_threshold: PositiveNumber | None = None
    """Larger errors count linearly. By default all are squared."""
