"""The two commands of docs/mice.md, as they are written there."""

import csv
import json
import shlex
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from scipy import ndimage

from amp_zoo.cli.main import main
from tests.helpers import random_if_offline, read_summary, write_video
from tests.tasks.rcnn.test_deeplabcut import ONE_ANIMAL, write_table
from tests.test_docs import ROOT, commands_in

PREDICTIONS = Path("outputs/mice_video/predictions")


def run_the_page(project, video, to_train=(), to_predict=()):
    """Return the training's summary, the table's rows and the movie's number of frames."""
    Path("openfield").symlink_to(project), Path("m3v1mp4.mp4").symlink_to(video)
    commands = commands_in((ROOT / "docs/mice.md").read_text())[:2]
    for (command, _), more in zip(commands, (to_train, to_predict), strict=True):
        assert main(random_if_offline([*shlex.split(command), *more])) == 0
    with (
        (PREDICTIONS / "m3v1mp4.csv").open() as table,
        av.open(PREDICTIONS / "m3v1mp4.mp4") as movie,
    ):
        return read_summary("outputs/mice"), list(csv.DictReader(table)), len([*movie.decode()])


def test_the_commands_lead_from_labels_to_a_movie_and_its_table():
    write_table(ONE_ANIMAL)
    Path("videos").mkdir()
    video = write_video("videos/m3v1mp4.mp4", torch.randint(256, (2, 3, 40, 60)).byte())
    brief = ["trainer.steps=1", "data.short_sides=[64]", "precision=fp32", "device=cpu"]
    brief += ["task.model.backbone=test_resnet", "task.model.detections=3"]
    unsure = ["task.overlay_score=0", "task.model.min_score=0", "device=cpu"]
    summary, rows, frames = run_the_page("project", video, brief, unsure)
    assert {"keypoint_error", "keypoint_error/tail"} < set(summary["metrics"])
    # The labels have one animal, but all three detections last.
    assert (frames, summary["facts"]["sizes"]["max_tracks"]) == (2, 1)
    assert [(x["frame"], x["track"]) for x in rows] == [(x, y) for x in "01" for y in "123"]
    assert list(rows[0])[-4:] == ["nose_confidence", "tail_x", "tail_y", "tail_confidence"]
    keypoints = json.loads((PREDICTIONS / "results.json").read_text())[0]["keypoints"]
    assert 0 < keypoints[2] == float(rows[0]["nose_confidence"]) < 0.5  # it has learned nothing


@pytest.mark.learning
def test_the_held_out_error_is_within_4_px_and_one_track_follows_the_mouse(real_data):
    video = real_data / "flow/video/m3v1mp4.mp4"
    summary, rows, frames = run_the_page(real_data / "mice", video)
    print(summary["metrics"])
    assert summary["metrics"]["keypoint_error"] <= 4 and summary["metrics"]["keypoint_missed"] == 0
    assert [(int(x["frame"]), x["track"]) for x in rows] == [(n, "1") for n in range(frames)]
    with av.open(video) as file:
        for row, frame in zip(rows, file.decode(), strict=True):
            assert is_around_the_mouse(row, frame), row


def is_around_the_mouse(row, frame):
    """Return whether a row's box holds the mouse's back, which is the darkest large spot."""
    blurred = ndimage.uniform_filter(frame.to_ndarray(format="gray").astype(float), 31)
    floor = blurred[40:440, 30:610]  # the walls are dark too
    y, x = np.add(np.unravel_index(floor.argmin(), floor.shape), (40, 30))
    left, top, width, height = (float(row[key]) for key in ("left", "top", "width", "height"))
    return left < x < left + width and top < y < top + height and max(width, height) < 240
