"""`mode=predict` on a video, for each task, with and without a checkpoint."""

import csv
import json
import shutil
import struct
import subprocess
import sys
import types
from pathlib import Path

import av
import pytest
import torch
import torchvision

from amp_zoo.data.images import write_png
from amp_zoo.data.photos import sample_photos
from amp_zoo.engine.task import records_of
from amp_zoo.runs.config import PredictConfig
from tests.helpers import build_task, refusal, run, write_video
from tests.stored_runs import stored_run


def read_table(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_movie(path):
    with av.open(str(path)) as file:
        frames = list(file.decode())
    pixels = [torch.from_numpy(x.to_ndarray(format="rgb24")).permute(2, 0, 1) for x in frames]
    return torch.stack(pixels), [x.time for x in frames]


def written(folder="out"):
    return {x.relative_to(folder).as_posix() for x in Path(folder).rglob("*") if x.is_file()}


def grey_frames(count, size=(32, 48)):
    return torch.full((count, 3, *size), 128, dtype=torch.uint8)


def panning(count, speed, size=(64, 96)):
    photo = sample_photos("train", 320)[0]
    lefts = [100 - speed * number for number in range(count)]
    return torch.stack([photo[:, 60 : 60 + size[0], x : x + size[1]] for x in lefts])


def turn_clockwise(path):
    """Set the track's display matrix, as a phone that is held upright does."""
    content = Path(path).read_bytes()
    start = content.index(b"tkhd") + 44
    matrix = struct.pack(">9i", 0, 65536, 0, -65536, 0, 0, 0, 0, 2**30)
    Path(path).write_bytes(content[:start] + matrix + content[start + 36 :])


def test_a_turned_video_of_variable_rate_is_restored_upright_at_its_own_times():
    frames = grey_frames(4)
    frames[..., :24] = 255  # the left half, which a clockwise turn takes to the top
    turn_clockwise(write_video("clip.mp4", frames, times=[0, 1, 5, 6]))
    task = build_task("task=perceptual", "task.loss.feature_weight=0")
    assert task.predict(Path("clip.mp4"), Path("out"), lambda batch: batch["image"]) == 4
    assert written() == {"clip.mp4"}
    pixels, times = read_movie("out/clip.mp4")
    assert times == pytest.approx([0, 0.04, 0.2, 0.24]) and pixels.shape[2:] == (48, 32)
    assert pixels[:, :, :20].min() > 240 and pixels[:, :, 28:].max() < 140


def test_a_frame_rate_makes_a_folder_of_images_a_clip():
    for number, frame in enumerate(grey_frames(3)):
        write_png(Path(f"day.1/{number}.png"), frame)
    task = build_task("task=perceptual", "task.loss.feature_weight=0")
    records_of(task).predict = PredictConfig(frame_rate=2)
    task.predict(Path("day.1"), Path("out"), lambda batch: batch["image"])
    assert written() == {"day.1.mp4"} and read_movie("out/day.1.mp4")[1] == [0, 0.5, 1]


def test_a_segmented_video_has_each_classs_fraction_and_its_frames_files_on_request():
    write_video("clip.mp4", grey_frames(2))
    task = build_task("task=domain_adaptation")
    records_of(task).predict = PredictConfig(per_frame=True, frame_rate=500)
    logits = torch.zeros(1, len(task.class_names), 32, 48)
    logits[0, 1, :8], logits[0, 2, 8:] = 1, 1
    task.predict(Path("clip.mp4"), Path("out"), lambda _: {"student": logits})
    fractions = dict.fromkeys(task.class_names, 0) | dict(
        zip(task.class_names[1:3], (0.25, 0.75), strict=True)
    )
    last = {name: float(x) for name, x in read_table("out/clip.csv")[-1].items()}
    assert last == {"frame": 1, "seconds": 0.002} | fractions
    assert {"labels/clip_000001.png", "overlays/clip_000000.png", "clip.mp4"} < written()


def test_masks_are_tracked_in_each_video_of_a_folder_beside_its_images():
    write_png(Path("in/photo.png"), grey_frames(1)[0])
    write_video("in/clip.mp4", grey_frames(3))
    task, lefts = build_task("task=mask_rcnn", "data.test_short_side=32"), iter([0, 2, 4, 6])

    def infer(_):
        left = next(lefts)
        boxes = torch.tensor([[left, 0, left + 10, 8.0], [30, 20, 40, 30], [0, 20, 9, 30]])
        found = {"labels": torch.tensor([2, 4, 4]), "scores": torch.tensor([0.9, 0.8, 0.1])}
        return [found | {"boxes": boxes, "masks": torch.ones(3, 1, 2, 2)}]

    task.predict(Path("in"), Path("out"), infer)
    assert written() == {"photo.png", "clip.mp4", "clip.csv", "results.json"}
    rows = read_table("out/clip.csv")
    assert ",".join(rows[0]) == "frame,seconds,track,class,score,left,top,width,height,area"
    assert [",".join(x.values()) for x in rows[-2:]] == [
        "2,0.08,1,rectangle,0.9,6.0,0.0,10.0,8.0,80",
        "2,0.08,2,star,0.8,30.0,20.0,10.0,10.0,100",
    ]
    results = json.loads(Path("out/results.json").read_text())
    assert [x.get("track") for x in results] == [None] * 3 + [1, 2] * 3


@pytest.mark.parametrize(("score", "is_named"), [(0.5, False), (0.01, True)])
def test_an_empty_table_is_blamed_on_the_keys_that_emptied_it(score, is_named, caplog):
    write_video("clip.mp4", grey_frames(2))
    task = build_task("task=mask_rcnn", "data.test_short_side=32", f"task.overlay_score={score}")
    nothing = {"labels": torch.zeros(0).long(), "scores": torch.zeros(0)}
    nothing |= {"boxes": torch.zeros(0, 4), "masks": torch.zeros(0, 1, 2, 2)}
    task.predict(Path("clip.mp4"), Path("out"), lambda _: [nothing])
    assert f"scores task.overlay_score={score}" in caplog.text
    assert ("task.model.min_score=0.05" in caplog.text) == is_named


def test_flow_needs_no_training_and_can_leave_out_the_frames_files():
    write_video("clip.mp4", panning(3, speed=3), crf="10")
    options = ["mode=predict", "task=optic_flow", "input=clip.mp4", "precision=fp32"]
    folder = run(*options, "predict.per_frame=false")["folder"] / "predictions"
    assert written(folder) == {"clip.mp4", "clip.csv"}
    rows = read_table(folder / "clip.csv")
    assert [float(x["camera_speed"]) for x in rows] == pytest.approx([3, 3], abs=0.2)
    assert all(float(x["moving_fraction_without_camera"]) < 0.02 for x in rows)


def test_untrained_flow_does_not_depend_on_the_seed():
    write_video("clip.mp4", panning(2, speed=3), crf="10")
    options = ["mode=predict", "task=optic_flow", "input=clip.mp4", "precision=fp32", "device=cpu"]
    first, second = (run(*options, f"seed={x}", folder=f"out{x}")["folder"] for x in (0, 1))
    name = "predictions/clip_000000.flo"
    assert (first / name).read_bytes() == (second / name).read_bytes()


def test_a_flow_movie_has_one_colour_scale():
    speeds = [2, 8, 8, 8, 8, 8, 2]
    frames = torch.stack([torch.full((3, 32, 32), 20 * x) for x in [*speeds, 0]]).byte()
    write_video("clip.mp4", frames, crf="0")

    def infer(batch):
        speed = (batch["image"][0, 0].mean() * 255 / 20).round()
        return {"flow": torch.tensor([speed, 0]).view(1, 2, 1, 1).expand(1, 2, 32, 32)}

    build_task("task=optic_flow").predict(Path("clip.mp4"), Path("out"), infer)
    green = read_movie("out/clip.mp4")[0][:, 1, 16, 48]  # to the right is red
    assert green.tolist() == pytest.approx([255 * (1 - x / 8) for x in speeds], abs=8)


def test_files_that_would_fill_the_disk_are_refused_at_the_start(monkeypatch, capsys):
    write_video("clip.mp4", grey_frames(10))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100_000))
    error = refusal(capsys, "mode=predict", "task=optic_flow", "input=clip.mp4", "output_dir=out")
    assert "predict.per_frame=false" in error and not Path("out").exists()


def test_videos_whose_results_would_replace_each_other_are_refused():
    Path("in").mkdir()
    write_video("in/clip.mp4", grey_frames(2)), write_video("in/clip.mkv", grey_frames(2))
    with pytest.raises(ValueError, match=r"would both write clip\.mp4"):
        build_task("task=optic_flow").predict(Path("in"), Path("out"), None)


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [
        (["task=domain_adaptation"], "checkpoint=RUN"),
        (["task=optic_flow", "task.model.name=pwc_lite"], "checkpoint=RUN"),
        pytest.param(["task=mask_rcnn"], "task.model.weights=FILE", marks=pytest.mark.slow),
    ],
)
def test_random_weights_predict_nothing_and_leave_no_folder(overrides, cure, capsys):
    write_video("clip.mp4", grey_frames(2))
    assert cure in refusal(capsys, "mode=predict", "input=clip.mp4", "output_dir=out", *overrides)
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "label", "name"), [("mask", 18, "dog"), ("keypoint", 1, "person")]
)
def test_an_rcnn_with_no_checkpoint_is_torchvisions_from_its_cache(head, label, name):
    """The cached file is made here, from a model that finds one class everywhere."""
    models = torchvision.models
    stock = models.get_model(f"{head}rcnn_resnet50_fpn", weights_backbone=None).eval()
    scores = stock.roi_heads.box_predictor.cls_score
    scores.weight.data.zero_(), scores.bias.data.zero_()[label].fill_(20)
    stock.backbone.body.conv1.weight.data.zero_()  # random features would overflow
    url = models.get_model_weights(f"{head}rcnn_resnet50_fpn").COCO_V1.url
    cached = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    cached.parent.mkdir(parents=True)
    torch.save(stock.state_dict(), cached)
    write_video("clip.mp4", grey_frames(1))
    small = ["data.test_short_side=64", "task.model.test_proposals.after_nms=2", "precision=fp32"]
    summary = run("mode=predict", f"task={head}_rcnn", "input=clip.mp4", *small)
    assert summary["pretrained"] == {"model": url}
    rows = read_table(summary["folder"] / "predictions/clip.csv")
    assert {x["class"] for x in rows} == {name} and ("left_ear_x" in rows[0]) == (head != "mask")
    results = json.loads((summary["folder"] / "predictions/results.json").read_text())
    assert {x["category_id"] for x in results} == {label}


_PRINT_PEAK_MEMORY = """
import pathlib, re, sys
from amp_zoo.cli.main import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.learning
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss would count the parent's memory")
@pytest.mark.parametrize("task", ["optic_flow", "keypoint_rcnn"])
def test_a_clip_ten_times_as_long_needs_no_more_memory(task, real_data):
    """To keep just the frames of the longer clip would take 170 MiB more."""
    frames, _ = read_movie(real_data / "flow/video/m3v1mp4.mp4")
    model = f"task={task}" if task == "optic_flow" else f"checkpoint={stored_run(task)}"
    peaks = []
    for count in (20, 200):
        write_video("clip.mp4", frames[:count], preset="ultrafast")
        command = ["mode=predict", model, "input=clip.mp4", "precision=fp32", "device=cpu"]
        command += ["data.max_side=160", "predict.per_frame=false"]
        script = [sys.executable, "-c", _PRINT_PEAK_MEMORY, *command]
        peaks.append(int(subprocess.check_output(script).split()[-1]))
    print(f"{task}: {peaks}")
    assert peaks[1] < 1.05 * peaks[0]
