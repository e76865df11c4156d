import pytest
import torch

import amp_zoo
from amp_zoo.engine.task_types import Progress
from amp_zoo.tasks.optic_flow.config import SecondPassConfig
from amp_zoo.tasks.optic_flow.geometry import lands_in_frame, warp
from amp_zoo.tasks.optic_flow.networks.base import split_pairs
from amp_zoo.tasks.optic_flow.networks.layers import level_dropout
from amp_zoo.tasks.optic_flow.second_pass import CropDistance, SecondView, TransformDistance
from tests.helpers import build_task, refusal
from tests.tasks import device_checks as checks


def both_ways(u, v, size, count=1):
    vectors = torch.tensor([[u, v], [-u, -v]]).repeat_interleave(count, dim=0)
    return vectors.view(-1, 2, 1, 1).expand(-1, 2, *size)


def ramps(u, v, size, count):
    """Frames whose red and green are each point's coordinates. Bilinear sampling keeps those."""
    y, x = torch.meshgrid(*(torch.arange(float(side)) for side in size), indexing="ij")
    frames = [torch.stack([x - t * u + 20, y - t * v + 20, 0 * x]) / 200 for t in (0, 1)]
    return torch.stack(frames).expand(count, -1, -1, -1, -1).contiguous()


def test_the_target_is_the_flow_of_the_transformed_frames():
    size, config = (48, 64), SecondPassConfig(colour_jitter=0, between_frames=0.05)
    view = SecondView(config)(ramps(3, -2, size, 8), both_ways(3.0, -2.0, size, 8))
    first, second = split_pairs(view.frames, both_ways=True)
    error = 200 * (warp(second, view.target) - first).abs().amax(1, keepdim=True)
    is_scored = (view.is_known > 0.999) & (lands_in_frame(view.target) > 0)
    assert is_scored.float().mean() > 0.7
    assert error[is_scored].quantile(0.95) < 0.01  # pixels; the rest were sampled at an edge
    assert (view.target - both_ways(3.0, -2.0, size, 8)).abs().mean() > 1


def test_a_crop_enlarges_the_flow():
    size, config = (40, 80), SecondPassConfig(method="crop", margin=10)
    view = SecondView(config)(ramps(3, 1, size, 1), both_ways(3.0, 1.0, size))
    torch.testing.assert_close(view.target, both_ways(3 * 80 / 60, 1 * 40 / 20, size))
    corner = 200 * view.frames[0, 0, :2, 0, 0] - 20
    assert corner.tolist() == pytest.approx([9.5 + 0.75 / 2, 9.5 + 0.5 / 2], abs=1e-3)


def test_an_inconsistent_first_pass_teaches_nothing():
    flow = torch.full((2, 2, 32, 32), 2.0)  # both directions point the same way
    assert not SecondView(SecondPassConfig())(torch.rand(1, 2, 3, 32, 32), flow).is_known.any()


def test_the_distances_have_their_closed_forms():
    target, is_known = both_ways(1.0, 0.0, (4, 4)), torch.ones(2, 1, 4, 4)
    is_known[..., :2, :] = 0
    assert TransformDistance()(target + 2, target, is_known).item() == pytest.approx(2)
    assert CropDistance()(target + 2, target, is_known).item() == pytest.approx(2 / 2)
    assert CropDistance()(0 * target, target, is_known) == 0  # wrong, but consistent


def test_the_view_needs_fp32():
    view, frames = SecondView(SecondPassConfig()), torch.rand(1, 2, 3, 64, 800)
    flow = both_ways(0.5, 0.0, (64, 800))
    torch.manual_seed(0)
    expected = view(frames, flow).frames
    for kept, is_right in (([], False), ([""], True)):
        torch.manual_seed(0)
        with amp_zoo.autocast(view, torch.bfloat16, kept):
            error = (view(frames, flow.bfloat16()).frames - expected).abs().max()
        assert (error < 0.01) == is_right


@pytest.mark.parametrize("method", ["transform", "crop"])
def test_the_term_ramps_up_and_trains_the_network(method):
    keys = [f"method={method}", "weight=2", "start=0.5", "ramp=0.2"]
    task = build_task(*(f"task.second_pass.{x}" for x in keys), "task.model.name=shared_pyramid")
    batch = task.after_transfer(checks.training_batch(task, []))

    def term(step):
        torch.manual_seed(0)
        with amp_zoo.autocast(task, keep_fp32=task.keep_fp32 if step >= 5 else ["loss"]):
            return task.losses(batch, Progress(step, "train", step, 10)).get("second_pass")

    assert term(4) is None
    half_way, full = term(6), term(9)
    assert full.item() == pytest.approx(2 * half_way.item())
    full.backward()
    assert task.model.decoder.head.weight.grad.abs().sum() > 0


def test_a_margin_that_leaves_nothing_is_refused(capsys):
    keys = ["task.second_pass.method=crop", "task.second_pass.margin=32", "data.val_samples=1"]
    assert "task.second_pass.margin=32 leaves nothing" in refusal(capsys, *keys)


def test_level_dropout_skips_its_fraction_of_pairs_and_only_in_training():
    start, refined = torch.zeros(4000, 2, 2, 2), torch.ones(4000, 2, 2, 2)
    kept = level_dropout(start, refined, 0.1, training=True).flatten(1).mean(1)
    assert set(kept.tolist()) == {0, 1}
    assert kept.mean().item() == pytest.approx(0.9, abs=0.02)
    assert level_dropout(start, refined, 0.1, training=False) is refined


@pytest.mark.parametrize("network", ["pwc_lite", "shared_pyramid"])
def test_a_network_that_drops_all_its_levels_finds_no_flow(network):
    model = build_task(f"task.model.{network}.level_dropout=0.999999").model
    frames = torch.rand(1, 2, 3, 64, 64)
    for parameter in model.parameters():  # the heads start near zero
        torch.nn.init.normal_(parameter, std=0.05)
    assert model.train()(frames, False)[0].abs().max() == 0
    assert model.eval()(frames, False)[0].abs().max() > 0.01


@pytest.mark.parametrize("network", ["pwc_lite", "shared_pyramid"])
@pytest.mark.parametrize("upsampling", ["bilinear", "learned"])
def test_the_upsampling_key_decides_how_the_finest_flow_is_enlarged(network, upsampling):
    model = build_task(f"task.model.{network}.upsampling={upsampling}").model
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    full, quarter, *_ = model(torch.rand(1, 2, 3, 64, 64), False)
    bilinear = 4 * torch.nn.functional.interpolate(quarter, scale_factor=4, mode="bilinear")
    assert torch.allclose(full, bilinear, atol=1e-5) == (upsampling == "bilinear")
