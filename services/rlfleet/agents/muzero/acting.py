"""How MuZero acts: one MCTS for each environment, all in one batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rlfleet.agents.acting import ActingState, TensorPolicy
from rlfleet.agents.base import (
    Companion,
    Decision,
    PortablePolicy,
    Situation,
    TensorDecision,
    TensorStep,
)
from rlfleet.agents.muzero.networks import LearnedModel, MuZeroNetwork
from rlfleet.agents.muzero.settings import MuZeroSettings
from rlfleet.core.schedules import value_at
from rlfleet.core.spaces import Array, EnvSpec, Step
from rlfleet.core.table import SEAT, SEAT_REWARDS
from rlfleet.rl.exploration import ExtendedEpsilonGreedy, epsilon_greedy
from rlfleet.rl.mcts import (
    Floats,
    ModelOutput,
    SearchOutput,
    gumbel_search,
    puct_search,
    sample_by_visits,
    visit_temperature,
)
from rlfleet.rl.unrolling import UnrollTargets, two_player_targets, unroll_targets
from rlfleet.rl.value_transforms import rescale

# With this floor, an item whose value is right is still sampled now and then.
_SMALLEST_PRIORITY = 1e-6


class Planner:
    """Runs the configured kind of MCTS in a model."""

    def __init__(self, model: LearnedModel, settings: MuZeroSettings) -> None:
        self._model, self._search, self._discount = model, settings.search, settings.discount

    def noise(self, rng: np.random.Generator, *trees: int) -> Floats:
        """Draws all that is random in the searches, so that splitting them changes nothing."""
        shape = (*trees, self._model.actions)
        if self._search.kind == "gumbel":
            return rng.gumbel(size=shape)
        return rng.standard_gamma(self._search.noise_concentration, shape)

    def plan(
        self, root: ModelOutput, noise: Floats, *, explore: bool = True, progress: float = 0
    ) -> SearchOutput:
        search = self._search
        if search.kind == "gumbel":
            return gumbel_search(
                root,
                self._model.recurrent_inference,
                noise * explore,
                simulations=search.simulations,
                discount=self._discount,
                min_range=search.min_value_range,
                candidates=search.candidates,
                value_scale=search.value_scale,
            )
        return puct_search(
            root,
            self._model.recurrent_inference,
            noise,
            simulations=search.simulations,
            discount=self._discount,
            min_range=search.min_value_range,
            noise_share=value_at(search.noise_share, progress) * explore,
        )


def targets_of(
    steps: Mapping[str, Tensor], values: Tensor, settings: MuZeroSettings
) -> UnrollTargets:
    """Returns the unroll's targets. `values` starts at the anchor, and `steps` may start
    earlier."""
    rewards, terminal, valid = (steps[n][-len(values) :] for n in ("reward", "terminal", "valid"))
    targets = unroll_targets
    if SEAT in steps and steps[SEAT_REWARDS].shape[-1] == 2:
        targets = partial(two_player_targets, seats=steps[SEAT][-len(values) :])
        rewards = steps[SEAT_REWARDS][-len(values) :]
    return targets(
        rewards=settings.training_rewards(rewards),
        terminal=terminal,
        valid=valid,
        values=values,
        discount=settings.discount,
        n=settings.n_step,
    )


def priorities_of(values: Tensor, targets: Tensor) -> Tensor:
    """Returns the rescaled value error. Unscaled, the largest rewards would crowd out the rest."""
    return (rescale(values) - rescale(targets)).abs() + _SMALLEST_PRIORITY


class MuZeroStep(PortablePolicy):
    """Maps stacked observations to the root of a search. The search itself is not exported."""

    meanings: ClassVar[Mapping[str, str]] = {
        "logits": "The prior over actions",
        "value": "The expected discounted return",
        "latent": "The model's state",
        "action_index": "The action to simulate, as an index into `logits`",
        "next_latent": "The model's state after that action",
        "reward": "The reward that the model expects for that action",
        "turn_passes": "Whether the other player moves next. `value` is for the player to move",
    }

    def __init__(self, network: MuZeroNetwork, settings: MuZeroSettings) -> None:
        self._network, self.history = network, network.preprocessor.history
        search = settings.search
        self.note = (
            "MuZero acts by searching, and only its networks are exported. `action` is the prior's "
            "mode, which may play worse than `rlfleet eval`. For a search of your own, the "
            f"dynamics file predicts a step from `latent`. The run used {search.kind} search, with "
            f"{search.simulations} simulations and a discount of {settings.discount:g}."
        )

    def act(self, step: TensorStep, state: Mapping[str, Tensor]) -> TensorDecision:
        root = self._network.model.initial_inference(self._network.preprocessor(step.observations))
        outputs = {"logits": root.logits, "value": root.value, "latent": root.state}
        return TensorDecision(root.logits.argmax(-1), outputs=outputs)

    def companions(self) -> Mapping[str, Companion]:
        preprocessor = self._network.preprocessor
        blank = {
            name: torch.zeros(self.history + 1, 1, *spec.shape, dtype=getattr(torch, spec.dtype))
            for name, spec in preprocessor.specs.items()
        }
        latent = self._network.model.represent(preprocessor(blank))[0]
        examples = {"latent": latent, "action_index": torch.tensor(0)}
        return {"dynamics": Companion(self._recurrent_inference, examples)}

    def _recurrent_inference(self, latent: Tensor, action_index: Tensor) -> dict[str, Tensor]:
        output = self._network.model.recurrent_inference(latent, action_index)._asdict()
        return {"next_latent": output.pop("state")} | {
            name: tensor for name, tensor in output.items() if tensor is not None
        }


@dataclass(frozen=True)
class MuZeroState(ActingState):
    """Adds the random actions that the environments are repeating."""

    exploration: ExtendedEpsilonGreedy


class MuZeroPolicy(TensorPolicy):
    """Runs MCTS from each root. The trees are on the host, and their states on the device."""

    def __init__(
        self,
        network: MuZeroNetwork,
        settings: MuZeroSettings,
        env: EnvSpec,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(MuZeroStep(network, settings), network, env)
        self._network, self._settings, self._rng = network, settings, rng
        self._planner = Planner(network.model, settings)

    def initial_state(self, envs: int) -> MuZeroState:
        state = super().initial_state(envs)
        exploration = ExtendedEpsilonGreedy(envs, self._settings.max_random_repeat)
        return MuZeroState(state.frames, state.tensors, exploration)

    def act(self, step: Step, state: ActingState, situation: Situation) -> Decision[ActingState]:
        assert isinstance(state, MuZeroState)
        state.exploration.reset(step.first)
        return super().act(step, state, situation)

    def _select(
        self, decision: TensorDecision, state: ActingState, situation: Situation
    ) -> tuple[Array, Mapping[str, Array]]:
        assert isinstance(state, MuZeroState)
        settings, rng, explore = self._settings, self._rng, not situation.evaluating
        value, logits = decision.outputs["value"].cpu(), decision.outputs["logits"].cpu()
        root = ModelOutput(decision.outputs["latent"], torch.zeros_like(value), value, logits)
        noise, progress = self._planner.noise(rng, len(value)), situation.progress
        result = self._planner.plan(root, noise, explore=explore, progress=progress)
        chosen = result.action
        if explore and settings.search.kind == "puct":
            temperature = visit_temperature(self._network.progress.item())
            chosen = sample_by_visits(result.visits, temperature, rng)
        # The logits tell which actions a random one may be.
        preferences = logits.numpy().copy()
        preferences[np.arange(len(chosen)), chosen] = np.inf
        extras = {"search_policy": result.policy, "search_value": result.value}
        if not explore:
            return epsilon_greedy(preferences, settings.evaluation_epsilon, rng), extras
        epsilon = value_at(settings.epsilon, progress)
        return state.exploration.select(preferences, epsilon, rng), extras

    def first_priorities(self, windows: Mapping[str, Array]) -> Array:
        steps = {name: torch.from_numpy(column) for name, column in windows.items()}
        values = steps["search_value"]
        return priorities_of(values[0], targets_of(steps, values, self._settings).value[0]).numpy()
