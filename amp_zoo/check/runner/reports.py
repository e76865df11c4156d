"""Make one report of those that the script's processes have sent."""

import dataclasses
from typing import NamedTuple

from amp_zoo.check.report import Report


class Rank(NamedTuple):
    """A watched process. Each call of `torch.multiprocessing.spawn` makes a group."""

    group: str
    number: int
    size: int


MAIN = Rank("", 0, 1)  # the script's own process


class Reports:
    """The latest report of each watched process: the script's own, and the ranks it spawns."""

    def __init__(self) -> None:
        self._latest: dict[Rank, Report] = {}
        self._final: set[Rank] = set()

    def add(self, rank: Rank, report: Report, is_final: bool) -> None:
        self._latest[rank] = report
        if is_final:
            self._final.add(rank)

    @property
    def has_trained(self) -> bool:
        return any(x.steps for x in self._latest.values())

    @property
    def has_ended_early(self) -> bool:
        """Whether a process has been stopped or has failed, so that the others will not finish."""
        return any(map(self._ended_early, self._final))

    @property
    def is_over(self) -> bool:
        """Whether the script must be ended now: it waits for that, or must not go on."""
        ended = [x for x in self._final if self._ended_early(x)]
        return any(
            all((group, i, count) in self._final for i in range(count))
            for group, _, count in ended
            if group or self._latest[MAIN].stopped  # after an error it exits as Python would
        )

    def _ended_early(self, rank: Rank) -> bool:
        return bool(self._latest[rank].stopped or self._latest[rank].ended_by_error)

    def combined(self, how_it_ended: str) -> Report:
        """Return the report for the whole script.

        Args:
            how_it_ended: The reason to give if the script's process sent no final report.
        """
        groups = []
        for group, count in dict.fromkeys((x.group, x.size) for x in self._latest if x != MAIN):
            ranks = {
                x.number: self._report_of(x, how_it_ended) for x in self._latest if x.group == group
            }
            if any(x.steps or x.findings or x.ended_by_error for x in ranks.values()):
                groups.append(merged(ranks, count))
        main = self._report_of(MAIN, how_it_ended)
        was_cut_short = MAIN not in self._final and not self.is_over
        has_failed = MAIN in self._final and main.ended_by_error
        if main.steps or main.findings or not groups:
            return _joined([main, *groups])
        report = _joined(groups)
        if was_cut_short or has_failed:
            report = report.with_gap(main.reason or how_it_ended)
            return dataclasses.replace(report, ended_by_error=True)
        return report

    def _report_of(self, rank: Rank, how_it_ended: str) -> Report:
        report = self._latest.get(rank, Report(status="not_checked"))
        if rank in self._final:
            return report
        return dataclasses.replace(report.with_gap(how_it_ended), ended_by_error=True)


def merged(reports: dict[int, Report], count: int) -> Report:
    """Add to the first rank's report what only the others saw."""
    first, *others = sorted(reports)
    labelled = [reports[first]]
    for rank in others:
        findings = [
            dataclasses.replace(x, detail=f"On rank {rank}: {x.detail}")
            for x in reports[rank].findings
        ]
        labelled.append(dataclasses.replace(reports[rank], findings=findings))
    report = _joined(labelled)
    if len(reports) < count:
        return report.with_gap(f"only {len(reports)} of {count} ranks have reported.")
    return report


def _joined(reports: list[Report]) -> Report:
    """Return the first report with the findings and the gaps of all."""
    findings = list(reports[0].findings)
    for report in reports[1:]:
        known = [(x.kind, x.location, x.module) for x in findings]
        findings += [x for x in report.findings if (x.kind, x.location, x.module) not in known]
    reasons = [x.reason for x in reports if x.reason]
    gaps = [y for x in reports for y in x.not_checked]
    is_complete = all(x.status != "not_checked" for x in reports)
    return dataclasses.replace(
        reports[0],
        status="faulty" if findings else "healthy" if is_complete else "not_checked",
        findings=findings,
        reason=None if findings else next(iter(reasons), None),
        not_checked=list(dict.fromkeys(gaps + reasons * bool(findings))),
        keep_fp32=list(dict.fromkeys(y for x in reports for y in x.keep_fp32)),
        fixed=any(x.fixed for x in reports),
        ended_by_error=any(x.ended_by_error for x in reports),
    )
