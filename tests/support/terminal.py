import fcntl
import os
import pty
import struct
import termios
import threading
from contextlib import suppress


class Terminal:
    """A pseudo-terminal that keeps all that is written to it."""

    def __init__(self):
        self._screen, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 40, 160, 0, 0))
        self._written = bytearray()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def text(self):
        return self._written.decode(errors="replace")

    def close(self):
        os.close(self.device)
        self._reader.join(10)
        os.close(self._screen)

    def _read(self):
        with suppress(OSError):
            while data := os.read(self._screen, 2**16):
                self._written += data
