"""ProDA's networks, and what each trained stage computes with them."""

import copy
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.engine.task import Losses, Part, Parts, Progress, Task
from amp_zoo.tasks.domain_adaptation.config import AdaptationConfig
from amp_zoo.tasks.domain_adaptation.losses import Terms
from amp_zoo.tasks.domain_adaptation.model import Segmenter, build_discriminator, resize_map
from amp_zoo.tasks.domain_adaptation.prototypes import ClassMeans, Prototypes, Rectifier
from amp_zoo.tasks.domain_adaptation.statistics import normalising
from amp_zoo.tasks.domain_adaptation.views import IGNORED, Carry

Batch = Mapping[str, Tensor]

_SOURCE, _TARGET = 0, 1  # what the discriminator should say


class PseudoLabels(NamedTuple):
    """What stage 1 trains on, in the weak view at ¼ resolution."""

    labels: Tensor  # (N, h, w)
    valid: Tensor  # bool (N, h, w)
    distances: Tensor | None  # (N, K, h, w), of the teacher's features to the prototypes


class DistillationTargets(NamedTuple):
    """What distillation trains on, in the strong view at ¼ resolution."""

    labels: Tensor  # (N, h, w)
    visible: Tensor  # bool (N, h, w)
    probabilities: Tensor  # (N, K, h, w)


class TrainedStages(Task):
    """Holds the networks, and computes a step of each trained stage.

    `student` learns. `teacher` is its moving average. `labeller` is a frozen earlier student, from
    which fixed soft labels are recomputed, so that none need be stored.

    A step has several parts, and each is back-propagated before the next begins. Each part is a
    method that compiles to one graph. So the `_step` generators around them do what a graph should
    not: they read the progress, and switch BatchNorm's mode.
    """

    network_inputs = ("source", "weak", "strong", "whole")
    compiled_methods = (
        "source_loss",
        "adversarial_loss",
        "discriminator_loss",
        "pseudo_labels",
        "weak_losses",
        "strong_losses",
        "distillation_targets",
        "distillation_losses",
    )
    static_shapes = True
    class_weights: Tensor
    label_counts: Tensor  # the pseudo-labels that rectification changed, and all that were made
    step_label_counts: Tensor  # likewise, for this rank's share of the step

    def __init__(self, config: AdaptationConfig, class_count: int) -> None:
        super().__init__()
        self.config, self.keep_fp32 = config, config.keep_fp32
        self.student = Segmenter(config.model.name, class_count)
        self.teacher, self.labeller = (self._frozen_student() for _ in range(2))
        # Loaded at the start and kept, so that a checkpoint never needs the network.
        self.restart = self._frozen_student() if config.model.restart_weights else None
        self.discriminator = build_discriminator(class_count, config.model.discriminator_width)
        self.prototypes = Prototypes(class_count, self.student.head.width)
        self.class_means, self.carry, self.loss = ClassMeans(), Carry(), Terms()
        self.rectifier = Rectifier(config.stage1.temperature, config.stage1.threshold)
        self.register_buffer("class_weights", torch.ones(class_count))
        self.register_buffer("label_counts", torch.zeros(2, dtype=torch.int64))
        self.register_buffer("step_label_counts", self.label_counts.clone(), persistent=False)

    def _frozen_student(self) -> Segmenter:
        return copy.deepcopy(self.student).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        self.labeller.eval()
        return self

    def losses(self, batch: Batch, progress: Progress) -> Parts:
        if progress.stage == "warmup":
            return self._warmup_step(batch, progress)
        if progress.stage == "stage1":
            return self._stage1_step(batch)
        return self._distillation_step(batch)

    def source_loss(self, batch: Batch, weight: float) -> tuple[Losses, Tensor]:
        """Cross-entropy with the source's labels. Also return the logits, detached."""
        logits, labels = self.student(batch["source"]).logits, batch["labels"]
        resized = resize_map(logits, labels.shape[-2:])
        loss = self.loss.cross_entropy(resized, labels, self.class_weights)
        return {"source": weight * loss}, logits.detach()

    # Warm-up

    def _warmup_step(self, batch: Batch, progress: Progress) -> Parts:
        """Learn the source, and make the target's predictions pass for the source's."""
        config = self.config.warmup
        with normalising(self.student, config.statistics, "source"):
            losses, source_logits = self.source_loss(batch, config.source_weight)
        yield Part(losses)
        if not config.adversarial_weight or progress.fraction < config.adversarial_start:
            return

        with normalising(self.student, config.statistics, "target"):
            losses, target_probabilities = self.adversarial_loss(batch)
        yield Part(losses, self.student.parameters())

        losses = self.discriminator_loss(source_logits, target_probabilities)
        yield Part(losses, self.discriminator.parameters())

    def adversarial_loss(self, batch: Batch) -> tuple[Losses, Tensor]:
        """How far the target's predictions are from passing for the source's. Also return them."""
        logits = resize_map(self.student(batch["weak"]).logits, _quarter(batch["weak"]))
        probabilities = logits.softmax(1)
        loss = self.loss.least_squares(self.discriminator(probabilities), _SOURCE)
        return {"adversarial": self.config.warmup.adversarial_weight * loss}, probabilities.detach()

    def discriminator_loss(self, source_logits: Tensor, target_probabilities: Tensor) -> Losses:
        """How badly the discriminator tells the two domains' predictions apart."""
        size = target_probabilities.shape[-2:]
        source_probabilities = resize_map(source_logits, size).softmax(1)
        on_source = self.loss.least_squares(self.discriminator(source_probabilities), _SOURCE)
        on_target = self.loss.least_squares(self.discriminator(target_probabilities), _TARGET)
        return {"discriminator": on_source + on_target}

    # Stage 1

    def _stage1_step(self, batch: Batch) -> Parts:
        """Self-train on soft labels that the prototypes rectify, and keep the views consistent."""
        config = self.config.stage1
        with normalising(self.student, config.statistics, "source"):
            losses, _ = self.source_loss(batch, config.source_weight)
        yield Part(losses)

        with torch.no_grad():
            pseudo = self.pseudo_labels(batch)
        with normalising(self.student, config.statistics, "target"):
            losses = self.weak_losses(batch, pseudo)
        yield Part(losses)

        if config.consistency_weight or config.strong_label_weight:
            with normalising(self.student, config.statistics, "strong"):
                losses = self.strong_losses(batch, pseudo)
            yield Part(losses)

    def pseudo_labels(self, batch: Batch) -> PseudoLabels:
        """Rectify the labeller's soft labels, and note how the prototypes should move."""
        config, size = self.config.stage1, _quarter(batch["weak"])
        soft_labels = self.labeller(batch["whole"]).logits.softmax(1)
        soft_labels, valid = self.carry(soft_labels, batch["weak_view"], size, "bilinear")
        distances = None
        if config.rectify or config.consistency_weight:
            seen = self.teacher(batch["whole"])
            means, present = self.class_means(seen)
            self.prototypes.observe(means, present, config.prototype_momentum)
            features, _ = self.carry(seen.features, batch["weak_view"], size, "bilinear")
            distances = self.prototypes(features)
        labels = self.rectifier(soft_labels, distances if config.rectify else None)
        labels = labels.where(valid, IGNORED)
        self.count_rectified(labels, soft_labels.argmax(1))
        return PseudoLabels(labels, valid, distances)

    def count_rectified(self, labels: Tensor, raw: Tensor) -> None:
        made = labels != IGNORED
        self.step_label_counts.add_(torch.stack([(made & (labels != raw)).sum(), made.sum()]))

    def weak_losses(self, batch: Batch, pseudo: PseudoLabels) -> Losses:
        """Symmetric cross-entropy with the pseudo-labels, and the regulariser."""
        config, loss = self.config.stage1, self.loss
        logits = resize_map(self.student(batch["weak"]).logits, _quarter(batch["weak"]))
        cross_entropy = loss.cross_entropy(logits, pseudo.labels, self.class_weights)
        reverse = loss.reverse_cross_entropy(logits, pseudo.labels)
        return {
            "target_ce": config.ce_weight * cross_entropy,
            "reverse_ce": config.reverse_ce_weight * reverse,
            "regulariser": config.regulariser_weight * loss.regulariser(logits, pseudo.valid),
        }

    def strong_losses(self, batch: Batch, pseudo: PseudoLabels) -> Losses:
        """Make the strong view agree with the weak one, in its distances and in its labels."""
        config, size, terms = self.config.stage1, _quarter(batch["weak"]), {}
        strong = self.student(batch["strong"])
        visible = self._visible_in_strong_view(pseudo.valid, batch)
        if pseudo.distances is not None and config.consistency_weight:
            target, _ = self.carry(pseudo.distances, batch["strong_view"], size, "nearest")
            prediction = self.prototypes(resize_map(strong.features, size))
            divergence = self.loss.divergence(
                -prediction / config.temperature, (-target / config.temperature).softmax(1), visible
            )
            terms["consistency"] = config.consistency_weight * divergence
        if config.strong_label_weight:
            labels = self.carry(pseudo.labels, batch["strong_view"], size, "nearest").values
            cross_entropy = self.loss.cross_entropy(
                resize_map(strong.logits, size), labels.where(visible, IGNORED), self.class_weights
            )
            terms["strong_ce"] = config.strong_label_weight * cross_entropy
        return terms

    # Distillation

    def _distillation_step(self, batch: Batch) -> Parts:
        """Learn, on the strong view, what the last stage's network says of the whole image."""
        config = self.config.distil
        with normalising(self.student, config.statistics, "source"):
            losses, _ = self.source_loss(batch, config.source_weight)
        yield Part(losses)

        with torch.no_grad(), normalising(self.student, config.statistics, "target"):
            targets = self.distillation_targets(batch)

        with normalising(self.student, config.statistics, "strong"):
            losses = self.distillation_losses(batch, targets)
        yield Part(losses)

    def distillation_targets(self, batch: Batch) -> DistillationTargets:
        """Carry the labeller's flip-averaged prediction to the strong view."""
        config, size = self.config.distil, _quarter(batch["weak"])
        plain = self.labeller(batch["whole"]).logits.softmax(1)
        mirrored = self.labeller(batch["whole"].flip(-1)).logits.softmax(1)
        probabilities = (plain + mirrored.flip(-1)) / 2
        probabilities, valid = self.carry(probabilities, batch["weak_view"], size, "bilinear")
        probabilities, _ = self.carry(probabilities, batch["strong_view"], size, "nearest")
        visible = self._visible_in_strong_view(valid, batch)
        confidence, labels = probabilities.max(1)
        labels = labels.where(visible & (confidence > config.threshold), IGNORED)
        if config.statistics == "target":
            # Only for BatchNorm's statistics, which the strong view's colours would mislead.
            self.student(batch["weak"])
        return DistillationTargets(labels, visible, probabilities)

    def distillation_losses(self, batch: Batch, targets: DistillationTargets) -> Losses:
        """Cross-entropy with the confident labels, and KL divergence from the probabilities."""
        config = self.config.distil
        logits = resize_map(self.student(batch["strong"]).logits, _quarter(batch["weak"]))
        cross_entropy = self.loss.cross_entropy(logits, targets.labels, self.class_weights)
        divergence = self.loss.divergence(logits, targets.probabilities, targets.visible)
        return {
            "distil_ce": config.ce_weight * cross_entropy,
            "distil_kl": config.kl_weight * divergence,
        }

    def _visible_in_strong_view(self, weak_validity: Tensor, batch: Batch) -> Tensor:
        """Where the strong view shows the target's own pixels: no view's fill, and no cutout."""
        size = weak_validity.shape[-2:]
        marks = torch.where(weak_validity, 0, IGNORED)
        uncut = F.interpolate(batch["uncut"][:, None].to(torch.uint8), size, mode="nearest-exact")
        return self.carry(marks, batch["strong_view"], size, "nearest").valid & uncut[:, 0].bool()


def _quarter(images: Tensor) -> tuple[int, int]:
    """The resolution of all target terms."""
    return images.shape[-2] // 4, images.shape[-1] // 4
