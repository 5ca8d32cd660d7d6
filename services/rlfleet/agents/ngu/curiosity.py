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
    nothing uses it. An episode longer than `most_steps` moves on too, or it would hold all back.
    """

    def __init__(self, source: Projection, envs: int, *, most_steps: int) -> None:
        self._source, self._most_steps = source, most_steps
        self._copies = [copy.deepcopy(source), copy.deepcopy(source)]
        self._copy_of = torch.zeros(envs, dtype=torch.int64)
        self._steps = torch.zeros(envs, dtype=torch.int64)
        self._newer, self._newer_updates = 0, -1

    def __call__(self, observations: Sequence[Tensor], first: Tensor, updates: int) -> Tensor:
        moving = first | (self._steps >= self._most_steps)
        if moving.any():
            self._move_to_newer(moving, updates)
        self._steps += 1
        embeddings = torch.empty(len(first), self._source.size)
        for index, embedding in enumerate(self._copies):
            envs = (self._copy_of == index).nonzero()[:, 0]
            if len(envs):
                embeddings[envs] = embedding([x[:, envs] for x in observations])[0]
        return embeddings

    def _move_to_newer(self, moving: Tensor, updates: int) -> None:
        is_older_free = bool(((self._copy_of == self._newer) | moving).all())
        if is_older_free and updates != self._newer_updates:
            self._newer, self._newer_updates = 1 - self._newer, updates
            self._copies[self._newer].load_state_dict(self._source.state_dict())
        self._copy_of[moving], self._steps[moving] = self._newer, 0


class NoveltyScales:
    """What is a usual distance and a usual prediction error. They outlast episodes."""

    def __init__(self, settings: CuriositySettings) -> None:
        self._window, self._neighbours = settings.statistics_window or np.inf, settings.neighbours
        self.start_again(calibration=0)

    def start_again(self, calibration: float) -> None:
        self.calibration = calibration
        self.distances = RunningMoments(self._window * self._neighbours)
        self.errors = RunningMoments(self._window)


class Curiosity:
    def __init__(
        self, network: NGUNetwork, settings: CuriositySettings, scales: NoveltyScales, envs: int
    ) -> None:
        embedding = network.inverse_dynamics.embedding
        self._network, self._settings, self._scales = network, settings, scales
        self._embed = SteadyEmbedding(embedding, envs, most_steps=settings.memory_size)
        self._memory = EpisodicMemory(envs, settings.memory_size, embedding.size)

    def rewards(
        self, observations: Sequence[Tensor], first: Tensor, updates: int
    ) -> NDArray[np.float32]:
        """For arriving at these observations, which are one preprocessed row."""
        settings, scales = self._settings, self._scales
        if (calibration := self._network.preprocessor.calibration) != scales.calibration:
            # Images are scaled anew, so nothing that is remembered compares with them.
            scales.start_again(calibration)
            first = torch.ones_like(first)
        embeddings = self._embed(observations, first, updates)
        distances = self._memory.visit(embeddings, first, settings.neighbours).numpy()
        scales.distances.add(distances)
        rewards = episodic_rewards(distances, scales.distances.mean)
        if settings.max_modulator > 1:
            errors = self._network.distillation(observations)[0].numpy()
            # An episode's first observation is neither paid for nor trained on.
            scales.errors.add(errors[~first.numpy()])
            rewards *= lifelong_modulators(errors, scales.errors, largest=settings.max_modulator)
        return rewards.astype(np.float32)
