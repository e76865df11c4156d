"""Each stage's terms against the formulas, written out for views that are a flip and a shift."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp_zoo.engine.task_types import Progress
from amp_zoo.tasks.domain_adaptation.segmentation import Segmentation
from tests.helpers import build_task

CLASSES = 6


class Stub(nn.Module):
    """Each output pixel depends on its own 4×4 patch, and differently when that is mirrored."""

    def __init__(self):
        super().__init__()
        self.features, self.classifier = nn.Conv2d(3, 64, 4, stride=4), nn.Conv2d(64, CLASSES, 1)

    def forward(self, images):
        features = self.features(images)
        return Segmentation(features, 8 * self.classifier(features))


@pytest.fixture
def task():
    weights = [
        "stage1.strong_label_weight=2",
        "warmup.adversarial_start=0",
        "stage1.temperature=0.5",
    ]
    task = build_task("task=domain_adaptation", *(f"task.{x}" for x in weights))
    task.student, task.teacher, task.labeller = Stub(), Stub(), Stub()
    task.prototypes.initialise(0.5 * torch.randn(CLASSES, 64), torch.ones(CLASSES))
    return task


@pytest.fixture
def batch():
    """The weak view mirrors the whole. The strong view looks two cells to the right of the weak."""
    uncut = torch.ones(2, 32, 32, dtype=torch.bool)
    uncut[:, :8, :8] = False
    return {
        **{
            f"{name}_image": torch.randn(2, 3, 32, 32)
            for name in ("source", "whole", "weak", "strong")
        },
        "source_labels": torch.randint(CLASSES, (2, 32, 32)),
        "weak_view": torch.diag(torch.tensor([-1.0, 1, 1])).repeat(2, 1, 1),
        "strong_view": torch.tensor([[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]).repeat(2, 1, 1),
        "uncut": uncut,
    }


def on_strong(weak_map):
    return weak_map.roll(-2, dims=-1)


def visible():
    mask = torch.ones(2, 8, 8, dtype=torch.bool)
    mask[:, :, -2:] = mask[:, :2, :2] = False
    return mask


def divergence(target, logits):
    return (target * (target.log() - logits.log_softmax(1))).sum(1)[visible()].mean() / CLASSES


def assert_terms(task, batch, stage, expected):
    logits = F.interpolate(task.student(batch["source_image"]).logits, (32, 32), mode="bilinear")
    expected = {"source": F.cross_entropy(logits, batch["source_labels"]), **expected}
    parts = task.losses(batch, Progress(0, stage, 0, 9))
    actual = {name: loss for part in parts for name, loss in part.losses.items()}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_warmup(task, batch):
    source, target = (
        task.discriminator(task.student(batch[name]).logits.softmax(1))
        for name in ("source_image", "weak_image")
    )
    expected = {
        "adversarial": 0.01 * target.square().mean(),
        "discriminator": source.square().mean() + (target - 1).square().mean(),
    }
    assert_terms(task, batch, "warmup", expected)


def test_stage1(task, batch):
    def nearness(features):
        return -(features[:, None] - task.prototypes.centres[..., None, None]).norm(dim=2) / 0.5

    soft = task.labeller(batch["whole_image"]).logits.softmax(1).flip(-1)
    weights = nearness(task.teacher(batch["whole_image"]).features.flip(-1)).softmax(1)
    labels = (weights * soft).argmax(1)
    weak, strong = task.student(batch["weak_image"]).logits, task.student(batch["strong_image"])
    strong_errors = F.cross_entropy(strong.logits, on_strong(labels), reduction="none")
    expected = {
        "target_ce": 0.1 * F.cross_entropy(weak, labels),
        "reverse_ce": -math.log(1e-4) * (1 - weak.softmax(1).gather(1, labels[:, None])).mean(),
        "regulariser": -0.1 * weak.log_softmax(1).mean(),
        "consistency": 10 * divergence(on_strong(weights), nearness(strong.features)),
        "strong_ce": 2 * strong_errors[visible()].mean(),
    }
    assert_terms(task, batch, "stage1", expected)
    assert task.step_label_counts.tolist() == [(labels != soft.argmax(1)).sum(), 128]
    assert task.step_label_counts[0] > 0


def test_distillation(task, batch):
    plain, mirrored = (
        task.labeller(x).logits.softmax(1)
        for x in (batch["whole_image"], batch["whole_image"].flip(-1))
    )
    target = on_strong(((plain + mirrored.flip(-1)) / 2).flip(-1))
    logits = task.student(batch["strong_image"]).logits
    confident = visible() & (target.amax(1) > task.config.distil.threshold)
    assert 0 < confident.sum() < visible().sum()
    expected = {
        "distil_ce": F.cross_entropy(logits, target.argmax(1), reduction="none")[confident].mean(),
        "distil_kl": divergence(target, logits),
    }
    assert_terms(task, batch, "distil1", expected)


@pytest.mark.parametrize(
    ("stage", "terms"), [("stage1", {"target_ce", "strong_ce"}), ("distil1", {"distil_ce"})]
)
def test_class_weights_can_be_kept_from_the_pseudo_labels(task, batch, stage, terms):
    def losses():
        parts = task.losses(batch, Progress(0, stage, 0, 9))
        return {name: loss for part in parts for name, loss in part.losses.items()}

    plain = losses()
    task.class_weights.copy_(torch.arange(1.0, CLASSES + 1) ** 2)
    for is_balanced, expected in [(True, {"source", *terms}), (False, {"source"})]:
        task.config = task.config.model_copy(update={"balance_pseudo_labels": is_balanced})
        assert {name for name, x in losses().items() if not x.isclose(plain[name])} == expected
