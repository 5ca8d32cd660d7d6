"""The newest weights, and the evaluator's best."""

import threading

from rlfleet.core.manifest import Version
from rlfleet.wire.layout import Layout, layout_of
from rlfleet.wire.messages import Weights


class WeightShelf:
    """The weights of one run. No tensor is ever loaded here."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.latest: Weights | None = None
        self.best: Weights | None = None
        self._layout: Layout | None = None
        self._changed = threading.Condition()

    def put(self, weights: Weights) -> None:
        """Raises ValueError for weights that would crash every actor that loaded them."""
        layout = layout_of(weights.data)
        with self._changed:
            known = self._layout = self._layout or layout
            if odd := [name for name in known | layout if known.get(name) != layout.get(name)]:
                raise ValueError(f"{odd[0][:100]} is not as in this run's earlier weights")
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
