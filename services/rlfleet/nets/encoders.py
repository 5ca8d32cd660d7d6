"""Encoders, which turn any mix of images and vectors into one feature vector for each step."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from rlfleet.nets.dense import Dense
from rlfleet.nets.own_encoder import OwnEncoder
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.nets.settings import NATURE_CONVOLUTIONS, EncoderSettings

Activation = Callable[[], nn.Module]
"""It builds the activation of the dense layers. Convolutions always have ReLU."""

_relu = partial(nn.ReLU, inplace=True)


class ImageTorso(nn.Module):
    """Runs `layers` in channels-last memory, from [N, H, W, C] to [N, size]."""

    layers: nn.Sequential
    size: int

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.layers(images.permute(0, 3, 1, 2))
        return maps.permute(0, 2, 3, 1).flatten(1)


class ConvolutionTorso(ImageTorso):
    """A plain stack of convolutions, such as the Nature CNN."""

    def __init__(self, shape: tuple[int, int, int], layers: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        height, width, channels = shape
        self.layers = nn.Sequential()
        for out_channels, kernel, stride in layers:
            side = min(height, width)
            if side <= 2 * kernel and stride > 1:
                # A board of a few cells has no detail to spare.
                kernel, stride = min(3, kernel), 1
            kernel = min(kernel, side)
            padding = _padding(height, kernel, stride), _padding(width, kernel, stride)
            self.layers.append(nn.Conv2d(channels, out_channels, kernel, stride, padding))
            self.layers.append(nn.ReLU(inplace=True))
            height = (height + 2 * padding[0] - kernel) // stride + 1
            width = (width + 2 * padding[1] - kernel) // stride + 1
            channels = out_channels
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.size = height * width * channels


def _padding(side: int, kernel: int, stride: int) -> int:
    """Returns the least padding at both ends with which the strides reach the last pixel."""
    return next(pad for pad in range(stride) if (side + 2 * pad - kernel) % stride <= pad)


class ImpalaTorso(ImageTorso):
    """Impala's ResNet (Espeholt et al. 2018, figure 3)."""

    def __init__(
        self, shape: tuple[int, int, int], stages: Sequence[int], grid: int | None
    ) -> None:
        super().__init__()
        height, width, channels = shape
        self.layers = nn.Sequential()
        for out_channels in stages:
            self.layers.append(nn.Conv2d(channels, out_channels, 3, padding=1))
            self.layers.append(nn.MaxPool2d(3, stride=2, padding=1))
            self.layers.extend(ResidualBlock(out_channels) for _ in range(2))
            height, width, channels = math.ceil(height / 2), math.ceil(width / 2), out_channels
        if grid and max(height, width) > grid:
            window = math.ceil(height / grid), math.ceil(width / grid)
            self.layers.append(nn.MaxPool2d(window, ceil_mode=True))
            height, width = math.ceil(height / window[0]), math.ceil(width / window[1])
        self.layers.append(nn.ReLU())
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.size = height * width * channels


class ResidualBlock(nn.Module):
    """Two convolutions with a skip connection, each after its ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(maps.relu()).relu_())
        return maps + change


def _image_torso(shape: tuple[int, int, int], settings: EncoderSettings) -> ImageTorso:
    if settings.encoder == "impala":
        return ImpalaTorso(shape, settings.impala_channels, settings.impala_grid)
    is_nature = settings.encoder == "nature"
    return ConvolutionTorso(shape, NATURE_CONVOLUTIONS if is_nature else settings.convolutions)


class Torso(nn.Module):
    """A CNN for each image and a dense layer for the vectors, with their outputs joined, or else
    the user's own encoder.

    It reads a `Preprocessor`'s output, and returns [T, B, size].
    """

    def __init__(
        self, preprocessor: Preprocessor, settings: EncoderSettings, activation: Activation = _relu
    ) -> None:
        super().__init__()
        self.torsos = nn.ModuleList()
        self.own = OwnEncoder(preprocessor, settings) if settings.has_own_encoder else None
        if self.own is not None:
            self.size = self.own.size
        else:
            images = [_image_torso(image.shape, settings) for image in preprocessor.image_inputs]
            self.torsos.extend(images)
            self.size = sum(torso.size for torso in images)
            if preprocessor.vector_size and settings.hidden_sizes:
                self.torsos.append(nn.Identity())
                self.size += preprocessor.vector_size
            elif preprocessor.vector_size:
                layer = Dense(preprocessor.vector_size, settings.vector_size)
                self.torsos.append(nn.Sequential(layer, activation()))
                self.size += settings.vector_size
        self.output = nn.Sequential()

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        rows = [x.flatten(0, 1) for x in inputs]
        if self.own is not None:
            parts = [self.own(rows)]
        else:
            parts = [torso(x) for torso, x in zip(self.torsos, rows, strict=True)]
        features: Tensor = self.output(parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1))
        return features.reshape(*inputs[0].shape[:2], -1)


class Encoder(Torso):
    """The feature extractor: a `Torso` and one hidden layer, or those of `hidden_sizes`.

    It reads a `Preprocessor`'s output, and returns [T, B, size].
    """

    def __init__(
        self, preprocessor: Preprocessor, settings: EncoderSettings, activation: Activation = _relu
    ) -> None:
        super().__init__(preprocessor, settings, activation)
        for size in (settings.hidden_sizes or ())[:-1]:
            self.output.extend([Dense(self.size, size), activation()])
            self.size = size
        self.output.append(Dense(self.size, settings.features))
        if settings.layer_norm:
            self.output.append(nn.LayerNorm(settings.features))
        self.output.append(activation())
        self.size = settings.features


class Projection(Torso):
    """A `Torso` of `convolutions` with a linear output of any size, for measuring novelty.

    It never takes the chosen encoder: two copies of a pretrained one would agree on every input.
    Of a longer frame stack than `preprocessor` gives, it reads the newest frames.
    """

    def __init__(self, preprocessor: Preprocessor, settings: EncoderSettings, size: int) -> None:
        plain = settings.model_copy(update={"encoder": "cnn", "hidden_sizes": None})
        super().__init__(preprocessor, plain)
        self.output.append(Dense(self.size, size))
        self.size = size
        self._channels = [image.shape[-1] for image in preprocessor.image_inputs]

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        newest = [x[..., -channels:] for x, channels in zip(inputs, self._channels, strict=False)]
        return super().forward([*newest, *inputs[len(newest) :]])
