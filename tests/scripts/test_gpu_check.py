import functools
import json
import os
import runpy
import select
import subprocess
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from amp_zoo.errors import UserError
from benchmarks import end_to_end
from benchmarks.gpu_parts import Setup, speed
from benchmarks.gpu_report import Report
from benchmarks.isolation import isolated
from tests.scripts import SCRIPTS


def test_parts_are_chosen_by_prefix_or_glob():
    choose = runpy.run_path(str(SCRIPTS / "gpu_check"))["select"]
    names = ["speed/a/amp", "speed/a/amp_bf16", "speed/b/amp", "peers/a"]
    assert choose(names, ["speed/a"]) == names[:2]
    assert choose(names, ["peers", "speed/*/amp"]) == ["speed/a/amp", "speed/b/amp", "peers/a"]
    with pytest.raises(UserError, match="No part is named spe"):
        choose(names, ["spe"])


def test_single_runs_add_up_and_a_repeated_part_replaces_its_failure():
    path = Path("results.json")
    for name, result in [
        ("speed/a/fp32", {"images_per_second": 10, "peak_memory_bytes": 8}),
        ("speed/a/amp", {"error": "crashed"}),
        ("speed/a/compiled", {"error": "crashed"}),
        ("speed/a/amp", {"images_per_second": 25, "peak_memory_bytes": 4}),
    ]:
        Report(path, {"device": "one"}).add(name, result)
    content = json.loads(path.read_text())
    assert content["failed"] == ["speed/a/compiled"]
    assert content["ratios"] == {"a": {"amp_over_fp32": 2.5, "amp_memory_over_fp32": 0.5}}
    with pytest.raises(UserError, match="has device=one, and this run another"):
        Report(path, {"device": "another"})


def test_a_part_answers_from_a_new_process():
    assert isolated(functools.partial(dict, answer=1), 120) == {"answer": 1}


def test_an_error_or_a_crash_costs_only_its_part():
    assert "ZeroDivisionError" in isolated(lambda: 1 / 0, 120, "fork")["error"]
    assert "exit code 3" in isolated(lambda: os._exit(3), 120, "fork")["error"]


def test_a_part_that_hangs_is_stopped_with_the_processes_that_it_started():
    reading, writing = os.pipe()

    def hang():
        subprocess.run(["sh", "-c", "echo started; exec sleep 600"], stdout=writing)

    assert "limit of 3 seconds" in isolated(hang, 3, "fork")["error"]
    os.close(writing)
    assert os.read(reading, 100) == b"started\n"
    assert select.select([reading], [], [], 60)[0]  # the pipe closes when its last writer ends
    os.close(reading)


def test_the_clock_leaves_out_the_warm_up_and_other_loaders(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def load(samples):
        now[0] += 1
        return samples

    clock = end_to_end.LoaderClock("cpu", warm_up=2, timed=4)
    with clock.watching():
        for number, _ in enumerate(DataLoader(range(7), collate_fn=load)):
            now[0] += 100 if number == 0 else 3
        list(DataLoader(range(3), collate_fn=load))  # an evaluation
    assert (clock.warm_up_seconds, clock.seconds, clock.waiting_seconds) == (105, 16, 4)


@pytest.mark.parametrize("variant", ["fp32", "plain"])
def test_a_speed_is_stated_only_where_there_is_one(variant):
    result = speed("sintel", variant, Setup("cpu", small=True, has_speed=False))
    assert result == {"steps": 3, "skipped_steps": 0}
    result = speed("sintel", variant, Setup("cpu", small=True, has_speed=True))
    assert result["images_per_second"] > 0
    assert 0 < result["data_wait_fraction"] < 1
