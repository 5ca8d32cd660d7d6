import pytest
import torch

from rlfleet.config.resolve import resolve
from rlfleet.core.trees import merge
from rlfleet.learner.building import build_updater
from rlfleet.learner.state import lasting_tensors
from rlfleet.nets.weights import first_non_finite, snapshot
from tests.support.manifests import env_name
from tests.support.pipeline import some_batch

NETWORK = {"vector_size": 16, "features": 16, "head_size": 16}
both_kinds = pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])


def lesson(env, kwargs, **agent):
    base = {"name": "mpo", "network": NETWORK, "learning_rate": 5e-3, "target_period": 5}
    env = {"name": env_name(env), "kwargs": kwargs}
    small = {"actor": {"envs": 4}, "replay": {"min_steps": 1}}
    manifest = resolve({"agent": merge(base, agent), "env": env} | small).manifest
    updater = build_updater(manifest, torch.device("cpu"))
    return updater, updater.objective.modules["network"], some_batch(manifest, blocks=3)


def learn(updater, batch, updates):
    return [updater.update(batch, update) for update in range(updates)][-1].statistics


def policy_of(network):
    return network.policy(network.preprocessor({"observation": torch.ones(1, 1, 1)}))[0]


@pytest.mark.parametrize(("continuous", "scale"), [(False, 1), (False, 1000), (True, 1)])
def test_it_finds_the_best_action(continuous, scale):
    updater, network, batch = lesson("Bandit", {"continuous": continuous, "scale": scale})
    learn(updater, batch, 250)
    if continuous:
        assert policy_of(network)[0].item() == pytest.approx(0.5, abs=0.15)
    else:
        assert policy_of(network).softmax(-1)[3] >= 0.95


def test_the_critic_bootstraps_past_a_time_limit():
    updater, _, batch = lesson("EndlessReward", {}, discount=0.9)
    assert learn(updater, batch, 150)["q"] == pytest.approx(2.326625, abs=0.05)


@both_kinds
@pytest.mark.parametrize("fault", ["huge values", "equal values", "saturated policy"])
def test_it_stays_finite(continuous, fault):
    """For a Gaussian, the saturated policy is one whose variance has collapsed."""
    scale = {"huge values": 1e12, "equal values": 0}.get(fault, 1)
    updater, network, batch = lesson("Bandit", {"continuous": continuous, "scale": scale})
    with torch.no_grad():
        if fault == "saturated policy":
            network.policy_head.output.bias[-1] = -500
        else:
            for weight in network.critic.parameters():
                weight *= 100 if scale else 0
    updater.objective.modules["target"].load_state_dict(network.state_dict())
    learn(updater, batch, 20)
    batch.steps["reward"][:, 0] += 1
    learn(updater, batch, 10)
    assert not updater.skipped and not first_non_finite(lasting_tensors(updater.objective))


def test_a_nan_changes_neither_weights_nor_multipliers():
    updater, _, batch = lesson("Bandit", {})
    before = snapshot(lasting_tensors(updater.objective))
    batch.steps["reward"][1, 0] = torch.nan
    assert updater.update(batch, 0) is None
    torch.testing.assert_close(snapshot(lasting_tensors(updater.objective)), before, rtol=0, atol=0)


@both_kinds
def test_the_policy_does_not_train_the_critics_encoder(continuous):
    _, network, _ = lesson("Bandit", {"continuous": continuous}, network={"shared": True})
    policy_of(network).sum().backward()
    trained = {
        name.partition(".")[0] for name, x in network.named_parameters() if x.grad is not None
    }
    assert trained == {"policy_head"}
