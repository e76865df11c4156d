"""R-CNN compiles once for all sizes, and adds no host wait to torchvision's."""

import copy
import functools
import traceback

import pytest
import torch

from amp_zoo.engine.support import replay
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.torch_private import compilation_count
from tests.helpers import build_task, run
from tests.tasks.rcnn.samples import BRIEF, TASKS
from tests.tasks.steps import build_step, compiled, flat_gradient

PROGRESS = Progress(0, "train", 0, 1)


def batch_of(task, size, objects):
    """Two images. The first's objects are too small for any proposal, so each is one RoI."""
    corners = 3.0 * torch.arange(objects)[:, None].expand(-1, 2)
    target = {"boxes": torch.cat([corners, corners + 2], 1), "labels": torch.ones(objects).long()}
    if task.head == "mask":
        target["masks"] = torch.ones(objects, *size, dtype=torch.uint8)
    else:
        points = torch.cat([corners + 1, torch.ones(objects, 1)], 1)
        target["keypoints"] = points[:, None].repeat(1, len(task.classes.keypoints), 1)
    empty = {name: values[:0] for name, values in target.items()}
    return {"image": list(torch.rand(2, 3, *size)), "target": [target, empty]}


@pytest.mark.parametrize(
    ("precision", "device"),
    [("fp32", "cpu"), pytest.param("amp", "cuda", marks=pytest.mark.standin)],
)
@pytest.mark.parametrize("head", TASKS)
@pytest.mark.slow
def test_other_image_sizes_and_numbers_of_rois_compile_nothing(
    head, precision, device, monkeypatch
):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    task, rois = build_task(TASKS[head], "task.model.regions_per_image=80"), []
    pool = task.model.roi_heads.get_submodule(f"{head}_roi_pool")
    pool.register_forward_hook(lambda module, inputs, output: rois.append(len(output)))
    step, graphs = build_step(task, "train", precision, device), [compilation_count()]
    cases = [((96, 96), 0), ((128, 192), 1), ((224, 96), 2), ((40, 200), 5), ((160, 128), 20)]
    with step.policy.applied_to(task, task.keep_fp32), compiled(step):
        for size, objects in cases:
            assert step([batch_of(task, size, objects)], PROGRESS).finite
            graphs.append(compilation_count())
    assert rois == [objects for _, objects in cases]
    assert graphs[1:] == [graphs[0] + len(task.compiled_methods)] * len(cases)
    assert len(task.compiled_methods) == 6


@pytest.mark.standin
@pytest.mark.parametrize("head", TASKS)
def test_a_run_with_several_sizes_never_recompiles(head, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    sizes = ["data.short_sides=[96,128,160,200]", "data.test_short_side=96", "trainer.steps=6"]
    summary = run(TASKS[head], *BRIEF, *sizes, "device=cuda", "trainer.compile=true")
    assert len(summary["compiled"]) == 6
    assert (summary["recompilations"], summary["skipped_steps"]) == (0, 0)


@pytest.mark.standin
@pytest.mark.parametrize("head", TASKS)
def test_beyond_the_engines_one_wait_all_are_torchvisions(head):
    import counting
    import standin

    def note_the_caller(name, text, size):
        if counting.waits(name.split("::")[1].split(".")[0], text.split(";")):
            files = [frame.filename for frame in traceback.extract_stack()]
            ours = [index for index, file in enumerate(files) if "/amp_zoo/" in file]
            callers.append(files[ours[-1] :] if ours else [])

    task, callers = build_task(TASKS[head], "data.short_sides=[300]"), []
    batch = task.collate([task.train_data("train")[index] for index in range(2)])
    step = build_step(task, "train", "amp", "cuda")
    with step.policy.applied_to(task, task.keep_fp32):
        step([batch], PROGRESS)
        with standin.observed(note_the_caller):
            task.train()
            assert step([batch], PROGRESS).finite

    def is_in_detection(files):
        """The transform does not count: `NormaliseAndPad` is there to avoid its waits."""
        detection = [file for file in files if "/torchvision/models/detection/" in file]
        return bool(detection) and not detection[-1].endswith("transform.py")

    others = [files for files in callers if not is_in_detection(files)]
    assert len(others) == 1 and "/amp_zoo/engine/" in others[0][0]
    assert len(callers) > 10


@pytest.mark.learning
@pytest.mark.parametrize("head", TASKS)
def test_inductors_gradients_are_the_uncompiled_ones(head):
    task = build_task(TASKS[head], "task.model.regions_per_image=80")
    plain = build_step(copy.deepcopy(task), "train", "fp32", "cpu")
    step = build_step(task, "train", "fp32", "cpu")
    graphs = [compilation_count()]
    with compiled(step):
        # On a CPU, Inductor compiles again when a sum passes 4096 values. Here none crosses that.
        for size, objects in [((128, 160), 3), ((192, 96), 1), ((96, 96), 0), ((160, 192), 20)]:
            batch = batch_of(task, size, objects)
            expected = replay.backward(plain, [batch], PROGRESS)
            losses = replay.backward(step, [batch], PROGRESS)
            torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
            graphs.append(compilation_count())
            for name in task.compiled_methods:
                path = name.removesuffix(".dynamic_forward")
                gradient, truth = (flat_gradient(x.task.get_submodule(path)) for x in (step, plain))
                # Rounding flips a few ReLUs. That matters most in the backbone's small maps.
                tolerance = 0.03 if "backbone" in name else 0.01
                assert (gradient - truth).norm() <= tolerance * truth.norm(), name
    assert graphs[1:] == [graphs[0] + 6] * 4
