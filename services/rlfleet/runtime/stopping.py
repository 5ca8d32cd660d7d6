"""The requests to stop. Quick to import, so that they are heard before any slow import."""

import os
import signal
import threading


class Stopping(BaseException):
    """Unwinds a service that was asked to stop. Not an Exception, so nothing swallows it."""


class StopRequest:
    """A plain flag: a signal handler that takes a lock can deadlock with the code it interrupts."""

    def __init__(self) -> None:
        self.made = False

    def make(self, *_: object) -> None:
        self.made = True

    def on_signals(self) -> None:
        signal.signal(signal.SIGTERM, self.make)
        signal.signal(signal.SIGINT, self.make)

    def on_closed_input(self) -> None:
        """The system closes the launcher's end of the pipe however the launcher ends."""
        pipe = os.dup(0)
        # An environment that reads standard input must not hang on the pipe.
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)

        def watch() -> None:
            while os.read(pipe, 1):
                pass
            self.make()

        threading.Thread(target=watch, name="launcher pipe", daemon=True).start()
