"""A task with its starting weights and batches, the same for every contender."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch

from amp_zoo.cli.compose import Job, import_name, load_job
from amp_zoo.cli.configs import hydra_initialised
from amp_zoo.engine.batches import Batch
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.stages import begin_stage, stage_batches
from amp_zoo.engine.support.seeding import seed_generators
from amp_zoo.engine.support.workers import count_workers
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Progress
from amp_zoo.runs.config import RunConfig
from amp_zoo.trainer.modes import build_policy

STAGE1 = "task.stages=[soft_labels,prototypes,stage1]"  # ProDA's most costly step
_AT_800 = ("data.short_sides=[800]", "trainer.accumulate=1")

DEFAULT_SIZE: dict[str, Sequence[str]] = {
    "optic_flow": ("task=optic_flow", "task.loss.occlusion.start=0"),
    "perceptual": ("task=perceptual",),
    "mask_rcnn": ("task=mask_rcnn",),
    "keypoint_rcnn": ("task=keypoint_rcnn",),
    "domain_adaptation": ("task=domain_adaptation", STAGE1),
}
# The networks, losses and shapes of the published recipes, on synthetic pictures.
FULL_SIZE: dict[str, Sequence[str]] = {
    "optic_flow": ("experiment=sintel", "data=samples", "trainer.batch_size=4"),
    "perceptual": ("task=perceptual", "data.crop=[224,224]", "trainer.batch_size=16"),
    "mask_rcnn": ("experiment=coco_mask", "data=shapes", *_AT_800),
    "keypoint_rcnn": ("experiment=coco_keypoint", "data=figures", *_AT_800),
    "domain_adaptation": (
        *("experiment=gta5_cityscapes", "data=streets", "data.size=[512,896]"),
        *("data.crop=[512,896]", "task.model.restart_weights=null", STAGE1),
    ),
}
RANDOM_WEIGHTS = {
    "perceptual": ("task.model.weights=random", "task.loss.weights=random"),
    "mask_rcnn": ("task.model.backbone_weights=random",),
    "keypoint_rcnn": ("task.model.backbone_weights=random",),
    "domain_adaptation": ("task.model.weights=random",),
}
# A scale that no step overflows at: a skipped step would look fast.
SAFE_SCALE = "precision.initial_scale=64"


def compose(overrides: Sequence[str]) -> Job:
    with hydra_initialised():
        return load_job(overrides)


@dataclasses.dataclass(frozen=True)
class Workload:
    config: RunConfig
    task: Task
    stage: str
    batches: list[Batch]

    @classmethod
    def build(cls, name: str, overrides: Sequence[str], device: str, batch_count: int = 8) -> Self:
        """Weights are random, so that nothing is downloaded and all machines do the same work."""
        fixed = ("precision=fp32", SAFE_SCALE, f"device={device}")
        job = compose([*overrides, *RANDOM_WEIGHTS.get(name, ()), *fixed])
        seed_generators(job.config.seed, "weights")
        task = import_name(job.task_class)(job.task_config)
        stage = list(task.stages())[-1]
        loader = stage_batches(task, job.config, stage).load(
            range(batch_count), workers=0, pin=device != "cpu"
        )
        workload = cls(job.config, task, stage, list(loader))
        if name == "domain_adaptation":
            workload._prepare_prototypes()
        task.cpu()  # only the contenders' copies take the device's memory
        return workload

    def _prepare_prototypes(self) -> None:
        """On two target pictures: where the prototypes lie costs no time."""
        domains: Any = self.task.data
        self.task.data = dataclasses.replace(domains, target=[domains.target[x] for x in (0, 1)])
        policy = build_policy(self.config)
        with policy.applied_to(self.task, ()):
            for stage in self.task.stages():
                begin_stage(Inference(self.task, policy, lambda: None), self.config.seed, stage)
        self.task.data = domains

    @property
    def workers(self) -> int:
        """The number of processes that our own loop would load with."""
        return count_workers(self.config.trainer.workers, torch.device(self.config.device))

    def on(self, device: str) -> Self:
        return dataclasses.replace(self, config=self.config.model_copy(update={"device": device}))

    def fresh_task(self) -> Task:
        return copy.deepcopy(self.task).train()

    def batch(self, step: int) -> Batch:
        return self.batches[step % len(self.batches)]

    def seed_step(self, step: int) -> None:
        """Give any loop the random numbers that our step will take."""
        seed_generators(self.config.seed, "model", step, 0, device=torch.device(self.config.device))

    def progress(self, step: int) -> Progress:
        return Progress(step, self.stage, step, self.config.trainer.steps)
