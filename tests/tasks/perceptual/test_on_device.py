import pytest
import torch

from amp_zoo.precision.tensors import tensors_in
from tests.helpers import DEVICES, assert_identical, build_task, read_checkpoint
from tests.tasks import device_checks as checks

DEGRADED = [
    *("task=perceptual", "data.zoom=[0.7,1.4]", "data.max_side=96", "data.val_samples=1"),
    *("data.blur=1", "data.downscale=2", "data.noise=0.1"),
]


@pytest.mark.parametrize("device", DEVICES)
def test_workers_hand_over_uint8_and_all_devices_degrade_it_alike(device):
    task = build_task(*DEGRADED)
    batch = checks.training_batch(task, DEGRADED)
    assert all(x.dtype == torch.uint8 or x.numel() < 100 for x in tensors_in(batch))
    expected = task.after_transfer(batch)
    assert expected["image"].shape == expected["target"].shape == (4, 3, 64, 64)
    assert (expected["image"] - expected["target"]).std() > 0.08
    again = checks.on("cpu", task.after_transfer(checks.on(device, batch)))
    torch.testing.assert_close(again, expected, atol=1e-3, rtol=0)


def test_an_undegraded_validation_image_travels_as_uint8():
    task = build_task("task=perceptual")
    sample = task.validation_data()[0]
    image, target = sample["input_pixels"], sample["target_pixels"]
    assert image.dtype == target.dtype == torch.uint8
    assert_identical(checks.finished(task, sample), {"image": image / 255, "target": target / 255})


def test_the_float_samples_of_a_subclass_pass_through_undegraded():
    sample = {"image": torch.rand(3, 8, 8), "target": torch.rand(3, 8, 8)}
    assert_identical(checks.finished(build_task(*DEGRADED), sample), sample)


@pytest.mark.standin
def test_a_compiled_step_is_one_graph_and_one_wait_across_the_freeze(monkeypatch):
    options = ["trainer.steps=4", "task.freeze_statistics_from=0.5", "task.loss.style_weight=1"]
    summary, steps = checks.count_compiled_steps(monkeypatch, *DEGRADED, *options)
    assert (summary["compiled"], summary["recompilations"]) == (["compute_losses"], 0)
    assert [(x.graph_calls, x.waits.total()) for x in steps] == [(1, 1)] * 4
    model = read_checkpoint(summary["folder"])["model"]
    assert model["model.net.encoder.bn1.num_batches_tracked"] == 2


@pytest.mark.standin
def test_scoring_an_image_never_waits_for_the_device():
    assert not checks.scoring_waits(build_task(*DEGRADED))


@pytest.mark.learning
def test_inductor_gives_the_uncompiled_gradients():
    checks.assert_inductor_matches_eager("task=perceptual")
