"""MuZero's loss. An item is one position, with the rows of its unroll and of their returns."""

import logging
import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlfleet.agents.base import Loss
from rlfleet.agents.batch import Batch, Splitter
from rlfleet.agents.muzero.acting import Planner, priorities_of, targets_of
from rlfleet.agents.muzero.networks import LearnedModel, MuZeroNetwork
from rlfleet.agents.muzero.settings import MuZeroSettings
from rlfleet.agents.off_policy import OffPolicyObjective
from rlfleet.core.schedules import Schedule
from rlfleet.core.table import SEAT
from rlfleet.nets.indexing import gather_steps
from rlfleet.nets.initialization import kaiming_init
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.rl import value_transforms as support
from rlfleet.rl.priorities import importance_weights
from rlfleet.rl.unrolling import UnrollTargets, sum_over_steps, unroll

log = logging.getLogger(__name__)


class ConsistencyLoss(nn.Module):
    """EfficientZero's consistency loss (Ye et al. 2021), which only the learner has.

    It pulls each predicted state toward the state that is made from the real observation.
    """

    def __init__(self, state_size: int, size: int) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.Flatten(),
            nn.LayerNorm(state_size, elementwise_affine=False),
            *_hidden(state_size, size),
            *_hidden(size, size),
            nn.Linear(size, size),
        )
        narrow = (size + 1) // 2
        self.predict = nn.Sequential(*_hidden(size, narrow), nn.Linear(narrow, size))
        kaiming_init(self)

    def forward(self, states: Tensor, targets: Tensor) -> Tensor:
        """Returns one minus the cosine, for [steps, B] predicted states and centered targets."""
        guesses = self.predict(self.project(states.flatten(0, 1))).float().view_as(targets)
        return 1 - (functional.normalize(guesses, dim=-1) * targets).sum(-1)


def center_projections(projections: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the directions of [steps, B, size] projections from their mean, and their spread.

    This does the work of the original's BatchNorm: projecting all states alike earns nothing. The
    spread is 0 if they have collapsed even so, and at most 1.
    """
    directions = functional.normalize(projections, dim=-1) * is_real[..., None]
    count = is_real.sum().clamp(min=1)
    offsets = (directions - directions.sum((0, 1)) / count) * is_real[..., None]
    spread = (offsets.square().sum() / count).sqrt()
    return functional.normalize(offsets, dim=-1), spread


def _hidden(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU(inplace=True)]


class Reanalysis:
    """MuZero Reanalyze, which refreshes stored targets with the target network.

    Its results start at the anchor's row.
    """

    def __init__(
        self, target: LearnedModel, preprocessor: Preprocessor, settings: MuZeroSettings
    ) -> None:
        self._target, self._planner = target, Planner(target, settings)
        self._preprocessor, self._settings = preprocessor, settings
        self._anchor, self._states = preprocessor.history, settings.unroll_steps + 1

    def values(self, batch: Batch, splitter: Splitter) -> Tensor:
        """Returns values to the window's end. Only rows that targets bootstrap from are renewed."""
        if not self._settings.reanalyse_values:
            return batch.steps["search_value"][self._anchor :]
        return splitter.in_parts(self._fresh_values, batch)["values"]

    def policies(
        self, batch: Batch, splitter: Splitter, rng: np.random.Generator, progress: float = 0
    ) -> Tensor:
        """Returns the policy target of each unrolled state, with a share of them searched anew."""
        policies = batch.steps["search_policy"][self._anchor :][: self._states].float()
        count = math.ceil(self._settings.reanalyse_share * len(batch))
        if count:
            chosen = torch.from_numpy(rng.permutation(len(batch))[:count]).to(policies.device)
            noise = torch.from_numpy(self._planner.noise(rng, self._states, count))
            search = partial(self._fresh_policies, progress=progress)
            result = splitter.in_parts(search, batch[chosen].with_steps(noise=noise))
            policies[:, chosen] = result["policies"]
        return policies

    def _fresh_values(self, part: Batch) -> dict[str, Tensor]:
        anchor, valid = self._anchor, part.steps["valid"]
        # A window that ends sooner than n steps on bootstraps from its last row.
        first = valid[anchor + 1 :].sum(0).clamp(max=self._settings.n_step)
        rows = first + torch.arange(anchor + self._states, device=valid.device)[:, None]
        items = torch.arange(len(part), device=valid.device)
        frames = {name: gather_steps(x, rows, items) for name, x in part.observations.items()}
        fresh = self._target.initial_inference(self._preprocessor(frames)).value.view(
            self._states, -1
        )
        stored = part.steps["search_value"][anchor:]
        return {"values": stored.scatter(0, rows[: self._states], fresh)}

    def _fresh_policies(self, part: Batch, progress: float) -> dict[str, Tensor]:
        rows = self._anchor + self._states
        frames = {name: column[:rows] for name, column in part.observations.items()}
        roots, noise = (
            self._target.initial_inference(self._preprocessor(frames)),
            part.steps["noise"],
        )
        result = self._planner.plan(roots, noise.flatten(0, 1).numpy(), progress=progress)
        return {"policies": torch.from_numpy(result.policy).reshape(noise.shape).to(roots.logits)}


class MuZeroObjective(OffPolicyObjective[MuZeroSettings, LearnedModel]):
    """Sums the reward, value and policy cross-entropies over an unroll (Schrittwieser et al. 2020).

    With l_k = l_reward + c_v l_value + l_policy + c_c l_consistency at step k, the loss is l_0 +
    mean(l_1 ... l_K), times the importance weight. The columns that `prepare` adds have the
    unrolled states as their rows. A two-player game adds a cross-entropy for whose turn it is.
    """

    is_capturable = True

    def __init__(self, network: MuZeroNetwork, settings: MuZeroSettings) -> None:
        super().__init__(network, settings, online=network.model, preprocessor=network.preprocessor)
        self._network = network
        self._anchor = network.preprocessor.history
        self._reanalysis = Reanalysis(self.target, self.preprocessor, settings)
        self._largest_value = support.largest_value(settings.network.support) * self.online.unit
        self._has_warned = False
        trained: dict[str, nn.Module] = {"network": network}
        self._consistency = None
        if size := settings.network.projection_size:
            self._consistency = ConsistencyLoss(self.online.state_size, size)
            trained["consistency"] = self._consistency.to(network.progress.device)
        self._adam = torch.optim.AdamW(
            [parameter for module in trained.values() for parameter in module.parameters()],
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self.modules = trained | {"target": self.target}
        self.optimizers = {"adam": self._adam}

    def prepare(self, batch: Batch, updates: int, splitter: Splitter) -> Batch:
        settings = self.settings
        # This is seeded, so that a second try after running out of memory draws the same.
        rng = np.random.default_rng(self.noise_seed(updates))
        targets = targets_of(batch.steps, self._reanalysis.values(batch, splitter), settings)
        batch = batch.with_steps(
            **{f"target/{name}": column for name, column in targets._asdict().items()},
            target_policy=self._reanalysis.policies(batch, splitter, rng, self.progress),
            unrolled_action=self._actions(batch, targets, rng),
        ).with_items(weight=self._weights(batch))
        if self._consistency is not None:
            projections = splitter.in_parts(self._project_observed, batch)["projections"]
            directions, spread = center_projections(projections, targets.is_observed[1:])
            batch = batch.with_steps(target_projection=directions)
            batch = batch.with_items(projection_spread=spread.expand(len(batch)))

        if not isinstance(settings.learning_rate, Schedule):
            decay = settings.final_learning_rate_share**self.progress
            self._adam.param_groups[0]["lr"] = settings.learning_rate * decay
        return super().prepare(batch, updates, splitter)

    def loss(self, part: Batch) -> Loss:
        model, settings, steps = self.online, self.settings, part.steps
        targets = UnrollTargets(*(steps[f"target/{name}"] for name in UnrollTargets._fields))
        states = unroll(
            model.next_states, self._observed_states(part, 0, 1), steps["unrolled_action"]
        )
        scalars, policy, *turn = (
            logits.unflatten(0, states.shape[:2]) for logits in model.logits(states.flatten(0, 1))
        )
        errors = support.two_hot_cross_entropy(
            scalars, torch.stack([targets.reward, targets.value], -1) / model.unit
        )
        reward_errors, value_errors = (errors * targets.is_known[..., None]).unbind(-1)
        # The logits are not masked, so that below the root the prior avoids forbidden actions.
        policy_errors = -(steps["target_policy"] * policy.log_softmax(-1)).sum(-1)
        parts = {
            "reward_loss": reward_errors[1:].mean(0),
            "value_loss": sum_over_steps(value_errors),
            "policy_loss": sum_over_steps(policy_errors * targets.has_policy),
        }
        losses = parts["reward_loss"] + parts["policy_loss"]
        losses = losses + settings.value_weight * parts["value_loss"]
        if turn:
            seats = steps[SEAT][self._anchor :][: len(states)]
            turn_errors = functional.binary_cross_entropy_with_logits(
                turn[0][1:, :, 0], (seats[1:] != seats[:-1]).float(), reduction="none"
            )
            parts["turn_loss"] = (turn_errors * targets.is_observed[1:]).mean(0)
            losses = losses + parts["turn_loss"]
        if self._consistency is not None:
            distances = self._consistency(states[1:], steps["target_projection"])
            parts["consistency_loss"] = (distances * targets.is_observed[1:]).mean(0)
            parts["projection_spread"] = part.items["projection_spread"]
            losses = losses + settings.consistency_weight * parts["consistency_loss"]

        value = model.scalars(scalars[0, :, 1].detach())
        priorities = priorities_of(value, targets.value[0])
        statistics = parts | {
            "value": value,
            "priority": priorities,
            "search_entropy": torch.special.entr(steps["target_policy"][0]).sum(-1),
            "clipped_share": self._is_clipped(targets).float().mean(0),
        }
        return Loss(losses * part.items["weight"], priorities, statistics)

    def see_statistics(self, statistics: Mapping[str, float]) -> None:
        if statistics["clipped_share"] and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A reward or return is beyond %.5g, the most that agent.network.support (%d) holds "
                "with a support_unit of %g, so it is clipped. Start a new run with either one "
                "larger, or scale the rewards down.",
                self._largest_value,
                self.settings.network.support,
                self.settings.network.support_unit,
            )

    def after_update(self, updates: int) -> None:
        self._network.progress.fill_(self.progress)
        super().after_update(updates)

    def _actions(self, batch: Batch, targets: UnrollTargets, rng: np.random.Generator) -> Tensor:
        """Returns the actions to unroll. After a terminal they are random, since MCTS may try
        any."""
        real = batch.steps["action"][self._anchor :][: self.settings.unroll_steps].long()
        random = torch.from_numpy(rng.integers(self.online.actions, size=real.shape))
        return torch.where(
            targets.is_absorbing[:-1], random.to(real.device, non_blocking=True), real
        )

    def _weights(self, batch: Batch) -> Tensor:
        probability, first = batch.items["probability"], self.settings.importance_exponent
        return importance_weights(
            probability,
            exponent=first + (1 - first) * self.progress,
        )

    def _observed_states(self, part: Batch, first: int, count: int) -> Tensor:
        """Encodes `count` rows, from the one that is `first` steps after the anchor."""
        rows = slice(first, first + self._anchor + count)
        frames = {name: column[rows] for name, column in part.observations.items()}
        return self.online.represent(self.preprocessor(frames))

    def _project_observed(self, part: Batch) -> dict[str, Tensor]:
        assert self._consistency is not None
        count = self.settings.unroll_steps
        projections = self._consistency.project(self._observed_states(part, 1, count))
        return {"projections": projections.unflatten(0, (count, -1))}

    def _is_clipped(self, targets: UnrollTargets) -> Tensor:
        return torch.maximum(targets.value.abs(), targets.reward.abs()) > self._largest_value
