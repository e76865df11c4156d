import json
import re
import signal
from pathlib import Path

import pytest
from tensorboard.plugins.hparams import metadata

from amp_zoo.cli.main import main
from amp_zoo.tasks.optic_flow.task import OpticFlow
from tests.cli.own_task import OWN, write_own_task
from tests.cli.test_runs import TINY, launch
from tests.helpers import read_board, read_summary, refusal, run


@pytest.fixture(autouse=True)
def own_task(isolated):
    write_own_task()


def verdicts(folder):
    content = json.loads(Path(folder, "comparison.json").read_text())
    return {(x["precision"], *x["settings"].values()): x["verdict"] for x in content["comparisons"]}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    assert (
        main(["-m", *TINY, "precision=amp,fp32,amp_bf16", "seed=0,1", f"output_dir={folder}"]) == 0
    )
    return folder


@pytest.mark.parametrize("precision", ["amp", "fp32", "amp_bf16"])
def test_a_run_is_the_same_alone_and_in_a_sweep(sweep, precision):
    alone = run(*TINY, f"precision={precision}", "seed=1")
    swept = read_summary(sweep / f"optic_flow-{precision}-seed1")
    assert (swept["weights_sha256"], swept["metrics"]) == (
        alone["weights_sha256"],
        alone["metrics"],
    )


def test_the_sweep_ends_with_paired_differences(sweep):
    amp, bf16 = json.loads((sweep / "comparison.json").read_text())["comparisons"]
    epe = {x.name: read_summary(x)["metrics"]["epe"] for x in sweep.glob("optic*")}
    gaps = [epe[f"optic_flow-amp-seed{n}"] - epe[f"optic_flow-fp32-seed{n}"] for n in (0, 1)]
    assert (amp["precision"], bf16["precision"], amp["seeds"]) == ("amp", "amp_bf16", [0, 1])
    assert amp["difference"] == pytest.approx(sum(gaps) / 2)
    assert amp["speed_up"] is None
    difference = read_board(next(sweep.glob("comparison/amp (*/*seed1")))
    last = difference.Scalars("Difference from fp32/optic_flow: epe")[-1]
    assert (last.step, last.value) == (3, pytest.approx(gaps[1], abs=1e-6))
    report = (sweep / "report.html").read_text()
    for shown in ("metrics/epe", "loss/census", "amp/loss_scale", "flow/sample_0, amp_bf16"):
        assert f'alt="{shown}"' in report
    assert set(re.findall(r'(?:src|href)="(data:|#|[^"]*)', report)) == {"data:", "#"}


def test_tensorboard_overlays_the_runs_and_lists_their_keys(sweep):
    boards = {x.name: read_board(x) for x in sorted(sweep.glob("optic*"))}
    layouts = [
        (
            {tag: [x.step for x in board.Scalars(tag)] for tag in board.Tags()["scalars"]},
            board.Tags()["images"],
        )
        for board in boards.values()
    ]
    assert all(layout == layouts[0] for layout in layouts)
    assert "Score/epe" in layouts[0][0]
    (content,) = boards["optic_flow-amp_bf16-seed1"].PluginTagToContent("hparams").values()
    keys = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (keys["precision"].string_value, keys["seed"].number_value) == ("amp_bf16", 1)


def test_a_failed_job_is_recorded_and_other_keys_form_groups():
    assert main(["-m", *OWN, "precision=tf32,fp32", "task.aim=0.1,2", "output_dir=a, b"]) == 2
    assert read_summary("a, b/bowl-fp32-seed0-task.aim=0.1")["status"] == "finished"
    refused = Path("a, b/bowl-tf32-seed0-task.aim=0.1")
    assert "needs a CUDA GPU" in read_summary(refused)["failure"]["message"]
    assert verdicts("a, b") == {("tf32", 0.1): "failed", ("tf32", 2): "failed"}
    assert run(*OWN, folder=refused)["status"] == "finished"  # it blocks no corrected command


def test_a_job_whose_folder_holds_another_run_leaves_it(capsys):
    before = run(*OWN, "task.aim=2", "precision=fp32", folder="sweep/bowl-fp32-seed0")
    assert main(["-m", *OWN, "precision=fp32", "output_dir=sweep"]) == 2
    assert read_summary(before["folder"])["weights_sha256"] == before["weights_sha256"]
    assert not Path("sweep/comparison.json").exists()  # an earlier one would have been kept
    assert "single run" in refusal(capsys, "-m", *OWN, f"output_dir={before['folder']}")


def test_the_same_command_skips_finished_runs_and_resumes_broken_ones(sweep, monkeypatch, capsys):
    def stop_in_the_second_job(task, progress):
        if second.exists():
            signal.raise_signal(signal.SIGTERM)

    command = ["-m", *TINY, "precision=fp32,amp,amp_bf16", "output_dir=sweep"]
    first, second, third = (
        Path(f"sweep/optic_flow-{x}-seed0") for x in ("fp32", "amp", "amp_bf16")
    )
    with monkeypatch.context() as patch:
        patch.setattr(OpticFlow, "after_step", stop_in_the_second_job)
        assert (main(command), third.exists()) == (128 + signal.SIGTERM, False)
    assert "repeat with output_dir=sweep" in capsys.readouterr().out
    written = (first / "summary.json").stat().st_mtime_ns
    assert main(command) == 0
    assert (first / "summary.json").stat().st_mtime_ns == written
    assert "Resuming at step 1" in (second / "run.log").read_text()
    unbroken = read_summary(sweep / second.name)
    assert read_summary(second)["weights_sha256"] == unbroken["weights_sha256"]


def test_a_sweep_over_sections_outlives_a_closed_pipe():
    with launch("-m", *TINY, "task.optimizer={lr:0.001},{lr:0.002}", "output_dir=sweep") as process:
        process.stdout.close()
    assert process.returncode == 0
    assert [read_summary(x)["status"] for x in Path("sweep").glob("optic*")] == ["finished"] * 2


@pytest.mark.slow
def test_submitit_runs_the_jobs_elsewhere_and_their_outcomes_come_back(sweep):
    pytest.importorskip("submitit")
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5"]
    assert main(["-m", *TINY, *launcher, "precision=amp,tf32", "output_dir=sweep"]) == 2
    assert list(Path("sweep/.submitit").iterdir())
    here, there = (read_summary(x / "optic_flow-amp-seed0") for x in (sweep, Path("sweep")))
    assert there["weights_sha256"] == here["weights_sha256"]
    assert verdicts("sweep") == {("amp",): "inconclusive", ("tf32",): "failed"}


def test_a_precision_that_cannot_train_is_failed():
    past_fp16 = ["task.aim=1e6", "trainer.steps=30", "precision=fp32,half"]
    assert main(["-m", *OWN, *past_fp16, "output_dir=sweep"]) == 1
    assert read_summary("sweep/bowl-fp32-seed0")["status"] == "finished"
    assert verdicts("sweep") == {("half",): "failed"}
