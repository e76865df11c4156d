"""Adapt a segmentation network from a labelled source to an unlabelled target."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.names import composed
from amp_zoo.engine.support.optim import build_optimizer, move_average, schedule_factor
from amp_zoo.engine.task_types import Infer, Predictor, Progress, Samples
from amp_zoo.errors import UserError, first_few
from amp_zoo.tasks.domain_adaptation.batch_norm import averaging, batch_norms
from amp_zoo.tasks.domain_adaptation.config import AdaptationConfig
from amp_zoo.tasks.domain_adaptation.data import datasets, transfer
from amp_zoo.tasks.domain_adaptation.data.augment import ImageAugmentation
from amp_zoo.tasks.domain_adaptation.data.layouts import Domains
from amp_zoo.tasks.domain_adaptation.metrics import class_ious, confusion
from amp_zoo.tasks.domain_adaptation.model import Segmenter, build_model
from amp_zoo.tasks.domain_adaptation.own_parts import OwnSegmenter
from amp_zoo.tasks.domain_adaptation.predict import SegmentingPredictor, predict_classes
from amp_zoo.tasks.domain_adaptation.segmentation import predicted_classes, resize_map
from amp_zoo.tasks.domain_adaptation.smp_network import SmpSegmenter
from amp_zoo.tasks.domain_adaptation.stages import Batch, TrainedStages
from amp_zoo.tasks.domain_adaptation.visualise import label_colours, tensorboard_images

log = logging.getLogger(__name__)

_STAGE1_NEEDS = ("soft_labels", "prototypes")
_STATISTICS_BATCH = 4


class DomainAdaptation(TrainedStages):
    """Trains ProDA: adds the data, the order of the stages and the metrics to `TrainedStages`."""

    primary_metric = "miou"
    higher_is_better = True
    measures_on_device = True
    module_aliases = {  # noqa: RUF012
        "model.encoder": ["student.backbone", "student.net.backbone", "student.net.encoder"]
    }
    collate = staticmethod(datasets.collate)

    def __init__(self, config: AdaptationConfig) -> None:
        class_names = datasets.class_names(config.data)
        super().__init__(config, len(class_names))
        self.class_names = class_names
        self._augmentation = None
        if config.augment:
            self._augmentation = ImageAugmentation(config.augment, config.data.size)
        self.prepared: list[str] = []  # those of `_STAGE1_NEEDS` that are in place
        self.restart_origin: dict[str, str] = {}  # the `setting` that it follows, its `source`

    @functools.cached_property
    def data(self) -> Domains:
        return datasets.load_data(self.config.data, self.broken_file_log, self.data_record)

    # Training

    def stages(self) -> Mapping[str, float]:
        planned = self.config.stages
        if "stage1" in planned and "warmup" in planned:  # say so now, and not after the warm-up
            _require_preparation(planned)
        elif "stage1" in planned and not self.label_counts[1]:  # else a resumed run is past it
            _require_preparation([*planned, *self.prepared])
        sections = {name: self.config.trained_stage(name) for name in self.config.stages}
        return {name: section.share if section else 0 for name, section in sections.items()}

    def begin_stage(self, stage: str, infer: Infer) -> None:
        """Hand weights from one network to the next, and run the stages that take no steps."""
        match stage:
            case "warmup":
                self.prepared = []
                self.label_counts.zero_()
            case "batch_norm":
                self._estimate_statistics(infer)
            case "soft_labels":
                self.labeller.load_state_dict(self.student.state_dict())
                self.prepared = sorted({*self.prepared, stage})
            case "prototypes":
                self._initialise_prototypes(infer)
                self.prepared = sorted({*self.prepared, stage})
            case "stage1":
                _require_preparation(self.prepared)
                self.label_counts.zero_()
            case "distil1" | "distil2":
                self.labeller.load_state_dict(self.student.state_dict())
                self.prepared = []
                if stage == "distil1" and self.restart is not None:
                    self._update_restart()
                    self.student.restart_from(self.restart)
        if self.config.trained_stage(stage):
            balance, count = self.config.class_balance, len(self.class_names)
            weights = datasets.class_weights(self.data.source, count, balance, self.broken_file_log)
            self.class_weights.copy_(weights)

    def _estimate_statistics(self, infer: Infer) -> None:
        """Re-estimate the student's BatchNorm statistics on the target images (AdaBN)."""
        if not batch_norms(self.student):
            log.info("The network has no BatchNorm, so the batch_norm stage changes nothing.")
            return
        batches_before = itertools.count()

        def observe(batch: Batch) -> None:
            with averaging(self.student, next(batches_before)):
                self.student(batch["image"])

        targets = datasets.TargetSamples(self.data.target, self.config.data)
        size = _STATISTICS_BATCH
        # Other networks may normalise a pooled feature, as DeepLabV3 does. That takes two images.
        while (
            len(targets) > size
            and len(targets) % size == 1
            and not isinstance(self.student, Segmenter)
        ):
            size += 1
        # Shuffled, since neighbours in a video are too much alike.
        for _ in infer.over(targets, observe, size, shuffle=True):
            pass

    def _initialise_prototypes(self, infer: Infer) -> None:
        """Start the EMA teacher, and set each prototype to its class's mean target feature."""

        def class_means(batch: Batch) -> tuple[Tensor, Tensor]:
            return self.class_means(self.teacher(batch["image"]))

        self.teacher.load_state_dict(self.student.state_dict())
        sums = torch.zeros_like(self.prototypes.centres, dtype=torch.float32)
        counts = sums.new_zeros(len(self.class_names))
        targets = datasets.TargetSamples(self.data.target, self.config.data)
        for means, present in infer.over(targets, class_means):
            sums += means[0].where(present[0, :, None], 0)
            counts += present[0]
        self.prototypes.initialise(sums, counts)
        image_counts = zip(self.class_names, counts.tolist(), strict=True)
        if unseen := [name for name, count in image_counts if not count]:
            log.warning(
                "Never predicted in the target, so no prototype yet: %s.", first_few(unseen)
            )

    def train_data(self, stage: str) -> Samples:
        views: Literal["none", "weak", "all"] = "all"
        if stage == "warmup":
            views = "weak" if self.config.warmup.adversarial_weight else "none"
        return datasets.TrainSamples(self.data, self.config.data, views, self._augmentation)

    def after_transfer(self, batch: Mapping[str, Any]) -> Batch:
        return transfer.finish_batch(batch, self.config.data)

    def optimizers(self, stage: str) -> Mapping[str, Optimizer]:
        config, section = self.config, self.config.trained_stage(stage)
        assert section is not None
        rate = config.optimizer.lr * section.lr_factor
        trained, backbone = list(self.student.parameters()), set(self.student.backbone_parameters())
        if stage == "warmup" and not config.warmup.train_scale_and_shift:
            held = {x for norm in batch_norms(self.student) for x in norm.parameters()}
            trained = [x for x in trained if x not in held]
        groups = [
            {"params": [x for x in trained if x in backbone], "lr": rate},
            {
                "params": [x for x in trained if x not in backbone],
                "lr": rate * section.head_lr_factor,
            },
        ]
        groups = [group for group in groups if group["params"]]
        optimizers = {"student": build_optimizer(groups, config.optimizer)}
        if stage == "warmup" and config.warmup.adversarial_weight:
            optimizers["discriminator"] = torch.optim.Adam(
                self.discriminator.parameters(),
                config.warmup.discriminator_lr,
                (0.9, 0.99),
                fused=True,
            )
        return optimizers

    def learning_rate_factor(self, progress: Progress) -> float:
        return schedule_factor(self.config.schedule, progress)

    def after_step(self, progress: Progress) -> None:
        """Update the prototypes and the EMA teacher. A skipped step never gets here."""
        if progress.stage == "stage1":
            self.label_counts += self.from_all_ranks(self.step_label_counts).sum(0)
            self.step_label_counts.zero_()
            self.prototypes.apply_observed()
            move_average(self.teacher, self.student, self.config.stage1.teacher_momentum)

    # Evaluation and prediction

    def validation_data(self) -> Samples:
        return datasets.ValidationSamples(self.data.validation, self.config.data)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return class scores (N, K, h, w) of the `student`.

        When stage 1 is validated, also return those of the `raw` and the `rectified` pseudo-labels.
        """
        scores = {"student": self.student(batch["image"]).logits}
        if "target" in batch and len(self.prepared) == len(_STAGE1_NEEDS):
            scores["raw"] = self.labeller(batch["image"]).logits.log_softmax(1)
            distances = self.prototypes(self.teacher(batch["image"]).features)
            distances = resize_map(distances, scores["raw"].shape[-2:])
            scores["rectified"] = scores["raw"] - distances / self.config.stage1.temperature
        return scores

    def measure(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a confusion matrix (K, K) for each of the outputs."""
        target = batch["target"][0]
        return {
            name: confusion(predicted_classes(scores, target.shape), target, len(self.class_names))
            for name, scores in outputs.items()
        }

    def summarize(self, measurements: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
        """Return the IoUs over all validation pixels, and how the pseudo-labels fare.

        `raw_label_miou` and `rectified_label_miou` score them on the validation images.
        `rectified_labels` and `rectified_share` count those that rectification changed in training.
        """
        ious = {}
        for name in measurements[0]:
            matrices = [measurement[name] for measurement in measurements]
            ious[name] = class_ious(torch.stack(matrices).sum(0))
        student = ious.pop("student")
        metrics = {"miou": student.nanmean().item()}
        metrics |= {
            f"iou_{name}": x.item() for name, x in zip(self.class_names, student, strict=True)
        }
        metrics |= {f"{name}_label_miou": x.nanmean().item() for name, x in ious.items()}
        changed, total = self.label_counts.tolist()
        if total:
            metrics |= {"rectified_labels": changed, "rectified_share": changed / total}
            metrics["prototype_drift"] = self.prototypes.drift()
        return metrics

    def pictures(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        image = batch["image"][0]
        colours = {
            name: label_colours(predicted_classes(x, image.shape[1:]))
            for name, x in outputs.items()
        }
        target = resize_map(label_colours(batch["target"][0])[None], image.shape[1:])[0]
        return tensorboard_images(image, colours, target)

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        config, names = self.config.data, self.class_names
        return SegmentingPredictor(self, source, folder, config, names, infer).run()

    def predictor(self) -> Predictor:
        return Predictor(
            self.exported(),
            lambda images, infer: predict_classes(images[0], infer, self.config.data),
            inputs=["image"],
            outputs=["classes"],
            typical_size=self.config.data.size,
            white_level=self.config.data.white_level,
            class_names=self.class_names,
        )

    def exported(self) -> nn.Module:
        return self.student.net if isinstance(self.student, OwnSegmenter) else self.student

    # Starting and restoring

    def load_pretrained(self) -> Mapping[str, str]:
        self._update_restart()
        return {"backbone": self.student.load_pretrained(self.config.model, "weights")}

    def _update_restart(self) -> None:
        """Load `restart_weights`, unless the checkpoint already holds those very weights."""
        config = self.config.model
        if (
            self.restart is not None
            and self.restart_origin.get("setting") != config.restart_weights
        ):
            fresh = build_model(self.config, len(self.class_names))
            source = fresh.load_pretrained(config, "restart_weights")
            self.restart.load_state_dict(fresh.state_dict())
            self.restart_origin = {"setting": str(config.restart_weights), "source": source}

    def facts(self) -> dict[str, Any]:
        facts = self.student.normalise.facts() if isinstance(self.student, SmpSegmenter) else {}
        return {"class_names": self.class_names, "restart": self.restart_origin, **facts}

    def restore_facts(self, facts: Mapping[str, Any]) -> None:
        for network in self.children():  # the student, and its copies
            if isinstance(network, SmpSegmenter):
                network.normalise.restore_facts(facts)

    @classmethod
    def restore(cls, config: AdaptationConfig, facts: Mapping[str, Any]) -> Self:
        task = cls(config)
        task.restore_facts(facts)
        return task

    def get_extra_state(self) -> dict[str, Any]:
        return {"prepared": self.prepared, **self.facts()}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        if list(map(composed, state["class_names"])) != list(map(composed, self.class_names)):
            raise UserError(f"The checkpoint has other classes: {first_few(state['class_names'])}.")
        self.prepared, self.restart_origin = list(state["prepared"]), dict(state["restart"])


def _require_preparation(done: Sequence[str]) -> None:
    if missing := [stage for stage in _STAGE1_NEEDS if stage not in done]:
        raise UserError(f"stage1 needs {' and '.join(missing)} before it: extend task.stages.")
