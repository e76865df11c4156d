"""Compute the losses of one step in each of ProDA's trained stages."""

import copy
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Losses, Part, Parts, Progress
from amp_zoo.tasks.domain_adaptation.batch_norm import normalising
from amp_zoo.tasks.domain_adaptation.config import AdaptationConfig
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED, Warp, quarter_size
from amp_zoo.tasks.domain_adaptation.losses import Terms
from amp_zoo.tasks.domain_adaptation.model import build_discriminator, build_model
from amp_zoo.tasks.domain_adaptation.own_parts import OwnSegmenter, build_extra_losses
from amp_zoo.tasks.domain_adaptation.prototypes import ClassMeans, Prototypes, Rectifier
from amp_zoo.tasks.domain_adaptation.segmentation import SegmentationNetwork, resize_map
from amp_zoo.tasks.own_parts.network import fp32_set_with

Batch = Mapping[str, Tensor]

_SOURCE, _TARGET = 0, 1  # the discriminator's labels for the two domains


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
    """Holds the networks, and computes a step of the warm-up, of stage 1 and of distillation.

    `student` is trained. `teacher` is its exponential moving average (EMA), the paper's momentum
    encoder. `labeller` is a frozen earlier student: it recomputes the fixed soft labels at each
    step, so that none need be stored.

    A step has several parts, and each is back-propagated before the next begins. Each part is a
    method that compiles to one graph. The `_step` generators around them do what a graph should
    not: they read the progress, and switch BatchNorm's mode.
    """

    network_inputs = ("image", "source_image", "weak_image", "strong_image", "whole_image")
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
    step_label_counts: Tensor  # likewise, for this rank's part of the step

    def __init__(self, config: AdaptationConfig, class_count: int) -> None:
        super().__init__()
        self.config = config
        self.student = build_model(config, class_count)
        self.teacher, self.labeller = (self._frozen_student() for _ in range(2))
        # Loaded at the start and kept, so that resuming from a checkpoint downloads nothing.
        self.restart = self._frozen_student() if config.model.restart_weights else None
        self.discriminator = build_discriminator(config.model, class_count)
        self.prototypes = Prototypes(class_count, self.student.width)
        self.class_means = ClassMeans()
        self.carry = Warp()  # carries a map from one view into another
        self.loss = Terms()
        self.own_terms = build_extra_losses(config, class_count)
        self.keep_fp32 = (*config.keep_fp32, *self.own_terms.fp32_set)
        if isinstance(self.student, OwnSegmenter):  # "*" is the student and each of its copies
            self.keep_fp32 = fp32_set_with(self.student.net, "*.net", self.keep_fp32)
        self.rectifier = Rectifier(config.stage1.temperature, config.stage1.threshold)
        self.register_buffer("class_weights", torch.ones(class_count))
        self.register_buffer("label_counts", torch.zeros(2, dtype=torch.int64))
        self.register_buffer("step_label_counts", self.label_counts.clone(), persistent=False)

    def _frozen_student(self) -> SegmentationNetwork:
        return copy.deepcopy(self.student).requires_grad_(False).eval()

    @property
    def _target_weights(self) -> Tensor | None:
        """The class weights of each cross-entropy with pseudo-labels."""
        return self.class_weights if self.config.balance_pseudo_labels else None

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
        """Return the source's cross-entropy with any extra terms, and the detached logits."""
        logits = self.student(batch["source_image"]).logits
        labels = batch["source_labels"]
        resized = resize_map(logits, labels.shape[-2:])
        loss = self.loss.cross_entropy(resized, labels, self.class_weights)
        return {"source": weight * loss, **self.own_terms(resized, labels)}, logits.detach()

    # Warm-up

    def _warmup_step(self, batch: Batch, progress: Progress) -> Parts:
        """Train on the source, and align the target's predictions with it adversarially."""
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
        """Return the student's loss for fooling the discriminator, and its probabilities."""
        images, is_light = batch["weak_image"], self.config.model.discriminator == "light"
        size = quarter_size(images) if is_light else images.shape[-2:]
        probabilities = resize_map(self.student(images).logits, size).softmax(1)
        loss = self.loss.least_squares(self.discriminator(probabilities), _SOURCE)
        return {"adversarial": self.config.warmup.adversarial_weight * loss}, probabilities.detach()

    def discriminator_loss(self, source_logits: Tensor, target_probabilities: Tensor) -> Losses:
        """Return the discriminator's loss for telling the two domains' predictions apart."""
        size = target_probabilities.shape[-2:]
        source_probabilities = resize_map(source_logits, size).softmax(1)
        on_source = self.loss.least_squares(self.discriminator(source_probabilities), _SOURCE)
        on_target = self.loss.least_squares(self.discriminator(target_probabilities), _TARGET)
        return {"discriminator": on_source + on_target}

    # Stage 1

    def _stage1_step(self, batch: Batch) -> Parts:
        """Self-train with prototypical pseudo-label denoising and target structure learning."""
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
        """Denoise the labeller's soft labels, and record the prototypes' update."""
        config, size = self.config.stage1, quarter_size(batch["weak_image"])
        soft_labels = self.labeller(batch["whole_image"]).logits.softmax(1)
        soft_labels, valid = self.carry(soft_labels, batch["weak_view"], size, "bilinear")
        distances = None
        if config.rectify or config.consistency_weight:
            teacher_output = self.teacher(batch["whole_image"])
            means, present = self.class_means(teacher_output)
            self.prototypes.observe(means, present, config.prototype_momentum)
            features, _ = self.carry(teacher_output.features, batch["weak_view"], size, "bilinear")
            distances = self.prototypes(features)
        labels = self.rectifier(soft_labels, distances if config.rectify else None)
        labels = labels.where(valid, IGNORED)
        self.count_rectified(labels, soft_labels.argmax(1))
        return PseudoLabels(labels, valid, distances)

    def count_rectified(self, labels: Tensor, raw: Tensor) -> None:
        """Count the pseudo-labels that differ from the `raw` ones, and all valid ones."""
        valid = labels != IGNORED
        self.step_label_counts.add_(torch.stack([(valid & (labels != raw)).sum(), valid.sum()]))

    def weak_losses(self, batch: Batch, pseudo: PseudoLabels) -> Losses:
        """Return the symmetric cross-entropy with the pseudo-labels, and the regulariser."""
        config, loss = self.config.stage1, self.loss
        logits = resize_map(
            self.student(batch["weak_image"]).logits, quarter_size(batch["weak_image"])
        )
        cross_entropy = loss.cross_entropy(logits, pseudo.labels, self._target_weights)
        reverse = loss.reverse_cross_entropy(logits, pseudo.labels)
        return {
            "target_ce": config.ce_weight * cross_entropy,
            "reverse_ce": config.reverse_ce_weight * reverse,
            "regulariser": config.regulariser_weight * loss.regulariser(logits, pseudo.valid),
        }

    def strong_losses(self, batch: Batch, pseudo: PseudoLabels) -> Losses:
        """Return the losses that make the strong view agree with the weak one.

        `consistency` is the paper's structure learning: the KL divergence between the two views'
        soft assignments to the prototypes.
        """
        config, size = self.config.stage1, quarter_size(batch["weak_image"])
        terms = {}
        strong = self.student(batch["strong_image"])
        visible = self._visible_in_strong_view(pseudo.valid, batch)
        if pseudo.distances is not None and config.consistency_weight:
            target, _ = self.carry(pseudo.distances, batch["strong_view"], size, "nearest")
            prediction = self.prototypes(resize_map(strong.features, size))
            logits = -prediction / config.temperature
            assignments = (-target / config.temperature).softmax(1)
            divergence = self.loss.divergence(logits, assignments, visible)
            terms["consistency"] = config.consistency_weight * divergence
        if config.strong_label_weight:
            labels = self.carry(pseudo.labels, batch["strong_view"], size, "nearest").values
            cross_entropy = self.loss.cross_entropy(
                resize_map(strong.logits, size),
                labels.where(visible, IGNORED),
                self._target_weights,
            )
            terms["strong_ce"] = config.strong_label_weight * cross_entropy
        return terms

    # Distillation

    def _distillation_step(self, batch: Batch) -> Parts:
        """Distil the last stage's network, on the whole image, into the student's strong view."""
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
        """Return the labeller's flip-averaged prediction, warped into the strong view."""
        config, size = self.config.distil, quarter_size(batch["weak_image"])
        plain = self.labeller(batch["whole_image"]).logits.softmax(1)
        mirrored = self.labeller(batch["whole_image"].flip(-1)).logits.softmax(1)
        probabilities = (plain + mirrored.flip(-1)) / 2
        probabilities, valid = self.carry(probabilities, batch["weak_view"], size, "bilinear")
        probabilities, _ = self.carry(probabilities, batch["strong_view"], size, "nearest")
        visible = self._visible_in_strong_view(valid, batch)
        confidence, labels = probabilities.max(1)
        labels = labels.where(visible & (confidence > config.threshold), IGNORED)
        if config.statistics == "target":
            # Only for BatchNorm's statistics, which the strong view's colours would mislead.
            self.student(batch["weak_image"])
        return DistillationTargets(labels, visible, probabilities)

    def distillation_losses(self, batch: Batch, targets: DistillationTargets) -> Losses:
        """Return the cross-entropy with the confident labels, and the KL divergence."""
        config = self.config.distil
        logits = resize_map(
            self.student(batch["strong_image"]).logits, quarter_size(batch["weak_image"])
        )
        cross_entropy = self.loss.cross_entropy(logits, targets.labels, self._target_weights)
        divergence = self.loss.divergence(logits, targets.probabilities, targets.visible)
        return {
            "distil_ce": config.ce_weight * cross_entropy,
            "distil_kl": config.kl_weight * divergence,
        }

    def _visible_in_strong_view(self, weak_validity: Tensor, batch: Batch) -> Tensor:
        """Return where the strong view shows the image, and not padding or cutout: (N, h, w)."""
        size = weak_validity.shape[-2:]
        marks = torch.where(weak_validity, 0, IGNORED)
        uncut = F.interpolate(batch["uncut"][:, None].to(torch.uint8), size, mode="nearest-exact")
        return self.carry(marks, batch["strong_view"], size, "nearest").valid & uncut[:, 0].bool()
