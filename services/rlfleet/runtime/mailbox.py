"""Handing values between two threads."""

import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Holds one value at most, so it bounds memory by itself."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._value: T | None = None

    def replace(self, value: T) -> None:
        """Puts a value in, and drops any that nobody took."""
        with self._changed:
            self._value = value
            self._changed.notify_all()

    def offer(self, value: T, timeout: float) -> bool:
        """Puts a value in once there is room. Returns whether it did."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._value is None, timeout):
                return False
            self.replace(value)
            return True

    def take(self, timeout: float) -> T | None:
        with self._changed:
            self._changed.wait_for(lambda: self._value is not None, timeout)
            value, self._value = self._value, None
            self._changed.notify_all()
            return value
