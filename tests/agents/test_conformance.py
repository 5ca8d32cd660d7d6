"""What the services rely on, for every agent. `--agent module:attribute` checks your own."""

import gymnasium
import numpy as np
import pytest
import torch

from benchmarks.plan_accuracy import has_peaked, is_accurate, peaks_of
from rlfleet import load_policy
from rlfleet.agents.registry import BUILT_IN, find_agent
from rlfleet.checkpoints import state
from rlfleet.config.resolve import resolve
from rlfleet.core.errors import Refusal
from rlfleet.learner.building import build_updater
from rlfleet.testing import conformance
from rlfleet.testing.conformance import (
    CPU,
    IMAGES,
    MASKED,
    TEAMS,
    VECTORS,
    gradients_of,
    small_batch,
    small_run,
    suited_env,
)
from tests.support.local_run import sets
from tests.support.ranks import leading

DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)]
on_images_and_vectors = pytest.mark.parametrize("env", [IMAGES, VECTORS], ids=["image", "vector"])


@pytest.mark.parametrize("device", DEVICES)
@on_images_and_vectors
def test_a_split_batch_gives_the_whole_batchs_update(any_agent, env, device):
    conformance.check_gradient_accumulation(small_run(any_agent, env), device)


def test_two_ranks_give_the_update_of_one(any_agent, monkeypatch):
    """On teams, for an agent that plays those."""
    manifest = small_run(any_agent, TEAMS if find_agent(any_agent).plays_teams else VECTORS)
    batch, alone = small_batch(manifest, items=7), build_updater(manifest, CPU)
    expected = [alone.update(batch, updates) for updates in range(2)]
    with leading(manifest, 2, monkeypatch) as (lead, shared):
        outcomes = [lead.update(batch, updates) for updates in range(2)]
    for outcome, wanted in zip(outcomes, expected, strict=True):
        assert outcome.ids == wanted.ids
        assert outcome.priorities == pytest.approx(wanted.priorities, abs=1e-4)
        assert outcome.statistics == pytest.approx(wanted.statistics, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(gradients_of(shared), gradients_of(alone), rtol=1e-3, atol=1e-4)
    states = (state.persistent_tensors(updater.objective) for updater in (shared, alone))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@on_images_and_vectors
def test_n_updates_save_load_and_one_more_equal_n_plus_one(any_agent, env, device):
    conformance.check_resuming(small_run(any_agent, env), device)


@on_images_and_vectors
def test_acting_keeps_no_gradients_and_changes_no_weights(any_agent, env):
    conformance.check_acting(small_run(any_agent, env))


@on_images_and_vectors
def test_the_acting_step_reads_no_values(any_agent, env):
    conformance.check_portable_policy(small_run(any_agent, env))


@on_images_and_vectors
def test_published_weights_are_all_that_an_actor_needs(any_agent, env):
    conformance.check_published_weights(small_run(any_agent, env))


def test_a_forbidden_action_is_never_played_or_bootstrapped_from(any_agent):
    if not find_agent(any_agent).reads_masks:
        with pytest.raises(Refusal, match="masked action space"):
            small_run(any_agent, MASKED)
        return
    conformance.check_action_masks(small_run(any_agent, MASKED))


def test_teams_are_held_to_all_of_that_or_refused(any_agent):
    if not find_agent(any_agent).plays_teams:
        with pytest.raises(Refusal, match=f"{any_agent} needs .* one agent.* Use ppo or poca"):
            small_run(any_agent, TEAMS)
        return
    for check in conformance.GENERAL_CHECKS:
        check(small_run(any_agent, TEAMS))


def with_actions(kind):
    env = gymnasium.make("Pendulum-v1" if kind == "continuous" else "CartPole-v1")
    if kind == "other":
        env.action_space = gymnasium.spaces.Tuple([env.action_space, gymnasium.spaces.Text(3)])
    if kind == "vast":
        switches = gymnasium.spaces.MultiBinary(40)
        env = gymnasium.wrappers.TransformAction(env, lambda bits: bits[0], switches)
    return env


def test_an_unsupported_space_is_refused_with_the_agents_that_would_work(any_agent):
    def kinds_of(agent):
        takes_vast = "discrete" in agent.action_kinds and agent.max_combinations >= 2**40
        return {*agent.action_kinds, *["vast"] * takes_vast}

    for kind in {"discrete", "continuous", "vast", "other"} - kinds_of(find_agent(any_agent)):
        env = {"name": "tests.agents.test_conformance:with_actions", "kwargs": {"kind": kind}}
        with pytest.raises(Refusal) as refusal:
            resolve({"agent": any_agent, "env": env})
        cause, _, fix = str(refusal.value).rpartition(". ")
        assert any_agent in cause and type(with_actions(kind).action_space).__name__ in cause
        able = [name for name, agent in BUILT_IN.items() if kind in kinds_of(agent)]
        assert all(name in fix for name in able or ["Wrap the environment"])


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("env", ["pong", IMAGES, VECTORS])
def test_every_preset_is_valid(any_agent, preset, env):
    conformance.check_preset(any_agent, suited_env(any_agent, env), preset)


SHORT_RUN = {
    "actor.count": 1,
    "actor.envs": 8,
    "actor.evaluator": True,
    "actor.evaluation_episodes": 1,
    "replay.min_steps": 500,
    "replay.max_steps": 1500,
    "learner.checkpoint_seconds": 1,
}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_whole_run_with_an_evaluator_keeps_to_its_plan(any_agent, train):
    """`make bench-memory` checks the plan with a large replay buffer and with large images."""
    task = "pong", "--set", "env.kwargs.max_num_frames_per_episode=1000"
    if "discrete" not in find_agent(any_agent).action_kinds:
        task = ("Pendulum-v1",)
    run = train(any_agent, *task, *sets(SHORT_RUN))
    best = run.run_dir / "checkpoints" / "best.safetensors"

    def has_all_peaks(status):
        # The evaluator's last report may be older than its best weights.
        has_scored = any("evaluation_return" in x.figures for x in status.of_role("evaluator"))
        return has_peaked(status) and has_scored and best.exists()

    run.wait_for(has_all_peaks, "the peaks", timeout=800)
    peaks = peaks_of(run)
    run.process.terminate()
    assert run.finish() == 0, run.output
    assert not any(service.restarts for service in run.status().services)
    print(peaks)
    assert all(is_accurate(*pair) for pair in peaks.values()), peaks
    assert np.isfinite(load_policy(run.run_dir, best=True).evaluate(episodes=1).returns).all()
