"""The two files that a comparison writes."""

from pathlib import Path

from amp_zoo.errors import UserError

REPORT = "report.html"
RESULTS = "comparison.json"
# Near the top of each file that amp_zoo has written, in any release.
_MARKS = {
    REPORT: (b'<meta name="generator" content="amp_zoo">', b"<title>Mixed precision against fp32"),
    RESULTS: (b'"comparisons": [',),
}


def require_no_foreign_report(folder: Path) -> None:
    """Refuse a folder in which the report would overwrite a file of the user's."""
    for name, marks in _MARKS.items():
        if (path := folder / name).is_file():
            with path.open("rb") as file:
                top = file.read(1000)
            if not any(mark in top for mark in marks):
                raise UserError(f"The report would overwrite {path}. Choose another folder.")
