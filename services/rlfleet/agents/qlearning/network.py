"""A recurrent Q-network: encoder, LSTM, dueling head. Its outputs are rescaled Q-values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlfleet.agents.qlearning.settings import RecurrentNetworkSettings
from rlfleet.nets.encoder import Encoder
from rlfleet.nets.heads import DuelingHead
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.nets.recurrent import ResettingLSTM


@dataclass(frozen=True)
class Inputs:
    """Every tensor starts with [T, B]. They have no weights in them, so networks share them."""

    observations: Sequence[Tensor]
    context: Tensor
    """What the LSTM reads beside the observation, such as the previous action and reward."""
    first: Tensor

    def __getitem__(self, rows: slice) -> "Inputs":
        return Inputs([x[rows] for x in self.observations], self.context[rows], self.first[rows])


class PreviousStep(nn.Module):
    """The previous action, one-hot and blank at an episode's start, and the previous reward."""

    action_codes: Tensor

    def __init__(self, actions: int, settings: RecurrentNetworkSettings) -> None:
        super().__init__()
        shown_actions = actions if settings.previous_action else 0
        self.register_buffer("action_codes", torch.arange(shown_actions), persistent=False)
        self.size = shown_actions + 1

    def forward(self, action: Tensor, reward: Tensor, first: Tensor) -> Tensor:
        code = (action[..., None] == self.action_codes) & ~first[..., None]
        return torch.cat([code.float(), reward[..., None]], dim=-1)


class RecurrentQ(nn.Module):
    def __init__(
        self,
        preprocessor: Preprocessor,
        settings: RecurrentNetworkSettings,
        *,
        context_size: int,
        actions: int,
    ) -> None:
        """`preprocessor` only gives the shapes of the observations."""
        super().__init__()
        self.skip_connection, self.mask = settings.skip_connection, preprocessor.mask
        self.encoder = Encoder(preprocessor, settings)
        size = settings.features + context_size
        self.core: ResettingLSTM | None = None
        if settings.lstm_size:
            self.core = ResettingLSTM(size, settings.lstm_size)
            size = settings.lstm_size + (settings.features if self.skip_connection else 0)
        self.head = DuelingHead(size, settings.head_size, actions)

    def forward(
        self, inputs: Inputs, state: Tensor, starts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Q-values [T, B, actions] and the next state. Episodes start only at 0 and `starts`."""
        features, state = self.unroll(inputs, state, starts)
        return self.q_values(features, inputs), state

    def q_values(self, features: Tensor, inputs: Inputs) -> Tensor:
        return self.mask.over_combinations(self.head(features), inputs.observations)

    def unroll(
        self, inputs: Inputs, state: Tensor, starts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """All but the head, which burn-in does not need."""
        encoded = self.encoder(inputs.observations)
        features = torch.cat([encoded, inputs.context], dim=-1)
        if self.core is None:
            return features, state
        features, state = self.core(features, state, inputs.first, starts)
        return torch.cat([features, encoded], dim=-1) if self.skip_connection else features, state
