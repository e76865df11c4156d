"""Weights, optimiser state, averages and buffers that are kept in half."""

import pytest

from tests.check.helpers import faults_of

EMA = """
    ema = copy.deepcopy(model).requires_grad_(False).to(torch.{dtype})
    kept, live = list(ema.parameters()), list(model.parameters())
    for _ in range(80):
        step(loss_of())
        with torch.no_grad():
            {update}
"""
EMA_UPDATES = [
    "for e, p in zip(kept, live): e.mul_(0.999).add_(p, alpha=0.001)",
    "for e, p in zip(kept, live): e.data = (0.999 * e.data + 0.001 * p).to(e.dtype)",
    "for e, p in zip(ema.state_dict().values(), live): e.copy_(0.999 * e.float() + 0.001 * p)",
    "torch._foreach_lerp_(kept, [p.to(kept[0]) for p in live], 0.001)",
    "kept[0][3] = 0.999 * kept[0][3] + 0.001 * (live[0][3] + 1)",
]

FAULTY = {
    "half_weights_with_scaler": """
        model.half()  # here
        step(loss_of())
    """,
    "half_optimizer_state": """
        model.to(torch.float16)  # here
        optimizer = torch.optim.Adam(model.parameters())
        (0.01 * F.mse_loss(model(x.half()), y.half())).backward()
        optimizer.step()
    """,
    "half_optimizer_state-larger_eps": """
        model.half()  # here
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-6, lr=1e-4)
        for _ in range(4):
            optimizer.zero_grad()
            (0.01 * F.mse_loss(model(x.half()), y.half())).backward()
            optimizer.step()
    """,
    "half_weights_lose_updates": """
        model.bfloat16()  # here
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        for _ in range(6):
            optimizer.zero_grad()
            loss_of(dtype=torch.bfloat16).backward()
            optimizer.step()
    """,
    "half_running_sum": """
        step(loss_of())
        total = torch.zeros((), dtype=torch.bfloat16, device="cuda")
        for _ in range(400):
            total += torch.ones((), dtype=torch.bfloat16)  # here
    """,
    "half_running_sum-overflow": """
        total = 0
        for _ in range(12):
            with torch.autocast("cuda"):
                error = (model(x) - 9000).abs().mean()
            step(loss_of())
            total = total + error.detach()  # here
    """,
    "half_ema-inside_a_module": """
        class Centred(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
                self.register_buffer("centre", torch.ones(8, dtype=torch.bfloat16))
            def forward(self, x):
                self.centre.lerp_(x.mean(0).bfloat16(), 0.001)  # here
                return self.net(x - self.centre)
        network = Centred()
        for _ in range(60):
            step(loss_of(network))
    """,
    "half_ema-averaged_model": """
        decay = lambda old, new, count: 0.999 * old + 0.001 * new
        ema = torch.optim.swa_utils.AveragedModel(model, avg_fn=decay).bfloat16()
        for _ in range(60):
            step(loss_of())
            ema.update_parameters(model)  # here
    """,
    "half_model_in_evaluation": """
        class Energy(nn.Module):
            def forward(self, x):
                return (300 * x).pow(2).sum(1, keepdim=True).log()  # here
        network = nn.Sequential(model[0], Energy())
        step(loss_of(network))
        with torch.no_grad():
            copy.deepcopy(network).half()(x.half())
    """,
}

HEALTHY = {
    "half_weights_with_large_updates": """
        model.bfloat16()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for _ in range(6):
            optimizer.zero_grad()
            F.mse_loss(model(x.bfloat16()).float(), y).backward()
            optimizer.step()
    """,
    "fp32_master_weights": """
        masters = [p.detach().clone() for p in model.parameters()]
        optimizer = torch.optim.Adam(masters, lr=1e-5)
        model.half()
        for _ in range(40):
            model.zero_grad()
            (128 * F.mse_loss(model(x.half()).float(), y)).backward()
            for master, p in zip(masters, model.parameters()):
                master.grad = p.grad.float() / 128
            optimizer.step()
            for master, p in zip(masters, model.parameters()):
                p.data.copy_(master)
    """,
    "quick_average_in_half": """
        smooth = torch.zeros(32, 1, dtype=torch.float16)
        for _ in range(60):
            step(loss_of())
            smooth = 0.8 * smooth + 0.2 * model(x).detach().half()
    """,
    "evaluation_of_a_half_copy": """
        step(loss_of())
        with torch.inference_mode():
            copy.deepcopy(model).eval().half()(x.half())
    """,
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_on_its_line(name):
    assert [x.kind for x in faults_of(FAULTY[name]).findings] == [name.partition("-")[0]]


@pytest.mark.parametrize("name", HEALTHY)
def test_half_state_that_does_no_harm_is_healthy(name):
    assert faults_of(HEALTHY[name]).steps > 0


@pytest.mark.parametrize("update", EMA_UPDATES)
def test_an_average_is_found_however_it_is_written_and_only_in_half(update):
    report = faults_of(EMA.format(dtype="bfloat16", update=f"{update}  # here"))
    assert [x.kind for x in report.findings] == ["half_ema"]
    assert faults_of(EMA.format(dtype="float32", update=update)).healthy


BATCH_NORM = """
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = model[0], nn.BatchNorm1d(16), model[2]
        def forward(self, x):
            x = self.first(x)  # here
            x = self.norm(x){mark}
            return self.last(x)
    network = Network().cuda()
    for i in range(8):
        x[0, 0] = 1e6 if i == 4 else 0
        step(loss_of(network))
    assert {check}network.norm.running_mean.isfinite().all()
"""


def test_batch_norm_that_a_skipped_step_spoiled_is_named_beside_the_overflow():
    report = faults_of(BATCH_NORM.format(mark="  # here", check="not "))
    assert [(x.kind, x.module, x.step) for x in report.findings] == [
        ("overflow", "network.first", 4),
        ("overflow_poisons_batchnorm", "network.norm", 4),
    ]
    assert not report.ended_by_error


def test_the_fix_mends_the_output_and_saves_batch_norm():
    report = faults_of(BATCH_NORM.format(mark="", check=""), fix=True)
    assert report.fixed and report.skipped_steps == 1 and not report.ended_by_error, report
