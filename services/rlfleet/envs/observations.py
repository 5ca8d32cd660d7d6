"""Reading any Gymnasium observation as a few named arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rlfleet.core.errors import Refusal
from rlfleet.core.spaces import Array, ObservationSpec

_SMALLEST_IMAGE_SIDE = 5


class BadValue(Exception):
    """An environment returned something that must not be learned from."""


@dataclass(frozen=True)
class Leaf:
    """One array inside an observation."""

    path: tuple[str | int, ...]
    spec: ObservationSpec
    declared_shape: tuple[int, ...]
    channels_first: bool = False
    start: Array | int = 0

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path)) or "observation"

    def read(self, observation: Any) -> Array:
        """The leaf's value in the shape of its spec. May share memory with the observation."""
        try:
            for key in self.path:
                observation = observation[key]
            value = np.asarray(observation)
        except (KeyError, IndexError, TypeError, ValueError):
            raise BadValue(f"{self.name} is missing, or is not an array") from None
        self._check_form(value)
        if self.spec.kind == "categories":
            value = (value - self.start).reshape(-1)
            if (value < 0).any() or (value >= self.spec.categories).any():
                raise BadValue(f"{self.name} is outside its space")
        elif self.channels_first:
            value = np.moveaxis(value, 0, -1)
        return self._convert(value).reshape(self.spec.shape)

    def _check_form(self, value: Array) -> None:
        if value.dtype.kind not in "biuf":
            raise BadValue(f"{self.name} holds {value.dtype} values, not numbers")
        if value.shape != self.declared_shape and _squeezed(value.shape) != _squeezed(
            self.declared_shape
        ):
            raise BadValue(
                f"{self.name} has shape {value.shape}, but its space says {self.declared_shape}"
            )

    def _convert(self, value: Array) -> Array:
        stored = value
        if value.dtype != self.spec.dtype:
            with np.errstate(all="ignore"):
                stored = value.astype(self.spec.dtype)
        if stored.dtype.kind == "f":
            if not np.isfinite(stored).all():
                raise BadValue(f"{self.name} is not finite")
        elif stored is not value and not np.array_equal(stored, value):
            raise BadValue(
                f"{self.name} holds {value.dtype} values that do not fit its space's {stored.dtype}"
            )
        return stored


def leaves_of(space: spaces.Space[Any], path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from leaves_of(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            yield from leaves_of(part, (*path, index))
    elif isinstance(space, spaces.Box):
        yield _box_leaf(space, path)
    elif isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        yield Leaf(path, ObservationSpec(kind="vector", shape=(size,), dtype="uint8"), space.shape)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        spec = ObservationSpec(
            kind="categories", shape=counts.shape, dtype="int32", categories=counts.tolist()
        )
        yield Leaf(path, spec, space.shape or (), start=np.asarray(space.start, np.int64))
    else:
        where = f" at {'/'.join(map(str, path))}" if path else ""
        raise Refusal(
            f"The observation space has a {type(space).__name__}{where}, which no agent can read. "
            "Wrap the environment so that it shows only Box, Discrete, MultiDiscrete and "
            "MultiBinary spaces, alone or in a Dict or Tuple."
        )


def _box_leaf(space: spaces.Box, path: tuple[str | int, ...]) -> Leaf:
    shape = space.shape
    dtype = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
    channels_first = len(shape) == 3 and shape[0] < shape[2] and shape[0] < shape[1]
    image = (*shape[1:], shape[0]) if channels_first else (*shape, 1)[:3]
    # A matrix of floats is more often a table of features than a picture.
    may_be_image = len(shape) == 3 or (len(shape) == 2 and dtype == "uint8")
    if may_be_image and min(image[:2]) >= _SMALLEST_IMAGE_SIDE:
        spec = ObservationSpec(kind="image", shape=image, dtype=dtype)
        return Leaf(path, spec, shape, channels_first)
    size = int(np.prod(shape))
    return Leaf(path, ObservationSpec(kind="vector", shape=(size,), dtype=dtype), shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)
