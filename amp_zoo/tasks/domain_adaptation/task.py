"""Adapt a segmentation network from a labelled source to an unlabelled target."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.images import named_images, to_float, write_png
from amp_zoo.engine.optim import build_optimizer, move_average, schedule_factor
from amp_zoo.engine.task import Infer, Progress, Samples
from amp_zoo.errors import UserError, first_few
from amp_zoo.tasks.domain_adaptation import datasets
from amp_zoo.tasks.domain_adaptation.config import AdaptationConfig
from amp_zoo.tasks.domain_adaptation.layouts import Domains
from amp_zoo.tasks.domain_adaptation.metrics import class_ious, confusion
from amp_zoo.tasks.domain_adaptation.model import Segmenter, resize_map
from amp_zoo.tasks.domain_adaptation.pictures import label_colours, overlay, write_labels
from amp_zoo.tasks.domain_adaptation.stages import Batch, TrainedStages
from amp_zoo.tasks.domain_adaptation.statistics import averaging

log = logging.getLogger(__name__)

_STAGE1_NEEDS = ("soft_labels", "prototypes")
_STATISTICS_BATCH = 4


class DomainAdaptation(TrainedStages):
    """ProDA. Adds the data, the order of the stages and the scores to `TrainedStages`."""

    primary_metric = "miou"
    higher_is_better = True
    measures_on_device = True
    collate = staticmethod(datasets.collate)

    def __init__(self, config: AdaptationConfig) -> None:
        class_names = datasets.class_names(config.data)
        super().__init__(config, len(class_names))
        self.class_names = class_names
        self.prepared: list[str] = []  # those of `_STAGE1_NEEDS` that are in place
        self.restart_origin: dict[str, str] = {}  # the `setting` that it follows, its `source`

    def get_extra_state(self) -> dict[str, Any]:
        return {"prepared": self.prepared, **self.facts()}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        if state["class_names"] != self.class_names:
            raise UserError(f"The checkpoint has other classes: {first_few(state['class_names'])}.")
        self.prepared, self.restart_origin = list(state["prepared"]), dict(state["restart"])

    def facts(self) -> dict[str, Any]:
        return {"class_names": self.class_names, "restart": self.restart_origin}

    @functools.cached_property
    def data(self) -> Domains:
        return datasets.load_domains(self.config.data, self.broken_files)

    def load_pretrained(self) -> Mapping[str, str]:
        self._update_restart()
        return {"backbone": self.student.load_pretrained(self.config.model, "weights")}

    def _update_restart(self) -> None:
        """Load the weights that the config names, unless a checkpoint has brought just those."""
        config = self.config.model
        if (
            self.restart is not None
            and self.restart_origin.get("setting") != config.restart_weights
        ):
            fresh = Segmenter(config.name, len(self.class_names))
            source = fresh.load_pretrained(config, "restart_weights")
            self.restart.load_state_dict(fresh.state_dict())
            self.restart_origin = {"setting": str(config.restart_weights), "source": source}

    # Stages

    def stages(self) -> Mapping[str, float]:
        planned = self.config.stages
        if "stage1" in planned and "warmup" in planned:  # say so now, and not after the warm-up
            _require_preparation(planned)
        elif "stage1" in planned and not self.label_counts[1]:  # else a resumed run is past it
            _require_preparation([*planned, *self.prepared])
        sections = {name: self.config.trained_stage(name) for name in self.config.stages}
        return {name: section.share if section else 0 for name, section in sections.items()}

    def begin_stage(self, stage: str, infer: Infer) -> None:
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
                    self.student.load_state_dict(self.restart.state_dict())
                    self.student.uses_extra_norm = True
        if self.config.trained_stage(stage):
            balance, count = self.config.class_balance, len(self.class_names)
            weights = datasets.class_weights(self.data.source, count, balance, self.broken_files)
            self.class_weights.copy_(weights)

    def _estimate_statistics(self, infer: Infer) -> None:
        batches_before = itertools.count()

        def observe(batch: Batch) -> None:
            with averaging(self.student, next(batches_before)):
                self.student(batch["whole"])

        targets = datasets.TargetSamples(self.data.target, self.config.data)
        # Shuffled, since neighbours in a video are too much alike.
        for _ in infer.over(targets, observe, _STATISTICS_BATCH, shuffle=True):
            pass

    def _initialise_prototypes(self, infer: Infer) -> None:
        def class_means(batch: Batch) -> tuple[Tensor, Tensor]:
            return self.class_means(self.teacher(batch["whole"]))

        self.teacher.load_state_dict(self.student.state_dict())
        sums = torch.zeros_like(self.prototypes.centres, dtype=torch.float32)
        counts = sums.new_zeros(len(self.class_names))
        targets = datasets.TargetSamples(self.data.target, self.config.data)
        for means, present in infer.over(targets, class_means):
            sums += means[0].where(present[0, :, None], 0)
            counts += present[0]
        self.prototypes.initialise(sums, counts)
        if unseen := [x for x, n in zip(self.class_names, counts.tolist(), strict=True) if not n]:
            log.warning(
                "Never predicted in the target, so no prototype yet: %s.", first_few(unseen)
            )

    # Steps

    def train_data(self, stage: str) -> Samples:
        if stage != "warmup":
            return datasets.TrainSamples(self.data, self.config.data, "all")
        is_adversarial = self.config.warmup.adversarial_weight
        return datasets.TrainSamples(
            self.data, self.config.data, "weak" if is_adversarial else "none"
        )

    def after_transfer(self, batch: Mapping[str, Any]) -> Batch:
        return datasets.finish_batch(batch, self.config.data)

    def optimizers(self, stage: str) -> Mapping[str, Optimizer]:
        config, section = self.config, self.config.trained_stage(stage)
        assert section is not None
        rate, named = config.optimizer.lr * section.lr_factor, list(self.student.named_parameters())
        backbone = [parameter for name, parameter in named if name.startswith("backbone.")]
        head = [parameter for name, parameter in named if not name.startswith("backbone.")]
        groups = [
            {"params": backbone, "lr": rate},
            {"params": head, "lr": rate * section.head_lr_factor},
        ]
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
        if progress.stage == "stage1":
            self.label_counts += self.from_all_ranks(self.step_label_counts).sum(0)
            self.step_label_counts.zero_()
            self.prototypes.apply_observed()
            move_average(self.teacher, self.student, self.config.stage1.teacher_momentum)

    # Scores

    def validation_data(self) -> Samples:
        return datasets.ValidationSamples(self.data.validation, self.config.data)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Class scores (N, K, h, w): the `student`'s and, in stage 1, its pseudo-labels'."""
        scores = {"student": self.student(batch["whole"]).logits}
        if "labels" in batch and len(self.prepared) == len(_STAGE1_NEEDS):
            scores["raw"] = self.labeller(batch["whole"]).logits.log_softmax(1)
            distances = self.prototypes(self.teacher(batch["whole"]).features)
            scores["rectified"] = scores["raw"] - distances / self.config.stage1.temperature
        return scores

    def measure(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        truth, count = batch["labels"][0], len(self.class_names)
        return {k: confusion(_classes(x, truth.shape), truth, count) for k, x in outputs.items()}

    def summarize(self, measurements: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
        ious = {
            k: class_ious(torch.stack([x[k] for x in measurements]).sum(0)) for k in measurements[0]
        }
        student = ious.pop("student")
        metrics = {"miou": student.nanmean().item()}
        metrics |= {
            f"iou_{name}": x.item() for name, x in zip(self.class_names, student, strict=True)
        }
        metrics |= {f"{name}_label_miou": x.nanmean().item() for name, x in ious.items()}
        changed, made = self.label_counts.tolist()
        if made:
            metrics |= {"rectified_labels": changed, "rectified_share": changed / made}
            metrics["prototype_drift"] = self.prototypes.drift()
        return metrics

    def pictures(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        image = batch["whole"][0]
        colours = {name: label_colours(_classes(x, image.shape[1:])) for name, x in outputs.items()}
        truth = resize_map(label_colours(batch["labels"][0])[None], image.shape[1:])[0]
        pictures = {"picture_found_true": torch.cat([image, colours.pop("student"), truth], dim=2)}
        if colours:
            pictures["raw_and_rectified"] = torch.cat(list(colours.values()), dim=2)
        return pictures

    def exported(self) -> nn.Module:
        return self.student

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        count = 0
        for file, name, image in named_images(source, self.broken_files):
            scores = infer({"whole": datasets.network_image(image, self.config.data)[None]})
            if not scores["student"].isfinite().all():
                log.warning("The scores for %s are not finite everywhere.", file)
            labels = _classes(scores["student"], image.shape[1:])
            write_labels(folder / "labels" / f"{name}.png", labels)
            write_png(folder / "overlays" / f"{name}.png", overlay(to_float(image), labels))
            count += 1
        return count


def _require_preparation(done: Sequence[str]) -> None:
    if missing := [stage for stage in _STAGE1_NEEDS if stage not in done]:
        raise UserError(f"stage1 needs {' and '.join(missing)} before it: extend task.stages.")


def _classes(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    """The best class (H, W) of one picture's scores (1, K, h, w)."""
    return resize_map(scores, size).max(1).indices[0]
