"""Reconstruct or restore images, with a loss on the features of a frozen network."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.crops import collate_crops
from amp_zoo.engine.support.optim import build_optimizer, schedule_factor
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Infer, Losses, Predictor, Progress, Samples
from amp_zoo.networks.imagenet import freeze_statistics
from amp_zoo.tasks.own_parts.augment import AugmentedSamples
from amp_zoo.tasks.own_parts.network import fp32_set_with
from amp_zoo.tasks.perceptual.config import PerceptualConfig
from amp_zoo.tasks.perceptual.data.datasets import PerceptualData, load_data
from amp_zoo.tasks.perceptual.data.transfer import finish_batch
from amp_zoo.tasks.perceptual.losses import PerceptualLoss
from amp_zoo.tasks.perceptual.metrics import psnr, score_image, ssim
from amp_zoo.tasks.perceptual.model import BUILT_IN_FP32_SET, Restorer, build_model
from amp_zoo.tasks.perceptual.own_parts import CropAugmentation, build_extra_losses
from amp_zoo.tasks.perceptual.predict import RestoringPredictor, predict_image
from amp_zoo.tasks.perceptual.visualise import tensorboard_images


class Perceptual(Task):
    """Trains a U-Net to turn an image into its clean target, with a perceptual loss."""

    primary_metric = "psnr"
    higher_is_better = True
    compiled_methods = ("compute_losses",)
    static_shapes = True
    measures_on_device = True
    module_aliases = {"model.encoder": ["model.net.encoder"]}  # noqa: RUF012

    def __init__(self, config: PerceptualConfig) -> None:
        super().__init__()
        self.config = config
        self.model = build_model(config)
        self.loss = PerceptualLoss(config.loss)
        self.own_terms = build_extra_losses(config)
        kept = config.keep_fp32
        if config.network:
            kept = fp32_set_with(self.model.net, "model.net", kept, BUILT_IN_FP32_SET)
        self.keep_fp32 = (*kept, *self.own_terms.fp32_set)

    @functools.cached_property
    def data(self) -> PerceptualData:
        return load_data(self.config.data, self.broken_file_log, self.data_record)

    # Training

    def train_data(self, stage: str) -> Samples:
        if not self.config.augment:
            return self.data.train
        augment = CropAugmentation(self.config.augment, self.config.data.crop)
        return AugmentedSamples(self.data.train, augment)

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
        prediction, target = self(batch), batch["target"]
        return {**self.loss(prediction, target), **self.own_terms(prediction, target)}

    # Evaluation and prediction

    def validation_data(self) -> Samples:
        return self.data.validation

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Return the predicted images (B, 3, H, W), in [0, 1]."""
        return self.model(batch["image"])

    def measure(self, batch: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        image, target = batch["image"][0], batch["target"][0]
        scores = score_image(outputs[0], target)
        if self.config.data.name == "paired" or self.config.data.degrades:
            scores["input_psnr"] = psnr(image, target)  # what doing nothing would score
            if "ssim" in scores:
                scores["input_ssim"] = ssim(image, target)
        return scores

    def pictures(self, batch: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        return tensorboard_images(batch["image"][0], outputs[0], batch["target"][0])

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        return RestoringPredictor(self, source, folder, self.config.data.white_level, infer).run()

    def predictor(self) -> Predictor:
        return Predictor(
            self.model,
            lambda images, infer: predict_image(images[0], infer),
            inputs=["image"],
            outputs=["restored"],
            typical_size=self.config.data.crop,
            white_level=self.config.data.white_level,
        )

    def exported(self) -> nn.Module:
        """Return the user's network, or else smp's, which takes normalised images."""
        return self.model.net

    # Starting and restoring

    def load_pretrained(self) -> Mapping[str, str]:
        sources = {"network" if self.config.network else "encoder": self.model.load_pretrained()}
        if self.loss.features is not None:
            sources["features"] = self.loss.features.load_pretrained()
        return sources

    def facts(self) -> dict[str, Any]:
        return self.model.normalise.facts() if isinstance(self.model, Restorer) else {}

    def restore_facts(self, facts: Mapping[str, Any]) -> None:
        if isinstance(self.model, Restorer):
            self.model.normalise.restore_facts(facts)

    @classmethod
    def restore(cls, config: PerceptualConfig, facts: Mapping[str, Any]) -> Self:
        task = cls(config)
        task.restore_facts(facts)
        return task
