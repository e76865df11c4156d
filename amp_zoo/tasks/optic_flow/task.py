"""Learn optic flow from unlabelled frames: warp one onto the other, and compare."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.crops import collate_crops
from amp_zoo.data.reader import ImageReader
from amp_zoo.engine.optim import build_optimizer, schedule_factor
from amp_zoo.engine.predictor import Predictor
from amp_zoo.engine.task import Infer, Losses, Progress, Samples, Task
from amp_zoo.tasks.optic_flow.config import FlowConfig
from amp_zoo.tasks.optic_flow.data.datasets import FlowData, load_data
from amp_zoo.tasks.optic_flow.data.transfer import finish_batch
from amp_zoo.tasks.optic_flow.geometry import lands_in_frame, resize_flow
from amp_zoo.tasks.optic_flow.losses import FlowLoss
from amp_zoo.tasks.optic_flow.metrics import PairScore, score_pair, summarize_pairs
from amp_zoo.tasks.optic_flow.model import build_model
from amp_zoo.tasks.optic_flow.networks.base import split_pairs
from amp_zoo.tasks.optic_flow.predict import network_frames, predict_files, predict_frames
from amp_zoo.tasks.optic_flow.visualise import tensorboard_images


class OpticFlow(Task):
    """Trains a flow network without labels, by how well its flow warps one frame onto the other."""

    compiled_methods = ("compute_losses",)
    static_shapes = True
    measures_on_device = True

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config = config
        self.model = build_model(config.model)
        self.loss = FlowLoss(config.loss, self.model)
        self.keep_fp32 = [*config.keep_fp32, *getattr(config.model, config.model.name).keep_fp32]

    @functools.cached_property
    def data(self) -> FlowData:
        frame_count = self.model.frame_count
        return load_data(self.config.data, frame_count, self.broken_file_log, self.data_record)

    @property
    def primary_metric(self) -> str:  # type: ignore[override]
        return "epe" if self.data.has_target else "photometric_error"

    # Training

    def train_data(self, stage: str) -> Samples:
        return self.data.train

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
        # An untrained flow would mark every pixel as occluded, so the mask starts later. The switch
        # is a tensor, so that one compiled graph serves before and after. `torch.full` makes it on
        # the device, with no copy for the host to wait for.
        has_started = progress.fraction >= self.config.loss.occlusion.start
        mask_occluded = torch.full((), has_started, device=batch["image"].device)
        return self.compute_losses(batch, mask_occluded)

    def compute_losses(self, batch: Mapping[str, Tensor], mask_occluded: Tensor) -> Losses:
        """Run the network and the loss. It never sees `progress`, so it is compiled just once."""
        both_ways = self.loss.needs_reverse_flow
        flows = self.model(batch["image"], both_ways)
        first, second = split_pairs(batch["frames"], both_ways)
        return self.loss(flows, first, second, mask_occluded)

    # Evaluation and prediction

    def validation_data(self) -> Samples:
        return self.data.validation

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return each pair's `flow` at the frames' size, and when scoring its `reverse` too."""
        frames = batch["image"]
        both_ways = "pair" in batch  # only a batch to score has this key
        finest = self.model(network_frames(frames, self.config.data.max_side), both_ways)[0]
        flow = resize_flow(finest, frames.shape[-2:])
        if not both_ways:
            return {"flow": flow}
        flow, reverse = flow.chunk(2)
        return {"flow": flow, "reverse": reverse}

    def measure(self, batch: Mapping[str, Any], outputs: Mapping[str, Tensor]) -> PairScore:
        frames = batch["image"][0]
        pair = batch["pair"]  # stays a tensor, as int(pair) would make the host wait
        first, second = frames[:-1][pair][0], frames[1:][pair][0]
        flow = outputs["flow"][pair][0]
        target = batch["target"][0] if "target" in batch else None
        return score_pair(first, second, flow, target, batch["group"][0])

    def summarize(self, measurements: Sequence[PairScore]) -> dict[str, float]:
        return summarize_pairs(measurements)

    def pictures(
        self, batch: Mapping[str, Any], outputs: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        pair = int(batch["pair"])
        first, second = batch["image"][0, pair : pair + 2]
        flow, reverse = outputs["flow"][pair, None], outputs["reverse"][pair, None]
        target = batch["target"][0] if "target" in batch else None
        visible = lands_in_frame(flow) * self.loss.unoccluded(flow, reverse)
        return tensorboard_images(first, second, flow[0], target, visible[0])

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        reader = ImageReader(self.broken_file_log, self.config.data.white_level)
        return predict_files(source, folder, infer, self.model.frame_count, reader)

    def predictor(self) -> Predictor:
        count = self.model.frame_count
        return Predictor(
            self.model,
            functools.partial(predict_frames, frame_count=count),
            inputs=["first", "second"] if count == 2 else [f"frame{n}" for n in range(count)],
            outputs=["flow"],
            typical_size=self.config.data.crop,
            white_level=self.config.data.white_level,
        )

    def exported(self) -> nn.Module:
        """Return the network. For RAFT that is torchvision's module, without our wrapper."""
        return getattr(self.model, "raft", self.model)

    # Starting and restoring

    def load_pretrained(self) -> Mapping[str, str]:
        return self.model.load_pretrained()
