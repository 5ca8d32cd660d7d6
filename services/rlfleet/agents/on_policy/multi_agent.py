"""Multi-agent rollouts, networks and acting, with one policy for each kind of agent."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlfleet.agents.acting import ActingState
from rlfleet.agents.base import Decision, Policy, Situation
from rlfleet.agents.batch import Batch
from rlfleet.agents.on_policy.acting import SamplingPolicy
from rlfleet.agents.on_policy.networks import ActorCritic, AgentNetwork
from rlfleet.agents.on_policy.rollouts import LEARNS, Rollouts
from rlfleet.agents.on_policy.settings import ActorCriticSettings, OnPolicySettings
from rlfleet.core.spaces import Array, EnvSpec, Roster, Step
from rlfleet.core.table import LEARNING_TEAM, TEAM_REWARDS, kind_prefix
from rlfleet.nets.indexing import device_indices, rows_to_compute
from rlfleet.nets.normalization import StateDict
from rlfleet.rl.distributions import Density, JointDistribution


class SlotRollouts(Rollouts):
    """The rollouts of one kind of agent, with each slot as a segment of its own.

    A row is `valid` if it has an observation. What any other row holds is never read.
    """

    def __init__(self, batch: Batch, history: int) -> None:
        super().__init__(batch, history)
        self.is_present = batch.steps["valid"][history:]
        self.first = self.first | ~self.is_present
        self.is_needed = self.is_present
        if LEARNS in batch.steps:
            self.is_needed = self.is_present & batch.steps[LEARNS][history:]

    def stacks(self, rows: Tensor, segments: Tensor) -> dict[str, Tensor]:
        stacks, is_absent = super().stacks(rows, segments), ~self.is_present[rows, segments]
        for stack in stacks.values():
            stack.masked_fill_(is_absent.view(-1, *[1] * (stack.ndim - 2)), 0)
        return stacks


class TeamRollouts(Rollouts):
    """Multi-agent rollouts, in which an agent's life is an episode of its slot.

    An agent's `reward` is its own plus its team's.
    """

    def __init__(self, batch: Batch, roster: Roster, histories: Sequence[int]) -> None:
        """Only the kinds that see images need any history."""
        self.whole, self._roster = batch, roster
        steps = {
            name: torch.cat(self._by_kind(name), dim=-1)
            for name in ("first", "last", "terminal", "reward")
        }
        sizes = [kind.env.action.size for kind in roster.kinds for _ in kind.agents]
        device = steps["first"].device
        owners = device_indices([slot for slot, n in enumerate(sizes) for _ in range(n)], device)
        teams = device_indices(roster.slot_teams, device)
        steps |= {
            "valid": batch.steps["valid"][..., None].expand_as(steps["first"]),
            "own_reward": steps["reward"],
            "reward": steps["reward"] + batch.steps[TEAM_REWARDS][..., teams],
            "action": batch.steps["action"].masked_fill(steps["last"][..., owners], 0),
            "log_probability": batch.steps["log_probability"],
        }
        steps |= self._learns(roster.slot_teams)
        super().__init__(Batch(steps, batch.items), max(histories))
        self._histories = histories

    @property
    def kinds(self) -> list[SlotRollouts]:
        """These are made anew at each call, so that a captured CUDA graph holds no stale copy."""
        return [self._of_kind(*pair) for pair in enumerate(self._histories)]

    def _of_kind(self, index: int, history: int) -> SlotRollouts:
        """Slot `s` of segment `b` is segment `b x agents + s`."""
        prefix, skipped = kind_prefix(index), self.history - history
        steps = {
            name.removeprefix(prefix): column[skipped:]
            for name, column in self.whole.steps.items()
            if name.startswith(prefix)
        }
        steps["valid"] = self.whole.steps["valid"][skipped:, :, None] & ~steps["terminal"]
        steps |= self._learns(self._roster.kinds[index].teams, skipped)
        items = {}
        if (state := self.whole.items.get("state")) is not None:
            sizes = [len(kind.agents) for kind in self._roster.kinds]
            items["state"] = state.split(sizes, dim=1)[index].flatten(0, 1)
        flat = {name: column.flatten(1, 2) for name, column in steps.items()}
        return SlotRollouts(Batch(flat, items), history)

    def _learns(self, teams: Sequence[int], skipped: int = 0) -> dict[str, Tensor]:
        """In self-play, returns a column that marks the slots of the learning team."""
        if (learning := self.whole.steps.get(LEARNING_TEAM)) is None:
            return {}
        # The row to bootstrap from has no extras. It belongs to the game of the row before it.
        learning = torch.cat([learning[skipped:-1], learning[-2:-1]])
        return {LEARNS: learning[..., None] == device_indices(teams, learning.device)}

    def _by_kind(self, name: str) -> list[Tensor]:
        return [self.whole.steps[kind_prefix(i) + name] for i in range(len(self._roster.kinds))]


class TeamNetwork(ActorCritic):
    """One network for each kind of agent. An agent's outputs depend only on its own
    observations."""

    def __init__(self, env: EnvSpec, settings: ActorCriticSettings, critic_size: int) -> None:
        super().__init__(env, settings)
        assert env.roster is not None
        self.roster, self._has_memory = env.roster, settings.lstm_size > 0
        self.networks = [AgentNetwork(kind.env, settings, critic_size) for kind in env.roster.kinds]
        self.kinds = nn.ModuleList(self.networks)

    def rollouts(self, batch: Batch) -> TeamRollouts:
        return TeamRollouts(batch, self.roster, [network.history for network in self.networks])

    def unroll(self, rollouts: Rollouts, rows: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(rollouts, TeamRollouts)
        parameters, critic_outputs = [], []
        for kind, network, own in zip(
            self.roster.kinds, self.networks, rollouts.kinds, strict=True
        ):
            agents = len(kind.agents)
            slots = segments[:, None] * agents + torch.arange(agents, device=segments.device)
            places = torch.broadcast_tensors(rows[..., None], slots)
            of_policy, of_critic = self._unroll_present(network, own, *places)
            parameters.append(of_policy.flatten(2))
            critic_outputs.append(of_critic)
        return torch.cat(parameters, dim=2), torch.cat(critic_outputs, dim=2)

    def policy(self, parameters: Tensor) -> Density:
        return JointDistribution(self.roster, parameters)

    def recalibrated(self, rollouts: Rollouts, *, images: bool) -> dict[nn.Module, StateDict]:
        assert isinstance(rollouts, TeamRollouts)
        states: dict[nn.Module, StateDict] = {}
        for network, own in zip(self.networks, rollouts.kinds, strict=True):
            states |= network.recalibrated(own, images=images)
        return states

    def _unroll_present(
        self, network: AgentNetwork, rollouts: SlotRollouts, rows: Tensor, slots: Tensor
    ) -> list[Tensor]:
        """Runs the network at [T, B, agents] places. The outputs of empty slots mean nothing.

        A CPU skips empty slots and opponents, apart from those that an LSTM must pass through.
        """
        shape, length = rows.shape, len(rows) if self._has_memory else 1
        rows, slots = rows.reshape(length, -1), slots.reshape(length, -1)[0]
        kept = rows_to_compute(rollouts.is_needed[rows, slots].any(0))
        return [
            x.new_zeros((*rows.shape, x.shape[-1])).index_copy(1, kept, x).view(*shape, -1)
            for x in network.unroll(rollouts, rows[:, kept], slots[kept])
        ]


class TeamPolicy(Policy[list[ActingState]]):
    """Acts for every agent. Each kind's policy treats a slot as an environment, and an empty slot's
    action is ignored."""

    runs_on_any_device = True

    def __init__(
        self, network: TeamNetwork, settings: OnPolicySettings, rng: np.random.Generator
    ) -> None:
        self._kinds = network.roster.kinds
        self._policies = [
            SamplingPolicy(own, settings, kind.env, rng)
            for kind, own in zip(self._kinds, network.networks, strict=True)
        ]

    def initial_state(self, envs: int) -> list[ActingState]:
        pairs = zip(self._kinds, self._policies, strict=True)
        return [policy.initial_state(envs * len(kind.agents)) for kind, policy in pairs]

    def act(
        self, step: Step, state: list[ActingState], situation: Situation
    ) -> Decision[list[ActingState]]:
        envs = len(step.first)
        decisions = [
            policy.act(_by_slot(agents), own, situation)
            for policy, agents, own in zip(self._policies, step.agents, state, strict=True)
        ]
        actions = np.hstack([each.actions.reshape(envs, -1) for each in decisions], dtype="float32")
        extras = {
            name: np.hstack([_by_env(each.extras[name], envs) for each in decisions])
            for name in decisions[0].extras
        }
        return Decision(actions, extras, [each.state for each in decisions])


def _by_slot(agents: Step) -> Step:
    observations = {name: x.reshape(-1, *x.shape[2:]) for name, x in agents.observations.items()}
    flags = agents.terminal.ravel(), agents.first.ravel(), agents.last.ravel()
    return Step(observations, agents.reward.ravel(), *flags)


def _by_env(array: Array, envs: int) -> Array:
    return array.reshape(envs, len(array) // envs, *array.shape[1:])
