"""What a sweep does before its first run starts."""

import json
import os
import sys

import filelock
import jsonschema
import pytest
import yaml

from rlfleet.config.resolve import resolve
from rlfleet.config.resume import resolve_in_folder
from rlfleet.core.run_folder import RunFolder
from rlfleet.core.trees import flatten, merge
from rlfleet.core.units import GIB, MIB
from rlfleet.launcher import plan
from rlfleet.planning.measurements import ActorCosts, LinearCost, Measurements
from rlfleet.sweeping import checks
from rlfleet.sweeping.runner import choices_in_slot
from rlfleet.sweeping.sweep_file import read_sweep
from tests.support.in_process import call
from tests.support.local_run import ROOT
from tests.support.measured import LEARNER
from tests.support.scored_runs import scored_run

CONFIG = "config: {agent: dqn, env: CartPole-v1, run: {steps: 2000}}\n"
MEASURED = Measurements(
    actor=ActorCosts(by_envs=LinearCost(fixed=300 * MIB, each=MIB), step_bytes=400, index_bytes=2),
    learner=LEARNER.model_copy(update={"by_items": LinearCost(fixed=450 * MIB, each=MIB)}),
)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "sweep.yaml"


def runs_of(file, text, *assignments):
    file.write_text(text)
    return {run.name: flatten(run.choices) for run in read_sweep(file, assignments).runs()}


def test_a_run_keeps_its_name_when_the_grid_grows_or_is_reordered(file):
    few = runs_of(file, CONFIG + "grid: {agent.discount: [0.9], actor.envs: [2]}")
    grid = "grid: {actor: {envs: [4, 2]}, env.name: [Pong, CartPole-v1], agent.discount: [0.9]}"
    many = runs_of(file, CONFIG + grid + "\nseeds: [0, 5]")
    assert list(few) == ["dqn_CartPole-v1_envs=2_discount=0.9_seed=0"] and few.keys() < many.keys()
    last = many["dqn_pong_envs=4_discount=0.9_seed=5"]
    assert (len(many), last["actor.envs"], last["run.seed"], last["run.steps"]) == (8, 4, 5, 2000)


def test_any_values_give_distinct_names_that_stay_in_the_folder(file):
    values = ["../a", "..:a", "x" * 300, "x" * 301, [1, 2], [1, "2"], None]
    names = runs_of(file, CONFIG + f"grid: {{env.kwargs.a: {json.dumps(values)}}}")
    assert len(names) == len(values) and all("/" not in x and len(x) < 200 for x in names)


def test_set_replaces_an_axis_or_the_seeds(file):
    text = CONFIG + "grid: {env: [pong, boxing], run.seed: [1, 2]}"
    assert len(runs_of(file, text)) == 4
    assert list(runs_of(file, text, "env.name=qbert", "run.seed=7")) == ["dqn_qbert_seed=7"]


def test_the_atari_suite_is_eight_games_with_sticky_actions_for_any_agent():
    runs = read_sweep(ROOT / "benchmarks/atari.yaml", ["agent.name=ppo"]).runs()
    settings = resolve(runs[-1].choices).manifest.settings
    assert len({run.choices["env"]["name"] for run in runs}) == len(runs) == 8
    assert (settings.agent_name, settings.run.steps) == ("ppo", 1_000_000)
    assert settings.env.kwargs["repeat_action_probability"] == 0.25


def test_btrs_ablation_is_the_preset_and_five_changes_to_it():
    runs = read_sweep(ROOT / "benchmarks/btr_ablation.yaml", ["env.name=qbert"]).runs()
    first, *others = (resolve(run.choices).manifest.settings.agent for run in runs)
    assert first == resolve({"agent": "btr", "env": "qbert"}).manifest.settings.agent
    assert len(others) == 5 and first not in others


SEARCH = "search: {trials: 2, settings: {%s}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {agent.learning_rate: [0.1, -1]}", "learning_rate=-1: agent.learning_rate cannot"),
        ("grid: {agent.lerning_rate: [0.1]}", "Did you mean agent.learning_rate?"),
        ("grid: {env.name: [CartPole-v1, Pendulum-v1]}", "dqn needs discrete actions"),
        ("grid: {env.name: [CartPole-v1, Cartpol]}", "no Atari game or Gymnasium environment"),
        ("grid: {agent.learning_rate: [1e-3, 0.001]}", "twice"),
        ("grid: {agent.learning_rate: 0.1}", "should be a valid list"),
        ("grid: {agent.learning_rate: []}", "at least 1 item"),
        ("grid: {run.seed: [1]}\nseeds: [2]", "Keep one of them"),
        (f"grid: {{a: {[*range(101)]}, b: {[*range(100)]}}}", "10,100 runs"),
        ("seeds: 3", "should be a valid list"),
        ("grids: {}", "Did you mean grid?"),
        ("run: {steps: 5}", "under `config:`"),
        (SEARCH % "agent.batch_size: {low: 8, high: 64}", "whole number"),
        (SEARCH % "agent.discount: [0.9, 7, 0.99]", "agent.discount cannot be 7"),
        (SEARCH % "agent.discount: {low: 0, high: 1, log: true}", "a low above 0"),
        ("grid: {agent.discount: [1]}\n" + SEARCH % "agent.discount: [1]", "out of the grid"),
    ],
    ids=lambda value: value[:40],
)
def test_one_bad_combination_refuses_all_and_leaves_nothing(file, capfd, text, message):
    file.write_text(CONFIG + text)
    code, out, err = call(capfd, "sweep", file, "--dir", "out")
    assert (code, out) == (2, "") and message in err
    assert list(file.parent.iterdir()) == [file]


def test_a_search_without_its_extra_says_how_to_install_it(file, capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    file.write_text(CONFIG + SEARCH % "agent.discount: [0.9]")
    assert "pip install '.[search]'" in call(capfd, "sweep", file, "--dir", "out").err


def test_a_repeat_keeps_finished_runs_and_refuses_other_settings_or_a_busy_folder(file, capfd):
    scored_run(file.parent / "out/dqn_CartPole-v1_seed=0", "CartPole-v1", 77, steps=2000)
    file.write_text(CONFIG)
    command = "sweep", file, "--dir", "out"
    code, out, _ = call(capfd, *command)
    assert code == 0 and "1 of 1 runs done" in out and "| dqn | 1 | 2,064 | 77.0 |" in out
    assert "| 77.0 |" in call(capfd, "report", "out").out

    code, _, err = call(capfd, *command, "--set", "agent.discount=0.5")
    assert code == 2 and "other settings" in err and "you asked for 0.5" in err
    with filelock.FileLock("out/.sweep.lock"):
        assert "Another sweep is using out" in call(capfd, *command).err
    (file.parent / "out/scores.csv").write_text("mine")
    assert "would overwrite" in call(capfd, *command).err


def test_a_resumed_run_loses_the_tracker_that_the_sweep_has_dropped(file):
    recorded = {"run.trackers": ["mlflow"], "run.log_episodes": True, "run.memory": "4Gi"}
    scored_run(path := file.parent / "run", "CartPole-v1", 77, steps=2000, settings=recorded)
    file.write_text(CONFIG)
    (run,) = read_sweep(file, ["run.log_steps=50"]).runs()
    choices = choices_in_slot(run, checks.Slot())
    resumed = resolve_in_folder(RunFolder(path), choices).manifest.settings.run
    assert (resumed.trackers, resumed.log_episodes, resumed.memory) == ([], False, None)
    assert resumed.log_steps == 50


def test_a_combination_that_cannot_fit_refuses_the_sweep(file, capfd, monkeypatch):
    monkeypatch.setattr(checks, "measure_cached", lambda *_: MEASURED)
    file.write_text(CONFIG + "grid: {run.memory: [2Gi, 100Mi]}")
    code, _, err = call(capfd, "sweep", file, "--dir", "out")
    assert code == 2 and "No run was started.\ndqn_CartPole-v1_memory=100Mi" in err
    assert not list(file.parent.glob("out/*/"))


@pytest.mark.parametrize(
    ("settings", "limits", "count", "reason"),
    [
        ({}, {}, 8, "cores"),
        ({"actor": {"count": 3}}, {}, 2, "cores"),
        ({}, {"runs": 3}, 3, "runs"),
        ({}, {"jobs": 12}, 12, "--jobs"),
        ({}, {"jobs": 12, "free_bytes": 4 * GIB}, 2, "memory"),
        ({"run": {"memory": "20Gi"}}, {}, 3, "memory"),
        # Each would fit in an eighth, but not with all its 4 GB of replay and a margin.
        ({"run": {"steps": "10M"}, "replay": {"max_steps": "10M"}}, {}, 5, "memory"),
    ],
)
def test_cores_and_memory_decide_how_many_run_at_once(monkeypatch, settings, limits, count, reason):
    monkeypatch.setattr(checks, "usable_cpus", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    base = {"agent": "dqn", "env": "CartPole-v1", "run": {"steps": 2000}}
    combinations = [
        checks.Measured(resolve(merge(base, x)).manifest, MEASURED) for x in ({}, settings)
    ]
    limits = {"runs": 99, "jobs": None, "free_bytes": 64 * GIB} | limits
    slots, why = checks.share_machine(combinations, **limits)
    assert len(slots) == count and reason in why
    assert sum(slot.memory for slot in slots) <= limits["free_bytes"]
    cores = [core for slot in slots for core in slot.cores]
    assert set(cores) == set(range(8)) and len(cores) == max(8, count)


def test_each_run_gets_a_values_file_that_the_chart_accepts(file, capfd, monkeypatch):
    monkeypatch.setattr(plan, "measure", lambda _: MEASURED)
    code, _, err = call(capfd, "sweep", ROOT / "examples/sweep.yaml", "--dir", "v", "--helm-values")
    assert code == 0, err
    chart = yaml.safe_load((ROOT / "helm/rlfleet/values.yaml").read_text())
    schema = json.loads((ROOT / "helm/rlfleet/values.schema.json").read_text())
    found = set()
    for path in file.parent.glob("v/*"):
        values = yaml.safe_load(path.read_text())
        jsonschema.validate(merge(chart, values), schema)
        assert values["learner"]["resources"]["limits"]["memory"]
        own = resolve(values["config"]).manifest.settings
        found.add((own.agent["learning_rate"], own.env.name, own.run.seed))
    assert len(found) == 12
