"""RND-PPO's loss."""

import math
from functools import partial

import torch
from torch import Tensor

from rlfleet.agents.batch import Batch, Splitter
from rlfleet.agents.on_policy.learning import Columns, PolicyOutputs, RewardScaler, StateUpdate
from rlfleet.agents.on_policy.networks import ActorCritic
from rlfleet.agents.on_policy.rollouts import Rollouts
from rlfleet.agents.ppo.learning import PPOObjective
from rlfleet.agents.rnd_ppo.settings import FIRST_VISIT, RNDPPOSettings
from rlfleet.core.spaces import EnvSpec
from rlfleet.nets.indexing import rows_to_compute
from rlfleet.nets.rnd import NormalizedRND
from rlfleet.rl.advantages import AdvantageEstimates, non_episodic_gae


class RNDPPOObjective(PPOObjective[RNDPPOSettings]):
    """Adds the RND predictor's squared error to PPO's loss (Burda et al. 2019).

    The advantage is c_E A_E + c_I A_I. The extrinsic one, A_E, is episodic GAE. The intrinsic one,
    A_I, is non-episodic GAE on the predictor's scaled error.
    """

    def __init__(self, network: ActorCritic, settings: RNDPPOSettings, env: EnvSpec) -> None:
        super().__init__(network, settings, env)
        self._novelty = NormalizedRND(env, settings.network, settings.network.novelty_size)
        self._novelty.to(self._device)
        self._bonuses = RewardScaler().to(self._device)
        self.modules = {**self.modules, "novelty": self._novelty, "bonuses": self._bonuses}
        self._predictor_adam = torch.optim.Adam(
            self._novelty.predictor.parameters(),
            lr=settings.learning_rate,
            eps=settings.adam_epsilon,
            fused=True,
        )
        self.optimizers = {**self.optimizers, "predictor": self._predictor_adam}

    def prepare(self, batch: Batch, updates: int, splitter: Splitter) -> Batch:
        self._is_first_update = updates == 0
        return super().prepare(batch, updates, splitter)

    def _estimate(
        self, rollouts: Rollouts, values: Tensor, rhos: Tensor
    ) -> tuple[AdvantageEstimates, list[StateUpdate]]:
        settings, novelty, valid = self._settings, self._novelty, rollouts.valid
        extrinsic, changes = super()._estimate(rollouts, values, rhos)
        statistics = partial(novelty.merged_moments, self._next_observations(rollouts.batch), valid)
        if self._is_first_update:
            # The first batch is all but random play, so it serves as the warm-up. A second attempt
            # must not count it again.
            for moments, state in statistics().items():
                is_empty, old = moments.count == 0, moments.state_dict()
                moments.load_state_dict({n: x.where(is_empty, old[n]) for n, x in state.items()})
        bonuses = self._splitter.in_parts(
            lambda part: {"error": novelty(self._next_observations(part))}, rollouts.batch
        )["error"]
        if settings.first_visits_only and len(bonuses) > 1:
            # The actor sends a rollout before it acts on the last row, so that row has no flag.
            flags = rollouts.current(FIRST_VISIT)
            bonuses = bonuses * torch.cat([flags[1:], torch.zeros_like(flags[:1])])
        is_rewarded = novelty.is_rewarded | rollouts.next("reward").where(valid, 0).any()
        changes.append(partial(novelty.is_rewarded.copy_, is_rewarded))
        scaled = self._bonuses.scale(
            novelty.return_moments,
            rewards=bonuses,
            discounts=torch.where(valid, settings.intrinsic_discount, 1.0),
            valid=valid,
            environments=rollouts.batch.items["id"],
            memory=torch.where(is_rewarded, math.inf, settings.bonus_memory or math.inf),
        )
        intrinsic = non_episodic_gae(
            rewards=scaled.rewards,
            discount=settings.intrinsic_discount,
            values=values[..., 1],
            valid=valid,
            rhos=rhos,
            gae_lambda=settings.trace_decay,
        )
        mean_bonus = scaled.rewards.sum() / valid.sum().clamp(min=1)
        self._batch_statistics["intrinsic_reward"] = mean_bonus
        changes.append(partial(self._bonuses.commit, novelty.return_moments, scaled))
        changes += [partial(each.load_state_dict, state) for each, state in statistics().items()]
        # Before any reward, the extrinsic advantages are only the noise of their value head.
        advantages = (
            settings.extrinsic_weight * is_rewarded * extrinsic.advantages
            + settings.intrinsic_weight * intrinsic.advantages
        )
        returns = torch.cat([extrinsic.returns, intrinsic.returns[..., None]], dim=-1)
        return AdvantageEstimates(advantages, returns), changes

    def _prepare_minibatch(self, steps: Columns) -> Columns:
        valid = steps["valid"]
        chance = self._settings.predictor_segments / self._settings.batch_size
        kept = valid & (torch.rand(valid.shape) < chance).to(valid.device, non_blocking=True)
        # The base class takes the mean over valid steps, and this makes it one over those kept.
        weights = kept * (valid.sum() / kept.sum().clamp(min=1))
        return super()._prepare_minibatch(steps) | {"predictor_weight": weights}

    def _step_losses(self, outputs: PolicyOutputs) -> tuple[Tensor, Columns]:
        assert self._rollouts is not None
        losses, metrics = super()._step_losses(outputs)
        observations, weights = (
            self._next_observations(self._rollouts.batch),
            outputs.steps["predictor_weight"],
        )
        weights, trained = weights.flatten(), torch.arange(weights.numel(), device=weights.device)
        if self._settings.predictor_segments < self._settings.batch_size:
            trained = rows_to_compute(weights > 0)
        places = outputs.rows.flatten()[trained], outputs.segments[trained % len(outputs.segments)]
        errors = self._novelty({name: x[places][None] for name, x in observations.items()})[0]
        predictor_losses = torch.zeros_like(weights).index_copy(0, trained, errors) * weights
        predictor_losses = predictor_losses.view_as(losses)
        return losses + predictor_losses, metrics | {
            "rnd_error": predictor_losses,
            "intrinsic_value": outputs.values[..., 1],
        }

    def _next_observations(self, batch: Batch) -> dict[str, Tensor]:
        return {name: rows[self._history + 1 :] for name, rows in batch.observations.items()}
