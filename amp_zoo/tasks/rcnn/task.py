"""Detect objects, each with its mask or its keypoints."""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.files import output_names
from amp_zoo.data.images import (
    find_images,
    named_images,
    read_image,
    resize,
    shrink,
    to_uint8,
    write_output,
    write_png,
)
from amp_zoo.engine.optim import build_optimizer, schedule_factor
from amp_zoo.engine.task import Infer, Losses, Progress, Samples, Task
from amp_zoo.networks.imagenet import freeze_statistics
from amp_zoo.tasks.rcnn import datasets, pretrained
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.layouts import find_listed, read_as_labelled
from amp_zoo.tasks.rcnn.metrics import Scored, average_precisions
from amp_zoo.tasks.rcnn.model import build_model, freeze_lower_stages
from amp_zoo.tasks.rcnn.pictures import overlay, truth_as_results
from amp_zoo.tasks.rcnn.results import to_results
from amp_zoo.tasks.rcnn.scenes import Classes, Head, Split
from amp_zoo.tasks.rcnn.skeleton import oks_sigmas

log = logging.getLogger(__name__)

Batch = Mapping[str, list[Any]]
Outputs = list[dict[str, Tensor]]


class Rcnn(Task):
    head: ClassVar[Head]
    higher_is_better = True
    network_inputs = ("image",)
    measures_on_device = True
    collate = staticmethod(datasets.collate)
    # Random weights need every layer trained and live BatchNorm. A resumed run must know which.
    backbone_is_trained: Tensor

    def __init__(self, config: RcnnConfig, classes: Classes | None = None) -> None:
        super().__init__()
        self.config, self._source = config, datasets.DataSource(config.data, self.head, classes)
        self.classes = classes or self._source.classes()
        self.sigmas = oks_sigmas(self.classes.keypoints, config.data.kpt_oks_sigmas)
        self.model = build_model(config.model, self.head, self.classes)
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
        self.keep_fp32 = config.keep_fp32

    @functools.cached_property
    def data(self) -> Split:
        return self._source.find_split(self.broken_files)

    def facts(self) -> dict[str, Any]:
        sigmas = {"kpt_oks_sigmas": self.sigmas} if self.sigmas else {}
        return {"classes": dataclasses.asdict(self.classes), **sigmas}

    @classmethod
    def restore(cls, config: RcnnConfig, facts: Mapping[str, Any]) -> Self:
        return cls(config, Classes(**facts["classes"]))

    def load_pretrained(self) -> Mapping[str, str]:
        sources, is_trained = pretrained.load_pretrained(
            self.model, self.config.model, self.head, self.classes
        )
        self.backbone_is_trained.fill_(is_trained)
        self._freezes_backbone = is_trained
        return sources

    def _read_backbone_flag(self, incompatible_keys: object) -> None:
        self._freezes_backbone = bool(self.backbone_is_trained)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._freezes_backbone:
            freeze_statistics(self.model.backbone.body)
        return self

    def train_data(self, stage: str) -> Samples:
        return self._train_samples

    @functools.cached_property
    def _train_samples(self) -> Samples:
        return datasets.TrainSamples(self.data, self.head, self.config.data)

    def validation_data(self) -> Samples:
        return datasets.ValidationSamples(self.data.validation, self.config.data)

    def after_transfer(self, batch: Batch) -> Batch:
        return datasets.finish_batch(batch)

    def optimizers(self, stage: str) -> Mapping[str, Optimizer]:
        if self._freezes_backbone:
            freeze_lower_stages(self.model.backbone.body, self.config.model.trainable_stages)
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return {"model": build_optimizer(trained, self.config.optimizer)}

    def learning_rate_factor(self, progress: Progress) -> float:
        return schedule_factor(self.config.schedule, progress)

    def losses(self, batch: Batch, progress: Progress) -> Losses:
        losses = self.model(batch["image"], batch["target"])
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}

    def forward(self, batch: Batch) -> Outputs:
        return self.model(batch["image"])

    def measure(self, batch: Batch, outputs: Outputs) -> Scored:
        truth = batch["truth"][0]
        return truth, to_results(outputs[0], batch["image"][0].shape[1:], truth.size)

    def summarize(self, measurements: Sequence[Scored]) -> dict[str, float]:
        return average_precisions(measurements, self.head, len(self.classes.ids), self.sigmas)

    def pictures(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        truth, results = self.measure(batch, outputs)
        image = resize(to_uint8(batch["image"][0]), truth.size)
        sides = self._overlay(image, results), overlay(image, truth_as_results(truth), self.classes)
        return {"found_and_true": shrink(torch.cat(sides, dim=2), 1600)}

    def exported(self) -> nn.Module:
        return self.model

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        data, everything, count = self.config.data, [], 0
        names = output_names(find_images(source, "input", self.broken_files), source)
        listed = find_listed(data, self.head, self.classes, list(names))
        image_ids = _ids_from_names(names) | {file: entry.id for file, (entry, _) in listed.items()}
        if len(set(image_ids.values())) < len(names):
            log.warning("Some pictures share an image_id. Tell their results apart by file_name.")

        def read(file: Path) -> Tensor:
            return read_as_labelled(file, listed[file][0]) if file in listed else read_image(file)

        for file, name, image in named_images(source, self.broken_files, read):
            own_ids = listed[file][1] if file in listed else {}
            category_ids = dict(enumerate(self.classes.ids, 1)) | own_ids
            seen = datasets.network_image(image, data.test_short_side, data.max_side)
            results = to_results(infer({"image": [seen]})[0], seen.shape[1:], image.shape[1:])
            write_png(folder / f"{name}.png", self._overlay(image, results))
            origin = {"image_id": image_ids[file], "file_name": f"{name.as_posix()}{file.suffix}"}
            everything += [
                origin | x | {"category_id": category_ids[x["category_id"]]} for x in results
            ]
            count += 1
        write_output(folder / "results.json", json.dumps(everything, allow_nan=False).encode())
        return count

    def _overlay(self, image: Tensor, results: list[dict[str, Any]]) -> Tensor:
        sure = [result for result in results if result["score"] >= self.config.overlay_score]
        return overlay(image, sure, self.classes)


class MaskRcnn(Rcnn):
    head = "mask"


class KeypointRcnn(Rcnn):
    head = "keypoint"


def _ids_from_names(names: Mapping[Path, Path]) -> dict[Path, int | str]:
    """COCO's files are named by their ids. Any other file is known by its name."""
    numbers = {file: int(str(name)) for file, name in names.items() if str(name).isdecimal()}
    if len(set(numbers.values())) == len(names):
        return dict(numbers)
    return {file: name.as_posix() for file, name in names.items()}
