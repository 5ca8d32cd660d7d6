"""R2D2's network: encoder, LSTM, dueling head. Its outputs are rescaled Q-values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlfleet.agents.r2d2.settings import R2D2NetworkSettings
from rlfleet.core.spaces import EnvSpec
from rlfleet.nets.encoder import Encoder
from rlfleet.nets.heads import DuelingHead
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.nets.recurrent import ResettingLSTM


@dataclass(frozen=True)
class Inputs:
    """Every tensor starts with [T, B]."""

    observations: Sequence[Tensor]
    context: Tensor
    """The previous action and reward."""
    first: Tensor

    def __getitem__(self, rows: slice) -> "Inputs":
        return Inputs([x[rows] for x in self.observations], self.context[rows], self.first[rows])


class R2D2Network(nn.Module):
    action_codes: Tensor

    def __init__(self, env: EnvSpec, settings: R2D2NetworkSettings) -> None:
        super().__init__()
        actions = env.action.count
        shown_actions = actions if settings.previous_action else 0
        self.register_buffer("action_codes", torch.arange(shown_actions), persistent=False)
        self.skip_connection = settings.skip_connection
        self.preprocessor = Preprocessor(env, settings)
        self.encoder = Encoder(self.preprocessor, settings)
        size = settings.features + shown_actions + 1
        self.core: ResettingLSTM | None = None
        if settings.lstm_size:
            self.core = ResettingLSTM(size, settings.lstm_size)
            size = settings.lstm_size + (settings.features if self.skip_connection else 0)
        self.head = DuelingHead(size, settings.head_size, actions)

    def inputs(
        self,
        observations: dict[str, Tensor],
        *,
        previous_action: Tensor,
        previous_reward: Tensor,
        first: Tensor,
    ) -> Inputs:
        """The part that has no weights to learn, so the target network shares its result."""
        action = (previous_action[..., None] == self.action_codes) & ~first[..., None]
        context = torch.cat([action.float(), previous_reward[..., None]], dim=-1)
        return Inputs(self.preprocessor(observations), context, first)

    def forward(
        self, inputs: Inputs, state: Tensor, starts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Q-values [T, B, actions] and the next state. Episodes start only at 0 and `starts`."""
        features, state = self.unroll(inputs, state, starts)
        return self.head(features), state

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
