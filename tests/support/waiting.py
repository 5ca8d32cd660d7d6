import time


def wait_until(condition, what, timeout=90):
    """Polls `condition` until it gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result
