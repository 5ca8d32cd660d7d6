"""DQN's network: an encoder and a head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlfleet.agents.dqn.settings import DQNNetworkSettings
from rlfleet.core.spaces import EnvSpec
from rlfleet.nets.encoder import Encoder, Torso
from rlfleet.nets.heads import DuelingHead, PlainHead
from rlfleet.nets.preprocessing import Preprocessor


class DQNNetwork(nn.Module):
    largest_priority: Tensor
    """Kept by the learner. It is here so that it reaches the actors with the weights."""

    def __init__(self, env: EnvSpec, settings: DQNNetworkSettings) -> None:
        super().__init__()
        self.preprocessor = Preprocessor(env, settings)
        self.encoder = (
            Encoder(self.preprocessor, settings)
            if settings.dense_encoder
            else Torso(self.preprocessor, settings)
        )
        head = DuelingHead if settings.dueling else PlainHead
        self.head = head(self.encoder.size, settings.head_size, env.action.count)
        self.register_buffer("largest_priority", torch.ones(()))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """From the preprocessor's output for one row, to Q-values [B, actions]."""
        return self.preprocessor.mask.over_combinations(self.head(self.encoder(inputs)), inputs)[0]
