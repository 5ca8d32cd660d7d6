import numpy as np
import pytest
import torch

from rlfleet.agents import BTRSettings, Situation, Splitter
from rlfleet.agents.registry import agent_of
from rlfleet.learner.building import build_updater
from rlfleet.nets.encoders import ResidualBlock
from rlfleet.testing import conformance
from rlfleet.testing.conformance import CPU, small_batch
from tests.agents.test_dqn import q_at
from tests.agents.test_known_answers import learn
from tests.support.manifests import small_manifest
from tests.support.pipeline import Player, every_item
from tests.support.scene import Scene

PAPER = {
    "encoder": "impala",
    "impala_channels": [4, 4],
    "spectral_norm": True,
    "noisy": True,
    "distribution": "iqn",
    "dense_encoder": False,
}


def manifest_of(env="Noise", **network):
    return small_manifest(env, agent={"name": "btr", "network": network})


def test_the_schedules_are_geometric():
    settings = BTRSettings(name="btr", initial_n_step=10, initial_discount=0.97)
    at = [(settings.n_step_at(n), settings.discount_at(n)) for n in (0, 5000, 10_000, 10**9)]
    expected = [(10, 0.97), (5, 0.990513), (3, 0.997), (3, 0.997)]
    assert np.array(at) == pytest.approx(np.array(expected), abs=1e-6)


@pytest.mark.parametrize("munchausen", [True, False])
@pytest.mark.parametrize(("updates", "n", "discount"), [(0, 5, 0.5), (100, 2, 0.9)])
def test_the_loss_follows_the_definition(munchausen, updates, n, discount):
    schedules = {"initial_n_step": 5, "n_step": 2, "initial_discount": 0.5, "discount": 0.9}
    scene = Scene(
        "btr", munchausen=munchausen, anneal_updates=100, network={"quantiles": 3}, **schedules
    )
    scene.disturb_target()
    batch = scene.objective.prepare(every_item(scene.manifest, scene.blocks), updates, Splitter())
    expected, history = [], scene.player.history

    def quantiles(module, env, row):
        network = scene.objective.modules[module]
        return q_at(scene, module, env, row, lambda x: network.head(network.encode(x)))

    for env, anchor, _, steps, _ in scene.places:
        end, action = anchor + min(steps, n), history[anchor][1].actions[env]
        now, later = quantiles("network", env, anchor), quantiles("target", env, end)
        if munchausen:
            log_policy = (later.mean(0) / 0.03).log_softmax(-1)
            targets = (log_policy.exp() * (later - 0.03 * log_policy)).sum(-1)
        else:
            targets = later[:, quantiles("network", env, end).mean(0).argmax()]
        for step, _ in reversed(history[anchor + 1 : end + 1]):
            targets = float(step.reward[env]) + (0 if step.terminal[env] else discount) * targets
        if munchausen:
            targets += 0.9 * (0.03 * (now.mean(0) / 0.03).log_softmax(-1)[action]).clamp(-1, 0)
        errors = targets[None] - now[:, action, None]
        weights = (torch.tensor([[1 / 6], [1 / 2], [5 / 6]]) - (errors < 0).float()).abs()
        hubers = torch.where(errors.abs() < 1, errors**2 / 2, errors.abs() - 0.5)
        expected.append([(weights * hubers).mean(1).sum(), errors.mean().abs()])
    loss = scene.loss(batch)
    found = torch.stack([loss.items, loss.priorities], dim=1)
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("distribution", ["iqn", "quantile", "hl_gauss", "scalar"])
def test_every_head_learns_the_value_of_an_endless_reward(distribution):
    network = {"distribution": distribution, "quantiles": 4, "dueling": distribution != "scalar"}
    player = learn("EndlessReward", 200, name="btr", discount=0.8, network=network)
    frames = {n: torch.from_numpy(x[None]) for n, x in player.history[-1][0].observations.items()}
    inputs = player.network.preprocessor(frames)
    q = player.network.q_values(player.network.head(player.network.encode(inputs)), inputs)
    assert q.amax(-1).tolist() == pytest.approx([1 / (1 - 0.8)] * len(q), abs=0.25)


@pytest.mark.parametrize(("max_value", "share"), [(0.1, 1), (100, 0)])
def test_hl_gauss_reports_the_targets_beyond_its_bins(max_value, share):
    manifest = manifest_of("EndlessReward", distribution="hl_gauss", max_value=max_value)
    result = build_updater(manifest, CPU).update(small_batch(manifest), 0)
    assert result.statistics["clamped_targets"] == pytest.approx(share)


def test_the_papers_network_keeps_the_contract():
    for check in conformance.GENERAL_CHECKS:
        check(manifest_of(**PAPER))
    conformance.check_action_masks(manifest_of("Masked", noisy=True, distribution="hl_gauss"))


def test_spectral_norms_stay_near_one_and_the_noise_is_learned():
    manifest = manifest_of(**PAPER)
    updater, batch = build_updater(manifest, CPU), small_batch(manifest)
    network = updater.objective.modules["network"]
    blocks = [module for module in network.modules() if isinstance(module, ResidualBlock)]
    noise = network.head.hidden.std.weight.clone()
    for block in blocks:
        block.first.parametrizations.weight.original.data.normal_()
    for updates in range(30):
        updater.update(batch, updates)
    norms = [torch.linalg.matrix_norm(x.first.weight.flatten(1), 2).item() for x in blocks]
    assert norms == pytest.approx([1] * 4, abs=0.05)
    assert not network.head.hidden.std.weight.equal(noise)


@torch.no_grad()
def test_noisy_layers_explore_in_training_only():
    agent = {"name": "btr", "network": {"noisy": True}, "epsilon": 0, "evaluation_epsilon": 0}
    manifest = small_manifest("Noise", agent=agent)
    torch.manual_seed(0)
    player = Player(manifest, agent_of(manifest).network())
    step, state = player.envs.reset(), player.policy.initial_state(2)

    def actions(evaluating):
        situation = Situation(np.zeros(2), updates=1, evaluating=evaluating)
        return {player.policy.act(step, state, situation).actions[0] for _ in range(50)}

    assert len(actions(evaluating=True)) == 1 < len(actions(evaluating=False))
