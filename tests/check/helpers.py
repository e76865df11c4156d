import runpy
import sys
import textwrap
import warnings
from pathlib import Path

import amp_zoo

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


def write(code, name="train.py", prelude=PRELUDE):
    """Write a script, and return its path and the locations of the lines that end in `# here`."""
    text = prelude + textwrap.dedent(code)
    Path(name).write_text(text)
    lines = enumerate(text.splitlines(), 1)
    return Path(name).resolve(), [f"{name}:{n}" for n, line in lines if line.endswith("# here")]


def watch_script(path, **options):
    """Run a script under `watch`, with CUDA emulated. Return the report and its variables."""
    variables, argv = {}, sys.argv
    watcher = amp_zoo.watch(emulate=True, **options)
    try:
        sys.argv = [str(path)]
        with warnings.catch_warnings(action="ignore"), watcher:
            variables = runpy.run_path(str(path), run_name="__main__")
    except (Exception, SystemExit):
        assert watcher.report.ended_by_error
    finally:
        sys.argv = argv
    own_errors = [x for x in watcher.report.not_checked if "no fault of the script" in x]
    assert not own_errors, watcher.report
    return watcher.report, variables


def faults_of(code, **options):
    """Return a script's report, after checking that its findings are on the marked lines."""
    path, marked = write(code)
    report, _ = watch_script(path, **options)
    assert [x.location for x in report.findings] == marked, report
    assert report.status == ("faulty" if marked else "healthy"), report
    return report
