"""Learn optic flow from unlabelled frames: warp one onto the other, and compare."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.data.crops import collate_crops
from amp_zoo.engine.support.optim import build_optimizer, schedule_factor
from amp_zoo.engine.task import Task, records_of
from amp_zoo.engine.task_types import Infer, Losses, Predictor, Progress, Samples
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.config import FlowConfig
from amp_zoo.tasks.optic_flow.data.datasets import (
    DEFAULT_CROP,
    FlowData,
    TrainSamples,
    ValidationSamples,
    load_data,
)
from amp_zoo.tasks.optic_flow.data.transfer import finish_batch
from amp_zoo.tasks.optic_flow.geometry import lands_in_frame, resize_flow
from amp_zoo.tasks.optic_flow.losses import FlowLoss
from amp_zoo.tasks.optic_flow.metrics import PairScore, score_pair, summarize_pairs
from amp_zoo.tasks.optic_flow.model import build_model
from amp_zoo.tasks.optic_flow.motion import Motion, measure_motion
from amp_zoo.tasks.optic_flow.networks.base import split_pairs
from amp_zoo.tasks.optic_flow.networks.shared_pyramid import SharedPyramid
from amp_zoo.tasks.optic_flow.own_parts import FrameAugmentation, OwnFlowNetwork, build_extra_losses
from amp_zoo.tasks.optic_flow.predict import network_frames, predict_frames
from amp_zoo.tasks.optic_flow.predict_files import FlowPredictor
from amp_zoo.tasks.optic_flow.second_pass import SecondPass
from amp_zoo.tasks.optic_flow.visualise import tensorboard_images
from amp_zoo.tasks.own_parts.augment import AugmentedSamples
from amp_zoo.tasks.own_parts.network import fp32_set_with


class OpticFlow(Task):
    """Trains a flow network without labels, by how well its flow warps one frame onto the other."""

    compiled_methods = ("compute_losses",)
    static_shapes = True
    measures_on_device = True

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config = config
        self.model = OwnFlowNetwork(config.network) if config.network else build_model(config.model)
        self.loss = FlowLoss(config.loss, self.model)
        self.own_terms = build_extra_losses(config)
        self._has_second_pass = config.second_pass.method != "none"
        if self._has_second_pass:
            self.second_pass = SecondPass(config.second_pass)
        self.keep_fp32 = self._fp32_set()
        self.module_aliases = {"model.encoder": [f"model.{x}" for x in self.model.encoder_names]}
        self._motion: Motion | None = None
        self.predicts_untrained = bool(config.network) or config.model.works_untrained

    def _fp32_set(self) -> list[str]:
        config = self.config
        if isinstance(self.model, OwnFlowNetwork):
            patterns = list(fp32_set_with(self.model.net, "model.net", config.keep_fp32))
        else:
            patterns = [*config.keep_fp32, *config.model.keep_fp32]
        patterns += config.second_pass.keep_fp32 if self._has_second_pass else ()
        return [*patterns, *self.own_terms.fp32_set]

    @functools.cached_property
    def data(self) -> FlowData:
        frame_count = self.model.frame_count
        data = load_data(self.config.data, frame_count, self.broken_file_log, self.data_record)
        is_needed = self._motion is None and self.data_record.needs_training_data
        if is_needed and isinstance(data.train, TrainSamples):
            self._fit_to(measure_motion(data.train.some_pairs()))
        return data

    def _fit_to(self, motion: Motion | None) -> None:
        if motion is not None:
            self._motion = motion
            self.model.fit_to(motion)

    @property
    def _crop(self) -> tuple[int, int]:
        """The height and width of a training sample: `data.crop`, or else what the motion needs."""
        return self.config.data.crop or (self._motion.crop() if self._motion else DEFAULT_CROP)

    @property
    def primary_metric(self) -> str:  # type: ignore[override]
        return "epe" if self.data.has_target else "photometric_error"

    # Training

    def train_data(self, stage: str) -> Samples:
        samples, config = self.data.train, self.config
        if isinstance(samples, TrainSamples):
            samples.crop = self._crop
        if self._motion is not None:
            self._motion.report(self.model.reach, self._crop)
        if config.second_pass.method == "crop" and 2 * config.second_pass.margin >= min(self._crop):
            raise UserError(
                f"task.second_pass.margin={config.second_pass.margin} leaves nothing of a crop of "
                f"{list(self._crop)}."
            )
        if config.augment:
            augment = FrameAugmentation(config.augment, self.model.frame_count, self._crop)
            return AugmentedSamples(samples, augment)
        return samples

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return collate_crops(samples)

    def after_transfer(self, batch: Any) -> Any:
        return finish_batch(batch, self._crop)

    def optimizers(self, stage: str) -> Mapping[str, Optimizer]:
        return {"model": build_optimizer(self.model.parameters(), self.config.optimizer)}

    def learning_rate_factor(self, progress: Progress) -> float:
        return schedule_factor(self.config.schedule, progress)

    def losses(self, batch: Mapping[str, Tensor], progress: Progress) -> Losses:
        # An untrained flow would mark every pixel as occluded, so the mask starts later. The switch
        # is a tensor, so that one compiled graph serves before and after. `torch.full` makes it on
        # the device, with no copy for the host to wait for.
        config, fraction, device = self.config, progress.fraction, batch["image"].device
        mask_occluded = torch.full((), fraction >= config.loss.occlusion.start, device=device)
        is_late = config.loss.census_from is not None and fraction >= config.loss.census_from
        weight = None
        if self._has_second_pass and fraction >= config.second_pass.start:
            weight = torch.full((), config.second_pass.weight_at(fraction), device=device)
        return self.compute_losses(batch, mask_occluded, is_late, weight)

    def compute_losses(
        self,
        batch: Mapping[str, Tensor],
        mask_occluded: Tensor,
        is_late: bool = False,
        second_pass_weight: Tensor | None = None,
    ) -> Losses:
        """Run the network and the losses. It never sees `progress`, so it is compiled just once.

        It is compiled once more for `census_from`, or for the second pass.
        """
        both_ways = self.loss.needs_reverse_flow or self._has_second_pass
        flows = self.model(batch["image"], both_ways)
        first, second = split_pairs(batch["frames"], both_ways)
        terms = self.loss(flows, first, second, mask_occluded, is_late)
        if second_pass_weight is not None:
            distance = self.second_pass(self.model, batch["image"], flows[0])
            terms["second_pass"] = second_pass_weight * distance
        if self.own_terms:
            terms |= self.own_terms(resize_flow(flows[0], first.shape[-2:]), first, second)
        return terms

    # Evaluation and prediction

    def validation_data(self) -> Samples:
        samples = self.data.validation
        if isinstance(samples, ValidationSamples) and self._motion:
            # Whole frames are scored, one way. Crops are trained on, both ways.
            samples.cost = math.prod(self._motion.size) / math.prod(self._crop) / 2
        return samples

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return each pair's `flow` at the frames' size, and for `pictures` its `reverse` too."""
        frames = batch["image"]
        both_ways = "is_shown" in batch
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
        flow = outputs["flow"][pair, None]
        target = batch["target"][0] if "target" in batch else None
        visible = lands_in_frame(flow)
        if "reverse" in outputs:  # a subclass's samples may lack `is_shown`
            visible = visible * self.loss.unoccluded(flow, outputs["reverse"][pair, None])
        return tensorboard_images(first, second, flow[0], target, visible[0])

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        config, is_untrained = self.config.data, records_of(self).is_untrained
        if is_untrained and isinstance(self.model, SharedPyramid):
            self.model.clear_corrections()
        return FlowPredictor(self, source, folder, config, self.model, infer, is_untrained).run()

    def predictor(self) -> Predictor:
        count = self.model.frame_count
        return Predictor(
            self.model,
            functools.partial(predict_frames, frame_count=count),
            inputs=["first", "second"] if count == 2 else [f"frame{n}" for n in range(count)],
            outputs=["flow"],
            typical_size=self._crop,
            white_level=self.config.data.white_level,
        )

    def exported(self) -> nn.Module:
        """Return the network. For RAFT and for a user's, that is the module inside our wrapper."""
        if isinstance(self.model, OwnFlowNetwork):
            return self.model.net
        return getattr(self.model, "raft", self.model)

    # Starting and restoring

    def load_pretrained(self) -> Mapping[str, str]:
        return self.model.load_pretrained()

    def facts(self) -> dict[str, Any]:
        return {"motion": dataclasses.asdict(self._motion)} if self._motion else {}

    def restore_facts(self, facts: Mapping[str, Any]) -> None:
        """Resume with the same crop and depth. A new run measures its own data."""
        if self.data_record.purpose == "resume":
            self._fit_to(Motion.from_facts(facts))

    @classmethod
    def restore(cls, config: FlowConfig, facts: Mapping[str, Any]) -> Self:
        task = cls(config)
        task._fit_to(Motion.from_facts(facts))
        return task
