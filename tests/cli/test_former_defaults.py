"""A command of release 0.2.0 finds its run, though defaults have changed since."""

import tarfile
from pathlib import Path

import pytest

from amp_zoo.cli.former_defaults import with_former_defaults
from amp_zoo.cli.main import main
from amp_zoo.runs.folder import RunFolder
from tests.helpers import job, read_summary, refusal, run
from tests.stored.make_archives import RUNS, task_of

COMMON = ("device=cpu", "precision.initial_scale=64", "data.val_samples=4")


def unpack(task, only_config=False):
    """Return a stored run's folder, and the command that made it."""
    name = f"{task}-amp-seed0"
    with tarfile.open(Path(__file__).parents[1] / "stored/0.2.0" / f"{name}.tar.xz") as archive:
        archive.extractall("root", [archive.next()] if only_config else None, filter="data")
    return RunFolder(Path("root", name)), [f"task={task_of(task)}", *RUNS[task][1:], *COMMON]


@pytest.mark.parametrize("task", RUNS)
def test_each_task_has_its_stored_config_again(task):
    folder, command = unpack(task, only_config=True)
    assert not folder.holds(job(*command).config)
    assert folder.holds(with_former_defaults(job(*command), [folder.read_config()]).config)


@pytest.mark.parametrize(("data", "jitter"), [([], 0.4), (["data=images", "data.root=."], 0.0)])
def test_the_vgg_autoencoder_has_its_former_recipe_again(data, jitter):
    command = ["experiment=vgg_autoencoder", *data]
    former = ["task.loss.resize=224", "task.freeze_statistics_from=0.1", "data.crop=[224,224]"]
    former += [f"data.colour_jitter={jitter}", "trainer.batch_size=1", "trainer.eval_every=400"]
    wanted = job(*command, *former, "task.model.decoder=[32,32,32,32,16]").config.to_dict()
    stored = {key: x for key, x in wanted.items() if key != "predict"}
    assert with_former_defaults(job(*command), [stored]).config.to_dict() == wanted


def test_camvid_dinov2_has_its_former_recipe_again():
    command = ["experiment=camvid_dinov2", "data.root=."]
    former = ["task.stages=[warmup,soft_labels,prototypes,stage1]", "task.stage1.share=1"]
    former += [f"task.distil.{x}" for x in ("share=0.1", "lr_factor=0.2", "statistics=target")]
    wanted = job(*command, *former).config.to_dict()
    stored = {key: x for key, x in wanted.items() if key != "predict"}
    assert with_former_defaults(job(*command), [stored]).config.to_dict() == wanted


def test_an_unfinished_run_goes_on_unless_a_typed_key_differs(capsys):
    folder, command = unpack("optic_flow")
    wanted = folder.read_summary()["weights_sha256"]
    folder.summary_file.unlink()
    command.append(f"output_dir={folder.path}")
    assert "eval_every is 350" in refusal(capsys, *command, "trainer.eval_every=null")
    summary = run(*command, folder=folder.path)
    assert (summary["weights_sha256"], summary["config_changes"]) == (wanted, [])


def test_a_sweep_keeps_them_for_the_jobs_that_have_not_begun():
    folder, command = unpack("optic_flow")
    before = folder.read_summary()
    assert main(["-m", *command, "precision=amp,fp32", "output_dir=root"]) == 0
    assert read_summary(folder.path) == before
    assert (
        RunFolder(Path("root/optic_flow-fp32-seed0")).read_config()["trainer"]["eval_every"] == 350
    )
