"""metrics.jsonl: one line of progress and training statistics every few seconds."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from rlfleet.core.files import write_atomically
from rlfleet.core.status import Progress

log = logging.getLogger(__name__)

METRICS_FORMAT = 1


class Journal:
    def __init__(self, path: Path, resumed_from: Progress) -> None:
        self._path = path
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._count = 0
        self._is_failing = False
        self._rewind(resumed_from)

    def add(self, statistics: Mapping[str, float]) -> None:
        self._count += 1
        for name, value in statistics.items():
            self._sums[name] += value

    def write(self, progress: Progress) -> dict[str, float]:
        """Appends a line, and returns the means since the last."""
        means = {name: total / self._count for name, total in self._sums.items()}
        # JSON has no NaN.
        means = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        self._sums.clear()
        self._count = 0
        line = {"format_version": METRICS_FORMAT, **progress.model_dump(), **means}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("Cannot write %s: %s. Training goes on.", self._path, error.strerror)
            self._is_failing = True
        return means

    def _rewind(self, progress: Progress) -> None:
        """Drops torn lines, and those about updates that a crash has undone."""
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        kept = [line for line in lines if _is_before(line, progress)]
        if kept != lines:
            try:
                write_atomically(self._path, b"".join(kept))
            except OSError as error:
                log.warning("Cannot rewind %s: %s. Training goes on.", self._path, error.strerror)


def _is_before(line: bytes, progress: Progress) -> bool:
    try:
        entry = json.loads(line)
        is_earlier = (
            entry["updates"] <= progress.updates and entry["env_steps"] <= progress.env_steps
        )
        return bool(is_earlier and entry["seconds"] <= progress.seconds and line.endswith(b"\n"))
    except (ValueError, KeyError, TypeError):
        return False
