import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from amp_zoo.data.augment import draw_colours, recolour, seeded_noise
from amp_zoo.data.crops import collate_crops, cut_out, finish_crops, from_uint8
from amp_zoo.precision.tensors import map_tensors
from tests.helpers import DEVICES, assert_identical


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [[(8, 12)] * 2, [(5, 7)] * 2, [(8, 12), (20, 9), (4, 30)]])
def test_a_batch_of_crops_equals_each_one_zoomed_and_mirrored_alone(sizes, device):
    samples, expected = [], []
    for number, (height, width) in enumerate(sizes):
        images = torch.randint(256, (2, 3, 40, 40), dtype=torch.uint8)
        rows, columns = slice(3, 3 + height), slice(number, number + width)
        samples.append({"pixels": cut_out(images, (rows, columns)), "mirror": number == 1})
        window = images[..., rows, columns] / 255
        zoomed = F.interpolate(window, (8, 12), mode="bilinear", antialias=True)
        expected.append(zoomed.flip(-1) if number == 1 else zoomed)
    batch = map_tensors(lambda x: x.to(device), collate_crops(samples))
    assert batch["pixels"].dtype == torch.uint8
    torch.testing.assert_close(finish_crops(batch, (8, 12)).cpu(), torch.stack(expected))


@pytest.mark.parametrize("device", DEVICES)
def test_every_device_makes_the_same_floats_of_uint8(device):
    levels = torch.arange(256, dtype=torch.uint8)
    assert_identical(from_uint8(levels.to(device)).cpu(), levels / 255)


def test_each_sample_gets_its_own_colours_in_all_of_its_images():
    images, colours = torch.rand(4, 2, 3, 5, 5), [draw_colours(0.5) for _ in range(4)]
    recoloured = recolour(images, collate_crops(colours))
    for sample, (order, contrast, brightness) in enumerate(colours):
        for channel in range(3):
            source = images[sample, :, int(order[channel])]
            expected = (source - 0.5) * contrast[channel] + 0.5 + brightness[channel]
            torch.testing.assert_close(recoloured[sample, :, channel], expected.clamp(0, 1))


@pytest.mark.parametrize("device", DEVICES)
def test_seeded_noise_is_white_normal_and_the_same_on_every_device(device):
    seeds = torch.tensor([0, 123_456_789, 2**32 - 1000])
    noise = seeded_noise(seeds.to(device), (3, 128, 128)).cpu()
    torch.testing.assert_close(noise[1:], seeded_noise(seeds[1:], (3, 128, 128)), atol=1e-3, rtol=0)
    assert stats.kstest(noise.flatten(), "norm").statistic < 0.005
    for axis in range(4):  # neighbours, and samples, are not correlated
        length = noise.shape[axis] - 1
        assert (noise.narrow(axis, 0, length) * noise.narrow(axis, 1, length)).mean().abs() < 0.01
