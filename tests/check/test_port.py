"""`--port`: each patch is applied by `patch`, and run with nothing of ours watching."""

import ast
import contextlib
import dataclasses
import json
import linecache
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch

from amp_zoo.check import options
from amp_zoo.check.port import gap
from amp_zoo.check.port.results import Trial
from amp_zoo.check.port.rules import rules_for
from amp_zoo.check.report import Report
from amp_zoo.check.runner import porting
from amp_zoo.check.runner import run as runner
from amp_zoo.check.runner.drafts import Draft
from amp_zoo.check.watcher import Watcher
from amp_zoo.compare.events import read_events
from amp_zoo.probe.fake_cuda import fake_cuda
from tests.check.helpers import run_script, without_own_errors
from tests.check.runner.helpers import environment

OWN = Path(__file__).parent / "scripts" / "fp32"
SHARED = Path(os.environ.get("AMP_ZOO_TEST_FP32_SCRIPTS", "unset")).resolve()
MODEL = """\
import torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(32, 8, device="cuda")
y = x[:, :1].sin()
"""
LOOP = """
for step in range(6):
    loss = (model(x) - y).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@contextlib.contextmanager
def fresh_imports():
    with (
        mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
    ):
        linecache.clearcache()
        try:
            yield
        finally:
            for path in Path.cwd().glob("*.py"):
                sys.modules.pop(path.stem, None)


def run_here(chosen, draft=None, trial=None):
    """Do what the runner does, but in this process, as torch is imported."""
    before, measured = {x: x.read_bytes() for x in Path.cwd().glob("*.p[yt]")}, {}
    for path, content in (draft.files if draft else {}).items():
        path.write_bytes(content)
    rules = rules_for(trial and dataclasses.asdict(trial), measured.__setitem__)
    watcher = Watcher(lambda text: None, False, True, is_thorough=True, more_rules=rules)
    with fresh_imports(), contextlib.suppress(Exception), watcher:
        run_script(Path(chosen.target).resolve())
    for path in Path.cwd().glob("*.p[yt]"):
        path.write_bytes(before[path]) if path in before else path.unlink()
    report = without_own_errors(watcher.report)
    return porting.Outcome(report, False, json.loads(json.dumps(measured)))


def write(code):
    Path("train.py").write_text(MODEL + textwrap.dedent(code))


def port(dtype="fp16", run=run_here):
    with mock.patch.dict(os.environ):
        return porting.ported(options.parse(["--port", dtype, "train.py"]), run)


def apply(report):
    """Apply a checked patch as the report says, and return the script's new text."""
    assert (report.port.status, report.exit_code) == ("checked", 0), report
    assert report.half_flops_share > 0.5
    subprocess.run(report.port.command, shell=True, check=True, capture_output=True)
    assert not any("amp_zoo" in x.read_text() for x in Path.cwd().glob("*.py"))
    return Path("train.py").read_text()


def calls_under_autocast(text):
    blocks = [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.With)]
    blocks = [x for x in blocks if "dtype=" in ast.unparse(x.items[-1])]
    nodes = (z for x in blocks for y in x.body for z in ast.walk(y))
    return {ast.unparse(x.func) for x in nodes if isinstance(x, ast.Call)}


def forecasts():
    report = run_here(options.parse(["train.py"])).report
    assert report.exit_code == 0, report
    return {x.dtype: x for x in report.forecast}, report


def command(*arguments):
    words = [sys.executable, "-m", "amp_zoo.check", "--json", "report.json", *arguments]
    result = subprocess.run(words, capture_output=True, text=True, env=environment())
    return result, Report.from_dict(json.loads(Path("report.json").read_text()))


# The forecast


def test_the_forecast_names_the_module_that_overflows_in_fp16_alone():
    write(
        """
        class Norm(nn.Module):
            def forward(self, x):
                x = 1000 * x
                return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)
        model.insert(1, Norm())
        """
        + textwrap.indent(LOOP, "        ")
    )
    by_dtype, report = forecasts()
    assert (by_dtype["fp16"].survives, by_dtype["fp16"].keep_fp32) == (False, ["model.1"])
    assert [(x["kind"], x["location"]) for x in by_dtype["fp16"].problems] == [
        ("overflow", "train.py:11")
    ]
    assert by_dtype["bf16"].survives
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_the_forecast_names_a_mask_that_fp16_cannot_hold():
    write(LOOP.replace("model(x)", "model(x).masked_fill(y > 0, -1e9).sigmoid()"))
    by_dtype, report = forecasts()
    assert "Keep in fp32: train.py:9." in " ".join(str(report).split())
    assert [(x["kind"], x["op"]) for x in by_dtype["fp16"].problems] == [
        ("dtype_error", "masked_fill")
    ]
    assert by_dtype["bf16"].survives


def test_the_forecast_has_the_bytes_that_autograd_saves_under_autocast():
    write("model.insert(1, nn.LayerNorm(16).cuda())" + LOOP)
    forecast = forecasts()[0]["fp16"]

    def saved_bytes(is_on):
        storages = {}

        def pack(tensor):
            if len(tensor) == 32 and tensor.shape[1] != 8:  # no weight, and not the batch
                storages[tensor.data_ptr()] = tensor
            return tensor

        with (
            torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x),
            torch.autocast("cuda", enabled=is_on),
        ):
            (script["model"](script["x"]) - script["y"]).pow(2).mean()
        return sum(x.nbytes for x in storages.values())

    with fake_cuda():
        script = run_script("train.py")
        single, half = saved_bytes(False), saved_bytes(True)
    assert (forecast.activation_bytes, forecast.saved_bytes) == (single, single - half)
    assert (forecast.survives, forecast.half_flops_share) == (True, 1)


def test_a_script_with_amp_gets_no_forecast_and_no_port():
    write(LOOP.replace("    loss =", '    with torch.autocast("cuda", torch.bfloat16): loss ='))
    assert forecasts()[0] == {}
    report = port()
    assert (report.port.status, report.exit_code) == ("not_ported", 2)
    assert "already runs in half" in str(report)


def test_a_failed_forecast_is_only_a_note():
    write(LOOP)
    with mock.patch("amp_zoo.check.port.forecast.under_autocast", side_effect=KeyError("op")):
        by_dtype, report = forecasts()
    assert not by_dtype and any("no forecast" in x for x in report.notes)


# The patch


def test_the_troubleshooting_page_shows_the_real_diff():
    shutil.copy(OWN / "self_training.py", "train.py")
    apply(port())
    page = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    diff = Path("amp.patch").read_text().replace("/train.py", "/self_training.py")
    assert f"```diff\n{diff}```" in page
    with fake_cuda():
        trainer = run_script("train.py")["trainer"]
    assert trainer.prototypes.dtype == trainer.teacher[0].weight.dtype == torch.float32


def test_accumulation_clipping_a_schedule_and_a_checkpoint():
    shutil.copy(OWN / "language_model.py", "train.py")
    text = apply(port())
    assert calls_under_autocast(text) >= {"model", "nn.functional.cross_entropy"}
    order = (
        r"scale\(loss / ACC.*unscale_.*clip_grad.*scaler.step.*update.*get_scale.*scheduler.step"
    )
    assert re.search(order, text, re.DOTALL)
    # With a first scale that is too high, steps are skipped, and a resumed run skips no more.
    Path("train.py").write_text(
        text.replace('Scaler("cuda")', 'Scaler("cuda", 2.0**22)').replace("iters=4", "iters=40")
    )
    with fake_cuda():
        run_script("train.py")
        first = torch.load("last.pt")
        run_script("train.py")
    applied = int(first["optimizer"]["state"][0]["step"])
    assert first["scaler"]["scale"] == 2.0 ** (22 - (12 - applied)) and 0 < applied < 12
    rate = first["optimizer"]["param_groups"][0]["lr"]
    assert rate == pytest.approx(2e-2 * (0.2 + 0.8 * applied / 40))
    assert torch.load("last.pt")["optimizer"]["state"][0]["step"] >= applied + 11


def test_a_gan_with_bce_has_one_update_and_keeps_its_comments():
    shutil.copy(OWN / "gan.py", "train.py")
    text = apply(port())
    assert [text.count(x) for x in ("GradScaler", ".scale(", "scaler.step", ".update()")] == [
        *(1, 3, 2, 1)
    ]
    assert re.findall("#.*", text) == re.findall("#.*", (OWN / "gan.py").read_text())
    assert not any(re.search("backward|step|zero_grad", x) for x in calls_under_autocast(text))
    with fake_cuda():
        script = run_script("train.py")
        with torch.autocast("cuda"):
            assert script["D"](script["real"]).dtype == torch.float32
    assert script["fake"].dtype == torch.float16


def test_backward_and_steps_in_two_files_share_one_scaler():
    shutil.copytree(OWN / "split", ".", dirs_exist_ok=True)
    text = apply(port())
    assert text.index("unscale_") < text.index("clamp_") and text.count("update()") == 1
    with fake_cuda(), fresh_imports():
        assert run_script("train.py")["scaler"] is sys.modules["objective"].scaler


def test_bf16_has_no_scaler_and_lines_with_several_statements_are_split():
    write(
        """
        for step in range(6):
            out = model(x); loss = (out - y).pow(2).mean(); optimizer.zero_grad()
            if step: loss.backward(); optimizer.step()
            mean = out.detach().cpu().numpy().mean()
        """
    )
    text = apply(port("bf16"))
    assert "Scaler" not in text and "optimizer.zero_grad" not in calls_under_autocast(text)
    with fake_cuda():
        assert run_script("train.py")["out"].dtype == torch.bfloat16


def test_a_late_log_gives_numpy_no_bf16():
    log = "    if step == 99:\n        print(out.data.cpu().numpy(), out.argmax().cpu().numpy())\n"
    write(LOOP.replace("loss = (model(x)", "out = model(x)\n    loss = (out") + log)
    assert "(out.data.cpu().float().numpy(), out.argmax().cpu().numpy())" in apply(port("bf16"))


def test_a_loss_that_is_yielded_or_handed_to_a_helper_gets_a_name():
    write(
        """
        def losses():
            yield (model(x) - y).pow(2).mean()
            yield model(-x).abs().mean()
        def update(loss):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        for step in range(6):
            for part in losses():
                part.backward()
            update(nn.functional.l1_loss(model(x), y))
        """
    )
    text = apply(port())
    assert text.count("with torch.autocast") == 3
    assert not any(re.search("losses|update|backward", x) for x in calls_under_autocast(text))


def test_a_sparse_product_stays_in_fp32_and_sampling_stays_outside():
    write(
        "model.insert(1, nn.BatchNorm1d(16).cuda())\ngraph = torch.eye(32).to_sparse().cuda()"
        + LOOP.replace("model(x)", "(product := torch.spmm(graph, model(x)))")
        + "    sample = model(-x)\n"
    )
    assert [x["op"] for x in forecasts()[0]["fp16"].problems] == ["mm"]
    apply(port("bf16"))
    with fake_cuda():
        script = run_script("train.py")
    assert script["product"].dtype == script["sample"].dtype == torch.float32


def test_an_overflow_gets_an_island_and_not_the_other_dtype():
    write(
        LOOP.replace("(model(x) - y).pow(2).mean()", "gram(1000 * model(x)).log().mean()").replace(
            "for step", "def gram(rows):\n    return rows.T @ rows\nfor step"
        )
    )
    Path("train.py").write_text(Path("train.py").read_text().replace("range(6)", "range(16)"))
    text = apply(port())
    assert "enabled=False" in text and "bfloat16" not in text


def test_a_closure_is_refused_with_lines_to_write_and_ported_to_bf16():
    write(
        """
        def closure():
            optimizer.zero_grad()
            loss = (model(x) - y).pow(2).mean()
            loss.backward()
            return loss
        for step in range(5):
            optimizer.step(closure)
        """
    )
    report = port()
    assert (report.port.status, report.exit_code) == ("not_ported", 2)
    assert "closure" in report.port.reason and not Path("amp.patch").exists()
    assert "scaler.scale(loss).backward()  # at train.py:11" in str(report)
    assert "model" in calls_under_autocast(apply(port("bf16")))


def test_what_did_not_run_is_ported_in_the_loop_and_named_elsewhere():
    write(
        LOOP.replace(
            "    optimizer.step()", "    if step > 99:\n        y.backward()\n    optimizer.step()"
        )
        + "def later():\n    x.sum().backward()\n"
    )
    report = port()
    assert "scaler.scale(y).backward()" in apply(report)
    assert ["train.py:16 did not run" in x for x in report.port.by_hand] == [True]


CLIP = "norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)"


def with_step(*lines):
    return LOOP.replace("optimizer.step()", "\n    ".join(lines))


def scaler_after_overflows(text):
    """Run a patched script from a first scale that is too high, and return its variables."""
    Path("train.py").write_text(text.replace('Scaler("cuda")', 'Scaler("cuda", 2.0**40)'))
    with fake_cuda():
        script = run_script("train.py")
    assert script["scaler"].get_scale() == 2.0**34  # halved once in each step
    return script


@pytest.mark.parametrize(
    "lines",
    [
        (CLIP, "if torch.isfinite(norm):", "    optimizer.step()"),
        (CLIP, "is_bad = not norm < 1e3", "if is_bad:", "    continue", "optimizer.step()"),
    ],
)
def test_the_scaler_is_updated_where_the_script_itself_skips_a_bad_step(lines):
    write(with_step(*lines))
    report = port()
    assert not report.port.by_hand
    scaler_after_overflows(apply(report))


def test_a_branch_that_may_accumulate_after_clipping_is_named():
    write(with_step(CLIP, "if step % 1 == 0:", "    optimizer.step()"))
    report = port()
    assert apply(report).count("update()") == 1
    assert ["train.py:13 can pass over the step" in x for x in report.port.by_hand] == [True]


def test_a_log_of_the_gradients_that_did_not_run_gets_them_unscaled():
    write(with_step("if step == 99:", "    print(model[0].weight.grad)", "optimizer.step()"))
    assert re.search(r"unscale_\(optimizer\)\s+print", apply(port()))


def test_such_a_log_amid_accumulation_gets_no_unscaling():
    log = ("for part in x.split(8):", "    model(part).mean().backward()", "    if step == 99:")
    write(with_step(*log, "        print(model[0].weight.grad)", "optimizer.step()"))
    assert "unscale_" not in apply(port())


SECOND_PASS = ("model(x + {}).mean().backward()", "optimizer.step()")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (with_step(*SECOND_PASS).format("1e-9 * model[2].bias.grad"), "between two backward"),
        (with_step(CLIP, "if step % 2:", "    optimizer.step()"), "between two backward"),
        ("model[2].bias.register_hook(lambda x: x.clamp(-1, 1))" + LOOP, "hook at train.py:7"),
        (
            "other = torch.optim.SGD(model[2].parameters())\ndef take(x):\n    x.step()"
            + with_step("take(optimizer)", "take(other)"),
            "train.py:9 steps several optimisers",
        ),
    ],
)
def test_fp16_is_refused_where_the_scale_would_be_wrong(code, reason):
    write(code)
    result = port().port
    assert result.status == "not_ported" and reason in result.reason, result


def test_the_sign_of_a_gradient_needs_no_unscaling():
    write(with_step(*SECOND_PASS).format("0.01 * model[2].bias.grad.sign()"))
    assert "unscale_" not in apply(port())


def test_optimisers_in_any_loop_share_one_update_and_a_checkpoint():
    write(
        "optimizers = [torch.optim.SGD(x.parameters(), lr=0.01) for x in model[::2]]\n"
        "schedules = [torch.optim.lr_scheduler.ExponentialLR(x, 0.9) for x in optimizers]"
        + with_step(
            CLIP,
            "for one, plan in zip(optimizers, schedules):",
            "    one.step()",
            "    plan.step()",
        ).replace("optimizer.zero", "model.zero")
        + 'saved = {"all": [one.state_dict() for one in optimizers]}\n'
        'for one, state in zip(optimizers, saved["all"]):\n    one.load_state_dict(state)\n'
    )
    text = apply(port())
    script = scaler_after_overflows(text)
    assert [x.last_epoch for x in script["schedules"]] == [0, 0]
    assert script["saved"]["scaler"] and 'scaler.load_state_dict(saved["scaler"])' in text


def test_a_bce_that_is_handed_to_a_helper_stays_in_fp32():
    write(
        """
        def update(loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        bce = nn.BCELoss()
        for step in range(6):
            update(bce(model(x).sigmoid(), y.abs()) + bce(model(-x).sigmoid(), y.abs()))
        """
    )
    assert apply(port()).count("run_in_fp32(bce, model(") == 2


def test_a_port_that_trains_otherwise_is_not_called_checked():
    """This script hides from the port that it reads a gradient, which is now a scaled one."""
    write(
        "sizes = []\nmodel[2].bias.register_hook(lambda x: sizes.append(x.abs().item()))"
        + LOOP
        + "    y = y + min(sizes[-1], 1e3) / 1e3\n"
    )
    report = port()
    assert (report.port.status, report.exit_code) == ("unconfirmed", 2), report
    assert "not confirmed" in str(report) and "and checked" not in str(report)


def test_fp32_with_the_same_steps_skipped_explains_a_late_start():
    write(
        """
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(16):
            optimizer.zero_grad()
            (model(x) - y - 9).pow(2).mean().backward()
            optimizer.step()
            scheduler.step()
        """
    )
    result = port().port
    assert result.status == "checked", result
    (measured,) = result.gaps.values()
    assert result.skipped_steps > 2 and measured["verdict"] == "skipped_steps"
    assert measured["beyond_skips"] < 0.01 < 0.2 < measured["port"]


def test_a_script_that_fails_as_it_is_is_not_ported():
    write(LOOP + "1 / 0")
    report = port()
    assert "ZeroDivisionError" in report.port.reason and not Path("amp.patch").exists()


@pytest.mark.parametrize(
    ("curve", "skipped", "verdict"),
    [
        (lambda x: 1.002 * 0.9**x, 0, "within_rounding"),
        (lambda x: 1.02 * 0.9**x, 0, "negligible"),
        (lambda x: 0.9 ** max(x - 5, 0), 5, "skipped_steps"),
        (lambda x: 0.9 ** max(x - 5, 0), 0, "apart"),
        (lambda x: 1.0, 5, "apart"),
    ],
)
def test_a_gap_is_judged_by_rounding_and_skipped_steps(curve, skipped, verdict):
    fp32 = {x: 0.9**x for x in range(40)}
    rounded, half = {x: 1.001 * y for x, y in fp32.items()}, {x: curve(x) for x in fp32}
    skipping = {x: fp32[max(x - skipped, 0)] for x in fp32}
    assert gap.judged(fp32, rounded, half, skipping)["verdict"] == verdict


def test_port_takes_no_write(capsys):
    with pytest.raises(SystemExit):
        options.parse(["--port", "fp16", "--write", "train.py"])
    assert "--port runs the script" in capsys.readouterr().err


# The command


@pytest.mark.slow
def test_the_command_forecasts_ports_and_leaves_the_files_alone():
    shutil.copy(OWN / "language_model.py", "train.py")
    result, _ = command("train.py")
    words = result.stdout.split()[-6:]
    assert (result.returncode, " ".join(words)) == (
        0,
        "python -m amp_zoo.check --port fp16 train.py",
    )
    result, report = command(*words[3:])
    assert result.returncode == 0 and "fp16 (emulated)" in result.stdout, result
    assert {x.name for x in Path().iterdir()} == {
        "train.py",
        "report.json",
        "amp.patch",
        "amp_curves",
    }
    first_losses = set()
    for run, curves in report.port.losses.items():
        written = read_events(Path("amp_curves", run)).curves["loss/train.py:16"]
        assert list(written.values()) == pytest.approx(list(curves["train.py:16"].values()))
        first_losses.add(written[0])
    assert len(first_losses) == 3 and max(first_losses) < 1.001 * min(first_losses)  # one seed
    apply(report)
    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True)


@pytest.mark.slow
def test_a_timed_run_measures_the_script_s_own_steps():
    Path("train.py").write_text(
        "import time\n"
        + (MODEL + LOOP.replace("(6)", "(10**6)")).replace("cuda()", "cpu()").replace("cuda", "cpu")
        + "    time.sleep(0.03)\n"
    )
    with mock.patch.dict(os.environ, environment()), mock.patch("signal.signal"):
        chosen, trial = options.parse(["train.py"]), Trial("fp16", is_timed=True)
        outcome = runner._run_trial(runner.this_python(), chosen, Draft(), trial)
    assert 0.03 <= outcome.measured["step_seconds"] < 0.3


FRAMEWORKS = {
    "accelerate": (
        'Accelerator(mixed_precision="fp16")',
        """
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState
        AcceleratorState._reset_state(True)
        accelerator = Accelerator()
        model, optimizer = accelerator.prepare(model, optimizer)
        for step in range(8):
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        AcceleratorState._reset_state(True)
        """,
    ),
    "lightning": (
        'precision="16-mixed")',
        """
        import lightning
        class Task(lightning.LightningModule):
            def training_step(self, batch):
                return nn.functional.mse_loss(self.model(batch), y)
            def configure_optimizers(self):
                return optimizer
        task = Task()
        task.model = model
        lightning.Trainer(max_epochs=1, barebones=True).fit(task, iter([x] * 8))
        """,
    ),
    "transformers": (
        "fp16=True)",
        """
        from accelerate.state import AcceleratorState
        from transformers import Trainer, TrainingArguments
        class Task(nn.Module):
            def forward(self, x, labels):
                return {"loss": nn.functional.mse_loss(self.model(x), labels)}
        task = Task()
        task.model = model
        rows = [{"x": a, "labels": b} for a, b in zip(x, y)]
        arguments = TrainingArguments("out", max_steps=8, report_to=[], save_strategy="no")
        Trainer(task, arguments, train_dataset=rows).train()
        AcceleratorState._reset_state(True)
        """,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_under_a_framework_the_port_is_its_flag(name):
    pytest.importorskip(name)
    flag, code = FRAMEWORKS[name]
    write(code)
    before = Path("train.py").read_text().splitlines()
    changed = [x for x in apply(port()).splitlines() if x not in before]
    assert len(changed) == 1 and flag in changed[0]


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="AMP_ZOO_TEST_FP32_SCRIPTS names no folder")
@pytest.mark.parametrize("name", sorted(x.parent.name for x in SHARED.glob("*/train.py")))
def test_further_scripts_are_ported_and_end_at_fp32_s_loss(name, capsys):
    def final_loss():
        with fake_cuda(), fresh_imports():
            run_script("train.py")
        return float(capsys.readouterr().out.split()[-1])

    for path in (SHARED / name).glob("*.py"):
        shutil.copyfile(path, path.name)
    fp32 = final_loss()
    apply(port())
    assert final_loss() == pytest.approx(fp32, rel=0.1)
