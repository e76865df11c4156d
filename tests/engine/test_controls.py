"""Epochs, patience, the EMA, freezing and activation checkpointing, on toy tasks."""

import copy
import signal
from collections import Counter

import pytest
import torch
from torch import nn

import amp_zoo
from amp_zoo.engine.options.recomputing import Recomputed
from tests.engine.toys import Adversarial, Classifier, fit, nan_gradient
from tests.helpers import DEVICES, assert_identical, read_checkpoint, read_metrics, read_summary

AMP = {"name": "amp", "initial_scale": 64}


def fit_epochs(task, epochs, resume=False, **options):
    options = {"device": "cpu", "precision": "fp32", "batch_size": 4, **options}
    return amp_zoo.Trainer(task, "run", epochs=epochs, **options).fit(resume)


class Weights(amp_zoo.Callback):
    """Keeps the weights after each applied step."""

    def __init__(self):
        self.history = []

    def after_step(self, run, progress, result):
        if result.finite:
            self.history.append(copy.deepcopy(run.task.state_dict()))

    def average(self, name, decay, first=0):
        values = torch.stack([x[name].cpu().double() for x in self.history[first:]], -1)
        factors = decay ** torch.arange(values.shape[-1]).flip(0).double()
        return (values @ factors / factors.sum()).float()


class Interrupt(amp_zoo.Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, run, progress, result):
        if run.steps == self.step:
            signal.raise_signal(signal.SIGTERM)


# Epochs


@pytest.mark.parametrize(("epochs", "accumulate", "steps"), [(2, 1, 5), (1, 1, 3), (0.5, 2, 1)])
def test_epochs_are_rounded_up_to_whole_steps(epochs, accumulate, steps):
    by_epochs = fit_epochs(Classifier(), epochs, accumulate=accumulate)
    by_steps = fit(Classifier(), "steps", precision="fp32", steps=steps, accumulate=accumulate)
    assert by_epochs["steps"] == steps
    assert by_epochs["weights_sha256"] == by_steps["weights_sha256"]


def test_each_sample_is_seen_once_in_each_epoch():
    seen, task = Counter(), Classifier()
    task.train_data = lambda stage: [{"x": torch.ones(1, 6, 6), "y": 0, "n": n} for n in range(10)]
    watcher = amp_zoo.Callback()
    watcher.before_step = lambda run, batches, progress: seen.update(batches[0]["n"].tolist())
    fit_epochs(task, 2, callbacks=[watcher])
    assert seen == dict.fromkeys(range(10), 2)


def test_a_run_resumes_for_more_epochs_but_not_for_fewer():
    fit_epochs(Classifier(), 2)
    with pytest.raises(amp_zoo.UserError, match="is 3 steps: 5 are already done"):
        fit_epochs(Classifier(), 1, resume=True)
    assert fit_epochs(Classifier(), 4, resume=True)["steps"] == 10


def test_epochs_that_cannot_be_counted_are_refused():
    with pytest.raises(amp_zoo.UserError, match="not both"):
        fit(Classifier(), epochs=1)
    with pytest.raises(amp_zoo.UserError, match=r"epochs=0\.1 .* too few for 2"):
        fit_epochs(Adversarial(), 0.1)
    task = Adversarial()
    task.train_data = lambda stage: task.made_by_begin_stage
    with pytest.raises(amp_zoo.UserError, match=r"needs begin_stage, use trainer\.steps"):
        fit_epochs(task, 1)


# Patience


def scripted(scores, kind=Classifier):
    """Return a task that scores `scores[step]`, and the callback that tells it the step."""
    task, callback = kind(), amp_zoo.Callback()
    callback.on_start = lambda run: vars(task).update(
        summarize=lambda measurements: {"error": scores[run.steps]}
    )
    return task, callback


@pytest.mark.parametrize("sign", [1, -1])
def test_patience_counts_the_evaluations_since_the_best(sign):
    task, script = scripted([sign * x for x in (5, 6, 4, 4, float("nan"), 4.5, 1, 1, 1, 1)])
    task.higher_is_better = sign < 0
    summary = fit(task, patience=3, eval_every=1, callbacks=[script])
    assert (summary["status"], summary["steps"], summary["best"]["step"]) == ("finished", 5, 2)
    assert "error has not improved in 3 evaluations" in summary["stopped_early"]


def test_patience_waits_for_the_last_stage_and_for_its_own_best():
    task, script = scripted([1, 2, 2, 2, 9, 8, 8, 8, 8, 8], Adversarial)
    assert fit(task, patience=2, eval_every=1, callbacks=[script])["steps"] == 7


def test_a_run_that_patience_ended_goes_on_only_with_more():
    def steps(**options):
        task, script = scripted([1] * 10)
        return fit(task, resume=True, eval_every=2, callbacks=[script], **options)["steps"]

    assert steps(patience=2) == 4
    first = read_summary("run")["batches_sha256"]
    assert [steps(patience=x) for x in (2, 3, None)] == [4, 6, 9]
    assert read_summary("run")["batches_sha256_at"]["4"] == first


def test_patience_that_cannot_act_says_so(caplog):
    with pytest.raises(amp_zoo.UserError, match="eval_every above 0"):
        fit(Classifier(), patience=1, eval_every=0)
    task = Classifier()
    task.validation_data = list
    with pytest.raises(amp_zoo.UserError, match="needs validation data"):
        fit(task, patience=1)
    fit(Classifier(), patience=1, steps=1)
    assert "cannot stop this run" in caplog.text


# The EMA


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", [AMP, "half"], ids=["amp", "half"])
def test_the_ema_is_in_fp32_of_the_applied_steps_and_begins_anew_in_a_stage(precision, device):
    task, weights = Adversarial({5: nan_gradient}), Weights()
    task.optimizers = lambda stage: torch.optim.SGD([*task.student(), task.critic.bias], lr=0.01)
    task.begin_stage = lambda stage, infer: None
    summary = fit(task, precision=precision, device=device, ema=0.9, callbacks=[weights])
    assert (summary["skipped_steps"], len(weights.history)) == (1, 8)
    stored = read_checkpoint("run")
    for name in ("head.weight", "body.1.running_var"):
        expected = weights.average(name, 0.9, first=3)
        torch.testing.assert_close(stored["model"][name], expected, rtol=0, atol=1e-6)
        assert_identical(stored["raw_weights"][name], weights.history[-1][name].cpu())
    assert "teacher.weight" not in stored["raw_weights"]


def test_the_ema_is_scored_and_left_in_the_task_and_changes_no_step():
    task, plain = Classifier(), Classifier()
    summary = fit(task, precision="fp32", ema=0.9, eval_every=2)
    without = fit(plain, "plain", precision="fp32")
    stored = read_checkpoint("run")
    assert_identical(stored["model"] | stored["raw_weights"], plain.state_dict())
    assert_identical(stored["model"], task.state_dict())
    rescored = fit(task, "again", precision="fp32", steps=1)["initial_metrics"]
    assert summary["metrics"] == rescored != without["metrics"]
    switched_off = fit(Classifier(), resume=True, precision="fp32", eval_every=2)
    assert switched_off["metrics"] == without["metrics"]


def test_a_stage_begins_from_the_ema_of_the_one_before():
    task, weights, begun = Adversarial(), Weights(), {}
    task.begin_stage = lambda stage, infer: begun.update({stage: task.head.weight.clone()})
    fit(task, precision="fp32", ema=0.5, callbacks=[weights])
    del weights.history[3:]
    torch.testing.assert_close(begun["second"], weights.average("head.weight", 0.5))


def test_a_tied_weight_is_averaged_under_each_name():
    task = Classifier()
    task.alias = task.head
    fit(task, precision="fp32", ema=0.9)
    stored = read_checkpoint("run")
    assert_identical(stored["model"]["alias.weight"], task.head.weight)
    assert_identical(stored["model"]["head.weight"], task.head.weight)


# Freezing


class Unfreezing(Classifier):
    def losses(self, batch, progress):
        self.train().requires_grad_(True)
        return super().losses(batch, progress)


@pytest.mark.parametrize("kind", [Classifier, Adversarial, Unfreezing])
def test_frozen_weights_and_statistics_stay_and_the_task_is_given_back_unfrozen(kind):
    task = kind()
    before = copy.deepcopy(task.state_dict())
    fit(task, precision=AMP, freeze=["bod?", "head.bias"], ema=0.9)
    changed = {name for name, x in task.state_dict().items() if not x.equal(before[name])}
    assert {x for x in changed if x.startswith(("body", "head"))} == {"head.weight"}
    assert all(x.requires_grad for x in task.body.parameters())
    assert not any("forward" in vars(module) for module in task.modules())


def test_freezing_equals_doing_it_by_hand_and_can_end_on_resume():
    by_hand = Classifier()
    by_hand.body.requires_grad_(False)
    by_hand.body[1].eval().train = lambda mode: None
    expected = fit(by_hand, "by_hand", precision="fp32")["weights_sha256"]
    assert fit(Classifier(), precision="fp32", freeze="body")["weights_sha256"] == expected
    task = Classifier()
    fit(task, resume=True, precision="fp32", steps=10)
    assert not task.body[0].weight.equal(by_hand.body[0].weight)


def test_an_alias_stands_for_the_modules_that_exist_unless_it_is_a_real_name():
    def weights(folder, *patterns):
        task = Classifier()
        task.module_aliases = {"encoder": ["body", "absent"], "head": ["body"]}
        return fit(task, folder, precision="fp32", steps=2, freeze=patterns)["weights_sha256"]

    assert weights("a", "encoder") == weights("b", "body") != weights("c", "head")
    assert weights("d", "encoder.0") == weights("e", "body.0")
    with pytest.raises(amp_zoo.UserError, match=r"'encoder\.9' matches no module\. body has 0, 1"):
        weights("f", "encoder.9")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": ["bodi"]}, "trainer.freeze: 'bodi' matches no module.* Did you mean 'body'"),
        ({"freeze": ["head.x.y"]}, "head has weight, bias"),
        ({"freeze": ["*"]}, "leaves no parameter to train"),
        ({"activation_checkpointing": ["xyz"]}, "matches no module. The task has body, head"),
        ({"activation_checkpointing": ["blocks"]}, r"no forward\(\). Name what it holds"),
        ({"ema": 1}, "trainer.ema=1"),
    ],
)
def test_a_wrong_setting_is_refused_and_leaves_no_folder(options, message, tmp_path):
    task = Classifier()
    task.blocks = nn.ModuleList()
    with pytest.raises(amp_zoo.UserError, match=message):
        fit(task, **options)
    assert not (tmp_path / "run").exists()
    assert all(x.requires_grad for x in task.parameters())


# Activation checkpointing


class Stateful(Adversarial):
    """Its forward reads a buffer that it changes, and its mode differs by the time of backward."""

    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.body[0])

    def forward(self, batch):
        was_training = self.body.training
        logits = super().forward(batch)
        self.body.train(self.training and not was_training)
        return logits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [Classifier, Stateful])
def test_checkpointing_saves_activations_and_changes_no_bit(kind, device):
    options = {"precision": AMP | {"keep_fp32": ["body.1"]}, "device": device, "shadow_every": 4}
    plain = fit(kind(), "plain", **options)
    summary = fit(kind(), activation_checkpointing=["body", "body.*", "head"], **options)
    assert summary["weights_sha256"] == plain["weights_sha256"]
    assert summary["activation_bytes"] < plain["activation_bytes"] / 2


def test_a_module_is_run_twice_and_its_copy_runs_its_own_weights():
    model, calls = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []
    model[0].register_forward_hook(lambda *args: calls.append(1))
    with Recomputed(model, [""]).applied():
        model(torch.ones(2)).sum().backward()
        assert len(calls) == 2
        twin = copy.deepcopy(model).requires_grad_(False)
        for parameter in twin.parameters():
            parameter.zero_()
        assert not twin(torch.ones(2)).any()


def test_a_checkpointed_module_that_no_step_calls_is_named(caplog):
    fit(Adversarial(), activation_checkpointing=["teacher", "body", "body.0"])
    assert [x.args[1] for x in caplog.records if "saved nothing" in x.msg] == ["teacher"]


# All together


@pytest.mark.parametrize("step", [2, 3, 5, 6])
def test_all_controls_resume_exactly(step):
    def train(folder, *callbacks):
        task, script = scripted([9, 8, 7, 6, 5, 6, 6, 6, 6, 6], Adversarial)
        task.poison = {4: nan_gradient}
        summary = amp_zoo.Trainer(
            *(task, folder),
            device="cpu",
            precision=AMP,
            batch_size=4,
            log_every=1,
            epochs=3.6,
            patience=3,
            eval_every=1,
            ema=0.9,
            freeze=["body.0"],
            activation_checkpointing=["body"],
            callbacks=[script, *callbacks],
        ).fit()
        return summary["status"], summary["steps"], summary["weights_sha256"]

    assert train("broken", Interrupt(step))[:2] == ("interrupted", step)
    resumed = train("broken")
    assert resumed == train("whole")
    assert resumed[:2] == ("finished", 7)
    assert read_metrics("broken") == read_metrics("whole")
    assert_identical(*(read_checkpoint(x)["raw_weights"] for x in ("broken", "whole")))
