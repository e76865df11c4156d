"""A verdict must claim no more than was measured, however the user's code is arranged."""

import copy
import time
import types

import pytest
import torch
from torch import nn

import amp_zoo
from amp_zoo.errors import UserError
from tests.diagnosis import models
from tests.diagnosis.models import BF16, Apply, chain, mlp
from tests.diagnosis.test_calling import faults, overflowing, text
from tests.helpers import assert_identical


@pytest.mark.parametrize("is_handed_over", [False, True])
@pytest.mark.parametrize("make", [nn.Linear, mlp])
def test_a_bf16_block_around_a_teacher_does_not_choose_the_dtype(make, is_handed_over):
    student, teacher, x = make(16, 4), mlp(16, 4), torch.randn(8, 16)

    def loss_fn():
        with torch.no_grad(), torch.autocast("cpu", BF16):
            target = teacher(x)
        return (student(x) - target.float()).square().mean()

    report = amp_zoo.diagnose([student, teacher] if is_handed_over else student, loss_fn)
    assert (report.dtype, report.healthy, report.half_flops_share) == ("fp16", True, 1)


def test_a_teacher_deep_in_other_objects_is_restored_if_it_changes_before_its_call():
    (model, plain_loss), teacher = models.classifying(mlp(16, 4)), mlp(16, 4)
    state = types.SimpleNamespace(aux={"teachers": (teacher,)})
    plain_loss(teacher).backward()

    def snapshot():
        flags = [(x.requires_grad, x.grad) for x in teacher.parameters()]
        return copy.deepcopy([teacher.state_dict(), flags, teacher.training])

    def loss_fn(model):
        (average,) = state.aux["teachers"]
        average.eval().requires_grad_(False).zero_grad()
        for p, q in zip(average.parameters(), model.parameters(), strict=True):
            p.data = p.data * 0.99 + q.data * 0.01
        return plain_loss(model) + plain_loss(average)

    before = snapshot()
    assert amp_zoo.diagnose(model, loss_fn).healthy
    assert_identical(snapshot(), before)


@pytest.mark.parametrize("seed", range(8))
def test_an_output_that_is_truly_zero_raises_no_alarm(seed):
    torch.manual_seed(seed)
    model, x = mlp(16, 1), torch.randn(48, 16)

    def loss_fn(model):
        y = model(x)
        return y.square().mean(), {"mean": ((y - y.mean()) / y.std()).mean()}

    report = amp_zoo.diagnose(model, loss_fn, BF16)
    assert report.healthy and report.passes <= 8, report
    assert "mean (0 or mere noise" in text(report)


def faulty_in_evaluation():
    norm = Apply(lambda self, x: x if self.training else models.rms_norm(self, x))
    return chain(front=mlp(16, 32), norm=norm, back=mlp(32, 4))


@pytest.mark.parametrize("is_training", [False, True])
def test_the_evaluation_pass_is_one_even_if_loss_fn_calls_train(is_training):
    model, x = faulty_in_evaluation().train(is_training), 3000 * torch.randn(48, 16)
    report = amp_zoo.diagnose(model, lambda model: model.train()(x).abs().mean())
    assert faults(report) == [("norm", "overflow")]
    assert model.training == is_training and "train" not in vars(model)


def test_each_batch_gets_an_evaluation_pass():
    batches = [size * torch.randn(48, 16) for size in (1, 3000)]
    report = amp_zoo.diagnose(
        faulty_in_evaluation(), lambda model, x: model(x).abs().mean(), batches=batches
    )
    assert faults(report) == [("norm", "overflow")]


def test_a_disabled_block_around_everything_gives_no_verdict():
    model, plain_loss = overflowing()

    def loss_fn(model):
        with torch.autocast("cuda", enabled=False):
            return plain_loss(model)

    report = amp_zoo.diagnose(model, loss_fn)
    assert report.status == "inconclusive" and "disabled autocast block" in text(report)


def sine_encoding(_, x):
    angles = (x.float()[..., None] * 2.0 ** torch.arange(10) * torch.pi).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)


def test_a_cheap_layer_whose_rounding_is_amplified_is_a_finding():
    model = chain(warp=nn.Linear(3, 3), encoding=Apply(sine_encoding), back=mlp(60, 4))
    report = amp_zoo.diagnose(*models.classifying(model, torch.randn(48, 3)), BF16)
    assert (faults(report), report.keep_fp32) == ([("warp", "rounding")], ["warp"])
    assert report.cured and report.passes <= 25


def test_a_large_error_that_no_cheap_set_removes_is_not_called_plainly_healthy():
    model = chain(warp=mlp(256, 3), encoding=Apply(sine_encoding), back=nn.Linear(60, 4))
    report = amp_zoo.diagnose(*models.classifying(model, 4 * torch.randn(48, 256)), BF16)
    assert report.gradient_error > 0.1
    assert text(report).startswith("No fault found") and "can pass unseen" in text(report)


def test_flips_that_ordinary_rounding_does_not_explain_are_measured():
    model, x = nn.Linear(16, 32), 4 * torch.randn(48, 16)
    report = amp_zoo.diagnose(model, lambda model: (model(x) + 200).topk(4)[0].float().mean(), BF16)
    assert report.plain_gradient_error > 3 * report.plain_noise_floor
    assert text(report).startswith("No fault found") and "half flips more" in text(report)
    assert report.passes <= 8


def test_a_few_wrong_integers_are_a_fault_and_python_numbers_are_listed():
    model, x = mlp(16, 4), torch.randn(48, 16)

    def loss_fn(model, convert):
        y = model(x)
        return y.square().mean(), {"ids": convert(torch.arange(290).to(y.dtype).long())}

    report = amp_zoo.diagnose(model, lambda model: loss_fn(model, torch.clone), BF16)
    assert faults(report) == [(None, "rounding")]
    report = amp_zoo.diagnose(model, lambda model: loss_fn(model, torch.Tensor.tolist), BF16)
    assert "ids (no plain tensor)" in " ".join(report.not_examined)


def test_a_huge_loss_is_to_be_rescaled():
    model, plain_loss = models.classifying(mlp(16, 4))
    report = amp_zoo.diagnose(model, lambda model: 1e8 * plain_loss(model))
    assert "Rescale the loss" in text(report) and "init_scale" not in text(report)


def test_a_batch_that_timed_out_is_not_counted(monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def loss_fn(model, seconds):
        clock[0] += seconds
        return model(torch.ones(8, 16)).square().mean()

    report = amp_zoo.diagnose(mlp(16, 4), loss_fn, batches=[0, 9], time_limit=1, progress=False)
    assert (report.status, report.batches) == ("inconclusive", 1)


def test_torch_cond_gets_a_short_error():
    def branch(_, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with pytest.raises(UserError, match=r"cannot follow torch\.cond"):
        amp_zoo.diagnose(*models.around(branch))
