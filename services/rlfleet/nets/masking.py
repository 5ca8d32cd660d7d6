"""Keeping a network from choosing what the environment forbids."""

from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from rlfleet.core.spaces import ActionSpec
from rlfleet.rl.masks import FORBIDDEN


class ActionMask:
    """Reads the flags from a `Preprocessor`'s output, whose last entries they are.

    Without a mask, values pass through.
    """

    def __init__(self, action: ActionSpec) -> None:
        self._choices, self._is_used = list(action.choices), action.masked

    def over_parts(self, values: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """The last axis of `values` has each part's choices, end to end."""
        return values.where(self._flags(inputs), FORBIDDEN) if self._is_used else values

    def over_combinations(self, values: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """The last axis of `values` has every combination of the parts' choices."""
        if not self._is_used:
            return values
        parts = self._flags(inputs).split(self._choices, dim=-1)
        allowed = reduce(lambda a, b: (a[..., None] & b[..., None, :]).flatten(-2), parts)
        return values.where(allowed, FORBIDDEN)

    def _flags(self, inputs: Sequence[Tensor]) -> Tensor:
        flags = inputs[-1][..., -sum(self._choices) :] > 0
        # Padding has no flags set.
        return flags | ~flags.any(-1, keepdim=True)
