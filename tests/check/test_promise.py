"""The status is "healthy" only if every check that applies has run, and claims only what it saw."""

import itertools
import re
import sys
from pathlib import Path

import pytest
import torch

import amp_zoo
from amp_zoo.check.rules import KINDS, RULES
from amp_zoo.diagnosis.playback import Playback
from amp_zoo.probe.twins import Twins
from amp_zoo.probe.writer import Writer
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

pytestmark = pytest.mark.filterwarnings("ignore:amp_zoo. :RuntimeWarning")

TRAINING = "for _ in range(3): step(loss_of())\nresult = model.state_dict()"
FAULTY = NORM + "model.insert(1, Norm())\n" + TRAINING


def assert_not_checked(report, *words):
    assert (report.status, report.exit_code) == ("not_checked", 2), report
    assert report.reason in report.not_checked and "No fault in" not in repr(report)
    assert all(x in " ".join(report.not_checked) for x in words), report


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize("rule", RULES, ids=lambda x: x.__name__)
def test_a_rule_that_crashes_leaves_a_gap_and_the_script_unharmed(rule, monkeypatch):
    path, _ = write(TRAINING, prelude=CPU_PRELUDE)
    monkeypatch.setattr(rule, "before_update", raising(ZeroDivisionError()))
    with amp_zoo.watch() as watcher:
        result = run_script(path)["result"]
    assert_not_checked(watcher.report, rule.__name__, "ZeroDivisionError")
    assert_identical(result, run_script(path)["result"])


@pytest.mark.parametrize("method", ["before", "mark", "_add_results", "see_view"])
def test_a_probe_that_crashes_leaves_a_gap_and_the_script_unharmed(method, monkeypatch):
    path, _ = write(TRAINING, prelude=CPU_PRELUDE)
    monkeypatch.setattr(Writer, method, raising(ZeroDivisionError()))
    with amp_zoo.watch() as watcher:
        result = run_script(path)["result"]
    assert_not_checked(watcher.report)
    assert_identical(result, run_script(path)["result"])


def test_with_no_room_for_twins_the_tape_still_gives_the_verdict(monkeypatch):
    monkeypatch.setattr(Twins, "compute", raising(torch.OutOfMemoryError()))
    assert compared_the_model(faults_of(TRAINING))
    assert [x.kind for x in faults_of(FAULTY).findings] == ["overflow"]


def test_a_diagnosis_that_runs_out_of_memory_tries_again_with_less(monkeypatch):
    stock = Playback.__init__

    def only_if_it_saves(self, recording, modules, budget, saves_memory=False):
        if not saves_memory:
            raise torch.OutOfMemoryError
        stock(self, recording, modules, budget, saves_memory)

    monkeypatch.setattr(Playback, "__init__", only_if_it_saves)
    assert faults_of(FAULTY).keep_fp32 == ["network.1"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
@pytest.mark.parametrize("has_twins", [False, True])
def test_a_fault_that_there_is_no_memory_to_diagnose_is_a_gap(error, has_twins, monkeypatch):
    monkeypatch.setattr(Playback, "run", raising(error()))
    if not has_twins:
        monkeypatch.setattr(Twins, "compute", raising(error()))
    report, _ = watch_script(write(FAULTY)[0])
    assert_not_checked(report, "memory")
    assert report.steps == 3 and not compared_the_model(report)


@pytest.mark.parametrize("owner", [Writer, Twins], ids=["mark", "keep"])
def test_memory_that_runs_out_once_never_reaches_the_script(owner, monkeypatch):
    name, calls = "_measure" if owner is Writer else "keep", itertools.count()
    stock, failing = getattr(owner, name), 0

    def fail_once(*args):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return stock(*args)

    monkeypatch.setattr(owner, name, fail_once)
    for failing in range(4):  # noqa: B007 (`fail_once` reads it)
        calls = itertools.count()
        report, _ = watch_script(write(FAULTY)[0])
        assert report.steps == 3 and report.status == "faulty", report


def test_a_script_that_runs_out_of_memory_itself_is_not_checked():
    path, _ = write(TRAINING + "\nraise torch.OutOfMemoryError('CUDA out of memory.')")
    assert_not_checked(watch_script(path)[0], "OutOfMemoryError")


UNSEEN = {
    "custom_op": """
        @torch.library.custom_op("tests::square", mutates_args=())
        def square(x: torch.Tensor) -> torch.Tensor:
            return (1000 * x).square().clamp(max=6e4) / 1e6
        square.register_autograd(lambda context, gradient: gradient)
        step(loss_of(lambda x: model[2](square(model[0](x)))))
    """,
    "foreign_kernel": """
        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                output = torch.empty_like(x)
                output.numpy()[:] = ((1000 * x.detach().numpy()) ** 2).clip(max=6e4) / 1e6
                return output
            backward = staticmethod(lambda context, gradient: gradient)
        step(loss_of(lambda x: model[2](Kernel.apply(model[0](x)))))
    """,
    "forward_in_another_thread": """
        import concurrent.futures
        step(loss_of())
        class Saturates(nn.Linear):
            def forward(self, x):
                return ((1000 * super().forward(x)) * 1000).clamp(-6e4, 6e4) / 1e6
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            step(pool.submit(loss_of, nn.Sequential(Saturates(8, 8), model)).result())
    """,
    "every_step_skipped": """
        scaler = torch.amp.GradScaler(init_scale=2.0**40)
        model.insert(1, Norm())
        for _ in range(2):
            step(loss_of())
    """,
    "nothing_runs": "",
    "evaluation_in_fp32_only": "with torch.no_grad(): model(x)",
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_was_not_seen_is_not_called_healthy(name):
    report, _ = check_script(write(UNSEEN[name], prelude=PRELUDE + NORM)[0])
    assert not report.healthy and not report.ended_by_error, report


def test_a_finding_does_not_hide_a_gap():
    path, _ = write(FAULTY + "\nopen('no such file')")
    report, _ = watch_script(path)
    assert report.status == "faulty" and "FileNotFoundError" in report.not_checked[0], report
    assert "Not checked:" in repr(report)


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 10, 17])
def test_a_second_look_that_is_due_at_the_limit_is_taken_or_reported(steps):
    report, _ = check_script(
        Path(__file__).parent / "scripts/symptoms/faint_loss_term.py", steps=steps
    )
    if steps < 5:
        assert_not_checked(report, "second measurement")
    else:
        assert [x.kind for x in report.findings] == ["underflow"], report


LATE = """
    class Ratio(nn.Module):
        def forward(self, x):
            return x / (x.abs().amax(1, keepdim=True) + 1e-8)  # here
    network = nn.Sequential(nn.Linear(8, 8, bias=False), Ratio(), model)
    for i in range(30):
        x = torch.randn({rows}, 8)
        y = x[:, :1].sin()
        x[0] *= i not in {failing}
        loss = loss_of(network)
        {guard}
        step(loss)
"""


@pytest.mark.parametrize("guard", ["pass", "assert loss.isfinite()"])
def test_plain_watch_diagnoses_a_step_that_it_did_not_record(guard):
    code = LATE.format(rows=32, failing=[20], guard=guard)
    (finding,) = faults_of(code, prelude=CPU_PRELUDE, emulate=False).findings
    assert (finding.kind, finding.module, finding.step) == ("underflow", "network.1", 20)


@pytest.mark.parametrize("guard", ["pass", "if not loss.isfinite(): continue"])
def test_an_unrecorded_failure_of_another_shape_is_not_called_healthy(guard):
    path, _ = write(LATE.format(rows="32 + i", failing=[20], guard=guard), prelude=CPU_PRELUDE)
    assert not watch_script(path, emulate=False)[0].healthy


def test_an_unrecorded_failure_is_diagnosed_when_it_comes_again():
    code = LATE.format(rows="32 + i", failing=[20, 25], guard="pass")
    assert faults_of(code, prelude=CPU_PRELUDE, emulate=False).findings[0].step in (20, 25)


def test_plain_watch_compares_a_pass_that_first_comes_late():
    code = """
network = nn.Sequential(model[0], Norm(), model[2])
for i in range(30):
    step(loss_of(network if i >= 20 else model))
"""
    faults_of(NORM + code, prelude=CPU_PRELUDE, emulate=False)


NOT_THE_LOSS = {
    "nan_term_left_out": "extra = (loss - 9).log(); loss = loss if extra.isnan() else loss + extra",
    "nan_metric": "print((loss * 0 / 0).item())",
    "best_starts_at_inf": "best = torch.tensor(torch.inf, device='cuda'); print(best.item())",
    "mean_of_nothing": "print(loss.detach().expand(3)[torch.zeros(3) > 1].mean().item())",
    "nan_to_num": "loss = loss + (loss.detach() - 9).log().nan_to_num()",
}


@pytest.mark.parametrize("name", NOT_THE_LOSS)
def test_only_what_goes_into_backward_is_the_loss(name):
    code = f"for _ in range(4):\n    loss = loss_of()\n    {NOT_THE_LOSS[name]}\n    step(loss)"
    report = faults_of(code, check_script)
    assert report.skipped_steps == 0 and compared_the_model(report)


def test_a_scaled_penalty_that_is_left_out_while_it_overflows_is_no_fault():
    path, _ = write("""
        scaler, left_out = torch.amp.GradScaler(init_scale=2.0**18), 0
        x.requires_grad_()
        for _ in range(8):
            with torch.autocast("cuda"):
                scores = model(x)
                loss = 40 * F.mse_loss(scores, y)
            (slopes,) = torch.autograd.grad(scaler.scale(scores.sum()), x, create_graph=True)
            penalty = (slopes / scaler.get_scale()).square().mean()
            left_out += not penalty.isfinite()
            step(loss + penalty if penalty.isfinite() else loss)
    """)
    report, variables = check_script(path)
    assert 0 < variables["left_out"] < 8 and report.healthy, report


@pytest.mark.parametrize("text", ["", '# "cpu"', "where = 'cpu'", "torch.zeros(1, device='cpu')"])
def test_the_word_cpu_in_a_script_changes_no_verdict(text, monkeypatch):
    library = Path("site-packages/tiny_library.py")
    library.parent.mkdir()
    library.write_text("def device_of(model):\n    return next(model.parameters()).device")
    monkeypatch.syspath_prepend(library.parent.resolve())
    monkeypatch.setitem(sys.modules, library.stem, None)
    del sys.modules[library.stem]
    code = """
        import tiny_library
        {text}
        for _ in range(2):
            with torch.autocast({device}, torch.float16):
                loss = F.mse_loss(model(x), y){mark}
            step(loss)
    """
    asked = "tiny_library.device_of(model)"
    for device in (f"{asked}.type", f"str({asked})", f"'cuda' if {asked}.type else 'cpu'"):
        assert faults_of(code.format(text=text, device=device, mark="")).half_flops_share == 1
    faults_of(code.format(text=text, device="'cpu'", mark="  # here"))


UNSCALED = """
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, 3, 1))
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(2, 2, 3, 16, 16, device="cuda")
    (loss_of(model) / {}).backward()
    optimizer.step()
"""


def test_the_headroom_says_from_what_size_unscaled_gradients_underflow():
    """Dividing the loss stands for a mean over so many times the pixels."""
    report = faults_of(UNSCALED.format(1))
    assert not any("do not underflow" in x for x in report.checked)
    factor = int(
        re.search(r"from about ([\d,]+) times", " ".join(report.notes))[1].replace(",", "")
    )

    def plain_error(divisor):
        gradients = []
        for dtype in ("float16", "float32"):
            prelude = CPU_PRELUDE.replace("torch.float16", f"torch.{dtype}")
            path, _ = write(UNSCALED.format(divisor).replace("cuda", "cpu"), prelude=prelude)
            weights = run_script(path)["model"].parameters()
            gradients.append(torch.cat([x.grad.flatten() for x in weights]))
        return (gradients[0] - gradients[1]).norm() / gradients[1].norm()

    assert plain_error(factor / 4) < 0.1 < plain_error(factor * 2)
    (finding,) = watch_script(write(UNSCALED.format(factor))[0])[0].findings
    assert finding.kind == "no_loss_scaling"


def test_the_headroom_says_from_what_size_a_sum_overflows():
    code = """
        def pooled(x):
            weights = model(x).sigmoid().repeat({}, 1)
            return weights.T @ weights / len(weights){}
        step(loss_of(pooled))
    """
    report = faults_of(code.format(1000, ""))
    factor = float(re.search(r"from about ([\d.]+) times", " ".join(report.notes))[1])
    faults_of(code.format(int(1000 * factor / 1.5), ""))
    faults_of(code.format(int(1000 * factor * 1.5), "  # here"))


def test_the_manual_lists_exactly_the_kinds_that_the_rules_declare():
    page = (Path(__file__).parents[2] / "docs/check.md").read_text()
    table = re.search(r"^\| `kind` \|.*\n\|[-| :]+\n((?:\|.*\n)+)", page, re.MULTILINE)[1]
    rows = [[x.strip() for x in row.strip("|").split("|")] for row in table.splitlines()]
    assert sorted(kind for kind, _, _ in rows) == sorted(f"`{x}`" for x in KINDS)
    assert all(fault and evidence for _, fault, evidence in rows)
