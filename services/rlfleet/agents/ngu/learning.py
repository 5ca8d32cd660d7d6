"""The losses of NGU and Agent57."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlfleet.agents.base import Loss
from rlfleet.agents.batch import Batch, Splitter
from rlfleet.agents.ngu.networks import NGUNetwork, streams_of
from rlfleet.agents.ngu.retrace import RetraceLoss, expected_values, gather_stream_q
from rlfleet.agents.ngu.settings import NGUSettings
from rlfleet.agents.q_learning.acting import RecurrentInputs
from rlfleet.agents.q_learning.learning import QObjective, SequenceUnroller
from rlfleet.core.table import Window
from rlfleet.nets.indexing import gather_actions, gather_steps

# This is the golden ratio's fractional part times 2**32, for hashing item ids.
_GOLDEN_RATIO = 0x9E3779B9


class NGUObjective(QObjective[NGUSettings, nn.ModuleList]):
    """Sums three losses (Badia et al. 2020), each with an optimizer of its own.

    They are the squared Retrace TD error of each Q-network, the inverse dynamics model's
    cross-entropy on the action taken, and the RND predictor's squared error.
    """

    def __init__(self, network: NGUNetwork, settings: NGUSettings, window: Window) -> None:
        preprocessor, curiosity = network.preprocessor, settings.curiosity
        super().__init__(network, settings, online=network.values, preprocessor=preprocessor)
        self._network, self._window = network, window
        self._sequences = SequenceUnroller(settings, window, preprocessor.history)
        self._retrace_loss = RetraceLoss(settings, network.evaluation_arm.device)
        self.optimizers = {
            **{f"values{i}": self._adam(stream) for i, stream in enumerate(network.values)},
            "embedding": self._adam(
                network.inverse_dynamics,
                lr=curiosity.learning_rate,
                weight_decay=curiosity.weight_decay,
            ),
            "predictor": self._adam(network.distillation.predictor, lr=curiosity.learning_rate),
        }

    def prepare(self, batch: Batch, updates: int, splitter: Splitter) -> Batch:
        if period := self.settings.relabel_period:
            # An item always trains the same arm, so its priority keeps its meaning. Plain ids would
            # pick the same environments again and again.
            scrambled = (batch.items["id"] * _GOLDEN_RATIO >> 16) & 0xFFFF
            arms = batch.steps["arm"].masked_fill(scrambled % period == 0, 0)
            batch = Batch(batch.steps | {"arm": arms}, batch.items)
        batch = self._sequences.with_shifts(batch, self.progress)
        return super().prepare(batch, updates, splitter)

    def loss(self, part: Batch) -> Loss:
        window, sequences = self._window, self._sequences
        inputs = self._network.inputs(
            self.preprocessor(sequences.frames(part)),
            previous_intrinsic=part.steps["intrinsic"][window.history :],
            arm=part.steps["arm"][window.history :],
            **sequences.context(part),
        )
        arm = part.steps["arm"][window.before].long()
        actions = part.steps["action"][window.before : -1].long()
        shifted = sequences.augmented(inputs, part)
        q_taken, td_errors, valid = self._retrace(part, shifted, actions, arm)
        # Actors measure novelty on images that are not shifted.
        novelty = self._novelty_losses(inputs[window.burn_in :].observations, actions, valid)

        losses = sequences.losses(td_errors, part.items["weight"][:, None]).sum(-1)
        priorities = self._retrace_loss.priorities(td_errors.detach(), valid, arm)
        statistics = {
            "q": q_taken[0, :, 0],
            "priority": priorities,
            "value_loss": losses,
            "intrinsic_reward": _mean_over_time(part.steps["intrinsic"][-len(valid) :], valid),
            **novelty,
        }
        if self.settings.network.separate_values:
            statistics["intrinsic_q"] = q_taken[0, :, 1]
        return Loss(losses + novelty["action_loss"] + novelty["rnd_error"], priorities, statistics)

    def _retrace(
        self, part: Batch, inputs: RecurrentInputs, actions: Tensor, arm: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each stream's Q-values of the actions, its TD errors, and which steps are
        valid."""
        states, sequences = part.items["state"].float().unbind(1), self._sequences
        targets = zip(streams_of(self.target), states, strict=True)
        target_q = torch.stack([sequences.target_q(net, inputs, s) for net, s in targets], dim=2)
        online = zip(streams_of(self.online), states, strict=True)
        q = torch.stack([sequences.online_q(net, inputs, s) for net, s in online], dim=2)

        q_taken = gather_stream_q(q[:-1], actions)
        policy = self._retrace_loss.target_policy(q[1:].detach(), arm)
        td_errors, valid = self._retrace_loss.td_errors(
            part.steps,
            arm,
            q_taken=q_taken,
            next_values=expected_values(target_q, policy),
            later_q=gather_stream_q(target_q[:-1], actions[1:]),
            later_likelihoods=gather_actions(policy[:-1], actions[1:]),
        )
        return q_taken, td_errors, valid

    def _novelty_losses(
        self, observations: Sequence[Tensor], actions: Tensor, valid: Tensor
    ) -> dict[str, Tensor]:
        """Returns the inverse dynamics and RND losses, over each sequence's last valid steps."""
        count = min(self.settings.curiosity.trained_steps, len(valid))
        rows = torch.arange(-count, 1, device=valid.device)[:, None] + valid.sum(0)
        is_real, rows = rows[:-1] >= 0, rows.clamp(min=0)
        items = torch.arange(valid.shape[1], device=valid.device)
        seen = [gather_steps(x, rows, items) for x in observations]
        taken = actions[rows[:-1], items]

        logits = self._network.inverse_dynamics(seen)
        by_step = {
            "action_loss": -gather_actions(logits.log_softmax(-1), taken),
            "action_accuracy": (logits.argmax(-1) == taken).float(),
            "rnd_error": self._network.distillation([x[1:] for x in seen]),
        }
        return {name: _mean_over_time(values, is_real) for name, values in by_step.items()}


def _mean_over_time(values: Tensor, is_real: Tensor) -> Tensor:
    return torch.where(is_real, values, 0.0).sum(0) / is_real.sum(0).clamp(min=1)
