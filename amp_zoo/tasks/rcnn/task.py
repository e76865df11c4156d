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
from amp_zoo.tasks.rcnn.data.skeleton import oks_sigmas
from amp_zoo.tasks.rcnn.metrics import Scored, average_precisions
from amp_zoo.tasks.rcnn.model import build_model, freeze_lower_stages
from amp_zoo.tasks.rcnn.own_parts import build_extra_losses
from amp_zoo.tasks.rcnn.predict import predict_detections, predict_files, trace_detections
from amp_zoo.tasks.rcnn.results import to_results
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
        self.config = config
        self._source = datasets.DataSource(config.data, self.head, classes)
        self.classes = classes or self._source.classes()
        self.sigmas = oks_sigmas(self.classes.keypoints, config.data.kpt_oks_sigmas)
        self.model = build_model(config.model, self.head, self.classes, config.network)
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
        return self._source.load_data(self.broken_file_log, self.data_record)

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
        samples = datasets.TrainSamples(self.data, self.head, self.config.data)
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
        return datasets.ValidationSamples(self.data.validation, self.config.data)

    def forward(self, batch: Batch) -> Outputs:
        """Return each image's `boxes`, `labels` and `scores`, and its `masks` or `keypoints`."""
        return self.model(batch["image"])

    def measure(self, batch: Batch, outputs: Outputs) -> Scored:
        """Return an image's ground truth and COCO results. AP needs all images at once."""
        target, size = batch["target"][0], batch["image"][0].shape[1:]
        return target, to_results(outputs[0], size, target.size, self.config.mask_pasting)

    def summarize(self, measurements: Sequence[Scored]) -> dict[str, float]:
        return average_precisions(measurements, self.head, len(self.classes.ids), self.sigmas)

    def pictures(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        target, results = self.measure(batch, outputs)
        image = resize(to_uint8(batch["image"][0]), target.size)
        sides = [
            overlay(image, confident(results, self.config.overlay_score), self.classes),
            overlay(image, ground_truth_as_results(target), self.classes),
        ]
        return {"found_and_true": shrink(torch.cat(sides, dim=2), 1600)}

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        return predict_files(
            *(source, folder, infer, self.model),
            *(self.config, self.head, self.classes, self.broken_file_log),
        )

    def predictor(self) -> Predictor:
        data = self.config.data
        of_head = ["masks"] if self.head == "mask" else ["keypoints", "keypoints_scores"]
        return Predictor(
            self.model,
            lambda images, infer: predict_detections(images[0], infer, self.model, self.config),
            inputs=["image"],
            outputs=["boxes", "labels", "scores", *of_head],
            typical_size=(data.test_short_side, data.test_short_side),
            white_level=data.white_level,
            class_names=["background", *self.classes.names],
            traceable=lambda images: trace_detections(images[0], self.model, self.config),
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
        return {"classes": dataclasses.asdict(self.classes), **sigmas}

    def restore_facts(self, facts: Mapping[str, Any]) -> None:
        """Keep the checkpoint's label for each class's name, however the data numbers it now."""
        trained = Classes(**facts["classes"]) if "classes" in facts else self.classes
        if trained == self.classes:
            return
        is_new_run = self.data_record.purpose == "start"
        try:
            ids = self._source.match(trained)
        except UserError as error:
            if not is_new_run or len(trained.ids) != len(self.classes.ids):
                raise
            log.warning("%s The checkpoint's heads are taken over in their order.", error)
            return
        log.warning("The data's categories are not the checkpoint's, and are matched by name.")
        if is_new_run and len(ids) == len(trained.ids):
            trained = dataclasses.replace(trained, ids=[ids[label] for label in sorted(ids)])
        if len(trained.ids) != len(self.classes.ids):
            self.model = build_model(self.config.model, self.head, trained, self.config.network)
        self.classes = trained

    @classmethod
    def restore(cls, config: RcnnConfig, facts: Mapping[str, Any]) -> Self:
        return cls(config, Classes(**facts["classes"]))


class MaskRcnn(Rcnn):
    """Predicts a box and an instance mask for each object."""

    head = "mask"


class KeypointRcnn(Rcnn):
    """Predicts a box and keypoints for each object."""

    head = "keypoint"
