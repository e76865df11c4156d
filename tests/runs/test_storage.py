import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from amp_zoo.errors import UserError
from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.runs.storage import DiskFull
from tests.engine.toys import Classifier, fit
from tests.helpers import read_checkpoint

LAST = Path("run/checkpoints/last.pt")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_failed_write_leaves_the_old_checkpoint_whole(monkeypatch):
    def fill_the_disk(content, file):
        file.write(b"half of it")
        raise OSError(errno.ENOSPC, "No space left on device")

    fit(Classifier())
    before = LAST.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(DiskFull, match=r"last.pt: No space left"):
        Checkpoint.load(LAST).save(LAST)
    assert LAST.read_bytes() == before
    assert sorted(path.name for path in LAST.parent.iterdir()) == ["best.pt", "last.pt"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: LAST.write_bytes(LAST.read_bytes()[:999]), "damaged"),
        (lambda: torch.save({"format": 1, "config": Trap()}, LAST), "damaged"),
        (lambda: torch.save(read_checkpoint("run") | {"format": 2}, LAST), "has format 2"),
        (lambda: torch.save(Classifier().state_dict(), LAST), "not an amp_zoo checkpoint"),
        (lambda: torch.save({"format": 1}, LAST), "not a complete"),
    ],
)
def test_a_bad_checkpoint_is_named_and_never_executed(damage, message):
    fit(Classifier())
    damage()
    with pytest.raises(UserError, match=f"last.pt.*{message}"):
        Checkpoint.load(Path("run"))
    assert not Path("sprung").exists()


def test_another_config_is_refused_and_nothing_is_lost():
    fit(Classifier())
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"trainer.batch_size is 4 there, not 2"):
        fit(Classifier(), batch_size=2)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_a_users_own_files_are_not_overwritten(name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    with pytest.raises(UserError, match=name):
        fit(Classifier())
    assert Path("run", name).read_text() == "mine"


def test_two_processes_cannot_share_a_folder_and_the_lock_dies_with_its_process():
    Path("run").mkdir()
    holder = "import filelock; (x := filelock.FileLock('run/.lock')).acquire(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", holder], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(UserError, match="Another process"):
            fit(Classifier())
        process.kill()
    assert fit(Classifier())["status"] == "finished"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_worker_that_outlives_a_killed_run_does_not_keep_its_lock():
    script = (
        "import os, pathlib; from amp_zoo.runs.folder import RunFolder\n"
        "with RunFolder(pathlib.Path('run'))._locked():\n"
        "    if not os.fork(): print()\n"
        "    input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes) as process:
        process.stdout.readline()
        process.kill()
        process.wait()
        assert fit(Classifier())["status"] == "finished"


def test_one_flipped_bit_is_noticed():
    fit(Classifier())
    content = bytearray(LAST.read_bytes())
    content[content.index(read_checkpoint("run")["model"]["head.weight"].numpy().tobytes())] ^= 1
    LAST.write_bytes(content)
    with pytest.raises(UserError, match=r"last.pt is damaged"):
        Checkpoint.load(LAST)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_log_on_a_full_disk_is_reported_once(capsys):
    fit(Classifier(), steps=2)
    Path("run/run.log").unlink()
    Path("run/run.log").symlink_to("/dev/full")
    assert fit(Classifier(), steps=4, resume=True)["status"] == "finished"
    (line,) = capsys.readouterr().err.splitlines()
    assert "run.log: No space left" in line


@pytest.mark.parametrize(
    ("size", "advice"), [(6, "batch_size=3 trainer.accumulate=4"), (1, "smaller images")]
)
def test_running_out_of_memory_suggests_a_cure(size, advice):
    task = Classifier()
    task.losses = lambda batch, progress: torch.empty(2**60, dtype=torch.uint8)
    assert advice in fit(task, batch_size=size, accumulate=2)["failure"]["message"]
