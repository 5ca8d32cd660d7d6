"""The newest weights, and the evaluator's best."""

import threading

from rlfleet.core.manifest import Version
from rlfleet.wire.messages import Weights


class WeightShelf:
    """The weights of one run. They are opaque bytes here."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.latest: Weights | None = None
        self.best: Weights | None = None
        self._changed = threading.Condition()

    def put(self, weights: Weights) -> None:
        with self._changed:
            if weights.score is None:
                if self.latest is None or weights.version > self.latest.version:
                    self.latest = weights
            elif self.best is None or self.best.score is None or weights.score > self.best.score:
                self.best = weights
            self._changed.notify_all()

    def newer_than(self, version: Version, *, best: bool, timeout: float) -> Weights | None:
        def newer() -> Weights | None:
            weights = self.best if best else self.latest
            return weights if weights and weights.version > version else None

        with self._changed:
            return self._changed.wait_for(newer, timeout)
