"""The model is compared with fp32 and diagnosed, however the script calls it."""

from pathlib import Path

import pytest
import torch

from tests.check.helpers import compared_the_model, faults_of, watch_script, write

NORM = """
        class Norm(nn.Module):
            def forward(self, x):
                x = 1000 * x
                return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6){mark}
        norm = Norm()
"""
# Each is run with the faulty Norm, and with a harmless module in its place.
STYLES = {
    "loose_modules": """
        for _ in range(3):
            with torch.autocast("cuda"):
                loss = F.mse_loss(model[2](norm(model[0](x))), y)
            step(loss)
    """,
    "written_in_place": """
        for _ in range(3):
            with torch.autocast("cuda"):
                hidden = torch.zeros(32, 16, device="cuda")
                hidden[:16] = norm(model[0](x[:16]))
                hidden[16:].add_(model[0](x[16:]))
                loss = F.mse_loss(model[2](F.dropout(hidden, 0.5)), y)
                loss /= 2
            step(loss)
    """,
    "reentrant_checkpoint": """
        from torch.utils.checkpoint import checkpoint
        for _ in range(3):
            with torch.autocast("cuda"):
                loss = F.mse_loss(model[2](checkpoint(norm, model[0](x), use_reentrant=True)), y)
            step(loss)
    """,
    "other_checkpoint": """
        from torch.utils.checkpoint import checkpoint
        for _ in range(3):
            with torch.autocast("cuda"):
                loss = F.mse_loss(model[2](checkpoint(norm, model[0](x), use_reentrant=False)), y)
            step(loss)
    """,
    "features_from_a_hook": """
        network, features = nn.Sequential(model[0], norm, model[2]), []
        norm.register_forward_hook(lambda module, args, output: features.append(output))
        for _ in range(4):
            with torch.autocast("cuda"):
                network(x)
                loss = (features.pop() - 1).square().mean()
            assert not features
            step(loss)
    """,
    "output_in_an_object": """
        class Policy(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(model[0], norm, model[2])
            def forward(self, x):
                return torch.distributions.Normal(self.layers(x).float(), 1, validate_args=False)
        policy = Policy()
        for _ in range(4):
            with torch.autocast("cuda"):
                loss = -policy(x).log_prob(y).mean()
            step(loss)
    """,
    "decorated_forward_in_data_parallel": """
        class Network(nn.Sequential):
            @torch.cuda.amp.autocast()
            def forward(self, batch):
                return {"out": super().forward(batch["x"].mul_(0.5))}
        network = nn.DataParallel(Network(model[0], norm, model[2]), device_ids=[0, 1]).cuda()
        for _ in range(3):
            step(F.mse_loss(network({"x": x.clone()})["out"].float(), y))
    """,
    "compiled": """
        network = torch.compile(nn.Sequential(model[0], norm, model[2]))
        for _ in range(3):
            step(loss_of(network))
    """,
    "torchscript": """
        head = torch.jit.script(model[2])
        gate = torch.jit.trace(lambda x: x * x.sigmoid(), x)
        for _ in range(3):
            with torch.autocast("cuda"):
                loss = F.mse_loss(head(gate(norm(model[0](x)))), y)
            step(loss)
    """,
    "recurrent": """
        gru = nn.GRU(16, 16).cuda()
        for _ in range(3):
            with torch.autocast("cuda"):
                loss = F.mse_loss(model[2](gru(norm(model[0](x)))[0]), y)
            step(loss)
    """,
}


@pytest.mark.parametrize("style", STYLES)
def test_a_faulty_module_is_found_and_a_sound_one_passes(style):
    (finding,) = faults_of(NORM.format(mark="  # here") + STYLES[style]).findings
    assert finding.kind == "overflow"
    report = faults_of("\n        norm = nn.Tanh()" + STYLES[style])
    assert any(x.startswith("The model") for x in report.checked), report
    assert report.half_flops_share == 1


def test_the_printed_cure_cures():
    faulty = NORM.format(mark="{mark}") + "        {cure}\n" + STYLES["loose_modules"]
    (finding,) = faults_of(faulty.format(mark="  # here", cure="")).findings
    cure = f"import amp_zoo; {finding.cure.rpartition('call once: ')[2]}"
    assert faults_of(faulty.format(mark="", cure=cure)).skipped_steps == 0


def test_the_set_of_an_amp_zoo_block_counts():
    code = STYLES["loose_modules"].replace('torch.autocast("cuda")', "autocast(norm, keep_fp32='')")
    assert faults_of(NORM.format(mark="") + "        from amp_zoo import autocast" + code).healthy


def test_modules_are_named_as_the_script_holds_them():
    report = faults_of(
        NORM.format(mark="  # here")
        + """
        class Trainer:
            def __init__(self):
                self.nets = {"tail": nn.Sequential(norm, model[2])}
            def loss(self):
                with torch.autocast("cuda"):
                    return F.mse_loss(self.nets["tail"](model[0](x)), y)
        step(Trainer().loss())
    """
    )
    assert report.findings[0].module == "self.nets.tail.0"
    assert report.findings[0].cure.endswith("""amp_zoo.keep_fp32(self.nets['tail'], ["0"])""")


LATE = """
    class Ratio(nn.Module):
        def forward(self, x):
            return x / (x.abs().amax(1, keepdim=True) + 1e-8)  # here
    network = nn.Sequential(nn.Linear(8, 8, bias=False), Ratio(), model).cuda()
    for i in range(12):
        x[0] = 0 if i == 6 else 1
        loss = loss_of(network)
        {guard}
        step(loss)
"""


@pytest.mark.parametrize(
    "guard",
    [
        "pass",
        "assert loss.isfinite()",
        "if loss.item() != loss.item(): continue",
        "if str(loss.detach().cpu().numpy()) == 'nan': raise SystemExit(3)",
    ],
)
def test_a_later_step_is_diagnosed_also_if_the_script_never_calls_backward(guard):
    (finding,) = faults_of(LATE.format(guard=guard)).findings
    assert (finding.kind, finding.module, finding.step) == ("underflow", "network.1", 6)


def test_the_fix_acts_before_the_script_sees_the_nan():
    report = faults_of(LATE.format(guard="assert loss.isfinite()"), fix=True)
    assert (report.steps, report.skipped_steps, report.ended_by_error) == (12, 1, False)


SMOOTHNESS = """
    class Smoothness(nn.Module):
        def forward(self, x):
            gaps = x[1:] - x[:-1]
            return (gaps * gaps + 1e-14).sqrt().mean()  # here
    smoothness = Smoothness()
    for i in range(30):
        if i == 5:
            x[1] = x[0]
        with torch.autocast("cuda"):
            output = model(x)
            loss = F.mse_loss(output, y) + smoothness(output)
        step(loss)
"""


def test_a_collapsing_scale_is_diagnosed_and_fixed():
    report, fixed = faults_of(SMOOTHNESS), faults_of(SMOOTHNESS, fix=True)
    assert report.findings[0].module == "smoothness"
    assert (report.skipped_steps, fixed.skipped_steps) == (25, 4)
    assert any("loss scale has sunk" in note for note in report.notes)


def test_the_fix_is_extended_when_a_later_step_fails():
    code = LATE.format(guard="pass").replace("Ratio(), model", "Ratio(), Norm(), model")
    path, _ = write(NORM.format(mark="").replace("\n    ", "\n") + code)
    report, _ = watch_script(path, fix=True)
    assert [x.step for x in report.findings] == [0, 6]
    assert len(report.keep_fp32) == 2 and report.skipped_steps == 1


def test_a_batch_that_is_fitted_already_raises_no_alarm():
    report = faults_of("""
        head = nn.Linear(8, 8).cuda()
        head.weight.data = 10 * torch.eye(8)
        with torch.autocast("cuda"):
            loss = F.cross_entropy(head(torch.eye(8)), torch.arange(8))
        scaler.scale(loss).backward()
    """)
    assert compared_the_model(report)


def test_boxes_that_move_by_pixels_in_bf16_are_found():
    code = """
        class Decoder(nn.Module):
            def forward(self, deltas, proposals):
                return proposals.to(deltas.dtype) + deltas{mark}
        corners, decoder = 900 + 400 * torch.rand(32, 2), Decoder()
        with torch.autocast("cuda", torch.{dtype}):
            deltas = model(x)
            decoder(deltas.detach(), torch.cat([corners, corners + 24], 1))
        step(F.mse_loss(deltas.float(), y))
    """
    assert faults_of(code.format(dtype="bfloat16", mark="  # here")).findings[0].kind == "rounding"
    assert faults_of(code.format(dtype="float16", mark="")).healthy


def test_code_between_modules_is_pointed_at():
    (finding,) = faults_of("""
        with torch.autocast("cuda"):
            output = 500 * model(x)
            loss = (output * output * 100).mean()  # here
        step(loss)
    """).findings
    assert (finding.kind, finding.module) == ("overflow", None)


@pytest.mark.parametrize(
    "line",
    [
        "with torch.autocast('cuda'): F.binary_cross_entropy(model(x).sigmoid(), y.abs())",
        "with torch.autocast('cuda'): model(x).masked_fill(y > 0, -1e9)",
        "with torch.autocast('cuda'): torch.zeros(32, 1)[y > 0] = model(x)[y > 0]",
        "with torch.autocast('cuda', torch.bfloat16): model(x).detach().cpu().numpy()",
    ],
)
def test_an_error_that_half_precision_causes_is_explained(line):
    report = faults_of(f"{line}  # here")
    assert report.ended_by_error and len(report.findings) == 1


@pytest.mark.parametrize(
    "line", ["loss_of(nn.Linear(3, 1))", "step(loss_of()); {}['key']", "step(loss_of()); exit(3)"]
)
def test_another_error_is_not(line):
    report, _ = watch_script(write(line)[0])
    assert (report.status, report.findings) == ("not_checked", [])


def test_a_nan_that_fp32_has_too_is_no_finding():
    report, _ = watch_script(write("y[0] = torch.nan\nfor _ in range(12): step(loss_of())")[0])
    assert report.status == "not_checked" and "fails in fp32 too" in report.reason


def test_an_overflow_after_divergence_is_not_blamed_on_half():
    path, _ = write("optimizer.param_groups[0]['lr'] = 1.5\nfor _ in range(60): step(loss_of())")
    report, _ = watch_script(path)
    assert not report.findings and "diverged first" in " ".join(report.not_checked)


@pytest.mark.parametrize(("steps", "found_at"), [(2, None), (10, 10), (20, 16)])
def test_a_single_lost_gradient_is_measured_again_later_or_at_the_end(steps, found_at):
    code = (Path(__file__).parent / "scripts/symptoms/faint_loss_term.py").read_text()
    report, _ = watch_script(write(code.replace("range(121)", f"range({steps})"), prelude="")[0])
    if found_at:
        assert [(x.kind, x.step) for x in report.findings] == [("underflow", found_at)]
    else:
        assert report.status == "not_checked" and "second measurement" in report.reason


def test_a_wrong_evaluation_is_found_although_it_is_finite():
    (finding,) = faults_of("""
        class Position(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
            def forward(self, x):
                output = self.net(x)
                return output if self.training else (output + 4096) - 4096  # here
        network = Position()
        step(loss_of(network))
        with torch.no_grad():
            loss_of(network.eval())
    """).findings
    assert finding.kind == "rounding" and "without gradients" in finding.detail


def test_shrinking_headroom_is_warned_of_before_the_overflow():
    path, _ = write("""
        for i in range(90):
            with torch.autocast("cuda"):
                loss = F.mse_loss(model(x * 1.15**i) / 1.15**i, y)
            step(loss)
    """)
    report, _ = watch_script(path)
    (warning,) = [note for note in report.notes if "headroom" in note]
    assert int(warning.split()[4].rstrip(":")) < report.findings[0].step


def test_the_tape_does_not_grow():
    path, _ = write("""
        import weakref
        batches, total = [], 0
        for i in range(60):
            batch = torch.randn(32, 8)
            batches.append(weakref.ref(batch.untyped_storage()))
            with torch.autocast("cuda"), torch.set_grad_enabled(i < 20):
                loss = F.mse_loss(model(batch), y)
            if i < 20:
                step(loss)
            total = total + loss.detach()
        alive = sum(x() is not None for x in batches)
    """)
    report, variables = watch_script(path)
    assert report.healthy and variables["alive"] <= 20 and torch.is_tensor(variables["total"])
