"""The family of policies that NGU and Agent57 learn."""

import numpy as np
import pytest
import torch

from rlfleet.agents import Splitter
from rlfleet.agents.ngu.retrace import RetraceLoss
from rlfleet.agents.registry import agent_of
from rlfleet.config.resolve import resolve
from rlfleet.core.errors import Refusal
from rlfleet.rl.value_transforms import rescale, unrescale
from tests.support.scene import Scene


def close(expected):
    return pytest.approx(expected, abs=1e-6)


def papers(agent, **changes):
    choices = {"agent": {"name": agent} | changes, "env": "CartPole-v1", "run": {"preset": "paper"}}
    return agent_of(resolve(choices).manifest).settings


def test_the_ladder_of_betas():
    betas = papers("ngu").betas()[[0, 1, 8, 15, 16, 30, 31]]
    assert betas == close([0, 0.0000265, 0.002795, 0.15, 0.198227, 0.299986, 0.3])


def test_ngus_discounts():
    assert papers("ngu").discounts()[[0, 1, 15, 31]] == close([0.997, 0.996881, 0.994628, 0.99])


def test_agent57s_discounts():
    discounts = papers("agent57").discounts()
    assert discounts[[0, 1, 2, 3, 4]] == close([0.9999, 0.999896, 0.9998, 0.99845, 0.9971])
    assert discounts[[7, 8, 9, 20, 31]] == close([0.997, 0.997, 0.996839, 0.994378, 0.99])


@pytest.mark.parametrize("arms", [2, 3, 7, 8, 9, 100])
def test_any_number_of_arms_spans_both_ladders(arms):
    settings = papers("agent57", network={"arms": arms})
    betas, discounts = settings.betas(), settings.discounts()
    assert len(betas) == len(discounts) == arms
    assert [*betas[[0, -1]], *discounts[[0, -1]]] == close([0, 0.3, 0.9999, 0.99])
    assert (np.diff(betas) > 0).all() and (np.diff(discounts) < 1e-12).all()


def test_values_are_mixed_in_rescaled_space():
    family, q = (
        RetraceLoss(papers("agent57"), torch.device("cpu")),
        torch.tensor([[[[3.0, 1], [0, 6]]]]),
    )
    last = torch.tensor([31])
    assert family.mix(q, last).flatten().tolist() == close([3, 2.8])
    # The paper's other form would choose the other action here.
    other_form = rescale(family.mix(unrescale(q), last))
    assert other_form.flatten().tolist() == pytest.approx([3, 3.282152], abs=1e-5)


def by_definition(scene, item):
    """One item's errors [steps, streams], one step and one stream at a time."""
    settings, before = scene.player.agent.settings, scene.window.before
    steps = {name: column[before:, item] for name, column in scene.batch.steps.items()}
    online = [q[:, item] for q in scene.online]
    target = [torch.cat([q[:1, item], unrescale(q[:, item])]) for q in scene.target]
    beta, gamma = (ladder[steps["arm"][0]] for ladder in (settings.betas(), settings.discounts()))
    extrinsic, intrinsic, action = steps["reward"], steps["intrinsic"], steps["action"].long()
    if len(online) == 2:
        mixed, rewards = online[0] + beta * online[1], [extrinsic, intrinsic]
    else:
        mixed, rewards = online[0], [extrinsic + beta * intrinsic]
    policy = 0.01 / 4 + 0.99 * torch.nn.functional.one_hot(mixed.argmax(-1), 4)

    td_errors = torch.zeros(int(steps["valid"].sum()) - 1, len(online))
    for stream, q in enumerate(target):
        correction, is_episodic = 0, stream == 0 or settings.episodic_intrinsic_return
        for t in reversed(range(len(td_errors))):
            discount = 0 if is_episodic and steps["terminal"][t + 1] else gamma
            total = rewards[stream][t + 1] + discount * (policy[t + 1] @ q[t + 1] + correction)
            td_errors[t, stream] = rescale(total) - online[stream][t, action[t]]
            trace = 0.95 * min(1, policy[t, action[t]] / steps["behaviour"][t])
            correction = trace * (total - q[t, action[t]])
    return td_errors, td_errors @ torch.tensor([1, beta], dtype=torch.float32)[: len(online)]


@pytest.mark.parametrize("is_episodic", [True, False])
@pytest.mark.parametrize("agent", ["ngu", "agent57"])
def test_every_stream_backs_up_the_mixed_online_policy_with_its_own_reward(agent, is_episodic):
    ladders = {"beta": 2, "discount": 0.99, "last_discount": 0.5}
    scene = Scene(agent, **ladders, mean_over_time=False, episodic_intrinsic_return=is_episodic)
    assert scene.batch.steps["terminal"].any()
    scene.disturb_target()
    scene.online, scene.target = scene.outputs("network"), scene.outputs("target")
    assert len(scene.batch.steps["arm"][scene.window.before].unique()) > 1
    loss = scene.loss()
    for item in range(len(scene.batch)):
        td_errors, mixed = by_definition(scene, item)
        priority = 0.9 * mixed.abs().max() + 0.1 * mixed.abs().mean()
        assert loss.priorities[item].item() == pytest.approx(priority.item(), rel=1e-3)
        expected = td_errors.square().sum().item() / 2
        assert loss.statistics["value_loss"][item].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("changed", "unmoved"), [("intrinsic", 0), ("reward", 1)])
def test_each_stream_ignores_the_others_reward(changed, unmoved):
    def gradients(**steps):
        scene.network.zero_grad()
        scene.loss(**steps).items.sum().backward()
        return [head.value.bias.grad.item() for head in scene.heads()]

    scene = Scene("agent57", end_chance=0)
    # Rewards are inputs too, so keep them from the networks.
    for module in ("network", "target"):
        for name, weights in scene.objective.modules[module].named_parameters():
            if "weight_ih" in name:
                weights.data[:, 32:] = 0
    before, after = gradients(), gradients(**{changed: scene.batch.steps[changed] + 1})
    assert after[unmoved] == before[unmoved] and after[1 - unmoved] != before[1 - unmoved]


@pytest.mark.parametrize("agent", ["ngu", "agent57"])
def test_an_arm_lasts_its_episode_and_the_stored_probability_is_its_actions(agent):
    history = Scene(agent, epsilon=0.4, target_epsilon=0).player.history
    for (step, now), (_, earlier) in zip(history[1:], history, strict=False):
        assert (step.first | (now.extras["arm"] == earlier.extras["arm"])).all()
        assert now.extras["behaviour"] == close(np.where(now.extras["likelihood"], 0.7, 0.1))
        assert ((now.extras["intrinsic"] == 0) == step.first).all()


@pytest.mark.parametrize("agent", ["ngu", "agent57"])
def test_the_metrics_show_the_intrinsic_reward_and_each_arms_share(agent):
    player = Scene(agent).player
    figures = player.policy.figures(player.situation)
    arms = np.concatenate([d.extras["arm"][step.first] for step, d in player.history])
    shares = [figures[f"arm_share/{arm}"] for arm in range(8)]
    assert shares == close(np.bincount(arms, minlength=8) / len(arms))
    intrinsic = np.mean([decision.extras["intrinsic"] for _, decision in player.history])
    assert figures["intrinsic_reward"] == pytest.approx(intrinsic, rel=1e-4)


def test_relabeling_gives_about_a_third_of_the_items_wholly_to_arm_0():
    scene = Scene("ngu", relabel_period=3)
    many = scene.batch[torch.zeros(3000, dtype=torch.int64)].with_items(id=torch.arange(3000) * 3)
    many.steps["arm"].fill_(5)
    arms = scene.objective.prepare(many, 99, Splitter()).steps["arm"]
    assert (arms == arms[0]).all() and arms.unique().tolist() == [0, 5]
    assert (arms == 0).float().mean() == pytest.approx(1 / 3, abs=0.03)


def test_a_lower_discount_lowers_the_whole_ladder_and_one_is_refused():
    assert papers("ngu", discount=0.9).discounts() == close([0.9] * 32)
    with pytest.raises(Refusal, match="discount"):
        papers("ngu", discount=1)
