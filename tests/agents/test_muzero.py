"""MuZero's networks, policy and objective. Search and targets have their tests in tests/rl."""

import gc
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from rlfleet.agents import Splitter
from rlfleet.agents.muzero.learning import center_projections
from rlfleet.agents.muzero.networks import LearnedModel, min_max_normalize
from rlfleet.agents.muzero.settings import MuZeroNetworkSettings
from rlfleet.config.resolve import resolve
from rlfleet.core.spaces import ActionSpec, EnvSpec, ObservationSpec
from rlfleet.core.trees import merge
from rlfleet.envs.factory import make_envs
from rlfleet.evaluation.episodes import play_episodes
from rlfleet.learner.building import build_updater
from rlfleet.learner.unpack import Unpacker
from rlfleet.nets.preprocessing import Preprocessor
from rlfleet.runtime.limits import process_usage
from rlfleet.wire.v1 import replay_pb2 as pb
from tests.support.manifests import env_name
from tests.support.new_process import in_new_process
from tests.support.pipeline import Player, insert_request, open_table, places, some_batch

CPU = torch.device("cpu")
SMALL = {"vector_size": 32, "features": 32, "state_size": 32, "head_size": 32, "support": 10}
PUCT = {"kind": "puct", "simulations": 6}


def manifest_of(env="Counting", kwargs=None, envs=2, **agent):
    base = {"name": "muzero", "network": SMALL, "unroll_steps": 3, "n_step": 2, "discount": 0.9}
    choices = {
        "agent": merge(base, agent),
        "env": {"name": env if ":" in env else env_name(env), "kwargs": kwargs or {}},
        "actor": {"envs": envs},
        "replay": {"min_steps": 1, "band_steps": 10**9},
    }
    return resolve(choices).manifest


def with_opinions(model):
    """New heads give zero for every reward and value."""
    torch.nn.init.normal_(model.head.output.weight, std=0.3)
    return model


def objective_of(manifest):
    objective = build_updater(manifest, CPU).objective
    with_opinions(objective.modules["network"].model)
    with_opinions(objective.modules["target"])
    return objective


@torch.no_grad()
def prepared(objective, batch, splitter=None):
    return objective.prepare(batch, 100, splitter or Splitter())


def test_each_state_spans_zero_to_one_and_a_flat_one_stays_finite():
    states = min_max_normalize(torch.tensor([[-2.0, 0, 6], [100, 300, 200], [7, 7, 7]]))
    assert states.tolist() == [[0, 0.25, 1], [0, 1, 0.5], [0, 0, 0]]


@pytest.mark.parametrize(
    ("images", "grid"),
    [([(96, 96, 1)], (6, 6)), ([(7, 5, 3)], (4, 3)), ([(120, 40, 1), (5, 5, 3)], (4, 2))],
)
def test_images_and_vectors_become_planes_whose_rewards_and_values_start_at_zero(images, grid):
    specs = [ObservationSpec(kind="image", shape=shape, dtype="uint8") for shape in images]
    specs.append(ObservationSpec(kind="vector", shape=(2,), dtype="uint8"))
    action = ActionSpec(kind="discrete", choices=(3,), description="")
    env = EnvSpec(kind="image", observations=dict(zip("abc", specs, strict=False)), action=action)
    settings = MuZeroNetworkSettings(planes=4, blocks=1, frame_stack=1, support=10)
    preprocessor = Preprocessor(env, settings)
    model = LearnedModel(preprocessor, settings, actions=3)
    # Item 0, and one more for each observation, which differs from item 0 only in that.
    seen = {}
    for index, (name, spec) in enumerate(env.observations.items()):
        seen[name] = torch.zeros(1, len(specs) + 1, *spec.shape, dtype=torch.uint8)
        seen[name][0, index + 1].random_(256)
    root = model.initial_inference(preprocessor(seen))
    following = model.recurrent_inference(root.state[[0, 0]], torch.tensor([0, 1]))
    assert root.state.shape[1:] == following.state.shape[1:] == (4, *grid)
    assert model.state_size == root.state[0].numel()
    assert not any(torch.allclose(root.state[0], state) for state in root.state[1:])
    assert not torch.allclose(*following.state)
    assert torch.cat([root.value, following.reward]).abs().max() < 1e-5


def test_planes_and_puct_give_the_same_update_when_the_batch_is_split():
    manifest = manifest_of("Noise", network={"planes": 4, "blocks": 1}, search=PUCT)
    batch, outcomes = some_batch(manifest)[:6], []
    for rows in (6, 4):
        updater = build_updater(manifest, CPU)
        updater.micro_batch_size = rows
        with_opinions(updater.objective.modules["target"])
        outcomes.append(updater.update(batch, 0).statistics)
    assert outcomes[0] == pytest.approx(outcomes[1], rel=1e-4)


def test_bfloat16_keeps_the_loss():
    manifest = manifest_of("Noise")
    objective = objective_of(manifest)
    batch = prepared(objective, some_batch(manifest))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = objective.loss(batch).items
    torch.testing.assert_close(rounded, objective.loss(batch).items, rtol=0.05, atol=0)


def test_initial_priorities_come_from_the_targets_that_the_learner_makes():
    manifest = manifest_of(reanalyse_values=False, kwargs={"lengths": [4, 9], "truncate": True})
    player = Player(manifest)
    with_opinions(player.network.model)
    first = [place[-1] for place in places(manifest, player.play(2))]
    batch = prepared(objective_of(manifest), some_batch(manifest, network=player.network))
    found, target = batch.steps["search_value"][0], batch.steps["target/value"][0]

    def squashed(x):
        return x.sign() * ((x.abs() + 1).sqrt() - 1) + 0.001 * x

    assert first == pytest.approx((squashed(found) - squashed(target)).abs().tolist(), abs=1e-5)


@pytest.mark.parametrize("env", ["Counting", "Noise"])
def test_reanalyzed_values_bootstrap_from_the_target_network(env):
    kwargs = {"lengths": [1, 4, 9], "truncate": True} if env == "Counting" else {}
    manifest = manifest_of(env, kwargs)
    objective, batch = objective_of(manifest), some_batch(manifest)
    network, target = objective.modules["network"], objective.modules["target"]
    with torch.no_grad():
        every_value = target.initial_inference(network.preprocessor(batch.observations)).value
    stored = batch.steps["search_value"].clone()
    stored[network.preprocessor.history :] = every_value.view(-1, len(batch))
    trusting = objective_of(manifest_of(env, kwargs, reanalyse_values=False))

    fresh = prepared(objective, batch).steps
    expected = prepared(trusting, batch.with_steps(search_value=stored)).steps["target/value"]
    known = fresh["target/is_known"]
    torch.testing.assert_close(fresh["target/value"][known], expected[known])
    assert not torch.allclose(prepared(trusting, batch).steps["target/value"], expected)


@pytest.mark.parametrize("search", [{}, PUCT], ids=["gumbel", "puct"])
def test_a_share_of_policies_is_searched_anew_within_the_mask_in_parts_that_fit(search):
    manifest = manifest_of("Masked", reanalyse_share=0.25, search=search)
    objective, batch = objective_of(manifest), some_batch(manifest)[:40]
    batch = batch.with_steps(search_policy=torch.zeros_like(batch.steps["search_policy"]))
    sizes = []
    objective.modules["target"].dynamics.register_forward_hook(lambda _, x, y: sizes.append(len(y)))
    steps = prepared(objective, batch, Splitter(items_at_once=3)).steps

    totals = steps["target_policy"].sum(-1)
    assert sorted(totals.mean(0).tolist()) == pytest.approx([0] * 30 + [1] * 10)
    assert max(sizes) == 3 * 4, "items at once, by unrolled states"
    first, second = steps["observation/action_mask"][:4].bool().split([3, 2], dim=-1)
    forbidden = ~(first[..., None] & second[..., None, :]).flatten(-2)
    assert not (steps["target_policy"] * forbidden)[steps["target/has_policy"]].any()


def test_the_paper_preset_has_the_papers_priority_exponents():
    choices = {"agent": "muzero", "env": "pong", "run": {"preset": "paper"}}
    manifest = resolve(choices).manifest
    assert manifest.table.priority_exponent == manifest.settings.agent["importance_exponent"] == 1


def test_the_target_network_is_copied_and_the_schedules_follow_the_run():
    manifest = manifest_of(target_period=2, learning_rate=0.01, final_learning_rate_share=0.04)
    updater, batch = build_updater(manifest, CPU), some_batch(manifest)[:2]
    objective = updater.objective
    network, target = objective.modules["network"], objective.modules["target"]
    objective.progress = 0.5
    for updates, is_copied in enumerate([False, True]):
        updater.update(batch, updates)
        assert torch.equal(target.head.output.bias, network.model.head.output.bias) == is_copied
    assert network.progress == 0.5
    assert objective.optimizers["adam"].param_groups[0]["lr"] == pytest.approx(0.002)
    weights = prepared(objective, batch.with_items(probability=torch.tensor([0.1, 0.4])))
    assert weights.items["weight"].tolist() == pytest.approx([1, 0.25**0.7])


def test_an_importance_weight_of_zero_removes_an_items_gradient():
    manifest = manifest_of()
    objective = objective_of(manifest)
    batch = prepared(objective, some_batch(manifest)[:3])
    weights = list(objective.modules["network"].parameters())

    def gradients(part, *weight):
        loss = objective.loss(part.with_items(weight=torch.tensor(weight)))
        return torch.autograd.grad(loss.items.sum(), weights)

    torch.testing.assert_close(gradients(batch, 1.0, 0.5, 0.0), gradients(batch[:2], 1.0, 0.5))


def test_a_loss_is_the_weighted_sum_of_its_parts():
    manifest = manifest_of(value_weight=0.25, consistency_weight=2)
    objective = objective_of(manifest)
    loss = objective.loss(prepared(objective, some_batch(manifest)))
    weights = {"reward": 1, "policy": 1, "value": 0.25, "consistency": 2}
    parts = [weight * loss.statistics[f"{name}_loss"] for name, weight in weights.items()]
    assert all(part.any() for part in parts)
    torch.testing.assert_close(loss.items, sum(parts))


@pytest.mark.parametrize("truncate", [False, True], ids=["terminal", "time limit"])
def test_nothing_stored_past_the_end_reaches_the_loss(truncate):
    manifest = manifest_of(kwargs={"lengths": [2, 3], "truncate": truncate}, reanalyse_share=0)
    objective, batch = objective_of(manifest), some_batch(manifest)
    is_past = ~batch.steps["valid"] | batch.steps["terminal"]
    noisy = {
        name: torch.where(is_past[..., None], torch.rand_like(column), column)
        for name, column in batch.steps.items()
        if name.startswith("observation/") or name == "search_policy"
    }
    noisy["action"] = batch.steps["action"].masked_fill(is_past, 2)
    clean, spoiled = (
        objective.loss(prepared(objective, each)).items
        for each in (batch, batch.with_steps(**noisy))
    )
    torch.testing.assert_close(spoiled, clean)


def test_actions_after_a_terminal_are_random_and_those_before_it_real():
    manifest = manifest_of(kwargs={"lengths": [1]})
    batch = prepared(objective_of(manifest), some_batch(manifest))
    actions = batch.steps["unrolled_action"]
    assert actions[0].tolist() == batch.steps["action"][0].tolist()
    assert set(actions[2].tolist()) == {0, 1, 2}


def test_the_spread_of_projections_shows_a_collapse():
    is_real = torch.tensor([[True, True, False]])
    apart, alike = torch.tensor([[[[3.0, 0], [-1, 0], [9, 9]]], [[[3.0, 0], [1, 0], [9, 9]]]])
    directions, spread = center_projections(apart, is_real)
    assert directions.tolist() == [[[1, 0], [-1, 0], [0, 0]]] and spread == 1
    directions, spread = center_projections(alike, is_real)
    assert not directions.any() and spread == 0


@pytest.mark.parametrize("unit", [1, 0.1])
@pytest.mark.parametrize(("scale", "warnings"), [(100, 0), (200, 1)])
def test_targets_beyond_the_support_are_reported_once(scale, warnings, unit, caplog):
    manifest = manifest_of("Bandit", {"scale": scale * unit}, network={"support_unit": unit})
    updater, batch = build_updater(manifest, CPU), some_batch(manifest)
    with caplog.at_level(logging.WARNING):
        outcomes = [updater.update(batch, updates) for updates in range(2)]
    assert caplog.text.count("agent.network.support") == warnings
    assert (outcomes[-1].statistics["clipped_share"] > 0) == bool(warnings)


def test_a_tenth_of_the_unit_learns_a_tenth_of_the_rewards_alike():
    def statistics(unit):
        choices = {"network": {"support_unit": unit}, "reanalyse_share": 0}
        manifest = manifest_of("Bandit", {"scale": 5 * unit}, **choices)
        updater, batch = build_updater(manifest, CPU), some_batch(manifest)
        return [updater.update(batch, updates) for updates in range(3)][-1].statistics

    whole, tenth = statistics(1), statistics(0.1)
    assert tenth["reward_loss"] == pytest.approx(whole["reward_loss"], rel=1e-3)
    assert tenth["value"] == pytest.approx(whole["value"] / 10, rel=1e-2)


@pytest.mark.parametrize("search", [{}, PUCT], ids=["gumbel", "puct"])
def test_training_explores_within_the_mask_and_evaluation_does_not_explore(search):
    player = Player(manifest_of("Masked", envs=16, epsilon=0.5, search=search))
    player.play(1)
    assert not player.envs.faults

    player = Player(manifest_of("Bandit", envs=64, epsilon=0, search=search))
    policy, step = player.policy, player.envs.reset()
    with torch.no_grad():
        explored, greedy = (
            policy.act(step, policy.initial_state(64), replace(player.situation, evaluating=flag))
            for flag in (False, True)
        )
    assert len(set(explored.actions)) == 4
    assert (greedy.extras["search_policy"] == greedy.extras["search_policy"][0]).all()
    chosen = greedy.extras["search_policy"][0, greedy.actions]
    assert (chosen == greedy.extras["search_policy"].max()).all()


@pytest.mark.parametrize(
    ("first", "evaluating", "share"),
    [(False, False, 0.543), (True, False, 0.25), (False, True, 0.25)],
)
def test_only_training_repeats_random_actions_and_only_within_an_episode(first, evaluating, share):
    # 39% of random actions are repeated. A new one of four is the same by chance.
    random = {"epsilon": 1, "evaluation_epsilon": 1, "max_random_repeat": 100}
    player = Player(manifest_of("Bandit", envs=512, **random))
    policy, situation = player.policy, replace(player.situation, evaluating=evaluating)
    step = player.envs.reset()
    with torch.no_grad():
        one = policy.act(step, policy.initial_state(512), situation)
        two = policy.act(replace(step, first=np.full(512, first)), one.state, situation)
    assert (one.actions == two.actions).mean() == pytest.approx(share, abs=0.07)


def test_the_policy_carries_its_steps_own_state(monkeypatch):
    player = Player(manifest_of())
    policy, tensor_step = player.policy, player.policy.tensor_step
    act = tensor_step.act

    def counting(step, state):
        return replace(act(step, state), state={"moves": state["moves"] + 1})

    monkeypatch.setattr(tensor_step, "act", counting)
    monkeypatch.setattr(tensor_step, "state_shapes", lambda: {"moves": ()})
    step, state = player.envs.reset(), policy.initial_state(2)
    with torch.no_grad():
        for _ in range(3):
            state = policy.act(step, state, player.situation).state
    assert state.tensors["moves"].tolist() == [3, 3]


def test_new_weights_act_at_the_next_move_of_an_episode():
    player = Player(manifest_of(kwargs={"lengths": [1000]}))
    player.play(1)
    with_opinions(player.network.model)
    moves = len(player.history)
    player.play(1)
    before, after = (d.extras["search_value"] for _, d in player.history[moves - 1 : moves + 1])
    assert np.abs(before).max() < 1e-4 < np.abs(after).min()


def growth_over_a_thousand_moves():
    search = {"simulations": 2}
    player = Player(manifest_of(envs=8, network={"state_size": 256}, search=search))

    def memory_after(moves):
        for _ in range(moves // player.manifest.table.chunk_length + 1):
            player.history.clear()
            player.next_block()
        gc.collect()
        return process_usage().memory_bytes

    early = memory_after(100)
    return memory_after(1000) - early


def test_memory_is_flat_over_a_thousand_moves():
    # Keeping every search's states would take 25 MB.
    assert in_new_process(growth_over_a_thousand_moves) < 5e6


def test_a_chain_is_learned():
    manifest = manifest_of(
        "tests.support.planning_envs:ShortChain", envs=8, batch_size=32, learning_rate=3e-3
    )
    updater, replay_table = build_updater(manifest, CPU), open_table(manifest)
    player = Player(manifest, updater.objective.modules["network"])
    unpacker = Unpacker(manifest.table)

    def returns():
        envs = make_envs(manifest.settings.env, count=10, seed=1)
        return play_episodes(player.policy, envs, updates=1).returns

    assert not any(returns())
    for updates in range(300):
        if updates % 30 == 0:
            replay_table.insert(insert_request(manifest, player.next_block()))
        (batch,) = unpacker.unpack(*replay_table.sample(pb.SampleRequest(items=32)), 1)
        updater.update(batch, updates)
    assert returns() == [1] * 10
