"""What curiosity and the bandit are for, through the real services."""

import json

import pytest

from tests.support.local_run import evaluate, sets

pytestmark = [pytest.mark.learn, pytest.mark.timeout(1800)]

on_three_seeds = pytest.mark.parametrize("seed", (1, 2, 3))

# Random play reaches the end in one episode of 350,000. The presets are for long episodes:
# at their discount, neighbouring states of a short one differ too little in value.
CHAIN = [
    *("tests.support.envs:Chain", "--steps", "100k"),
    *sets({"agent.discount": 0.95, "agent.learning_rate": 1e-3}),
]


def finished(train, *arguments):
    run = train(*arguments)
    assert run.finish(timeout=1500) == 0, run.output
    return run


def curve(run):
    lines = map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines())
    return {line["env_steps"]: line["mean_return"] or 0 for line in lines}


def first_score(run):
    return next((steps for steps, mean in curve(run).items() if mean), None)


@on_three_seeds
@pytest.mark.parametrize("agent", ["agent57", "ngu"])
def test_curiosity_finds_and_keeps_a_sparse_reward(train, agent, seed):
    run = finished(train, agent, *CHAIN, "--seed", seed)
    score = evaluate(run.run_dir)["mean_return"]
    print(f"{agent}, seed {seed}: scores from step {first_score(run)}, and {score} at the end")
    assert score >= 0.9


@on_three_seeds
def test_r2d2_never_finds_it(train, seed):
    run = finished(train, "r2d2", *CHAIN, "--seed", seed)
    assert first_score(run) is None
    assert evaluate(run.run_dir)["mean_return"] == 0


# Not the chain: there, PPO's untrained values can draw it on to the end.
KEY_AND_DOOR = ["tests.support.envs:KeyDoor", "--steps", "200k"]


@on_three_seeds
def test_rnd_ppo_fetches_a_key_for_a_door(train, seed):
    run = finished(train, "rnd-ppo", *KEY_AND_DOOR, "--seed", seed)
    print(f"seed {seed}: scores from step {first_score(run)}")
    assert evaluate(run.run_dir)["mean_return"] == 1


@on_three_seeds
def test_ppo_does_not(train, seed):
    run = finished(train, "ppo", *KEY_AND_DOOR, "--seed", seed)
    assert first_score(run) is None
    assert evaluate(run.run_dir)["mean_return"] == 0


@pytest.mark.timeout(5400)
@pytest.mark.parametrize("agent", ["rnd-ppo", "agent57"])
def test_curiosity_finds_the_ball_in_new_mazes_on_two_seeds_of_three(train, agent):
    maze = "minigrid:MiniGrid-KeyCorridorS3R3-v0", *sets({"env.drop_keys": "mission"})
    runs = (finished(train, agent, *maze, "--seed", seed) for seed in (1, 2, 3))
    scores = [evaluate(run.run_dir, "--episodes", 100)["mean_return"] for run in runs]
    print(scores)
    assert sum(score >= 0.5 for score in scores) >= 2


@on_three_seeds
def test_the_bandit_turns_away_from_curiosity_where_it_only_costs(train, seed):
    run = finished(
        train, "agent57", "tests.support.envs:StayHome", "--steps", "60k", "--seed", seed
    )
    (actor,) = run.status().of_role("actor")
    incurious = range(3)
    share, result = sum(actor.figures[f"arm_share/{i}"] for i in incurious), evaluate(run.run_dir)
    print(f"seed {seed}: {share:.0%} of episodes, and {result}")
    # Three arms of eight get 38% by chance. Half of all choices are random, so 69% is the most.
    assert share >= 0.55
    assert result["policy_figures"]["arm"] in incurious
    assert result["mean_return"] == 20
