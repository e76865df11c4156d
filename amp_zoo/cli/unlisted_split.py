"""Recover the split of a run of release 0.1.0, whose checkpoints list no files.

Such a run held files out by their position, so one more file moves others across the split. The
split is made again, and counts only if it is proved: by the files' times, or by the stored score.
"""

import contextlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from amp_zoo.cli.arguments import literal, path_override, quote
from amp_zoo.cli.compose import Job, load_job
from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.record import DataRecord
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.task import Task, records_of
from amp_zoo.errors import UserError
from amp_zoo.runs.checkpoint import Checkpoint, load_weights
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.trainer.modes import build_policy, precision_applied

log = logging.getLogger(__name__)

_PATHS = ("root", "annotations")
_TOLERANCE = 1e-3  # relative; another device's rounding is less, and another image's score more


def recover_listing(job: Job, checkpoint: Checkpoint) -> str:
    """Return the listing that a checkpoint would have had, or "" if there is no proof of it."""
    data, source = checkpoint.config.get("data") or {}, checkpoint.path
    is_given = data.get("val_root") or data.get("val_annotations")
    if job.config.mode in ("predict", "export") or not (source and data.get("root")) or is_given:
        return ""
    now = {x: path for x in _PATHS if (path := job.config.data.get(x)) and path != data.get(x)}
    overrides = ["mode=evaluate", path_override("checkpoint", source)]
    overrides += [f"device={quote(literal(job.config.device))}"]
    overrides += ["precision=fp32"] * (checkpoint.config["precision"]["name"] == "tf32")
    moved = [path_override(f"data.{key}", path) for key, path in now.items()]
    for paths in ([], moved) if moved else ([],):
        with contextlib.suppress(UserError):  # the files have moved, say
            stored = load_job([*overrides, *paths], job.composition.files.name)
            if listing := _proved_listing(stored, checkpoint, is_in_place=not paths):
                log.info("The checkpoint lists no files, but its split is proved to be the same.")
                return listing
    return ""


def _proved_listing(job: Job, checkpoint: Checkpoint, is_in_place: bool) -> str:
    assert checkpoint.path is not None
    task, folder = job.build_task(checkpoint), RunFolder(checkpoint.path.parent.parent)
    record = records_of(task).data = DataRecord("recover", "", checkpoint.state.skipped_files)
    records_of(task).broken_files = BrokenFiles(may_skip=True)
    task.validation_data()
    # Any other split is given by the data set, and needs no proof.
    listing = record.without_leaks() if record.rule.startswith("data.val_share") else ""
    paths = [Path(job.config.data[key]) for key in _PATHS if job.config.data.get(key)]
    if not listing or (is_in_place and _are_unchanged(paths, since=folder.start_time())):
        return listing
    if checkpoint.state.metrics_step != checkpoint.state.steps:  # it stopped between evaluations
        checkpoint = Checkpoint.load(folder.best_checkpoint)
    return listing if _scores_the_same(task, job.config, checkpoint) else ""


def _are_unchanged(paths: Sequence[Path], since: float) -> bool:
    """Return whether all at and below `paths` is older.

    A copy may keep its mtime, but not its ctime. On Windows, only mtime tells of a deleted file.
    """
    entries = (entry for path in paths for entry in (path, *path.rglob("*")))
    return all(
        x.exists()
        and max(x.stat().st_ctime, x.stat().st_mtime) < since
        and not (x.is_symlink() and x.is_dir())
        for x in entries
    )


def _scores_the_same(task: Task, config: RunConfig, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint scores as it did. An AP of 0 proves nothing."""
    load_weights(task, checkpoint.model, "The checkpoint")
    policy, stored = build_policy(config), checkpoint.state.metrics
    with precision_applied(task, policy, config, checkpoint.state):
        metrics = Inference(task, policy, lambda: None).evaluate(task.validation_data()).metrics
    pairs = [(x, metrics[name]) for name, x in stored.items() if name in metrics]
    pairs = [pair for pair in pairs if math.isfinite(pair[0])]
    return any(x > 0 for x, _ in pairs) and all(math.isclose(*x, rel_tol=_TOLERANCE) for x in pairs)
