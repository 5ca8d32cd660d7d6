"""The default presets, through the real services. These need two free cores."""

import math

import pytest

from rlfleet.core.status import ENDED_STATES
from tests.support.local_run import evaluate

pytestmark = [pytest.mark.learn, pytest.mark.timeout(4000)]

SEEDS = (1, 2, 3)
POLICY_AGENTS = ("ppo", "rnd-ppo", "vmpo", "mpo")


def score_within(train, minutes, *arguments, enough=math.inf):
    """Stops early once the return in training, exploration and all, is `enough`."""

    def is_done(status):
        return status.state in ENDED_STATES or (status.mean_return or 0) >= enough

    run = train(*arguments, "--minutes", minutes)
    if run.wait_for(is_done, "a score", timeout=60 * minutes + 60).state not in ENDED_STATES:
        run.process.terminate()
    assert run.finish() == 0, run.output
    score, status = evaluate(run.run_dir)["mean_return"], run.status()
    print(f"{arguments}: {score} after {status.env_steps} steps and {status.seconds} s")
    return score


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("agent", "minutes"),
    [("dqn", 5), ("r2d2", 3), ("ngu", 5), ("agent57", 5)] + [(a, 5) for a in POLICY_AGENTS],
)
def test_cartpole(train, agent, minutes, seed):
    assert score_within(train, minutes, agent, "CartPole-v1", "--seed", seed) >= 400


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("agent", ["ppo", "vmpo", "mpo"])
def test_pendulum(train, agent, seed):
    assert score_within(train, 5, agent, "Pendulum-v1", "--seed", seed) >= -300


@pytest.mark.parametrize(
    ("agent", "game", "minutes", "seed", "target"),
    [
        *(("r2d2", "pong", 10, seed, 15) for seed in SEEDS),
        ("r2d2", "breakout", 10, 1, 8),
        ("dqn", "pong", 20, 1, 15),
        ("agent57", "pong", 60, 1, 15),
    ],
)
def test_atari(train, agent, game, minutes, seed, target):
    assert score_within(train, minutes, agent, game, "--seed", seed, enough=target) >= target
