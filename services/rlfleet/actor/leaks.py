"""Noticing that an actor's memory is running away, before the kernel does."""

import gc
import time

from rlfleet.core.units import format_size
from rlfleet.runtime.allocator import release_freed_memory
from rlfleet.runtime.limits import available_memory, process_usage

_CHECK_SECONDS = 0.02
# Of the memory that is free when acting begins, where no budget says otherwise.
_GROWTH_SHARE = 0.8


class LeakGuard:
    def __init__(self, allowance: int | None) -> None:
        self._at_start = self._last = process_usage().memory_bytes
        self._allowance = allowance or self._at_start + int(available_memory() * _GROWTH_SHARE)
        # A plan that was a little low must not turn into a loop of restarts.
        self._allowance = max(self._allowance, round(self._at_start * 1.1))
        self._checked_at = time.monotonic()

    def is_about_to_overflow(self) -> bool:
        """Cheap enough to ask on every step."""
        now = time.monotonic()
        if now - self._checked_at < _CHECK_SECONDS:
            return False
        used = process_usage().memory_bytes
        growth, self._last, self._checked_at = used - self._last, used, now
        return used + max(0, growth) > self._allowance

    def describe(self) -> str:
        return (
            f"its actor grew from {format_size(self._at_start)} to {format_size(self._last)}, "
            f"and may use {format_size(self._allowance)}"
        )

    def has_recovered(self) -> bool:
        """Once the environments are closed: whether that freed at least half of the room."""
        gc.collect()
        release_freed_memory()
        used = process_usage().memory_bytes
        if used > (self._at_start + self._allowance) / 2:
            return False
        self._last = used
        return True
