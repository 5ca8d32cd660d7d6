"""Replay's Prometheus series."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

_GAUGES = {
    "steps": "Steps held.",
    "bytes": "All that is held for those steps: payload, recurrent state and index.",
    "budget_bytes": "The bytes at which replay evicts.",
    "target_ratio": "The trained steps for each collected step that the limiter holds.",
}
_COUNTERS = {
    "inserted_steps": "Steps taken in.",
    "sampled_steps": "Trained steps handed to the learner.",
    "evicted_steps": "Steps dropped to make room, or from a queue for being too old.",
    "bad_priorities": "Priority updates ignored for being negative or not finite.",
}


class ReplayCollector(Collector):
    def __init__(self, figures: Mapping[str, float], totals: Counter[str]) -> None:
        self._figures, self._totals = figures, totals

    def collect(self) -> Iterator[Metric]:
        figures = dict(self._figures)
        for name, text in _GAUGES.items():
            if name in figures:
                yield GaugeMetricFamily(f"rlfleet_replay_{name}", text, figures[name])
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"rlfleet_replay_{name}", text, self._totals[name])
        redis = GaugeMetricFamily(
            "rlfleet_redis_memory_bytes", "Redis's own account of its memory.", labels=["kind"]
        )
        for kind in ("used", "rss", "limit"):
            if f"redis_{kind}_bytes" in figures:
                redis.add_metric([kind], figures[f"redis_{kind}_bytes"])
        yield redis
