"""The short form of tests/learn/test_chaos.py."""

from contextlib import closing

from tests.support.chaos import PASSWORD, Chaos

ROUNDS = [
    [("kill", "redis", 0)],
    [("kill", "replay", 0)],
    [("drop", "replay", 0.7), ("pause", "learner", 0.5), ("drop", "parameter-server", 0.3)],
    [("kill", "parameter-server", 0)],
    [("kill", "learner", 0), ("kill", "actor-0", 0)],
]


def test_a_run_on_redis_outlives_every_service_and_leaks_no_password(train, start_redis, tmp_path):
    chaos = Chaos(train, start_redis, tmp_path, steps=12_000, actors=1, evaluator=False)
    with closing(chaos):
        chaos.inflict(ROUNDS)
        status = chaos.check_the_end(timeout=180)

    run = chaos.run
    assert "learner died, and is restarted. It was killed by signal 9" in run.output
    assert "from update 0." not in run.log("learner").split("Training on")[-1]
    assert PASSWORD not in run.output + status.model_dump_json()
    for path in run.run_dir.rglob("*"):
        assert path.is_dir() or PASSWORD.encode() not in path.read_bytes(), path
