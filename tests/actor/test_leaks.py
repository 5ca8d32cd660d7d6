import mmap

from rlfleet.actor.leaks import LeakGuard
from rlfleet.core.units import MIB
from rlfleet.runtime.limits import process_usage
from tests.support.waiting import wait_until


def test_growth_is_noticed_before_the_allowance_and_freeing_recovers():
    used = process_usage().memory_bytes
    room = used // 5 + 64 * MIB
    guard = LeakGuard(used + room)
    assert not guard.is_about_to_overflow()

    leaked = mmap.mmap(-1, room * 3 // 4)
    leaked.write(b"x" * len(leaked))
    # Still inside the allowance, but one more such jump would not be.
    wait_until(guard.is_about_to_overflow, "the guard", timeout=5)
    assert not guard.has_recovered()
    leaked.close()
    assert guard.has_recovered()
