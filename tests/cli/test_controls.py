"""The controls of docs/training.md, from the command line and in the built-in tasks."""

import shutil
import signal
from pathlib import Path

import pytest
import torch

from amp_zoo.callbacks.skips import SkippedSteps
from amp_zoo.engine.options.freezing import Frozen
from tests.cli.test_stored_runs import STORED
from tests.helpers import (
    assert_identical,
    build_task,
    job,
    read_checkpoint,
    read_metrics,
    refusal,
    run,
)
from tests.ranks.on_each_rank import BRIEF, TASKS

FLOW = (*BRIEF, "precision=fp32", "data.crop=[32,32]", "data.val_samples=1")
# For each task: the epochs, the steps that they make, a module to freeze, and those to recompute.
CONTROLS = {
    "perceptual": (0.4, 2, "model.net.encoder.layer1", "model.net.decoder,loss.features"),
    "mask_rcnn": (0.003, 2, "model.backbone.body.layer1", "model.backbone"),
    "keypoint_rcnn": (0.003, 2, "model.backbone.body.layer1", "model.roi_heads.*_head"),
    "domain_adaptation": (0.08, 3, "student.backbone.layer1", "student"),
}


def test_the_ema_is_what_a_checkpoint_gives_to_evaluate_and_export(capsys):
    trained = run(*FLOW, "trainer.epochs=0.002", "trainer.ema=0.9", folder="run")
    assert trained["steps"] == 3  # of the 1024 scenes in a synthetic epoch
    stored = read_checkpoint("run")
    evaluated = run("mode=evaluate", "checkpoint=run")
    assert evaluated["metrics"] == trained["metrics"]
    assert evaluated["weights_sha256"] == trained["weights_sha256"]
    assert read_metrics(evaluated["folder"]) == read_metrics("run")[-1:]
    exported = torch.load(run("mode=export", "checkpoint=run")["folder"] / "weights.pth")
    assert_identical({f"model.{name}": x for name, x in exported.items()}, stored["model"])
    assert not any(x.equal(stored["model"][name]) for name, x in stored["raw_weights"].items())
    assert "add trainer.epochs=null" in refusal(capsys, "resume=run", "trainer.steps=9")


@pytest.mark.learning
@pytest.mark.parametrize("task", CONTROLS)
def test_a_built_in_task_keeps_what_is_frozen_and_recomputes_and_resumes_exactly(task, monkeypatch):
    epochs, steps, frozen, recomputed = CONTROLS[task]
    left_out = ("statistics", "task.stages", "trainer.steps")
    small = [x for x in TASKS[task] if not any(key in x for key in left_out)]
    if task == "domain_adaptation":  # it sets BatchNorm's mode for each pass
        small.append("task.stages=[warmup,batch_norm,soft_labels,prototypes,stage1,distil1]")
    overrides = [f"task={task}", *BRIEF, *small, "precision=fp32", "data.val_samples=1"]
    overrides += ["trainer.batch_size=2", f"trainer.epochs={epochs}", "trainer.ema=0.5"]
    overrides += [f"trainer.freeze=[{frozen}]"]
    plain = run(*overrides)
    overrides += [f"trainer.activation_checkpointing=[{recomputed}]"]
    with monkeypatch.context() as patch:
        patch.setattr(SkippedSteps, "after_step", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert run(*overrides, folder="run", code=128 + signal.SIGTERM)["steps"] == 1
    summary = run("resume=run", folder="run")
    assert read_metrics("run") == read_metrics(plain["folder"])
    assert summary["steps"] == steps
    assert summary["weights_sha256"] == plain["weights_sha256"]
    assert summary["activation_bytes"] < plain["activation_bytes"]
    weights = read_checkpoint("run")["model"]
    assert (weights[f"{frozen}.0.bn1.weight"] == 1).all()
    assert (weights[f"{frozen}.0.bn1.running_var"] == 1).all()
    assert (weights[f"{frozen[:-1]}2.0.downsample.1.running_var"] != 1).any()


@pytest.mark.parametrize(
    ("choice", "real"),
    [
        ("task=optic_flow", "model.pyramid"),
        ("task.model.name=shared_pyramid", "model.pyramid"),
        ("task.model.name=motionnet", "model.to_*"),
        ("task.model.name=raft_small", "model.raft.[fc]*_encoder"),
        ("task=perceptual", "model.net.encoder"),
        ("task=mask_rcnn", "model.backbone.body"),
        ("task=domain_adaptation", "student.backbone"),
    ],
)
def test_model_encoder_is_each_tasks_encoder(choice, real):
    task = build_task(choice)
    assert Frozen(task, ["model.encoder"])._parameters == Frozen(task, [real])._parameters


def test_turning_a_control_on_is_a_change_for_a_run_that_predates_it():
    shutil.copytree(STORED / "0.1.0" / "optic_flow-amp-seed0", "run")
    resumed = run("resume=run", "trainer.ema=0.9", folder="run")
    assert [x["key"] for x in resumed["config_changes"]] == ["trainer.ema"]


def test_a_logger_is_kept_on_resume_but_not_inherited_from_a_checkpoint():
    assert job("logger=wandb", "logger.project=flow").config.logger.name == "wandb"
    shutil.copytree(STORED / "0.1.0" / "optic_flow-amp-seed0", "run")
    with Path("run/config.yaml").open("a") as file:
        file.write("logger: {name: wandb, project: flow}\n")
    content = read_checkpoint("run")
    content["config"]["logger"] = {"name": "wandb", "project": "flow"}
    torch.save(content, "run/checkpoints/last.pt")
    assert job("resume=run").config.logger.name == "wandb"
    assert job("resume=run", "logger=tensorboard").config.logger.name == "tensorboard"
    assert job("checkpoint=run").config.logger.name == "tensorboard"
