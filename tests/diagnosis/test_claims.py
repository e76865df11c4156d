"""What a report says must be true: its cure, its figures and its advice."""

import itertools
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms.functional import normalize

import amp_zoo
from tests.diagnosis import models
from tests.diagnosis.models import BF16, FP16, Apply, chain, mlp
from tests.diagnosis.test_calling import faults, overflowing, text


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters()])


class Recompute(torch.autograd.Function):
    """Activation checkpointing by hand, which forgets to turn autocast back on."""

    @staticmethod
    def forward(ctx, features, layers):
        ctx.features, ctx.layers = features.detach(), layers
        return layers(features)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, incoming):
        features = ctx.features.clone().requires_grad_()
        torch.autograd.backward(ctx.layers(features), incoming)
        return features.grad, None


def test_a_cure_is_checked_as_the_user_will_run_it():
    model, loss_fn = models.around(
        lambda self, x: Recompute.apply(x, self.branch), branch=mlp(32, 32)
    )
    report = amp_zoo.diagnose(model, loss_fn)
    assert (faults(report), report.cured) == ([("suspect", "dtype_error")], True)
    assert "custom_bwd" in text(report) and "with backward under autocast it runs" in text(report)
    with amp_zoo.autocast(model, keep_fp32=report.keep_fp32):
        loss = loss_fn(model)
    assert gradient(model, loss).isfinite().all()
    # A set acts in forward only, so it does not reach the layer that backward runs again.
    assert not amp_zoo.diagnose(model, loss_fn, keep_fp32=["suspect.branch.0"]).healthy


def blocks_with_peaks(peaks):
    """Blocks whose last layers reach about these values, on inputs of unit size."""
    x, blocks = torch.randn(48, 16), []
    for peak in peaks:
        block = chain(up=nn.Linear(16, 16), out=nn.Linear(16, 16), norm=nn.LayerNorm(16))
        block.up.weight.data *= 100
        block.out.weight.data *= peak / block.out(block.up(nn.Sequential(*blocks)(x))).abs().max()
        blocks.append(block)
    return models.classifying(chain(blocks=nn.Sequential(*blocks), head=nn.Linear(16, 4)), x)


def test_a_cure_covers_the_siblings_that_are_near_the_limit():
    report = amp_zoo.diagnose(*blocks_with_peaks([100, 1e5, 5e4]))
    assert (faults(report), report.keep_fp32) == ([("blocks.1.out", "overflow")], ["blocks.*.out"])
    assert "blocks.2.out" in text(report)
    assert amp_zoo.diagnose(*blocks_with_peaks([100, 1e5, 100])).keep_fp32 == ["blocks.1.out"]


def test_a_cure_holds_on_each_of_several_batches():
    model = chain(front=mlp(16, 32), norm=Apply(models.rms_norm), back=mlp(32, 4))
    batches = [size * torch.randn(48, 16) for size in (1, 3000, 1)]
    report = amp_zoo.diagnose(model, lambda model, x: model(x).square().mean(), batches=batches)
    assert (faults(report), report.keep_fp32) == ([("norm", "overflow")], ["norm"])
    assert (report.cured, report.batches) == (True, 3)
    assert report.findings[0].detail.startswith("On batch 1")


def test_the_plain_gradient_error_is_what_the_user_measures():
    model, loss_fn = models.CASES["a_deep_narrow_network_amplifies_all_rounding"].build()
    report = amp_zoo.diagnose(model, loss_fn, BF16)
    exact = gradient(model, loss_fn(model))
    with amp_zoo.autocast(model, BF16):
        loss = loss_fn(model)
    error = float((gradient(model, loss) - exact).norm() / exact.norm())
    assert report.plain_gradient_error == pytest.approx(error, rel=1e-3)
    assert report.gradient_error < error / 2
    assert f"you will measure {error:.1%}" in text(report)
    assert "weights" not in " ".join(report.notes)  # they may be trained already


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_traced_module_gets_no_invented_error():
    model, loss_fn = models.classifying(chain(front=mlp(16, 32), back=mlp(32, 4)))
    model.back = torch.jit.trace(model.back, torch.randn(48, 32))
    assert amp_zoo.diagnose(model, loss_fn, BF16).healthy


def test_a_nan_that_only_following_fp32_causes_is_no_fault():
    def guarded_ratio(_, x):
        gap = (1 + x[:, :1] / 100) - 1  # often 0 in bf16 alone
        return x + 1e-9 * (gap / torch.where(gap == 0, 1, gap))

    assert amp_zoo.diagnose(*models.around(guarded_ratio), BF16).healthy


def test_a_mask_is_not_taken_for_an_input_to_centre():
    x, target = torch.randn(2, 2, 12, 32)
    mask = torch.full((12, 12), -1e9).triu()
    report = amp_zoo.diagnose(
        nn.MultiheadAttention(32, 4, batch_first=True),
        lambda model: F.mse_loss(model(x, x, x, attn_mask=mask)[0], target),
    )
    assert faults(report) == [("", "overflow")]
    assert "Centring" not in text(report)
    assert "Centring" in text(amp_zoo.diagnose(*models.CASES["raw_inputs_overflow"].build()))


def test_the_loss_scale_is_that_of_the_cured_model():
    report = amp_zoo.diagnose(*models.CASES["a_root_of_zero"].build())
    assert report.loss_scale >= 1024
    assert "another loss scale" not in text(report)


def test_a_place_in_a_library_names_the_package_and_the_users_line():
    def scaled(_, x):
        return normalize(x[None], [0.0], [1e-3])[0] / 1e6

    (finding,) = amp_zoo.diagnose(*models.around(scaled, gain=3000.0)).findings
    assert finding.location.startswith("torchvision/transforms/")
    assert finding.caller == f"test_claims.py:{scaled.__code__.co_firstlineno + 1}"


def test_an_error_that_accumulates_is_one_finding_at_the_sum():
    def integrate(self, x):
        state = self.start(x)
        for _ in range(100):
            step = self.field(state).tanh()
            state = state + step / 100
        return state

    model, loss_fn = models.around(
        integrate, gain=20, start=nn.Linear(32, 32), field=nn.Linear(32, 32)
    )
    report = amp_zoo.diagnose(model, loss_fn, BF16)
    (finding,) = report.findings
    assert (finding.module, finding.op) == ("suspect", "add")
    assert finding.source == "state = state + step / 100"
    assert "100 times" in finding.detail
    assert report.cured and report.passes <= 25


def test_at_the_time_limit_it_returns_what_is_known(monkeypatch):
    def diagnose_for(calls):
        (model, plain_loss), clock = overflowing(), [0]
        monkeypatch.setattr(time, "monotonic", lambda: clock[0])

        def loss_fn(model):
            clock[0] += 1
            return plain_loss(model)

        report = amp_zoo.diagnose(model, loss_fn, time_limit=calls + 0.5, progress=False)
        assert all(x.grad is None for x in model.parameters())
        assert (report.status == "faulty") == bool(report.findings)
        assert ("time limit" in text(report)) == (report.passes > calls)
        return report.status, bool(report.symptom), report.cured

    stages = [stage for stage, _ in itertools.groupby(map(diagnose_for, range(16)))]
    assert stages == [
        ("inconclusive", False, False),
        ("inconclusive", True, False),
        ("faulty", True, False),
        ("faulty", True, True),
    ]


def test_progress_has_a_line_for_each_pass(capsys):
    report = amp_zoo.diagnose(*overflowing(), FP16, progress=True)
    assert len(capsys.readouterr().err.splitlines()) == report.passes


class Rotary(nn.Module):
    """Rotates its features by angles that it computes in the dtype of its layer's output."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        y = self.layer(x)
        angles = torch.arange(900, 948).to(y.dtype)[:, None] * torch.linspace(1, 0.1, 32)
        return x + 0.5 * y * angles.cos()


class MixedLerp(nn.Module):
    def forward(self, x):
        return torch.lerp(x, torch.zeros(48, 32), 0.1)


class LoudNorm(nn.Module):
    def forward(self, x):
        return models.rms_norm(self, 1000 * x)


@pytest.mark.parametrize(
    ("make", "dtype", "kind"),
    [(Rotary, BF16, "rounding"), (MixedLerp, FP16, "dtype_error"), (LoudNorm, FP16, "overflow")],
)
def test_a_line_that_fails_in_each_of_many_layers_is_cured_in_all_at_once(make, dtype, kind):
    blocks = [chain(entry=nn.Linear(32, 32), suspect=make()) for _ in range(24)]
    for block in blocks:
        nn.init.orthogonal_(block.entry.weight)
    model = chain(front=mlp(16, 32, gain=4.0), blocks=nn.Sequential(*blocks), back=mlp(32, 4))
    report = amp_zoo.diagnose(*models.classifying(model), dtype)
    assert {(x.module.rpartition(".")[2], x.kind) for x in report.findings} == {("suspect", kind)}
    assert len(report.findings) == 1 or kind == "overflow"
    assert (report.keep_fp32, report.cured) == (["blocks.*.suspect"], True)
    assert report.passes <= 25, report
