"""The services of a local run: started in order, restarted when they die, stopped in order."""

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from rlfleet.cli.child import Child
from rlfleet.cli.status import local_ports
from rlfleet.core.errors import EXIT_REFUSED, Refusal, RunFailure
from rlfleet.core.run_folder import RunFolder
from rlfleet.core.settings import Settings
from rlfleet.core.status import Role, RunStatus
from rlfleet.runtime.limits import usable_cpus
from rlfleet.runtime.watchdog import STOP_PATIENCE_SECONDS

MAX_FAILURES_IN_A_ROW = 5
_FIRST_BACKOFF_SECONDS = 0.25
# An actor has nothing to save.
_ACTOR_STOP_SECONDS = 3.0
_MAX_LEARNER_THREADS = 16
_PASSED_ON = ("RLFLEET_REDIS_PASSWORD", "RLFLEET_REDIS_PASSWORD_FILE")


def share_threads(cpus: int, actors: int) -> dict[Role, int]:
    """Half of the cores act and the rest learn. A thread on a shared core stalls its pool."""
    each_actor = max(1, cpus // 2 // actors)
    learner = min(max(1, cpus - each_actor * actors), _MAX_LEARNER_THREADS)
    return {"actor": each_actor, "learner": learner}


@dataclass
class _Streak:
    """A child's failures with no progress between them."""

    failures: int = 0
    first_cause: str = ""
    has_progressed: bool = False
    restart_at: float | None = None


class Fleet:
    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        redis_password: str | None,
        warn: Callable[[str], None],
    ) -> None:
        self.learner_refusal: Refusal | None = None
        """Set by `stop`. The status says only that the run has failed."""
        self._folder, self._settings, self._warn = folder, settings, warn
        self._threads = share_threads(usable_cpus(), settings.actor.count)
        self._environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("RLFLEET_") or key in _PASSED_ON
        } | {
            "RLFLEET_LAUNCHED": "1",
            "RLFLEET_HOST": "127.0.0.1",
            "RLFLEET_TOKEN": secrets.token_hex(32),
            "RLFLEET_RUN_DIR": str(folder.path.resolve()),
        }
        self._redis_password = redis_password
        self._ports: tuple[int, int] | None = None

        roles: list[tuple[Role, str]] = [(r, r) for r in ("parameter-server", "replay", "learner")]
        roles += [("actor", f"actor-{index}") for index in range(settings.actor.count)]
        if settings.actor.evaluator:
            roles.append(("evaluator", "evaluator"))
        self._children = {Child(role, name, folder.logs): _Streak() for role, name in roles}
        self._server, _, self._learner, *_ = self._children
        self._progress = (0, 0)
        self._checkpoint_updates = 0.0
        self._has_checkpointed = False

    @property
    def status_url(self) -> str | None:
        return f"http://127.0.0.1:{self._ports[1]}" if self._ports else None

    def start(self) -> None:
        """Only the parameter server. The others follow once it has its ports."""
        self._folder.endpoints.unlink(missing_ok=True)
        self._start(self._server)

    def supervise(self, status: RunStatus | None) -> None:
        """Raises Refusal or RunFailure when the run cannot go on."""
        if status is not None:
            self._note_progress(status)
        self._ports = self._ports or local_ports(self._folder)
        for child, streak in self._children.items():
            self._pass_on_warnings(child)
            if not child.starts:
                if self._ports:
                    self._start(child)
            elif streak.restart_at is None:
                if not child.is_running:
                    self._note_exit(child, streak)
            elif time.monotonic() >= streak.restart_at:
                streak.restart_at = None
                self._start(child)

    def stop(self, is_impatient: Callable[[], bool]) -> None:
        """The learner saves, then replay, and the parameter server hears their last figures."""
        stages: list[tuple[Role, ...]] = [
            ("actor", "evaluator", "learner"),
            ("replay",),
            ("parameter-server",),
        ]
        try:
            for roles in stages:
                children = [child for child in self._children if child.role in roles]
                self._stop_together(children, is_impatient)
        finally:
            for child in self._children:
                child.kill()
            self._folder.endpoints.unlink(missing_ok=True)

    def _stop_together(self, children: list[Child], is_impatient: Callable[[], bool]) -> None:
        asked_at = time.monotonic()
        for child in children:
            child.ask_to_stop()
        for child in children:
            has_state = child.role not in ("actor", "evaluator")
            deadline = asked_at + (STOP_PATIENCE_SECONDS + 5 if has_state else _ACTOR_STOP_SECONDS)
            while child.is_running and time.monotonic() < deadline and not is_impatient():
                time.sleep(0.02)
            self._pass_on_warnings(child)
            if child is self._learner and child.exit_code == EXIT_REFUSED:
                self.learner_refusal = Refusal(child.refusal())
            child.kill()

    def _start(self, child: Child) -> None:
        grpc_port, http_port = self._ports or (0, 0)
        is_server = child is self._server
        threads = str(self._threads.get(child.role, 1))
        environment = self._environment | {
            "RLFLEET_PARAMETER_SERVER": f"127.0.0.1:{grpc_port}",
            "RLFLEET_GRPC_PORT": str(grpc_port if is_server else 0),
            "RLFLEET_HTTP_PORT": str(http_port if is_server else 0),
            "RLFLEET_THREADS": threads,
            "OMP_NUM_THREADS": threads,
        }
        if child.role == "replay" and self._redis_password:
            environment.pop("RLFLEET_REDIS_PASSWORD_FILE", None)
            environment["RLFLEET_REDIS_PASSWORD"] = self._redis_password
        child.start(environment)

    def _pass_on_warnings(self, child: Child) -> None:
        for warning in child.new_warnings():
            self._warn(f"{child.name}: {warning}")

    def _note_progress(self, status: RunStatus) -> None:
        progress = status.env_steps, status.updates
        if any(now > before for now, before in zip(progress, self._progress, strict=True)):
            for child, streak in self._children.items():
                streak.has_progressed |= child.is_running
        if status.state == "running":
            self._progress = progress
        for learner in status.of_role("learner"):
            saved = learner.figures.get("checkpoint_updates", 0.0)
            self._has_checkpointed |= saved > self._checkpoint_updates
            self._checkpoint_updates = max(saved, self._checkpoint_updates)

    def _note_exit(self, child: Child, streak: _Streak) -> None:
        self._pass_on_warnings(child)
        code = child.exit_code or 0
        if code == EXIT_REFUSED and child.refusal() and child is not self._server:
            raise Refusal(child.refusal())
        if code == 0:
            # The run has finished, or someone stopped this service. The status tells which.
            streak.restart_at = time.monotonic() + 3
            return

        if child is self._learner and code > 0:
            # A learner that raises before each checkpoint makes updates, but gets nowhere.
            streak.has_progressed, self._has_checkpointed = self._has_checkpointed, False
        cause = child.cause_of_exit()
        if streak.has_progressed or not streak.failures:
            streak.failures, streak.first_cause, streak.has_progressed = 0, cause, False
        streak.failures += 1
        label = child.name
        if child.role in ("actor", "evaluator"):
            label += f" (environment {self._settings.env.name})"
        if streak.failures >= MAX_FAILURES_IN_A_ROW:
            raise RunFailure(
                f"{label} failed {streak.failures} times in a row with no progress. Its log is "
                f"{child.log_path}. The first cause:\n{streak.first_cause}"
            )
        self._warn(f"{label} died, and is restarted. {cause.splitlines()[0]}")
        streak.restart_at = time.monotonic() + _FIRST_BACKOFF_SECONDS * 2 ** (streak.failures - 1)
