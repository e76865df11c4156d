"""What each trained stage computes. Each part is back-propagated before the next begins."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.engine.task import Part, Progress
from amp_zoo.tasks.domain_adaptation.config import TrainedStageConfig
from amp_zoo.tasks.domain_adaptation.model import Segmentation, resize_map
from amp_zoo.tasks.domain_adaptation.statistics import View, normalising
from amp_zoo.tasks.domain_adaptation.views import IGNORED

if TYPE_CHECKING:
    from amp_zoo.tasks.domain_adaptation.task import DomainAdaptation

Batch = Mapping[str, Tensor]

_SOURCE, _TARGET = 0, 1  # what the discriminator should say


def warmup(task: "DomainAdaptation", batch: Batch, progress: Progress) -> Iterator[Part]:
    """Learn the source, and make the target's predictions pass for the source's."""
    config, judge = task.config.warmup, task.loss.least_squares
    source = _segment(task, batch["source"], config, "source").logits
    yield _source_part(task, source, batch, config)
    if not config.adversarial_weight or progress.fraction < config.adversarial_start:
        return
    size = _quarter(batch["weak"])
    target = resize_map(_segment(task, batch["weak"], config, "target").logits, size).softmax(1)
    disguise = config.adversarial_weight * judge(task.discriminator(target), _SOURCE)
    yield Part({"adversarial": disguise}, task.student.parameters())
    seen = {_SOURCE: resize_map(source.detach(), size).softmax(1), _TARGET: target.detach()}
    errors = [judge(task.discriminator(chances), domain) for domain, chances in seen.items()]
    yield Part({"discriminator": errors[0] + errors[1]}, task.discriminator.parameters())


def stage1(task: "DomainAdaptation", batch: Batch, progress: Progress) -> Iterator[Part]:
    """Self-train on soft labels that the prototypes rectify, and keep the two views consistent."""
    config, loss, size = task.config.stage1, task.loss, _quarter(batch["weak"])
    yield _source_part(
        task, _segment(task, batch["source"], config, "source").logits, batch, config
    )

    with torch.no_grad():
        soft_labels = task.labeller(batch["whole"]).logits.softmax(1)
        soft_labels, valid = task.carry(soft_labels, batch["weak_view"], size, "bilinear")
        distances = None
        if config.rectify or config.consistency_weight:
            seen = task.teacher(batch["whole"])
            means, present = task.class_means(seen)
            task.prototypes.observe(means, present, config.prototype_momentum)
            features, _ = task.carry(seen.features, batch["weak_view"], size, "bilinear")
            distances = task.prototypes(features)
        labels = task.rectifier(soft_labels, distances if config.rectify else None)
        labels = labels.where(valid, IGNORED)
        task.count_rectified(labels, soft_labels.argmax(1))

    logits = resize_map(_segment(task, batch["weak"], config, "target").logits, size)
    yield Part(
        {
            "target_ce": config.ce_weight * loss.cross_entropy(logits, labels, task.class_weights),
            "reverse_ce": config.reverse_ce_weight * loss.reverse_cross_entropy(logits, labels),
            "regulariser": config.regulariser_weight * loss.regulariser(logits, valid),
        }
    )
    if not (config.consistency_weight or config.strong_label_weight):
        return

    strong, terms = _segment(task, batch["strong"], config, "strong"), {}
    visible = _strong_validity(task, valid, batch)
    if distances is not None and config.consistency_weight:
        wanted, _ = task.carry(distances, batch["strong_view"], size, "nearest")
        found = task.prototypes(resize_map(strong.features, size))
        divergence = loss.divergence(
            -found / config.temperature, (-wanted / config.temperature).softmax(1), visible
        )
        terms["consistency"] = config.consistency_weight * divergence
    if config.strong_label_weight:
        labels = task.carry(labels, batch["strong_view"], size, "nearest").values
        error = loss.cross_entropy(
            resize_map(strong.logits, size), labels.where(visible, IGNORED), task.class_weights
        )
        terms["strong_ce"] = config.strong_label_weight * error
    yield Part(terms)


def distil(task: "DomainAdaptation", batch: Batch, progress: Progress) -> Iterator[Part]:
    """Learn, on the strong view, what the last stage's network says of the whole picture."""
    config, loss, size = task.config.distil, task.loss, _quarter(batch["weak"])
    yield _source_part(
        task, _segment(task, batch["source"], config, "source").logits, batch, config
    )

    with torch.no_grad():
        plain, mirrored = (
            task.labeller(x).logits for x in (batch["whole"], batch["whole"].flip(-1))
        )
        chances = (plain.softmax(1) + mirrored.softmax(1).flip(-1)) / 2
        chances, valid = task.carry(chances, batch["weak_view"], size, "bilinear")
        chances, _ = task.carry(chances, batch["strong_view"], size, "nearest")
        visible = _strong_validity(task, valid, batch)
        confidence, labels = chances.max(1)
        labels = labels.where(visible & (confidence > config.threshold), IGNORED)
        if config.statistics == "target":  # the strong view's colours would mislead them
            _segment(task, batch["weak"], config, "target")
    # Ends the autocast block. Older torch would reuse the weights that it cast without gradients.
    yield Part({})

    logits = resize_map(_segment(task, batch["strong"], config, "strong").logits, size)
    yield Part(
        {
            "distil_ce": config.ce_weight * loss.cross_entropy(logits, labels, task.class_weights),
            "distil_kl": config.kl_weight * loss.divergence(logits, chances, visible),
        }
    )


def _segment(
    task: "DomainAdaptation", images: Tensor, config: TrainedStageConfig, view: View
) -> Segmentation:
    with normalising(task.student, config.statistics, view):
        return task.student(images)


def _source_part(
    task: "DomainAdaptation", logits: Tensor, batch: Batch, config: TrainedStageConfig
) -> Part:
    logits = resize_map(logits, batch["labels"].shape[-2:])
    error = task.loss.cross_entropy(logits, batch["labels"], task.class_weights)
    return Part({"source": config.source_weight * error})


def _quarter(images: Tensor) -> tuple[int, int]:
    """The resolution of all target terms."""
    return images.shape[-2] // 4, images.shape[-1] // 4


def _strong_validity(task: "DomainAdaptation", weak_validity: Tensor, batch: Batch) -> Tensor:
    """Where the strong view shows the target's own pixels: no fill of either view, no cutout."""
    size = weak_validity.shape[-2:]
    marks = torch.where(weak_validity, 0, IGNORED)
    uncut = F.interpolate(batch["uncut"][:, None].to(torch.uint8), size, mode="nearest-exact")
    return task.carry(marks, batch["strong_view"], size, "nearest").valid & uncut[:, 0].bool()
