"""Run a script under a watcher, in this process and in those that it starts, and report."""

import contextlib
import dataclasses
import functools
import json
import multiprocessing.spawn
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch.multiprocessing

from amp_zoo.check import script
from amp_zoo.check.options import Options
from amp_zoo.check.ranks import Ranks, merged, torchrun_ranks
from amp_zoo.check.report import Report
from amp_zoo.check.watcher import Watcher
from amp_zoo.probe.fake_cuda import fake_cuda
from amp_zoo.probe.patching import wrapped
from amp_zoo.probe.steps import Limits

_SPAWN = sys.modules[torch.multiprocessing.spawn.__module__]
_lasting = contextlib.ExitStack()  # the patches stay for the script's threads and atexit functions
_spawned_reports: list[Report] = []


def check(options: Options) -> int:
    """Check the script, print the report, and return the exit code."""
    ranks = torchrun_ranks()
    _lasting.enter_context(wrapped(_SPAWN, "start_processes", functools.partial(_spawn, options)))
    if options.emulate:
        data = wrapped(multiprocessing.spawn, "get_preparation_data", _with_fake_cuda)
        _lasting.enter_context(data)
    run = functools.partial(script.run, options.target, options.arguments, options.is_module)
    return _watch(run, options, ranks, functools.partial(_conclude, options, ranks))


def _watch(
    run: Callable[[], Any], options: Options, ranks: Ranks | None, conclude: Callable[[Report], int]
) -> int:
    """Call `run` under a watcher, and then `conclude`. At a limit, that ends the process."""

    def stop(reason: str) -> NoReturn:
        script.end_process(conclude(watcher.finish(stopped=reason)))

    def announce(text: str) -> None:
        if ranks is None or ranks.rank == 0:
            say(text.splitlines()[0])

    limits = Limits(stop, *options.limits(is_alone=ranks is None))
    emulate = options.emulate and not _FakeCudaInChild.is_installed
    watcher = Watcher(announce, options.fix, emulate, is_thorough=True, limits=limits)
    watcher.__enter__()  # and it is never left, for the same reason as `_lasting`
    error = None
    try:
        run()
    except BaseException as raised:
        error = raised
    report = watcher.finish(error)
    # An error that a finding explains is quoted there. What the script says as it exits is not.
    is_unexplained = report.ended_by_error and report.status == "not_checked"
    if error is not None and (is_unexplained or isinstance(error, SystemExit)):
        script.show_error(error)
    return conclude(report)


def _conclude(options: Options, ranks: Ranks | None, report: Report) -> int:
    """Print the report and write its file, once for all ranks. Return the exit code."""
    if _spawned_reports and not (report.steps or report.ended_by_error):
        report = merged(dict(enumerate(_spawned_reports)), 0)
    if ranks:
        ranks.hand_in(report)
        if ranks.rank > 0:
            if report.stopped:
                ranks.wait_for_the_others()
            return 0  # on any other code, torchrun would kill rank 0 before it has reported
        ranks.wait_for_the_others()
        report = ranks.collect() or report
    report = dataclasses.replace(report, emulated=options.emulate)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    _write(1, f"\n{report}\n")
    if options.json and (ranks is None or int(os.environ.get("RANK", 0)) == 0):
        try:
            options.json.write_text(json.dumps(report.to_dict(), indent=2) + "\n")
        except OSError as error:
            say(f"{options.json} could not be written: {error.strerror}.")
            return 2
    return report.exit_code


def say(text: str) -> None:
    _write(2, f"amp_zoo.check: {text}\n")


def _write(descriptor: int, text: str) -> None:
    """Write past `sys.stdout`, which the script may have replaced or closed."""
    encoding = getattr(sys.__stdout__, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as file:
        file.write(text.encode(encoding, "replace"))


def _spawn(options: Options, stock: Any, fn: Any, args: Any = (), *rest: Any, **kwargs: Any) -> Any:
    """Answer `torch.multiprocessing.spawn`: its processes train, so they are the ones to check."""
    count = rest[0] if rest else kwargs.get("nprocs", 1)
    is_joined = rest[1] if len(rest) > 1 else kwargs.get("join", True)
    is_forked = (rest[3] if len(rest) > 3 else kwargs.get("start_method", "spawn")) == "fork"
    if is_forked or not is_joined:
        return stock(fn, args, *rest, **kwargs)
    ranks = Ranks(Path(tempfile.mkdtemp(prefix="amp_zoo_check_")), 0, count)
    try:
        stock(functools.partial(_run_spawned, options, ranks, fn), args, *rest, **kwargs)
    finally:
        report = ranks.collect()
    if report and (report.stopped or report.ended_by_error):  # so the script must not go on
        script.end_process(_conclude(options, None, report))
    _spawned_reports.extend([report] if report and report.steps else [])
    return None


def _run_spawned(options: Options, ranks: Ranks, fn: Any, rank: int, *args: Any) -> None:
    own = dataclasses.replace(ranks, rank=rank)

    def conclude(report: Report) -> int:
        own.hand_in(report)
        if report.stopped:
            own.wait_for_the_others()
        return 0

    _watch(functools.partial(fn, rank, *args), options, own, conclude)


class _FakeCudaInChild:
    """Installs the fake CUDA where it is unpickled: in a spawned process, before the script."""

    is_installed = False

    def __reduce__(self) -> Any:
        return _install_fake_cuda, ()


def _install_fake_cuda() -> None:
    _lasting.enter_context(fake_cuda())
    _lasting.enter_context(wrapped(multiprocessing.spawn, "get_preparation_data", _with_fake_cuda))
    _FakeCudaInChild.is_installed = True


def _with_fake_cuda(stock: Any, name: str) -> dict[str, Any]:
    return stock(name) | {"amp_zoo": _FakeCudaInChild()}
