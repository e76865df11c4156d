"""`python -m amp_zoo.check` runs a script as Python would, stops it safely, and reports."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from amp_zoo.check.options import parse
from amp_zoo.errors import UserError
from tests.check.helpers import watch_script, write
from tests.check.runner.helpers import environment

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def check(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "amp_zoo.check", "--json", "report.json"]
    result = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, timeout=300, env=environment()
    )
    assert Path("report.json").exists(), result.stderr
    return result, json.loads(Path("report.json").read_text())


def test_it_runs_as_python_would_and_is_stopped_before_any_final_save():
    Path("project").mkdir()
    Path("project/sibling.py").write_text("")
    Path("real.pt").write_text("a week of training")
    write(
        """
        import atexit, os, sys
        import sibling
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 100
            def __getitem__(self, index):
                return torch.ones(8)
        if __name__ == "__main__":
            assert sys.argv == ["project/train.py", "--steps", "9", "--", "-m"], sys.argv
            assert os.getcwd() not in sys.path and os.path.isabs(__file__)
            log = open("log.txt", "w")
            os.chdir("project")
            atexit.register(torch.save, model.state_dict(), "../real.pt")
            loader = torch.utils.data.DataLoader(
                Rows(), 32, num_workers=1, pin_memory=True, multiprocessing_context="spawn"
            )
            try:
                for x in loader:
                    y = x[:, :1]
                    step(loss_of())
                    log.write("step\\n")
            finally:
                open("../real.pt", "w").write("barely trained")
    """,
        "project/train.py",
    )
    result, report = check("--write", "--steps=2", "project/train.py", "--steps", "9", "--", "-m")
    assert result.returncode == 0, result.stderr
    assert Path("real.pt").read_text() == "a week of training"
    assert Path("log.txt").read_text() == "step\n" * 2
    assert result.stderr.startswith("amp_zoo.check: project/train.py really runs, and writes")
    assert "No fault in 2 steps, with CUDA emulated" in result.stdout and "fp16" in result.stdout
    promised = {"format": 1, "status": "healthy", "steps": 2, "half_flops_share": 1}
    assert report | promised | {"keep_fp32": [], "notes": [], "findings": []} == report


def test_a_module_that_raises_shows_its_own_traceback_and_exits_with_2():
    Path("package").mkdir()
    write("import sys\nstep(loss_of())\nnn.Linear(3, int(sys.argv[1]))(x)", "package/train.py")
    result, report = check("-m", "package.train", "4")
    assert (result.returncode, report["status"], report["steps"]) == (2, "not_checked", 1)
    traceback = result.stderr[result.stderr.index("Traceback") :]
    assert 'train.py", line 21, in <module>' in traceback.splitlines()[1]
    assert "amp_zoo" not in traceback and "shapes cannot be multiplied" in traceback


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("open('no such folder/log.txt', 'a')", "FileNotFoundError"),
        ("with torch.autocast('cuda'): model(x).masked_fill(y > 0, -1e9)", "RuntimeError"),
    ],
    ids=["unrelated", "explained"],
)
def test_the_scripts_traceback_shows_beside_a_finding(ending, error):
    path, _ = write(f"step(loss_of(lambda x: model(1e6 * x)))\n{ending}")
    result, _ = check(path)
    traceback = result.stderr[result.stderr.index("Traceback") :]
    assert result.returncode == 1 and ending in traceback and f"\n{error}: " in traceback
    assert "amp_zoo/" not in traceback


DISTRIBUTED = """
    import os
    import torch.distributed as dist
    class Square(nn.Module):
        def forward(self, x):
            return (x * x).float().sqrt()  # here
    def main(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
        network = nn.Sequential(nn.SyncBatchNorm(8), model[0], Square(), model[2]).to(rank)
        network[0].register_forward_hook(lambda *call: call[2] * (1000 if rank and i > 1 else 1))
        network = nn.parallel.DistributedDataParallel(network, device_ids=[rank])
        dist.barrier(device_ids=[rank])
        torch.save(rank, f"rank{{rank}}.pt")
        for i in range(100):
            with torch.autocast("cuda"):
                loss = F.mse_loss(network(x), y)
            step(loss)
        open("finished", "w")
    if __name__ == "__main__":
        {start}
        open("finished", "w")
"""


@pytest.mark.parametrize(
    ("start", "launcher"),
    [
        ("main(int(os.environ['LOCAL_RANK']))", TORCHRUN),
        pytest.param("torch.multiprocessing.spawn(main, nprocs=2)", (), marks=pytest.mark.slow),
    ],
    ids=["torchrun", "spawn"],
)
def test_a_fault_on_the_second_rank_is_in_the_one_report(start, launcher):
    path, marked = write(DISTRIBUTED.format(start=start))
    result, report = check("--steps", "5", path, launcher=launcher)
    (finding,) = report["findings"]
    assert (finding["location"], finding["module"]) == (marked[0], "network.module.2")
    assert finding["detail"].startswith("On rank 1") and report["steps"] == 5
    assert result.returncode == 1 and result.stdout.count("1 fault in") == 1
    assert sorted(x.name for x in Path().iterdir()) == ["report.json", "train.py"]
    assert sorted(x.name for x in Path(report["files"]).glob("[fr]*")) == ["rank0.pt", "rank1.pt"]


@pytest.mark.parametrize(
    ("line", "target", "arguments"),
    [
        ("train.py", "train.py", []),
        ("--fix train.py --fix --json x -h", "train.py", ["--fix", "--json", "x", "-h"]),
        ("--steps 3 -m package.train -m a=1,2 -- b", "package.train", ["-m", "a=1,2", "--", "b"]),
        ("-- train.py -- train.py", "train.py", ["--", "train.py"]),
    ],
)
def test_all_after_the_script_is_the_scripts_own(line, target, arguments):
    options = parse(line.split())
    assert (options.target, options.arguments) == (target, arguments)


def test_only_a_whole_run_with_the_cure_writes_without_being_told_to():
    lines = ("", "--fix", "--steps 0", "--fix --steps 9", "--fix --steps 0", "--write")
    assert [parse([*x.split(), "train.py"]).write for x in lines] == [False] * 4 + [True] * 2


def test_the_runner_imports_no_torch():
    code = "import sys, amp_zoo.check.runner.run; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_arguments_are_refused_before_anything_runs():
    with pytest.raises(UserError, match="folder that exists"):
        parse(["--json", "nowhere/report.json", "train.py"])
    with pytest.raises(UserError, match=r"would overwrite train\.py"):
        parse(["--json", "train.py", "data"])
    Path("train.py").touch()
    command = [sys.executable, "-m", "amp_zoo.check", "trian.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.endswith("train.py'?\n")


def test_the_readme_shows_the_report_that_its_example_gets():
    root = Path(__file__).parents[2]
    shown = re.search(r"```text\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)[1]
    report, _ = watch_script(root / "examples/faulty_script.py")

    def without_measurements(text):  # their last digits differ from one CPU to another
        return re.sub(r"(?<![:\d])\d[\d.,e+-]*", "#", " ".join(text.split()))

    assert without_measurements(repr(report)).startswith(without_measurements(shown))
