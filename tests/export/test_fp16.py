"""`export.precision=amp`, and the names that an export carries."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import amp_zoo
from tests.export.test_graph import export, open_file, photo_frames
from tests.helpers import read_checkpoint, refusal, run
from tests.stored_runs import TASKS, stored_run

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
pytest.importorskip("onnxscript", reason="needs the onnx extra")
pytest.importorskip("onnxruntime", reason="needs the onnx extra")

AMP = "export.precision=amp"


class Layers(nn.Sequential):
    net = property(lambda self: self)

    def __init__(self, config):
        convolutions = (nn.Conv2d(*x, 1) for x in ((3, 100), (100, 100), (100, 3)))
        first, wide, last = convolutions
        super().__init__(first, nn.BatchNorm2d(100), nn.ReLU(), wide, last, nn.Sigmoid())
        self[1].running_var.uniform_(0.5, 2)


class Loud(nn.Module):
    def forward(self, x):
        x = 3000 * x
        return x * x / (x * x + 1e4)


class Overflows(nn.Sequential):
    net = property(lambda self: self)

    def __init__(self, config):
        super().__init__(nn.Conv2d(3, 3, 3, padding=1), Loud())


def convolution_dtypes(path):
    graph = onnx.load(path).graph
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    return [weights[x.input[1]].dtype.name for x in graph.node if x.op_type == "Conv"]


def test_weights_are_fp16_outside_the_fp32_set(checkpoint_of):
    from onnx.reference import ReferenceEvaluator

    from amp_zoo.export.strict_fp16 import run_node_by_node

    path = export(checkpoint := checkpoint_of(Layers), "onnx", AMP, "task.keep_fp32=[model.4]")
    assert convolution_dtypes(path) == ["float16", "float16", "float32"]
    (image,) = photo_frames((11, 7))
    expected = amp_zoo.load(checkpoint, device="cpu", precision="fp32").predict(image)
    torch.testing.assert_close(open_file(path)(image), expected, rtol=0, atol=1e-3)
    feed = {"image": image.numpy()}
    (by_numpy,) = ReferenceEvaluator(str(path)).run(None, feed)
    np.testing.assert_allclose(run_node_by_node(onnx.load(path), feed)[0], by_numpy, atol=2e-4)


def test_an_overflow_that_onnx_runtime_hides_is_refused_until_it_is_kept(checkpoint_of, capsys):
    checkpoint = checkpoint_of(Overflows)
    arguments = ("mode=export", f"checkpoint={checkpoint}", "export.format=onnx", AMP)
    error = refusal(capsys, *arguments, "output_dir=out")
    assert "not finite" in error and "precision.keep_fp32" in error and not Path("out").exists()
    path = export(checkpoint, "onnx", AMP, "precision.keep_fp32=[model.1]")
    assert convolution_dtypes(path) == ["float16"]
    assert "perceptual in amp: finished" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["state_dict", "pt2"])
def test_only_onnx_is_written_in_fp16(format, capsys):
    arguments = ("mode=export", f"checkpoint={stored_run('optic_flow')}", f"export.format={format}")
    assert "export.format=onnx" in refusal(capsys, *arguments, AMP)


def test_the_weights_come_with_their_names():
    classes = read_checkpoint(checkpoint := stored_run("keypoint_rcnn"))["facts"]["classes"]
    folder = run("mode=export", f"checkpoint={checkpoint}")["folder"]
    assert json.loads((folder / "names.json").read_text()) == {
        "format": 1,
        "class_names": ["background", *classes["names"]],
        "keypoint_names": list(classes["keypoints"]),
    }


@pytest.mark.learning
@pytest.mark.parametrize("task", TASKS)
def test_each_stored_run_is_exported_in_fp16(task, caplog):
    path = export(checkpoint := stored_run(task), "onnx", AMP)
    assert "FIXED SIZE" not in caplog.text or torch.__version__ < "2.14"
    assert convolution_dtypes(path).count("float16") > 10
    stored = {x.key: json.loads(x.value) for x in onnx.load(path).metadata_props}
    assert stored.get("class_names", []) == amp_zoo.load(checkpoint, device="cpu").class_names
