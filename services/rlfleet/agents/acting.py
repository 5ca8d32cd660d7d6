"""A policy that runs an agent's tensor step, with frame stacking, on the network's device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rlfleet.agents.base import (
    Decision,
    Policy,
    PortablePolicy,
    Situation,
    TensorDecision,
    TensorStep,
)
from rlfleet.core.spaces import Array, EnvSpec, Step

if TYPE_CHECKING:
    from torch import Tensor, nn

PREVIOUS_ACTION = "previous_action"


@dataclass(frozen=True)
class ActingState:
    """What a `TensorPolicy` remembers of its environments, on the network's device."""

    frames: Mapping[str, Tensor]
    """The frame stacks are [history + 1, environments, ...], oldest first. Rows from before an
    episode's start are zeros, as in the learner's batches."""
    tensors: Mapping[str, Tensor]
    """This is the tensor step's own state."""


class TensorPolicy(Policy[ActingState]):
    """Runs the step that `rlfleet export` writes, for actors and for evaluation too.

    It does the frame stacking, carries the state, and moves observations to the device. `explore`
    then turns the step's outputs into actions on the host, so a seed draws the same on every
    device. A part of the state that is named `previous_action` is set to the action that was
    played.
    """

    runs_on_any_device = True

    def __init__(self, tensor_step: PortablePolicy, network: nn.Module, env: EnvSpec) -> None:
        self.tensor_step, self.env = tensor_step, env
        self.device = next(network.parameters()).device
        self._is_on_host = self.device.type == "cpu"

    def explore(
        self, decision: TensorDecision, state: Mapping[str, Tensor], situation: Situation
    ) -> tuple[Array, Mapping[str, Array]]:
        """Returns the actions to play, and the extra columns to store with them.

        `state` is the one that the step was given. By default, the step's greedy actions are
        played.
        """
        return decision.actions.numpy(force=True), {}

    def initial_state(self, envs: int) -> ActingState:
        import torch

        rows, shapes = self.tensor_step.history + 1, self.tensor_step.state_shapes()
        frames = {
            name: torch.zeros(
                rows, envs, *spec.shape, dtype=getattr(torch, spec.dtype), device=self.device
            )
            for name, spec in self.env.observations.items()
        }
        tensors = {n: torch.zeros(envs, *shape, device=self.device) for n, shape in shapes.items()}
        return ActingState(frames, tensors)

    def act(self, step: Step, state: ActingState, situation: Situation) -> Decision[ActingState]:
        frames, first = self._stacked(state.frames, step), self.on_device(step.first)
        tensor_step = TensorStep(frames, self.on_device(step.reward), first)
        decision = self.tensor_step.act(tensor_step, state.tensors)
        actions, extras = self._select(decision, state, situation)
        tensors = decision.state
        if PREVIOUS_ACTION in tensors:
            tensors = {**tensors, PREVIOUS_ACTION: self.on_device(actions.astype("float32"))}
        return Decision(actions, extras, replace(state, frames=frames, tensors=tensors))

    def on_device(self, array: Array) -> Tensor:
        """Moves an array to the network's device. On a CPU, the tensor shares its memory."""
        import torch

        tensor = torch.from_numpy(array)
        return tensor if self._is_on_host else tensor.to(self.device, non_blocking=True)

    def _select(
        self, decision: TensorDecision, state: ActingState, situation: Situation
    ) -> tuple[Array, Mapping[str, Array]]:
        """A policy whose exploration has a memory overrides this, and extends `ActingState`."""
        return self.explore(decision, state.tensors, situation)

    def _stacked(self, earlier: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        """Returns each frame stack with the newest frame added, and cleared if an episode began."""
        import torch

        newest = {name: self.on_device(step.observations[name][None]) for name in earlier}
        if not self.tensor_step.history:
            return newest
        frames = {name: torch.cat([rows[1:], newest[name]]) for name, rows in earlier.items()}
        if step.first.any():
            starting = self.on_device(step.first.nonzero()[0])
            for rows in frames.values():
                rows[:-1].index_fill_(1, starting, 0)
        return frames
