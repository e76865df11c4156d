import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.metrics import structural_similarity

import amp_zoo
from amp_zoo.tasks.optic_flow.census import Census
from amp_zoo.tasks.optic_flow.config import SmoothnessConfig
from amp_zoo.tasks.optic_flow.losses import Charbonnier, Smoothness, Ssim
from tests.helpers import build_task


def smoothness(order=1, edge_sharpness=0, epsilon=1e-3, alpha=0.5):
    return Smoothness(SmoothnessConfig(weight=1, scales=[1], **locals()))


def flow_loss(*overrides):
    return build_task(*(f"task.loss.{x}" for x in overrides)).loss


def test_charbonnier_has_its_closed_form():
    actual = Charbonnier(epsilon=0.4, alpha=0.5)(
        torch.zeros(1, 3, 2, 2), torch.full((1, 3, 2, 2), 0.3)
    )
    torch.testing.assert_close(actual, torch.full((1, 1, 2, 2), 0.5))


@pytest.mark.parametrize(("radius", "sigma"), [(1, None), (5, 1.5)])
def test_ssim_equals_scikit_images(radius, sigma):
    image = torch.rand(1, 3, 24, 20)
    other = (image + 0.2 * torch.randn_like(image)).clamp(0, 1)
    window = {"gaussian_weights": True, "sigma": sigma} if sigma else {"win_size": 3}
    pair = image[0].numpy(), other[0].numpy()
    _, expected = structural_similarity(
        *pair, channel_axis=0, data_range=1, use_sample_covariance=False, full=True, **window
    )
    inner = np.s_[radius:-radius, radius:-radius]
    actual = 1 - Ssim(radius, sigma)(image, other)[0, 0]
    np.testing.assert_allclose(actual[inner], expected.mean(0)[inner], atol=1e-4)


@pytest.mark.parametrize("radius", [1, 3])
def test_census_and_its_gradient_equal_the_plain_formula(radius):
    def transform(image):
        grey = 255 * torch.einsum("nchw,c->nhw", image, image.new_tensor([0.299, 0.587, 0.114]))
        window = F.unfold(grey[:, None], 2 * radius + 1)
        difference = window - grey[:, radius:-radius, radius:-radius].flatten(1)[:, None]
        return difference / (0.81 + difference**2).sqrt()

    image = 0.02 * torch.rand(2, 3, 10, 12, dtype=torch.float64)  # where the soft sign has a slope
    warped = (0.02 * torch.rand_like(image)).requires_grad_()
    error = (transform(image) - transform(warped)) ** 2
    expected = ((error / (0.1 + error)).sum(1) + 0.01) ** 0.4
    actual = Census(radius)(image, warped)[..., radius:-radius, radius:-radius].flatten(1)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, warped, grad_output) for x in (actual, expected))
    )


@pytest.mark.parametrize("size", [(9, 11), (1, 2)])
@pytest.mark.parametrize("term", [Census(1), Census(3), Ssim(1, None), Ssim(1, 0.8)], ids=str)
def test_the_forms_for_a_compiler_give_the_same_values_and_gradients(term, size, monkeypatch):
    image, warped = 0.02 * torch.rand(2, 2, 3, *size, dtype=torch.float64)
    grad_output = torch.randn(2, 1, *size, dtype=torch.float64)

    def value_and_gradient():
        value = term.double()(image, warped.requires_grad_())
        return value, torch.autograd.grad(value, warped, grad_output)

    expected = value_and_gradient()
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(value_and_gradient(), expected)


def test_smoothness_of_a_ramp_and_a_parabola():
    x, image = torch.arange(8.0).expand(1, 2, 6, 8), torch.zeros(1, 3, 6, 8)
    assert smoothness(1)(3 * x, image).item() == pytest.approx((3 + 1e-3) / 2)
    assert smoothness(2)(3 * x, image).item() == pytest.approx(1e-3)
    assert smoothness(2)(x * x, image).item() == pytest.approx((2 + 1e-3) / 2)


@pytest.mark.parametrize("order", [1, 2])
def test_an_image_edge_excuses_a_jump_in_the_flow(order):
    jump = (torch.arange(8) >= 4).float().expand(1, 1, 6, 8)
    flow, image = jump.expand(-1, 2, -1, -1), 0.1 * jump.expand(-1, 3, -1, -1)
    plain, aware = (smoothness(order, x, epsilon=1e-9)(flow, image).item() for x in (0, 20))
    assert aware == pytest.approx(plain * math.exp(-20 * 0.1), rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "kept", "finite"),
    [(torch.float16, [], False), (torch.float16, ["*"], True), (torch.bfloat16, [], True)],
)
def test_motionnets_epsilon_gives_flat_flow_a_nan_gradient_in_fp16(dtype, kept, finite):
    term, flow = smoothness(epsilon=1e-7, alpha=0.3), torch.ones(1, 2, 4, 4, requires_grad=True)
    with amp_zoo.autocast(term, dtype, kept):
        loss = term(flow.to(dtype), torch.zeros(1, 3, 4, 4))
    loss.backward()
    assert loss.isfinite()
    assert flow.grad.isfinite().all() == finite


@pytest.mark.parametrize("occlusion", ["none", "forward_backward", "range_map"])
def test_each_photometric_term_is_least_at_the_true_flow(occlusion):
    scene = torch.rand(1, 3, 16, 34)
    frames = scene[..., 2:], scene[..., :-2]  # the content moves 2 px to the right
    weights = [f"{term}.weight=1" for term in ("charbonnier", "ssim", "census")]
    loss = flow_loss(*weights, f"occlusion.method={occlusion}")

    def terms(u):
        flow = torch.tensor([[u, 0.0], [-u, 0.0]]).view(2, 2, 1, 1).expand(2, 2, 16, 32)
        return loss([flow], torch.cat(frames), torch.cat(frames[::-1]), torch.tensor(True))

    for name in ("charbonnier", "ssim", "census"):
        assert all(terms(2)[name] < terms(u)[name] for u in (-2, 0, 1.8, 2.2))
    if occlusion != "none":  # the pixels without a match are left out, so only ε remains
        assert terms(2)["charbonnier"].item() == pytest.approx(1e-3, rel=1e-2)


def test_terms_are_weighted_by_term_and_by_scale():
    loss = flow_loss(
        *("scales=[2,3]", "charbonnier.weight=10", "ssim.weight=0", "census.weight=0"),
        *("smoothness.weight=4", "smoothness.scales=[0,0.5]", "occlusion.method=none"),
    )
    flows = [torch.zeros(1, 2, 8, 8), torch.zeros(1, 2, 2, 2)]
    terms = loss(flows, torch.zeros(1, 3, 8, 8), torch.full((1, 3, 8, 8), 0.5), torch.tensor(False))
    expected = {"charbonnier": 10 * (2 + 3) * 0.5, "smoothness": 4 * 0.5 * 1e-3}
    assert {name: x.item() for name, x in terms.items()} == pytest.approx(expected, rel=1e-4)
