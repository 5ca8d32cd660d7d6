"""One service as a child process of the launcher."""

import json
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rlfleet.cli.main import ERROR_MARK
from rlfleet.core.status import Role

_TAIL_LINES = 40
_READ_BYTES = 2**20


class Child:
    """It stops when its standard input closes, which works on every system and outlives a kill."""

    def __init__(self, role: Role, name: str, logs: Path) -> None:
        self.role, self.name = role, name
        self.starts = 0
        self.log_path = logs / f"{name}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._read_up_to = 0
        self._last_error: str | None = None
        self._plain_lines: deque[str] = deque(maxlen=_TAIL_LINES)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    def start(self, environment: Mapping[str, str]) -> None:
        self.kill()
        self._last_error = None
        self._plain_lines.clear()
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._read_up_to = log.tell()
            self._process = subprocess.Popen(
                # -P: a user's random.py must not stand in for the library's.
                [sys.executable, "-P", "-m", "rlfleet", "serve", self.role],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={
                    **environment,
                    "RLFLEET_NAME": self.name,
                    "RLFLEET_RESTARTS": str(self.starts),
                },
                # Ctrl-C then reaches only the launcher, which stops its children in order.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self.starts += 1

    def ask_to_stop(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
            if sys.platform != "win32":
                self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """Ends it, and whatever its environments have started."""
        process, self._process = self._process, None
        if process is None:
            return
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
        if process.stdin is not None:
            process.stdin.close()

    def new_warnings(self) -> list[str]:
        """Reads on in the log."""
        with suppress(OSError), self.log_path.open("rb") as log:
            log.seek(self._read_up_to)
            lines = [line for line in log.readlines(_READ_BYTES) if line.endswith(b"\n")]
            self._read_up_to += sum(map(len, lines))
            warnings = (self._digest(line.decode(errors="replace").rstrip()) for line in lines)
            return [warning for warning in warnings if warning]
        return []

    def refusal(self) -> str:
        return "\n".join(self._plain_lines).rpartition(ERROR_MARK)[2]

    def cause_of_exit(self) -> str:
        """One line, and after it any traceback."""
        code = self.exit_code or 0
        if code > 0 and self._last_error:
            return self._last_error
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return "\n".join([f"It {how}.", *self._plain_lines])

    def _digest(self, line: str) -> str | None:
        try:
            entry = json.loads(line)
            level, message = entry["level"], str(entry["message"])
        except (ValueError, KeyError, TypeError):
            self._plain_lines.append(line)
            return None
        if level == "error":
            self._last_error = "\n".join([message, entry.get("traceback", "")]).strip()
        return message if level in ("warning", "error") else None
