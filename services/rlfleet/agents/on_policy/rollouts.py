"""Reading a batch of rollouts, which plays the part of a rollout buffer."""

import torch
from torch import Tensor

from rlfleet.agents.batch import Batch
from rlfleet.nets.indexing import gather_steps

LEARNS = "learns"


class Rollouts:
    """A view of B rollout segments, each T steps of one environment.

    Rows count from a segment's first action, and row T is the one to bootstrap from. In a
    multi-agent environment, an axis for the agents follows [T, B].
    """

    def __init__(self, batch: Batch, history: int) -> None:
        self.batch, self.history = batch, history
        self.first = batch.steps["first"][history:]

    def next(self, name: str) -> Tensor:
        """Returns a column as [T, B], at the step after each action."""
        return self.batch.steps[name][self.history + 1 :]

    def current(self, name: str) -> Tensor:
        """Returns a column as [T, B], at the step of each action."""
        return self.batch.steps[name][self.history : -1]

    @property
    def valid(self) -> Tensor:
        """It is [T, B], and false for the ignored action after an episode's last observation.

        In self-play, it is also false for the moves of the side that does not learn.
        """
        valid = self.next("valid") & ~self.first[1:]
        return valid & self.current(LEARNS) if LEARNS in self.batch.steps else valid

    @property
    def seen(self) -> Tensor:
        """It is [T, B], and false for padding and for a spare environment, which is `first` on
        every row."""
        first = self.batch.steps["first"][self.history :]
        return self.current("valid") & ~(first[:-1] & first[1:])

    def all_rows(self) -> tuple[Tensor, Tensor]:
        """Returns the row and segment indices of all steps."""
        length, count = self.first.shape[:2]
        device = self.first.device
        return torch.arange(length, device=device)[:, None], torch.arange(count, device=device)

    def stacks(self, rows: Tensor, segments: Tensor) -> dict[str, Tensor]:
        """Returns the frame stacks for rows [T, B] of segments [B], as [history + 1, T x B, ...].

        Frames of an earlier episode are zeros, as they were for the actor.
        """
        rows, segments = (x.flatten() for x in torch.broadcast_tensors(rows, segments))
        rows = rows + torch.arange(self.history + 1, device=rows.device)[:, None]
        stacks = {n: gather_steps(x, rows, segments) for n, x in self.batch.observations.items()}
        if self.history:
            starts = self.batch.steps["first"][rows[1:], segments]
            is_same_episode = starts.flip(0).cumsum(0).flip(0) == 0
            for stack in stacks.values():
                kept = is_same_episode.to(stack.dtype)
                stack[:-1].mul_(kept.view(*kept.shape, *[1] * (stack.ndim - kept.ndim)))
        return stacks
