"""What the engine does for a GPU alone."""

import sys

import pytest
import torch
from torch import nn
from torchvision.ops import roi_align

import amp_zoo
from amp_zoo.engine.support.optim import move_average
from amp_zoo.errors import UserError
from tests.engine.toys import Classifier, fit
from tests.helpers import read_checkpoint, read_summary, run

GENTLE_AMP = {"name": "amp", "initial_scale": 64}


@pytest.fixture
def standin():
    import standin

    yield standin
    standin.poison(False)


@pytest.mark.standin
@pytest.mark.parametrize("compile_", [False, True])
@pytest.mark.parametrize("hook", ["losses", "after_step", "measure"])
def test_a_device_side_assert_fails_the_run_with_advice_and_a_summary(
    standin, hook, compile_, capsys
):
    task, done = Classifier(), []
    original = getattr(task, hook)
    task.learning_rate_factor = lambda progress: done.append(progress.step) or 1.0

    @torch.compiler.disable
    def assert_from_step_5():
        standin.poison(max(done, default=0) >= 5)

    def poisoning(*args):
        assert_from_step_5()
        return original(*args)

    setattr(task, hook, poisoning)
    options = {"device": "cuda", "precision": GENTLE_AMP, "checkpoint_every": 2}
    fit(task, compile=compile_, **options)
    summary, printed = read_summary("run"), capsys.readouterr().err
    assert summary["status"] == "failed"
    assert "device-side assert" in summary["failure"]["message"]
    assert "CUDA_LAUNCH_BLOCKING=1" in printed
    assert "Traceback" not in printed
    assert "uncompiled" not in printed
    assert read_checkpoint("run")["state"]["steps"] >= 4

    with pytest.raises(UserError, match="start a new process"):
        fit(Classifier(), "next", device="auto")
    standin.poison(False)
    resumed = fit(Classifier(), compile=compile_, **options)
    assert resumed["status"] == "finished"


@pytest.mark.cuda
def test_deterministic_kernels_never_run_the_python_roi_align_uncompiled(monkeypatch):
    """At full size, each of its tensors takes gigabytes."""
    module, eager_calls = sys.modules["torchvision.ops.roi_align"], []
    monkeypatch.setattr(module, "_roi_align", lambda *args: eager_calls.append(args))
    model, boxes = nn.Conv2d(1, 2, 1).cuda(), [torch.tensor([[0.0, 0, 4, 4]], device="cuda")]
    image = torch.rand(1, 1, 8, 8, device="cuda")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        report = amp_zoo.diagnose(model, lambda model: roi_align(model(image), boxes, 2).mean())
        assert (report.healthy, eager_calls) == (True, [])
        roi_align(image, boxes, 2)  # outside, torchvision still chooses
        assert len(eager_calls) == 1
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.standin
def test_a_deterministic_shadow_step_and_evaluation_use_the_roi_align_kernel(monkeypatch):
    def training_only(*args):
        assert torch.is_grad_enabled()
        assert torch._C._len_torch_dispatch_stack() == 0
        calls.append(args)
        return torch.ops.torchvision.roi_align(*args)

    calls = []
    monkeypatch.setattr(sys.modules["torchvision.ops.roi_align"], "_roi_align", training_only)
    brief = ("task=mask_rcnn", "trainer.steps=1", "data.val_samples=1", "trainer.workers=0")
    run(*brief, "device=cuda", "trainer.deterministic=true", "trainer.shadow_every=1")
    assert calls


@pytest.mark.standin
def test_a_moving_average_takes_one_launch_for_each_dtype():
    from counting import counted

    average, model = (
        nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(12))).cuda() for _ in range(2)
    )
    model(torch.randn(4, 2, device="cuda"))
    with torch.no_grad(), counted() as counts:
        move_average(average, model, 0.9)
    assert counts.launches == 3  # the parameters, the statistics, and their int64 counters
    torch.testing.assert_close(list(average.buffers()), list(model.buffers()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("static", "deterministic", "autotunes"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_cudnn_autotunes_in_training_steps_of_static_shapes_alone(
    device, static, deterministic, autotunes
):
    task, seen = Classifier(), set()
    task.static_shapes = static
    task.body.register_forward_pre_hook(
        lambda module, args: seen.add((module.training, torch.backends.cudnn.benchmark))
    )
    fit(task, device=device, steps=2, deterministic=deterministic)
    assert seen == {(True, autotunes), (False, False)}
    assert not torch.backends.cudnn.benchmark


@pytest.mark.cuda
def test_cuda_graphs_train_as_compiling_alone_does_also_with_accumulation():
    tasks = [Classifier(), Classifier()]
    for task, key in zip(tasks, ("compile", "cuda_graphs"), strict=True):
        task.static_shapes, task.compiled_methods, task.body[4].p = True, ["losses"], 0.0
        summary = fit(task, key, device="cuda", precision=GENTLE_AMP, accumulate=2, **{key: True})
        assert (summary["compiled"], summary["recompilations"]) == (["losses"], 0)
        assert summary["skipped_cuda_graphs"] == 0
    torch.testing.assert_close(tasks[0].head.weight, tasks[1].head.weight, rtol=0, atol=2e-3)
    if standin := sys.modules.get("standin"):
        assert standin.compile_modes[-2:] == [None, "reduce-overhead"]


@pytest.mark.cuda
def test_cuda_graphs_are_refused_where_shapes_vary():
    with pytest.raises(UserError, match="static_shapes"):
        fit(Classifier(), device="cuda", cuda_graphs=True)


@pytest.mark.cuda
@pytest.mark.parametrize("on_device", [False, True])
def test_measure_gets_cpu_tensors_unless_the_task_asks_for_the_device(on_device):
    task, devices = Classifier(), set()
    task.measures_on_device = on_device

    def measure(batch, outputs):
        devices.update([batch["x"].device.type, outputs.device.type])
        return {"error": outputs.sum()}

    task.measure = measure
    task.summarize = lambda measurements: {"error": measurements[0]["error"].numpy()}
    assert fit(task, device="cuda", steps=1)["status"] == "finished"
    assert devices == {"cuda" if on_device else "cpu"}


@pytest.mark.cuda
def test_data_that_is_on_the_device_already_is_taken_as_it_is():
    task, samples = Classifier(), [{"x": torch.randn(1, 6, 6, device="cuda"), "y": 1}] * 4
    task.train_data, task.validation_data = lambda stage: samples, lambda: samples
    assert fit(task, device="cuda", steps=1)["status"] == "finished"


@pytest.mark.standin
@pytest.mark.parametrize(
    ("text", "is_lost"),
    [
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED", False),
    ],
)
def test_whether_the_device_is_lost_is_asked_of_the_device(standin, text, is_lost):
    def fail(batch, progress):
        standin.poison(is_lost)
        raise RuntimeError(text)

    task = Classifier()
    task.losses = fail
    assert ("out of range" in fit(task, device="cuda")["failure"]["message"]) == is_lost
