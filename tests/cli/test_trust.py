"""A stored config imports no code, unless the user says `trust_code=true`."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

from amp_zoo.errors import UserError
from amp_zoo.runs.trust import require_trust
from tests.cli.own_task import OWN, YAML, write_own_task
from tests.cli.test_config import shown_config
from tests.helpers import read_checkpoint, refusal, run

FOLDER = OWN[:2]
NETWORK = "+task.network._target_=mine.build"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_own_task()
        run(*OWN, NETWORK, folder="run")
    return folder


@pytest.fixture(autouse=True)
def copied(isolated, trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def edit_checkpoint(task=(), **top):
    content = read_checkpoint("run")
    content["config"] |= top
    content["config"]["task"] |= {"network": None, **dict(task)}
    torch.save(content, "edited.pt")


@pytest.mark.parametrize("opening", ["resume=run", "checkpoint=run", "-m checkpoint=run seed=0,1"])
def test_it_takes_trust_code_and_the_refusal_shows_what_would_be_imported(opening, capsys):
    error = refusal(capsys, *FOLDER, *opening.split())
    assert "task.network._target_=mine.build" in error and "trust_code=true" in error


def test_trust_is_for_one_command_and_is_not_stored(capsys):
    run(*FOLDER, "resume=run", "trainer.steps=2", "trust_code=true", folder="run")
    assert "mine.build" in refusal(capsys, *FOLDER, "resume=run")


def test_code_that_the_user_names_needs_no_trust(capsys):
    assert shown_config(capsys, *FOLDER, "checkpoint=run", NETWORK)["task"]["network"]
    assert "network" not in shown_config(capsys, *FOLDER, "checkpoint=run", "~task.network")["task"]
    with_network = YAML.replace("  aim", "  network: {_target_: mine.build}\n  aim")
    Path("my conf/task/bowl.yaml").write_text(with_network)
    assert shown_config(capsys, *FOLDER, "checkpoint=run")["task"]["network"]


HIDDEN = {
    "nested": {"shape": {"inner": {"_target_": "other.run"}}},
    "in a list": {"network": [[{"_target_": "other.run"}]]},
    "schema": {"network": {"_schema_": "other.run"}},
    "dotted key": {"network._target_": "other.run"},
    "resolver": {"network": "${oc.decode:'{_tar${task.aim}: other.run}'}", "aim": "get_"},
    "environment": {"network": "${oc.env:NOTHING,other.run}"},
}


@pytest.mark.parametrize("way", HIDDEN)
def test_no_spelling_hides_code_from_the_command_line_or_from_python(way, capsys):
    edit_checkpoint(HIDDEN[way], trust_code=True)
    assert "other.run" in refusal(capsys, *FOLDER, "checkpoint=edited.pt", "--cfg", "job")
    config = torch.load("edited.pt")["config"]
    with pytest.raises(UserError, match=r"other\.run"):
        require_trust(config, "edited.pt", trust_code=False)
    assert require_trust(config, "edited.pt", trust_code=True) == config


def test_a_stored_value_cannot_steer_a_target_in_the_users_yaml(capsys):
    steered = "  network: {_target_: '${task.kind}'}\n  kind: mine.build\n  aim"
    Path("my conf/task/bowl.yaml").write_text(YAML.replace("  aim", steered))
    edit_checkpoint({"kind": "other.run", "network": {}})
    assert "_target_=other.run" in refusal(capsys, *FOLDER, "checkpoint=edited.pt", "-c", "job")


def test_a_stored_config_sets_no_hydra_key_and_reaches_no_other_file(capsys):
    edit_checkpoint(hydra={"callbacks": {"x": {"_target_": "other.run"}}}, output_dir="elsewhere")
    config = shown_config(capsys, *FOLDER, "checkpoint=edited.pt", "--cfg", "all")
    assert (config["hydra"]["callbacks"], config["output_dir"]) == ({}, None)

    dotted = "hydra.job.env_set.PYTHONPATH"
    edit_checkpoint(**{dotted: "theirs"}, added_keys=[dotted], unresolved_keys=[dotted])
    assert "theirs" not in str(
        shown_config(capsys, *FOLDER, "checkpoint=edited.pt", "--cfg", "hydra")
    )

    Path("run/beside.yaml").write_text(yaml.dump({"_target_": "other.run"}))
    edit_checkpoint({"name": "../../run/beside"})
    assert "--config-dir" in refusal(capsys, *FOLDER, "checkpoint=edited.pt", "--cfg", "job")
    assert "stored config" in refusal(capsys, "--config-path", "run", "--cfg", "job")


def test_bytes_are_refused_as_they_could_turn_into_a_target():
    with pytest.raises(UserError, match="plain values"):
        require_trust({"task": {"network": {b"_target_": "other.run"}}}, "file", trust_code=False)
