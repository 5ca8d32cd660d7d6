import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlfleet.replay.sum_tree import SumTree


@given(st.sampled_from([1, 2, 31, 32, 33, 1024, 1025, 40_000]), st.integers(0, 999))
def test_it_agrees_with_a_plain_array(capacity, seed):
    rng, tree, plain = np.random.default_rng(seed), SumTree(capacity), np.zeros(capacity)
    for _ in range(5):
        slots = rng.integers(capacity, size=50)
        masses = rng.integers(4, size=50).astype(float)
        tree.set(slots, masses)
        plain[slots] = masses
        assert tree.total == plain.sum()
        if plain.any():
            targets = rng.random(50) * plain.sum()
            expected = np.searchsorted(plain.cumsum(), targets, side="right")
            assert tree.find(targets).tolist() == expected.tolist()


def test_no_rounding_finds_an_empty_slot():
    tree, slots = SumTree(5000), np.array([7, 1500, 4000])
    tree.set(slots, np.array([1e12, 1e-6, 0.1]))
    edges = np.array([0, 1e12, tree.total, np.nextafter(tree.total, np.inf), -1e-9])
    assert set(tree.find(edges)) <= set(slots)


def test_a_huge_mass_leaves_no_residue():
    tree = SumTree(100)
    tree.set(np.array([1, 2]), np.array([1e12, 1e-6]))
    tree.set(np.array([1]), 0.0)
    assert tree.total == pytest.approx(1e-6, rel=1e-12)
