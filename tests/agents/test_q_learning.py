"""Properties that the Q-learning agents share."""

import numpy as np
import pytest
import torch

from rlfleet.agents import Situation, Splitter
from rlfleet.agents.registry import agent_of
from rlfleet.config.resolve import resolve
from rlfleet.core.trees import flatten
from rlfleet.rl.masks import FORBIDDEN
from rlfleet.rl.value_transforms import rescale, unrescale
from tests.support.scene import FRAMES, Scene

WINDOWS = [(0, 4, 4), (1, 8, 4), (4, 6, 2), (5, 6, 3), (3, 1, 1)]
recurrent_agents = pytest.mark.parametrize("agent", ["r2d2", "ngu", "agent57"])
all_agents = pytest.mark.parametrize("agent", ["dqn", "r2d2", "ngu", "agent57"])


def torso(frames):
    return (frames * 64 + 1) * 32 + (32 * 16 + 1) * 64 + (64 * 9 + 1) * 64


def head(inputs):
    return 2 * (inputs + 1) * 512 + 513 + 513 * 18


def recurrent_q(frames, context):
    return torso(frames) + 3137 * 512 + 4 * 512 * (512 + context + 512 + 2) + head(512)


NOVELTY = 3 * torso(1) + 3137 * (32 + 2 * 128) + 65 * 128 + 129 * 18
PARAMETERS = {
    "dqn": torso(4) + head(3136),
    "r2d2": recurrent_q(4, 18 + 1),
    "ngu": recurrent_q(1, 18 + 2 + 32) + NOVELTY,
    "agent57": 2 * recurrent_q(1, 18 + 2 + 32) + NOVELTY,
}


@all_agents
def test_the_papers_network_has_the_papers_shape(agent):
    manifest = resolve({"agent": agent, "env": "pong", "run": {"preset": "paper"}}).manifest
    assert sum(p.numel() for p in agent_of(manifest).network().parameters()) == PARAMETERS[agent]


PUBLISHED = {
    "agent.batch_size": (512, 64, 64, 64),
    "agent.discount": (0.99, 0.997, 0.997, 0.997),
    "agent.n_step": (3, 5, None, None),
    "agent.trace_decay": (None, None, 0.95, 0.95),
    "agent.sequence_length": (None, 80, 80, 160),
    "agent.sequence_stride": (None, 40, 40, 80),
    "agent.priority_exponent": (0.6, 0.9, 0.9, 0.9),
    "agent.importance_exponent": (0.4, 0.6, 0.6, 0),
    "agent.learning_rate": (6.25e-5, 1e-4, 1e-4, 1e-4),
    "agent.target_period": (2500, 2500, 1500, 1500),
    "agent.clip_rewards": (True, False, False, False),
    "agent.curiosity.memory_size": (None, None, 30_000, 30_000),
    "agent.relabel_period": (None, None, None, None),
    "agent.bandit.window": (None, None, None, 160),
    "env.kwargs.terminal_on_life_loss": (True, False, False, False),
    "replay.max_steps": (2e6, 4e6, 5e6, 5e6),
}


def test_the_paper_presets_have_the_published_values():
    papers = [
        resolve({"agent": agent, "env": "pong", "run": {"preset": "paper"}}).manifest.settings
        for agent in PARAMETERS
    ]
    values = [flatten(settings.model_dump()) for settings in papers]
    assert {key: tuple(flat.get(key) for flat in values) for key in PUBLISHED} == PUBLISHED


@recurrent_agents
@pytest.mark.parametrize("window", WINDOWS)
def test_the_learners_unroll_gives_the_actors_q(agent, window):
    scene = Scene(agent, window)
    q = torch.stack(scene.outputs(), dim=-1)
    for item, (env, anchor, _, after, _) in enumerate(scene.places):
        for step in range(after + 1):
            decision = scene.player.history[anchor + step][1]
            cached = np.atleast_1d(decision.extras["q_taken"][env])
            assert q[step, item, decision.actions[env]].numpy() == pytest.approx(cached, abs=2e-3)


@recurrent_agents
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("clip_rewards", [False, True])
def test_actor_and_learner_agree_on_priorities(agent, window, clip_rewards):
    scene = Scene(agent, window, clip_rewards=clip_rewards)
    sent = [priority for *_, priority in scene.places]
    assert scene.loss().priorities.tolist() == pytest.approx(sent, abs=5e-3)


@all_agents
def test_padding_changes_neither_loss_nor_priority(agent):
    scene = Scene(agent)
    rows = torch.arange(scene.window.rows)[:, None]
    padding = ~scene.batch.steps["valid"]
    # Just before an episode's start, the blank frames are part of the first stacks.
    in_stacks = padding & (rows < scene.window.before) & ~padding.roll(-2, 0)
    assert (padding & (rows > scene.window.before)).any()
    noisy = {}
    for name in scene.batch.steps.keys() - {"valid", "first"}:
        column = scene.batch.steps[name].clone()
        where = padding & ~in_stacks if column.ndim > 2 else padding
        column[where] = torch.randint(4, column[where].shape).to(column.dtype)
        noisy[name] = column
    clean, dirty = scene.loss(), scene.loss(**noisy)
    torch.testing.assert_close(dirty.items, clean.items)
    torch.testing.assert_close(dirty.priorities, clean.priorities)


@recurrent_agents
def test_each_trained_step_adds_to_the_loss(agent):
    one_step = {"n_step": 1} if agent == "r2d2" else {"trace_decay": 0}
    scene = Scene(agent, end_chance=0, **one_step)
    for row in range(scene.window.before + 1, scene.window.rows):
        # A terminal is no input of the network, so it changes just the one step's target.
        terminal = scene.batch.steps["terminal"].clone()
        terminal[row] = True
        assert (scene.loss(terminal=terminal).priorities != scene.loss().priorities).all()
        assert (scene.loss(terminal=terminal).items != scene.loss().items).any()


@recurrent_agents
def test_burn_in_shapes_the_loss_but_gets_no_gradient(agent):
    scene = Scene(agent, end_chance=0)
    rewards = scene.batch.steps["reward"].clone().requires_grad_()
    scene.loss(reward=rewards).items.sum().backward()
    assert not rewards.grad[: scene.window.before].any()
    assert rewards.grad[scene.window.before].all()

    frames = scene.batch.steps[FRAMES].float().requires_grad_()
    scene.loss(**{FRAMES: frames}).items.sum().backward()
    # The two frames before the anchor are also in the first trained stacks.
    assert not frames.grad[: scene.window.before - 2].any() and frames.grad.any()

    changed = rewards.detach().clone()
    changed[scene.window.before - 1] += 5
    assert scene.loss(reward=changed).priorities[-1] != scene.loss().priorities[-1]


@recurrent_agents
def test_each_sequence_has_its_own_shift_which_only_the_q_networks_see(agent):
    scene = Scene(agent, max_shift=1)
    shifts = scene.batch.items["shift"]
    assert shifts.unique().tolist() == [-1, 0, 1]
    moved, moved_q = scene.loss(), scene.outputs() + scene.outputs("target")
    scene.batch = scene.batch.with_items(shift=0 * shifts)
    still, still_q = scene.loss(), scene.outputs() + scene.outputs("target")
    for one, other in zip(moved_q, still_q, strict=True):
        assert torch.equal((one != other)[0].any(-1), shifts.any(-1))
    if agent != "r2d2":
        assert torch.equal(moved.statistics["rnd_error"], still.statistics["rnd_error"])


@pytest.mark.parametrize(("progress", "share"), [(0, 0), (0.25, 1 / 3), (1, 2 / 3)])
def test_a_schedule_makes_shifts_more_frequent(progress, share):
    scene = Scene("r2d2", max_shift="linear 0 to 1")
    scene.objective.progress = progress
    batches = [scene.objective.prepare(scene.batch, 100, Splitter()) for _ in range(30)]
    shifts = torch.cat([batch.items["shift"] for batch in batches]).float()
    assert shifts.abs().mean() == pytest.approx(share, abs=0.05) and shifts.abs().max() <= 1


@pytest.mark.parametrize(("q", "target"), [([1, 0.97], 2.953846), ([3, 1], 2.089304)])
def test_r2d2s_munchausen_target_is_btrs_rescaled(q, target):
    """The second action earns 1, and the target network then gives Q = [2, 1.97]."""
    scene = Scene("r2d2", (0, 1, 1), end_chance=0, munchausen=True, discount=0.99)
    for module, rows in (("network", [q, [0, 9]]), ("target", [[2, 1.97]])):
        fixed = rescale(torch.tensor([[*row, FORBIDDEN, FORBIDDEN] for row in rows]))[:, None]
        scene.heads(module)[0].register_forward_hook(
            lambda _, __, given, fixed=fixed: fixed[..., : given.shape[-1]].expand_as(given)
        )
    ones = {name: torch.ones_like(scene.batch.steps[name]) for name in ("action", "reward")}
    loss = scene.loss(**ones)
    targets = unrescale(loss.statistics["q"] + loss.priorities)
    assert targets.numpy() == pytest.approx(target, abs=1e-4)


@all_agents
def test_an_items_loss_does_not_depend_on_its_batch(agent):
    scene = Scene(agent)
    alone = [scene.loss(scene.batch[item : item + 1]).items for item in range(len(scene.batch))]
    torch.testing.assert_close(torch.cat(alone), scene.loss().items, rtol=1e-4, atol=1e-5)


@all_agents
def test_importance_weights_scale_each_items_value_loss(agent):
    def value_loss(batch):
        loss = scene.loss(batch)
        return loss.statistics.get("value_loss", loss.items)

    scene = Scene(agent, importance_exponent=0.5)
    probability = torch.linspace(1, 4, len(scene.batch))
    skewed = scene.objective.prepare(scene.batch.with_items(probability=probability), 0, Splitter())
    torch.testing.assert_close(value_loss(skewed), value_loss(scene.batch) / probability.sqrt())


@all_agents
def test_the_target_networks_are_copied_on_their_period_only(agent):
    scene = Scene(agent, target_period=3)
    online, target = ([h.value.bias for h in scene.heads(n)] for n in ("network", "target"))
    for bias in online:
        bias.data += 1
    scene.objective.after_update(2)
    assert (torch.cat(target) != torch.cat(online)).all()
    scene.objective.after_update(3)
    assert torch.equal(torch.cat(target), torch.cat(online))
    assert not any(bias.requires_grad for bias in target)


@all_agents
def test_a_new_episode_owes_nothing_to_the_last_and_leaves_other_environments_alone(agent):
    """Two pasts that differ lead to the same present in the environment that was reset."""
    scene = Scene(agent)
    policy, history = scene.player.policy, [step for step, _ in scene.player.history]
    situation = Situation(np.ones(2), updates=1, evaluating=True)
    if agent == "agent57":
        scene.network.evaluation_arm.fill_(5)
    row = next(
        t for t, step in enumerate(history) if step.first.tolist() == [True, False] and t > 2
    )

    @torch.no_grad()
    def q_after(past):
        state = policy.initial_state(2)
        for step in [*past, history[row]]:
            decision = policy.act(step, state, situation)
            state = decision.state
        # In evaluation, the curious agents keep no values. Theirs follow from this state.
        return decision.extras["q_taken"] if decision.extras else state.tensors["lstm"].numpy()

    long, short = q_after(history[:row]), q_after(history[:1])
    assert long[0] == pytest.approx(short[0], abs=1e-6)
    assert long[1] != pytest.approx(short[1], abs=1e-4)
