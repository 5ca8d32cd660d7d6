"""Worked values, computed in float64 by other means."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlfleet.rl.exploration import (
    ExtendedEpsilonGreedy,
    epsilon_greedy,
    ladder_epsilons,
    ladder_rungs,
)
from rlfleet.rl.masks import FORBIDDEN
from rlfleet.rl.priorities import importance_weights, mixed_priorities
from rlfleet.rl.returns import double_q_values, n_step_returns, rescaled_n_step_targets
from rlfleet.rl.value_transforms import rescale, unrescale


def close(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-5)


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


def three_steps(**changes):
    bootstrap = double_q_values(online_q=torch.tensor([5.0, 3]), target_q=torch.tensor([4.0, 6]))
    return {
        "rewards": column(1, 0, 2),
        "discounts": column(0.9, 0.9, 0.9),
        "next_values": column(-77, 55, bootstrap),
        "valid": column(1, 1, 1, dtype=torch.bool),
        "n": 3,
    } | changes


def test_rescaling():
    values = rescale(torch.tensor([0.0, 1, 3, -8, 99, 10000]))
    assert values.tolist() == close([0, 0.415214, 1.003, -2.008, 9.099, 109.005])
    inverse = unrescale(torch.tensor([1.0, 2, 10, -3]))
    assert inverse.tolist() == close([2.988057, 7.952349, 117.430323, -14.881172])


@given(st.floats(-1e6, 1e6).filter(lambda x: abs(x) > 1e-12))
def test_rescaling_round_trips_in_float32_even_near_zero(value):
    assert unrescale(rescale(torch.tensor(value))).item() == pytest.approx(value, rel=1e-5)


def test_double_q_takes_the_online_choice_not_the_target_maximum():
    assert n_step_returns(**three_steps())[0].item() == close(5.536)


def test_rescaled_target():
    assert rescaled_n_step_targets(**three_steps())[0].item() == close(3.596315)


@pytest.mark.parametrize(("last_discount", "expected"), [(0.0, 1), (0.9, 4.24)])
def test_an_early_end_bootstraps_only_if_truncated(last_discount, expected):
    early = three_steps(
        discounts=column(0.9, last_discount, 0.9),
        next_values=column(-77, 4, 1000),
        valid=column(1, 1, 0, dtype=torch.bool),
    )
    assert n_step_returns(**early)[0].item() == close(expected)


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 9))
def test_n_step_returns_equal_the_forward_sum(seed, n, real):
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=(2, 9))
    discounts = 0.9 * (rng.random(9) > 0.2)
    returns = n_step_returns(
        rewards=column(*rewards),
        discounts=column(*discounts),
        next_values=column(*values),
        valid=torch.arange(9)[:, None] < real,
        n=n,
    )
    for t in range(real):
        end = min(t + n, real)
        weights = np.cumprod([1, *discounts[t:end]])
        assert returns[t].item() == close(
            weights[:-1] @ rewards[t:end] + weights[-1] * values[end - 1]
        )


def test_nothing_after_a_terminal_reaches_an_earlier_return():
    def returns(later):
        terminal = three_steps(
            rewards=column(1, 0, later),
            discounts=column(0.9, 0, 0.9),
            next_values=column(3, later, later),
        )
        return n_step_returns(**terminal)[:2]

    assert torch.equal(returns(2.0), returns(-1e6))


def test_priority_mix_ignores_padding():
    errors = column(1, -3, 2, 0)
    whole, padded = column(1, 1, 1, 1, dtype=torch.bool), column(1, 1, 1, 0, dtype=torch.bool)
    assert mixed_priorities(errors, whole, max_weight=0.9).item() == close(2.85)
    assert mixed_priorities(column(1, -3, 2, 99), padded, max_weight=0.9).item() == close(2.9)


def test_importance_weights():
    drawn = torch.tensor([0.148230, 0.224674, 0.286555, 0.340542])
    weights = importance_weights(drawn, exponent=0.4)
    assert weights.tolist() == close([1, 0.846745, 0.768229, 0.716978])


def test_epsilon_ladder():
    rungs = ladder_rungs(slot=0, fleet_size=1, envs=4)
    assert ladder_epsilons(rungs, base=0.4, spread=7) == close([0.4, 0.047156, 0.005559, 0.000655])
    alone = ladder_rungs(slot=0, fleet_size=1, envs=1)
    assert ladder_epsilons(alone, base=0.4, spread=7) == close([0.4])


def test_a_fleet_covers_the_ladder_once():
    rungs = np.concatenate([ladder_rungs(slot=slot, fleet_size=3, envs=4) for slot in range(3)])
    assert np.sort(rungs) == close(np.linspace(0, 1, 12))


def test_epsilon_greedy_frequencies():
    q = np.tile(np.float32([0, 1, 0, 0]), (40_000, 1))
    actions = epsilon_greedy(q, 0.4, np.random.default_rng(0))
    assert np.bincount(actions) / len(q) == pytest.approx([0.1, 0.7, 0.1, 0.1], abs=0.01)


def after_one_random_action(max_repeat):
    """Returns Q-values whose best action is 0, and a policy that has just drawn action 1."""
    rng, policy = np.random.default_rng(0), ExtendedEpsilonGreedy(40_000, max_repeat)
    assert policy.select(np.tile(np.float32([FORBIDDEN, 0]), (40_000, 1)), 1, rng).all()
    return np.tile(np.float32([1, 0]), (40_000, 1)), policy, rng


@pytest.mark.parametrize(
    ("max_repeat", "shares"), [(1, [0, 0, 0]), (2, [1 / 5, 0, 0]), (3, [13 / 49, 4 / 49, 0])]
)
def test_a_random_action_lasts_n_steps_in_proportion_to_one_over_n_squared(max_repeat, shares):
    q, policy, rng = after_one_random_action(max_repeat)
    assert [policy.select(q, 0, rng).mean() for _ in shares] == pytest.approx(shares, abs=0.01)


def test_a_repeat_ends_for_good_when_its_action_is_masked():
    q, policy, rng = after_one_random_action(100)
    assert not policy.select(q + np.float32([0, FORBIDDEN]), 0, rng).any()
    assert not policy.select(q, 0, rng).any()


@pytest.mark.parametrize("max_repeat", [1, 100])
def test_a_random_action_begins_with_probability_epsilon(max_repeat):
    q, policy, rng = after_one_random_action(max_repeat)
    policy.reset(np.ones(len(q), bool))
    assert policy.select(q, 0.4, rng).mean() == pytest.approx(0.2, abs=0.01)
