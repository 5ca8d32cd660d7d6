"""That each on-policy objective puts the pieces of rl/ together as its paper says."""

import numpy as np
import pytest
import torch

from rlfleet.agents.on_policy.learning import PolicyOutputs
from rlfleet.agents.rnd_ppo.acting import EpisodicVisits
from rlfleet.core.spaces import Step
from rlfleet.rl.advantages import non_episodic_gae, vtrace_gae
from rlfleet.rl.distributions import MultiCategorical
from tests.support.lessons import Lesson, flat_gradient

UNSCALED = {"scale_rewards": False, "discount": 0.9, "trace_decay": 0.8}


def row(*values):
    return torch.tensor([values]).float()


def step_losses(lesson, probabilities, values, **steps):
    """Of steps that took the first of two actions, which now has these probabilities."""
    policy = MultiCategorical(torch.stack([probabilities, 1 - probabilities], -1).log(), [2])
    steps["action"] = torch.zeros(*probabilities.shape, 1)
    return lesson.objective._step_losses(
        PolicyOutputs(policy, values[..., None], steps, None, None)
    )[0]


def first_minibatch(lesson):
    prepared = lesson.prepare(lesson.play())
    return prepared, next(iter(lesson.objective.minibatches(prepared)))


@pytest.mark.parametrize(
    ("settings", "rho", "expected"),
    [
        ({"value_weight": 0}, 1, 0.15),
        ({"value_weight": 0}, 0.5, 0.075),
        # The values have moved from 0 to 1, and their target is 2.
        ({"value_weight": 0.5}, 1, 0.15 + 0.25),
        ({"value_weight": 0.5, "clip_values": True}, 1, 0.15 + 0.25 * 1.8**2),
    ],
)
def test_ppos_loss(settings, rho, expected):
    losses = step_losses(
        Lesson("ppo", "CartPole-v1", clip=0.2, entropy_weight=0, **settings),
        probabilities=row(0.75, 0.25, 0.75, 0.25),
        values=row(1, 1, 1, 1),
        old_log_probability=row(0.5).log(),
        advantage=row(1, 1, -1, -1),
        rho=row(rho),
        old_values=torch.zeros(1, 4, 1),
        returns=torch.full((1, 4, 1), 2.0),
    )
    assert losses.mean() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["ppo", "vmpo"])
def test_only_ppo_normalizes_advantages_and_neither_does_so_to_the_targets(name):
    prepared, minibatch = first_minibatch(Lesson(name, "Noise", {"end_chance": 0.3}))
    steps, places = minibatch.steps, (minibatch.steps["row"], minibatch.items["segment"])
    raw = prepared.steps["advantage"][places][steps["valid"]]
    expected = (raw - raw.mean()) / raw.std() if name == "ppo" else raw
    torch.testing.assert_close(steps["advantage"][steps["valid"]], expected)
    torch.testing.assert_close((steps["returns"] - steps["old_values"])[steps["valid"]][:, 0], raw)


def test_each_epoch_has_its_own_order():
    lesson = Lesson("ppo", "CartPole-v1", epochs=2, minibatches=1)
    first, second = lesson.objective.minibatches(lesson.prepare(lesson.play()))
    assert not first.steps["row"].equal(second.steps["row"])


def test_the_first_weights_are_orthogonal_with_their_gains():
    network = Lesson("ppo", "CartPole-v1").network
    hidden = network.towers[0].encoder.output[0]
    for layer, gain in ((hidden, 2**0.5), (network.policy_head, 0.01), (network.value_head, 1)):
        sizes = torch.linalg.svdvals(layer.weight).tolist()
        assert sizes == pytest.approx([gain] * len(sizes), rel=1e-4) and not layer.bias.any()


def test_scaled_rewards_and_inputs_stop_at_ten():
    lesson = Lesson("ppo", "Bandit", {"scale": 0, "continuous": True}, learning_rate=0)
    lesson.learn(10)
    batch = lesson.play()
    batch.steps["reward"][1, 0] = 1e6
    assert lesson.prepare(batch).steps["returns"][0, 0].item() == pytest.approx(10)
    # The observation has never varied, so any other lies far out.
    first, state = torch.ones(1, 3, dtype=torch.bool), torch.zeros(3, 2, 2, 0)
    outputs = lesson.network({"observation": row(1, 2, 99)[..., None]}, first, state)
    usual, near, far = outputs.critic_outputs.flatten().tolist()
    assert usual != pytest.approx(near) == far


def test_rnd_ppo_joins_an_episodic_stream_and_a_non_episodic_one_of_next_frames():
    weights = {"extrinsic_weight": 2, "intrinsic_weight": 0.5, "intrinsic_discount": 0.7}
    settings = UNSCALED | weights | {"first_visits_only": False}
    lesson = Lesson("rnd-ppo", "Noise", {"end_chance": 0.4}, **settings)
    lesson.learn()
    batch, novelty = lesson.play(), lesson.objective.modules["novelty"]
    rollouts = lesson.network.rollouts(batch)
    assert rollouts.next("terminal").any()
    with torch.no_grad():
        values = lesson.network.unroll(rollouts, *rollouts.all_rows())[1]
        errors = novelty({"observation": rollouts.next("observation/observation")})
    prepared = lesson.prepare(batch).steps

    common = {"valid": rollouts.valid, "rhos": prepared["rho"], "gae_lambda": 0.8}
    discounts = 0.9 * ~rollouts.next("terminal")
    outer = vtrace_gae(
        rewards=rollouts.next("reward"), discounts=discounts, values=values[..., 0], **common
    )
    bonuses = errors / novelty.return_moments.variance.sqrt().float()
    inner = non_episodic_gae(rewards=bonuses, discount=0.7, values=values[..., 1], **common)
    torch.testing.assert_close(prepared["advantage"], 2 * outer.advantages + 0.5 * inner.advantages)
    torch.testing.assert_close(prepared["returns"], torch.stack([outer.returns, inner.returns], -1))


def test_only_an_episodes_first_visit_to_an_observation_earns_a_bonus():
    lesson = Lesson("rnd-ppo", "Chain", first_visits_only=True, intrinsic_discount=0, **UNSCALED)
    batch = lesson.play()
    rollouts = lesson.network.rollouts(batch)
    states, is_paid = rollouts.next("observation/observation")[..., 0], []
    for own in states.T.tolist():
        # Each episode starts in state 0. The last row has no flag.
        is_paid.append([state not in [0, *own[:t]] for t, state in enumerate(own[:-1])] + [False])
    expected = torch.tensor(is_paid).T
    assert rollouts.valid.all() and expected.any() and not expected[:-1].all()
    bonuses = lesson.prepare(batch).steps["returns"][..., 1]
    assert torch.equal(bonuses > 1e-5, expected)


def test_visits_are_counted_for_each_environment_and_episode_over_all_observations():
    visits = EpisodicVisits(2)

    def visit(a, b, first):
        observations, flags = {"a": np.array(a), "b": np.array(b)}, np.zeros(2, bool)
        return visits.visit(Step(observations, np.zeros(2), flags, np.array(first), flags)).tolist()

    assert visit([0, 1], [0, 0], [True, True]) == [True, True]
    assert visit([1, 1], [0, 0], [False, False]) == [True, False]
    assert visit([0, 1], [0, 5], [False, False]) == [False, True]
    assert visit([0, 1], [0, 0], [True, False]) == [True, False]


def test_the_sum_of_bonuses_runs_on_through_the_ends_of_episodes():
    """Every other row is an end. Were the sum reset there, it would be one bonus."""
    lesson = Lesson("rnd-ppo", "Bandit", intrinsic_discount=0.5, learning_rate=0)
    novelty = lesson.objective.modules["novelty"]
    with torch.no_grad():
        novelty.predictor[-1].bias.fill_(1)
    lesson.learn(2)
    assert lesson.objective.modules["bonuses"].sums.max() == pytest.approx(2 - 0.5**11)


@pytest.mark.parametrize(("segments", "share"), [(4, 0.25), (32, 1)])
def test_the_predictor_trains_on_a_fixed_number_of_segments(segments, share):
    lesson = Lesson("rnd-ppo", "CartPole-v1", envs=16, minibatches=1, predictor_segments=segments)
    steps = first_minibatch(lesson)[1].steps
    weights = steps["predictor_weight"][steps["valid"]]
    assert (weights > 0).float().mean() == pytest.approx(share, abs=0.08)
    assert weights.mean() == pytest.approx(1), "its loss is the mean over those kept"


def test_v_mpo_fits_the_better_half_with_weights_that_sum_to_one():
    # The bound at which these advantages have a temperature of 1.
    trust = {"weights_bound": 0.192653, "first_multiplier": 1e-9}
    lesson = Lesson("vmpo", "CartPole-v1", value_weight=0, trust=trust)
    steps = {"advantage": row(2, -1, 0.5, 1, -0.5, 0), "rho": torch.ones(1, 6)}
    steps |= lesson.objective._prepare_minibatch(
        steps | {"valid": torch.ones(1, 6, dtype=torch.bool)}
    )
    steps |= {"returns": torch.zeros(1, 6, 1), "old_parameters": torch.zeros(1, 6, 2)}
    losses = step_losses(lesson, row(0.5, 0.1, 0.2, 0.25, 0.1, 0.1), torch.zeros(1, 6), **steps)
    assert losses.mean().item() == pytest.approx(0.981924, abs=1e-4)


def test_v_mpo_stays_finite_when_all_advantages_are_equal():
    lesson = Lesson("vmpo", "Bandit", {"scale": 0}, value_weight=0)
    with torch.no_grad():
        lesson.network.value_head.weight.zero_()
    steps = first_minibatch(lesson)[1].steps
    assert steps["fit_weight"][steps["valid"]].sub(1).abs().max() < 1e-5
    lesson.learn(2)
    assert not lesson.updater.skipped


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", {}),
        ("ppo", {"network": {"lstm_size": 8}}),
        ("rnd-ppo", {"predictor_segments": 5}),
        ("vmpo", {}),
    ],
)
def test_one_two_and_seven_slices_give_one_gradient(name, settings, env):
    def gradient(rows):
        lesson = Lesson(name, env, envs=13, epochs=1, minibatches=1, **settings)
        lesson.updater.micro_batch_size = rows
        lesson.learn()
        return flat_gradient(lesson.objective)

    whole = gradient(13)
    assert all((gradient(rows) - whole).norm() < 1e-5 * whole.norm() for rows in (7, 2))
