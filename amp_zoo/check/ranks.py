"""Bring the reports of a script's processes together: torchrun's ranks, or `mp.spawn`'s."""

import dataclasses
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from amp_zoo.check.report import Report

_PATIENCE = 60  # seconds
_POLL = 0.05


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The processes of one machine, which meet in a folder. Rank 0 reports for all."""

    folder: Path
    rank: int
    count: int

    def hand_in(self, report: Report) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        partial = self.folder / f"{self.rank}.partial"
        partial.write_text(json.dumps(report.to_dict()))
        partial.replace(partial.with_suffix(".json"))

    def wait_for_the_others(self) -> None:
        """Stay until all have handed in, as a rank that exits may break another's collective."""
        deadline = time.monotonic() + _PATIENCE
        while self.folder.exists() and len(self.reports()) < self.count:
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL)

    def reports(self) -> dict[int, Report]:
        reports = {}
        for path in sorted(self.folder.glob("*.json")):
            try:
                reports[int(path.stem)] = Report.from_dict(json.loads(path.read_text()))
            except FileNotFoundError:  # rank 0 has collected them
                return {}
        return reports

    def collect(self) -> Report | None:
        """Return one report for all ranks that have handed one in, and remove the folder."""
        reports = self.reports()
        shutil.rmtree(self.folder, ignore_errors=True)
        return merged(reports, self.count) if reports else None


def torchrun_ranks() -> Ranks | None:
    """Return this process's place under torchrun, or None if it is alone on its machine."""
    count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if count == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    name = f"amp_zoo_check_{os.getppid()}_{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return Ranks(Path(tempfile.gettempdir()) / name, int(os.environ["LOCAL_RANK"]), count)


def merged(reports: dict[int, Report], count: int) -> Report:
    """Add to the first rank's report what only the others saw."""
    first = reports[min(reports)]
    findings, notes, keep = list(first.findings), list(first.notes), list(first.keep_fp32)
    for rank, report in sorted(reports.items()):
        known = [(x.kind, x.location, x.module) for x in findings]
        findings += [
            dataclasses.replace(x, detail=f"On rank {rank}: {x.detail}")
            for x in report.findings
            if (x.kind, x.location, x.module) not in known
        ]
        keep += [x for x in report.keep_fp32 if x not in keep]
    if len(reports) < count:
        notes.append(f"Only {len(reports)} of {count} ranks have reported.")
    # When one rank exits for a fault, the others raise in their next collective.
    reasons = [x.reason for x in reports.values() if x.reason]
    reason = (
        None if any(x.status == "faulty" for x in reports.values()) else next(iter(reasons), None)
    )
    return dataclasses.replace(
        first,
        status="not_checked" if reason else "faulty" if findings else "healthy",
        findings=findings,
        notes=notes,
        keep_fp32=keep,
        fixed=any(x.fixed for x in reports.values()),
        reason=reason,
        ended_by_error=any(x.ended_by_error for x in reports.values()),
    )
