"""Long runs that hold the plan to its word."""

import pytest

from rlfleet.core.units import GIB
from tests.support.local_run import sets

pytestmark = [pytest.mark.learn, pytest.mark.timeout(1800)]


def test_the_papers_r2d2_with_four_actors_and_4m_steps_fits_in_4_gib(train):
    settings = {"replay.max_steps": "4M", "replay.min_steps": "10k", "learner.device": "cpu"}
    run = train(
        "r2d2", "breakout", "--preset", "paper", "--actors", 4, "--memory", "4Gi", *sets(settings)
    )
    status = run.wait_for_updates(8, timeout=1500)
    peaks = sum(service.peak_memory_bytes for service in status.services)
    launcher = next(p for p in run.processes() if p.pid == run.process.pid).memory_info().rss
    full_replay = 4_000_000 * status.replay.bytes / status.replay.steps
    print(f"{peaks / GIB:.2f} + {launcher / GIB:.2f} GiB, and {full_replay / GIB:.2f} to come")
    assert "Replay holds 4M steps" in run.output
    assert not any(service.restarts for service in status.services)
    assert peaks + launcher + full_replay < 4 * GIB
