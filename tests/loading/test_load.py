"""`amp_zoo.load` predicts what `mode=predict` writes, here with the release's stored runs."""

import json
import os
import random
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.config_store import ConfigStore
from PIL import Image
from pycocotools import mask as coco_mask

import amp_zoo
from amp_zoo.data.images import resize, to_uint8, write_png
from amp_zoo.data.photos import sample_photos
from amp_zoo.precision.tf32 import tf32_allowed
from amp_zoo.tasks.optic_flow.data.formats import read_flow
from tests.cli.own_task import OWN, write_own_task
from tests.helpers import DEVICES, assert_identical, build_task, read_checkpoint, refusal, run
from tests.stored_runs import stored_run

SIZE = (75, 101)
FRAMES = ("in/0.png", "in/1.png")


@pytest.fixture(autouse=True)
def frames(isolated):
    image = resize(sample_photos("train", 512)[0], SIZE)
    frames = [image, image.roll(2, 2)]
    for name, frame in zip(FRAMES, frames, strict=True):
        write_png(Path(name), frame)
    return frames


def load_and_predict_files(task, source=FRAMES[0], device="cpu", **options):
    """Return the loaded model, and the folder that `mode=predict` wrote with the same options."""
    path = stored_run(task)
    keys = [f"{key}={value}" for key, value in {"device": device, **options}.items()]
    summary = run("mode=predict", f"checkpoint={path}", f"input={source}", *keys)
    return amp_zoo.load(path, device=device, **options), summary["folder"] / "predictions"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}, {"precision": "half"}], ids=str)
def test_flow_is_that_of_the_flo_file_in_each_precision(options, device):
    model, written = load_and_predict_files("optic_flow", "in", device, **options)
    flow = model.predict(*FRAMES)
    assert flow.shape == (2, *SIZE)
    assert flow.any()
    assert_identical(flow, read_flow(written / "0.flo"))


def test_a_restored_image_is_that_of_the_png():
    model, written = load_and_predict_files("perceptual", precision="fp32")
    image = model.predict(FRAMES[0])
    assert (image.shape, image.dtype) == ((3, *SIZE), torch.float32)
    assert np.array_equal(to_uint8(image).permute(1, 2, 0), Image.open(written / "0.png"))


def test_class_ids_are_those_of_the_label_map():
    model, written = load_and_predict_files("domain_adaptation", precision="fp32")
    classes = model.predict(FRAMES[0])
    assert 0 < classes.max() < len(model.class_names)
    assert np.array_equal(classes, Image.open(written / "labels/0.png"))


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools under NumPy 2
@pytest.mark.parametrize(
    "task", ["mask_rcnn", pytest.param("keypoint_rcnn", marks=pytest.mark.learning)]
)
def test_detections_are_those_of_results_json(task):
    model, written = load_and_predict_files(task)
    found, results = model.predict(FRAMES[0]), json.loads((written / "results.json").read_text())
    assert results
    assert found["scores"].tolist() == [x["score"] for x in results]
    classes = read_checkpoint(f"{task}-amp-seed0")["facts"]["classes"]
    assert model.keypoint_names == list(classes["keypoints"])
    names = dict(zip(classes["ids"], classes["names"], strict=True))
    for index, result in enumerate(results):
        assert model.class_names[found["labels"][index]] == names[result["category_id"]]
        x, y, width, height = result["bbox"]
        box = [x, y, x + width, y + height]
        assert found["boxes"][index].tolist() == pytest.approx(box, abs=0.011)
        if task == "mask_rcnn":
            mask = coco_mask.decode(result["segmentation"])
            assert np.array_equal(found["masks"][index, 0] > 0.5, mask)
        else:
            points = np.reshape(result["keypoints"], (-1, 3))  # with confidences, unlike ours
            np.testing.assert_allclose(found["keypoints"][index, :, :2], points[:, :2], atol=0.006)
            assert (found["keypoints"][index, :, 2] == 1).all()


@pytest.fixture
def flow_model():
    return amp_zoo.load(stored_run("optic_flow"), device="cpu", precision="fp32")


def test_every_kind_of_image_gives_the_files_flow(flow_model, frames):
    def turned(frame):
        image = Image.fromarray(frame.permute(1, 2, 0).numpy()).rotate(180)
        image.getexif()[0x0112] = 3
        return image

    expected = flow_model.predict(*FRAMES)
    assert_identical(flow_model.predict(*map(Image.open, FRAMES)), expected)
    for convert in (
        torch.Tensor.contiguous,
        turned,
        lambda x: (x / 255).requires_grad_(),
        lambda x: x.permute(1, 2, 0).numpy(),
        lambda x: x.flip(0).permute(1, 2, 0).numpy()[..., ::-1],  # from OpenCV's BGR
        lambda x: x.permute(1, 2, 0).numpy().astype(np.uint16) * 257,
        lambda x: torch.cat([x, x[:1]]),  # with alpha
    ):
        assert_identical(flow_model.predict(*map(convert, frames)), expected)
    grey = flow_model.predict(*(x[0] for x in frames))
    assert_identical(grey, flow_model.predict(*(x[:1].expand(3, -1, -1) for x in frames)))


def test_bad_images_are_refused_with_the_cause(flow_model, frames):
    first = frames[0]
    for second, cause in [
        (first[:, :9], "differ in size"),
        (first[None], r"one image, \(3, H, W\)"),
        (first.numpy(), r"one image, \(H, W, 3\)"),
        (first.float(), r"must be in \[0, 1\]"),
        (first * torch.nan, r"must be in \[0, 1\]"),
        (first.long(), "not int64"),
        ([first], "not list"),
        ("in/2.png", "does not exist"),
        ("in", "is a folder"),
    ]:
        with pytest.raises(amp_zoo.UserError, match=cause):
            flow_model.predict(first, second)
    with pytest.raises(amp_zoo.UserError, match="takes two frames, not 1"):
        flow_model.predict(first)


@pytest.mark.learning
def test_motionnet_takes_a_pair_or_a_stack(frames, caplog):
    model = ("task.model.name=motionnet", "task.model.motionnet={frames:3,width:2}")
    brief = ("trainer.steps=1", "trainer.batch_size=1", "data.val_samples=1", "data.max_side=128")
    run(*model, *brief, "precision=fp32", "data.crop=[32,32]", folder="run")
    loaded = amp_zoo.load("run/checkpoints/best.pt", device="cpu")
    flows = loaded.predict(*frames, frames[1])
    assert flows.shape == (2, 2, *SIZE)
    assert_identical(loaded.predict(*frames), flows[0])
    assert "the last is repeated" in caplog.text


def test_the_network_has_the_exported_weights(flow_model):
    folder = run("mode=export", "checkpoint=optic_flow-amp-seed0")["folder"]
    assert_identical(dict(flow_model.network.state_dict()), torch.load(folder / "weights.pth"))
    assert not flow_model.network.training


def test_the_process_is_left_as_it_was_even_inside_a_hydra_application():
    def state():
        with torch.autocast("cpu", torch.float16):  # the emulation would give CUDA's fp32
            softmax_dtype = torch.ones(2).half().softmax(0).dtype
        return [
            *(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            *(list(sys.path), dict(os.environ), sorted(Path().rglob("*")), softmax_dtype),
            *(torch.backends.cuda.matmul.fp32_precision, torch.is_grad_enabled()),
            *(torch.are_deterministic_algorithms_enabled(), hydra.compose("mine")),
        ]

    content = read_checkpoint(stored_run("optic_flow"))
    content["config"]["trainer"]["deterministic"] = True
    torch.save(content, "run.pt")
    Path("mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base=None), tf32_allowed(True):
        before = state()
        model = amp_zoo.load("run.pt", device="cpu", config_dir="in")
        flow = model.predict(*FRAMES)
        assert state() == before
    assert "stored_run" not in ConfigStore.instance().repo
    assert not any(x._forward_hooks or "forward" in vars(x) for x in model.network.modules())
    with torch.autocast("cpu", torch.bfloat16):
        assert_identical(model.predict(*FRAMES), flow)


def test_a_users_task_needs_its_folder_and_its_code_needs_trust():
    write_own_task()
    run(*OWN, "+task.network._target_=mine.build", "precision=fp32", folder="run")
    with pytest.raises(amp_zoo.UserError, match="Give the config_dir"):
        amp_zoo.load("run")
    with pytest.raises(amp_zoo.UserError, match=r"mine\.build.*trust_code=True"):
        amp_zoo.load("run", config_dir="my conf")
    model = amp_zoo.load("run", config_dir="my conf", trust_code=True)
    assert model.network.weight.item() == 1
    with pytest.raises(amp_zoo.UserError, match="inputs of Bowl"):
        model.predict(FRAMES[0])


def test_bad_arguments_are_refused():
    path = stored_run("optic_flow")
    with pytest.raises(amp_zoo.UserError, match="does not exist"):
        amp_zoo.load("nowhere")
    with pytest.raises(amp_zoo.UserError, match="Did you mean 'amp'"):
        amp_zoo.load(path, precision="fp16")
    with pytest.raises(amp_zoo.UserError, match="cuda:99"):
        amp_zoo.load(path, device="cuda:99")


def test_the_manuals_example_runs():
    Path("outputs").mkdir()
    stored_run("optic_flow").rename("outputs/clip")
    for frame, name in zip(FRAMES, ("frame10.png", "frame11.png"), strict=True):
        Path(frame).rename(name)
    page = (Path(__file__).parents[2] / "docs/using.md").read_text()
    exec(page.split("```py\n")[1].split("```")[0], names := {})
    assert names["flow"].shape == (2, *SIZE)


@pytest.mark.parametrize(
    "overrides", [("task=perceptual", "task.loss.feature_weight=0"), ("task=domain_adaptation",)]
)
def test_a_prediction_that_is_not_finite_is_refused_and_not_written(overrides):
    task, nan = build_task(*overrides), torch.full((1, 3, 8, 8), torch.nan)
    write_png(Path("a.png"), torch.rand(3, 8, 8))
    output = nan if "task=perceptual" in overrides else {"student": nan}
    with pytest.raises(amp_zoo.UserError, match=r"a\.png is not finite"):
        task.predict(Path("a.png"), Path("predictions"), lambda batch: output)
    assert not Path("predictions").exists()


@pytest.mark.parametrize("layer", ["backbone", "roi_heads.box_head", "roi_heads.mask_head"])
def test_an_overflow_in_an_rcnn_is_refused_and_not_taken_for_an_empty_image(layer, frames, capsys):
    path = stored_run("mask_rcnn")
    content = read_checkpoint(path)
    weights = [x for name, x in content["model"].items() if name.startswith(f"model.{layer}.")]
    next(x for x in weights if x.ndim > 1).fill_(torch.inf)
    torch.save(content, "spoiled.pt")
    error = refusal(capsys, "device=cpu", "mode=predict", "checkpoint=spoiled.pt", "input=in")
    assert "0.png is not finite" in error
    with pytest.raises(amp_zoo.UserError, match="not finite"):
        amp_zoo.load("spoiled.pt", device="cpu").predict(frames[0])
