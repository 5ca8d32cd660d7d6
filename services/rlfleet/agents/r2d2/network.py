"""R2D2's network: a recurrent Q-network, with the preparation of its inputs."""

from torch import Tensor

from rlfleet.agents.qlearning.network import Inputs, PreviousStep, RecurrentQ
from rlfleet.agents.qlearning.settings import RecurrentNetworkSettings
from rlfleet.core.spaces import EnvSpec
from rlfleet.nets.preprocessing import Preprocessor


class R2D2Network(RecurrentQ):
    def __init__(self, env: EnvSpec, settings: RecurrentNetworkSettings) -> None:
        preprocessor, actions = Preprocessor(env, settings), env.action.count
        previous_step = PreviousStep(actions, settings)
        super().__init__(preprocessor, settings, context_size=previous_step.size, actions=actions)
        self.preprocessor, self.previous_step = preprocessor, previous_step

    def inputs(
        self,
        observations: dict[str, Tensor],
        *,
        previous_action: Tensor,
        previous_reward: Tensor,
        first: Tensor,
    ) -> Inputs:
        context = self.previous_step(previous_action, previous_reward, first)
        return Inputs(self.preprocessor(observations), context, first)
