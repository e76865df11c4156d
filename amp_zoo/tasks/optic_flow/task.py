"""Learn optic flow from unlabelled frames: warp one onto the other, and compare."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.crops import collate_crops
from amp_zoo.data.images import shrink
from amp_zoo.engine.optim import build_optimizer, schedule_factor
from amp_zoo.engine.task import Infer, Losses, Progress, Samples, Task
from amp_zoo.tasks.optic_flow.config import FlowConfig
from amp_zoo.tasks.optic_flow.datasets import FlowData, finish_batch, load_data
from amp_zoo.tasks.optic_flow.geometry import lands_in_frame, resize_flow, warp
from amp_zoo.tasks.optic_flow.losses import FlowLoss
from amp_zoo.tasks.optic_flow.metrics import PairScore, score_pair, summarize_pairs
from amp_zoo.tasks.optic_flow.models import build_model
from amp_zoo.tasks.optic_flow.models.base import split_pairs
from amp_zoo.tasks.optic_flow.pictures import flow_colours, longest
from amp_zoo.tasks.optic_flow.prediction import predict_clips


class OpticFlow(Task):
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
        return load_data(self.config.data, self.model.frame_count, self.broken_files)

    @property
    def primary_metric(self) -> str:  # type: ignore[override]
        return "epe" if self.data.has_truth else "photometric_error"

    def load_pretrained(self) -> Mapping[str, str]:
        return self.model.load_pretrained()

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
        # An untrained flow would call everything hidden. The switch is a tensor, so that one
        # compiled graph serves on both sides of it. Filling it in place costs no host wait.
        has_started = progress.fraction >= self.config.loss.occlusion.start
        mask_occluded = torch.full((), has_started, device=batch["frames"].device)
        return self.compute_losses(batch, mask_occluded)

    def compute_losses(self, batch: Mapping[str, Tensor], mask_occluded: Tensor) -> Losses:
        """Run the network and the loss. It never sees `progress`, so it is compiled just once."""
        both_ways = self.loss.needs_reverse_flow
        flows = self.model(batch["inputs"], both_ways)
        return self.loss(flows, *split_pairs(batch["frames"], both_ways), mask_occluded)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return each pair's `flow` at the frames' size, and when scoring its `reverse` too."""
        frames, both_ways = batch["frames"], "pair" in batch
        finest = self.model(shrink(frames, self.config.data.max_side), both_ways)[0]
        flows = resize_flow(finest, frames.shape[-2:]).chunk(1 + both_ways)
        return dict(zip(("flow", "reverse"), flows, strict=False))

    def measure(self, batch: Mapping[str, Any], outputs: Mapping[str, Tensor]) -> PairScore:
        pair, frames = batch["pair"], batch["frames"][0]  # int(pair) would make the host wait
        first, second, flow = (x[pair][0] for x in (frames[:-1], frames[1:], outputs["flow"]))
        truth = batch["flow"][0] if "flow" in batch else None
        return score_pair(first, second, flow, truth, batch["group"][0])

    def summarize(self, measurements: Sequence[PairScore]) -> dict[str, float]:
        return summarize_pairs(measurements)

    def pictures(
        self, batch: Mapping[str, Any], outputs: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        pair = int(batch["pair"])
        first, second = batch["frames"][0, pair : pair + 2]
        flow, reverse = outputs["flow"][pair, None], outputs["reverse"][pair, None]
        shown = [flow[0], *batch.get("flow", ())]  # beside the truth, and on its colour scale
        visible = lands_in_frame(flow) * self.loss.unoccluded(flow, reverse)
        return {
            "frames": torch.cat([first, second], dim=2),
            "flow": torch.cat([flow_colours(x, longest(shown[-1])) for x in shown], dim=2),
            "warped": torch.cat([first, warp(second[None], flow)[0]], dim=2),
            "occlusion": 1 - visible[0].expand(3, -1, -1),
        }

    def exported(self) -> nn.Module:
        return getattr(self.model, "raft", self.model)

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        return predict_clips(source, folder, infer, self.model.frame_count, self.broken_files)
