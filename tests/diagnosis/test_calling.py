"""The verdict must not depend on the way in which `diagnose` is called."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import amp_zoo
from amp_zoo.errors import UserError
from tests.diagnosis import models
from tests.diagnosis.models import BF16, FP16, Apply, chain, mlp
from tests.helpers import assert_identical


def overflowing():
    return models.around(models.rms_norm, gain=3000.0)


def faults(report):
    return [(x.module, x.kind) for x in report.findings]


def text(report):
    return " ".join(str(report).split())


# The user's own autocast


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "block",
    [
        lambda model: torch.autocast("cpu", FP16),
        lambda model: torch.autocast("cuda"),
        lambda model: torch.cuda.amp.autocast(),
        lambda model: amp_zoo.autocast(model),
    ],
)
def test_an_autocast_block_in_loss_fn_stays_out_of_the_reference(block):
    model, plain_loss = overflowing()

    def loss_fn(model):
        with block(model):
            return plain_loss(model)

    report = amp_zoo.diagnose(model, loss_fn)
    assert (faults(report), report.cured) == ([("suspect", "overflow")], True)
    assert "its own autocast" in text(report)


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, it does not act on a CPU model")
def test_a_forward_that_is_decorated_for_cuda():
    class Decorated(nn.Sequential):
        @torch.autocast("cuda")
        def forward(self, x):
            return super().forward(x)

    model, loss_fn = overflowing()
    assert faults(amp_zoo.diagnose(Decorated(*model), loss_fn)) == [("1", "overflow")]


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the block is built enabled")
def test_a_block_that_torch_disabled_for_lack_of_a_gpu_gives_no_verdict():
    (model, plain_loss), block = overflowing(), torch.autocast("cuda")

    def loss_fn(model):
        with block:
            return plain_loss(model)

    report = amp_zoo.diagnose(model, loss_fn)
    assert (report.status, report.healthy) == ("inconclusive", False)
    assert "Build it inside loss_fn" in text(report)


def test_a_model_from_accelerate():
    accelerate = pytest.importorskip("accelerate")
    model, loss_fn = models.CASES["variance_cancels"].build()
    try:
        model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        report = amp_zoo.diagnose(model, loss_fn)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert (report.dtype, faults(report), report.cured) == ("bf16", [("suspect", "rounding")], True)


def test_the_dtype_that_is_asked_for_replaces_that_of_the_users_block():
    model, plain_loss = overflowing()
    loss_fn = torch.autocast("cpu", BF16)(plain_loss)
    assert amp_zoo.diagnose(model, loss_fn).healthy
    report = amp_zoo.diagnose(model, loss_fn, FP16)
    assert faults(report) == [("suspect", "overflow")]
    assert "in fp16 instead of its bf16" in text(report)


def test_what_the_user_runs_outside_their_block_stays_outside():
    model, x = mlp(16, 1), torch.randn(8, 16)

    def loss_fn(model):
        with torch.autocast("cpu", FP16):
            logits = model(x)
        return F.binary_cross_entropy(logits.float().sigmoid(), torch.ones(8, 1))  # banned inside

    report = amp_zoo.diagnose(model, loss_fn)
    assert (report.healthy, report.half_flops_share) == (True, 1)
    assert report.gradient_error > 0


def test_a_block_around_a_teacher_alone_does_not_leave_the_student_untested():
    (model, plain_loss), teacher = overflowing(), mlp(16, 4)

    def loss_fn(model):
        with torch.no_grad(), torch.autocast("cpu", FP16):
            teachers_loss = plain_loss(teacher)
        return plain_loss(model) + teachers_loss

    assert faults(amp_zoo.diagnose(model, loss_fn)) == [("suspect", "overflow")]


def test_a_cast_to_half_in_the_model_stays_out_of_the_reference():
    model, loss_fn = models.around(lambda _, x: models.rms_norm(_, x.half()).float(), gain=3000.0)
    report = amp_zoo.diagnose(model, loss_fn)
    assert (faults(report), report.cured) == ([("suspect", "overflow")], False)
    assert ".half()" in text(report)


def test_a_reference_that_cannot_be_fp32_says_so():
    scratch = torch.zeros(48, 32, dtype=FP16)
    report = amp_zoo.diagnose(*models.around(lambda _, x: x + scratch.copy_(x.detach()).float()))
    assert "not wholly fp32" in text(report)
    assert not scratch.any()


# What is handed over, and what comes back


def network_and_criterion():
    criterion = Apply(lambda self, y: self.norm(y).abs().mean(), norm=Apply(models.rms_norm))
    return mlp(16, 8, gain=3000.0), criterion, torch.randn(8, 16)


def test_several_modules_are_named_by_key_or_position_and_the_cure_can_be_applied():
    net, criterion, x = network_and_criterion()
    modules = {"net": net, "eval": criterion}
    report = amp_zoo.diagnose(modules, lambda m: m["eval"](m["net"](x)))
    assert (faults(report), report.keep_fp32) == ([("eval.norm", "overflow")], ["eval.norm"])
    with amp_zoo.autocast(modules, keep_fp32=report.keep_fp32):
        loss = criterion(net(x))
    torch.testing.assert_close(loss, criterion(net(x)), rtol=2e-3, atol=0)
    assert amp_zoo.diagnose([net, criterion], lambda: criterion(net(x))).keep_fp32 == ["1.norm"]


def test_a_fault_in_a_module_that_was_not_handed_over_says_how_to_hand_it_over():
    net, criterion, x = network_and_criterion()
    report = amp_zoo.diagnose(net, lambda net: criterion(net(x)))
    assert faults(report) == [(None, "overflow")]
    assert '{"model": model, "criterion": criterion}' in text(report)


@pytest.mark.parametrize("model", [object(), {}, {"a": 1}, {"a.b": nn.ReLU()}])
def test_what_is_no_module_is_refused(model):
    with pytest.raises(UserError, match=r"[Mm]odule"):
        amp_zoo.diagnose(model, lambda model: None)


@pytest.mark.parametrize(
    "wrap", [lambda loss, ids: (loss, {"ids": ids}), lambda loss, ids: {"loss": loss, "ids": ids}]
)
def test_extras_beside_the_loss_are_compared(wrap):
    model, x = mlp(16, 4), torch.randn(48, 16)

    def loss_fn(model, largest):
        y = model(x)
        return wrap(y.square().mean(), torch.arange(largest - 48, largest).to(y.dtype).long())

    assert amp_zoo.diagnose(model, lambda model: loss_fn(model, 100), BF16).healthy
    report = amp_zoo.diagnose(model, lambda model: loss_fn(model, 3000), BF16)
    assert faults(report) == [(None, "rounding")]
    assert "ids differs from fp32's" in text(report)


def adapted(suspect, dtype):
    def add_adapter(self, x):
        return self.base(x.to(self.base[0].weight.dtype)) + self.adapter(x)

    layer = Apply(add_adapter, base=suspect.to(dtype).requires_grad_(False), adapter=mlp(16, 32))
    return models.classifying(chain(layer=layer, norm=nn.LayerNorm(32), back=mlp(32, 4)))


def test_frozen_half_weights_beside_fp32_adapters():
    model, loss_fn = adapted(mlp(16, 32), BF16)
    before = copy.deepcopy(model.state_dict())
    report = amp_zoo.diagnose(model, loss_fn, BF16)
    assert (report.healthy, report.notes) == (True, [])
    assert_identical(model.state_dict(), before)


def test_a_fault_in_a_frozen_half_layer_needs_that_layer_in_fp32():
    base = nn.Sequential(*mlp(16, 32, gain=100.0), nn.Linear(32, 32))
    base[3].weight.data *= 5000
    report = amp_zoo.diagnose(*adapted(base, FP16))
    assert faults(report) == [("layer.base.3", "overflow")]
    assert "Call .float() on layer.base.3" in text(report)


def test_trained_half_weights_are_explained_with_measurements():
    model, x = chain(front=mlp(16, 32, 3000.0), back=mlp(32, 4)), torch.randn(48, 16).half()
    report = amp_zoo.diagnose(model.half(), lambda model: (model(x) ** 2).mean() / 1e4)
    assert faults(report) == [("", "half_weights")]
    stuck = [(x.abs() + 1e-4 == x.abs()).flatten() for x in model.parameters()]
    assert f"rounds away in {torch.cat(stuck).float().mean():.0%}" in text(report)
    for words in ("model.float()", "Adam", "GradScaler", "the loss is inf: pow"):
        assert words in text(report)
    assert {x.dtype for x in model.parameters()} == {FP16}


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_loss_fn_that_steps_an_optimiser_is_refused_before_it_can(has_scaler):
    model, plain_loss = models.classifying(mlp(16, 4))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=has_scaler)
    before = copy.deepcopy(model.state_dict())

    def train_step(model):
        scaler.scale(loss := plain_loss(model)).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    with pytest.raises(UserError, match="steps an optimiser"):
        amp_zoo.diagnose(model, train_step)
    assert_identical(model.state_dict(), before)
    assert not optimizer.state
    train_step(model)
    assert optimizer.state


def test_a_backward_call_in_loss_fn_does_not_count_twice():
    model, plain_loss = models.classifying(mlp(16, 4))

    def loss_fn(model, retain_graph):
        (loss := plain_loss(model)).backward(retain_graph=retain_graph)
        return loss

    assert amp_zoo.diagnose(model, lambda model: loss_fn(model, True)).healthy
    with pytest.raises(UserError, match="already called backward"):
        amp_zoo.diagnose(model, lambda model: loss_fn(model, False))


def test_a_loss_fn_that_takes_a_new_batch_each_time_is_refused():
    batches = iter(torch.randn(30, 8, 16))
    with pytest.raises(UserError, match="same batch"):
        amp_zoo.diagnose(mlp(16, 4), lambda model: model(next(batches)).square().mean())


# Outputs and evaluation


def test_a_wrong_token_index_that_never_reaches_the_loss():
    tokens = torch.randint(49000, 49400, (48, 12))

    def pool(self, x):
        y = self.body(x)
        return y, self.last_token(y)

    last_token = Apply(lambda _, y: tokens.to(y.dtype).argmax(1))
    model, x = Apply(pool, body=mlp(16, 4), last_token=last_token), torch.randn(48, 16)
    report = amp_zoo.diagnose(model, lambda model: model(x)[0].square().mean(), BF16)
    assert (faults(report), report.cured) == ([("last_token", "rounding")], True)


@pytest.mark.parametrize(("classes", "is_faulty"), [(1, False), (80, True)])
def test_nms_that_fails_only_in_evaluation(classes, is_faulty):
    corners, labels = 100 * torch.rand(200, 2), torch.arange(200) % 2 * (classes - 1)

    def suppress(_, y):
        boxes = torch.cat([corners, corners + 30], 1).to(y.dtype) + y[:, :4] / 10
        shifted = boxes + labels[:, None].to(y.dtype) * 200
        return boxes[torchvision.ops.nms(shifted, y[:, 4], 0.5)]

    def detect(self, x):
        return self.body(x).square().mean() if self.training else self.suppress(self.body(x))

    model, x = Apply(detect, body=mlp(16, 5), suppress=Apply(suppress)), torch.randn(200, 16)
    report = amp_zoo.diagnose(model, lambda model: model(x), BF16)
    assert faults(report) == [("suppress", "rounding")] * is_faulty
    assert ("Only in eval mode" in text(report)) == is_faulty
    assert report.cured and model.training


def test_healthy_says_what_was_and_was_not_examined():
    (model, plain_loss), teacher = models.classifying(mlp(16, 4)), mlp(16, 4)
    report = amp_zoo.diagnose(model, lambda model: plain_loss(model) + 0 * plain_loss(teacher))
    examined, _, left_out = text(report).partition("Not examined")
    assert "evaluation pass" in examined and "gradient" in examined
    assert "teacher" in left_out and "training loop" in left_out


# No trace


class Frozen(dict):
    def clear(self):
        raise TypeError

    update = __setitem__ = clear


def test_frozen_containers_and_modules_that_loss_fn_merely_calls_are_left_as_they_were():
    model, plain_loss = overflowing()
    model.config, model.history = Frozen(width=32), {"losses": []}
    hidden = {"teacher": nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4))}
    hidden["teacher"][1].bias.grad = torch.ones(4)
    queue, generator = torch.zeros(3), torch.Generator().manual_seed(0)

    def state():
        teacher = hidden["teacher"]
        gradients = [x.grad for x in (*model.parameters(), *teacher.parameters())]
        tensors = [model.state_dict(), teacher.state_dict(), queue, generator.get_state()]
        return copy.deepcopy([tensors, gradients, dict(model.config), model.history])

    def loss_fn(model):
        model.history["losses"].append(queue.add_(1).sum().item())
        model.front[0].weight.data.clamp_(-0.2, 0.2)
        return plain_loss(model) + hidden["teacher"](torch.randn(4, 16, generator=generator)).sum()

    before = state()
    with warnings.catch_warnings(action="error"):
        assert faults(amp_zoo.diagnose(model, loss_fn)) == [("suspect", "overflow")]
    assert_identical(state(), before)
    assert not nn.modules.module._has_any_global_hook()


def test_one_change_that_cannot_be_undone_does_not_stop_the_others():
    class Stubborn(torch.Generator):
        def set_state(self, state):
            raise RuntimeError("it refuses")

    model, loss_fn = models.classifying(nn.Sequential(nn.BatchNorm1d(16), mlp(16, 4)))
    model[1].generator = Stubborn()
    with pytest.warns(UserWarning, match="it refuses"):
        amp_zoo.diagnose(model, loss_fn)
    assert model[0].num_batches_tracked == 0
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.cuda
def test_on_a_gpu_the_users_block_foreign_modules_and_random_numbers_are_handled_too():
    net, criterion, x = (part.cuda() for part in network_and_criterion())
    teacher = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 8)).cuda()
    modules = {"net": net, "criterion": criterion}

    @torch.autocast("cuda")
    def loss_fn(modules):
        y = net(x)
        return criterion(y + teacher(x)), y.argmax(1)

    before = copy.deepcopy([teacher.state_dict(), torch.cuda.get_rng_state()])
    report = amp_zoo.diagnose(modules, loss_fn)
    assert (faults(report), report.cured) == ([("criterion.norm", "overflow")], True)
    assert not report.emulated
    assert_identical([teacher.state_dict(), torch.cuda.get_rng_state()], before)
    assert all(x.grad is None for x in teacher.parameters())
