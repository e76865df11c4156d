"""Hydra's flags and habits do what they do in other applications."""

import json
import logging
import math
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import hydra
import pytest
import yaml

from amp_zoo.cli.main import main
from tests.cli.own_task import OWN, YAML, write_own_task
from tests.cli.test_config import shown_config
from tests.helpers import read_summary, refusal, run

NETWORK = ("+task.network._target_=mine.build", "+task.network.width=8")


@pytest.fixture(autouse=True)
def own_task(isolated):
    write_own_task()


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(arguments) == 0
    return capsys.readouterr().out


def stored_config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_run_dir_is_the_run_folder_and_hydras_job_settings_apply():
    settings = ["hydra.run.dir=my runs/${task.name}-${seed}", "hydra.output_subdir=.hydra"]
    assert main([*OWN, "seed=4", "hydra.job.chdir=true", *settings]) == 0
    assert read_summary("my runs/bowl-4")["seed"] == 4
    assert "seed=4" in Path("my runs/bowl-4/.hydra/overrides.yaml").read_text()
    assert not Path("outputs").exists()


def test_sweep_dir_and_subdir_are_the_root_and_the_jobs_folders():
    folders = ["hydra.sweep.dir=root", "hydra.sweep.subdir=job${hydra.job.num}"]
    assert main([*OWN, "-m", "task.aim=2,5", "seed=${hydra:job.num}", *folders]) == 0
    summaries = [read_summary(f"root/job{number}") for number in (0, 1)]
    assert [(x["seed"], x["metrics"]["score"]) for x in summaries] == [(0, 1), (1, 2)]
    assert Path("root/report.html").exists()


def test_a_recipe_can_hold_a_whole_sweep(capsys):
    Path("my conf/experiment").mkdir()
    hydra_keys = {"mode": "MULTIRUN", "sweeper": {"params": {"task.aim": "2,5"}}}
    Path("my conf/experiment/grid.yaml").write_text(yaml.dump({"hydra": hydra_keys}))
    text = printed(capsys, *OWN, "+experiment=grid", "--cfg", "job")
    assert [x["task"]["aim"] for x in yaml.safe_load_all(text)] == [2, 5]


@pytest.mark.parametrize("swept", ["task=bowl,cup", "experiment=bowl,cup", "task=bowl data=a,b"])
def test_a_sweep_of_choices_takes_keys_that_only_those_choices_have(swept):
    files = {
        "task/cup": YAML.replace("bowl", "cup"),
        **{f"experiment/{x}": f"defaults: [override /task: {x}]" for x in ("bowl", "cup")},
        **{f"data/{x}": f"name: {x}\nsize: 1" for x in "ab"},
    }
    for name, content in files.items():
        Path("my conf", name).parent.mkdir(exist_ok=True)
        Path("my conf", f"{name}.yaml").write_text(content)
    # The default task, optic flow, has no aim, shape or data.size, and does have a network.
    typed = ["task.aim=5", "~task.shape", "+task.network.width=2"]
    typed += ["data.size=7"] * ("data" in swept)
    assert main([*OWN[:2], "-m", *swept.split(), *typed, "device=cpu", "output_dir=sweep"]) == 0
    configs = [stored_config(x.parent) for x in Path("sweep").glob("*/config.yaml")]
    assert len(configs) == 2
    for config in configs:
        assert config["task"] | {"name": ""} == {"name": "", "aim": 5, "network": {"width": 2}}
        assert config["data"].get("size") == (7 if "data" in swept else None)


def test_glob_sweeps_a_group(capsys):
    text = printed(capsys, *OWN, "-m", "precision=glob(amp_*)", "-c", "job", "-p", "precision.name")
    assert list(yaml.safe_load_all(text)) == ["amp_bf16", "amp_naive"]


def test_plus_adds_a_key_and_tilde_removes_one(capsys):
    config = shown_config(capsys, "task=perceptual", *NETWORK, "~trainer.clip_norm", "++seed=2")
    assert "already at 'seed'" in refusal(capsys, "+seed=2")
    assert config["task"]["network"] == {"_target_": "mine.build", "width": 8}
    assert (config["trainer"]["clip_norm"], config["seed"]) == (None, 2)


def test_an_added_key_that_nothing_reads_is_announced(capsys):
    assert main(["-c", "job", "+tags=[a,b]", "+rate=0.5", "task.optimizer.lr=${rate}"]) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert "tags" in warning and "does not read it" in warning


def test_two_pluses_add_a_key_that_looks_like_a_typo(capsys):
    assert refusal(capsys, *OWN, "+task.aims=2").endswith("write ++task.aims=")
    assert refusal(capsys, *OWN, "note=2").endswith("write +note=")
    assert shown_config(capsys, *OWN, "++task.aims=2")["task"]["aims"] == 2


@pytest.mark.parametrize("key", ["epochs", "trainer.lr", "+trainer.stpes"])
def test_a_way_to_add_a_key_is_not_offered_where_it_would_be_refused(key, capsys):
    assert f"+{key}=" not in refusal(capsys, "-c", "job", f"{key}=3")
    assert "Did you mean" in refusal(capsys, "-c", "job", f"+{key}=3")


def test_the_keys_of_another_mode_are_announced(capsys):
    assert main([*OWN, "-c", "job", "export.format=onnx"]) == 0
    assert "are for mode=export" in capsys.readouterr().err


def test_added_and_removed_keys_belong_to_the_run(capsys):
    run(*OWN, "+note=hello", "~task.shape", folder="run")
    again = [*OWN, "+note=hello", "~task.shape", "output_dir=run"]
    assert "task.maximise is None there" in refusal(capsys, *again, "+task.maximise=true")
    summary = run(*OWN[:2], "resume=run", "trainer.steps=2", "note=again", folder="run")
    assert [change["key"] for change in summary["config_changes"]] == ["trainer.steps", "note"]
    assert "shape" not in stored_config("run")["task"]
    assert "note" not in shown_config(capsys, *OWN[:2], "checkpoint=run", "~note")


def test_typed_keys_and_choices_see_and_win_over_a_stored_run(capsys):
    run(*OWN, "trainer.steps=2", folder="run")
    Path("my conf/precision").mkdir()
    Path("my conf/precision/mine.yaml").write_text("name: amp\ngrowth_interval: 7\n")
    typed = ["checkpoint=run", "precision=mine", "seed=${trainer.steps}", "--resolve"]
    config = shown_config(capsys, *OWN[:2], *typed)
    assert (config["seed"], config["precision"]["growth_interval"]) == (2, 7)


def test_cfg_takes_resolve_and_package(capsys):
    command = ["--cfg", "job", "trainer.eval_every=${trainer.steps}", "trainer.steps=9"]
    section = printed(capsys, *command, "-p", "trainer")
    assert section.startswith("# @package trainer\n")
    assert yaml.safe_load(section)["eval_every"] == "${trainer.steps}"
    assert printed(capsys, *command, "--resolve", "-p", "trainer.eval_every") == "9\n"


def test_cfg_hydra_and_all(capsys):
    typed = ["hydra.run.dir=run${seed}", "seed=3", "--resolve"]
    only_hydra = yaml.safe_load(printed(capsys, "--cfg", "hydra", *typed))
    assert (list(only_hydra), only_hydra["hydra"]["run"]["dir"]) == (["hydra"], "run3")
    assert {"hydra", "task"} < set(yaml.safe_load(printed(capsys, "--cfg", "all")))


def test_info_version_and_hydra_help_print_and_leave_logging_alone(capsys):
    handlers = list(logging.getLogger().handlers)
    assert "task/bowl" in printed(capsys, *OWN, "--info", "defaults")
    assert f"Hydra {hydra.__version__}" in printed(capsys, "--version")
    assert "--config-name" in printed(capsys, "--hydra-help")
    assert "\n  bowl\n" in printed(capsys, *OWN[:2], "--help")
    assert logging.getLogger().handlers == handlers


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
def test_config_name_takes_a_config_that_builds_on_ours(flag, capsys):
    content = "defaults: [config, override experiment: motionnet, _self_]\ntrainer: {steps: 7}\n"
    Path("my conf/mine.yaml").write_text(content)
    config = shown_config(capsys, flag, "my conf", "--config-name", "mine", "precision=half")
    assert (config["experiment"], config["task"]["model"]["name"]) == ("motionnet", "motionnet")
    assert (config["trainer"]["steps"], config["precision"]["name"]) == (7, "half")


def test_a_printed_config_can_be_given_back(capsys):
    text = printed(capsys, "--cfg", "job", "experiment=motionnet", "+note=hello")
    Path("my conf/saved.yaml").write_text(text)
    assert printed(capsys, "--cfg", "job", *OWN[:2], "--config-name", "saved") == text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python -m amp_zoo seed=1 trainer.ste", "trainer.steps="),
        (
            ".venv/bin/python3.11 -m amp_zoo -m task=perceptual task.model.enc",
            "task.model.encoder=",
        ),
        ("scripts/run precision=amp_", "precision=amp_bf16 precision=amp_naive"),
    ],
)
def test_completion_finds_keys_and_choices(line, expected, capsys, monkeypatch):
    monkeypatch.setenv("COMP_LINE", line)
    assert printed(capsys, "-sc", "query=bash") == f"{expected}\n"


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_installed_completion_answers_in_bash(capsys):
    script = printed(capsys, "-sc", "install=bash")
    script += 'COMP_LINE="python -m amp_zoo task=per"; COMP_POINT=${#COMP_LINE}\n'
    script += '_amp_zoo_complete python per =; echo "${COMPREPLY[@]}"'
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.check_output(["bash", "-c", script], env=environment) == b"perceptual\n"


def test_each_command_printed_as_the_next_step_works_as_typed(capsys):
    output = printed(capsys, *OWN, *NETWORK, "~task.shape", "output_dir=my run")
    assert "Results: 'my run'" in output
    lines = output.partition("Next:\n")[2].splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("  ")]
    assert [x[1:3] for x in commands] == [["-m", "tensorboard.main"], *[["-m", "amp_zoo"]] * 2]
    assert [main(x[3:]) for x in commands[1:]] == [0, 0]


def test_a_run_that_fails_after_its_last_step_is_not_told_to_resume(capsys, monkeypatch):
    monkeypatch.setattr("amp_zoo.Task.summarize", lambda task, _: {task.primary_metric: math.nan})
    assert main([*OWN, "precision.initial_scale=1", "output_dir=run"]) == 1
    next_steps = capsys.readouterr().out.partition("Next:")[2]
    assert "checkpoint=run precision.repair=true" in next_steps
    assert "resume=" not in next_steps


def test_after_patience_the_next_steps_use_the_best_weights(capsys):
    patient = ["trainer.steps=9", "trainer.patience=2", "trainer.eval_every=1", "output_dir=run"]
    output = printed(capsys, *OWN, "precision=fp32", *patient)
    assert "mode=export checkpoint=run/checkpoints/best.pt" in output


def test_widening_a_sweep_by_a_key_trains_only_what_is_new():
    assert main([*OWN, "-m", "output_dir=sweep"]) == 0
    (done,) = Path("sweep").glob("*/summary.json")
    written = done.stat().st_mtime_ns
    assert main([*OWN, "-m", "task.aim=1.0,2.0", "output_dir=sweep"]) == 0
    assert (done.stat().st_mtime_ns, len(list(Path("sweep").glob("bowl*")))) == (written, 2)
    (ranking,) = json.loads(Path("sweep/comparison.json").read_text())["rankings"]
    runs = [entry["runs"] for entry in ranking["entries"]]
    assert runs == [["bowl-amp-seed0-task.aim=2.0"], [done.parent.name]]


@pytest.mark.parametrize(("maximise", "best_value"), [(False, 0.5), (True, 9.5)])
def test_optuna_optimises_the_metric_in_its_direction_past_failed_trials(
    maximise, best_value, capsys
):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "task.aim=-1,0.5,2.5"]
    assert main([*OWN, *search, f"+task.maximise={maximise}", "output_dir=search"]) == 0
    results = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
    assert (results["best_params"], results["best_value"]) == ({"task.aim": 2.5}, best_value)
    output = capsys.readouterr()
    assert "Best: task.aim=2.5" in output.out
    assert "1 of 3 trials have no score" in output.err


def test_with_patience_a_search_gets_the_score_of_the_best_weights():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "task.aim=8,9"]
    patient = ["trainer.steps=3", "trainer.patience=1", "trainer.eval_every=1", "precision=fp32"]
    assert main([*OWN, *search, *patient, "output_dir=search"]) == 0
    results = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
    assert results["best_value"] == 3  # that of step 0; the last weights are 5 or 6 off


def test_a_folder_in_hydras_search_path_is_read_as_any_other(capsys):
    Path("more/experiment").mkdir(parents=True)
    Path("more/experiment/x.yml").write_text("seed: 5\n", encoding="utf-8-sig")
    assert shown_config(capsys, "hydra.searchpath=[file://more]", "experiment=x")["seed"] == 5
    Path("my conf/a.yaml").write_text("defaults: [config, _self_]\nhydra: {searchpath: [more]}\n")
    assert shown_config(capsys, *OWN[:2], "-cn", "a", "experiment=x")["seed"] == 5


def test_a_search_in_which_every_trial_fails_is_a_failure():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "task.aim=interval(-2,-1)"]
    assert main([*OWN, *search, "output_dir=search"]) == 1
    assert [read_summary(x)["status"] for x in Path("search").glob("bowl*")] == ["failed"] * 2
