import math

import pytest
import torch

import amp_zoo
from tests.engine.toys import Adversarial, Classifier, fit, nan_gradient
from tests.helpers import assert_identical, read_checkpoint


class Diary(amp_zoo.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, run):
        self.events.append(("start", run.steps, run.total_steps, run.folder.name, run.is_main))

    def before_step(self, run, batches, progress):
        self.events.append(("before", progress.step, len(batches)))

    def before_backward(self, run, loss):
        self.events.append("backward")
        torch.rand(3)  # must not shift the run's own random numbers

    def after_step(self, run, progress, result):
        self.events.append(("after", run.steps, result.finite, result.learning_rates["model"]))

    def after_evaluation(self, run, evaluation):
        self.events.append(("scored", run.steps, evaluation.metrics == run.metrics))

    def on_end(self, run):
        self.events.append("end")


def test_a_callback_hears_of_each_event_in_order_and_changes_no_weight():
    diary, options = Diary(), {"steps": 2, "accumulate": 2, "precision": "fp32"}
    summary = fit(Classifier(), callbacks=[diary], **options)
    assert diary.events == [
        ("start", 0, 2, "run", True),
        ("scored", 0, True),
        *(("before", 0, 2), "backward", "backward", ("after", 1, True, [0.01])),
        *(("before", 1, 2), "backward", "backward", ("after", 2, True, [0.005])),
        ("scored", 2, True),
        "end",
    ]
    assert summary["weights_sha256"] == fit(Classifier(), "alone", **options)["weights_sha256"]


class StopAt(amp_zoo.Callback):
    def __init__(self, steps):
        self.steps = steps

    def after_step(self, run, progress, result):
        if run.steps == self.steps:
            run.stop("good enough")


@pytest.mark.parametrize(("steps", "stages_begun"), [(2, 1), (3, 1), (5, 2)])
def test_a_stopped_run_is_scored_saved_and_finished_and_can_go_on(steps, stages_begun):
    task = Adversarial()  # its first stage has three steps
    summary = fit(task, callbacks=[StopAt(steps)])
    assert (summary["status"], summary["stopped_early"]) == ("finished", "good enough")
    assert summary["steps"] == summary["metrics_step"] == steps
    assert task.stages_begun == len(summary["stages"]) == stages_begun
    assert_identical(read_checkpoint("run")["model"], task.state_dict())

    assert fit(Adversarial()) == summary
    resumed = fit(Adversarial(), resume=True)
    assert resumed["stopped_early"] is None
    assert resumed["weights_sha256"] == fit(Adversarial(), "unbroken")["weights_sha256"]


def test_a_stop_after_the_last_step_is_no_early_stop():
    assert fit(Classifier(), callbacks=[StopAt(9)])["stopped_early"] is None


def test_a_callback_can_cure_a_stall():
    class Cure(amp_zoo.Callback):
        def on_stall(self, run, batches, progress):
            run.task.poison = {}
            return True

    summary = fit(Adversarial(dict.fromkeys(range(99), nan_gradient)), steps=50, callbacks=[Cure()])
    assert (summary["status"], summary["steps"]) == ("finished", 50)
    assert summary["skipped_steps"] < 40


def test_a_callback_that_only_claims_a_cure_does_not_loop_for_ever():
    class Boast(amp_zoo.Callback):
        def on_stall(self, run, batches, progress):
            return True

    task = Classifier()
    task.head.bias.data[0] = math.nan
    assert fit(task, callbacks=[Boast()])["status"] == "failed"


def test_an_error_in_a_callback_fails_the_run_and_loses_no_step():
    class Faulty(Diary):
        def after_step(self, run, progress, result):
            assert run.steps < 3

    callback = Faulty()
    assert fit(Classifier(), callbacks=[callback])["status"] == "failed"
    assert read_checkpoint("run")["state"]["steps"] == 3
    assert callback.events[-1] == "end"


@pytest.mark.parametrize("precision", ["fp32", "amp"])
def test_one_bad_batch_in_five_is_a_warning_and_leaves_the_scale_alone(precision, capsys):
    task = Adversarial(dict.fromkeys(range(0, 200, 5), lambda loss: loss * math.nan))
    summary = fit(task, steps=200, precision={"name": precision, "initial_scale": 64})
    assert (summary["status"], summary["skipped_steps"]) == ("finished", 40)
    assert read_checkpoint("run")["scaler"].get("scale", 64) == 64
    (warning,) = capsys.readouterr().err.splitlines()
    assert "4 of the last 16 steps were skipped" in warning
    assert "look at the data" in warning


def test_the_first_search_for_a_scale_is_no_warning(capsys):
    summary = fit(Classifier(), steps=30, precision={"name": "amp", "initial_scale": 2.0**26})
    assert summary["skipped_steps"] > 6
    assert capsys.readouterr().err == ""
