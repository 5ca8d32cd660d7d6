"""The episodic memories of a vector of environments."""

import torch
from torch import Tensor

# Episodes up to this long are searched together. A longer one is not allowed to slow them all.
SHARED_SEARCH_STEPS = 2048


class EpisodicMemory:
    """One ring of embeddings for each environment. All is allocated at the start."""

    def __init__(self, envs: int, capacity: int, size: int) -> None:
        self._capacity = capacity
        self._envs = torch.arange(envs)
        self._counts = torch.zeros(envs, dtype=torch.int64)
        # Relative to its episode's first embedding, or a large common part would swamp the search.
        self._origins = torch.zeros(envs, size)
        self._rings = torch.zeros(envs, capacity, size)
        # Infinite where a slot is empty.
        self._squared_norms = torch.full((envs, capacity), torch.inf)

    def visit(self, embeddings: Tensor, first: Tensor, neighbours: int) -> Tensor:
        """Squared distances to the nearest earlier embeddings of each episode, and infinity where
        there are too few. Only then are the new ones added."""
        if first.any():
            self._counts[first] = 0
            self._squared_norms[first] = torch.inf
            self._origins[first] = embeddings[first]
        points = embeddings - self._origins
        distances = self._nearest(points, neighbours)
        slots = self._counts % self._capacity
        self._rings[self._envs, slots] = points
        self._squared_norms[self._envs, slots] = points.square().sum(-1)
        self._counts += 1
        return distances

    def _nearest(self, points: Tensor, neighbours: int) -> Tensor:
        filled = self._counts.clamp(max=self._capacity)
        shared = min(int(filled.max()), max(SHARED_SEARCH_STEPS, neighbours))
        distances = self._search(points, slice(None), shared, neighbours)
        for env in (filled > shared).nonzero()[:, 0].tolist():
            alone = slice(env, env + 1)
            distances[alone] = self._search(points, alone, int(filled[env]), neighbours)
        return distances

    def _search(self, points: Tensor, envs: slice, length: int, neighbours: int) -> Tensor:
        rings, queries = self._rings[envs, :length], points[envs, None]
        # One matrix product ranks them, but rounding spoils its smallest distances.
        ranks = torch.baddbmm(self._squared_norms[envs, None, :length], queries, rings.mT, alpha=-2)
        ranks, slots = ranks[:, 0].topk(min(neighbours, length), largest=False, sorted=False)
        distances = (rings[self._envs[: len(rings), None], slots] - queries).square_().sum(-1)
        return distances.masked_fill_(ranks.isinf(), torch.inf)
