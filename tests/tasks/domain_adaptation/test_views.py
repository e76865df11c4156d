import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.exposure import match_histograms

from amp_zoo.tasks.domain_adaptation import views
from amp_zoo.tasks.domain_adaptation.datasets import TrainSamples, match_tones
from amp_zoo.tasks.domain_adaptation.layouts import Domains
from amp_zoo.tasks.domain_adaptation.views import IGNORED, carry, carry_labels
from tests.helpers import job

SIZE, CROP = (60, 100), (48, 72)
WIDE_DATA = job(
    "task=domain_adaptation", "data.size=[48,64]", "data.crop=[48,48]", "data.zoom=[1,2]"
).task_config.data


def blocks():
    """Labels in squares, and a picture whose grey tells each pixel's label."""
    labels = torch.randint(5, (3, 5)).repeat_interleave(20, 0).repeat_interleave(20, 1)
    return labels, (0.2 * labels + 0.05).expand(3, -1, -1)


def assert_aligned(picture, labels):
    """Wherever labels are given and not near an edge, each picture value belongs to one label."""
    lowest = -torch.max_pool2d(-labels[None].float(), 7, 1, 3)[0]
    inside = (torch.max_pool2d(labels[None].float(), 7, 1, 3)[0] == lowest) & (labels != IGNORED)
    inside[:3], inside[-3:], inside[:, :3], inside[:, -3:] = False, False, False, False
    for label in labels[inside].unique():
        values = picture[0][inside & (labels == label)]
        assert values.max() - values.min() < 0.03


@settings(max_examples=200)
@given(st.integers(0, 2**31), st.floats(0.6, 2))
def test_labels_stay_with_their_pixels_in_the_weak_and_the_strong_view(seed, zoom):
    torch.manual_seed(seed)
    labels, picture = blocks()
    weak_view = views.draw_weak_view(SIZE, CROP, (zoom, zoom))
    weak = views.render(picture, weak_view, CROP)
    weak_labels = carry_labels(labels[None], weak_view[None], CROP)
    assert_aligned(weak, weak_labels[0])
    assert (weak[0][weak_labels[0] == IGNORED] == 0.5).all()

    strong, strong_view, uncut = views.draw_strong_view(weak)
    assert_aligned(
        strong, carry_labels(weak_labels, strong_view[None], CROP)[0].where(uncut, IGNORED)
    )
    assert (~uncut).sum() == 16 * 16 and (strong[:, ~uncut] == 0.5).all()


@given(st.integers(0, 2**31), st.lists(st.sampled_from(sorted(views.MOVES)), max_size=2))
def test_a_coarse_map_lands_where_the_pixels_do(seed, moves):
    def coordinates(height, width):
        axes = [(torch.arange(side) + 0.5) / side for side in (height, width)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]

    torch.manual_seed(seed)
    view = views.draw_weak_view(SIZE, CROP, (1, 2))
    for move in moves:
        view = view @ views.MOVES[move](0.9, CROP[1] / CROP[0])
    pixels, _ = carry(coordinates(*SIZE), view[None], CROP)
    features, valid = carry(coordinates(15, 25), view[None], (12, 18))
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
def test_moves_have_their_size_in_pixels_on_a_wide_picture(move, expected):
    half_size = torch.tensor([100, 25, 1])
    moved = views.MOVES[move](1.0, 200 / 50) @ (torch.tensor([10, 10, 1]) / half_size) * half_size
    assert moved[:2].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", views.COLOUR_CHANGES)
def test_colour_changes_take_every_strength(name):
    pixels = torch.randint(40, 200, (3, 32, 32), dtype=torch.uint8)
    results = [views.COLOUR_CHANGES[name](pixels, tenths / 10) for tenths in range(1, 10)]
    assert all(x.shape == pixels.shape and x.dtype == torch.uint8 for x in results)
    assert torch.equal(results[4], pixels) == (name == "identity")


@given(st.integers(0, 2**31))
def test_a_training_samples_labels_and_views_are_those_of_its_very_pixels(seed):
    """The pictures hold their own coordinates, so a shift of one pixel would show."""
    rows, columns = torch.meshgrid(torch.arange(48), torch.arange(120), indexing="ij")
    picture = torch.stack([2 * columns, 5 * rows, rows]).to(torch.uint8)
    domains = Domains([(picture, columns)], [picture], [])
    torch.manual_seed(seed)
    sample = TrainSamples(domains, WIDE_DATA, "all")[0]
    assert (sample["labels"] != IGNORED).all()  # a wide picture fills the crop
    assert (255 * sample["source"][0] / 2 - sample["labels"]).abs().max() < 0.75
    carried = carry(picture[None] / 255, sample["weak_view"][None], (48, 48)).values[0]
    assert (carried - sample["weak"]).abs().max() < 1 / 255


def test_matched_tones_agree_with_scikit_images():
    image = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    model = (torch.rand(3, 50, 80) ** 2 * torch.tensor([60, 120, 250])[:, None, None]).to(
        torch.uint8
    )
    expected = match_histograms(image.numpy(), model.numpy(), channel_axis=0)
    assert (match_tones(image, model).int() - torch.from_numpy(expected)).abs().max() <= 2
    assert torch.equal(match_tones(model, model), model)
