"""A notebook is run cell by cell, or refused with the reason."""

import json
import os
from pathlib import Path

import pytest

from amp_zoo.check.runner.inside import notebook
from amp_zoo.errors import UserError
from tests.check.helpers import PRELUDE
from tests.check.runner.helpers import Check


def write(*sources, encoding="utf-8"):
    cells = [{"cell_type": "markdown", "source": ["# Title"]}]
    cells += [{"cell_type": "code", "source": x.splitlines(keepends=True)} for x in sources]
    Path("nb.ipynb").write_text(json.dumps({"cells": cells, "nbformat": 4}), encoding)
    return Path("nb.ipynb").resolve()


def test_a_finding_names_its_cell_and_line_and_an_error_still_has_its_traceback():
    clipping = "    nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
    loop = f"for _ in range(3):\n    scaler.scale(loss_of()).backward()\n{clipping}\n"
    loop += "    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()"
    check = Check(write(f"%matplotlib inline\n{PRELUDE}", f"%%time\n{loop}", "\nopen('nothing')"))
    (finding,) = check.finish()["findings"]
    assert (finding["location"], finding["source"]) == ("nb.ipynb[2]:4", clipping.strip())
    assert "nb.ipynb[3]\", line 2, in <module>\n    open('nothing')" in check.errors
    assert "amp_zoo/" not in check.errors


def test_harmless_magics_are_skipped_and_python_that_looks_like_one_is_not(monkeypatch):
    monkeypatch.setenv("SEED", "0")
    cells = (
        "!pip install torch\n%load_ext autoreload\nif True:\n    !nvidia-smi\nlen?",
        "a = (7\n% 4)\nb = '''\n%matplotlib\n'''",
        "%%markdown\nSome *words*",
        "%env SEED=5\n%time c = a + 1",
        "",
    )
    notebook.run(write(*cells, encoding="utf-8-sig"), variables := {})
    assert (variables["b"], variables["c"], os.environ["SEED"]) == ("\n%matplotlib\n", 4, "5")


@pytest.mark.parametrize(
    "cell", ["x = 1\n!python train.py", "\n%run train.py", "\nx = !ls", "\nawait f()", "\n%%bash"]
)
def test_what_needs_jupyter_is_refused(cell):
    with pytest.raises(UserError, match=r"nb\.ipynb\[2\]:2 is not plain Python.*amp_zoo\.watch"):
        notebook.compiled_cells(write("x = 1", cell))


@pytest.mark.parametrize("text", ["", "[]", '{"worksheets": []}', '{"cells": [1]}'])
def test_other_files_are_refused(text):
    Path("nb.ipynb").write_text(text)
    with pytest.raises(UserError, match="is no notebook"):
        notebook.compiled_cells(Path("nb.ipynb"))
