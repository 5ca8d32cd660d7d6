"""Running statistics that live in a network, and so travel with its weights."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

Sum = Callable[[Tensor], Tensor]
State = dict[str, Tensor]


class Moments(nn.Module):
    """Until it has seen something, it standardises nothing."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def merged(self, groups: Iterable[Tensor], total: Sum) -> State:
        """The state to load, with every row of every group folded in. This one is unchanged."""
        added, first, second = (torch.zeros_like(x) for x in (self.count, self.mean, self.mean))
        for rows in groups:
            offsets = rows - self.mean
            added += len(rows)
            first += offsets.sum(0)
            second += offsets.square_().sum(0)
        count = self.count + total(added)
        if not count:
            return self.state_dict()
        shift = total(first) / count
        variance = (self.variance * self.count + total(second)) / count - shift.square()
        return {"count": count, "mean": self.mean + shift, "variance": variance.clamp(min=0)}

    def standardised(self, values: Tensor, limit: float) -> Tensor:
        return ((values - self.mean.float()) * scale_of(self.variance)).clamp_(-limit, limit)


def scale_of(variance: Tensor) -> Tensor:
    return (variance + 1e-8).rsqrt().float()
