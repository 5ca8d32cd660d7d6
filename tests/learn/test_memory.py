"""Long runs that hold the plan to its word."""

import pytest

from benchmarks.plan_accuracy import compare, is_accurate
from rlfleet.agents.registry import BUILT_IN
from rlfleet.core.units import GIB
from tests.support.local_run import sets

pytestmark = [pytest.mark.learn, pytest.mark.timeout(1800)]

LARGE_IMAGES = [
    "tests.support.envs:Noise",
    *sets({"env.kwargs.shape": [240, 320, 3], "replay.min_steps": 500, "replay.max_steps": 2000}),
]


@pytest.mark.parametrize("agent", BUILT_IN)
@pytest.mark.parametrize("env", [["pong"], LARGE_IMAGES], ids=["pong", "large images"])
def test_the_plan_is_accurate(agent, env):
    peaks = compare([agent, *env])
    assert all(is_accurate(*pair) for pair in peaks.values()), peaks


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
