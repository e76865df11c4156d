"""Write `metrics.jsonl`: a line of strict JSON for each logged step and each evaluation.

A line has `step`, `stage` and TensorBoard's tags. A value that is not finite is null.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from amp_zoo.callbacks.scalars import ScalarLogger, evaluation_scalars
from amp_zoo.engine.callback import Run
from amp_zoo.engine.inference import Evaluation
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.state import RunState
from amp_zoo.runs.storage import atomic_write, write_error


class MetricsFile(ScalarLogger):
    """Each checkpoint notes the file's length, and resuming cuts it back to that."""

    def on_start(self, run: Run) -> None:
        self._path, self._state = RunFolder(run.folder).metrics_file, run.state
        length = run.state.metrics_bytes if run.is_resumed else 0  # None if it predates the file
        if length is not None and self._path.exists():
            # After a power cut the file may be shorter, and end within a line.
            os.truncate(self._path, self._path.read_bytes().rfind(b"\n", 0, length) + 1)
        _append(self._path, b"")

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        _append(self._path, _line(scalars, step, self._state.stage))

    def before_save(self, run: Run) -> None:
        run.state.metrics_bytes = self._path.stat().st_size if self._path.exists() else 0


def write_metrics_file(folder: RunFolder, evaluation: Evaluation, state: RunState) -> None:
    """Write the one line of `mode=evaluate`."""
    scalars = evaluation_scalars(evaluation, state.primary_metric)
    with atomic_write(folder.metrics_file) as file:
        file.write(_line(scalars, state.steps, state.stage))


def _line(scalars: Mapping[str, float], step: int, stage: str | None) -> bytes:
    values = {tag: value if math.isfinite(value) else None for tag, value in scalars.items()}
    return json.dumps({"step": step, "stage": stage, **values}).encode() + b"\n"


def _append(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise write_error(f"write {path}", error) from error
