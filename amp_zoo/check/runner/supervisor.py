"""Answer the script's processes while they run, and decide when to end them."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time
import traceback
from pathlib import Path
from typing import Any

import psutil

from amp_zoo.check.options import DEFAULT_SECONDS, Options
from amp_zoo.check.port.results import Trial
from amp_zoo.check.report import Report
from amp_zoo.check.runner import output
from amp_zoo.check.runner.drafts import Draft
from amp_zoo.check.runner.files.checks import ProtectedCheck
from amp_zoo.check.runner.files.requests import answer_about_files
from amp_zoo.check.runner.inside import link
from amp_zoo.check.runner.processes import Family, start_script
from amp_zoo.check.runner.ranks import Ranks
from amp_zoo.check.runner.reports import MAIN, Rank, Reports
from amp_zoo.check.runner.server import Server
from amp_zoo.check.runner.watchdog import Watchdog

# All in seconds.
SILENCE = 400.0  # past the time limit, this long with no news is a hang; a measurement takes 180
PATIENCE = 60.0  # for the other processes, after one has been stopped or has failed
_TICK = 0.05
_BETWEEN_SEARCHES = 0.5  # for new descendants
_FOR_CTRL_C = 1.0  # in which the script would have acted on one that it got itself
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Supervisor:
    """Runs the script once.

    Attributes:
        notes: What the script's processes want the report to say.
        measured: What they have handed in for a trial of `--port`, by name.
    """

    def __init__(
        self,
        options: Options,
        scratch: Path,
        check: ProtectedCheck | None,
        ranks: Ranks | None,
        draft: Draft | None,
        trial: Trial | None,
    ) -> None:
        self._draft, self._trial = draft, trial
        self.measured: dict[str, Any] = {}
        self._options, self._scratch, self._check, self._ranks = options, scratch, check, ranks
        self._reports, self._family = Reports(), Family()
        self.notes: list[str] = []
        self._gaps: list[str] = []
        self._signal: signal.Signals | None = None
        self._interruptions: list[float] = []
        self._is_interruption_passed_on = self._is_debugging = self._is_marked = False
        self._finishing: set[int] = set()  # the processes that are making their last checks
        self._heard_at = time.monotonic()
        self._training_since: float | None = None
        self._ending_since: float | None = None

    @property
    def was_interrupted(self) -> bool:
        return bool(self._signal or self._interruptions)

    def run(self, python: list[str], watchdog: Watchdog) -> Report:
        """Run the script until it has ended or must, end all its processes, and report."""
        self._watchdog = watchdog
        # After `job & exec python ...`, or with `> >(tee log)`, we have children of the shell's.
        self._not_the_scripts = set(psutil.Process().children(recursive=True))
        # The handlers stay, so that no signal interrupts putting the files back.
        for number in (*_ENDING_SIGNALS, signal.SIGINT):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)
        settings = dataclasses.asdict(self._options) | {"json": None, "patch": None}
        settings["drafts"] = self._draft.saved_in(self._scratch) if self._draft else {}
        settings["trial"] = self._trial and dataclasses.asdict(self._trial)
        settings |= {"protects_files": bool(self._check), "working_folder": str(Path.cwd())}
        with contextlib.closing(Server(self._scratch / link.SOCKET)) as server:
            script = start_script(python, self._scratch, settings, is_quiet=bool(self._draft))
            try:
                how_it_ended = self._wait(script, server)
            except Exception as error:  # a fault of ours must not cost the report, or the files
                traceback.print_exc()
                how_it_ended = f"the check itself failed with {error!r}."
                self._gaps.append(how_it_ended)
            finally:
                if survivors := self._family.end(self._find_descendants):
                    self.notes.append(f"These processes could not be ended: {survivors}.")
                script.poll()
                self._reap_orphans(script)
        report = self._reports.combined(how_it_ended)
        for gap in self._gaps:
            if gap not in report.not_checked:
                report = report.with_gap(gap)
        return report

    def _wait(self, script: subprocess.Popen, server: Server) -> str:
        """Serve the script, and return how it ended, as a reason for a missing report."""
        self._add_process(script.pid)
        ticked_at = searched_at = time.monotonic()
        while True:
            server.serve(self._answer, _TICK)
            if (now := time.monotonic()) - ticked_at < _TICK:
                continue
            if now - ticked_at > 5:  # the job was suspended, or we were copying for it
                self._heard_at = now
            ticked_at = now
            if self._check:
                self._check.show_life()
            if now - searched_at > _BETWEEN_SEARCHES:
                searched_at = now
                self._find_descendants()
                self._reap_orphans(script)
            self._pass_on_interruption(script, now)
            if reason := self._reason_to_end(script, now):
                return reason

    def _reason_to_end(self, script: subprocess.Popen, now: float) -> str | None:
        if self._signal:
            return f"the check was ended by {self._signal.name}."
        if (code := script.poll()) is not None:
            if code >= 0:
                return f"the script's process exited with {code} before the last checks."
            self._gaps.append(f"the script's process was killed by {_signal_name(-code)}.")
            return self._gaps[-1]
        is_second = len(self._interruptions) > 1 and self._finishing
        if is_second or sum(now - x < 3 for x in self._interruptions) >= 3:
            return "the check was interrupted before its last checks."
        ranks, reports = self._ranks, self._reports
        if ranks and reports.has_ended_early and not self._is_marked:
            ranks.mark(is_early=True)
            self._is_marked = True
        # A rank that goes could break a collective in which another is making its last checks.
        if reports.is_over and (ranks is None or ranks.have_all_ended):
            return "it was stopped."
        if reports.has_ended_early or (ranks and ranks.has_one_ended_early):
            self._ending_since = self._ending_since or now
            patience = SILENCE if self._finishing else PATIENCE
            if now - max(self._ending_since, self._heard_at) > patience:
                return "a process did not end after another had been stopped or had failed."
        if self._training_since and self._options.steps is None and not self._is_debugging:
            is_late = now - self._training_since > DEFAULT_SECONDS
            if is_late and now - self._heard_at > SILENCE:
                return (
                    f"the script did not train for {SILENCE:.0f} s, and was stopped past its "
                    "time limit. With --steps there is none."
                )
        return None

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            self._interruptions.append(time.monotonic())
            self._is_interruption_passed_on = output.is_in_foreground()
        else:
            self._signal = signal.Signals(number)

    def _pass_on_interruption(self, script: subprocess.Popen, now: float) -> None:
        """Give the script a SIGINT that only the runner got, and never a second one."""
        if self._interruptions and not self._is_interruption_passed_on:
            self._is_interruption_passed_on = now - self._interruptions[-1] > _FOR_CTRL_C
            if self._is_interruption_passed_on and not self._finishing:
                script.send_signal(signal.SIGINT)

    def _answer(self, request: str, process_id: int, arguments: dict[str, Any]) -> Any:
        match request:
            case "started":
                self._add_process(arguments.get("child", process_id))
            case "shared":
                self._family.add_shared(**arguments)
                self._watchdog.tell(arguments["kind"], arguments["name"])
            case "report":
                self._take_report(process_id, **arguments)
            case "finishing":
                self._finishing.add(process_id)
                self._heard_at = time.monotonic()
            case "is_over":
                return self._reports.is_over
            case "debugging":
                self._is_debugging = True
            case "gap":
                self._gaps.append(arguments["reason"])
            case "note":
                self.notes.append(arguments["text"])
            case "measured":
                self.measured.setdefault(arguments["name"], arguments["value"])
            case "say":
                if not self._draft and (self._ranks is None or self._ranks.rank == 0):
                    output.say(arguments["text"])
            case _:
                assert self._check is not None
                return answer_about_files(self._check.protection, request, arguments)
        return None

    def _take_report(self, process_id: int, values: Any, is_final: bool, rank: Any) -> None:
        self._reports.add(Rank(*rank) if rank else MAIN, Report.from_dict(values), is_final)
        self._heard_at, self._is_debugging = time.monotonic(), False
        if is_final:
            self._finishing.discard(process_id)
        if self._training_since is None and self._reports.has_trained:
            self._training_since = self._heard_at

    def _add_process(self, process_id: int) -> None:
        if self._family.add(process_id):
            self._watchdog.tell("process", process_id)

    def _find_descendants(self) -> None:
        for child in set(psutil.Process().children()) - self._not_the_scripts:
            with contextlib.suppress(psutil.Error):
                for process in (child, *child.children(recursive=True)):
                    self._add_process(process.pid)

    def _reap_orphans(self, script: subprocess.Popen) -> None:
        """Collect the exit codes of adopted processes, which would stay as zombies."""
        for process in psutil.Process().children():
            if process.pid not in (script.pid, self._watchdog.process_id):
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(process.pid, os.WNOHANG)


def _signal_name(number: int) -> str:
    names = {x.value: x.name for x in signal.Signals}
    hint = ", as happens when memory runs out" * (number == signal.SIGKILL)
    return names.get(number, f"signal {number}") + hint
