"""However a script ends, there is a report, and no process or shared memory is left."""

import os
import pty
import signal
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from amp_zoo.check.report import Finding, Report
from amp_zoo.check.runner.reports import merged
from tests.check.helpers import PRELUDE
from tests.check.runner.helpers import MEETING, Check, beside, environment, script

slow = pytest.mark.slow
TRAINING = f"""{PRELUDE}{MEETING}
import ctypes, threading, time
def train(steps=3):
    for _ in range(steps):
        step(loss_of())
def train_wrongly():
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("threading.Thread(target=train_wrongly).start()", "faulty", ""),
        ("train(); ctypes.string_at(0)", "not_checked", "SIGSEGV"),
        *(
            pytest.param(*x, marks=slow)
            for x in [
                ("train(); os._exit(0)", "healthy", ""),
                ("train_wrongly(); os._exit(0)", "faulty", ""),
                ("train(); os._exit(3)", "not_checked", "exited with 3"),
                ("train(); ctypes.CDLL(None)._exit(0)", "not_checked", "before the last checks"),
                ("train_wrongly(); os.kill(os.getpid(), 9)", "faulty", ""),
                ("train(); os.execvp('sleep', ['sleep', '999'])", "not_checked", "replaced itself"),
                ("threading.Thread(target=lambda: train() / 2).start()", "not_checked", "TypeE"),
                ("train(); os.fork() or sys.exit(1); os.wait(); train()", "healthy", ""),
            ]
        ),
    ],
)
def test_there_is_a_report(code, status, reason):
    check = Check(script(code, prelude=TRAINING))
    report = check.finish()
    assert report["status"] == status and reason in (report["reason"] or ""), check.errors
    assert report["steps"] > 0
    assert check.process.returncode == ["healthy", "faulty", "not_checked"].index(status)


@slow
@pytest.mark.parametrize(
    ("number", "send"),
    [
        (signal.SIGTERM, os.kill),
        (signal.SIGHUP, os.killpg),
        (signal.SIGINT, os.kill),
        (signal.SIGINT, os.killpg),
    ],
)
def test_a_signal_gives_a_report_which_only_ctrl_c_leaves_healthy(number, send):
    code = "train(); open('new', 'w'); print('waiting', flush=True); time.sleep(999)"
    check = Check(script(code, prelude=TRAINING))
    check.wait_for_meeting()
    send(check.process.pid, number)
    report = check.finish()
    if number == signal.SIGINT:
        assert (report["status"], report["stopped"]) == ("healthy", "it was interrupted")
    else:
        assert report["status"] == "not_checked" and number.name in report["reason"]
    assert not Path("new").exists()


@slow
def test_a_script_that_hangs_past_the_time_limit_is_stopped():
    impatient = (
        "import runpy; from amp_zoo.check.runner import supervisor; "
        "supervisor.SILENCE, supervisor.DEFAULT_SECONDS = 5, 1; "
        "runpy.run_module('amp_zoo.check', run_name='__main__')"
    )
    check = Check(script("train(); time.sleep(999)", prelude=TRAINING), python=("-c", impatient))
    assert "did not train for 5 s" in check.finish()["reason"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /dev/shm")
def test_no_process_and_no_shared_memory_is_left():
    code = """
        import multiprocessing, subprocess
        from multiprocessing import shared_memory
        pool = multiprocessing.Pool(1)
        lock = multiprocessing.get_context("spawn").Lock()
        memory = shared_memory.SharedMemory(create=True, size=8)
        others = shared_memory.SharedMemory(sys.argv[1])
        torch.multiprocessing.set_sharing_strategy("file_system")
        tensor = torch.ones(2).share_memory_()
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        os.system("(trap '' TERM; setsid sleep 999 &) &")
        print(memory.name, "sem." + lock._semlock.name[1:], f"torch_{os.getpid()}_*", flush=True)
        meet()
        train(99)
    """
    others = Path(f"/dev/shm/amp_zoo_test_{os.getpid()}")
    others.write_bytes(b"1")
    check = Check("--steps=2", script(code, prelude=TRAINING), others.name)
    patterns = check.wait_for_meeting()[-1].split()
    family = psutil.Process(check.process.pid).children(recursive=True)
    assert all(list(Path("/dev/shm").glob(x)) for x in patterns) and len(family) >= 6
    report = check.finish()
    others.unlink()  # which was not the script's to free
    assert (report["status"], report["notes"], report["files"]) == ("healthy", [], None)
    assert [x for x in family if x.is_running()] == []
    assert [y for x in patterns for y in Path("/dev/shm").glob(x)] == []


@slow
def test_the_debugger_and_ctrl_c_work_on_a_terminal():
    code = "train(); import pdb; pdb.Pdb(nosigint=True).set_trace()\nprint('slee' + 'ping')"
    script(f"{code}; time.sleep(999)", prelude=TRAINING)
    variables, command = environment(), [sys.executable, "-m", "amp_zoo.check", "train.py"]
    process, terminal = pty.fork()
    if process == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits SIG_IGN
        os.execve(sys.executable, command, variables)
    shown = b""
    for awaited, typed in [
        (b"(Pdb)", b"p 6 * 7007\n"),
        (b"42042", b"c\n"),
        (b"sleeping", b"\x03"),
        (b"interrupted", b""),
    ]:
        while awaited not in shown:
            shown += os.read(terminal, 4096)
        os.write(terminal, typed)
    assert os.waitpid(process, 0)[1] == 0 and b"No fault in 3 steps" in shown
    os.close(terminal)


@slow
def test_the_script_runs_in_an_interpreter_that_has_no_package_of_ours():
    venv.create(beside("venv"))
    (packages,) = beside("venv").glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("__editable__", "amp_zoo", "psutil")):
            (packages / path.name).symlink_to(path)
    code = "train(); torch.save(1, 'new'); print(sys.prefix)"
    check = Check("--python", str(beside("venv")), script(code, prelude=TRAINING))
    assert check.finish()["status"] == "healthy" and not Path("new").exists()
    assert check.output.startswith(str(beside("venv")))


def test_a_finding_of_any_rank_makes_all_faulty_and_a_gap_of_any_not_healthy():
    healthy = Report(status="healthy", steps=3)
    faulty = Report(status="faulty", findings=[Finding("overflow", "train.py:1", None, "It")])
    gap = healthy.with_gap("memory ran out.")
    assert merged({0: healthy, 1: healthy}, 2) == healthy
    assert merged({0: healthy, 1: gap}, 2) == gap
    assert not merged({0: healthy}, 2).healthy
    both = merged({0: gap, 1: faulty}, 2)
    assert (both.status, both.reason, both.not_checked) == ("faulty", None, ["memory ran out."])
    assert both.findings[0].detail == "On rank 1: It"
