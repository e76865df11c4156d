import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import amp_zoo

ROOT = Path(__file__).parent.parent


def test_a_plain_install_has_every_module_and_config_and_runs_from_anywhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("amp_zoo", "conf"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {
        Path("amp_zoo")
        / path.relative_to(source / "amp_zoo" if "conf" not in path.parts else source)
        for path in source.rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
    subprocess.run([sys.executable, "-m", "pip", *install, site, source], check=True)
    assert {path for path in expected if not (site / path).exists()} == set()

    script = "import amp_zoo.cli.main as m; m.main(['-c', 'job']); print(m.__file__)"
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "pwc_lite" in output
    assert str(site) in output


def test_imports_respect_the_layers():
    pytest.importorskip("importlinter")
    script = (
        "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_these_names_are_public_and_each_class_or_function_is_documented():
    released = {"Task", "Trainer", "autocast", "diagnose"}
    hook_types = {"Infer", "Losses", "Part", "Predictor", "Progress", "Samples"}
    for_callbacks = {"Callback", "Evaluation", "Run", "StepResult"}
    for_own_loops = {"keep_fp32", "watch"}
    others = hook_types | for_callbacks | for_own_loops | {"UserError", "load"}
    assert set(amp_zoo.__all__) == released | others
    assert all(getattr(amp_zoo, name).__doc__ for name in amp_zoo.__all__)
    for name in released | for_own_loops | {"Callback", "Part", "Predictor", "load"}:
        assert "Example" in getattr(amp_zoo, name).__doc__, name


def test_a_checkout_runs_without_being_installed(tmp_path):
    for folder in ("amp_zoo", "conf"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    (tmp_path / "conf/precision/fp32.yaml").write_text("# This very checkout.\nname: fp32\n")
    output = subprocess.check_output([sys.executable, "-m", "amp_zoo", "--help"], text=True)
    assert "This very checkout." in output
