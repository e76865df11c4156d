"""Every mode of every task with `device=cuda`, on a GPU or on the stand-in."""

import json
from pathlib import Path

import pytest
import torch

from amp_zoo.data.images import write_png
from tests.helpers import read_checkpoint, run

pytestmark = pytest.mark.cuda

TASKS = {
    "optic_flow": ("data.crop=[32,32]",),
    "perceptual": ("data.crop=[32,32]", "data.max_side=64", "task.loss.layers=[relu1_2]"),
    "mask_rcnn": ("data.short_sides=[64]", "data.test_short_side=64"),
    "keypoint_rcnn": ("data.short_sides=[64]", "data.test_short_side=64"),
    "domain_adaptation": (
        *("data.size=[48,48]", "data.crop=[48,48]"),
        "task.stages=[warmup,batch_norm,soft_labels,prototypes,stage1,distil1]",
    ),
}
BRIEF = (
    *("trainer.steps=4", "trainer.batch_size=2", "trainer.workers=1", "data.val_samples=2"),
    "precision.initial_scale=64",
)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_trained_resumed_evaluated_diagnosed_used_and_exported(task):
    trained = run(f"task={task}", *TASKS[task], *BRIEF, "device=cuda")
    assert (trained["backend"], trained["hardware"]["device"]) == ("native", "cuda")
    assert trained["skipped_steps"] == 0
    assert trained["weights_sha256"] != trained["initial_weights_sha256"]
    folder, metric = trained["folder"], trained["primary_metric"]

    resumed = run(f"resume={folder}", "trainer.steps=5", "device=cuda", folder=folder)
    assert (resumed["steps"], resumed["skipped_steps"]) == (5, 0)
    assert resumed["weights_sha256"] != trained["weights_sha256"]

    checkpoint = f"checkpoint={folder}"
    for device in ("cuda", "cpu"):
        scores = run("mode=evaluate", checkpoint, f"device={device}")["metrics"]
        assert scores[metric] == pytest.approx(resumed["metrics"][metric], rel=0.02, abs=0.005)

    diagnosed = run("mode=diagnose", checkpoint, "device=cuda")["folder"]
    diagnosis = json.loads((diagnosed / "diagnosis.json").read_text())
    assert (diagnosis["healthy"], diagnosis["emulated"]) == (True, False)
    assert diagnosis["half_flops_share"] > 0.5

    for name in ("a", "b"):
        write_png(Path(f"frames/{name}.png"), torch.rand(3, 50, 70))
    predicted = run("mode=predict", checkpoint, "input=frames", "device=cuda")["folder"]
    assert list((predicted / "predictions").rglob("a.png"))

    exported = torch.load(run("mode=export", checkpoint, "device=cuda")["folder"] / "weights.pth")
    stored = read_checkpoint(folder)["model"].values()
    first = next(x for x in exported.values() if isinstance(x, torch.Tensor))
    assert first.device.type == "cpu"
    assert any(torch.equal(first, x) for x in stored if isinstance(x, torch.Tensor))


def test_the_main_job_sees_the_same_batches_on_a_gpu_as_on_a_cpu():
    on_cpu, on_gpu = (
        run("task=optic_flow", "precision=amp", *BRIEF, f"device={device}")
        for device in ("cpu", "cuda")
    )
    assert on_gpu["batches_sha256"] == on_cpu["batches_sha256"]
    assert on_gpu["metrics"] == pytest.approx(on_cpu["metrics"], rel=0.02)
