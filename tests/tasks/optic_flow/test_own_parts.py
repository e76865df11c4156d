import sys
from pathlib import Path

import pytest
import torch

import amp_zoo
from amp_zoo.data.images import write_png
from amp_zoo.engine.support.seeding import seed_generators
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError
from tests.helpers import build_task, read_metrics, refusal, run
from tests.tasks import device_checks as checks

SOURCE = """
import torch
from torch import nn


class Net(nn.Module):
    keep_fp32 = ["head"]

    def __init__(self, width=4, output="list"):
        super().__init__()
        self.body, self.head = nn.Conv2d(6, width, 4, 4), nn.Conv2d(width, 2, 1)
        self.output = output

    def forward(self, first, second):
        flow = self.head(self.body(torch.cat([first, second], dim=1)))
        coarse = nn.functional.avg_pool2d(flow, 2) / 2
        return {
            "list": [flow, coarse],
            "list_to_train": [flow, coarse] if self.training else flow,
            "iterations": [flow, flow, flow, flow],
            "ones": 0 * flow + 1,
            "coarse_first": [coarse, flow],
            "channels_last": flow.permute(0, 2, 3, 1),
            "dict": {"flow": flow},
        }[self.output]


class Large(Net):
    smallest_side = 120

    def forward(self, first, second):
        assert min(first.shape[2:]) >= 120
        return super().forward(first, second)


def in_numpy(flow, first, second):
    return torch.tensor(flow.detach().numpy().mean())


def speed(flow, first, second):
    assert (flow.dtype, flow.shape[2:]) == (torch.float32, first.shape[2:])
    return flow.abs().mean()
"""
NET = "+task.network._target_=my_flow.Net"
BRIEF = ["trainer.steps=2", "trainer.batch_size=2", "data.val_samples=1"]


@pytest.fixture(autouse=True)
def my_flow(tmp_path, monkeypatch):
    (tmp_path / "my_flow.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_flow", None)


def test_a_users_network_and_term_train_and_load_only_with_trust(capsys):
    term = "+task.extra_losses.speed._target_=my_flow.speed"
    summary = run(NET, "+task.network.width=6", term, *BRIEF, "precision.initial_scale=64")
    assert summary["weights_sha256"] != summary["initial_weights_sha256"]
    assert any("loss/speed" in row for row in read_metrics(summary["folder"]))
    assert "my_flow.Net" in refusal(capsys, "mode=evaluate", f"checkpoint={summary['folder']}")
    model = amp_zoo.load(summary["folder"], trust_code=True)
    assert model.network.body.out_channels == 6
    assert model.predict(*torch.rand(2, 3, 21, 50)).shape == (2, 21, 50)


def test_the_fp32_set_has_the_losses_and_the_networks_own():
    assert build_task(NET).keep_fp32 == ["loss", "model.net.head"]


def test_a_flow_counts_in_pixels_of_its_own_size():
    task = build_task(NET, "+task.network.output=ones")
    flow = task({"image": torch.rand(1, 2, 3, 48, 64)})["flow"]
    # 48 rows are enlarged to 64, of which the flow has a quarter.
    torch.testing.assert_close(flow.mean((0, 2, 3)), torch.tensor([4.0, 3.0]))


@pytest.mark.parametrize("output", ["coarse_first", "channels_last", "dict"])
def test_a_broken_contract_is_stated(output):
    with pytest.raises(UserError, match=r"task.network: .*\(N, 2, h, w\).*finest first.*returned"):
        build_task(NET, f"+task.network.output={output}")


def test_an_extra_term_gets_its_weight():
    term = ["_target_=my_flow.speed", "loss_weight=0.5"]
    task = build_task(
        NET, "+task.network.output=ones", *(f"+task.extra_losses.speed.{x}" for x in term)
    )
    batch = task.after_transfer(checks.training_batch(task, []))
    assert task.losses(batch, Progress(0, "train", 0, 1))["speed"].item() == pytest.approx(2.0)


@pytest.mark.parametrize("data", [[], ["data=video", "data.root=clip", "data.crop=[32,32]"]])
def test_all_frames_of_a_sample_get_the_same_augmentation(data):
    for number in range(3):
        write_png(Path(f"clip/{number}.png"), torch.rand(3, 40, 48))

    def frames(*overrides):
        task = build_task(*data, "data.colour_jitter=0", *overrides)
        samples = task.train_data("train")
        seed_generators(0, "sample")
        return checks.finished(task, samples[0])["frames"]

    flip = ["_target_=torchvision.transforms.v2.RandomVerticalFlip", "p=1"]
    flipped = frames(*(f"+task.augment.{x}" for x in flip))
    torch.testing.assert_close(flipped, frames().flip(-2))


@pytest.mark.parametrize(
    ("output", "scales"), [("list_to_train", [1, 0.25]), ("iterations", [1, 0.8, 0.64, 0.512])]
)
def test_the_flows_of_train_mode_all_get_a_loss(output, scales, caplog):
    task = build_task(NET, f"+task.network.output={output}")
    assert list(task.loss.scales) == pytest.approx(scales)
    task.load_pretrained()
    assert ("reverse the list" in caplog.text) == (output == "iterations")


def test_small_frames_are_enlarged_for_a_network_that_asks():
    task = build_task("+task.network._target_=my_flow.Large")
    assert task({"image": torch.rand(1, 2, 3, 40, 50)})["flow"].shape == (1, 2, 40, 50)


def test_a_term_without_a_gradient_is_warned_of_once(caplog):
    terms = [f"+task.extra_losses.{x}._target_=my_flow.{x}" for x in ("in_numpy", "speed")]
    task = build_task(NET, *terms)
    batch = task.after_transfer(checks.training_batch(task, []))
    for _ in range(2):
        task.losses(batch, Progress(0, "train", 0, 1))
    assert [x for x in caplog.messages if "no gradient" in x] == [
        "task.extra_losses.in_numpy has no gradient in this step, so it trains nothing."
    ]


def test_a_v1_transform_is_told_its_successor():
    task = build_task("+task.augment._target_=torchvision.transforms.RandomHorizontalFlip")
    with pytest.raises(UserError, match=r"transforms\.v2\.RandomHorizontalFlip"):
        task.train_data("train")
