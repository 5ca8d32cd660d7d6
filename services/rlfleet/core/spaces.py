"""What an environment shows and accepts, as plain data, and one step of a vector of them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Array = NDArray[Any]
EnvKind = Literal["atari", "image", "vector"]


class Spec(BaseModel):
    """Plain data that travels in the manifest."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ObservationSpec(Spec):
    """One array of the observation. Images are height x width x channels; the rest are flat."""

    kind: Literal["image", "vector", "categories"]
    shape: tuple[int, ...]
    dtype: str
    categories: tuple[int, ...] = ()
    """How many values each entry takes, counted from 0."""


class ActionSpec(Spec):
    kind: Literal["discrete", "continuous", "other"]
    count: int = 0
    """The number of discrete actions, counted from 0."""
    description: str


class EnvSpec(Spec):
    kind: EnvKind
    observations: dict[str, ObservationSpec]
    action: ActionSpec


@dataclass(frozen=True, slots=True)
class Step:
    """What each environment of a vector shows now. Every array has the environment first.

    An episode's final observation is a step of its own, marked `last`. The action that answers it
    is ignored, and the next step is `first`. So all environments stay in lockstep, and a time limit
    can bootstrap from the true final observation.

    `first` without a `last` before it means that the episode was abandoned after a fault.
    """

    observations: dict[str, Array]
    reward: NDArray[np.float32]
    """Earned on the way to this observation. Zero where `first`."""
    terminal: NDArray[np.bool_]
    """No value lies beyond this observation. With `last` unset, play goes on (a lost life)."""
    first: NDArray[np.bool_]
    last: NDArray[np.bool_]
