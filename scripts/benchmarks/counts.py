"""Count the launches, host waits and graph calls of one `amp` step, on the stand-in."""

import contextlib
import importlib
from typing import Any

from benchmarks.contenders import Ours, Plain
from benchmarks.workloads import Workload

WARM_UP = 2  # the first step compiles, and makes the optimiser's state


def step_counts(workload: Workload) -> dict[str, dict[str, Any]]:
    counts = {"plain": _count(Plain(workload, amp=True, tuned=False))}
    for name, compiled in (("ours", False), ("compiled", True)):
        with contextlib.ExitStack() as stack:
            ours = Ours(stack, workload, "amp", compiled=compiled)
            counts[name] = _count(ours)
            if compiled:
                counts[name]["recompilations"] = ours.require_compiled()
    return counts


def _count(contender: Ours | Plain) -> dict[str, Any]:
    counting = importlib.import_module("counting")  # it lies beside the stand-in
    with contender.turn():
        for number in range(WARM_UP):
            contender.step(number)
        skipped_before = contender.skipped_steps
        with counting.counted() as counts:
            contender.step(WARM_UP)
    if contender.skipped_steps > skipped_before:
        raise RuntimeError("The counted step was skipped, so it lacks the optimiser's launches.")
    return {
        "launches": counts.launches,
        "waits": counts.waits.total(),
        "graph_calls": counts.graph_calls,
        "waits_by_cause": dict(counts.waits),
    }
