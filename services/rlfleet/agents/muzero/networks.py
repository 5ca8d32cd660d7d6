"""MuZero's three networks: representation, dynamics and prediction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlfleet.agents.muzero.settings import MuZeroNetworkSettings
from rlfleet.core.spaces import EnvSpec
from rlfleet.nets.encoders import Encoder
from rlfleet.nets.heads import PlainHead
from rlfleet.nets.initialization import kaiming_init
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.rl.mcts import ModelOutput
from rlfleet.rl.value_transforms import logits_to_scalar

_SMALLEST_RANGE = 1e-5
_LONGEST_SIDE = 6
_READOUT_PLANES = 16
# Players are taken to alternate, until the model learns where they do not.
_FIRST_TURN_LOGIT = 4.0
# In this unit, a win, a draw and a loss each fall in a bin of their own, which is easier to learn.
_GAME_UNIT = 1 / 3


class StateLayers(NamedTuple):
    """The layers that depend on whether the latent state is a vector or planes."""

    representation: nn.Module
    """It maps a preprocessor's output to [T, B, ...] states."""
    dynamics: nn.Module
    readout: nn.Module
    """It maps states to [N, readout_size]."""
    readout_size: int
    state_size: int


def vector_layers(
    preprocessor: Preprocessor, settings: MuZeroNetworkSettings, actions: int
) -> StateLayers:
    """Builds MLPs for a latent state that is a vector."""
    size = settings.state_size
    encoder = Encoder(preprocessor, settings)
    dynamics = _Dynamics(
        nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size, bias=False)),
        (actions, size),
        nn.Sequential(nn.LayerNorm(size), nn.ReLU(inplace=True), nn.Linear(size, size)),
    )
    representation = nn.Sequential(encoder, nn.Linear(encoder.size, size))
    return StateLayers(representation, dynamics, nn.LayerNorm(size), size, size)


def plane_layers(
    preprocessor: Preprocessor, settings: MuZeroNetworkSettings, actions: int
) -> StateLayers:
    """Builds the paper's residual networks, for a latent state of planes."""
    planes = settings.planes
    representation = _PlaneRepresentation(preprocessor, settings)
    dynamics = _Dynamics(
        _convolution(planes, planes),
        (actions, planes),
        nn.Sequential(*_activation(planes), *_blocks(planes, settings.blocks)),
    )
    readout = nn.Sequential(
        nn.Conv2d(planes, _READOUT_PLANES, 1), *_activation(_READOUT_PLANES), nn.Flatten()
    )
    cells = representation.grid[0] * representation.grid[1]
    return StateLayers(representation, dynamics, readout, _READOUT_PLANES * cells, planes * cells)


class _Dynamics(nn.Module):
    """Returns a state plus its change. An action adds a learned constant to each entry or plane, as
    a one-hot input would."""

    def __init__(self, first: nn.Module, codes: tuple[int, int], rest: nn.Module) -> None:
        super().__init__()
        self.first, self.codes, self.rest = first, nn.Embedding(*codes), rest

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        codes = self.codes(actions)
        hidden = self.first(states) + (codes if states.ndim == 2 else codes[..., None, None])
        change: Tensor = self.rest(hidden)
        return states + change


class _PlaneRepresentation(nn.Module):
    """Sums all images, downsampled to the grid of the first, and the vectors."""

    def __init__(self, preprocessor: Preprocessor, settings: MuZeroNetworkSettings) -> None:
        super().__init__()
        planes, vector_size = settings.planes, preprocessor.vector_size
        shapes = [image.shape for image in preprocessor.image_inputs]
        halvings = [_halvings(max(shape[:2])) for shape in shapes]
        height, width = (math.ceil(side / 2 ** halvings[0]) for side in shapes[0][:2])
        self.grid = height, width
        self.images = nn.ModuleList(
            _downsampling(shape[2], planes, count)
            for shape, count in zip(shapes, halvings, strict=True)
        )
        self.vectors = nn.Linear(vector_size, planes) if vector_size else None
        self.tower = nn.Sequential(*_blocks(planes, settings.blocks))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        parts = [
            functional.adaptive_avg_pool2d(shrink(x.flatten(0, 1).permute(0, 3, 1, 2)), self.grid)
            for shrink, x in zip(self.images, inputs, strict=False)
        ]
        if self.vectors is not None:
            parts.append(self.vectors(inputs[-1].flatten(0, 1))[..., None, None])
        return torch.unflatten(self.tower(sum(parts)), 0, inputs[0].shape[:2])


def _halvings(side: int) -> int:
    return ((side - 1) // _LONGEST_SIDE).bit_length()


def _downsampling(channels: int, planes: int, halvings: int) -> nn.Sequential:
    """Builds the paper's layers, whose four halvings take 96 to 6. A small image skips the
    first."""
    first, second = (2 if halvings > stage else 1 for stage in (3, 2))
    narrow = (planes + 1) // 2
    layers = [_convolution(channels, narrow, first), *_activation(narrow), *_blocks(narrow, 2)]
    layers += [_convolution(narrow, planes, second), *_activation(planes)]
    for _ in range(halvings - (first == 2) - (second == 2)):
        layers += [*_blocks(planes, 3), nn.AvgPool2d(3, stride=2, padding=1)]
    return nn.Sequential(*layers)


class _ResidualBlock(nn.Module):
    """Two convolutions with a skip connection."""

    def __init__(self, planes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _convolution(planes, planes),
            *_activation(planes),
            _convolution(planes, planes),
            nn.GroupNorm(1, planes),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return functional.relu(maps + self.layers(maps))


def _blocks(planes: int, count: int) -> list[nn.Module]:
    return [_ResidualBlock(planes) for _ in range(count)]


def _convolution(channels: int, planes: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(channels, planes, 3, stride, padding=1, bias=False)


def _activation(planes: int) -> list[nn.Module]:
    # BatchNorm would make an item's loss depend on the others.
    return [nn.GroupNorm(1, planes), nn.ReLU(inplace=True)]


def min_max_normalize(states: Tensor) -> Tensor:
    """Scales each state to [0, 1] by its own extremes, so that no unroll can blow it up."""
    states, axes = states.float(), tuple(range(1, states.ndim))
    above_lowest = states - states.amin(axes, keepdim=True)
    return above_lowest / above_lowest.amax(axes, keepdim=True).clamp(min=_SMALLEST_RANGE)


class LearnedModel(nn.Module):
    """The representation, dynamics and prediction networks (the paper's h, g and f)."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        settings: MuZeroNetworkSettings,
        actions: int,
        *,
        has_rival: bool = False,
    ) -> None:
        """`preprocessor` only gives the shapes of the observations. With `has_rival`, the model
        also predicts whether a move passes the turn to the other player."""
        super().__init__()
        has_own_shape = settings.encoder != "cnn" or settings.hidden_sizes
        has_planes = settings.planes and preprocessor.image_names and not has_own_shape
        layers = (plane_layers if has_planes else vector_layers)(preprocessor, settings, actions)
        self.representation, self.dynamics = layers.representation, layers.dynamics
        self.readout, self.state_size = layers.readout, layers.state_size
        self.actions, self._mask = actions, preprocessor.mask
        self.unit = settings.support_unit * (_GAME_UNIT if has_rival else 1.0)
        """The support counts rewards and values in this unit."""
        self._number_bins = 2 * (2 * settings.support + 1)
        self._output_sizes = [self._number_bins, actions] + [1] * has_rival
        self.head = PlainHead(layers.readout_size, settings.head_size, sum(self._output_sizes))
        kaiming_init(self.representation, self.head.hidden)
        self._initialize_scalar_heads(settings.support)
        if has_rival:
            nn.init.constant_(self.head.output.bias[-1:], _FIRST_TURN_LOGIT)

    @torch.no_grad()
    def _initialize_scalar_heads(self, support: int) -> None:
        """Starts rewards and values at zero, so that the first searches follow no noise.

        The far bins start all but empty, or the first updates would flatten the states just to
        empty them.
        """
        bins, scalars = torch.arange(-support, support + 1), slice(self._number_bins)
        self.head.output.weight[scalars] = 0
        self.head.output.bias[scalars] = -2.5 * bins.square().log1p().repeat(2)

    def represent(self, inputs: Sequence[Tensor]) -> Tensor:
        """Maps the preprocessor's output to states [T x B, ...]."""
        return min_max_normalize(self.representation(inputs).flatten(0, 1))

    def next_states(self, states: Tensor, actions: Tensor) -> Tensor:
        return min_max_normalize(self.dynamics(states, actions))

    def logits(self, states: Tensor) -> list[Tensor]:
        """Returns the reward and value logits as [N, 2, bins], and the policy's as [N, actions].

        With a rival, there follows the logit that the turn has just passed, as [N, 1].
        """
        scalars, *others = self.head(self.readout(states)).split(self._output_sizes, dim=-1)
        return [scalars.unflatten(-1, (2, -1)), *others]

    def scalars(self, logits: Tensor) -> Tensor:
        """Returns the rewards or values that the logits predict."""
        return logits_to_scalar(logits) * self.unit

    def initial_inference(self, inputs: Sequence[Tensor]) -> ModelOutput:
        """Returns the roots of a search. Only here is it known which actions are allowed."""
        root = self._predict(self.represent(inputs))
        rows = [x.flatten(0, 1) for x in inputs]
        return root._replace(logits=self._mask.over_combinations(root.logits, rows))

    def recurrent_inference(self, states: Tensor, actions: Tensor) -> ModelOutput:
        """Predicts what follows each action in each state."""
        return self._predict(self.next_states(states, actions))

    def _predict(self, states: Tensor) -> ModelOutput:
        scalars, policy, *turn = self.logits(states)
        reward, value = self.scalars(scalars).unbind(-1)
        return ModelOutput(states, reward, value, policy, turn[0][:, 0] > 0 if turn else None)


class MuZeroNetwork(nn.Module):
    """The learned model with its preprocessor."""

    progress: Tensor
    """This is the fraction of the run that is done. It is here so that it reaches the actors."""

    def __init__(self, env: EnvSpec, settings: MuZeroNetworkSettings) -> None:
        super().__init__()
        self.preprocessor = Preprocessor(env, settings)
        self.model = LearnedModel(
            self.preprocessor, settings, env.action.count, has_rival=len(env.players) == 2
        )
        self.register_buffer("progress", torch.zeros(()))

    def begin_fine_tuning(self, *, is_same_env: bool) -> None:
        """Forgets how far the other run had come."""
        self.progress.zero_()
