"""`--python` runs the script in its own environment, and refuses one that cannot work."""

import re
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

from amp_zoo.check.runner.interpreter import other_python
from amp_zoo.errors import UserError
from tests.check.helpers import NORM, write
from tests.check.test_command import check


def empty_environment():
    venv.create("env", symlinks=True)
    return Path(sysconfig.get_path("purelib", "venv", {"base": Path("env").resolve()}))


def link_with_requirements(name, packages):
    """Put an installed package into an environment, with what it needs and nothing else."""
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return
    for top in {x.parts[0] for x in distribution.files} - {"..", "__pycache__"}:
        if not (packages / top).exists():
            (packages / top).symlink_to(distribution.locate_file(top))
    for requirement in distribution.requires or ():
        if "extra ==" not in requirement:
            link_with_requirements(re.match(r"[\w.-]+", requirement)[0], packages)


def test_a_script_is_checked_in_an_environment_that_has_only_torch():
    link_with_requirements("torch", empty_environment())
    _, marked = write(
        NORM
        + "import importlib.util\n"
        + "assert not any(map(importlib.util.find_spec, ['hydra', 'psutil', 'torchvision']))\n"
        + "step(loss_of(nn.Sequential(model[0], Norm(), model[2])))"
    )
    result, report = check("--python", "env/bin/python", "train.py")
    assert [x["location"] for x in report["findings"]] == marked, result.stderr
    assert not (report["ended_by_error"] or report["not_checked"])


@pytest.mark.parametrize(
    ("version", "words"),
    [(None, "has no torch"), ("2.8.0+cu128", "has torch 2.8.0"), ("3.0.0a0", "knows 2.9 to")],
)
def test_an_older_or_unknown_torch_gets_one_line(version, words):
    packages = empty_environment()
    if version:
        (packages / "torch").mkdir()
        (packages / "torch/__init__.py").touch()
        (packages / "torch/version.py").write_text(f"__version__ = {version!r}")
    with pytest.raises(UserError, match=words):
        other_python("env")


def test_what_is_no_python_is_refused():
    with pytest.raises(UserError, match="is no program"):
        other_python("nowhere")
    with pytest.raises(UserError, match="did not answer"):
        other_python("true")
