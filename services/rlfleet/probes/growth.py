"""Measuring at growing sizes, while that stays quick and safe."""

import time
from collections.abc import Callable, Iterator

from rlfleet.core.units import MIB
from rlfleet.runtime.limits import available_memory, process_usage
from rlfleet.runtime.offspring import offspring_bytes

_FACTOR = 4
# Under a budget too small for any run, the probe must still measure well enough to advise.
_LEAST_ROOM_BYTES = 256 * MIB


def peak_bytes() -> int:
    return process_usage().peak_memory_bytes + offspring_bytes()


def growing_sizes(
    target: int,
    *,
    slow_seconds: float,
    budget: int | None,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[int]:
    """1, 4, 16 and so on, up to `target`. It stops early once it has two to draw a line through."""
    size, at_start = 1, peak_bytes()
    while True:
        started = clock()
        yield size
        is_slow = size > 1 and clock() - started > slow_seconds
        if size >= target or is_slow:
            return
        peak, room = peak_bytes(), available_memory() // 2
        if budget is not None:
            room = min(room, max(_LEAST_ROOM_BYTES, (budget - peak) // 2))
        affordable = size + size * room // max(1, peak - at_start)
        if size > 1 and affordable < 2 * size:
            return
        size = min(target, size * _FACTOR, max(size + 1, affordable))
