"""What off-policy objectives share: the target network, and helpers for n-step transitions."""

import copy
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from rlfleet.agents.base import Objective
from rlfleet.agents.batch import Batch, Splitter
from rlfleet.agents.settings import OffPolicySettings
from rlfleet.nets.indexing import gather_steps
from rlfleet.nets.normalization import StateDict, load_states
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.rl.returns import n_step_returns

# Image statistics come from this many first batches, and are frozen from then on.
CALIBRATION_UPDATES = 50

OffPolicySettingsT = TypeVar("OffPolicySettingsT", bound=OffPolicySettings)
OnlineT = TypeVar("OnlineT", bound=nn.Module)


class OffPolicyObjective(Objective, Generic[OffPolicySettingsT, OnlineT]):
    """Keeps a target network, calibrates the image statistics, and paces publication.

    A subclass sets `optimizers` and defines `loss`. If it overrides `prepare`, it calls this one
    last, because this one changes lasting state.
    """

    defers_calibration: ClassVar[bool] = False
    """New image statistics apply after the update, not before its loss. Set this if `prepare`
    computes targets that must see the same inputs as `loss`."""

    def __init__(
        self,
        network: nn.Module,
        settings: OffPolicySettingsT,
        *,
        online: OnlineT,
        preprocessor: Preprocessor,
    ) -> None:
        """`online` is `network`, or the part of it that the target network copies."""
        self.settings, self.preprocessor = settings, preprocessor
        self.online, self.target = online, copy.deepcopy(online).requires_grad_(False)
        for module in self.target.modules():
            if isinstance(module, nn.LSTM):
                module.flatten_parameters()
        self.modules = {"network": network, "target": self.target}
        self.max_gradient_norm = settings.max_gradient_norm
        self._calibration: dict[nn.Module, StateDict] = {}

    def prepare(self, batch: Batch, updates: int, splitter: Splitter) -> Batch:
        if updates < CALIBRATION_UPDATES:
            valid = batch.steps["valid"]
            self._calibration = self.preprocessor.calibrated(batch.observations, valid)
            if not self.defers_calibration:
                self._apply_calibration()
        return batch

    def after_update(self, updates: int) -> None:
        self._apply_calibration()
        self._update_target(updates)

    def should_publish(self, updates: int) -> bool:
        return updates % self.settings.publish_period == 0

    def _update_target(self, updates: int) -> None:
        if updates % self.settings.target_period == 0:
            self.target.load_state_dict(self.online.state_dict())

    def _apply_calibration(self) -> None:
        load_states(self._calibration)
        self._calibration = {}


def current_frames(batch: Batch, history: int) -> dict[str, Tensor]:
    """Returns the frame stack that each transition starts from, for a `Preprocessor`.

    Here and below, `batch` has the layout of a `transition_window` with this `history`.
    """
    return {name: rows[: history + 1] for name, rows in batch.observations.items()}


def current_actions(batch: Batch, history: int) -> Tensor:
    """Returns the action that each transition starts with."""
    return batch.steps["action"][history]


def bootstrap_frames(batch: Batch, history: int) -> dict[str, Tensor]:
    """Returns the frame stack n steps later, or the episode's last one if that comes sooner."""
    valid = batch.steps["valid"]
    rows = torch.arange(history + 1, device=valid.device)[:, None] + valid[history + 1 :].sum(0)
    items = torch.arange(len(batch), device=valid.device)
    return {name: gather_steps(column, rows, items) for name, column in batch.observations.items()}


def transition_returns(
    batch: Batch, history: int, values: Tensor, settings: OffPolicySettings
) -> Tensor:
    """Returns each transition's n-step return, given the `values` of its `bootstrap_frames`."""
    next_rows = slice(history + 1, None)
    valid = batch.steps["valid"][next_rows]
    return n_step_returns(
        rewards=settings.training_rewards(batch.steps["reward"][next_rows]),
        discounts=~batch.steps["terminal"][next_rows] * settings.discount,
        # The first row's return reads only the last valid row's value.
        next_values=values.expand_as(valid),
        valid=valid,
        n=len(valid),
    )[0]
