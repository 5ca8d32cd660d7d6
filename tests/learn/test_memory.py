"""Long runs that hold the plan to its word."""

import pytest

from rlfleet.core.units import GIB, MIB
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


def test_the_papers_agent57_trains_montezuma_in_6_gib_with_flat_actors(train):
    run = train(
        *("agent57", "montezuma_revenge", "--preset", "paper", "--actors", 4, "--memory", "6Gi"),
        *sets({"actor.envs": 16, "replay.min_steps": "15k", "learner.device": "cpu"}),
    )
    # By then every actor has loaded trained weights, and every buffer has been used.
    early = run.wait_for(lambda status: status.updates >= 3, "three updates", timeout=900)
    late = run.wait_for(lambda status: status.seconds >= 20 * 60, "20 minutes", timeout=1300)
    launcher = next(p for p in run.processes() if p.pid == run.process.pid).memory_info().rss
    peaks = launcher + sum(service.peak_memory_bytes for service in late.services)
    before, after = (
        {actor.name: actor.memory_bytes // MIB for actor in status.of_role("actor")}
        for status in (early, late)
    )
    print(f"{peaks / GIB:.2f} GiB, {late.env_steps} steps, {late.updates} updates")
    print(f"Actors, in MiB: {before} after {early.env_steps} steps, and then {after}")
    assert late.env_steps > 1.5 * early.env_steps
    assert not any(service.restarts for service in late.services)
    assert peaks < 6 * GIB
    assert len(after) == 4 and after == pytest.approx(before, rel=0.05)
