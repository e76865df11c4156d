import shutil

import pytest
import torch

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.images import write_png
from amp_zoo.data.record import DataRecord
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.data.datasets import FlowData, load_data
from amp_zoo.tasks.optic_flow.data.formats import write_flo
from amp_zoo.tasks.optic_flow.geometry import warp
from amp_zoo.tasks.optic_flow.metrics import score_pair, summarize_pairs
from amp_zoo.tasks.optic_flow.visualise import flow_colours
from tests.helpers import build_task, run
from tests.tasks.device_checks import finished


class Finished:
    def __init__(self, task, samples):
        self.task, self.samples = task, samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return finished(self.task, self.samples[index])


def data(*overrides, frame_count=2):
    """The task's data, with each sample as the network sees it."""
    task = build_task(*overrides)
    loaded = load_data(task.config.data, frame_count, BrokenFiles(), DataRecord())
    return FlowData(
        Finished(task, loaded.train), Finished(task, loaded.validation), loaded.has_target
    )


def warp_error(sample, factor=1.0):
    """The median difference between a frame and the next, warped by a multiple of true flow."""
    first, second = sample["image"][sample["pair"] : sample["pair"] + 2]
    flow = sample["target"]
    difference = first - warp(second[None], factor * flow.nan_to_num()[None])[0]
    return difference.abs().mean(0)[~flow[0].isnan()].median().item()


def write_flat_frames(folder, levels, size=(32, 40)):
    for number, level in enumerate(levels):
        write_png(folder / f"frame{number}.png", torch.full((3, *size), level, dtype=torch.uint8))


def levels(sample):
    frames = sample.get("frames", sample["image"])  # in training, without the colour jitter
    return sorted((frames.mean((1, 2, 3)) * 255).round().int().tolist())


@pytest.mark.parametrize("frame_count", [2, 5])
def test_synthetic_flow_is_the_motion_of_the_frames(frame_count):
    validation = data(frame_count=frame_count).validation
    scenes = [validation[index] for index in range(8)]
    errors = {x: sum(warp_error(scene, x) for scene in scenes) for x in (0, 0.9, 1, 1.1)}
    assert errors[1] < min(errors[0] / 4, errors[0.9], errors[1.1])


def test_the_stereo_pair_comes_last_with_its_true_flow():
    validation = data().validation
    stereo = validation[len(validation) - 1]
    assert stereo["group"] == "stereo"
    assert warp_error(stereo) < min(
        warp_error(stereo, 0) / 4, warp_error(stereo, 0.9), warp_error(stereo, 1.1)
    )


@pytest.mark.parametrize(
    ("layout", "folder", "pairs"),
    [
        ("middlebury", "middlebury", 2),
        ("sintel", "sintel", 1),
        ("kitti", "kitti", 1),
        ("chairs", "FlyingChairs", 1),
        ("chairs", ".", 1),
    ],
)
def test_each_layout_pairs_real_frames_with_their_flow(layout, folder, pairs, real_data):
    loaded = data(f"data={layout}", f"data.root='{real_data}/flow/{folder}'")
    assert (len(loaded.train), len(loaded.validation), loaded.has_target) == (pairs, pairs, True)
    assert set(loaded.train[0]) == {"frames", "image"}
    for index in range(pairs):
        assert warp_error(loaded.validation[index]) < 0.6 * warp_error(loaded.validation[index], 0)


def test_true_flow_never_reaches_the_loss(real_data, tmp_path):
    shutil.copytree(real_data / "flow/middlebury/other-data", tmp_path / "blind/other-data")
    labelled, blind = (
        run("data=middlebury", f"data.root={root}", "trainer.steps=3", "precision=fp32")
        for root in (real_data / "flow/middlebury", tmp_path / "blind")
    )
    assert labelled["weights_sha256"] == blind["weights_sha256"]
    assert (labelled["primary_metric"], blind["primary_metric"]) == ("epe", "photometric_error")
    assert labelled["metrics"]["zero_flow_epe"] == pytest.approx(2.53, abs=0.01)


def test_no_pair_spans_two_clips_and_the_ends_are_held_out(tmp_path, caplog):
    write_flat_frames(tmp_path / "clips/long", range(20))
    write_flat_frames(tmp_path / "clips/short", [100, 101, 102])
    write_flat_frames(tmp_path / "clips/still", [200])
    loaded = data("data=video", "data.root=clips")
    train = [levels(loaded.train[index]) for index in range(len(loaded.train))]
    assert train == [[n, n + 1] for n in [*range(17), 100, 101]]
    assert (len(loaded.validation), levels(loaded.validation[0])) == (1, [18, 19])
    assert "Left out 1 clips" in caplog.text
    assert loaded.train[0]["frames"].shape == (2, 3, 64, 64)


@pytest.mark.parametrize("marks", [b"1\n2\n1\n", b"\xef\xbb\xbf1\r\n2\r\n1"])
def test_chairs_follows_its_split_file(marks, tmp_path):
    for pair in (1, 2, 3):
        for frame in (1, 2):
            image = torch.full((3, 32, 32), pair, dtype=torch.uint8)
            write_png(tmp_path / f"data/0000{pair}_img{frame}.png", image)
        write_flo(tmp_path / f"data/0000{pair}_flow.flo", torch.zeros(2, 32, 32))
    (tmp_path / "FlyingChairs_train_val.txt").write_bytes(marks)
    loaded = data("data=chairs", "data.root=.")
    assert [levels(loaded.train[index]) for index in range(2)] == [[1, 1], [3, 3]]
    assert (len(loaded.validation), levels(loaded.validation[0])) == (1, [2, 2])


def test_a_wrong_folder_says_what_was_expected():
    with pytest.raises(UserError, match=r"data=sintel needs files like training/clean"):
        data("data=sintel", "data.root=.")


def test_metrics_by_hand():
    frame = torch.zeros(3, 1, 4)
    target = torch.tensor([[[3.0, 100, 10, torch.nan]], [[4.0, 0, 0, torch.nan]]])
    flow = torch.tensor([[[0.0, 104, 8, 99]], [[0.0, 0, 0, 99]]])  # errors of 5, 4 and 2
    still = torch.zeros(2, 1, 4)
    scores = [score_pair(frame, frame + 0.5, *x) for x in [(flow, target, ""), (still, still, "b")]]
    metrics = summarize_pairs(scores)
    assert metrics["epe"] == pytest.approx(11 / 3 / 2)
    assert metrics["zero_flow_epe"] == pytest.approx(115 / 3 / 2)
    assert metrics["fl_all"] == pytest.approx(1 / 7)  # 4 px is within 5% of 100
    assert metrics["photometric_error"] == pytest.approx(0.5)
    assert metrics["b_epe"] == 0


def test_flow_colours_are_white_at_rest_red_to_the_right_and_black_where_unknown():
    flow = torch.tensor([[[0.0, 2, 4, 9, torch.nan]], [[0.0, 0, 0, 0, 0]]])
    expected = torch.tensor([[1, 1, 1], [1, 0.5, 0.5], [1, 0, 0], [1, 0, 0], [0, 0, 0]])
    torch.testing.assert_close(flow_colours(flow, 4)[:, 0].T, expected, atol=0.01, rtol=0)


def test_moving_crops_find_the_motion_under_a_fixed_camera(tmp_path):
    frames = torch.zeros(2, 3, 480, 640, dtype=torch.uint8)
    frames[1, :, 400:408, 16:24] = 255
    for number, frame in enumerate(frames):
        write_png(tmp_path / f"clip/{number}.png", frame)

    def hits(fraction):
        samples = data("data=video", "data.root=clip", f"data.moving_crops={fraction}").train
        return sum(bool(samples[0]["frames"].any()) for _ in range(20))

    assert hits(0) <= 2
    assert hits(1) == 20
