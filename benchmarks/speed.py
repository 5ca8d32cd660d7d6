"""The CPU time of a real service's whole process against that of a bare loop.

The two take turns: the service is paused while the bare loop runs.
"""

import json
import re
import time
import urllib.request
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

import psutil
import torch

from benchmarks import bare
from benchmarks.report import Result
from benchmarks.runs import local_run
from rlfleet.core.manifest import Manifest
from rlfleet.core.run_folder import RunFolder
from rlfleet.runtime.allocator import keep_freed_memory
from tests.support.local_run import LocalRun, sets

_ROUNDS = 5
_TURN_SECONDS = 5.0
_PAPER = ("r2d2", "pong", "--preset", "paper")
_SETTINGS = {"replay.min_steps": 2000, "learner.device": "cpu"}
# Tiny, rare updates: there are new weights to pull, and the limiter never holds the actor.
_IDLE_LEARNER = {"agent.batch_size": 1, "agent.replay_ratio": 0.02, "replay.band_steps": 1000}


class Work(NamedTuple):
    service: str
    figure: str
    unit: str


_ACTING = Work("actor-0", "env_steps", "steps")
_UPDATING = Work("learner", "updates", "updates")


def actor() -> Iterator[Result]:
    with local_run(*_PAPER, *sets(_SETTINGS | _IDLE_LEARNER)) as run:
        yield _compare(run, "Actor against a bare loop", _ACTING, bare.acting, at_least=85)
        peak = run.service("actor-0").peak_memory_bytes
        yield Result("Actor with 16 environments, peak memory", peak / 1e6, " MB", at_most=400)


def agent57_actor() -> Iterator[Result]:
    arguments = ("agent57", "montezuma_revenge", "--preset", "paper")
    with local_run(*arguments, *sets(_SETTINGS | _IDLE_LEARNER)) as run:
        # 400 steps a CPU-second, on a machine where ALE alone makes 2,200.
        title, target = "Agent57's actor against ALE alone", 100 * 400 / 2200
        yield _compare(run, title, _ACTING, bare.emulating, at_least=target)


def learner() -> Iterator[Result]:
    # A quarter of the paper's batch, to fit several updates in a turn. That favours the bare loop.
    idle_actor = {"agent.batch_size": 16, "agent.replay_ratio": 10_000}
    with local_run(*_PAPER, *sets(_SETTINGS | idle_actor)) as run:
        yield _compare(run, "Learner against a bare loop", _UPDATING, bare.updating, at_least=90)


def _compare(
    run: LocalRun,
    title: str,
    work: Work,
    make_loop: Callable[[Manifest], Callable[[], int]],
    *,
    at_least: float,
) -> Result:
    name, figure, unit = work
    run.wait_for_updates(2, timeout=300)
    process = psutil.Process(run.service(name).pid)
    port = re.findall(r"HTTP on (\d+)", run.log(name))[-1]
    url = f"http://127.0.0.1:{port}/status"
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    loop = make_loop(RunFolder(run.run_dir).require_manifest())
    loop()

    ours, theirs = [], []
    for _ in range(_ROUNDS):
        ours.append(_service_rate(url, figure))
        process.suspend()
        theirs.append(_loop_rate(loop))
        process.resume()
    shares = [100 * mine / other for mine, other in zip(ours, theirs, strict=True)]
    return Result(
        title,
        median(shares),
        "%",
        at_least=at_least,
        detail=f"From {min(shares):.0f}% to {max(shares):.0f}%; {median(ours):.4g} against "
        f"{median(theirs):.4g} {unit} a CPU-second.",
    )


def _service_rate(url: str, figure: str) -> float:
    """Between two moments at which the figure has just moved."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def read() -> tuple[float, float]:
        with opener.open(url, timeout=10) as response:
            status = json.load(response)
        return status["figures"][figure], status["cpu_seconds"]

    def next_change() -> tuple[float, float]:
        before = read()
        while (now := read())[0] == before[0]:
            time.sleep(0.05)
        return now

    work_before, cpu_before = next_change()
    time.sleep(_TURN_SECONDS)
    work, cpu = next_change()
    return (work - work_before) / (cpu - cpu_before)


def _loop_rate(loop: Callable[[], int]) -> float:
    work, started = 0, time.process_time()
    while time.process_time() - started < _TURN_SECONDS:
        work += loop()
    return work / (time.process_time() - started)
