import pytest
import torch

from rlfleet.agents import Batch, Reducer
from rlfleet.agents.registry import agent_of
from rlfleet.config.resolve import resolve
from tests.support.manifests import small_manifest
from tests.support.pipeline import Player, every_item, places

WINDOWS = [(0, 4, 4), (1, 8, 4), (4, 6, 2), (5, 6, 3), (3, 1, 1)]


class Scene:
    """One network that has acted, and now learns from all that it did."""

    def __init__(self, burn_in=3, length=6, stride=2, end_chance=0.12, **agent):
        window = {"burn_in": burn_in, "sequence_length": length, "sequence_stride": stride}
        network = {"frame_stack": 3, "centre_images": False}
        self.manifest = small_manifest(
            "Noise", {"end_chance": end_chance}, agent=window | agent | {"network": network}
        )
        self.window = self.manifest.table.window
        torch.manual_seed(0)
        network = agent_of(self.manifest).network()
        with torch.no_grad():
            # Untrained, the LSTM's share of Q is too small for a shifted input to show.
            for parameter in [*network.core.parameters(), *network.head.parameters()]:
                parameter *= 3
        self.player = Player(self.manifest, network)
        self.blocks = self.player.play(3)
        self.objective = self.player.agent.objective(network)
        self.batch = self.objective.prepare(every_item(self.manifest, self.blocks), 0, Reducer())

    def loss(self, batch=None, **steps):
        batch = batch or self.batch
        return self.objective.loss(Batch(batch.steps | steps, batch.items))


def test_the_papers_network_has_the_papers_shape():
    manifest = resolve({"agent": "r2d2", "env": "pong", "run": {"preset": "paper"}}).manifest
    convolutions = (4 * 64 + 1) * 32 + (32 * 16 + 1) * 64 + (64 * 9 + 1) * 64
    lstm = 4 * 512 * (512 + 18 + 1 + 512 + 2)
    head = 2 * 513 * 512 + 513 + 513 * 18
    network = agent_of(manifest).network()
    assert sum(p.numel() for p in network.parameters()) == convolutions + 3137 * 512 + lstm + head


@pytest.mark.parametrize("window", WINDOWS)
def test_the_learners_unroll_gives_the_actors_q(window):
    scene = Scene(*window)
    outputs = []
    scene.player.network.head.register_forward_hook(lambda _, __, q: outputs.append(q.detach()))
    scene.loss()
    (q,) = outputs
    for item, (env, anchor, _, after, _) in enumerate(places(scene.manifest, scene.blocks)):
        for step in range(after + 1):
            decision = scene.player.history[anchor + step][1]
            got = q[step, item, decision.actions[env]].item()
            assert got == pytest.approx(decision.extras["q_taken"][env], abs=2e-3)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("clip_rewards", [False, True])
def test_actor_and_learner_agree_on_priorities(window, clip_rewards):
    scene = Scene(*window, clip_rewards=clip_rewards)
    sent = [priority for *_, priority in places(scene.manifest, scene.blocks)]
    assert scene.loss().priorities.tolist() == pytest.approx(sent, abs=5e-3)


def test_padding_changes_neither_loss_nor_priority():
    scene = Scene()
    rows = torch.arange(scene.window.rows)[:, None]
    padding = ~scene.batch.steps["valid"]
    # Just before an episode's start, the blank frames are part of the first stacks.
    in_stacks = padding & (rows < scene.window.before) & ~padding.roll(-2, 0)
    assert (padding & ~in_stacks & (rows < scene.window.before)).any()
    noisy = {}
    for name in ("observation/observation", "reward", "action", "terminal"):
        column = scene.batch.steps[name].clone()
        where = padding & ~in_stacks if column.ndim > 2 else padding
        column[where] = torch.randint(4, column[where].shape).to(column.dtype)
        noisy[name] = column
    clean, dirty = scene.loss(), scene.loss(**noisy)
    torch.testing.assert_close(dirty.items, clean.items)
    torch.testing.assert_close(dirty.priorities, clean.priorities)


def test_each_trained_step_adds_to_the_loss():
    scene = Scene(n_step=1, end_chance=0)
    for row in range(scene.window.before + 1, scene.window.rows):
        # A terminal is no input of the network, so it changes just the one step's target.
        terminal = scene.batch.steps["terminal"].clone()
        terminal[row] = True
        assert (scene.loss(terminal=terminal).items != scene.loss().items).all()


def test_burn_in_shapes_the_loss_but_gets_no_gradient():
    scene = Scene(end_chance=0)
    rewards = scene.batch.steps["reward"].clone().requires_grad_()
    scene.loss(reward=rewards).items.sum().backward()
    assert not rewards.grad[: scene.window.before].any()
    assert rewards.grad[scene.window.before].all()

    frames = scene.batch.steps["observation/observation"].float().requires_grad_()
    scene.loss(**{"observation/observation": frames}).items.sum().backward()
    # The two frames before the anchor are also in the first trained stacks.
    assert not frames.grad[: scene.window.before - 2].any() and frames.grad.any()

    changed = rewards.detach().clone()
    changed[scene.window.before - 1] += 5
    assert scene.loss(reward=changed).items[-1] != scene.loss().items[-1]


def test_an_items_loss_does_not_depend_on_its_batch():
    scene = Scene()
    alone = [scene.loss(scene.batch[item : item + 1]).items for item in range(len(scene.batch))]
    torch.testing.assert_close(torch.cat(alone), scene.loss().items, rtol=1e-4, atol=1e-5)


def test_importance_weights_scale_each_items_loss():
    scene = Scene(importance_exponent=0.5)
    probability = torch.linspace(1, 4, len(scene.batch))
    skewed = scene.objective.prepare(scene.batch.with_items(probability=probability), 0, Reducer())
    torch.testing.assert_close(scene.loss(skewed).items, scene.loss().items / probability.sqrt())


def test_the_target_network_is_copied_on_its_period_only():
    scene = Scene(target_period=3)
    online, target = (scene.objective.modules[n].head.value.bias for n in ("network", "target"))
    online.data += 1
    scene.objective.after_step(2)
    assert target != online
    scene.objective.after_step(3)
    assert target == online and not target.requires_grad


def test_a_new_episode_owes_nothing_to_the_last():
    scene = Scene()
    policy, history, situation = scene.player.policy, scene.player.history, scene.player.situation
    row = next(t for t, (step, _) in enumerate(history) if step.first.tolist() == [True, False])
    with torch.no_grad():
        fresh = policy.act(history[row][0], policy.initial_state(2), situation).extras["q_best"]
    carried = history[row][1].extras["q_best"]
    assert fresh[0] == pytest.approx(carried[0], abs=1e-6)
    assert fresh[1] != pytest.approx(carried[1], abs=1e-3)
