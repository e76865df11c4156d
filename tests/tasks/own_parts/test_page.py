"""The first section of docs/own_parts.md, from a user's network to an ONNX file."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import amp_zoo
from tests.helpers import read_summary

ROOT = Path(__file__).parents[3]
SECTION = (ROOT / "docs/own_parts.md").read_text().split("\n## ")[1]
NETWORK, USE = re.findall(r"```py\n(.*?)```", SECTION, re.DOTALL)
COMMANDS = re.findall(r"```bash\n(.*?)```", SECTION, re.DOTALL)


def test_it_needs_under_25_lines_of_code_and_only_public_names():
    assert len((NETWORK + USE).splitlines()) < 25
    assert "from amp_zoo" not in NETWORK + USE
    nodes = list(ast.walk(ast.parse(NETWORK + USE)))
    imported = [x.name for x in nodes if isinstance(x, ast.alias) and "amp_zoo" in x.name]
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    used = {x.attr for x in attributes if ast.unparse(x.value) == "amp_zoo"}
    assert imported == ["amp_zoo"] and used and used <= set(amp_zoo.__all__)
    assert {x.attr for x in attributes if x.attr.startswith("_")} == {"__init__"}


@pytest.mark.learning
def test_it_runs_as_typed():
    for extra in ("hydra_plugins.hydra_optuna_sweeper", "onnxscript", "onnxruntime"):
        pytest.importorskip(extra)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}

    def shell(command):
        done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
        print(done.stdout)
        # A search may try a rate that does not learn.
        errors = done.stderr.replace("Warning: The run ends no better", "")
        assert done.returncode == 0 and "Warning" not in errors, done.stderr
        return done.stdout

    Path("mine.py").write_text(NETWORK)
    Path("use.py").write_text(USE)
    _, search, verdict, export = map(shell, COMMANDS)

    metrics = read_summary("outputs/first")["metrics"]
    assert metrics["psnr"] > metrics["input_psnr"] + 3
    (ranking,) = json.loads(Path("outputs/search/comparison.json").read_text())["rankings"]
    assert len(ranking["entries"]) == 6 and Path(ranking["best_run"]).name in search
    assert re.search(r"perceptual amp +(equivalent|inconclusive) +3 +psnr", verdict)
    assert Path("outputs/verdict/report.html").exists()
    assert "takes any image size" in export
    assert float(shell("python use.py")) < 1e-4
