"""Run the script under a watcher, here and in the ranks that it spawns, and send the reports.

Ranks are those of `torch.multiprocessing.spawn`. Training in other children is not watched.
"""

import contextlib
import dataclasses
import functools
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import torch.multiprocessing

from amp_zoo.check.options import limits_for
from amp_zoo.check.port import timing
from amp_zoo.check.port.rules import rules_for
from amp_zoo.check.report import Report
from amp_zoo.check.runner.inside import changes, link, script
from amp_zoo.check.runner.inside.hooks import argument, wrap
from amp_zoo.check.watcher import Watcher
from amp_zoo.probe.fake_cuda import fake_cuda
from amp_zoo.probe.steps import Limits

_SECONDS_BETWEEN_REPORTS = 0.1
_GPU_PROBE = "import torch; torch.ones(1, device='cuda').item()"

_lasting = contextlib.ExitStack()  # the patches stay for the script's threads and atexit functions


def main() -> None:
    settings = link.settings
    emulate = not _has_usable_gpu()
    if emulate and torch.cuda.device_count():
        _say("torch cannot use this machine's GPU. `python -m amp_zoo device=cuda` says why.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if emulate:
        _say("There is no GPU, so CUDA is emulated on the CPU.")
        wrap("multiprocessing.spawn:get_preparation_data", _with_fake_cuda)
    wrap("torch.multiprocessing.spawn:start_processes", functools.partial(_spawn, emulate))
    wrap("pdb:Pdb.interaction", _debug)
    run = functools.partial(
        script.run, *(settings[x] for x in ("target", "arguments", "is_module"))
    )
    if (settings["trial"] or {}).get("is_timed"):
        timing.time_steps(run, _hand_in)
    else:
        WatchedProcess(emulate).run(run)


class WatchedProcess:
    """Watches the training in this process, and keeps the runner's copy of its report fresh.

    Args:
        emulate: Whether CUDA is emulated.
        rank: For a spawned process: the name of its group, its rank, and the size of the group.
    """

    def __init__(self, emulate: bool, rank: tuple[str, int, int] | None = None) -> None:
        self._emulate, self._rank, self._process = emulate, rank, os.getpid()
        limits = Limits(self._stop, *limits_for(link.settings["steps"], is_alone=rank is None))
        self._watcher = Watcher(
            self._announce,
            link.settings["fix"],
            emulate and not _FakeCudaInChild.is_installed,
            is_thorough=True,
            limits=limits,
            on_progress=self._send_progress,
            more_rules=rules_for(link.settings["trial"], _hand_in),
        )
        self._sent_at, self._sent_news = 0.0, (False, 0)
        self._training_threads: set[int] = set()
        self._thread_error: BaseException | None = None
        self._finishing = threading.RLock()
        self._is_finished = False

    def run(self, function: Callable[[], Any]) -> None:
        wrap("os:_exit", self._exit)
        wrap("os:execv", self._exec)
        wrap("os:execve", self._exec)
        wrap("threading:excepthook", self._thread_failed)
        self._watcher.__enter__()  # and it is never left, for the same reason as `_lasting`
        error = None
        try:
            try:
                function()
            except SystemExit as raised:
                if raised.code or not self._is_own_process:
                    raise
            if self._is_own_process and sum(not x.daemon for x in threading.enumerate()) > 1:
                threading._shutdown()  # type: ignore[attr-defined]  # Python's wait for threads
        except BaseException as raised:
            if not self._is_own_process:
                raise
            error = raised
            if not isinstance(error, KeyboardInterrupt):
                script.show_error(error)
        if self._is_own_process:
            self._finish(error or self._thread_error)
        if isinstance(error, KeyboardInterrupt):
            _wait_to_be_ended()

    @property
    def _is_own_process(self) -> bool:
        """False in a fork, which has a copy of this object."""
        return os.getpid() == self._process

    def _announce(self, text: str) -> None:
        if self._rank is None or self._rank[1] == 0:
            _say(text.splitlines()[0])

    def _send(self, report: Report, is_final: bool) -> None:
        values = dataclasses.replace(report, emulated=self._emulate).to_dict()
        link.ask("report", values=values, is_final=is_final, rank=self._rank)

    def _send_progress(self) -> None:
        if self._is_finished or not self._is_own_process:
            return
        self._training_threads.add(threading.get_ident())
        report, now = self._watcher.report, time.monotonic()
        news = report.steps > 0, len(report.findings)
        if news != self._sent_news or now - self._sent_at > _SECONDS_BETWEEN_REPORTS:
            self._sent_at, self._sent_news = now, news
            changes.end_closed()
            self._send(report, is_final=False)

    def _finish(self, error: BaseException | None = None, stopped: str | None = None) -> None:
        with self._finishing:
            if self._is_finished:
                return
            self._is_finished = True
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # from here on, it is the runner's
            link.ask("finishing", rank=self._rank)
            report = self._watcher.finish(error, stopped)
            script.flush_files()
            changes.end_closed()
            self._send(report, is_final=True)

    def _stop(self, reason: str) -> NoReturn:
        self._finish(stopped=reason)
        _wait_to_be_ended()

    def _exit(self, stock: Any, status: int) -> None:
        try:
            if self._is_own_process:
                self._finish(SystemExit(status) if status else None)
        finally:
            stock(status)

    def _exec(self, stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_own_process and os.access(path, os.X_OK):  # `execvp` tries many folders
            name = os.fsdecode(path)
            link.ask("gap", reason=f"the script replaced itself with {name}, which is not watched.")
            if link.settings["steps"] != 0:  # nothing would stop that program
                self._stop("it called exec")
            self._finish()
        stock(path, *args, **kwargs)

    def _thread_failed(self, stock: Any, failure: Any) -> None:
        if failure.exc_type is SystemExit or threading.get_ident() not in self._training_threads:
            stock(failure)
            return
        self._thread_error = failure.exc_value
        script.show_error(failure.exc_value)


def _wait_to_be_ended() -> NoReturn:
    """Stand still until the runner ends this process, once all ranks have reported.

    An exception would run the script's `finally` blocks and `atexit` functions, which often save
    a last checkpoint. An exit could break a collective of another rank.
    """
    while True:
        time.sleep(1)
        link.ask("started")  # which ends this process if the runner is gone


def _hand_in(name: str, value: Any) -> None:
    link.ask("measured", name=name, value=value)


def _say(text: str) -> None:
    link.ask("say", text=text)


def _debug(stock: Any, *args: Any, **kwargs: Any) -> Any:
    link.ask("debugging")
    return stock(*args, **kwargs)


def _has_usable_gpu() -> bool:
    """Try the GPU in another process, so that the script can still set CUDA_VISIBLE_DEVICES."""
    if torch.cuda.device_count() == 0:  # this count does not start CUDA
        return False
    return subprocess.run([sys.executable, "-c", _GPU_PROBE], capture_output=True).returncode == 0


def _spawn(emulate: bool, stock: Any, fn: Any, args: Any = (), *rest: Any, **kwargs: Any) -> Any:
    """Answer `torch.multiprocessing.spawn`: its processes train, so they are the ones to check."""
    if argument(rest, kwargs, 3, "start_method") == "fork":
        return stock(fn, args, *rest, **kwargs)
    group, count = uuid.uuid4().hex, argument(rest, kwargs, 0, "nprocs") or 1
    run_rank = functools.partial(_run_spawned, emulate, group, count, fn)
    context = stock(run_rank, args, *rest, **kwargs)
    if link.ask("is_over"):  # a rank has failed, so the script must not go on
        _wait_to_be_ended()
    return context


def _run_spawned(emulate: bool, group: str, count: int, fn: Any, rank: int, *args: Any) -> None:
    WatchedProcess(emulate, (group, rank, count)).run(functools.partial(fn, rank, *args))


class _FakeCudaInChild:
    """Installs the fake CUDA where it is unpickled: in a spawned process, before the script."""

    is_installed = False

    def __reduce__(self) -> Any:
        return _install_fake_cuda, ()


def _install_fake_cuda() -> None:
    _lasting.enter_context(fake_cuda())
    wrap("multiprocessing.spawn:get_preparation_data", _with_fake_cuda)
    _FakeCudaInChild.is_installed = True


def _with_fake_cuda(stock: Any, name: str) -> dict[str, Any]:
    return stock(name) | {"amp_zoo": _FakeCudaInChild()}
