"""`mode=export`: write a task's weights or its whole prediction, and the names of its results.

`names.json` has `format`, `class_names` and `keypoint_names`. The graphs hold those lists too, as
JSON: in ONNX's `custom_metadata_map`, and in the `extra_files` of `torch.export.load`.
"""

import json
from collections.abc import Sequence

import torch

from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Infer, Predictor
from amp_zoo.errors import UserError
from amp_zoo.export.graph import export_graph, names_of
from amp_zoo.runs.config import ExportConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.storage import atomic_write

NAMES_FORMAT = 1


def write_export(
    task: Task, infer: Infer, config: ExportConfig, folder: RunFolder, keep_fp32: Sequence[str]
) -> None:
    """Write the export's files. `keep_fp32` is what the run kept, besides the task's own set."""
    if config.precision == "amp" and config.format != "onnx":
        raise UserError(f"export.precision=amp needs export.format=onnx, not {config.format}.")
    if config.format == "state_dict":
        _write_weights(task, folder)
    else:
        content = export_graph(task, infer, config, keep_fp32)
        with atomic_write(folder.export_file(config.format)) as file:
            file.write(content)
    if isinstance(predictor := task.predictor(), Predictor) and (names := names_of(predictor)):
        with atomic_write(folder.names_file) as file:
            file.write(json.dumps({"format": NAMES_FORMAT, **names}, indent=2).encode())


def _write_weights(task: Task, folder: RunFolder) -> None:
    # Not only tensors: a module's `_extra_state` is needed to load it.
    weights = dict(task.exported().state_dict())
    for name, value in weights.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            weights[name] = value.contiguous()
    with atomic_write(folder.weights_file) as file:
        torch.save(weights, file)
