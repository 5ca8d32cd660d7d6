from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlfleet.agents import Splitter
from rlfleet.agents.ngu import curiosity as episodic
from rlfleet.agents.ngu.curiosity import ActorMemory, Curiosity, ExportedMemory, FrozenEmbedding
from rlfleet.agents.ngu.settings import CuriositySettings
from rlfleet.agents.registry import agent_of
from rlfleet.learner.building import build_updater
from rlfleet.nets.weights import snapshot
from tests.support.manifests import small_manifest
from tests.support.pipeline import Player, every_item, some_batch
from tests.support.scene import FRAMES, Scene


@pytest.fixture
def network():
    torch.manual_seed(0)
    return agent_of(small_manifest(agent={"name": "ngu"})).network().requires_grad_(False)


@pytest.fixture(params=["actor", "export"])
def curiosity_of(network, request):
    """Makes a function from one environment's observation to its reward, with either memory."""

    def make(**settings):
        settings, embedding = CuriositySettings(**settings), network.inverse_dynamics.embedding
        sizes = {"capacity": 200, "neighbors": settings.neighbours}
        on_actor = ActorMemory(embedding, 1, **sizes)
        memory = on_actor if request.param == "actor" else ExportedMemory(embedding, **sizes)
        curiosity = Curiosity(network, settings, memory)
        state = {name: torch.zeros(1, *shape) for name, shape in curiosity.state_shapes().items()}

        def reward(observation, first):
            on_actor.begin_step(flags(first), 0)
            rewards, following = curiosity.rewards([observation], torch.tensor([first]), state)
            state.update(following)
            return rewards.item()

        return reward

    return make


def flags(*values):
    return np.array(values, bool)


@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from([0, 1000]), st.integers(1, 12))
def test_the_memory_finds_the_nearest_of_its_own_episodes_latest(seed, capacity, offset, shared):
    rng, seen = np.random.default_rng(seed), [[], [], []]
    memory = episodic.EmbeddingRings(3, capacity, 4, torch.device("cpu"))
    for step in range(25):
        points = np.float32(offset + rng.integers(4, size=(3, 4)) / 8)
        first = (rng.random(3) < 0.1) | (step == 0)
        with patch.object(episodic, "SHARED_SEARCH_STEPS", shared):
            found = memory.visit(torch.from_numpy(points), first, 3).numpy()
        for env, point in enumerate(points):
            seen[env] = [] if first[env] else seen[env][-capacity:]
            expected = sorted(((point - earlier) ** 2).sum() for earlier in seen[env])[:3]
            assert sorted(found[env][np.isfinite(found[env])]) == expected
            seen[env].append(point)


def test_a_first_step_pays_nothing_a_new_place_much_and_a_known_one_little(curiosity_of):
    curiosity = curiosity_of(max_modulator=1)
    a, b, c = torch.eye(3)[:, None, None]
    path = [(a, True), (b, False), (c, False), (b, False), (b, False), (c, True), (b, False)]
    rewards = [curiosity(x, first) for x, first in path]
    assert rewards[0] == rewards[5] == 0
    assert min(rewards[1], rewards[2], rewards[6]) > 20
    assert rewards[3:5] == pytest.approx([1, 0.5**0.5], abs=0.01)


def test_lifelong_novelty_multiplies_episodic_novelty(curiosity_of):
    def last_reward(max_modulator):
        curiosity = curiosity_of(max_modulator=max_modulator)
        torch.manual_seed(1)
        for step in range(100):
            curiosity(torch.rand(1, 1, 3), step == 0)
        return curiosity(torch.full((1, 1, 3), 9.0), False)

    assert last_reward(5) == pytest.approx(5 * last_reward(1))


def test_an_episode_keeps_its_embedding_and_a_later_one_gets_the_new(network):
    source, observations = network.inverse_dynamics.embedding, [torch.ones(1, 2, 3)]
    embed = FrozenEmbedding(source, envs=2, most_steps=4)
    start, updates = embed(observations, flags(1, 1), 0), 0

    def ages_after_an_update(*first):
        nonlocal updates
        updates += 1
        source.output[0].bias += 1
        return (embed(observations, flags(*first), updates) - start).mean(-1).round().tolist()

    assert ages_after_an_update(0, 0) == [0, 0]
    assert ages_after_an_update(1, 0) == [2, 0]
    assert ages_after_an_update(1, 0) == [2, 0]
    # The second episode has now lasted too long.
    assert ages_after_an_update(0, 0) == [2, 4]
    assert ages_after_an_update(1, 1) == [5, 5]


def test_an_overflow_costs_only_its_own_steps_reward(curiosity_of):
    curiosity = curiosity_of()
    rewards = [curiosity(torch.rand(1, 1, 3), t == 0) for t in range(5)]
    rewards.append(curiosity(torch.full((1, 1, 3), 1e30), False))
    rewards += [curiosity(torch.rand(1, 1, 3), False) for _ in range(5)]
    assert np.isfinite(rewards).all() and min(rewards[-5:]) > 0


def test_a_new_scale_of_the_images_is_not_paid_as_novelty():
    player = Player(small_manifest("Catch", agent={"name": "ngu"}))
    batch = every_item(player.manifest, player.play(3))
    player.agent.objective(player.network).prepare(batch, 0, Splitter())
    with torch.no_grad():
        player.network.preprocessor.images[0].scale *= 20
    player.play(1)
    rewards = np.array([decision.extras["intrinsic"] for _, decision in player.history])
    assert not rewards[48].any() and rewards[48:].mean() < 2 * rewards[:48].mean()


def test_training_lowers_the_actors_error_tells_the_action_and_leaves_the_random_network():
    manifest = small_manifest(
        "KeyDoor", agent={"name": "ngu", "curiosity": {"learning_rate": 0.01}}
    )
    updater, batch = build_updater(manifest, torch.device("cpu")), some_batch(manifest, blocks=3)
    network = updater.objective.modules["network"]
    distillation, fixed = network.distillation, network.preprocessor(batch[:1].observations)
    random, error = snapshot(distillation.random.state_dict()), distillation(fixed)[2:].mean()
    outcomes = [updater.update(batch, updates).statistics for updates in range(40)]
    assert distillation(fixed)[2:].mean() < error / 5
    assert outcomes[0]["action_accuracy"] < 0.5 < 0.7 < outcomes[-1]["action_accuracy"]
    torch.testing.assert_close(distillation.random.state_dict(), random, rtol=0, atol=0)

    distillation.predictor.load_state_dict(random)
    assert not distillation(fixed).any()


@pytest.mark.parametrize(
    ("network", "read"),
    [({}, [False, False, True]), ({"single_frame_novelty": False}, [True, True, True])],
)
def test_novelty_is_of_the_newest_frame_unless_the_whole_stack_is_asked_for(network, read):
    scene = Scene("ngu", network=network)
    (stacks,) = scene.network.preprocessor(scene.batch.observations)
    stacks.requires_grad_()
    for novelty in scene.network.inverse_dynamics.embedding, scene.network.distillation:
        (gradient,) = torch.autograd.grad(novelty([stacks]).sum(), stacks)
        assert [frame.any().item() for frame in gradient.chunk(3, -1)] == read


def test_no_value_gradient_reaches_the_novelty_networks():
    scene = Scene("agent57")
    scene.loss().statistics["value_loss"].sum().backward()
    reached = {
        name.split(".")[0] for name, p in scene.network.named_parameters() if p.grad is not None
    }
    assert reached == {"values"}


def test_novelty_is_trained_on_each_sequences_last_real_steps():
    scene = Scene("ngu", network={"frame_stack": 1}, curiosity={"trained_steps": 2})
    frames = scene.batch.steps[FRAMES].float().requires_grad_()
    scene.loss(**{FRAMES: frames}).statistics["action_loss"].sum().backward()
    used = frames.grad.flatten(2).any(-1)[scene.window.before :]
    assert {1, 6} <= {after for *_, after, _ in scene.places}
    for item, (*_, after, _) in enumerate(scene.places):
        assert used[:, item].nonzero()[:, 0].tolist() == list(range(max(0, after - 2), after + 1))
