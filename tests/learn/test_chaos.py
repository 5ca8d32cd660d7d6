"""Kills, pauses and dropped connections, at random, all through one run on real Redis."""

import itertools
import os
import random
from contextlib import closing

import pytest

from tests.support.chaos import Chaos
from tests.support.local_run import evaluate

pytestmark = [pytest.mark.learn, pytest.mark.timeout(1800)]

SEED = int(os.environ.get("CHAOS_SEED", 0))
FAULTS = ("kill", "pause", "drop")


def random_rounds(victims, rng):
    """Three lone kills of each victim, and as many faults again in bursts that overlap."""
    kills = [[("kill", victim, 0)] for victim in victims * 3]
    mixed = [(fault, victim, rng.uniform(0.2, 3)) for fault in FAULTS * 2 for victim in victims]
    # Longer than a lease, than Redis's timeout and than gRPC's keepalive.
    long = [
        [("pause", victim, 17)] for victim in ("parameter-server", "replay", "learner", "redis")
    ]
    rng.shuffle(mixed)
    rest = iter(mixed)
    bursts = iter(lambda: list(itertools.islice(rest, rng.randint(1, 3))), [])
    rounds = [*kills, *long, *bursts]
    rng.shuffle(rounds)
    return rounds


def test_a_run_learns_through_chaos(train, start_redis, tmp_path, capsys):
    chaos = Chaos(train, start_redis, tmp_path, steps=100_000, actors=2, evaluator=True)
    with closing(chaos):
        chaos.inflict(random_rounds([*chaos.services, "redis"], random.Random(SEED)))
        status = chaos.check_the_end(timeout=600)

    score = evaluate(chaos.run.run_dir, "--episodes", 100)["mean_return"]
    with capsys.disabled():
        print(f"\n{chaos.report()}\nCatch scores {score:.2f} after {status.seconds:.0f} s.")
    assert chaos.faults.total() >= 50
    # Random play scores -0.6.
    assert score >= 0.8
