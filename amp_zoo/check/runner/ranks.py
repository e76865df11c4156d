"""Let the runners of one machine meet, as torchrun starts one for each rank."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from amp_zoo.check.report import Report
from amp_zoo.check.runner.reports import merged

_POLL = 0.05  # seconds
_SECONDS_TO_START = 60


@dataclasses.dataclass(frozen=True)
class Ranks:
    """This runner's place among those of its machine. Rank 0 reports for all.

    Attributes:
        name: The same for all of them, and for no other run.
    """

    name: str
    rank: int
    count: int

    @property
    def _folder(self) -> Path:
        return Path(tempfile.gettempdir(), f".amp_zoo_{self.name}")

    def join(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._write(f"{self.rank}.id", str(os.getpid()))

    def mark(self, is_early: bool) -> None:
        """Say that this rank has its final report, and whether it was stopped or has failed."""
        self._write(f"{self.rank}.{'early' if is_early else 'whole'}", "")

    @property
    def has_one_ended_early(self) -> bool:
        return any(self._folder.glob("*.early"))

    @property
    def have_all_ended(self) -> bool:
        marks = [*self._folder.glob("*.early"), *self._folder.glob("*.whole")]
        return len({x.stem for x in marks}) == self.count

    def hand_in(self, report: Report) -> None:
        """Leave the report for rank 0, once all processes of this rank have ended."""
        self._write(f"{self.rank}.json", json.dumps(report.to_dict()))

    def collect(self) -> Report:
        """Wait until each other runner has handed in or died, and return one report for all."""
        deadline = time.monotonic() + _SECONDS_TO_START
        while any(self._is_due(x, time.monotonic() < deadline) for x in range(self.count)):
            time.sleep(_POLL)
        paths = self._folder.glob("*.json")
        reports = {int(x.stem): Report.from_dict(json.loads(x.read_text())) for x in paths}
        shutil.rmtree(self._folder, ignore_errors=True)
        notes = [y for _, x in sorted(reports.items()) for y in x.notes]
        return dataclasses.replace(merged(reports, self.count), notes=list(dict.fromkeys(notes)))

    def _is_due(self, rank: int, may_yet_start: bool) -> bool:
        if (self._folder / f"{rank}.json").exists():
            return False
        if not (path := self._folder / f"{rank}.id").exists():
            return may_yet_start
        with contextlib.suppress(psutil.Error):
            return psutil.Process(int(path.read_text())).status() != psutil.STATUS_ZOMBIE
        return False

    def _write(self, name: str, text: str) -> None:
        partial = self._folder / f"{self.rank}.partial"
        partial.write_text(text)
        partial.replace(self._folder / name)


def torchrun_ranks() -> Ranks | None:
    """Return this runner's place under torchrun, or None if it is alone on its machine."""
    count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if count == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    launcher = psutil.Process(os.getppid())
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    name = f"{check_name(launcher)}-{attempt}"
    return Ranks(name, int(os.environ["LOCAL_RANK"]), count)


def check_name(process: psutil.Process) -> str:
    """Name a check by when and where its process started. Machines may share a home folder."""
    start = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(process.create_time()))
    return f"{start}_{os.uname().nodename.partition('.')[0]}_{process.pid}"
