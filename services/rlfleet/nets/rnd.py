"""Random network distillation (RND; Burda et al. 2019), as NGU and RND-PPO use it."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rlfleet.core.spaces import EnvSpec
from rlfleet.nets.encoders import Projection
from rlfleet.nets.initialization import kaiming_init, orthogonal_init
from rlfleet.nets.normalization import RunningMoments, StateDict
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.nets.settings import EncoderSettings

_LARGEST_INPUT = 5.0


class RND(nn.Module):
    """A predictor learns to match a fixed random network, and errs most on what it has seen least.

    The random network is part of the weights, so every process and every restart has the same one.
    """

    def __init__(self, random: nn.Module, predictor: nn.Module) -> None:
        super().__init__()
        self.random, self.predictor = random.requires_grad_(False), predictor

    def squared_errors(self, inputs: Sequence[Tensor]) -> Tensor:
        """Returns (predictor(x) - random(x))^2 as [T, B, size]. It is both bonus and loss."""
        errors: Tensor = self.predictor(inputs).float() - self.random(inputs).float()
        return errors.square()


class LifelongRND(RND):
    """NGU's RND, which reads the same preprocessed observations as the Q-network."""

    def __init__(self, preprocessor: Preprocessor, settings: EncoderSettings, size: int) -> None:
        super().__init__(*(Projection(preprocessor, settings, size) for _ in range(2)))
        kaiming_init(self.random)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Returns the summed squared error as [T, B]."""
        return self.squared_errors(inputs).sum(-1)


class NormalizedRND(RND):
    """The paper's RND, with a deeper predictor, on single frames that are normalized by pixel."""

    is_rewarded: Tensor
    """It is true once the environment has paid any reward."""

    def __init__(self, env: EnvSpec, settings: EncoderSettings, size: int) -> None:
        single = settings.model_copy(update={"frame_stack": 1})
        preprocessor = Preprocessor(env, single)
        random = Projection(preprocessor, single, size)
        predictor = nn.Sequential(Projection(preprocessor, single, size))
        for _ in range(2):
            predictor.extend([nn.ReLU(), nn.Linear(size, size)])
        super().__init__(random, predictor)
        orthogonal_init(self, math.sqrt(2))
        self.preprocessor = preprocessor
        shapes: list[tuple[int, ...]] = [image.shape for image in preprocessor.image_inputs]
        if preprocessor.vector_size:
            shapes.append((preprocessor.vector_size,))
        self._moments = [RunningMoments(*shape) for shape in shapes]
        self.input_moments = nn.ModuleList(self._moments)
        self.return_moments = RunningMoments()
        self.register_buffer("is_rewarded", torch.tensor(False))

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        """Returns the mean squared error as [T, B]."""
        inputs = [
            moments.normalize(x, _LARGEST_INPUT)
            for moments, x in zip(self._moments, self.preprocessor(observations), strict=True)
        ]
        return self.squared_errors(inputs).mean(-1)

    def merged_moments(
        self, observations: Mapping[str, Tensor], valid: Tensor
    ) -> dict[RunningMoments, StateDict]:
        """Returns each input's next moments. It reads a row at a time: as float64, images are
        large."""

        def row(index: int, part: int) -> tuple[Tensor, Tensor]:
            frames = {name: x[index, None] for name, x in observations.items()}
            inputs: list[Tensor] = self.preprocessor(frames)
            return inputs[part][0], valid[index]

        return {
            moments: moments.merged(row(i, part) for i in range(len(valid)))
            for part, moments in enumerate(self._moments)
        }
