"""The curiosity and the discount of each policy in a family (Badia et al. 2020)."""

import numpy as np
from numpy.typing import NDArray


def sigmoid_ladder(count: int) -> NDArray[np.float64]:
    """From exactly 0 to exactly 1, with most rungs near the ends."""
    inner = np.arange(1, count - 1)
    rungs = 1 / (1 + np.exp(-10 * (2 * inner - (count - 2)) / max(1, count - 2)))
    return np.concatenate([[0.0], rungs, [1.0]])


def discount_ladder(count: int, *, first: float, last: float) -> NDArray[np.float64]:
    """Horizons that are evenly spaced on a logarithmic scale."""
    share = np.linspace(0, 1, count)
    return 1 - (1 - first) ** (1 - share) * (1 - last) ** share


def two_part_discount_ladder(
    count: int, *, first: float, middle: float, last: float
) -> NDArray[np.float64]:
    """Agent57's: the first quarter falls to `middle` on a sigmoid, and the rest go on from it."""
    quarter = count // 4
    top = first + (middle - first) * sigmoid_ladder(quarter)
    return np.concatenate([top, discount_ladder(count - quarter, first=middle, last=last)])
