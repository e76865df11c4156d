"""`scripts/run` in a copy of the checkout, with a fake Python that records pip's calls."""

import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.scripts import SCRIPTS

FAKE_PYTHON = """#!/usr/bin/env bash
case "$*" in
  "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip list "*) printf 'numpy==2.0\\ntorch==2.12.0+cu126\\ntorchvision==0.27.0+cu126\\n' ;;
  "-m pip install "*) echo "${*:4}" >>"$CALLS"; echo Collecting; [[ "$*" != *misspelt* ]] ;;
  "-m amp_zoo "*) echo "ran ${*:3}" ;;
esac
"""
CHOICE = "torch torchvision --index-url file:///wheels/cu126"


@pytest.fixture
def run():
    shutil.copytree(SCRIPTS, "check out/scripts")
    Path("check out/pyproject.toml").write_text("[project]")
    fake, calls = Path("python").absolute(), Path("calls").absolute()
    fake.write_text(FAKE_PYTHON)
    fake.chmod(0o755)

    def run(torch="", stderr=subprocess.PIPE):
        calls.write_text("")
        settings = {"PYTHON": str(fake), "CALLS": str(calls), "AMP_ZOO_TORCH": torch}
        done = subprocess.run(
            ["check out/scripts/run", "seed=1"],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        return done, calls.read_text().splitlines()

    return run


def test_only_the_first_run_installs_and_it_shows_pips_lines(run):
    done, (install,) = run()
    assert done.stdout == "ran seed=1\n"
    assert "Collecting" in done.stderr
    assert install.startswith("--progress-bar off --editable")
    assert run()[1] == []


def test_a_terminal_gets_progress_bars(run):
    ends = pty.openpty()
    _, (install,) = run(stderr=ends[1])
    for end in ends:
        os.close(end)
    assert install.startswith("--progress-bar on")


def test_a_chosen_torch_comes_first_and_the_project_cannot_replace_it(run):
    _, (torch, project) = run(CHOICE)
    assert torch.endswith(CHOICE)
    pins = Path(project.split("--constraint ")[1].split(" --editable")[0])
    assert pins.read_text().split() == ["torch==2.12.0+cu126", "torchvision==0.27.0+cu126"]


def test_only_a_changed_choice_reinstalls_torch(run):
    run()
    assert run(CHOICE)[1][0].endswith(f"--force-reinstall {CHOICE}")
    assert run(CHOICE)[1] == []
    assert run()[1] == []
    assert run("a.whl b.whl")[1][0].endswith("--force-reinstall a.whl b.whl")


def test_an_unset_choice_survives_an_update_of_the_project(run):
    run(CHOICE)
    Path("check out/pyproject.toml").write_text("[project]\n# changed")
    _, (project,) = run()
    assert "--constraint" in project


def test_a_failed_install_runs_nothing_and_is_tried_again(run):
    for _ in range(2):
        done, calls = run("misspelt")
        assert (done.returncode, done.stdout, len(calls)) == (1, "", 1)
        assert 'AMP_ZOO_TORCH="misspelt"' in done.stderr
