import pytest
import torch

from amp_zoo.data.images import write_png
from amp_zoo.engine.support.seeding import seed_generators
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.tensors import tensors_in
from amp_zoo.tasks.optic_flow.data.synthetic import true_flows
from amp_zoo.tasks.optic_flow.geometry import warp
from tests.helpers import DEVICES, assert_identical, build_task
from tests.tasks import device_checks as checks
from tests.tasks.optic_flow.test_task import MODELS, model_overrides

DATA = {"samples": [], "files": ["data=video", "data.root=clip", "data.zoom=[0.7,1.4]"]}


@pytest.fixture
def clip(tmp_path):
    for number in range(40):
        write_png(tmp_path / f"clip/{number}.png", torch.rand(3, 80, 90))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("data", DATA)
def test_workers_hand_over_no_float_image_and_all_devices_finish_it_alike(data, device, clip):
    task = build_task(*DATA[data])
    batch = checks.training_batch(task, DATA[data])
    assert all(x.dtype == torch.uint8 or x.numel() < 1000 for x in tensors_in(batch))
    expected = task.after_transfer(batch)
    assert expected["frames"].shape == expected["image"].shape == (4, 2, 3, 64, 64)
    assert not torch.equal(expected["frames"], expected["image"])
    again = checks.on("cpu", task.after_transfer(checks.on(device, batch)))
    torch.testing.assert_close(again, expected, atol=1e-3, rtol=0)


def test_each_scene_of_a_batch_moves_by_its_own_true_flow():
    task = build_task()
    batch = checks.training_batch(task, [])
    first, second = task.after_transfer(batch)["frames"].unbind(1)
    flow = true_flows(batch["scene"], (64, 64))[:, 0]
    moved, still = ((first - x).abs().flatten(1).median(1)[0] for x in (warp(second, flow), second))
    assert (moved <= still).all()
    assert moved.sum() < still.sum() / 3


def test_a_validation_scene_is_that_of_the_first_release():
    validation = build_task().validation_data()
    seed_generators("validation", "sample", 0)
    sample = validation[0]
    assert sample["image"][:, 0, 20, 40].tolist() == pytest.approx([0.82991, 0.92829], abs=1e-4)
    assert sample["image"].mean().item() == pytest.approx(0.329112, abs=1e-5)
    assert sample["target"].mean((1, 2)).tolist() == pytest.approx([2.09239, 1.64429], abs=1e-4)


def test_the_samples_of_a_subclass_pass_through():
    task = build_task()
    frames, image, flow = torch.rand(2, 3, 8, 8), torch.rand(2, 3, 8, 8), torch.rand(2, 8, 8)
    sample = {"frames": frames, "image": image, "target": flow}
    assert_identical(checks.finished(task, sample), sample)
    assert_identical(task.after_transfer(task.collate([(frames,)])), [frames[None]])


def test_occluded_pixels_are_left_out_from_the_start_on(monkeypatch):
    task = build_task("task.loss.occlusion.start=0.3")
    monkeypatch.setattr(task.loss, "unoccluded", lambda flow, _: torch.zeros_like(flow[:, :1]))
    batch = task.after_transfer(checks.training_batch(task, []))
    before, after = (task.losses(batch, Progress(n, "train", n, 10)) for n in (2, 3))
    assert (before["census"] > 0, after["census"]) == (True, 0)


@pytest.mark.standin
@pytest.mark.parametrize(("model", "data"), [("pwc_lite", "samples"), ("motionnet", "files")])
def test_a_compiled_step_is_one_graph_and_one_wait_across_the_occlusion_start(
    model, data, clip, monkeypatch
):
    options = ["trainer.steps=4", "task.loss.occlusion.start=0.5", "data.val_samples=1"]
    summary, steps = checks.count_compiled_steps(
        monkeypatch, *model_overrides(model), *DATA[data], *options
    )
    assert (summary["compiled"], summary["recompilations"]) == (["compute_losses"], 0)
    assert [(x.graph_calls, x.waits.total()) for x in steps] == [(1, 1)] * 4


@pytest.mark.standin
def test_raft_is_one_graph_too(monkeypatch):
    options = ["trainer.steps=2", "trainer.batch_size=1", "data.val_samples=1"]
    raft = ["task.model.name=raft_small", "task.model.raft_small.iterations=2"]
    summary, steps = checks.count_compiled_steps(monkeypatch, *raft, *options)
    assert (summary["compiled"], summary["recompilations"]) == (["compute_losses"], 0)
    assert [x.graph_calls for x in steps] == [1, 1]
    # torchvision makes its two grids of coordinates on the CPU.
    assert all(x.waits["blocking copy to device"] <= 2 for x in steps)


@pytest.mark.standin
@pytest.mark.parametrize("data", DATA)
def test_scoring_a_pair_never_waits_for_the_device(data, clip):
    assert not checks.scoring_waits(build_task(*DATA[data]))


@pytest.mark.learning
@pytest.mark.parametrize("model", MODELS)
def test_inductor_gives_the_uncompiled_gradients(model):
    checks.assert_inductor_matches_eager(*model_overrides(model))
