"""The recent observations that a policy keeps to fill its frame stacks."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlfleet.core.spaces import Array, EnvSpec, Step


@dataclass(frozen=True)
class FrameHistory:
    """[history + 1, environments, ...], oldest first.

    Rows from before an episode's start are zeros, as in the learner's batches.
    """

    rows: dict[str, Array]

    @classmethod
    def blank(cls, env: EnvSpec, envs: int, history: int) -> Self:
        return cls(
            {
                name: np.zeros((history + 1, envs, *spec.shape), spec.dtype)
                for name, spec in env.observations.items()
            }
        )

    def push(self, step: Step) -> Self:
        rows = {}
        for name, old in self.rows.items():
            rows[name] = np.concatenate([old[1:], step.observations[name][None]])
            rows[name][:-1, step.first] = 0
        return type(self)(rows)

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(rows) for name, rows in self.rows.items()}
