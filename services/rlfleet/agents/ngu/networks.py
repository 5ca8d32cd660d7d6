"""NGU's networks: the Q-networks, the inverse dynamics model and RND."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlfleet.agents.ngu.settings import NGUNetworkSettings
from rlfleet.agents.q_learning.acting import PreviousStep, RecurrentInputs, RecurrentQ
from rlfleet.core.spaces import EnvSpec
from rlfleet.nets.encoders import Projection
from rlfleet.nets.indexing import one_hot
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.nets.rnd import LifelongRND


class InverseDynamics(nn.Module):
    """Predicts the action between two observations, so its embedding keeps what the agent
    controls."""

    def __init__(
        self, preprocessor: Preprocessor, settings: NGUNetworkSettings, actions: int
    ) -> None:
        super().__init__()
        self.embedding = Projection(preprocessor, settings, settings.embedding_size)
        self.classifier = nn.Sequential(
            nn.Linear(2 * settings.embedding_size, settings.novelty_size),
            nn.ReLU(inplace=True),
            nn.Linear(settings.novelty_size, actions),
        )

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        """Returns the logits of the T actions between T + 1 observations."""
        embedded = self.embedding(observations)
        logits: Tensor = self.classifier(torch.cat([embedded[:-1], embedded[1:]], dim=-1))
        return logits.float()


class NGUNetwork(nn.Module):
    """All the networks that an NGU or Agent57 actor needs."""

    evaluation_arm: Tensor
    """This is the arm that these very weights were evaluated with. The learner leaves it at -1."""

    def __init__(self, env: EnvSpec, settings: NGUNetworkSettings) -> None:
        super().__init__()
        actions, self.arms = env.action.count, settings.arms
        self.preprocessor = Preprocessor(env, settings)
        self.previous_step = PreviousStep(actions, settings)
        context_size = self.previous_step.size + 1 + settings.arms
        self.values = nn.ModuleList(
            RecurrentQ(self.preprocessor, settings, context_size=context_size, actions=actions)
            for _ in range(settings.streams)
        )
        shapes = self.preprocessor
        if settings.single_frame_novelty:
            shapes = Preprocessor(env, settings.model_copy(update={"frame_stack": 1}))
        self.inverse_dynamics = InverseDynamics(shapes, settings, actions)
        self.distillation = LifelongRND(shapes, settings, settings.novelty_size)
        self.register_buffer("evaluation_arm", torch.tensor(-1))

    def begin_fine_tuning(self, *, is_same_env: bool) -> None:
        """Forgets the arm that the other run's best weights were evaluated with."""
        self.evaluation_arm.fill_(-1)

    def inputs(
        self,
        observations: Sequence[Tensor],
        *,
        previous_action: Tensor,
        previous_reward: Tensor,
        previous_intrinsic: Tensor,
        arm: Tensor,
        first: Tensor,
    ) -> RecurrentInputs:
        """`observations` have been through the preprocessor."""
        context = [
            self.previous_step(previous_action, previous_reward, first),
            # The intrinsic reward reaches the hundreds, which would saturate the LSTM's gates.
            previous_intrinsic.log1p()[..., None],
            one_hot(arm, self.arms),
        ]
        return RecurrentInputs(observations, torch.cat(context, dim=-1), first)


def streams_of(values: nn.ModuleList) -> list[RecurrentQ]:
    return [stream for stream in values if isinstance(stream, RecurrentQ)]
