"""The classical steps, the measure of motion, and what is chosen from it."""

import logging
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import amp_zoo
from amp_zoo.data.images import to_float, write_png
from amp_zoo.data.photos import sample_photos
from amp_zoo.tasks.optic_flow import matching
from amp_zoo.tasks.optic_flow.data.formats import read_flow
from amp_zoo.tasks.optic_flow.motion import classical_flow, measure_motion
from amp_zoo.tasks.optic_flow.networks.upsampling import ConvexUpsampling
from amp_zoo.tasks.optic_flow.task import OpticFlow
from tests.helpers import build_task, job, run


def moving_photo(shift, size=(160, 192)):
    """Two frames whose content moves `shift` pixels to the right."""
    photo = to_float(sample_photos("train", 384)[0])
    return torch.stack([photo[:, 40 : 40 + size[0], x : x + size[1]] for x in (60, 60 - shift)])


def write_clip(frames):
    for number, frame in enumerate(frames):
        write_png(Path(f"clip/{number}.png"), frame)
    return ["data=video", "data.root=clip"]


def waves(shift_x=0.0, shift_y=0.0):
    y, x = torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij")
    return (0.3 * torch.sin(0.4 * (x - shift_x)) + 0.3 * torch.sin(0.3 * (y - shift_y)))[None, None]


def test_lucas_kanade_finds_a_fraction_of_a_pixel():
    step, _ = matching.LucasKanade()(waves(), waves(0.3, -0.2), torch.ones(1, 1, 32, 32))
    pixels = matching.BLOCK * step[0, :, 2:-2, 2:-2]
    expected = torch.tensor([0.3, -0.2]).view(2, 1, 1).expand_as(pixels)
    torch.testing.assert_close(pixels, expected, atol=0.01, rtol=0)


def test_lucas_kanade_needs_fp32_where_an_image_is_flat():
    flat = torch.zeros(1, 1, 8, 8, dtype=torch.float16)
    for kept, is_finite in (([], False), ([""], True)):
        with amp_zoo.autocast(module := matching.LucasKanade(), keep_fp32=kept):
            assert module(flat, flat, flat + 1)[0].isfinite().all() == is_finite


def test_propagation_mends_a_wrong_vector_and_keeps_the_right_ones():
    scene = 0.2 * torch.rand(1, 1, 48, 56)
    right = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).repeat(1, 1, 12, 12)  # one block
    wrong = right.clone()
    wrong[..., 5:7, 5:7] = -2
    mended = matching.Propagation()(scene[..., 4:52], scene[..., :48], wrong)
    torch.testing.assert_close(mended[..., :-1], right[..., :-1], atol=0.01, rtol=0)


def test_learned_upsampling_starts_near_bilinear_and_can_make_a_sharp_edge():
    upsampling, flow = ConvexUpsampling(3), torch.zeros(1, 2, 4, 4)
    flow[:, 0, :, 2:] = 1
    features = torch.randn(1, 3, 4, 4)
    bilinear = F.interpolate(4 * flow, scale_factor=4, mode="bilinear")
    torch.testing.assert_close(upsampling(flow, features), bilinear, atol=0.12, rtol=0)
    upsampling.logits.bias.data.view(9, 16)[4] = 30  # each pixel's own block
    torch.testing.assert_close(upsampling(flow, features), F.interpolate(4 * flow, scale_factor=4))


@pytest.mark.parametrize("shift", [0, 3, 14, 30])
def test_the_motion_of_a_shifted_photo_is_measured(shift):
    assert measure_motion([moving_photo(shift)]).pixels == pytest.approx(shift, abs=1, rel=0.1)


def test_a_change_of_exposure_is_no_motion():
    first, second = moving_photo(5)[:, None]
    flow = classical_flow(first, 0.7 * second + 0.1)
    assert flow.flatten(2).median(2)[0][0].tolist() == pytest.approx([5, 0], abs=0.05)


@pytest.mark.parametrize(("shift", "crop", "levels"), [(2, (64, 64), 4), (20, (128, 128), 5)])
def test_the_crop_and_the_depth_follow_the_motion(shift, crop, levels, caplog):
    task = build_task(*write_clip(moving_photo(shift)))
    assert task.train_data("train")[0]["pixels"].shape[1:3] == crop
    assert task.model.levels == levels
    assert "reach" not in caplog.text


@pytest.mark.parametrize(
    ("on_files", "override", "name"),
    [
        (False, "seed=0", "pwc_lite"),
        (False, "task.model.shared_pyramid.level_dropout=0", "shared_pyramid"),
        (True, "seed=0", "shared_pyramid"),
        (True, "task.model.pwc_lite.radius=2", "pwc_lite"),  # its default value
        (True, "task.model.pwc_lite.radius=3", "pwc_lite"),
    ],
)
def test_a_typed_key_chooses_its_network_whatever_its_value(on_files, override, name):
    chosen = job(*(write_clip(moving_photo(0)) if on_files else []), override)
    assert chosen.config.task["model"]["name"] == name
    assert chosen.composition.warnings == []


def test_a_typed_key_of_another_network_is_warned_of():
    chosen = job("task.model.name=shared_pyramid", "task.model.pwc_lite.weights=ar.tar")
    assert chosen.composition.warnings == [
        "The task.model.pwc_lite. keys have no effect, as the network is shared_pyramid."
    ]


@pytest.mark.parametrize(("shift", "is_lost"), [(4, False), (30, True)])
def test_a_fast_object_under_a_fixed_camera_is_warned_of(shift, is_lost, caplog):
    frames, thing = moving_photo(0), to_float(sample_photos("train", 384)[2][:, 60:100, 100:140])
    for frame, left in zip(frames, (40, 40 + shift), strict=True):
        frame[:, 60:100, left : left + 40] = thing
    build_task(*write_clip(frames)).train_data("train")
    assert ("Some motion is beyond the network's reach" in caplog.text) == is_lost


def test_predicting_on_faster_footage_names_the_depth_that_follows_it(capsys):
    folder = run(*write_clip(moving_photo(2)), "trainer.steps=1", "trainer.batch_size=1")["folder"]
    write_clip(moving_photo(40, size=(256, 256)))
    predict = ["mode=predict", f"checkpoint={folder}", "input=clip"]
    run(*predict)
    cure = re.search(r"task\.model\.shared_pyramid\.levels=\d+", "".join(capsys.readouterr()))[0]
    (written,) = Path(run(*predict, cure)["folder"]).rglob("*.flo")
    assert "reach" not in "".join(capsys.readouterr())
    assert read_flow(written)[0].median() == pytest.approx(40, abs=0.5)


@pytest.mark.parametrize("override", ["task.model.name=pwc_lite", "data.crop=[32,32]"])
def test_motion_beyond_the_reach_is_warned_of(override, caplog):
    with caplog.at_level(logging.WARNING):
        build_task(*write_clip(moving_photo(30)), override).train_data("train")
    assert "beyond the network's reach" in caplog.text
    assert "data.max_side" in caplog.text


def test_unrelated_frames_are_warned_of(caplog):
    frames = [to_float(x[:, :160, :192]) for x in sample_photos("train", 384)[:2]]
    build_task(*write_clip(frames)).train_data("train")
    assert "can be found in the next" in caplog.text


def test_a_checkpoint_follows_fast_motion_with_the_depth_that_it_was_trained_for():
    frames = moving_photo(20)
    summary = run(*write_clip(frames), "trainer.steps=1", "trainer.batch_size=1")
    assert summary["facts"]["motion"]["pixels"] == pytest.approx(20, abs=1.5)
    Path("clip").rename("gone")
    model = amp_zoo.load(summary["folder"])
    assert model.network.levels == 5
    flow = model.predict(*frames)
    assert flow.flatten(1).median(1)[0].tolist() == pytest.approx([20, 0], abs=0.2)


def predicted_flow(*overrides):
    summary = run("mode=predict", "input=clip", "precision=fp32", *overrides)
    (written,) = Path(summary["folder"]).rglob("*.flo")
    return read_flow(written)


def test_with_no_checkpoint_the_random_weights_play_no_part():
    write_clip(moving_photo(20))
    first, second = (predicted_flow("task=optic_flow", f"seed={seed}") for seed in (0, 1))
    assert torch.equal(first, second)
    assert first[0].median() == pytest.approx(20, abs=0.2)


def test_a_subclass_with_its_own_restore_predicts_with_its_trained_weights(monkeypatch):
    monkeypatch.setattr(OpticFlow, "restore", classmethod(lambda cls, config, facts: cls(config)))
    one_step = ["precision=fp32", "trainer.steps=1", "trainer.batch_size=1"]
    folder = run(*write_clip(moving_photo(2)), *one_step)["folder"]
    expected = amp_zoo.load(folder).predict("clip/0.png", "clip/1.png")
    torch.testing.assert_close(predicted_flow(f"checkpoint={folder}"), expected)
