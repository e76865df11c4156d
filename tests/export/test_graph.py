"""`export.format=onnx` and `pt2`, opened as a user would, at sizes that the check does not use."""

import importlib.util
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import amp_zoo
from amp_zoo.data.images import resize
from amp_zoo.data.photos import sample_photos
from amp_zoo.export import formats
from tests.cli.own_task import OWN, Bowl, write_own_task
from tests.helpers import build_task, read_checkpoint, refusal, run
from tests.stored_runs import TASKS, stored_run

needs_onnx = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))),
    reason="needs the onnx extra",
)
FORMATS = ["pt2", pytest.param("onnx", marks=needs_onnx)]
PT2_FIRST = ["pt2", pytest.param("onnx", marks=[needs_onnx, pytest.mark.learning])]


def photo_frames(size, count=1):
    image = resize(sample_photos("validation", 512)[0] / 255, size).clamp(0, 1)
    return [image.roll(n, 2).contiguous() for n in range(count)]


def export(checkpoint, format, *overrides):
    arguments = ("mode=export", f"checkpoint={checkpoint}", f"export.format={format}", *overrides)
    return run(*arguments)["folder"] / f"model.{format}"


def open_file(path):
    """Return a function that runs an exported file."""
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def call(*images):
        feed = {
            x.name: image.numpy() for x, image in zip(session.get_inputs(), images, strict=True)
        }
        outputs = zip(session.get_outputs(), session.run(None, feed), strict=True)
        named = {output.name: torch.from_numpy(values) for output, values in outputs}
        return named if len(named) > 1 else named.popitem()[1]

    return call


def assert_holds_no_path(path):
    contents = [path.read_bytes()]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            contents = [archive.read(name) for name in archive.namelist()]
    for folder in (Path(amp_zoo.__file__).parents[1], Path(torch.__file__).parent, Path.cwd()):
        assert not any(bytes(folder) in content for content in contents), folder


def assert_predicts_as_loaded(path, checkpoint, sizes, count=1):
    assert_holds_no_path(path)
    model, exported = amp_zoo.load(checkpoint, device="cpu", precision="fp32"), open_file(path)
    for size in sizes:
        images = photo_frames(size, count)
        actual, expected = exported(*images), model.predict(*images)
        if isinstance(expected, dict):
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3)
        elif expected.is_floating_point():
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * expected.abs().max())
        else:
            assert actual.shape == expected.shape
            assert (actual != expected).float().mean() < 1e-3


def with_new_weights(task, *overrides):
    """Return a checkpoint of a task with random weights, without training it."""
    content = read_checkpoint(stored_run("optic_flow"))
    built = build_task(f"task={task}", *overrides)
    config = built.config.model_dump(mode="json")
    content["config"] |= {"data": config.pop("data"), "task": {"name": task, **config}}
    torch.save(content | {"model": built.state_dict()}, "new.pt")
    return "new.pt"


class Tiny(nn.Conv2d):
    """Stands in for a user's image-to-image network."""

    def __init__(self, config):
        super().__init__(3, 3, 3, padding=1)

    net = property(lambda self: self)

    def forward(self, images):
        return super().forward(images).sigmoid()


class BranchesOnTheSize(Tiny):
    def forward(self, images):
        return super().forward(images if images.shape[3] > images.shape[2] else 1 - images)


class NeedsEvenSides(Tiny):
    def forward(self, images):
        halved = nn.functional.avg_pool2d(images, 2)
        return super().forward(images - nn.functional.interpolate(halved, scale_factor=2))


class Noisy(Tiny):
    def forward(self, images):
        return super().forward(images + torch.rand_like(images))


@pytest.mark.parametrize("format", FORMATS)
def test_a_network_is_exported_for_any_size(format, checkpoint_of, capsys):
    path = export(checkpoint := checkpoint_of(Tiny), format)
    assert path.name in capsys.readouterr().out.replace("\n", "")
    assert path.stat().st_size < 50_000  # the loss's VGG is not in it
    assert_predicts_as_loaded(path, checkpoint, [(1, 7), (90, 61)])


@pytest.mark.learning
@pytest.mark.parametrize("format", FORMATS)
def test_sizes_that_the_network_itself_refuses_do_not_fix_the_size(format, checkpoint_of, caplog):
    path = export(checkpoint := checkpoint_of(NeedsEvenSides), format)
    assert "the original fails at 203×301, 331×142, 33×47" in caplog.text
    assert_predicts_as_loaded(path, checkpoint, [(6, 10), (90, 62)])


@pytest.mark.parametrize("format", PT2_FIRST)
def test_a_network_that_branches_on_the_size_gets_a_fixed_one(format, checkpoint_of, caplog):
    path = export(checkpoint := checkpoint_of(BranchesOnTheSize), format)
    assert "FIXED SIZE of height 32 and width 48" in caplog.text
    assert_predicts_as_loaded(path, checkpoint, [(32, 48)])
    with pytest.raises(Exception, match=r"Guard failed|to be equal to|invalid dimensions"):
        open_file(path)(*photo_frames((48, 32)))


@pytest.mark.parametrize("format", FORMATS)
def test_the_file_holds_the_names(format):
    names = {"class_names": ["background", "Maus"], "keypoint_names": ["Schnäuzchen", 'a "b"']}
    content = formats.serialise(
        nn.ReLU(), [torch.rand(3, 2, 2)], format, ["x"], ["y"], names, False
    )
    if format == "pt2":
        torch.export.load(io.BytesIO(content), extra_files=(stored := dict.fromkeys(names, "")))
    else:
        from onnxruntime import InferenceSession

        stored = InferenceSession(content).get_modelmeta().custom_metadata_map
    assert {key: json.loads(stored[key]) for key in names} == names


def test_a_size_can_be_chosen(checkpoint_of, caplog):
    path = export(checkpoint := checkpoint_of(BranchesOnTheSize), "pt2", "export.size=[50,40]")
    assert "FIXED SIZE" not in caplog.text
    assert_predicts_as_loaded(path, checkpoint, [(50, 40)])


def test_an_export_that_disagrees_is_not_written(checkpoint_of, capsys):
    arguments = ("mode=export", f"checkpoint={checkpoint_of(Noisy)}", "export.format=pt2")
    assert "its restored is off by" in refusal(capsys, *arguments, "output_dir=out")
    assert not Path("out").exists()


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_a_users_file_is_spared(format, capsys):
    Path("out").mkdir()
    (mine := Path(f"out/model.{format}")).write_text("mine")
    arguments = ("mode=export", f"checkpoint={stored_run('optic_flow')}", "output_dir=out")
    assert mine.name in refusal(capsys, *arguments, f"export.format={format}")
    assert mine.read_text() == "mine"


def test_a_missing_package_is_named_with_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    arguments = ("mode=export", f"checkpoint={stored_run('optic_flow')}", "export.format=onnx")
    assert "onnxruntime: pip install '.[onnx]'" in refusal(capsys, *arguments)


def test_a_users_task_says_why_it_cannot(capsys):
    write_own_task()
    run(*OWN, "precision=fp32", folder="run")
    error = refusal(capsys, *OWN, "mode=export", "checkpoint=run", "export.format=pt2")
    assert "inputs of Bowl" in error


@pytest.mark.parametrize("format", PT2_FIRST)
def test_the_manuals_predictor_lets_a_users_task_predict_and_export(format, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own_task.md").read_text()
    exec(page.split("```py\n")[1].split("```")[0], names := {})
    monkeypatch.setattr(Bowl, "predictor", names["Digits"].predictor)
    net = nn.Sequential(nn.Conv2d(3, 10, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    monkeypatch.setattr(Bowl, "net", net, raising=False)
    write_own_task()
    run(*OWN, "precision=fp32", folder="run")
    model = amp_zoo.load("run", device="cpu", config_dir="my conf")
    (image,) = photo_frames((20, 31))
    logits = net(image[None] - 0.5)[0]
    expected = {"digit": logits.argmax(), "probabilities": logits.softmax(0)}
    torch.testing.assert_close(model.predict(image), expected)
    folder = run(*OWN, "mode=export", "checkpoint=run", f"export.format={format}")["folder"]
    torch.testing.assert_close(open_file(folder / f"model.{format}")(image), expected)


@pytest.mark.learning
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("task", TASKS)
def test_each_stored_run_is_exported_for_any_size(task, format, caplog):
    path = export(checkpoint := stored_run(task), format)
    if task == "optic_flow" and torch.__version__ < "2.14" and "FIXED SIZE" in caplog.text:
        size = read_checkpoint(checkpoint)["config"]["data"]["crop"]
        assert_predicts_as_loaded(path, checkpoint, [size], count=2)
        with pytest.raises(Exception, match=r"Guard failed|to be equal to|invalid dimensions"):
            open_file(path)(*photo_frames((150, 97), 2))
        return
    assert "FIXED SIZE" not in caplog.text
    assert "Nothing was detected" not in caplog.text
    sizes = [(9, 14), (64, 96), (150, 97), (40, 700), (400, 900)]
    if (task, format) == ("perceptual", "pt2"):
        assert "a side of under 33 pixels" in caplog.text
        sizes[0] = (33, 33)
    assert_predicts_as_loaded(path, checkpoint, sizes, count=2 if task == "optic_flow" else 1)
    if format == "pt2":
        script = "import sys, torch, torchvision; sys.modules['amp_zoo'] = None;"
        script += "torch.export.load(sys.argv[1]).module()"
        subprocess.run([sys.executable, "-c", script, path], check=True)


@pytest.mark.learning
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        (["task.model.name=motionnet", "task.model.motionnet={frames:3,width:4}"], 3),
        (["task.model.name=raft_small", "task.model.raft_small.iterations=2"], 2),
        (
            ["task.model.name=shared_pyramid", "task.model.shared_pyramid={levels:2,iterations:1}"],
            2,
        ),
    ],
    ids=["motionnet", "raft_small", "shared_pyramid"],
)
def test_the_other_flow_networks_are_exported_for_any_size(overrides, count, format, caplog):
    path = export(checkpoint := with_new_weights("optic_flow", *overrides), format)
    assert "FIXED SIZE" not in caplog.text
    assert_predicts_as_loaded(path, checkpoint, [(20, 31), (150, 97)], count)


@pytest.mark.learning
@pytest.mark.parametrize("format", FORMATS)
def test_an_rcnn_that_detects_nothing_returns_empty_tensors_and_a_warning(format, caplog):
    path = export(stored_run("mask_rcnn"), format, "task.model.min_score=0.999")
    assert "no detection was compared" in caplog.text
    assert open_file(path)(*photo_frames((50, 70)))["masks"].shape == (0, 1, 50, 70)
