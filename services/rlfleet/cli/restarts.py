"""When the launcher restarts a child, and when it gives up."""

from dataclasses import dataclass

from rlfleet.core.status import RunStatus

MAX_FAILURES_IN_A_ROW = 5
_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 8.0


@dataclass(frozen=True)
class Progress:
    """Counts that only grow, although a run's own counters go back when its learner restarts."""

    moves: int = 0
    checkpoints: int = 0


class ProgressWatch:
    def __init__(self) -> None:
        self.progress = Progress()
        self._counters: tuple[int, int] | None = None
        self._saved_updates: float | None = None

    def note(self, status: RunStatus) -> None:
        """Only a rise between two sightings counts: a resumed run starts with old figures."""
        if status.state != "running":
            return
        before, self._counters = self._counters, (status.env_steps, status.updates)
        has_moved = before is not None and (
            status.env_steps > before[0] or status.updates > before[1]
        )
        has_saved = False
        for learner in status.of_role("learner"):
            if (saved := learner.figures.get("checkpoint_updates")) is not None:
                has_saved = self._saved_updates is not None and saved > self._saved_updates
                self._saved_updates = saved
        self.progress = Progress(
            self.progress.moves + has_moved, self.progress.checkpoints + has_saved
        )


class Streak:
    """A child's failures with no progress between them."""

    def __init__(self) -> None:
        self.failures = 0
        self.first_cause = ""
        self._progress = Progress()
        self._backoff_seconds = _FIRST_BACKOFF_SECONDS

    @property
    def is_hopeless(self) -> bool:
        return self.failures >= MAX_FAILURES_IN_A_ROW

    def add(self, cause: str, progress: Progress, *, needs_checkpoint: bool = False) -> float:
        """Counts a failure, and returns the seconds to wait before the restart."""
        before, self._progress = self._progress, progress
        has_progressed = (
            progress.checkpoints > before.checkpoints
            if needs_checkpoint
            else progress.moves > before.moves
        )
        if has_progressed or not self.failures:
            self.failures, self.first_cause = 0, cause
        self.failures += 1
        seconds = self._backoff_seconds
        self._backoff_seconds = min(2 * seconds, _MAX_BACKOFF_SECONDS)
        return seconds

    def note_work(self) -> None:
        """Only the child's own work ends the backoff, since a run may go on without it."""
        self._backoff_seconds = _FIRST_BACKOFF_SECONDS
