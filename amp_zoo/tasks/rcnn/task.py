"""Detect objects, each with its mask or its keypoints."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.images import resize, shrink, to_uint8
from amp_zoo.engine.support.optim import build_optimizer, schedule_factor
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Infer, Losses, Predictor, Progress, Samples
from amp_zoo.errors import UserError
from amp_zoo.networks.imagenet import freeze_statistics
from amp_zoo.tasks.own_parts.augment import AugmentedSamples
from amp_zoo.tasks.own_parts.network import fp32_set_with
from amp_zoo.tasks.rcnn import pretrained
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.data import datasets, transfer
from amp_zoo.tasks.rcnn.data.augment import ObjectAugmentation
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head, Split
from amp_zoo.tasks.rcnn.data.skeleton import oks_sigmas, warn_if_no_standard_sigmas
from amp_zoo.tasks.rcnn.data.source import DataSource
from amp_zoo.tasks.rcnn.keypoints import confidences, keypoint_errors
from amp_zoo.tasks.rcnn.metrics import Scored, average_precisions
from amp_zoo.tasks.rcnn.model import build_model, freeze_lower_stages, set_sizes
from amp_zoo.tasks.rcnn.own_parts import build_extra_losses
from amp_zoo.tasks.rcnn.predict import predict_detections, predict_results, trace_detections
from amp_zoo.tasks.rcnn.predict_files import ObjectPredictor
from amp_zoo.tasks.rcnn.results import to_results
from amp_zoo.tasks.rcnn.sizes import Sizes, fit_sizes, given_sizes
from amp_zoo.tasks.rcnn.visualise import confident, ground_truth_as_results, overlay

log = logging.getLogger(__name__)

Batch = Mapping[str, list[Any]]
Outputs = list[dict[str, Tensor]]


class Rcnn(Task):
    """Trains torchvision's R-CNN with the `head` that a subclass names.

    `classes` are those of a checkpoint. Without them, the classes come from the data.
    """

    head: ClassVar[Head]
    higher_is_better = True
    network_inputs = ("image",)
    measures_on_device = True
    module_aliases = {"model.encoder": ["model.backbone.body"]}  # noqa: RUF012
    collate = staticmethod(datasets.collate)
    # Random weights need every layer trained and live BatchNorm. A resumed run must know which.
    backbone_is_trained: Tensor

    def __init__(self, config: RcnnConfig, classes: Classes | None = None) -> None:
        super().__init__()
        self.config, self.predicts_untrained = config, config.model.coco_classes
        if config.model.coco_classes:
            classes = classes or pretrained.coco_classes(self.head)
        self._source = DataSource(config.data, self.head, classes)
        self.classes = classes or self._source.classes()
        self.sigmas = oks_sigmas(self.classes.keypoints, config.data.kpt_oks_sigmas)
        self.model = build_model(config.model, self.head, self.classes, config.network)
        self._fit_to({})
        self._keeps_sizes = False  # whether they are a checkpoint's, whatever the data is now
        self.own_terms = build_extra_losses(config, self.model, self.head, self.classes)
        self.register_buffer("backbone_is_trained", torch.tensor(False))
        self._freezes_backbone = False  # the buffer's value, which the host need not wait for
        self.register_load_state_dict_post_hook(Rcnn._read_backbone_flag)
        # What lies between these networks depends on the data, and stays uncompiled.
        self.compiled_methods = [
            f"{name}.dynamic_forward"
            for name, module in self.named_modules()
            if hasattr(module, "dynamic_forward")
        ]
        self.primary_metric = f"{self.head}_ap"
        kept = config.keep_fp32
        if config.network:
            kept = fp32_set_with(self.model.backbone.body, "model.backbone.body", kept)
        self.keep_fp32 = (*kept, *self.own_terms.fp32_set)

    @functools.cached_property
    def data(self) -> Split:
        split = self._source.load_data(self.broken_file_log, self.data_record)
        if not self._keeps_sizes and (boxes := split.train.boxes()):
            given = self._fitted | given_sizes(self.config)
            fitted = self._fitted | fit_sizes(boxes, self.head, given)
            if self.config.data.name == "deeplabcut":  # its videos tend to show as many
                fitted["max_tracks"] = boxes.most_in_an_image
            self._fit_to(fitted)
        if self.config.data.kpt_oks_sigmas is None:
            warn_if_no_standard_sigmas(self.classes.keypoints)
        return split

    def _fit_to(self, fitted: Mapping[str, Any]) -> None:
        """Take these values for the fields of `Sizes` that the config leaves open."""
        self._fitted, self.sizes = dict(fitted), Sizes.of(self.config, fitted)
        set_sizes(self.model, self.sizes)

    # Training

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep a pretrained backbone's BatchNorm statistics frozen."""
        super().train(mode)
        if self._freezes_backbone:
            freeze_statistics(self.model.backbone.body)
        return self

    def train_data(self, stage: str) -> Samples:
        return self._train_samples

    @functools.cached_property
    def _train_samples(self) -> Samples:
        samples = datasets.TrainSamples(self.data, self.head, self.config.data, self.sizes)
        if not self.config.augment:
            return samples
        return AugmentedSamples(samples, ObjectAugmentation(samples, self.config.augment))

    def after_transfer(self, batch: Batch) -> Batch:
        return transfer.finish_batch(batch)

    def optimizers(self, stage: str) -> Mapping[str, Optimizer]:
        if self._freezes_backbone:
            freeze_lower_stages(self.model.backbone.body, self.config.model.trainable_stages)
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return {"model": build_optimizer(trained, self.config.optimizer)}

    def learning_rate_factor(self, progress: Progress) -> float:
        return schedule_factor(self.config.schedule, progress)

    def losses(self, batch: Batch, progress: Progress) -> Losses:
        """Return two losses of the RPN, two of the box head, `head`'s, and any of the user's."""
        if "dropped_objects" in batch:
            self.log("dropped_objects", sum(batch["dropped_objects"]))
        if not self.own_terms:
            return self._built_in_losses(batch)
        features = []  # torchvision's model does not return them
        with self.model.backbone.register_forward_hook(lambda _, __, x: features.append(x)):
            losses = self._built_in_losses(batch)
        return losses | self.own_terms(features[0], batch["target"])

    def _built_in_losses(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.model(batch["image"], batch["target"])
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}

    # Evaluation and prediction

    def validation_data(self) -> Samples:
        return datasets.ValidationSamples(self.data.validation, self.sizes)

    def forward(self, batch: Batch) -> Outputs:
        """Return each image's `boxes`, `labels` and `scores`, and its `masks` or `keypoints`."""
        return self.model(batch["image"])

    def measure(self, batch: Batch, outputs: Outputs) -> Scored:
        """Return an image's ground truth and COCO results. AP needs all images at once."""
        target, size = batch["target"][0], batch["image"][0].shape[1:]
        return target, to_results(outputs[0], size, target.size, self.config.mask_pasting)

    def summarize(self, measurements: Sequence[Scored]) -> dict[str, float]:
        return average_precisions(measurements, self.head, self.classes, self.sigmas)

    def pictures(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        target, results = self.measure(batch, outputs)
        image = resize(to_uint8(batch["image"][0]), target.size)
        sides = [
            overlay(image, confident(results, self.config.overlay_score), self.classes),
            overlay(image, ground_truth_as_results(target), self.classes),
        ]
        return {"found_and_true": shrink(torch.cat(sides, dim=2), 1600)}

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        config = self.config
        detect = functools.partial(
            predict_results, infer=infer, model=self.model, config=config, sizes=self.sizes
        )
        of_model = self.head, self.classes, self.sizes.max_tracks
        return ObjectPredictor(self, source, folder, config, *of_model, detect).run()

    def predictor(self) -> Predictor:
        config, sizes = self.config, self.sizes
        of_head = ["masks"] if self.head == "mask" else ["keypoints", "keypoints_scores"]
        return Predictor(
            self.model,
            lambda images, infer: predict_detections(images[0], infer, self.model, config, sizes),
            inputs=["image"],
            outputs=["boxes", "labels", "scores", *of_head],
            typical_size=(sizes.test_short_side, sizes.test_short_side),
            white_level=config.data.white_level,
            class_names=["background", *self.classes.names],
            traceable=lambda images: trace_detections(images[0], self.model, config, sizes),
            keypoint_names=self.classes.keypoints,
        )

    def exported(self) -> nn.Module:
        return self.model

    # Starting and restoring

    def load_pretrained(self) -> Mapping[str, str]:
        sources, is_trained = pretrained.load_pretrained(
            self.model, self.config.model, self.head, self.classes, bool(self.config.network)
        )
        self.backbone_is_trained.fill_(is_trained)
        self._freezes_backbone = is_trained
        return sources

    def _read_backbone_flag(self, incompatible_keys: object) -> None:
        self._freezes_backbone = bool(self.backbone_is_trained)

    def facts(self) -> dict[str, Any]:
        sigmas = {"kpt_oks_sigmas": self.sigmas} if self.sigmas else {}
        sizes = {"sizes": self._fitted} if self._fitted else {}
        return {"classes": dataclasses.asdict(self.classes), **sigmas, **sizes}

    def restore_facts(self, facts: Mapping[str, Any]) -> None:
        """Resume with the same classes and sizes. A new run keeps only the trained anchors."""
        is_new_run = self.data_record.purpose == "start"
        if "classes" in facts and (trained := Classes(**facts["classes"])) != self.classes:
            self._set_classes(self._matched_classes(trained, is_new_run))
        fitted = facts.get("sizes", {})
        if is_new_run and not self.config.model.anchor_sizes:
            fitted = {"anchor_sizes": fitted.get("anchor_sizes", list(Sizes.anchor_sizes))}
        elif is_new_run:
            fitted = {}
        self._fit_to(fitted)
        self._keeps_sizes = not is_new_run

    def _matched_classes(self, trained: Classes, is_new_run: bool) -> Classes:
        """Keep the checkpoint's label for each class's name, however the data numbers it now."""
        listed = self._source.listed_classes()
        try:
            ids = self._source.match(trained)
        except UserError as error:
            alike = [x for x in (self.classes, listed) if len(x.ids) == len(trained.ids)]
            if not (is_new_run and alike):
                raise
            log.warning("%s The checkpoint's heads are taken over in their order.", error)
            self._source.match(alike[0])
            return alike[0]
        if trained != listed:  # else it is older, and also has the classes with no annotation
            log.warning("The data's categories are not the checkpoint's, and are matched by name.")
        if is_new_run and len(ids) == len(trained.ids):
            return dataclasses.replace(trained, ids=[ids[label] for label in sorted(ids)])
        return trained

    def _set_classes(self, classes: Classes) -> None:
        before, self.classes, config = self.classes, classes, self.config
        if len(classes.ids) != len(before.ids) or len(classes.keypoints) != len(before.keypoints):
            self.model = build_model(config.model, self.head, classes, config.network)
        if classes.keypoints != before.keypoints:
            self.sigmas = oks_sigmas(classes.keypoints, config.data.kpt_oks_sigmas)

    @classmethod
    def restore(cls, config: RcnnConfig, facts: Mapping[str, Any]) -> Self:
        task = cls(config, Classes(**facts["classes"]))
        task._fit_to(facts.get("sizes", {}))
        task._keeps_sizes = True
        return task


class MaskRcnn(Rcnn):
    """Predicts a box and an instance mask for each object."""

    head = "mask"


class KeypointRcnn(Rcnn):
    """Predicts a box and keypoints for each object."""

    head = "keypoint"

    def forward(self, batch: Batch) -> Outputs:
        """Also return each keypoint's `keypoints_confidence`, from 0 to 1."""
        heatmaps = []  # torchvision's model does not return them
        predictor = self.model.roi_heads.keypoint_predictor
        with predictor.register_forward_hook(lambda _, __, x: heatmaps.append(x)):
            outputs = super().forward(batch)
        each = confidences(heatmaps[0]).split([len(x["boxes"]) for x in outputs])
        return [x | {"keypoints_confidence": sure} for x, sure in zip(outputs, each, strict=True)]

    def summarize(self, measurements: Sequence[Scored]) -> dict[str, float]:
        errors = keypoint_errors(measurements, self.classes.keypoints)
        return super().summarize(measurements) | errors
