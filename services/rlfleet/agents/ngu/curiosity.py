"""The intrinsic reward of each step, as an actor computes it."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlfleet.agents.ngu.episodic import EpisodicMemory
from rlfleet.agents.ngu.network import NGUNetwork
from rlfleet.agents.ngu.settings import CuriositySettings
from rlfleet.nets.encoder import Projection
from rlfleet.rl.novelty import RunningMoments, episodic_rewards, lifelong_modulators


class SteadyEmbedding:
    """Keeps one embedding for the whole of each episode. Otherwise learning would move a place
    away from its own memory, and pay for it as new.

    Two copies serve all environments. Episodes start on the newer, and the older is renewed once
    its last episode has ended.
    """

    def __init__(self, source: Projection, envs: int) -> None:
        self._source = source
        self._copies = [copy.deepcopy(source), copy.deepcopy(source)]
        self._copy_of = torch.zeros(envs, dtype=torch.int64)
        self._newer, self._newer_updates = 0, -1

    def __call__(self, observations: Sequence[Tensor], first: Tensor, updates: int) -> Tensor:
        if first.any():
            self._start_episodes(first, updates)
        embeddings = torch.empty(len(first), self._source.size)
        for index, embedding in enumerate(self._copies):
            envs = (self._copy_of == index).nonzero()[:, 0]
            if len(envs):
                embeddings[envs] = embedding([x[:, envs] for x in observations])[0]
        return embeddings

    def _start_episodes(self, first: Tensor, updates: int) -> None:
        is_older_free = bool(((self._copy_of == self._newer) | first).all())
        if is_older_free and updates != self._newer_updates:
            self._newer, self._newer_updates = 1 - self._newer, updates
            self._copies[self._newer].load_state_dict(self._source.state_dict())
        self._copy_of[first] = self._newer


class Curiosity:
    def __init__(self, network: NGUNetwork, settings: CuriositySettings, envs: int) -> None:
        embedding = network.inverse_dynamics.embedding
        self._settings = settings
        self._distillation = network.distillation
        self._embed = SteadyEmbedding(embedding, envs)
        self._memory = EpisodicMemory(envs, settings.memory_size, embedding.size)
        window = settings.statistics_window or np.inf
        self._distances = RunningMoments(window * settings.neighbours)
        self._errors = RunningMoments(window)

    def rewards(
        self, observations: Sequence[Tensor], first: Tensor, updates: int
    ) -> NDArray[np.float32]:
        """For arriving at these observations, which are one preprocessed row."""
        embeddings = self._embed(observations, first, updates)
        distances = self._memory.visit(embeddings, first, self._settings.neighbours).numpy()
        self._distances.add(distances[np.isfinite(distances)])
        rewards = episodic_rewards(distances, self._distances.mean)
        if self._settings.max_modulator > 1:
            errors = self._distillation(observations)[0].numpy()
            # An episode's first observation is neither paid for nor trained on.
            self._errors.add(errors[~first.numpy()])
            largest = self._settings.max_modulator
            rewards = rewards * lifelong_modulators(errors, self._errors, largest=largest)
        return rewards.astype(np.float32)
