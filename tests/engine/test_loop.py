import math
import os
import signal

import pytest
import torch

from amp_zoo.errors import UserError
from amp_zoo.precision.cpu.emulation import emulation
from tests.engine.toys import Adversarial, Classifier, NoisyImages, fit, nan_gradient
from tests.helpers import assert_identical, read_board, read_checkpoint, read_summary

GENTLE_AMP = {"name": "amp", "initial_scale": 256, "growth_interval": 2}
RESULTS = ("weights_sha256", "batches_sha256", "skipped_steps", "metrics", "stages", "best")


def results(summary):
    return {key: summary[key] for key in RESULTS}


def send(number):
    def poison(loss):
        os.kill(os.getpid(), number)
        return loss

    return poison


def test_a_seed_decides_the_weights_and_precision_does_not_change_the_batches():
    first, again = fit(Classifier(), "a"), fit(Classifier(), "b")
    fp32, other_seed = fit(Classifier(), "c", precision="fp32"), fit(Classifier(), "d", seed=1)
    assert results(first) == results(again)
    assert first["batches_sha256"] == fp32["batches_sha256"] != other_seed["batches_sha256"]
    assert len({x["weights_sha256"] for x in (first, fp32, other_seed)}) == 3
    assert first["initial_metrics"] == other_seed["initial_metrics"]
    assert not emulation.is_on


def test_workers_evaluations_and_checkpoints_change_no_weight():
    plain = fit(Adversarial(), "a", accumulate=2)
    busy = fit(Adversarial(), "b", accumulate=2, workers=2, eval_every=4, checkpoint_every=1)
    assert plain["weights_sha256"] == busy["weights_sha256"]
    assert plain["batches_sha256"] == busy["batches_sha256"]


@pytest.mark.parametrize("stop_in", [0, 2, 3, 6, 8])  # the first stage has the steps 0 to 2
def test_a_signal_saves_and_resuming_is_exact(stop_in):
    options = {"precision": GENTLE_AMP, "accumulate": 2, "eval_every": 2}
    unbroken = fit(Adversarial({5: nan_gradient}), "whole", **options)
    number = signal.SIGTERM if stop_in % 2 else signal.SIGINT
    handler = signal.getsignal(number)

    task = Adversarial({5: nan_gradient})
    task.after_step = lambda progress: (
        Adversarial.after_step(task, progress),
        progress.step == stop_in and os.kill(os.getpid(), number),
    )
    stopped = fit(task, **options)
    assert (stopped["status"], stopped["steps"]) == ("interrupted", stop_in + 1)
    assert signal.getsignal(number) is handler

    task = Adversarial({5: nan_gradient})
    assert results(fit(task, **options)) == results(unbroken)
    assert task.stages_begun == 2
    assert unbroken["skipped_steps"] == 1
    assert [stage["name"] for stage in unbroken["stages"]] == ["first", "second"]
    assert [x.step for x in read_board("run").Scalars("metrics/error")] == [0, 2, 3, 4, 6, 8, 9]


def test_a_second_ctrl_c_does_not_wait():
    with pytest.raises(KeyboardInterrupt):
        fit(Adversarial({1: send(signal.SIGINT)}), accumulate=2)


@pytest.mark.parametrize("precision", ["fp32", "amp", "amp_bf16"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (nan_gradient, "the gradient of critic is not, in the parameters critic.weight"),
        (lambda loss: loss * math.nan, "Loss terms are not finite: critic"),
    ],
)
def test_a_stalled_run_stops_names_the_cause_and_saves_the_state_before(precision, spoil, cause):
    precision = {"name": precision, "initial_scale": 256}
    task = Adversarial(dict.fromkeys(range(5, 999), spoil))
    summary = fit(task, steps=999, precision=precision, checkpoint_every=0)
    assert summary == read_summary("run")
    assert summary["status"] == "failed"
    assert summary["steps"] == summary["failure"]["step"] == summary["skipped_steps"] + 5 < 55
    assert cause in summary["failure"]["message"]
    assert summary["failure"]["loss_terms"] == ["critic"]

    healthy = Adversarial({4: send(signal.SIGTERM)})
    fit(healthy, "healthy", steps=999, precision=precision)
    saved = read_checkpoint("run")
    assert saved["state"]["steps"] == summary["steps"]
    assert_identical(saved["model"], healthy.state_dict())
    if precision["name"] == "amp":
        halvings = summary["skipped_steps"] if spoil is nan_gradient else 0
        assert saved["scaler"]["scale"] == 256 / 2**halvings


def test_scattered_overflows_stop_the_run_at_the_scales_floor():
    summary = fit(Adversarial(dict.fromkeys(range(0, 999, 2), nan_gradient)), steps=999)
    assert "at its floor" in summary["failure"]["message"]


@pytest.mark.parametrize(
    ("precision", "steps", "status"),
    [("fp32", 9, "failed"), ("amp", 20, "failed"), ("amp", 3, "finished")],
)
def test_a_short_run_that_never_moves_has_failed_unless_the_scale_is_still_high(
    precision, steps, status
):
    task = Adversarial(dict.fromkeys(range(steps), nan_gradient))
    assert fit(task, precision=precision, steps=steps)["status"] == status


def test_a_last_update_that_ruins_the_weights_fails_the_run():
    task = Classifier()
    task.after_step = lambda progress: progress.step == 8 and task.head.bias.fill_(math.inf)
    assert fit(task, precision="fp32")["failure"]["parameters"] == ["head.bias"]


def test_a_failed_run_goes_on_once_it_is_cured():
    fit(Adversarial(dict.fromkeys(range(60), nan_gradient)), steps=60)
    summary = fit(Adversarial(), steps=60, precision="amp_bf16", resume=True)
    assert (summary["status"], summary["failure"]) == ("finished", None)
    change = {"step": 30, "key": "precision.name", "old": "amp", "new": "amp_bf16"}
    assert summary["config_changes"] == [change]


def test_weights_that_are_not_finite_are_named_and_the_summary_is_strict_json():
    task = Classifier()
    task.head.bias.data[0] = math.nan
    fit(task)
    summary = read_summary("run")
    assert summary["failure"]["parameters"] == ["head.bias"]
    assert summary["initial_metrics"] == {"error": None}


def test_an_exception_in_a_step_fails_the_run_and_keeps_the_last_checkpoint(tmp_path):
    summary = fit(Adversarial({5: lambda loss: 1 / 0}), checkpoint_every=2)
    assert "ZeroDivisionError" in summary["failure"]["message"]
    assert "Traceback" in (tmp_path / "run/run.log").read_text()
    assert read_checkpoint("run")["state"]["steps"] == 4
    assert results(fit(Adversarial(), checkpoint_every=2)) == results(fit(Adversarial(), "whole"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_file_fails_the_run_with_its_own_message(workers):
    class Broken(NoisyImages):
        def __getitem__(self, index):
            if index == 7:
                raise UserError("7.jpg is damaged.")
            return super().__getitem__(index)

    task = Classifier()
    task.train_data = lambda stage: Broken()
    summary = fit(task, workers=workers, batch_size=2)
    assert summary["failure"]["message"].startswith("7.jpg is damaged. To leave")
    assert read_checkpoint("run")["state"]["steps"] == summary["steps"]


@pytest.mark.parametrize("higher_is_better", [False, True])
def test_best_holds_the_best_weights_and_metrics_are_those_of_the_last(higher_is_better):
    task, scores = Classifier(), iter([3, 5, 1, 2])
    task.higher_is_better = higher_is_better
    task.summarize = lambda measurements: {"error": next(scores)}
    summary = fit(task, eval_every=3)
    assert summary["metrics"] == {"error": 2}
    assert read_checkpoint("run", "best")["state"]["steps"] == (3 if higher_is_better else 6)
    assert_identical(read_checkpoint("run")["model"], task.state_dict())


def test_tensorboard_gets_the_same_tags_and_steps_in_each_precision():
    for precision in ("fp32", "amp"):
        fit(Classifier(), precision, precision=precision, log_every=4)
        board = read_board(precision)
        assert set(board.Tags()["scalars"]) == {
            *("loss/total", "loss/class", "loss/size", "learning_rate/model", "metrics/error"),
            "Score/error",
            *("gradient_norm/model", "amp/loss_scale", "amp/skipped_steps", "time/step_seconds"),
        }
        rates = {x.step: x.value for x in board.Scalars("learning_rate/model")}
        assert rates == pytest.approx({n: 0.01 * (1 - (n - 1) / 9) for n in (1, 4, 8, 9)})


def test_a_kept_module_that_never_runs_is_a_warning(capsys):
    fit(Adversarial(), precision={"name": "fp32", "keep_fp32": ["teacher", "critic"]})
    warnings = capsys.readouterr().err
    assert "'teacher' protected nothing" in warnings
    assert "critic" not in warnings


def test_deterministic_holds_for_the_run_alone():
    task, seen = Classifier(), []
    task.after_step = lambda progress: seen.append(torch.are_deterministic_algorithms_enabled())
    fit(task, precision="fp32", steps=1, deterministic=True)
    assert seen == [True]
    assert not torch.are_deterministic_algorithms_enabled()


def test_fit_on_a_finished_run_says_so_and_hands_back_its_weights(capsys):
    trained, fresh = Classifier(), Classifier()
    assert fit(trained) == fit(fresh)
    assert_identical(fresh.state_dict(), trained.state_dict())
    assert "nothing is trained" in capsys.readouterr().err


def test_a_run_that_ends_on_a_nan_score_has_failed():
    task = Classifier()
    task.measure = lambda batch, outputs: {"error": torch.nan}
    summary = fit(task)
    assert (summary["status"], summary["metrics"]) == ("failed", {"error": None})


@pytest.mark.parametrize("empty_step", [0, 2])
def test_a_step_without_any_gradient_passes_in_amp_too(empty_step):
    task = Classifier()
    task.losses = lambda batch, progress: (
        {"none": torch.zeros(())}
        if progress.step == empty_step
        else Classifier.losses(task, batch, progress)
    )
    summary = fit(task, precision={"name": "amp", "initial_scale": 64})
    assert (summary["status"], summary["skipped_steps"]) == ("finished", 0)


@pytest.mark.parametrize("name", ["predictor", "log", "losses", "static_shapes"])
@pytest.mark.parametrize("value", [torch.nn.ReLU(), torch.nn.Parameter(torch.ones(1))])
def test_a_submodule_or_parameter_cannot_hide_behind_a_hook(name, value):
    with pytest.raises(UserError, match=f"has a '{name}'. Rename your {type(value).__name__}"):
        setattr(Classifier(), name, value)
