"""What an environment shows and accepts, as plain data, and one step of a vector of them."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Array = NDArray[Any]
EnvKind = Literal["atari", "image", "vector"]

ACTION_MASK = "action_mask"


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
    full_scale: float = 255.0
    """The size of an image's largest value."""


class ActionSpec(Spec):
    kind: Literal["discrete", "continuous", "other"]
    choices: tuple[int, ...] = ()
    """How many values each part of a discrete action takes. `Discrete` has one part.

    An agent gives either the parts, each counted from 0, or one index into their combinations.
    """
    masked: bool = False
    """The last observation is ACTION_MASK: a flag for each choice of each part, end to end."""
    bounded: tuple[bool, ...] = ()
    """For each entry of a continuous action, whether -1 to 1 spans all that it can be."""
    description: str

    @property
    def count(self) -> int:
        """The combinations of a discrete action's parts."""
        return math.prod(self.choices)

    @property
    def size(self) -> int:
        """The parts or entries of one action."""
        return len(self.choices or self.bounded)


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

    @classmethod
    def blank(cls, env: EnvSpec, count: int) -> Self:
        specs = env.observations.items()
        observations = {name: np.empty((count, *s.shape), s.dtype) for name, s in specs}
        return cls(observations, np.zeros(count, np.float32), *np.zeros((3, count), bool))
