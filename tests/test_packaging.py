import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import amp_zoo

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "precision": set(),
    "data": set(),
    "networks": set(),
    "engine": {"precision"},
    "diagnosis": {"precision"},
    "compare": {"engine"},
    "cli": {"engine", "compare", "doctor"},
}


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


@pytest.mark.parametrize("package", [*MAY_IMPORT, "tasks"])
def test_imports_point_one_way(package):
    for path in (ROOT / "amp_zoo" / package).rglob("*.py"):
        own = path.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("amp_zoo."):
                parts = node.module.split(".")
                allowed = MAY_IMPORT.get(package, {"data", "engine", "networks"}) | {
                    "broken_files",
                    "errors",
                    "settings",
                    package,
                }
                assert parts[1] in allowed, path
                assert parts[1] != "tasks" or parts[2] == own[2], path


def test_only_these_names_are_public():
    assert [getattr(amp_zoo, name).__name__ for name in amp_zoo.__all__] == amp_zoo.__all__
    assert amp_zoo.__all__ == ["Task", "Trainer", "autocast", "diagnose"]


def test_a_checkout_runs_without_being_installed(tmp_path):
    for folder in ("amp_zoo", "conf"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    (tmp_path / "conf/precision/fp32.yaml").write_text("# This very checkout.\nname: fp32\n")
    output = subprocess.check_output([sys.executable, "-m", "amp_zoo", "--help"], text=True)
    assert "This very checkout." in output
