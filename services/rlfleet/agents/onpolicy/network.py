"""A policy and its values, with the statistics that scale their inputs and rewards."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlfleet.agents.onpolicy.settings import ActorCriticSettings
from rlfleet.core.spaces import ACTION_MASK, EnvSpec
from rlfleet.nets.encoder import Encoder, initialise_orthogonally
from rlfleet.nets.moments import Moments
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.nets.recurrent import ResettingLSTM

_LARGEST_INPUT = 10.0
# Beyond these, densities overflow.
_LOG_STD_RANGE = -10.0, 10.0


class Outputs(NamedTuple):
    parameters: Tensor
    """[T, B, ...], for `rl.distributions.distribution`."""
    values: Tensor
    """[T, B, heads]."""
    state: Tensor


class Tower(nn.Module):
    def __init__(self, preprocessor: Preprocessor, settings: ActorCriticSettings) -> None:
        super().__init__()
        activation = nn.Tanh if settings.activation == "tanh" else nn.ReLU
        self.encoder = Encoder(preprocessor, settings, activation)
        size = settings.lstm_size
        self.core = ResettingLSTM(settings.features, size) if size else None
        self.size = settings.features + size

    def forward(
        self, inputs: Sequence[Tensor], first: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        features: Tensor = self.encoder(inputs).view(*first.shape, -1)
        if self.core is None:
            return features.float(), state
        starts = first.any(1).nonzero()[:, 0].tolist()
        remembered, state = self.core(features, state, first, starts)
        return torch.cat([features.float(), remembered.float()], dim=-1), state


class ActorCritic(nn.Module):
    is_measurement: Tensor

    def __init__(self, env: EnvSpec, settings: ActorCriticSettings, value_heads: int) -> None:
        super().__init__()
        self.preprocessor, action = Preprocessor(env, settings), env.action
        self.towers = nn.ModuleList(
            Tower(self.preprocessor, settings) for _ in range(settings.state_shape[0])
        )
        size = settings.features + settings.lstm_size
        self.policy_head = nn.Linear(size, sum(action.choices) or action.size)
        self.value_head = nn.Linear(size, value_heads)
        initialise_orthogonally(self.towers, math.sqrt(2))
        initialise_orthogonally(self.policy_head, 0.01)
        initialise_orthogonally(self.value_head, 1.0)
        self.log_std = None
        if action.kind == "continuous":
            self.log_std = nn.Parameter(torch.full((action.size,), float(settings.first_log_std)))

        self.standardises = settings.standardise_vectors and self.preprocessor.vector_size > 0
        self.vector_moments = Moments(self.preprocessor.vector_size * self.standardises)
        self.return_moments = Moments()
        self.register_buffer("is_measurement", _measurements(env), persistent=False)

    def forward(
        self, stacks: Mapping[str, Tensor], first: Tensor, state: Tensor, *, acting: bool = False
    ) -> Outputs:
        """`first` is [T, B], and `stacks` are [history + 1, T x B, ...].

        While acting, the values mean nothing, as they may not have been computed.
        """
        inputs = raw = self.preprocessor(stacks)
        if self.standardises:
            scaled = self.vector_moments.standardised(raw[-1], _LARGEST_INPUT)
            inputs = [*raw[:-1], torch.where(self.is_measurement, scaled, raw[-1])]
        has_memory = state.shape[-1] > 0
        towers = list(self.towers)[: 1 if acting and not has_memory else None]
        features, states = zip(
            *(tower(inputs, first, state[:, i]) for i, tower in enumerate(towers)), strict=True
        )
        # Probabilities must be the same on the actor, which computes in float32.
        with torch.autocast(first.device.type, enabled=False):
            parameters = self.policy_head(features[0])
            values = parameters if acting else self.value_head(features[-1])
        if self.log_std is None:
            flags = raw[-1].view(*first.shape, -1)
            parameters = self.preprocessor.mask.over_parts(parameters, [flags])
        else:
            log_std = self.log_std.clamp(*_LOG_STD_RANGE).expand_as(parameters)
            parameters = torch.cat([parameters, log_std], dim=-1)
        return Outputs(parameters, values, torch.stack(states, dim=1) if has_memory else state)


def _measurements(env: EnvSpec) -> Tensor:
    """Which entries of the joined vector are worth standardising, unlike one-hot codes."""
    flags = []
    for name, spec in env.observations.items():
        if spec.kind != "image":
            is_measurement = spec.kind == "vector" and name != ACTION_MASK
            flags += [is_measurement] * (sum(spec.categories) or spec.shape[0])
    return torch.tensor(flags, dtype=torch.bool)
