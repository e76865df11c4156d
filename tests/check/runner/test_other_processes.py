"""What another process writes during a check is never lost, and a killed check is undone."""

import os
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest

from tests.check.runner.helpers import Check, beside, make, script, snapshot, wait_until


def append(name, text):
    with Path(name).open("a") as file:
        file.write(text)


@pytest.mark.slow
def test_the_real_job_keeps_all_that_it_writes_meanwhile():
    checkpoints = ("before.pt", "after.pt", "between.pt", "replaced.pt", "removed.pt", "open.pt")
    logs = ("held.log", "appended.log", "shared.log", "rewritten.log", "late.log")
    make(dict.fromkeys(checkpoints, "old") | dict.fromkeys(logs, "old\n"))
    database = sqlite3.connect("study.db", isolation_level=None)
    database.executescript("create table t (x); insert into t values ('old')")
    script("""
        import sqlite3, torch
        meet()
        for name in ("before.pt", "after.pt", "between.pt", "replaced.pt"):
            torch.save(1, name)
        os.remove("removed.pt")
        os.makedirs("made/empty")
        torch.save(1, "made/script.pt")
        still_open = open("open.pt", "wb")
        for name in ("held.log", "appended.log", "late.log"):
            with open(name, "a") as file:
                file.write("script\\n")
        logs = [open("shared.log", "a", 1), open("rewritten.log", "w", 1)]
        for log in logs:
            log.write("script\\n")
        sqlite3.connect("study.db").executescript("insert into t values ('script')")
        meet()
        torch.save(2, "between.pt")
        for log in logs:
            log.write("script\\n")
        meet()
    """)
    with Path("held.log").open("a", 1) as held:
        check = Check("train.py")
        check.wait_for_meeting()
        make({"before.pt": "job"})
        check.go_on()
        check.wait_for_meeting()
        make(dict.fromkeys(("after.pt", "between.pt", "removed.pt", "made/job.pt"), "job"))
        for name in ("replaced.pt", "open.pt"):
            make({"partial": "job"})
            Path("partial").replace(name)
        held.write("job 1\n")
        for name in ("appended.log", "shared.log", "rewritten.log"):
            append(name, "job 1\n")
        database.execute("insert into t values ('job')")
        with Path("late.log").open("a", 1) as late:
            late.write("job 1\n")
            check.go_on()
            check.wait_for_meeting()
            report = check.finish()
            late.write("job 2\n")
        held.write("job 2\n")
    for name in ("appended.log", "shared.log", "rewritten.log"):
        append(name, "job 2\n")
    assert {x: Path(x).read_bytes() for x in checkpoints} == dict.fromkeys(checkpoints, b"job")
    assert {x: Path(x).read_text() for x in logs} == dict.fromkeys(logs, "old\njob 1\njob 2\n")
    assert list(Path("made").iterdir()) == [Path("made/job.pt")]
    assert database.execute("select x from t").fetchall() == [("old",), ("job",)]
    assert (Path(report["files"]).parent / "replaced/after.pt").read_text() == "old"
    assert any("after.pt" in x and "its version stays" in x for x in report["notes"])


SPOILS = """
    os.makedirs("run/new", exist_ok=True)
    meet()
    for name in ("run/best.pt", "run/last.pt", f"run/new/{sys.argv[1]}.pt"):
        with open(name, "wb") as file:
            file.write(sys.argv[1].encode())
    log = open("run/log.csv", "w", 1)
    log.write("epoch 0\\n")
    if os.path.exists("run/epoch1.pt"):
        os.remove("run/epoch1.pt")
    meet()
"""
RUN = {f"run/{x}": "old" for x in ("best.pt", "last.pt", "epoch1.pt", "log.csv")}


def started(name):
    check = Check("train.py", name)
    check.wait_for_meeting()
    return check


def spoil(check):
    check.go_on()
    check.wait_for_meeting()
    return check


@pytest.mark.slow
@pytest.mark.parametrize("order", ["abAB", "abBA", "aAbB"])
def test_two_checks_at_once_do_not_undo_each_other(order):
    """A small letter is a check's writing, and a capital its end."""
    make(RUN)
    script(SPOILS)
    before = snapshot()
    checks = {x: started(x) for x in "ab"}
    for letter in order:
        spoil(checks[letter]) if letter.islower() else checks[letter.lower()].finish()
    assert snapshot() == before


@pytest.mark.slow
def test_a_killed_check_is_undone_at_once_or_by_the_next_and_newer_work_stays():
    make(RUN)
    script(SPOILS)
    before = snapshot()
    check = spoil(started("a"))
    family = psutil.Process(check.process.pid).children(recursive=True)
    check.process.kill()
    check.process.communicate()
    wait_until(lambda: "The check was killed" in check.errors)
    assert snapshot() == before
    wait_until(lambda: not any(x.is_running() and x.status() != "zombie" for x in family))

    check = spoil(started("b"))
    assert "An earlier check was killed" in check.errors
    for process in psutil.Process(check.process.pid).children():  # as when the power fails
        if os.getsid(process.pid) != check.process.pid:
            process.kill()
    os.killpg(check.process.pid, signal.SIGKILL)
    check.process.communicate()
    saved = [x for x in beside("state").rglob("*best.pt*") if x.read_text() == "old"]
    assert saved and Path("run/best.pt").read_text() == "b"
    retrained = {"run/last.pt": "retrained", "run/log.csv": "epoch 0\nepoch 1\n"}
    make(retrained)

    (note,) = Check(script("", "nothing.py")).finish()["notes"]
    assert note.startswith("An earlier check was killed, and the files that it changed have been")
    assert {str(x): x.read_text() for x in Path("run").iterdir()} == RUN | retrained
