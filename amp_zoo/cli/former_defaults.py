"""Let a command go on with the run that it began under an earlier release's defaults."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import OmegaConf

from amp_zoo.cli.compose import Job, check_job
from amp_zoo.settings.trees import changed_keys

log = logging.getLogger(__name__)

_UP_TO_STAGE1 = ["warmup", "soft_labels", "prototypes", "stage1"]
# By key, what the tasks and recipes had up to 0.2.0, each with what they have now.
_CHANGED: dict[str, list[tuple[Any, Any]]] = {
    "trainer.eval_every": [*((old, None) for old in (0, 250, 350, 400, 500, 2500)), (400, 200)],
    "trainer.batch_size": [(1, 8)],
    "data.val_samples": [(16, 8)],
    "data.crop": [([224, 224], [32, 32])],
    "data.colour_jitter": [(0.4, 0.9), (0.0, 0.9)],
    "data.short_sides": [([256], None)],
    "data.test_short_side": [(256, None)],
    "data.max_side": [(448, None)],
    "task.loss.resize": [(224, None)],
    "task.freeze_statistics_from": [(0.1, 0.4)],
    "task.model.decoder": [([32, 32, 32, 32, 16], [32, 32, 16])],
    "task.model.anchor_sizes": [([24, 48, 96, 192, 384], None)],
    "task.model.shared_pyramid.solver": [("local", "global")],
    "task.model.detections": [(30, None)],
    "task.model.test_proposals.before_nms": [(300, None)],
    "task.model.test_proposals.after_nms": [(100, None)],
    "task.stages": [(_UP_TO_STAGE1, [*_UP_TO_STAGE1, "distil1", "distil2"])],
    "task.stage1.share": [(1.0, 0.5)],
    "task.distil.share": [(0.1, 0.25)],
    "task.distil.lr_factor": [(0.2, 0.5)],
    "task.distil.statistics": [("target", "frozen")],
}


def with_former_defaults(job: Job, stored_configs: Iterable[Mapping[str, Any]]) -> Job:
    """Return the job with the defaults that its task's older runs among these were begun with."""
    values = job.config.to_dict()
    former: dict[str, Any] = {}
    for stored in stored_configs:
        is_older = "predict" not in stored  # that section came with today's defaults
        changes = changed_keys(stored, values)
        if is_older and not changes.keys() & {"task.name", "data.name", "experiment"}:
            former |= {key: x[0] for key, x in changes.items() if x in _CHANGED.get(key, ())}
    former = {key: value for key, value in former.items() if not job.composition.is_typed(key)}
    if job.is_resume or not former:
        return job
    log.info("Keeping the defaults of the release that began this: %s.", ", ".join(former))
    for key, value in former.items():
        OmegaConf.update(job.composition.config, key, value, force_add=True)
    return check_job(job.composition)
