import numpy as np
import pytest
import torch

from rlfleet.agents.presets import SMALL_ENCODER
from rlfleet.core.spaces import ObservationSpec
from rlfleet.nets.augmentation import shifted
from rlfleet.nets.encoders import ConvolutionTorso
from rlfleet.nets.heads import dueling_q
from rlfleet.nets.preprocessing import ImageInput
from rlfleet.nets.recurrent import ResettingLSTM
from rlfleet.nets.settings import EncoderSettings


def image_input(shape, **settings):
    spec = ObservationSpec(kind="image", shape=shape, dtype="uint8")
    return ImageInput(spec, EncoderSettings(**settings))


def frames(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(0))


def test_a_shift_is_a_crop_of_the_image_with_its_edges_repeated():
    images, shifts = frames(2, 4, 5, 7, 3), [(0, 0), (1, 0), (-2, 1), (2, -2)]
    moved = shifted(images, torch.tensor(shifts))
    padded = np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2), (0, 0)], mode="edge")
    for item, (down, right) in enumerate(shifts):
        crop = padded[:, item, 2 - down : 7 - down, 2 - right : 9 - right]
        assert np.array_equal(moved[:, item], crop)


def test_dueling():
    assert dueling_q(torch.tensor([1.0]), torch.tensor([1.0, 2, 6])).tolist() == [-1, 0, 4]


def test_the_nature_torso_has_3136_outputs_and_stays_channels_last():
    torso = ConvolutionTorso((84, 84, 4), EncoderSettings().convolutions)
    assert torso(torch.zeros(2, 84, 84, 4)).shape == (2, 3136)
    assert torso.layers[2].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(5, 5, 1), (7, 200, 3), (10, 5, 2), (36, 36, 1)])
def test_the_torso_fits_small_images(shape):
    torso = ConvolutionTorso(shape, EncoderSettings().convolutions)
    assert torso(torch.zeros(2, *shape)).shape == (2, torso.size)


@pytest.mark.parametrize("layers", [EncoderSettings().convolutions, SMALL_ENCODER["convolutions"]])
@pytest.mark.parametrize("shape", [(13, 14, 1), (19, 19, 1), (48, 64, 1), (42, 84, 1)])
def test_the_torso_sees_every_pixel(shape, layers):
    torso, image = ConvolutionTorso(shape, layers), torch.ones(1, *shape, requires_grad=True)
    for weight in torso.parameters():
        torch.nn.init.ones_(weight)
    features = torso(image)
    features.sum().backward()
    assert features.shape == (1, torso.size) and image.grad.all()


@pytest.mark.parametrize("stack", [1, 2, 3, 4])
@pytest.mark.parametrize("channels", [1, 3])
def test_stacks_hold_the_oldest_frame_first(stack, channels):
    rows = frames(6, 2, 8, 8, channels)
    stacked = image_input((8, 8, channels), frame_stack=stack)(rows)
    expected = torch.stack([torch.cat(list(rows[t : t + stack]), -1) for t in range(7 - stack)])
    torch.testing.assert_close(stacked, expected / 255)


def test_large_images_are_averaged_down():
    layer = image_input((130, 65, 3), frame_stack=1, max_image_size=64)
    assert layer.shape == (44, 22, 3)
    flat = torch.full((1, 1, 130, 65, 3), 51, dtype=torch.uint8)
    torch.testing.assert_close(layer(flat), torch.full((1, 1, 44, 22, 3), 0.2))


def test_calibration_over_batches_centers_the_real_frames():
    layer, rows = image_input((8, 8, 1), frame_stack=1, centre_images=True), frames(6, 5, 8, 8, 1)
    valid = torch.rand(6, 5) < 0.7
    for part in (slice(0, 2), slice(2, 6)):
        layer.load_state_dict(layer.calibrated(rows[part], valid[part]))
    center_projections = layer(rows)[valid]
    assert center_projections.mean(0).abs().max() <= 0.501 * layer.scale
    assert center_projections.square().mean().item() == pytest.approx(1, rel=1e-4)


def test_a_fused_unroll_equals_single_steps_and_forgets_at_a_start():
    torch.manual_seed(0)
    core, inputs, start = ResettingLSTM(3, 4), torch.randn(6, 2, 3), torch.randn(2, 2, 4)
    first = torch.zeros(6, 2, dtype=torch.bool)
    first[2, 1] = True
    whole, final = core(inputs, start, first, starts=[2])
    state = start
    for t in range(6):
        output, state = core(inputs[t : t + 1], state, first[t : t + 1])
        torch.testing.assert_close(output[0], whole[t])
    torch.testing.assert_close(state, final)
    fresh, _ = core(inputs[2:], torch.zeros(2, 2, 4), first[2:])
    torch.testing.assert_close(fresh[:, 1], whole[2:, 1])
    assert not torch.allclose(fresh[:, 0], whole[2:, 0])
