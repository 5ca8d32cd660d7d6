"""BTR's loss. An item is one transition, with the rows of its longest n-step return."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlfleet.agents.base import Loss
from rlfleet.agents.batch import Batch, Splitter
from rlfleet.agents.btr.networks import BTRNetwork
from rlfleet.agents.btr.settings import BTRSettings
from rlfleet.agents.off_policy import bootstrap_frames, current_actions, current_frames
from rlfleet.agents.q_learning.learning import QObjective
from rlfleet.nets.indexing import gather_actions
from rlfleet.rl.distributional import (
    hl_gauss,
    huber,
    munchausen_bonus,
    quantile_huber_loss,
    soft_values,
)


class BTRObjective(QObjective[BTRSettings, BTRNetwork]):
    """Regresses the return's distribution to n-step Munchausen targets (Clark et al. 2025).

    A target is R_n + alpha clip(T log pi(a | s), -1, 0) + gamma^n V(s'), where pi is the softmax
    of Q / T, and V is a sample of the target network's soft value (Vieillard et al. 2020).
    """

    def __init__(self, network: BTRNetwork, settings: BTRSettings) -> None:
        super().__init__(network, settings, online=network, preprocessor=network.preprocessor)
        self._history = network.preprocessor.history
        self.optimizers = {"adam": self._adam(network)}

    def prepare(self, batch: Batch, updates: int, splitter: Splitter) -> Batch:
        """Adds all that changes with the schedules or with chance, so that `loss` is capturable."""
        batch = self._with_returns(batch, updates)
        head, device = self.online.head, batch.steps["valid"].device
        drawn = {}
        for network in ("online", "target"):
            if head.distribution == "iqn":
                shape = len(batch), len(head.fractions)
                drawn[f"{network}_fractions"] = torch.rand(shape, device=device)
            if head.noise_size:
                drawn[f"{network}_noise"] = torch.randn(len(batch), head.noise_size, device=device)
        return super().prepare(batch.with_items(**drawn), updates, splitter)

    def loss(self, part: Batch) -> Loss:
        head, actions = self.online.head, current_actions(part, self._history)
        inputs = self.preprocessor(current_frames(part, self._history))
        atoms = self._atoms("online", inputs, part)
        with torch.no_grad():
            q = self.online.q_values(atoms, inputs)
            q_taken, targets = gather_actions(q, actions), self._targets(part, q, actions)
        taken, statistics = _of_actions(atoms, actions), {}
        # A damaged item is all padding, and its action may then be a forbidden one.
        is_real = part.steps["valid"][self._history]
        if head.distribution == "scalar":
            losses = huber(targets - taken)[:, 0]
        elif head.distribution == "hl_gauss":
            losses = -(hl_gauss(targets[:, 0], head.edges) * taken.log_softmax(-1)).sum(-1)
            statistics["clamped_targets"] = (targets[:, 0].abs() > head.edges[-1]).float() * is_real
        else:
            fractions = part.items.get("online_fractions", head.fractions)
            losses = quantile_huber_loss(taken, fractions, targets)
        priorities = (targets.mean(-1) - q_taken).abs() * is_real
        statistics |= {"q": q_taken * is_real, "priority": priorities}
        return Loss(losses * (part.items["weight"] * is_real), priorities, statistics)

    def see_priorities(self, priorities: Sequence[float]) -> None:
        self.online.largest_priority.clamp_(min=max(priorities))

    def after_update(self, updates: int) -> None:
        self.online.update_spectral_norms()
        super().after_update(updates)

    def _with_returns(self, batch: Batch, updates: int) -> Batch:
        """Cuts the windows to the present n, and adds the rewards' sum and the value's discount."""
        settings, valid = self.settings, batch.steps["valid"].clone()
        rows = slice(self._history + 1, self._history + 1 + settings.n_step_at(updates))
        valid[rows.stop :] = False
        discounts = ~batch.steps["terminal"][rows] * settings.discount_at(updates)
        products = torch.where(valid[rows], discounts, 1.0).cumprod(0)
        rewards = settings.training_rewards(batch.steps["reward"][rows]) * valid[rows]
        rewards = rewards[0] + (rewards[1:] * products[:-1]).sum(0)
        return batch.with_steps(valid=valid).with_items(rewards=rewards, discount=products[-1])

    def _targets(self, part: Batch, q: Tensor, actions: Tensor) -> Tensor:
        """Returns [B, samples]. `q` is the online network's, at the transitions' start."""
        settings, rewards = self.settings, part.items["rewards"]
        inputs = self.preprocessor(bootstrap_frames(part, self._history))
        atoms = self._atoms("target", inputs, part)
        samples = self.target.head.samples(atoms)
        if settings.munchausen:
            temperature, scale = settings.munchausen_temperature, settings.munchausen_scale
            rewards = rewards + munchausen_bonus(q, actions, temperature=temperature, scale=scale)
            next_q = self.target.q_values(atoms, inputs)
            values = soft_values(samples, next_q, temperature=temperature)
        else:
            next_q = self.online.q_values(self._atoms("online", inputs, part), inputs)
            values = _of_actions(samples, next_q.argmax(-1))
        return torch.addcmul(rewards[:, None], part.items["discount"][:, None], values)

    def _atoms(self, name: str, inputs: Sequence[Tensor], part: Batch) -> Tensor:
        network = self.online if name == "online" else self.target
        fractions, noise = (part.items.get(f"{name}_{kind}") for kind in ("fractions", "noise"))
        atoms: Tensor = network.head(network.encode(inputs), fractions, noise)
        return atoms


def _of_actions(atoms: Tensor, actions: Tensor) -> Tensor:
    """Reduces [B, atoms, actions] to [B, atoms]."""
    return gather_actions(atoms, actions[:, None].expand(atoms.shape[:2]))
