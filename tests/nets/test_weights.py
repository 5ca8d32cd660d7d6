import torch
from torch import nn

from rlfleet.nets import weights


def network(seed):
    torch.manual_seed(seed)
    module = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    module.register_buffer("odd", torch.rand(3) < 0.5)
    module.register_buffer("count", torch.randint(99, ()))
    module.register_buffer("half_size", torch.rand(3).half())
    module.register_buffer("nothing", torch.zeros(0, 2))
    return module


def test_weights_load_from_the_buffer_and_keep_their_memory_format():
    source, target = network(0), network(1)
    data = bytearray(weights.encode(weights.snapshot(source.state_dict())))
    weights.load_into(target, memoryview(data))
    data[:] = bytes(len(data))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert target.weight.is_contiguous(memory_format=torch.channels_last)


def test_only_truly_non_finite_tensors_are_named():
    huge = {"huge": torch.full((4,), 3e38)}
    assert weights.first_non_finite(huge) is None
    assert weights.first_non_finite(huge | {"bad": torch.tensor([1, torch.nan])}) == "bad"
