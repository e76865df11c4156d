import json

import pytest
import torch
from torch import nn

from tests.engine.toys import Classifier, fit
from tests.helpers import read_checkpoint, run

MOTIONNET = (
    *("experiment=motionnet", "precision=amp_naive", "task.model.motionnet.width=8"),
    *("data.crop=[32,32]", "data.val_samples=1", "trainer.batch_size=2"),
)


def diagnose(*overrides):
    folder = run("mode=diagnose", *overrides)["folder"]
    assert "headroom" in (folder / "modules.txt").read_text()
    return json.loads((folder / "diagnosis.json").read_text())


class Length(nn.Module):
    def forward(self, x):
        return (x * x + 1e-12).sqrt().mean()


class Fragile(Classifier):
    """From step `onset` on, it has a term whose gradient is NaN in fp16."""

    def __init__(self, onset):
        super().__init__()
        self.length, self.onset = Length(), onset

    def losses(self, batch, progress):
        losses = super().losses(batch, progress)
        if progress.step >= self.onset:
            losses["length"] = self.length(self.body(batch["x"]).diff())
        return losses


def test_a_fault_on_the_first_batch_is_repaired_before_any_step():
    healed = fit(Fragile(0), precision={"name": "amp", "repair": True})
    wanted = fit(Fragile(0), "by_hand", precision={"name": "amp", "keep_fp32": ["length"]})
    assert healed["weights_sha256"] == wanted["weights_sha256"]
    assert healed["keep_fp32"] == ["head", "length"]
    ((step, names),) = [(x["step"], x["keep_fp32"]) for x in healed["repairs"]]
    assert (step, names) == (0, ["length"])
    assert read_checkpoint("run")["state"]["repairs"] == healed["repairs"]


def test_a_stall_is_repaired_and_a_resumed_run_keeps_the_repair(tmp_path):
    options = {"precision": {"name": "amp", "repair": True}, "steps": 50}
    summary = fit(Fragile(5), **options)
    assert summary["status"] == "finished"
    assert 5 < summary["repairs"][0]["step"] < 40
    assert "kept in fp32: length" in (tmp_path / "run/run.log").read_text()
    longer = fit(Fragile(5), resume=True, precision="amp", steps=90)
    assert (longer["status"], longer["keep_fp32"]) == ("finished", ["head", "length"])
    assert longer["skipped_steps"] - summary["skipped_steps"] < 5


def test_what_no_fp32_set_cures_still_fails():
    class Broken(Classifier):
        def losses(self, batch, progress):
            return {"log": self(batch).sum() * torch.nan}

    summary = fit(Broken(), precision={"name": "amp", "repair": True})
    assert (summary["status"], summary["repairs"]) == ("failed", [])


@pytest.mark.slow
def test_a_failed_run_is_diagnosed_at_its_failing_step_and_resumes_repaired():
    failed = run(*MOTIONNET, "trainer.steps=8", "precision.initial_scale=0.0003", code=1)
    diagnosis = diagnose(f"checkpoint={failed['folder']}")
    assert (diagnosis["healthy"], diagnosis["step"]) == (False, failed["failure"]["step"])
    assert ("loss.smoothness", "nan_gradient") in [
        (x["module"], x["kind"]) for x in diagnosis["findings"]
    ]
    typed = (f"resume={failed['folder']}", "precision.repair=true", "precision.initial_scale=64")
    resumed = run(*typed, folder=failed["folder"])
    assert resumed["keep_fp32"] == diagnosis["keep_fp32"]
    assert resumed["skipped_steps"] == failed["skipped_steps"]


@pytest.mark.learning
@pytest.mark.parametrize("precision", ["amp", "amp_bf16"])
@pytest.mark.parametrize(
    "task", ["optic_flow", "perceptual", "mask_rcnn", "keypoint_rcnn", "domain_adaptation"]
)
def test_each_task_is_healthy(task, precision):
    assert diagnose(f"task={task}", f"precision={precision}")["findings"] == []
