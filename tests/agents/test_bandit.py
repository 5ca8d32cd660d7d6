import numpy as np
import pytest
import torch

from rlfleet.actor.evaluation import play_episodes
from rlfleet.agents import Situation
from rlfleet.agents.agent57.bandit import Bandits
from rlfleet.agents.agent57.policy import MetaController
from rlfleet.agents.agent57.settings import BanditSettings
from rlfleet.agents.registry import agent_of
from rlfleet.envs.factory import make_envs
from tests.support.manifests import small_manifest

BOTH = np.arange(2)


def two_bandits(window=4, epsilon=0.0):
    rng = np.random.default_rng(0)
    return Bandits(2, arms=3, window=window, epsilon=epsilon, bonus=1, rng=rng)


def test_the_worked_scores():
    bandits = two_bandits()
    for arm, episode_return in [(1, 9), (0, 1), (1, 1.4), (2, 0), (0, 2)]:
        bandits.record(0, arm, episode_return)
    assert bandits.scores(BOTH).ravel() == pytest.approx([2.207107, 2.4, 1, *[np.inf] * 3])
    assert bandits.choose(BOTH, BOTH * 0)[0] == 1


def test_each_first_plays_every_arm_in_turn_and_then_keeps_one_entry_an_episode():
    bandits, played = two_bandits(epsilon=1), []
    for episode in range(1, 10):
        played.append(bandits.choose(BOTH, first_arms=BOTH))
        for bandit, arm in enumerate(played[-1]):
            bandits.record(bandit, arm, 0)
        assert bandits.tally(BOTH)[0].sum(-1).tolist() == [min(episode, 4)] * 2
    assert np.transpose(played[:3]).tolist() == [[0, 1, 2], [1, 2, 0]]


@pytest.mark.parametrize(
    ("returns", "epsilon", "shares"),
    [([0, 5, 0], 0.3, [0.1, 0.8, 0.1]), ([-2, -2, -9], 0, [0.5, 0.5, 0])],
    ids=["epsilon", "ties"],
)
def test_the_frequencies_of_its_choices(returns, epsilon, shares):
    bandits, first = two_bandits(epsilon=epsilon), np.zeros(10_000, np.int64)
    for arm, episode_return in enumerate(returns):
        bandits.record(0, arm, episode_return)
    counts = np.bincount(bandits.choose(first, first), minlength=3)
    assert counts / len(first) == pytest.approx(shares, abs=0.02)


def test_each_environment_moves_to_its_own_better_arm_and_follows_a_change():
    network = agent_of(small_manifest(agent={"name": "agent57"})).network()
    controller = MetaController(network, BanditSettings(window=30), np.random.default_rng(0))
    situation = Situation(np.zeros(2), updates=1)
    for best in ([2, 5], [7, 0]):
        hits = []
        for _ in range(300):
            arms = controller.choose(BOTH, situation)
            hits.append(arms == best)
            for env, arm in enumerate(arms):
                controller.record(env, arm, 10.0 * hits[-1][env], situation)
        assert (np.mean(hits[100:], axis=0) > 0.4).all()


@pytest.mark.parametrize(("name", "expected"), [("agent57", 3), ("ngu", 0)])
def test_evaluation_plays_the_arm_that_did_best_in_practice_and_the_weights_say_which(
    name, expected
):
    manifest = small_manifest("StayHome", agent={"name": name, "network": {"lstm_size": 0}})
    agent = agent_of(manifest)
    network = agent.network().requires_grad_(False)
    for stream in network.values:
        # Only arm 3 stays at home. The arms are the head's last inputs.
        for parameter in stream.head.parameters():
            parameter.zero_()
        stream.head.hidden.weight[-1, -8 + 3] = 1
        stream.head.advantages.weight[0, -1] = 2
        stream.head.advantages.bias[1] = 1

    def play(policy, **mode):
        envs = make_envs(manifest.settings.env, count=5, seed=0)
        return play_episodes(policy, envs, updates=1, **mode).returns

    policy = agent.policy(network, np.random.default_rng(0))
    assert policy.practises == (name == "agent57")
    assert play(policy) == [0] * 5
    play(policy, practising=True)
    scored = play(policy)
    assert scored == [20 if expected else 0] * 5
    assert network.state_dict()["evaluation_arm"] == torch.tensor(expected)
    assert play(agent.policy(network, np.random.default_rng(1))) == scored
