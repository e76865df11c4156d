import runpy
import sys
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import amp_zoo
from amp_zoo.check.options import DEFAULT_STEPS
from amp_zoo.check.watcher import Watcher
from amp_zoo.probe.steps import Limits

PRELUDE = """\
import copy
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler(init_scale=1024.0)
x = torch.randn(32, 8, device="cuda")
y = x[:, :1].sin()
def loss_of(network=model, dtype=torch.float16):
    with torch.autocast("cuda", dtype):
        return F.mse_loss(network(x), y)
def step(loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
# For a real autocast on the CPU, with nothing emulated.
CPU_PRELUDE = (
    PRELUDE.replace(".cuda()", "")
    .replace('"cuda"', '"cpu"')
    .replace("GradScaler(", 'GradScaler("cpu", ')
)
# Its square overflows fp16.
NORM = """
class Norm(nn.Module):
    def forward(self, x):
        x = 1000 * x
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)  # here
"""


def write(code, name="train.py", prelude=PRELUDE):
    """Write a script, and return its path and the locations of the lines that end in `# here`."""
    text = prelude + textwrap.dedent(code)
    Path(name).write_text(text)
    lines = enumerate(text.splitlines(), 1)
    return Path(name).resolve(), [f"{name}:{n}" for n, line in lines if line.endswith("# here")]


def run_script(path, *arguments):
    """Run a script in this process, and return its variables."""
    with (
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        warnings.catch_warnings(action="ignore"),
    ):
        return runpy.run_path(str(path), run_name="__main__")


def watch_script(path, emulate=True, **options):
    """Run a script under `watch`. Return the report and the script's variables.

    With CUDA emulated every step is recorded. Without, only a few are, as in a real training run.
    """
    variables, watcher = {}, amp_zoo.watch(emulate=emulate, **options)
    try:
        with warnings.catch_warnings(action="ignore"), watcher:
            variables = run_script(path)
    except (Exception, SystemExit):
        assert watcher.report.ended_by_error
    return without_own_errors(watcher.report), variables


class Stopped(BaseException):
    """Ends a script in place of the runner."""


def check_script(path, *arguments, steps=None, seconds=None, fix=False, emulate=True):
    """Do what the command does in the script's process, but in this one, as torch is imported.

    Return the report and, unless it was stopped, the script's variables. No file is protected.
    """
    reports, variables = [], {}

    def stop(reason):
        reports.append(watcher.finish(stopped=reason))
        raise Stopped

    limits = Limits(stop, DEFAULT_STEPS if steps is None else steps, seconds)
    watcher = Watcher(lambda text: None, fix, emulate, is_thorough=True, limits=limits)
    try:
        with watcher:
            variables = run_script(path, *arguments)
    except Stopped:
        pass
    except (Exception, SystemExit):
        assert watcher.report.ended_by_error
    return without_own_errors((*reports, watcher.report)[0]), variables


def without_own_errors(report):
    assert not [x for x in report.not_checked if "no fault of the script" in x], report
    return report


def faults_of(code, run=watch_script, prelude=PRELUDE, **options):
    """Return a script's report, after checking that its findings are on the marked lines."""
    path, marked = write(code, prelude=prelude)
    report, _ = run(path, **options)
    assert [x.location for x in report.findings] == marked, report
    assert report.status == ("faulty" if marked else "healthy"), report
    return report


def compared_the_model(report):
    return any(x.startswith("The model:") for x in report.checked)
