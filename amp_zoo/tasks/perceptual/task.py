"""Reconstruct or restore pictures, judged by the features of a frozen network."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.crops import collate_crops
from amp_zoo.data.images import named_images, to_float, write_png
from amp_zoo.engine.optim import build_optimizer, schedule_factor
from amp_zoo.engine.task import Infer, Losses, Progress, Samples, Task
from amp_zoo.networks.imagenet import freeze_statistics
from amp_zoo.tasks.perceptual.config import PerceptualConfig
from amp_zoo.tasks.perceptual.datasets import PerceptualData, finish_batch, load_data
from amp_zoo.tasks.perceptual.losses import PerceptualLoss
from amp_zoo.tasks.perceptual.metrics import psnr, score_picture
from amp_zoo.tasks.perceptual.model import Restorer

log = logging.getLogger(__name__)


class Perceptual(Task):
    primary_metric = "psnr"
    higher_is_better = True
    compiled_methods = ("compute_losses",)
    static_shapes = True
    measures_on_device = True

    def __init__(self, config: PerceptualConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Restorer(config.model)
        self.loss = PerceptualLoss(config.loss)
        self.keep_fp32 = config.keep_fp32

    @functools.cached_property
    def data(self) -> PerceptualData:
        return load_data(self.config.data, self.broken_files)

    def load_pretrained(self) -> Mapping[str, str]:
        sources = {"encoder": self.model.load_pretrained()}
        if self.loss.features is not None:
            sources["features"] = self.loss.features.load_pretrained()
        return sources

    def train_data(self, stage: str) -> Samples:
        return self.data.train

    def validation_data(self) -> Samples:
        return self.data.validation

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return collate_crops(samples)

    def after_transfer(self, batch: Any) -> Any:
        return finish_batch(batch, self.config.data)

    def optimizers(self, stage: str) -> Mapping[str, Optimizer]:
        return {"model": build_optimizer(self.model.parameters(), self.config.optimizer)}

    def learning_rate_factor(self, progress: Progress) -> float:
        return schedule_factor(self.config.schedule, progress)

    def losses(self, batch: Mapping[str, Tensor], progress: Progress) -> Losses:
        if progress.fraction >= self.config.freeze_statistics_from:
            freeze_statistics(self.model)
        return self.compute_losses(batch)

    def compute_losses(self, batch: Mapping[str, Tensor]) -> Losses:
        """Run the network and the loss. It compiles to two graphs: before the freeze, and after."""
        return self.loss(self(batch), batch["target"])

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.model(batch["input"])

    def measure(self, batch: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        given, target, data = batch["input"][0], batch["target"][0], self.config.data
        is_degraded = data.name == "paired" or data.degrades
        baseline = {"input_psnr": psnr(given, target)} if is_degraded else {}
        return score_picture(outputs[0], target) | baseline

    def pictures(self, batch: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        given, output, target = batch["input"][0], outputs[0], batch["target"][0]
        return {
            "input_output_target": torch.cat([given, output, target], dim=2),
            "error_times_4": (4 * (output - target).abs()).clamp(max=1),
        }

    def exported(self) -> nn.Module:
        return self.model.net

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        count = 0
        for file, name, image in named_images(source, self.broken_files):
            output = infer({"input": to_float(image)[None]})[0]
            if not output.isfinite().all():
                log.warning("The result for %s is not finite everywhere.", file)
            write_png(folder / f"{name}.png", output)
            count += 1
        return count
