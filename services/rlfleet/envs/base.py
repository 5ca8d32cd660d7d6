"""What every environment adapter offers."""

from abc import ABC, abstractmethod

from rlfleet.core.spaces import Array, EnvSpec, Step

FAULTS_IN_A_ROW = 10


class VectorEnv(ABC):
    spec: EnvSpec
    count: int
    faults: int = 0
    """Times that an environment raised or gave bad numbers, and was replaced."""

    @abstractmethod
    def reset(self) -> Step: ...

    @abstractmethod
    def step(self, actions: Array) -> Step:
        """The arrays returned are never written to again."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def whereabouts(self) -> str:
        """Which environment is at work, for the message about a hang."""
