"""Liveness: whether the service's own loop still turns, and the end of it when it does not."""

import faulthandler
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from rlfleet.core.errors import EXIT_FAILED
from rlfleet.runtime.offspring import end_offspring
from rlfleet.runtime.stopping import StopRequest

log = logging.getLogger(__name__)

DEFAULT_PATIENCE_SECONDS = 120.0
# Under the 30 seconds that Kubernetes allows by default.
STOP_PATIENCE_SECONDS = 25.0
# Liveness fails first, so that a probe can see it.
_GRACE_SECONDS = 2.0
_PERIOD_SECONDS = 0.5
# Added for a hang that stops every Python thread, the watchdog's too.
_NATIVE_GRACE_SECONDS = 10.0


class Pulse:
    def __init__(self) -> None:
        self.last = time.monotonic()
        self.expect(DEFAULT_PATIENCE_SECONDS)

    def beat(self) -> None:
        self.last = time.monotonic()

    def expect(self, seconds: float, where: Callable[[], str] = lambda: "its loop") -> None:
        """From now on, a longer silence is a hang in `where()`."""
        self.beat()
        self.patience_seconds, self.where = seconds, where

    def excuse(self, seconds: float) -> None:
        self.last = min(time.monotonic(), self.last + seconds)

    @property
    def overdue_seconds(self) -> float:
        return time.monotonic() - self.last - self.patience_seconds


def watch(pulse: Pulse, stop: StopRequest, review: Callable[[], None]) -> NoReturn:
    """Ends a stuck process, because Compose and the launcher restart only one that has exited."""
    faulthandler.enable()
    stop_asked_at, now = None, time.monotonic()
    while True:
        # Native code that keeps the interpreter lock stops this thread too, but not this timer.
        faulthandler.dump_traceback_later(pulse.patience_seconds + _NATIVE_GRACE_SECONDS, exit=True)
        time.sleep(_PERIOD_SECONDS)
        before, now = now, time.monotonic()
        # Time that this thread missed, the loop may have missed too: the process was paused.
        missed = max(0.0, now - before - 2 * _PERIOD_SECONDS)
        pulse.excuse(missed)
        if now - pulse.last > pulse.patience_seconds + _GRACE_SECONDS:
            _give_up(f"Stuck for over {pulse.patience_seconds:g} s in {pulse.where()}.")
        if stop.made:
            stop_asked_at = stop_asked_at + missed if stop_asked_at else now
            if now - stop_asked_at > STOP_PATIENCE_SECONDS:
                _give_up(f"Asked to stop {STOP_PATIENCE_SECONDS:g} s ago, but in {pulse.where()}.")
        review()


def _give_up(reason: str) -> NoReturn:
    frames = sys._current_frames()
    stacks = "".join(
        f"\nThread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames
    )
    log.error("%s Exiting, to be replaced.", reason, extra={"stacks": stacks})
    end_offspring()
    os._exit(EXIT_FAILED)
