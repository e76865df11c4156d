"""Text from `${oc.env:NAME}` reaches the task, and no file that a run writes."""

from pathlib import Path

import pytest
import yaml

from amp_zoo.cli.main import main
from tests.cli.own_task import OWN, write_own_task
from tests.cli.test_config import shown_config
from tests.helpers import read_summary, refusal, run

SECRET = "made-up-token"
DIRECT = "+task.network.token=${oc.env:TOKEN}"


@pytest.fixture(autouse=True)
def environment(isolated, monkeypatch):
    write_own_task()
    monkeypatch.setenv("TOKEN", SECRET)


def test_no_file_of_a_sweep_holds_it_however_it_is_reached(monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").resolve().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    network = {
        "header": "Bearer ${key}",
        "listed": ["a", {"b": "${oc.env:TOKEN}"}],
        "section": "${login}",
        "decoded": "${oc.decode:'{a: ${oc.env:TOKEN}}'}",
    }
    recipe = {
        "key": "${oc.env:TOKEN}",
        "login": {"password": "${key}"},
        "task": {"network": network},
    }
    Path("my conf/experiment").mkdir()
    Path("my conf/experiment/x.yaml").write_text(yaml.dump(recipe))
    assert main([*OWN, "-m", "experiment=x", "seed=0,1", "logger=mlflow", "output_dir=sweep"]) == 0
    files = [x for x in Path().rglob("*") if x.is_file()]
    assert {"last.pt", "report.html", "task.network.header"} < {x.name for x in files}
    assert [x for x in files if SECRET.encode() in x.read_bytes()] == []

    reopened = ["checkpoint=sweep/bowl-amp-seed0", "trust_code=true", "--resolve"]
    assert shown_config(capsys, *OWN[:2], *reopened)["task"]["network"] == {
        "header": f"Bearer {SECRET}",
        "listed": ["a", {"b": SECRET}],
        "section": {"password": SECRET},
        "decoded": {"a": SECRET},
    }


def test_a_run_reads_it_again_if_it_is_trusted_or_typed(monkeypatch, capsys):
    tokens = []
    monkeypatch.setattr(
        "amp_zoo.cli.compose._with_keywords",
        lambda task, keywords: tokens.append(keywords["network"]["token"]) or task(**keywords),
    )
    run(*OWN, DIRECT, folder="run")
    assert "trust_code=true" in refusal(capsys, *OWN[:2], "resume=run")
    monkeypatch.setenv("TOKEN", "renewed")
    run(*OWN[:2], "resume=run", "trainer.steps=2", "trust_code=true", folder="run")
    run(*OWN[:2], "resume=run", "trainer.steps=3", DIRECT, folder="run")
    assert tokens == [SECRET, "renewed", "renewed"]
    assert {x["key"] for x in read_summary("run")["config_changes"]} == {"trainer.steps"}
    monkeypatch.delenv("TOKEN")
    assert "'TOKEN' not found" in refusal(capsys, *OWN[:2], "resume=run", "trust_code=true")
    run(*OWN[:2], "mode=evaluate", "checkpoint=run", "task.network.token=null")


def test_numbers_choices_and_paths_are_stored_as_their_values(monkeypatch, tmp_path):
    values = {"seed": 3, "precision.name": "fp32", "+task.network.root": tmp_path}
    for number, value in enumerate(values.values()):
        monkeypatch.setenv(f"VALUE{number}", str(value))
    run(*OWN, *(f"{key}=${{oc.env:VALUE{n}}}" for n, key in enumerate(values)), folder="run")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (stored["seed"], stored["precision"]["name"]) == (3, "fp32")
    assert stored["task"]["network"] == {"root": str(tmp_path)}
