"""What a step may hold and still be compared with fp32: a fault is found, and its twin passes."""

import textwrap

import pytest

from tests.check.helpers import (
    CPU_PRELUDE,
    NORM,
    PRELUDE,
    check_script,
    compared_the_model,
    faults_of,
    run_script,
    watch_script,
    write,
)
from tests.helpers import assert_identical

SOUND = "Norm = nn.Tanh\n"
ONE_RANK = """
import torch.distributed as dist
dist.init_process_group("{}", store=dist.HashStore(), rank=0, world_size=1)
"""


def assert_found_and_sound_passes(code, run=check_script):
    code = textwrap.dedent(code)
    assert [x.kind for x in faults_of(NORM + code, run).findings] == ["overflow"]
    report = faults_of(SOUND + code, run)
    assert compared_the_model(report) and not report.not_checked, report


STEP = """
import random
random.seed(0)
norm = Norm()
for _ in range(3):
    with torch.autocast("cuda"):
        h = norm(model[0](x))
        {}
        loss = F.mse_loss(model[2](h), y)
    step(loss)
"""
IN_A_STEP = {
    "random_branch": "h = h.flip(0) if random.random() < 0.9 else -h",
    "random_mixup": "k = random.betavariate(2, 2); h = k * h + (1 - k) * h.roll(1, 0)",
    "stop_gradient": "h = h - 0.5 * h.detach().mean(0)",
    "straight_through": "h = h + (h.sign() - h).detach()",
    "data": "h = h / (1 + h.data.abs().max())",
    "item": "h = h / (1 + h.abs().max().item())",
    "numpy": "h = h - torch.from_numpy(h.detach().float().cpu().numpy().mean(0)).cuda()",
    "boolean_mask": "h = h + h[h.sum(1) > -99].mean()",
    "sort": "h = h + h.topk(3).values.mean()",
    "gumbel": "h = h + F.gumbel_softmax(h, hard=True)",
    "sampled": "h = torch.distributions.Normal(h.float(), 0.1).rsample()",
    "fft": "h = torch.fft.irfft(torch.fft.rfft(h.float()) * 0.5)",
    "sparse": "h = torch.sparse.mm(torch.eye(32).to_sparse(), h.float())",
    "vmap": "h = torch.vmap(lambda row: row * row.sum().sigmoid())(h)",
}
COLLECTIVES = {
    "all_reduce": "mean = h.detach().mean(0); dist.all_reduce(mean); h = h - mean",
    "async": "m = h.detach().mean(0); dist.all_reduce(m, async_op=True).wait(); h = h - m",
    "all_gather": "rows = [torch.zeros_like(h)]; dist.all_gather(rows, h); h = h + rows[0]",
    "broadcast": "order = torch.randperm(32); dist.broadcast(order, 0); h = h[order]",
    "objects": "sizes = [0]; dist.all_gather_object(sizes, len(h)); h = h * 32 / sizes[0]",
    "with_gradient": "import torch.distributed.nn; h = torch.cat(dist.nn.all_gather(h))",
}


@pytest.mark.parametrize("name", IN_A_STEP)
def test_python_and_odd_ops_in_a_step_hide_nothing(name):
    assert_found_and_sound_passes(STEP.format(IN_A_STEP[name]))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_in_a_step_hides_nothing(name):
    code = ONE_RANK.format("nccl") + STEP.format(COLLECTIVES[name]) + "dist.destroy_process_group()"
    assert_found_and_sound_passes(code)


SHARDED = """
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
network = nn.Sequential(model[0], Norm(), model[2])
for module in (network[0], network[2], network):
    fully_shard(module, mp_policy=MixedPrecisionPolicy({policy}))
optimizer = torch.optim.AdamW(network.parameters())
for _ in range(4):
    optimizer.zero_grad()
    {loss}.backward()
    optimizer.step()
result = [weight.full_tensor() for weight in network.parameters()]
dist.destroy_process_group()
"""
SHARDED_STYLES = {
    "autocast": SHARDED.format(policy="", loss="loss_of(network)"),
    "policy": SHARDED.format(
        policy="torch.float16, torch.float32", loss="F.mse_loss(network(x).float(), y)"
    ),
}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("style", SHARDED_STYLES)
def test_fsdp2_is_diagnosed_and_not_disturbed(style):
    assert_found_and_sound_passes(ONE_RANK.format("nccl") + SHARDED_STYLES[style])
    path, _ = write(SOUND + ONE_RANK.format("gloo") + SHARDED_STYLES[style], prelude=CPU_PRELUDE)
    report, variables = watch_script(path, emulate=False)
    assert report.healthy, report
    assert_identical(variables["result"], run_script(path)["result"])


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("is_early", [False, True])
def test_clipping_is_followed_through_a_sharded_grad_scaler(is_early):
    code = f"""
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
scaler = ShardedGradScaler(init_scale=2.0**18)
for _ in range(8):
    optimizer.zero_grad()
    scaler.scale(loss_of()).backward()
    {"" if is_early else "scaler.unscale_(optimizer)"}
    nn.utils.clip_grad_norm_(model.parameters(), 1.0){"  # here" * is_early}
    scaler.step(optimizer)
    scaler.update()
"""
    report = faults_of(ONE_RANK.format("nccl") + code)
    assert [x.kind for x in report.findings] == ["clip_before_unscale"] * is_early
    assert report.steps == 8 and 0 < report.skipped_steps < 8


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "Adagrad"])
@pytest.mark.parametrize("kernel", ["fused", "foreach"])
def test_half_weights_lose_their_updates_in_any_kernel(optimizer, kernel):
    code = """
        model.to(torch.{dtype}){mark}
        optimizer = torch.optim.{optimizer}(model.parameters(), 1e-5, {kernel}=True)
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(dtype=torch.bfloat16).backward()
            optimizer.step()
    """
    options = {"optimizer": optimizer, "kernel": kernel}
    (finding,) = faults_of(code.format(dtype="bfloat16", mark="  # here", **options)).findings
    assert finding.kind == "half_weights_lose_updates"
    faults_of(code.format(dtype="float32", mark="", **options))


def test_a_fused_optimiser_does_not_hide_half_weights_beside_a_scaler():
    faults_of("""
        model.half()  # here
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        for _ in range(6):
            step(loss_of())
    """)


def test_a_fused_optimiser_does_not_hide_early_clipping_or_skipped_steps():
    report = faults_of("""
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(init_scale=2.0**19)
        for _ in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here
            scaler.step(optimizer)
            scaler.update()
    """)
    assert 0 < report.skipped_steps < 8


OWN_OPTIMIZER = """
    class Own(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                update, state = -1e-4 * p.grad.sign(), self.state[p]
                {update}
    model.bfloat16(){mark}
    start = model[0].weight.detach().float()
    optimizer = Own(model.parameters(), dict())
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(model(x.bfloat16()).float(), y).backward()
        optimizer.step()
    moved = (model[0].weight - start)[start.abs() > 0.1].abs().mean()
"""
UPDATES = {
    "plain": "p.add_(update)",
    "kahan": "lost = state.setdefault('lost', torch.zeros_like(p)); lost.add_(update); "
    "old = p.clone(); p.add_(lost); lost.add_(old.sub_(p))",
    "kahan_with_new_state": "wanted = update - state.get('excess', 0); new = p + wanted; "
    "state['excess'] = (new - p) - wanted; p.copy_(new)",
    "stochastic_rounding_of_bits": "bits = (p.float() + update).view(torch.int32); "
    "bits = (bits + torch.randint_like(bits, 1 << 16)) & -65536; p.copy_(bits.view(torch.float32))",
    "stochastic_rounding_by_noise": "gap = 2 ** (p.float().abs().log2().floor() - 7); "
    "p.copy_(p.float() + update + gap * (torch.rand_like(gap) - 0.5))",
    "fp32_copy_in_the_state": "p.copy_(state.setdefault('exact', p.float()).add_(update))",
}


@pytest.mark.parametrize("run", [watch_script, check_script])
@pytest.mark.parametrize("name", UPDATES)
def test_an_optimiser_that_makes_up_for_rounding_is_no_fault(name, run):
    is_lost = name == "plain"
    path, marked = write(OWN_OPTIMIZER.format(update=UPDATES[name], mark="  # here" * is_lost))
    report, variables = run(path)
    assert (variables["moved"] < 0.1 * 60e-4) == is_lost
    assert [x.location for x in report.findings] == marked and not report.not_checked, report


BY_HAND = {
    "data": "model.zero_grad(); loss.backward(); [p.data.sub_(0.01 * p.grad) for p in weights]",
    "foreach": "model.zero_grad(); loss.backward(); "
    "torch._foreach_sub_([p.data for p in weights], [0.01 * p.grad for p in weights])",
    "new_data": "model.zero_grad(); loss.backward(); "
    "[setattr(p, 'data', p.data - 0.01 * p.grad) for p in weights]",
    "autograd_grad": "[p.data.sub_(0.01 * g) "
    "for p, g in zip(weights, torch.autograd.grad(loss, weights))]",
}
ENDLESS = """
    weights = list(model.parameters())
    for i in range(40):
        print(i)
        {}
"""


@pytest.mark.parametrize("name", BY_HAND)
def test_updates_by_hand_are_steps_and_stop_at_the_limit(name, capsys):
    code = ENDLESS.format(f"loss = loss_of(dtype=torch.bfloat16); {BY_HAND[name]}")
    report = faults_of(code, check_script, steps=5)
    assert report.steps == 5 and report.stopped and compared_the_model(report), report
    assert capsys.readouterr().out.split()[-1] == "5"


NO_OPTIMIZER = {
    "inference": "with torch.no_grad(): loss_of()",
    "inference_with_autograd_on": "loss_of()",
    "inference_in_fp32": "with torch.no_grad(): model(x)",
    "attack": "x = x.detach().requires_grad_(); "
    "x = x + 0.01 * torch.autograd.grad(loss_of(dtype=torch.bfloat16), x)[0].sign()",
    "no_module": "with torch.autocast('cuda'): print(end=str((x @ x.T).sum().item())[:0])",
}


@pytest.mark.parametrize("name", NO_OPTIMIZER)
def test_a_script_with_no_optimiser_stops_at_the_limit(name):
    prelude = PRELUDE.replace("optimizer = torch", "# torch")
    path, _ = write(ENDLESS.format(NO_OPTIMIZER[name]), prelude=prelude)
    report, _ = check_script(path, steps=5)
    assert report.stopped and not report.findings, report


def test_backward_passes_that_no_update_follows_come_to_an_end(monkeypatch):
    monkeypatch.setattr("amp_zoo.probe.steps._BACKWARD_PASSES_WITHOUT_A_STEP", 10)
    report = faults_of(ENDLESS.format("loss_of(dtype=torch.bfloat16).backward()"), check_script)
    assert report.stopped == "10 backward passes had no step"


def test_tensors_that_are_fitted_with_no_module_stop_at_the_limit():
    code = """
        weight = torch.zeros(8, 1, device="cuda", requires_grad=True)
        for _ in range(40):
            loss = loss_of(lambda x: x @ weight, torch.bfloat16)
            with torch.no_grad():
                weight -= 0.1 * torch.autograd.grad(loss, weight)[0]
    """
    assert faults_of(code, check_script, steps=5).stopped


def test_half_weights_that_are_updated_by_hand_are_not_called_healthy():
    path, _ = write("""
        model.bfloat16()
        start = model[0].weight.clone()
        for _ in range(12):
            model.zero_grad()
            F.mse_loss(model(x.bfloat16()).float(), y).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 1e-4 * p.grad
        unmoved = (model[0].weight == start).float().mean()
    """)
    report, variables = check_script(path)
    assert variables["unmoved"] > 0.9 and not report.healthy, report


INFERENCE = {
    "no_grad": "with torch.no_grad(), torch.autocast('cuda'): network(x)",
    "inference_mode": "with torch.inference_mode(), torch.autocast('cuda'): network(x).tolist()",
    "autograd_on": "with torch.autocast('cuda'): network(x)",
    "half_model": "with torch.no_grad(): network.half()(x.half()).argmax(0).item()",
    "frozen": "with torch.autocast('cuda'): network.requires_grad_(False)(x)",
    "forward_called_directly": "with torch.no_grad(), torch.autocast('cuda'): network.forward(x)",
    "half_input": "with torch.no_grad(), torch.autocast('cuda'): network(x.half()).cpu().numpy()",
}


@pytest.mark.parametrize("name", INFERENCE)
def test_inference_alone_is_compared_with_fp32(name):
    code = "network = nn.Sequential(model[0], Norm(), model[2]).eval()\nfor _ in range(3):\n    "
    prelude = PRELUDE.replace("optimizer = torch", "# torch")
    faults_of(NORM + code + INFERENCE[name], check_script, prelude)
    report = faults_of(SOUND + code + INFERENCE[name], check_script, prelude)
    assert any(x.startswith("Inference") for x in report.checked), report


def test_a_sampler_is_followed_from_call_to_call():
    """Each call is right for its input. The steps are too small for the state to take up."""
    code = """
        velocity = nn.Linear(8, 8).cuda()
        state = (x + 50).to(torch.{}){}
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            for _ in range(20):
                state = state + 0.1 * velocity(state).tanh()
        print((state.float() - 50 - x).tolist())
    """
    path, _ = write(code.format("bfloat16", ""))
    assert check_script(path)[0].status == "faulty"
    faults_of(code.format("float32", ""), check_script)


@pytest.mark.parametrize("number", [3, 50])
def test_a_later_batch_of_inference_that_overflows_is_found(number):
    code = f"""
network = nn.Sequential(nn.Linear(8, 16, bias=False), Norm(), model[2]).eval()
for i in range(60):
    with torch.no_grad(), torch.autocast("cuda"):
        network(x * (1000 if i == {number} else 0.01))
"""
    path, _ = write(NORM + code)
    assert [x.kind for x in check_script(path)[0].findings] == ["overflow"]


LOOPS = {
    "loss_with_a_gradient": "with torch.autocast('cuda'): output = network(x)\n"
    "output.backward((output.detach() - y).half() / 32); optimizer.step()",
    "two_losses_in_one_call": "torch.autograd.backward([scaler.scale(loss_of(network)), "
    "scaler.scale(loss_of(network))]); scaler.step(optimizer); scaler.update()",
    "only_some_inputs": "scaler.scale(loss_of(network)).backward(inputs=[model[2].weight])\n"
    "scaler.step(optimizer); scaler.update()",
    "retained_graph": "loss = loss_of(network); scaler.scale(loss).backward(retain_graph=True)\n"
    "step(loss)",
    "frozen_backbone": "with torch.no_grad(), torch.autocast('cuda'): h = network[:2](x)\n"
    "step(loss_of(lambda _: model[2](h)))",
    "frozen_with_autograd_on": "model[0].requires_grad_(False); step(loss_of(network))",
    "only_in_the_teacher": "with torch.no_grad(), torch.autocast('cuda'): y = network(x).float()\n"
    "step(loss_of())",
    "only_in_the_second_micro_batch": "scaler.scale(loss_of()).backward(); step(loss_of(network))",
    "after_many_calls": "step(sum(loss_of(model if i else network) for i in range(40)))",
    "gradient_cache": "with torch.autocast('cuda'): h = network[:2](x)\n"
    "cut = h.detach().requires_grad_(); step(loss_of(lambda _: model[2](cut)))\n"
    "h.backward(cut.grad)",
    "ddp": "step(loss_of(nn.parallel.DistributedDataParallel(network, [0])))",
}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.slow
def test_a_fault_is_found_however_the_step_is_arranged(name):
    code = "network = nn.Sequential(model[0], Norm(), model[2])\nfor _ in range(3):\n"
    code += textwrap.indent(f"optimizer.zero_grad()\n{LOOPS[name]}", "    ")
    if name == "ddp":
        code = f"{ONE_RANK.format('nccl')}{code}\ndist.destroy_process_group()"
    path, marked = write(NORM + code)
    assert {x.location for x in check_script(path)[0].findings} == set(marked)
    assert compared_the_model(faults_of(SOUND + code, check_script))


def test_a_fault_is_found_in_a_thread_that_trains():
    assert_found_and_sound_passes("""
        import threading
        network = nn.Sequential(model[0], Norm(), model[2])
        thread = threading.Thread(target=lambda: [step(loss_of(network)) for _ in range(3)])
        thread.start()
        thread.join()
    """)


def test_a_nan_that_only_a_comparison_reads_is_found():
    code = """
        with torch.no_grad():
            side = 300 + model.half()(x.half())
            area = side * side  # here
            kept = [i for i in range(4) if area[i] / area[0] > 0.5]
    """
    assert faults_of(code, check_script).findings[0].op == "mul"


@pytest.mark.parametrize("samples_in_half", [True, False])
def test_a_gaussian_policy_that_samples_in_half_and_trains_in_fp32(samples_in_half):
    code = f"""
        def log_prob(mean, action):
            return torch.distributions.Normal(mean.float(), 1e-3).log_prob(action).sum(-1)
        for _ in range(3):
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                preview = model(x)
                with torch.autocast("cuda", torch.bfloat16, enabled={samples_in_half}):
                    mean = model(x)
            action = mean + 1e-3 * torch.randn(32, 1)
            old = log_prob(mean, action)
            ratio = (log_prob(model(x), action) - old).exp(){"  # here" * samples_in_half}
            optimizer.zero_grad()
            (1e-6 * ratio * y[:, 0]).mean().backward()
            optimizer.step()
    """
    kinds = [x.kind for x in faults_of(code, check_script).findings]
    assert kinds == ["sampler_mismatch"] * samples_in_half
