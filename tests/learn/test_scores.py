"""The default presets, through the real services. These need two free cores."""

import json
import math

import pytest

from rlfleet.core.status import ENDED_STATES
from tests.support.local_run import ROOT, evaluate, rlfleet

pytestmark = [pytest.mark.learn, pytest.mark.timeout(4000)]

SEEDS = (1, 2, 3)
RANDOM_BREAKOUT = 1.7


def score_within(train, minutes, *arguments, enough=math.inf, episodes=10):
    """Stops early once the return in training, exploration and all, is `enough`."""

    def is_done(status):
        has_enough = status.mean_return is not None and status.mean_return >= enough
        return has_enough or status.state in ENDED_STATES

    run = train(*arguments, "--minutes", minutes)
    if run.wait_for(is_done, "a score", timeout=60 * minutes + 60).state not in ENDED_STATES:
        run.process.terminate()
    assert run.finish() == 0, run.output
    score, status = evaluate(run.run_dir, "--episodes", episodes)["mean_return"], run.status()
    print(f"{arguments}: {score} after {status.env_steps} steps and {status.seconds} s")
    return score


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("agent", "minutes"), [("dqn", 5), ("btr", 5), ("r2d2", 3), ("ngu", 5), ("agent57", 5)]
)
def test_cartpole(train, agent, minutes, seed):
    assert score_within(train, minutes, agent, "CartPole-v1", "--seed", seed) >= 400


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("agent", ["ppo", "rnd-ppo", "vmpo", "mpo"])
def test_cartpole_with_a_policy(train, agent, seed):
    assert score_within(train, 5, agent, "CartPole-v1", "--seed", seed, enough=450) >= 400


# On-policy scores swing until the step size has fallen, so those agents run to their end.
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("agent", "enough"), [("ppo", math.inf), ("vmpo", math.inf), ("mpo", -200)]
)
def test_pendulum(train, agent, enough, seed):
    assert score_within(train, 5, agent, "Pendulum-v1", "--seed", seed, enough=enough) >= -300


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("agent", ["sac", "td3"])
def test_pendulum_in_few_steps(train, agent, seed):
    # Ten episodes would leave a standard error of about 30.
    task = "Pendulum-v1", "--steps", "20k", "--seed", seed
    assert score_within(train, 5, agent, *task, episodes=100) >= -200


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("env", "published"), [("HalfCheetah-v5", 6156), ("Hopper-v5", 1103)])
def test_sac_is_near_its_published_scores(train, env, published, seed):
    task = env, "--steps", "100k", "--seed", seed
    assert score_within(train, 30, "sac", *task) >= 0.9 * published


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("agent", "steps"), [("r2d2", "70k"), ("ppo", "150k")])
def test_a_task_that_needs_both_its_image_and_its_vector(train, agent, steps, seed):
    # At the presets' discount, a detour in so short an episode costs next to nothing.
    task = "examples.fetch_env:Fetch", "--steps", steps, "--set", "agent.discount=0.9"
    # Without either input, no policy averages more than 0.
    assert score_within(train, 5, agent, *task, "--seed", seed, episodes=100) >= 0.9


@pytest.mark.parametrize("seed", SEEDS)
def test_the_example_agent_learns(train, seed):
    task = "CartPole-v1", "--steps", "200k", "--seed", seed
    # Random play scores 22.
    assert score_within(train, 5, "examples.a2c_agent:A2C", *task) >= 200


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


def test_r2d2_passes_the_human_on_boxing(train):
    task = "boxing", "--steps", "1M", "--set", "env.kwargs.repeat_action_probability=0.25"
    assert score_within(train, 60, "r2d2", *task, "--seed", 1, episodes=30) >= 12.1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("agent", "game", "enough", "target"),
    [("ppo", "pong", 18, 15), ("vmpo", "breakout", 12, 5 * RANDOM_BREAKOUT)],
)
def test_atari_on_policy(train, tmp_path, agent, game, enough, target, seed):
    run_dir = tmp_path / "run"
    score_within(train, 60, agent, game, "--seed", seed, enough=enough)
    # Short games end first, so the return in training can reach its mark before the policy does.
    while evaluate(run_dir, "--seed", 1)["mean_return"] < target:
        run = train("--minutes", 5)
        assert run.finish(timeout=400) == 0, run.output
        status = run.status()
        print(f"Trained on to {status.env_steps} steps and {status.seconds} s")
        assert status.seconds <= 3600, "the hour is over"
    # On other episodes than those that ended the training.
    assert evaluate(run_dir, "--seed", 0)["mean_return"] >= target


@pytest.mark.timeout(8 * 3600)
def test_btr_passes_iqn_and_dreamer_on_the_atari_suite(tmp_path):
    folder, suite = tmp_path / "suite", ROOT / "benchmarks" / "atari.yaml"
    sweep = rlfleet("sweep", suite, "--dir", folder, "--set", "agent.name=btr")
    assert sweep.returncode == 0, sweep.stderr
    (group,) = json.loads(rlfleet("report", folder / "scores.csv", "--json").stdout)["groups"]
    print(group["scores"])
    assert group["environments"] == 8
    assert group["iqm"] >= 0.5


def test_mpo_stays_finite_on_breakout(train):
    run = train("mpo", "breakout", "--minutes", 20, "--seed", 1)
    assert run.finish(timeout=1400) == 0, run.output
    lines = [json.loads(line) for line in (run.run_dir / "metrics.jsonl").read_text().splitlines()]
    status, trained = run.status(), [line for line in lines if "loss" in line]
    print(f"{status.env_steps} steps, {status.updates} updates, return {status.mean_return}")
    assert len(trained) > 100
    for name in ("loss", "q", "entropy", "temperature", "alpha", "gradient_norm"):
        assert all(math.isfinite(line[name]) for line in trained), name
    (learner,) = status.of_role("learner")
    assert learner.figures["skipped_updates"] == 0
