"""R2D2's default preset, through the real services. These need two free cores."""

import pytest

from tests.support.local_run import evaluate

pytestmark = [pytest.mark.learn, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    ("env", "minutes", "seed", "target"),
    [
        *(("CartPole-v1", 3, seed, 400) for seed in (1, 2, 3)),
        *(("pong", 5, seed, 15) for seed in (1, 2, 3)),
        ("breakout", 10, 1, 8),
    ],
)
def test_it_learns_in_time(train, env, minutes, seed, target):
    run = train("r2d2", env, "--minutes", minutes, "--seed", seed)
    assert run.finish(timeout=60 * minutes + 60) == 0, run.output
    score = evaluate(run.run_dir)["mean_return"]
    print(f"{env}, seed {seed}: {score} after {run.status().env_steps} steps")
    assert score >= target
