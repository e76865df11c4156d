import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.exposure import match_histograms
from torchvision.transforms.v2 import functional as transforms

from amp_zoo.data.images import to_uint8
from amp_zoo.precision.tensors import map_tensors, tensors_in
from amp_zoo.tasks.domain_adaptation.data import views
from amp_zoo.tasks.domain_adaptation.data.datasets import TrainSamples, collate
from amp_zoo.tasks.domain_adaptation.data.layouts import Domains
from amp_zoo.tasks.domain_adaptation.data.transfer import finish_batch, match_tones
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED, warp, warp_labels
from tests.helpers import assert_identical, job

SIZE, CROP = (60, 100), (48, 72)
WIDE_DATA = job(
    "task=domain_adaptation", "data.size=[48,64]", "data.crop=[48,48]", "data.zoom=[1,2]"
).task_config.data


def blocks():
    """Labels in squares, and an image whose grey tells each pixel's label."""
    labels = torch.randint(5, (3, 5)).repeat_interleave(20, 0).repeat_interleave(20, 1)
    return labels, (0.2 * labels + 0.05).expand(3, -1, -1)


def assert_aligned(image, labels):
    """Wherever labels are given and not near an edge, each image value belongs to one label."""
    # Bicubic sampling rings for 3 pixels at a zoom of 2, and the strong view samples once more.
    lowest = -torch.max_pool2d(-labels[None].float(), 9, 1, 4)[0]
    inside = (torch.max_pool2d(labels[None].float(), 9, 1, 4)[0] == lowest) & (labels != IGNORED)
    inside[:4], inside[-4:], inside[:, :4], inside[:, -4:] = False, False, False, False
    for label in labels[inside].unique():
        values = image[0][inside & (labels == label)]
        assert values.max() - values.min() < 0.03


@settings(max_examples=200)
@given(st.integers(0, 2**31), st.floats(0.6, 2))
def test_labels_stay_with_their_pixels_in_the_weak_and_the_strong_view(seed, zoom):
    torch.manual_seed(seed)
    labels, image = blocks()
    weak_view = views.random_weak_view(SIZE, CROP, (zoom, zoom))
    weak = views.render_images([to_uint8(image)], weak_view[None], CROP)[0]
    weak_labels = views.render_labels([labels], weak_view[None], CROP)
    assert_aligned(weak, weak_labels[0])
    assert (weak[0][weak_labels[0] == IGNORED] == 0.5).all()

    parameters = views.random_strong_view(CROP)
    (strong,), (uncut,) = views.render_strong(weak[None], [parameters])
    strong_view = parameters.view
    assert_aligned(
        strong, warp_labels(weak_labels, strong_view[None], CROP)[0].where(uncut, IGNORED)
    )
    assert (~uncut).sum() == 16 * 16 and (strong[:, ~uncut] == 0.5).all()


@given(
    st.integers(0, 2**31), st.lists(st.sampled_from(sorted(views.GEOMETRIC_CHANGES)), max_size=2)
)
def test_a_coarse_map_lands_where_the_pixels_do(seed, moves):
    def coordinates(height, width):
        axes = [(torch.arange(side) + 0.5) / side for side in (height, width)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]

    torch.manual_seed(seed)
    view = views.random_weak_view(SIZE, CROP, (1, 2))
    for move in moves:
        view = view @ views.GEOMETRIC_CHANGES[move](0.9, CROP[1] / CROP[0])
    pixels, _ = warp(coordinates(*SIZE), view[None], CROP)
    features, valid = warp(coordinates(15, 25), view[None], (12, 18))
    pooled = torch.nn.functional.avg_pool2d(pixels, 4)
    interior = ((pooled > 0.1) & (pooled < 0.9)).all(1)
    assert valid.dtype == torch.bool and valid[interior].all()
    assert ((features - pooled).abs().amax(1)[interior] < 1e-4).all()


@pytest.mark.parametrize(
    ("move", "expected"),
    [
        ("rotate", (10 * math.cos(math.pi / 6) - 5, 5 + 10 * math.cos(math.pi / 6))),
        ("shear_x", (13, 10)),
        ("shear_y", (10, 13)),
        ("shift_x", (10 + 0.3 * 200, 10)),
        ("shift_y", (10, 10 + 0.3 * 50)),
    ],
)
def test_moves_have_their_size_in_pixels_on_a_wide_image(move, expected):
    half_size = torch.tensor([100, 25, 1])
    moved = (
        views.GEOMETRIC_CHANGES[move](1.0, 200 / 50)
        @ (torch.tensor([10, 10, 1]) / half_size)
        * half_size
    )
    assert moved[:2].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", views.COLOUR_CHANGES)
def test_colour_changes_take_every_strength(name):
    pixels = torch.randint(40, 200, (3, 32, 32), dtype=torch.uint8)
    results = [views.COLOUR_CHANGES[name](pixels, tenths / 10) for tenths in range(1, 10)]
    assert all(x.shape == pixels.shape and x.dtype == torch.uint8 for x in results)
    assert torch.equal(results[4], pixels) == (name == "identity")


@given(st.integers(0, 2**31))
def test_a_training_samples_labels_and_views_are_those_of_its_very_pixels(seed):
    """The images hold their own coordinates, so a shift of one pixel would show."""
    rows, columns = torch.meshgrid(torch.arange(48), torch.arange(120), indexing="ij")
    image = torch.stack([2 * columns, 5 * rows, rows]).to(torch.uint8)
    domains = Domains([(image, columns)], [image], [])
    torch.manual_seed(seed)
    batch = finish_batch(collate([TrainSamples(domains, WIDE_DATA, "all")[0]]), WIDE_DATA)
    sample = {key: values[0] for key, values in batch.items()}
    assert (sample["source_labels"] != IGNORED).all()  # a wide image fills the crop
    assert (255 * sample["source_image"][0] / 2 - sample["source_labels"]).abs().max() < 0.75
    warped = warp(image[None] / 255, sample["weak_view"][None], (48, 48)).values[0]
    assert (warped - sample["weak_image"]).abs().max() < 1 / 255


def test_the_sampling_grid_is_torchs():
    maps, matrices = torch.rand(2, 3, 9, 14), torch.randn(2, 3, 3)
    grid = F.affine_grid(matrices[:, :2], [2, 1, 5, 7], align_corners=False)
    expected = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    values, valid = warp(maps, matrices, (5, 7))
    torch.testing.assert_close(values, expected)
    assert torch.equal(valid, (grid.abs() <= 1).all(-1))


def test_sharpness_is_torchvisions():
    pixels = torch.randint(256, (3, 20, 30), dtype=torch.uint8)
    expected = transforms.adjust_sharpness(pixels, 0.05 + 0.9 * 0.3)
    assert torch.equal(views.COLOUR_CHANGES["sharpness"](pixels, 0.3), expected)


def samples_of_several_sizes():
    sizes = [(48, 120), (70, 60), (30, 40), (400, 600)]
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
    source = [(image, image[0] // 64) for image in images]
    config = WIDE_DATA.model_copy(update={"match_tones": 0.5})
    samples = TrainSamples(Domains(source, images, []), config, "all")
    return [samples[index % len(sizes)] for index in range(12)]


def test_a_batch_of_several_sizes_is_rendered_as_each_sample_alone_and_left_unchanged():
    samples = samples_of_several_sizes()
    loaded = collate(samples)
    before = [x.clone() for x in tensors_in(loaded)]
    alone = [finish_batch(collate([sample]), WIDE_DATA) for sample in samples]
    batch = finish_batch(loaded, WIDE_DATA)
    assert_identical(batch, {key: torch.cat([x[key] for x in alone]) for key in batch})
    assert_identical(tensors_in(loaded), before)
    assert_identical(finish_batch(batch, WIDE_DATA), batch)  # floats pass through


@pytest.mark.parametrize("key", ["source_image", "weak_image", "strong_image", "whole_image"])
def test_the_networks_get_floats_from_0_to_1(key):
    images = finish_batch(collate(samples_of_several_sizes()), WIDE_DATA)[key]
    assert images.dtype == torch.float32
    assert 0 <= images.min() < images.max() <= 1


def test_workers_hand_over_uint8_of_at_most_twice_the_size_that_is_needed():
    sample = samples_of_several_sizes()[3]
    assert sample["source_pixels"].shape == (96, 144, 3)
    assert sample["source_label_pixels"].shape == (96, 144)
    assert {x.dtype for x in tensors_in(sample) if x.numel() > 9} == {torch.uint8}


@pytest.mark.cuda
def test_the_device_renders_the_views_that_the_cpu_does():
    samples = samples_of_several_sizes()
    for sample in samples:  # these would magnify the one level by which resizing may differ
        sample["strong_parameters"].colour_changes.clear()
    expected = finish_batch(collate(samples), WIDE_DATA)
    batch = finish_batch(map_tensors(torch.Tensor.cuda, collate(samples)), WIDE_DATA)
    batch = map_tensors(torch.Tensor.cpu, batch)
    # A pixel that lies exactly between two labels may get either.
    assert (batch.pop("source_labels") != expected.pop("source_labels")).float().mean() < 1e-3
    torch.testing.assert_close(batch, expected, atol=4 / 255, rtol=0)


@pytest.mark.standin
def test_rendering_never_makes_the_host_wait():
    from counting import counted

    samples = samples_of_several_sizes()
    for sample, name in zip(samples, views.COLOUR_CHANGES, strict=False):
        sample["strong_parameters"].colour_changes.append((name, 0.5))
    assert any(sample["tone_pixels"] is not None for sample in samples)
    loaded = map_tensors(torch.Tensor.cuda, collate(samples))
    with counted() as counts:
        finish_batch(loaded, WIDE_DATA)
    assert counts.launches and not counts.waits


def test_matched_tones_agree_with_scikit_images():
    image = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    reference = (torch.rand(3, 50, 80) ** 2 * torch.tensor([60, 120, 250])[:, None, None]).to(
        torch.uint8
    )
    expected = match_histograms(image.numpy(), reference.numpy(), channel_axis=0)
    assert (match_tones(image, reference).int() - torch.from_numpy(expected)).abs().max() <= 2
    assert torch.equal(match_tones(reference, reference), reference)
