"""`sintel` and `kitti` against ARFlow's published network, losses and data."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from amp_zoo.data.images import write_png
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.data.formats import write_flo
from tests.helpers import build_task

SINTEL = ["experiment=sintel", "data=samples"]


def published_weights():
    """Random tensors with the names and shapes of ARFlow's two-frame checkpoints."""
    shapes = {}
    for n, (a, b) in enumerate(itertools.pairwise([3, 16, 32, 64, 96, 128, 192])):
        shapes[f"feature_pyramid_extractor.convs.{n}.0"] = (b, a, 3, 3)
        shapes[f"feature_pyramid_extractor.convs.{n}.1"] = (b, b, 3, 3)
    for n, (a, b) in enumerate([(115, 128), (128, 128), (256, 96), (224, 64), (160, 32)]):
        shapes[f"flow_estimators.conv{n + 1}"] = (b, a, 3, 3)
    shapes["flow_estimators.predict_flow"] = (2, 96, 3, 3)
    for n, (a, b) in enumerate(itertools.pairwise([34, 128, 128, 128, 96, 64, 32, 2])):
        shapes[f"context_networks.convs.{n}"] = (b, a, 3, 3)
    for n, a in enumerate([192, 128, 96, 64, 32]):
        shapes[f"conv_1x1.{n}"] = (32, a, 1, 1)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.0.weight"] = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
        weights[f"{name}.0.bias"] = 0.1 * torch.randn(shape[0])
    return weights


def flow_by_the_paper(weights, frames):
    def conv(x, name, stride=1, dilation=1, slope=0.1):
        kernel, bias = weights[f"{name}.0.weight"], weights[f"{name}.0.bias"]
        padding = dilation * (kernel.shape[-1] // 2)
        return F.leaky_relu(F.conv2d(x, kernel, bias, stride, padding, dilation), slope)

    def enlarge(flow, factor):
        return factor * F.interpolate(flow, None, factor, "bilinear", align_corners=True)

    pyramid = [frames]
    for name in (f"feature_pyramid_extractor.convs.{n}" for n in range(6)):
        pyramid.append(conv(conv(pyramid[-1], f"{name}.0", stride=2), f"{name}.1"))
    flow = None
    for level, (first, second) in enumerate(x.chunk(2) for x in pyramid[:1:-1]):
        height, width = first.shape[2:]
        flow = torch.zeros(1, 2, height, width) if flow is None else enlarge(flow, 2)
        y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        grid = torch.stack([(x + flow[:, 0]) / (width - 1), (y + flow[:, 1]) / (height - 1)], -1)
        second = F.grid_sample(second, 2 * grid - 1, padding_mode="border", align_corners=True)
        shifts = F.unfold(second, 9, padding=4).view(1, -1, 81, height, width)
        costs = F.leaky_relu((first[:, :, None] * shifts).mean(1), 0.1)
        layers = [torch.cat([costs, conv(first, f"conv_1x1.{level}"), flow], 1)]
        for n in range(1, 6):
            inputs = layers[-2:] if n > 2 else layers[-1:]
            layers.append(conv(torch.cat(inputs, 1), f"flow_estimators.conv{n}"))
        flow = flow + conv(torch.cat(layers[-2:], 1), "flow_estimators.predict_flow", slope=1)
        context = torch.cat([layers[-1], flow], 1)
        for n, dilation in enumerate([1, 2, 4, 8, 16, 1]):
            context = conv(context, f"context_networks.convs.{n}", dilation=dilation)
        flow = flow + conv(context, "context_networks.convs.6", slope=1)
    return enlarge(flow, 4)


def test_a_published_checkpoint_loads_and_gives_the_papers_flow():
    weights, frames = published_weights(), torch.rand(2, 3, 128, 192)
    torch.save({"epoch": 7, "state_dict": weights}, "pwclite_ar.tar")
    task = build_task(*SINTEL, "task.model.pwc_lite.weights=pwclite_ar.tar").eval()
    assert task.load_pretrained() == {"pwc_lite": str(Path("pwclite_ar.tar").resolve())}
    with torch.no_grad():
        flow, expected = task({"image": frames[None]})["flow"], flow_by_the_paper(weights, frames)
    assert expected.abs().mean() > 1
    torch.testing.assert_close(flow, expected, atol=1e-3, rtol=1e-4)

    other = build_task(
        *SINTEL, "task.model.pwc_lite.weights=pwclite_ar.tar", "task.model.name=auto"
    )
    with pytest.raises(UserError, match=r"task\.model\.name=arflow"):
        other.load_pretrained()


def test_census_replaces_l1_and_ssim_and_is_the_mean_over_its_window():
    loss, zero = build_task(*SINTEL).loss, [torch.zeros(2, 2, 8, 8)]
    first, second = torch.zeros(2, 3, 8, 8), (torch.arange(8.0) % 2).expand(2, 3, 8, 8)
    early, late = (loss(zero, first, second, torch.tensor(True), x) for x in (False, True))
    assert set(early) == {"charbonnier", "ssim", "smoothness"}
    assert set(late) == {"census", "smoothness"}
    assert early["charbonnier"].item() == pytest.approx(0.15 * 0.5, rel=1e-4)
    # Six of each pixel's nine comparisons are with another stripe, and each has an error of 1.
    assert late["census"].item() == pytest.approx(6 / 9 / 1.1, rel=1e-4)


def write_kitti(numbers):
    """Each frame's grey level is its number, and 100 more for the right camera."""
    for (camera, offset), number in itertools.product([(2, 0), (3, 100)], numbers):
        frame = torch.full((3, 32, 40), offset + number, dtype=torch.uint8)
        write_png(Path(f"kitti/training/image_{camera}/000000_{number:02d}.png"), frame)
    write_flo(Path("kitti/training/flow_occ/000000_10.flo"), torch.ones(2, 32, 40))
    return build_task("experiment=kitti", "data.root=kitti", "data.crop=[32,40]")


def test_kitti_trains_on_both_cameras_without_the_scored_frames():
    task = write_kitti(range(21))
    train, validation = task.train_data("train"), task.validation_data()
    pairs = [sorted(train[n]["pixels"][:, 0, 0, 0].tolist()) for n in range(len(train))]
    starts = [*range(8), *range(13, 20)]
    assert pairs == [[offset + n, offset + n + 1] for offset in (0, 100) for n in starts]
    assert len(validation) == 1
    assert validation[0]["whole_pixels"][:, 0, 0, 0].tolist() == [10, 11]


def test_kitti_without_its_multi_view_frames_says_what_it_trains_on(caplog):
    assert len(write_kitti([10, 11]).train_data("train")) == 1
    assert "trains on the pairs that it scores" in caplog.text
