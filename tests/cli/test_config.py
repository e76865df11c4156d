import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import hydra
import pytest
import yaml

from amp_zoo.cli.configs import ConfigFiles, hydra_initialised
from amp_zoo.cli.main import main
from amp_zoo.cli.plugins import GROUPS
from amp_zoo.runs.config import ExportConfig, PrecisionConfig, TrainerConfig
from tests.helpers import refusal

with hydra_initialised():
    OPTIONS = {group: ConfigFiles().options(group) for group in GROUPS}


def shown_config(capsys, *overrides):
    capsys.readouterr()
    assert main(["--cfg", "job", *overrides]) == 0
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.stepz=3", "Did you mean 'trainer.steps'?"),
        ("steps=3", "Did you mean 'trainer.steps'?"),
        ("typo=1", "typo is not a key"),
        ("+sead=1", "Did you mean 'seed'?"),
        ("+trainer.stepz=3", "Did you mean 'trainer.steps'?"),
        ("+task.optimiser.lr=3", "Did you mean 'task.optimizer.lr'?"),
        ("+trainer.lr=3", "Did you mean 'task.optimizer.lr'?"),
        ("+experimnet=kitti", "Did you mean 'experiment'?"),
        ("~trainer.stepz", "Did you mean 'trainer.steps'?"),
        ("~task.loss.census", "task.loss.census needs a value"),
        ("++task.loss.censsus.weight=1", "Did you mean 'task.loss.census.weight'?"),
        ("percision=amp", "Did you mean 'precision'?"),
        ("precision=fp16", "Did you mean 'amp'?"),
        ("resume=~nobody_here/x", "does not exist"),
        ("-m seed=0,1 output_dir=/dev/null", "Cannot create"),
        ("task=perceptual data=video", "data=video is not a choice"),
        ("precision=ampp", "Did you mean 'amp'?"),
        ("task=optical_flow", "Did you mean 'optic_flow'?"),
        ("experiment=midlebury", "Did you mean 'middlebury'?"),
        ("mode=eval", "Did you mean 'evaluate'?"),
        ("task.model.name=raft", "Did you mean 'raft_small'?"),
        ("task.loss.smoothness.order=3", "Choices: 1, 2."),
        ("task.model=raft_small", "task.model is a section. Set a key in it"),
        ("task._target_=os.system", "cannot be set"),
        ("trainer.steps=0", "trainer.steps=0: it should be greater than 0"),
        ("trainer.steps=many", "trainer.steps=many: it should be a valid integer"),
        ("task.optimizer.lr=nan", "task.optimizer.lr=nan"),
        ("data.crop=[8,8]", "data.crop"),
        ("seed=0,1", "Add -m"),
        ("hydra.run.dri=here", "hydra.run.dri"),
        ("-m hydra/launcher=slurm", "Choices: basic"),
        ("-m hydra.job.name=a,b", "Sweeping over Hydra's configuration"),
        ("--experimental-rerun job.pickle", "unrecognized arguments"),
        ("+mdoe=train", "Did you mean 'mode'?"),
        ("device=${hydra:runtime.output_dir}", "not known yet"),
        ("--resolve", "--cfg job"),
        ("--cfg job -p trainr", "Did you mean 'trainer'?"),
        ("--config-name nowhere", "no such file"),
        ("--config-dir clps", "clips'?"),
        ("-m task.optimizer.lr=interval(0.1,1)", "hydra/sweeper=optuna"),
        ("seed=${nothing}", "nothing"),
        ("seed=(", "Cannot read"),
        ("train", "key=value"),
        ("--steps 3", "key=value"),
        ("data=video", "data.root is needed"),
        ("data.root=clips", "add data=video"),
        ("data=video data.root=clps/a", "clips/a'?"),
        ("data=video data.root=clips", "has none"),
        ("mode=evaluate", "checkpoint is needed"),
        ("resume=clips", "not a run folder"),
        ("mode=evaluate checkpoint=clips", "holds no checkpoints"),
        ("input=clips", "for mode=predict"),
        ("precision=tf32 device=cpu", "needs a CUDA GPU"),
        ("precision=fp32 precision.keep_fp32=model.wrap", "Did you mean 'model.warp'?"),
        ("task.loss.scales=[1,1,1,1,1,1,1]", "has 7 weights"),
        ("-m seed=0,1 trainer.steps=1,0", "trainer.steps=0"),
    ],
)
def test_bad_input_gets_one_helpful_line_and_leaves_nothing(arguments, message, capsys):
    Path("clips/a").mkdir(parents=True)
    quick = ["trainer.steps=1"] * ("trainer.steps=" not in arguments)  # should it be accepted
    assert message in refusal(capsys, *arguments.split(), *quick)
    assert list(Path("outputs").glob("*")) == []


def test_help_lists_every_choice(capsys):
    assert main(["--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"  {option} " in text for options in OPTIONS.values() for option in options)
    formats = get_args(ExportConfig.model_fields["format"].annotation)
    assert f"export.format={'|'.join(formats)}" in text
    assert "amp_zoo.check train.py" in text and "amp_zoo.check --port" in text
    for command in re.findall(r"python -m amp_zoo ([^[].*)", text):
        code, error = main([*command.split(), "-c", "job", "seed=0"]), capsys.readouterr().err
        assert code == 0 or "does not exist" in error, command  # the user's file


def test_help_and_a_wrong_key_do_not_import_torch():
    script = (
        "import sys; from amp_zoo.cli.main import main; "
        "assert (main(['--help']), main(['task.loss.census.radius=0'])) == (0, 2); "
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize("name", OPTIONS["experiment"])
def test_each_recipe_is_a_valid_config_and_typed_keys_win(name, capsys):
    config = shown_config(capsys, f"experiment={name}", "trainer.steps=1e3")
    assert (config["experiment"], config["trainer"]["steps"]) == (name, 1000)


def test_the_yaml_and_the_python_api_have_the_same_defaults():
    with hydra_initialised():
        config = hydra.compose("config", ["~task"])
    assert TrainerConfig(**config.trainer) == TrainerConfig()
    assert PrecisionConfig(**config.precision) == PrecisionConfig()


@pytest.mark.parametrize("name", ["a, b [é]", "it's (1)=2", "2024", "back\\slash"])
def test_paths_need_no_quoting(name, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).mkdir()
    for arguments in ([f"data.root=~/{name}"], [f"data.root={name}", "-m"]):
        assert shown_config(capsys, "data=video", *arguments)["data"]["root"] == str(
            tmp_path / name
        )


def test_a_users_own_recipe_is_found_in_a_config_dir(capsys):
    Path("my conf/experiment").mkdir(parents=True)
    recipe = "# @package _global_\ndefaults: [motionnet, _self_]\ntrainer: {steps: 7}\n"
    Path("my conf/experiment/mine.yaml").write_text(recipe)
    config = shown_config(capsys, "--config-dir", "my conf", "experiment=mine")
    assert (config["task"]["model"]["name"], config["trainer"]["steps"]) == ("motionnet", 7)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("tie_weights=false", False),
        ("class_weights=[1,2.5]", [1, 2.5]),
        ("square_root=3", 3),
        ("init_weights=~/my weights (1).pth", "~/my weights (1).pth"),
        ("init_weights=a,b.pth", "a,b.pth"),
    ],
)
def test_a_users_key_that_ends_like_a_path_keeps_its_type(typed, value, capsys):
    key = typed.partition("=")[0]
    Path("own/task").mkdir(parents=True)
    task = {"name": "mine", "_target_": "mine.Mine", key: None}
    Path("own/task/mine.yaml").write_text("# @package _global_\n" + yaml.dump({"task": task}))
    config = shown_config(capsys, "--config-dir", "own", "task=mine", f"task.{typed}")
    assert repr(config["task"][key]) == repr(value)
