"""Adding up the raw returns of a vector of environments."""

import numpy as np

from rlfleet.core.spaces import Step


class EpisodeReturns:
    def __init__(self, envs: int) -> None:
        self.running = np.zeros(envs)

    def add(self, step: Step) -> list[tuple[int, float]]:
        """The environment and the return of each episode that ends with this step."""
        self.running[step.first] = 0
        self.running += step.reward
        return [(env, float(self.running[env])) for env in step.last.nonzero()[0].tolist()]
