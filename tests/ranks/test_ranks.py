import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.engine.toys import fit
from tests.helpers import (
    assert_identical,
    read_board,
    read_checkpoint,
    read_metrics,
    read_summary,
    refusal,
    run,
)
from tests.ranks.on_each_rank import BRIEF, FLOW, TASKS, InParts, Whole, with_controls

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def torchrun(*arguments, cwd=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    return subprocess.Popen([*command, *local, "-m", *arguments], cwd=cwd, env=environment)


def second_rank(launcher):
    for pid in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
        if b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes():
            return int(pid)
    raise AssertionError("rank 1 is not running")


def stop_second_rank(path, number, after_step):
    launcher = torchrun("amp_zoo", *FLOW, f"output_dir={path}")
    try:
        while launcher.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                if (steps := read_checkpoint(path)["state"]["steps"]) > after_step:
                    os.kill(second_rank(launcher), number)
                    assert launcher.wait(120) != 0
                    return steps
            time.sleep(0.05)
    finally:
        launcher.terminate()
    raise AssertionError("the run ended by itself")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Starting two ranks is slow, so the launch that does all else also resumes a broken run."""
    folder = tmp_path_factory.mktemp("ranks")
    if sys.platform == "linux":
        steps = stop_second_rank(folder / "stopped", signal.SIGKILL, 0)
        stop_second_rank(folder / "stopped", signal.SIGTERM, steps + 8)
        assert read_summary(folder / "stopped")["status"] == "interrupted"
    assert torchrun("tests.ranks.on_each_rank", cwd=folder).wait(600) == 0
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in (0, 1)]


@pytest.mark.parametrize("kind", [Whole, InParts])
def test_two_ranks_give_the_gradients_of_one_that_accumulates_in_one_all_reduce(seen, kind):
    alone = kind()
    wanted = fit(alone, precision="fp32", steps=3, accumulate=4)
    for own in (rank[kind.__name__] for rank in seen):
        torch.testing.assert_close(own["gradients"], alone.gradients)
        assert "unused" not in own["gradients"][0]
        assert own["reductions"] == 3
        assert own["summary"]["batches_sha256"] == wanted["batches_sha256"]
        assert own["summary"]["metrics"] == pytest.approx(wanted["metrics"])


@pytest.mark.parametrize("kind", [Whole, InParts])
def test_no_stage_leaves_its_ddp_hooks_on_the_parameters(seen, kind):
    assert not any(rank[kind.__name__]["hooks_left"] for rank in seen)


def test_what_one_rank_spoils_is_skipped_by_both(seen, folder):
    first, second = (rank["poisoned"] for rank in seen)
    assert first["summary"]["skipped_steps"] == second["summary"]["skipped_steps"] == 2
    assert_identical(first["state"], second["state"])
    assert all(tensor.isfinite().all() for tensor in first["state"].values())
    assert read_checkpoint(folder / "poisoned")["scaler"]["scale"] == 32
    assert [x.step for x in read_board(folder / "poisoned").Scalars("loss/total")] == [1, 9]


def test_the_controls_act_on_two_ranks_as_on_one_that_accumulates(seen, folder):
    alone = with_controls("alone", accumulate=2)
    first, second = (rank["controls"] for rank in seen)
    assert_identical(first["state"], second["state"])
    for rank in seen:
        assert rank["controls"]["summary"]["steps"] == alone["summary"]["steps"] == 7  # of 9
        assert "patience" in rank["controls"]["summary"]["stopped_early"]
        assert_identical(rank["controls_resumed"]["state"], first["state"])
    for name in ("body.0.weight", "body.1.weight", "head.weight", "critic.weight"):
        torch.testing.assert_close(first["state"][name], alone["state"][name])
    assert_identical(first["state"]["body.0.weight"], InParts().body[0].weight)
    lines = read_metrics(folder / "controls")
    assert lines == read_metrics(folder / "controls_resumed")
    logged = [(x["task/rank"], x["task/second_only"]) for x in lines if "loss/total" in x]
    assert logged == [(0.5, 7)] * 7


def test_a_file_that_one_rank_cannot_read_is_named_by_all(seen):
    assert all("Cannot read x.jpg" in rank["broken"]["failure"]["message"] for rank in seen)


def test_a_file_that_one_rank_leaves_out_is_counted_by_all(seen):
    assert [rank["skipping"]["skipped_files"] for rank in seen] == [["Cannot read x.jpg."]] * 2


def test_a_callback_on_one_rank_stops_both(seen):
    for summary in (rank["stopped"] for rank in seen):
        assert (summary["status"], summary["steps"]) == ("finished", 4)
        assert summary["stopped_early"] == "enough"


@pytest.mark.parametrize("task", TASKS)
def test_each_task_ends_equal_on_both_ranks_in_one_folder(seen, folder, task):
    (path,) = (folder / "outputs").glob(f"{task}-*")
    summary = read_summary(path)
    assert (summary["status"], summary["ranks"], summary["skipped_steps"]) == ("finished", 2, 0)
    assert [rank[task]["weights_sha256"] for rank in seen] == [summary["weights_sha256"]] * 2
    assert len(list(path.glob("events.*"))) == 1
    alone = run("mode=evaluate", f"checkpoint={path}")  # so each of 3 samples counted once
    assert alone["metrics"] == pytest.approx(summary["metrics"], rel=1e-2, abs=1e-3)


def test_prototypes_and_teacher_see_the_pictures_of_both_ranks(folder):
    task = "domain_adaptation"
    alone = run(f"task={task}", *BRIEF, *TASKS[task], "trainer.accumulate=2")["folder"]
    wanted, found = (
        read_checkpoint(x, "after-stage1")["model"] for x in (alone, *folder.glob(f"*/{task}-*"))
    )
    assert found["label_counts"][1] == wanted["label_counts"][1]
    moves = [x["prototypes.centres"] - x["prototypes.initial_centres"] for x in (found, wanted)]
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the rank through /proc")
def test_a_killed_or_stopped_rank_ends_the_job_and_it_resumes_exactly_with_all_controls(folder):
    stopped, unbroken = folder / "stopped", folder / "unbroken"
    assert read_summary(stopped)["steps"] == 48
    assert read_summary(stopped)["weights_sha256"] == read_summary(unbroken)["weights_sha256"]
    assert read_metrics(stopped) == read_metrics(unbroken)
    assert_identical(*(read_checkpoint(x)["raw_weights"] for x in (stopped, unbroken)))
    assert (stopped / "run.log").read_text().count("Resuming at step") == 2


@pytest.mark.parametrize("typed", [["-m", "seed=0,1"], ["mode=diagnose"]])
def test_what_needs_one_process_is_refused(typed, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in refusal(capsys, *typed)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_over_nccl():
    task = "domain_adaptation"
    typed = (f"task={task}", *BRIEF[1:], *TASKS[task], "output_dir=run")
    assert torchrun("amp_zoo", *typed).wait(150) == 0
    assert (read_summary("run")["ranks"], read_summary("run")["backend"]) == (2, "native")
