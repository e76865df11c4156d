import json
import os
import tempfile
from pathlib import Path

import av
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from amp_zoo.cli.compose import import_name, load_job
from amp_zoo.cli.configs import hydra_initialised
from amp_zoo.cli.main import main

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


_WEIGHTS_KEYS = {
    "task=perceptual": ["task.model.weights", "task.loss.weights"],
    "task=mask_rcnn": ["task.model.backbone_weights"],
    "task=keypoint_rcnn": ["task.model.backbone_weights"],
    "task=domain_adaptation": ["task.model.weights"],
}


def random_if_offline(overrides):
    """Start a new run of a built-in task from random weights, as the quick tests have no hub."""
    is_stored = any(x.startswith(("checkpoint=", "resume=")) for x in overrides)
    if is_stored or not os.environ.get("HF_HUB_OFFLINE"):
        return overrides
    keys = [key for override in overrides for key in _WEIGHTS_KEYS.get(override, ())]
    return [*(f"{key}=random" for key in keys), *overrides]


def job(*overrides):
    with hydra_initialised():
        return load_job(overrides)


def build_task(*overrides):
    loaded = job(*overrides)
    return import_name(loaded.task_class)(loaded.task_config)


def run(*overrides, folder=None, code=0):
    """Run the command line on the CPU, and return its summary with the run's `folder` added."""
    folder = Path(folder or tempfile.mkdtemp(dir=".")).resolve()
    assert main(["device=cpu", *random_if_offline(overrides), f"output_dir={folder}"]) == code
    return read_summary(folder) | {"folder": folder}


def refusal(capsys, *arguments):
    """Run a command that must be refused, and return its one line of error."""
    capsys.readouterr()
    assert main(random_if_offline(arguments)) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("Error: ")
    return error


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_summary(folder):
    return strict_json((Path(folder) / "summary.json").read_text())


def read_metrics(folder):
    """Return the lines of metrics.jsonl, without their times."""
    lines = map(strict_json, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [{tag: x for tag, x in line.items() if not tag.startswith("time/")} for line in lines]


def read_checkpoint(folder, name="last"):
    return torch.load(Path(folder) / "checkpoints" / f"{name}.pt", weights_only=True)


def read_board(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def write_video(path, frames, codec="libx264", times=None, **options):
    """`frames` are uint8 (T, 3, H, W). `times` are in 25ths of a second."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=25, options=options)
        stream.height, stream.width = frames.shape[-2:]
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).numpy(), format="rgb24")
            frame.pts = time
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
