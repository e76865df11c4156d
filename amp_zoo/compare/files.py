"""The files that a comparison and a sweep write beside the runs, and how they are known again."""

import re
from collections.abc import Mapping
from pathlib import Path

from amp_zoo.errors import UserError

REPORT = "report.html"
RESULTS = "comparison.json"
# By name, a pattern that each such file holds, in any release.
REPORT_FILES = {
    REPORT: rb'<meta name="generator" content="amp_zoo">|<title>Mixed precision against fp32',
    RESULTS: rb'"comparisons": \[',
}
HYDRA_FILES = {
    "multirun.yaml": rb"\n  runtime:\r?\n    version: ",
    "optimization_results.yaml": rb"name: optuna\r?\n",
}


def require_no_foreign_files(folder: Path, patterns: Mapping[str, bytes]) -> None:
    """Refuse a folder in which one of these files is the user's."""
    for name, pattern in patterns.items():
        path = folder / name
        content = path.read_bytes() if path.is_file() else b""  # a full disk leaves ours empty
        if content and not re.search(pattern, content):
            raise UserError(f"This would overwrite {path}. Choose another folder.")
