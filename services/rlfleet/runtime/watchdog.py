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
from rlfleet.runtime.stopping import StopRequest

log = logging.getLogger(__name__)

DEFAULT_PATIENCE_SECONDS = 120.0
# Under the 30 seconds that Kubernetes allows by default.
STOP_PATIENCE_SECONDS = 25.0
# Liveness fails first, so that a probe can see it.
_GRACE_SECONDS = 2.0
_PERIOD_SECONDS = 0.5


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

    @property
    def overdue_seconds(self) -> float:
        return time.monotonic() - self.last - self.patience_seconds


def watch(pulse: Pulse, stop: StopRequest, review: Callable[[], None]) -> NoReturn:
    """Ends a stuck process, because Compose and the launcher restart only one that has exited."""
    faulthandler.enable()
    stop_asked_at = None
    while True:
        # Native code that keeps the interpreter lock stops this thread too, but not this timer.
        faulthandler.dump_traceback_later(pulse.patience_seconds + 10, exit=True)
        slept_at = time.monotonic()
        time.sleep(_PERIOD_SECONDS)
        now = time.monotonic()
        if now - slept_at > _PERIOD_SECONDS + _GRACE_SECONDS:
            # The whole process was paused, which is not the loop's fault.
            pulse.beat()
        review()
        if pulse.overdue_seconds > _GRACE_SECONDS:
            _give_up(f"Stuck for over {pulse.patience_seconds:g} s in {pulse.where()}.")
        if stop.made:
            stop_asked_at = stop_asked_at or now
            if now - stop_asked_at > STOP_PATIENCE_SECONDS:
                _give_up(f"Asked to stop {STOP_PATIENCE_SECONDS:g} s ago, but in {pulse.where()}.")


def _give_up(reason: str) -> NoReturn:
    frames = sys._current_frames()
    stacks = "".join(
        f"\nThread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames
    )
    log.error("%s Exiting, to be replaced.", reason, extra={"stacks": stacks})
    os._exit(EXIT_FAILED)
