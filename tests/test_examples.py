import ast
import json
import runpy
from pathlib import Path

import pytest

from amp_zoo.cli.main import main
from tests.helpers import read_summary, refusal, run

EXAMPLES = Path(__file__).parent.parent / "examples"
OWN = ("--config-dir", str(EXAMPLES / "own_task"), "task=spirals", "device=cpu")


def test_a_task_of_your_own_gets_the_sweep_and_the_verdict():
    code = ast.parse((EXAMPLES / "own_task/spirals.py").read_text())
    statements = [x for x in ast.walk(code) if isinstance(x, ast.stmt)]
    # Comments and docstrings are free.
    assert sum(not isinstance(getattr(x, "value", None), ast.Constant) for x in statements) < 35
    assert main([*OWN, "-m", "precision=fp32,amp", "seed=0,1,2", "output_dir=sweep"]) == 0
    comparisons = json.loads(Path("sweep/comparison.json").read_text())["comparisons"]
    assert [x["verdict"] for x in comparisons] == ["equivalent"]
    assert comparisons[0]["fp32"]["score"] > 0.85


@pytest.mark.parametrize("precision", ["amp_bf16", "amp_naive", "half"])
def test_it_takes_a_step_in_the_other_precisions(precision):
    main([*OWN, f"precision={precision}", "trainer.steps=1", "output_dir=run"])
    assert read_summary("run")["steps"] == 1


def test_it_is_diagnosed_evaluated_and_resumed(capsys):
    trained = run(*OWN, "trainer.steps=20", "task.width=8")
    checkpoint = f"checkpoint={trained['folder']}"
    assert run(*OWN[:2], "mode=evaluate", checkpoint)["metrics"] == trained["metrics"]
    folder = run(*OWN[:2], "mode=diagnose", checkpoint)["folder"]
    assert json.loads((folder / "diagnosis.json").read_text())["healthy"]
    assert main([*OWN[:2], f"resume={trained['folder']}", "trainer.steps=25"]) == 0
    assert "--config-dir" in refusal(capsys, "mode=evaluate", checkpoint)
    assert "task.width" in refusal(capsys, *OWN, "task.widht=3")


def test_the_existing_loop_is_diagnosed_and_then_learns():
    names = runpy.run_path(str(EXAMPLES / "existing_loop.py"))
    assert [(x.module, x.kind) for x in names["report"].findings] == [
        ("smoothness", "nan_gradient")
    ]
    assert names["loss"].item() < 0.05 < names["signal"].square().mean() / 10
