"""The processes that a service starts without meaning to: those of its environments."""

from contextlib import suppress

import psutil


def end_offspring() -> None:
    """A simulator that was never closed would hold its ports and memory against the next start."""
    with suppress(psutil.Error):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
