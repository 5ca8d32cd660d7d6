"""Following a child's log, to pass on its warnings and to say why it ended."""

import json
import re
import signal
from collections import deque
from contextlib import suppress
from pathlib import Path

from rlfleet.cli.main import ERROR_MARK

_TAIL_LINES = 20
_DUMP_LINES = 200
_READ_BYTES = 2**20
# How faulthandler opens its dump, and the stack of each thread in it.
_DUMP = re.compile(r"Fatal Python error: |Timeout \(\d+:[\d:.]+\)!")
_THREAD = ("Thread 0x", "Current thread 0x")
_FRAME = "  File "


class ChildLog:
    """One life of one child: what the file gains from now on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read_up_to = path.stat().st_size if path.exists() else 0
        self._plain_lines: deque[str] = deque(maxlen=_TAIL_LINES)
        self._last_error: str | None = None
        self._dump_title: str | None = None
        self._stack: list[str] = []
        self._is_at_fault = self._is_stack_settled = False

    def new_warnings(self) -> list[str]:
        warnings: list[str | None] = []
        with suppress(OSError), self._path.open("rb") as log:
            log.seek(self._read_up_to)
            while (line := log.readline(_READ_BYTES)).endswith(b"\n") or len(line) == _READ_BYTES:
                self._read_up_to += len(line)
                warnings.append(self._digest(line.decode(errors="replace").rstrip()))
        return [warning for warning in warnings if warning]

    def refusal(self) -> str | None:
        _, mark, message = "\n".join(self._plain_lines).rpartition(ERROR_MARK)
        return message if mark else None

    def cause_of_exit(self, code: int) -> str:
        """One line, and after it any traceback."""
        if code > 0 and self._last_error and not self._dump_title:
            return self._last_error
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if not self._dump_title:
            return "\n".join([f"It {how}.", *self._plain_lines])
        if self._dump_title.startswith("Timeout"):
            how = "was stuck in native code, or paused for too long"
        where = f", at {self._stack[0].removeprefix(_FRAME)}" if self._stack else ""
        return "\n".join([f"It {how}{where}.", "Stack (most recent call first):", *self._stack])

    def _digest(self, line: str) -> str | None:
        # An environment may have printed the start of this line.
        start = max(0, line.find('{"time": '))
        try:
            entry = json.loads(line[start:])
            level, message = entry["level"], str(entry["message"])
            error = f"{message}\n{entry.get('traceback', '')}".strip()
        except (ValueError, KeyError, TypeError):
            self._note_plain(line)
            return None
        if level == "error":
            self._last_error = error
        return message if level in ("warning", "error") else None

    def _note_plain(self, line: str) -> None:
        self._plain_lines.append(line)
        if title := _DUMP.search(line):
            self._dump_title = title[0]
        elif self._dump_title and line.startswith(_THREAD):
            # The thread at fault if one is marked, or else the main thread, which comes last.
            self._is_stack_settled |= self._is_at_fault
            self._is_at_fault = line.startswith("Current")
            if not self._is_stack_settled:
                self._stack = []
        elif self._dump_title and line.startswith(_FRAME) and not self._is_stack_settled:
            self._stack = [*self._stack, line][:_DUMP_LINES]
