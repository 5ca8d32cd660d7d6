import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlfleet.rl.novelty import RunningMoments, episodic_rewards, lifelong_modulators


def reward(distances, mean=1.0):
    return episodic_rewards(np.float32([distances]), mean).item()


@pytest.mark.parametrize(
    ("distances", "expected"),
    [
        ([0, 1, 2], 0.998926),
        ([0, 1, 2, np.inf], 0.998926),
        ([0] * 4, 0.499750),
        ([0] * 10, 0.316128),
        ([1] * 10, 30.535814),
        ([0] * 64, 0),
        ([], 0),
        ([np.inf] * 3, 0),
    ],
)
def test_episodic_rewards(distances, expected):
    assert reward(distances) == pytest.approx(expected, rel=1e-5)


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=10))
def test_further_neighbours_pay_more(distances):
    assert reward([2 * distance for distance in distances]) > reward(distances)


def test_identical_embeddings_give_no_nan():
    assert reward([0] * 10, mean=0) == pytest.approx(0.316128, rel=1e-5)


def test_the_modulator():
    moments = RunningMoments()
    assert lifelong_modulators(np.float32([9]), moments, largest=5) == [1]
    moments.add(np.float32([1, 2, 3, 4]))
    modulators = lifelong_modulators(np.float32([1, 2.5, 4, 10]), moments, largest=5)
    assert modulators == pytest.approx([1, 1, 2.341641, 5], rel=1e-5)


@given(st.lists(st.lists(st.floats(-100, 100), max_size=5), min_size=1).filter(any))
def test_moments_are_cumulative(batches):
    moments, everything = RunningMoments(), np.concatenate(batches)
    for batch in batches:
        moments.add(np.array(batch))
    expected = everything.mean(), everything.var()
    assert (moments.mean, moments.variance) == pytest.approx(expected, abs=1e-7)


def test_old_values_fade_beyond_the_window():
    moments = RunningMoments(window=10)
    for values in [[1000.0]] * 100 + [[1.0, 3.0]] * 200:
        moments.add(np.array(values))
    assert (moments.mean, moments.variance) == pytest.approx((2, 1))
