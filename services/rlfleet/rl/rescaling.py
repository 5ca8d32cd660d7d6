"""Value rescaling (Pohlen et al. 2018), which lets one network learn returns of any size."""

from torch import Tensor

EPSILON = 1e-3


def rescale(value: Tensor) -> Tensor:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + eps x, written so that nothing cancels near zero."""
    return value / ((value.abs() + 1).sqrt() + 1) + EPSILON * value


def unrescale(rescaled: Tensor) -> Tensor:
    """The inverse of `rescale`. The usual closed form errs by 1e-4 near zero in float32."""
    slope = 1 + 2 * EPSILON
    root = 2 * rescaled / (slope + (slope**2 + 4 * EPSILON * rescaled.abs()).sqrt())
    return root * (root.abs() + 2)
