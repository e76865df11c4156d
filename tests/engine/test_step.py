import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from amp_zoo.callbacks.memory import saved_bytes
from amp_zoo.engine.batches import Batches
from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.step import Step
from amp_zoo.engine.support import replay
from amp_zoo.engine.support.seeding import seed_generators
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision import policy as policy_module
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.loss_scale import LossScale
from amp_zoo.precision.policy import Policy, weight_cache_keeps_gradients
from tests.engine.toys import Adversarial, Classifier, NoisyImages, fit, nan_gradient
from tests.helpers import DEVICES, assert_identical, read_checkpoint

DTYPES = {"fp32": None, "amp": torch.float16, "amp_bf16": torch.bfloat16}


def batch(number):
    return Batches(NoisyImages(), Classifier.collate, 4, (0, "train"), True)[number].values


def textbook_loop(model, dtype, steps, accumulate, clip_norm):
    """The loop of PyTorch's AMP recipe. It shares only the batches and seeds with the engine."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    scaler = torch.amp.GradScaler(
        "cpu", init_scale=1024.0, growth_interval=3, enabled=dtype == torch.float16
    )
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / steps)
        optimizer.zero_grad()
        for index in range(accumulate):
            x, y = batch(step * accumulate + index).values()
            seed_generators(0, "model", step, index)
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                features = model.body(x)
                with torch.autocast("cpu", enabled=False):
                    logits = model.head(features.float())
                loss = F.cross_entropy(logits, y) + 0.1 * logits.square().mean()
            scaler.scale(loss / accumulate).backward()
        scaler.unscale_(optimizer)
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        scaler.step(optimizer)
        scaler.update()
    return scaler


@pytest.mark.parametrize(("accumulate", "clip_norm"), [(1, None), (3, 0.5)])
@pytest.mark.parametrize("precision", DTYPES)
def test_the_engine_equals_a_hand_written_loop_bit_for_bit(precision, accumulate, clip_norm):
    task, model = Classifier(), Classifier()
    scaling = {"name": precision, "initial_scale": 1024, "growth_interval": 3}
    summary = fit(task, precision=scaling, accumulate=accumulate, clip_norm=clip_norm, eval_every=2)
    with emulation.switched(precision != "fp32"):
        scaler = textbook_loop(model, DTYPES[precision], 9, accumulate, clip_norm)

    assert summary["skipped_steps"] == 0
    assert_identical(task.state_dict(), model.state_dict())
    assert read_checkpoint("run")["scaler"] == scaler.state_dict()
    assert not torch.equal(task.head.weight, Classifier().head.weight)


def make_step(task, policy):
    loss_scale = LossScale(policy.device, policy.precision.scales_loss, initial=64.0)
    optimizers = Optimizers(task, task.optimizers("first"))
    return Step(task, policy, optimizers, loss_scale, seed=0, clip_norm=1.0)


def everything(step):
    states = [optimizer.state_dict()["state"] for optimizer in step.optimizers.values()]
    return copy.deepcopy([step.task.state_dict(), states])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "amp", "amp_bf16", "amp_naive", "half"])
@pytest.mark.parametrize("fault", ["input", "one optimiser's gradient", "loss alone"])
def test_an_overflow_changes_nothing_but_the_scale(fault, precision, device):
    poison = {"one optimiser's gradient": nan_gradient, "loss alone": lambda x: x + math.inf}
    task = Adversarial({1: poison[fault]} if fault in poison else None)
    policy = Policy(precision, torch.device(device))
    with policy.applied_to(task, task.keep_fp32):
        step = make_step(task, policy)
        assert step([batch(0)], Progress(0, "first", 0, 9)).finite
        before = everything(step)
        bad = batch(2)
        if fault == "input":
            bad["x"][0, 0, 2, 2] = math.inf

        assert not step([batch(1), bad], Progress(1, "first", 1, 9)).finite
        assert_identical(everything(step), before)
        if policy.precision.scales_loss:  # no smaller scale would help a loss that is not finite
            assert step.loss_scale.current() == (32 if "gradient" in fault else 64)

        assert step([batch(3)], Progress(2, "first", 2, 9)).finite
        assert not torch.equal(task.teacher.weight, before[0]["teacher.weight"])


@pytest.mark.parametrize("take", [Step.__call__, replay.backward], ids=["step", "replay"])
def test_each_part_reaches_only_the_parameters_that_it_names(take):
    task, twin = Adversarial().eval(), Adversarial().eval()
    step = make_step(task, Policy("fp32", torch.device("cpu")))
    step.clip_norm = None
    take(step, [batch(0)], Progress(0, "first", 0, 9))

    logits = twin(batch(0))
    student = F.cross_entropy(logits, batch(0)["y"]) + twin.critic(logits).square().mean()
    critic = (twin.critic(logits.detach()) - 1).square().mean()
    expected = torch.autograd.grad(student, twin.student())
    expected += torch.autograd.grad(critic, list(twin.critic.parameters()))
    found = tuple(p.grad for p in [*task.student(), *task.critic.parameters()])
    torch.testing.assert_close(found, expected)


def test_a_part_is_back_propagated_outside_autocast_before_the_next_is_computed():
    events = []

    class Watched(Adversarial):
        def losses(self, batch, progress):
            for name in "ab":
                events.append(("forward", torch.is_autocast_enabled("cpu")))
                loss = self(batch).sum()
                loss.register_hook(
                    lambda _: events.append(("backward", torch.is_autocast_enabled("cpu")))
                )
                yield self.Part({name: loss})

    task, policy = Watched(), Policy("amp", torch.device("cpu"))
    with policy.applied_to(task, []):
        make_step(task, policy)([batch(0)], Progress(0, "first", 0, 9))
    assert events == [("forward", True), ("backward", False)] * 2


def test_a_pass_without_gradients_does_not_detach_the_next_one():
    class SelfConditioned(Classifier):
        def losses(self, batch, progress):
            with torch.no_grad():
                self(batch)
            return super().losses(batch, progress)

    task = SelfConditioned()
    fit(task, steps=1, precision={"name": "amp", "initial_scale": 1})
    assert task.body[0].weight.grad.abs().sum() > 0


def test_the_weight_cache_is_off_where_torch_would_lose_gradients_through_it(monkeypatch):
    assert weight_cache_keeps_gradients()
    for is_safe in (True, False):
        monkeypatch.setattr(policy_module, "weight_cache_keeps_gradients", lambda x=is_safe: x)
        with Policy("amp", torch.device("cpu")).autocast():
            assert torch.is_autocast_cache_enabled() == is_safe


def test_saved_bytes_cover_a_custom_function_and_leave_out_what_is_recomputed():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, x * x)
            return x**3

    x, model, calls = torch.ones(100, requires_grad=True), torch.nn.Module(), []
    assert saved_bytes(Cube.apply(x).sum(), model).activations == 2 * 400
    loss = checkpoint(lambda x: calls.append(1) or x.exp().exp().exp(), x, use_reentrant=False)
    assert saved_bytes(loss.sum(), model).activations <= 400
    assert calls == [1]


@pytest.mark.parametrize(("dtype", "size"), [(None, 4), (torch.float16, 2)])
def test_saved_bytes_match_a_count_by_hand(dtype, size):
    model = torch.nn.Sequential(*(torch.nn.Linear(*x) for x in [(3, 5), (5, 7), (7, 2)]))
    model[2].requires_grad_(False)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        saved = saved_bytes(model(torch.ones(16, 3)).mean(), model)
    assert saved.activations == 16 * (3 + 5) * size  # the inputs of the two layers that learn
    assert saved.weight_copies == (2 * (5 * 7 + 7 * 2) if dtype else 0)


def test_a_skipped_step_also_undoes_buffers_that_it_created():
    class Lazy(Classifier):
        def losses(self, batch, progress):
            self.centre = self(batch).detach().mean(0)
            self.register_buffer("brand_new", self.centre + 1)
            return {"bad": self(batch).sum() * math.nan}

    task = Lazy()
    task.register_buffer("centre", None)
    make_step(task, Policy("fp32", torch.device("cpu")))([batch(0)], Progress(0, "train", 0, 9))
    assert task.centre is None and not hasattr(task, "brand_new")


def test_the_scale_does_not_grow_on_a_step_that_a_loss_alone_spoiled():
    task = Adversarial(dict.fromkeys(range(1, 9), lambda loss: loss + math.inf))
    fit(task, precision={"name": "amp", "initial_scale": 4, "growth_interval": 2})
    assert read_checkpoint("run")["scaler"]["scale"] == 4


def test_large_finite_half_gradients_have_a_finite_norm():
    task = Classifier()
    task.losses = lambda batch, progress: {"steep": 1e4 * task.head.weight.sum()}
    policy = Policy("half", torch.device("cpu"))
    with policy.applied_to(task, []):
        result = make_step(task, policy)([batch(0)], Progress(0, "train", 0, 9))
    assert result.gradient_norms["model"] == pytest.approx(1e4 * 128**0.5)


def test_a_part_for_frozen_parameters_moves_nothing():
    task = Adversarial()
    task.critic.requires_grad_(False)
    task.losses = lambda batch, progress: iter(
        [task.Part({"x": task(batch).sum()}, task.critic.parameters())]
    )
    assert fit(task, precision="fp32")["status"] == "finished"
    assert_identical(task.head.weight, Adversarial().head.weight)
