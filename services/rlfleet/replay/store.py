"""Where payloads live: a map from bytes to bytes that knows its own cost."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence


class StoreUnavailable(Exception):
    """The store is away, or came back changed. The message reads on from "waiting for"."""


class StoreFull(Exception):
    """A write was refused whole, for lack of memory."""


class Store(ABC):
    """Holds the keys of one run."""

    @abstractmethod
    def put(self, entries: Mapping[bytes, bytes]) -> None:
        """Writes all of them or none."""

    @abstractmethod
    def get(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    def keys(self) -> Iterator[bytes]:
        """Reads the store from the start. A key may appear twice."""

    @abstractmethod
    def footprint(self, key: bytes, value: bytes) -> int:
        """What an entry really costs, with the allocator's rounding and the store's bookkeeping."""

    @abstractmethod
    def capacity(self, held_bytes: int) -> int | None:
        """The most footprint that may be held, given what is held now. None for no limit."""

    @abstractmethod
    def close(self) -> None:
        """Leaves the contents for the next start, where the store can."""

    def figures(self) -> dict[str, float]:
        return {}
