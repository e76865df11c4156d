#!/usr/bin/env python3
"""Measure our step and our loading against a plain loop and others."""

# Each module of benchmarks/ gives its method. Beside the run's settings, the JSON has:
#   seconds            by task and contender, the quartiles of a step's time
#   ratios             by name (see measures.RATIOS) and task, the median; ratio_spreads, quartiles
#   activation_bytes   by task and precision, what is saved for backward
#   compile_seconds    by task, the time of the first compiled step
#   counts             by task and contender, a step's launches, host waits and graph calls
#   loading, watch     by recipe or model, the costs that their modules return

import argparse
import json
import platform
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # a checkout needs no install

import torch

from amp_zoo.cli.allocator import keep_freed_memory
from amp_zoo.errors import UserError
from amp_zoo.precision.devices import find_device
from amp_zoo.runs.terminal import printing_log
from benchmarks import counts, flow_peers, loading, measures, stand_in, watching
from benchmarks.timing import Times, spread
from benchmarks.workloads import DEFAULT_SIZE, FULL_SIZE, Workload

Results = dict[str, Any]


def measure_time(name: str, options: argparse.Namespace, results: Results) -> None:
    workload = _workload_to_time(name, options)
    _record(name, measures.step_times(workload, options.rounds), results)
    if options.device == "cpu":
        warm_up, rounds = (0, 1) if options.quick else (1, 3)
        _record(name, measures.cpu_autocast_times(workload, warm_up, rounds), results)


def measure_compiled(name: str, options: argparse.Namespace, results: Results) -> None:
    times, seconds = measures.compiled_times(_workload_to_time(name, options), options.rounds)
    _record(name, times, results)
    results["compile_seconds"][name] = seconds
    print(f"  {'compiling':<22}{seconds:.0f} s", flush=True)


def measure_memory(name: str, options: argparse.Namespace, results: Results) -> None:
    # At full size, the ratio does not depend on the batch size.
    sizes = DEFAULT_SIZE[name] if options.quick else [*FULL_SIZE[name], "trainer.batch_size=1"]
    workload = Workload.build(name, sizes, options.device)
    saved = {precision: measures.saved_bytes(workload, precision) for precision in ("fp32", "amp")}
    results["activation_bytes"][name] = saved
    results["ratios"]["activation_memory"][name] = saved["amp"] / saved["fp32"]
    print(f"  {'activation_memory':<22}{saved['amp'] / saved['fp32']:.3f}", flush=True)


def measure_counts(name: str, options: argparse.Namespace, results: Results) -> None:
    sizes = (FULL_SIZE if options.full_size else DEFAULT_SIZE)[name]
    workload = Workload.build(name, sizes, "cuda", batch_count=counts.WARM_UP + 1)
    results["counts"][name] = counts.step_counts(workload)
    for contender, own in results["counts"][name].items():
        line = "{launches:>6} launches{waits:>5} waits{graph_calls:>5} graph calls".format(**own)
        if own.get("recompilations"):
            line += f", and {own['recompilations']} steps were compiled again"
        print(f"  {contender:<10}{line}", flush=True)


def measure_loading(options: argparse.Namespace, results: Results) -> None:
    def formatted(cost: dict[str, float]) -> str:
        milliseconds, mebibytes = 1000 * cost["seconds"], cost["bytes"] / 2**20
        return f"{milliseconds:>7.1f} ms{mebibytes:>7.1f} MiB for {cost['samples']}"

    results["against"] = options.against
    for name, costs in loading.loading_costs(options.tasks, options.rounds, options.against):
        results["loading"][name] = costs
        line = f"  {name:<22}{formatted(costs['ours'])}"
        if options.against:
            line += f"   {options.against}:{formatted(costs['against'])}"
            line += f"   {costs['ratio']:.2f} × a sample"
        print(line, flush=True)


def measure_watch(options: argparse.Namespace, results: Results) -> None:
    for name in watching.MODELS:
        cost = results["watch"][name] = watching.watch_cost(name, max(options.rounds // 10, 1))
        line = "{ratio:.3f} ± {standard_error:.3f} × a step of {step_seconds:.3f} s; "
        line += (
            "a measured one {measured_step:.1f} ×, with any diagnosis {with_any_diagnosis:.1f} ×"
        )
        print(f"  {name:<22}{line.format(**cost)}", flush=True)


def measure_flow(options: argparse.Namespace, results: Results) -> None:
    keep_freed_memory()
    _record("flow", flow_peers.flow_times(options.rounds), results)


def _workload_to_time(name: str, options: argparse.Namespace) -> Workload:
    is_full = options.full_size or options.device != "cpu"
    return Workload.build(name, (FULL_SIZE if is_full else DEFAULT_SIZE)[name], options.device)


def _record(name: str, times: Times, results: Results) -> None:
    for contender, seconds in sorted(times.items()):
        own = results["seconds"][name][contender] = spread(seconds)
        print(f"  {contender:<22}{_formatted(own, 1000, 1)} ms")
    for key, value in measures.ratios_in(times).items():
        results["ratio_spreads"][key][name] = value
        results["ratios"][key][name] = value["median"]
        print(f"  {key:<22}{_formatted(value, 1, 3)}", flush=True)


def _formatted(value: dict[str, float], factor: int, digits: int) -> str:
    low, median, high = (f"{factor * x:.{digits}f}" for x in value.values())
    return f"{median} ({low} to {high})"


OF_EACH_TASK = {
    "time": measure_time,
    "memory": measure_memory,
    "compiled": measure_compiled,
    "counts": measure_counts,
}
OF_NO_TASK = {"loading": measure_loading, "watch": measure_watch, "flow": measure_flow}
HEADINGS = {
    "counts": "One amp step on the stand-in, which is not a GPU. It fuses nothing, so a compiled "
    "step's launches are those from before fusing.",
    "loading": "A worker's mean CPU time for a full-size batch of synthetic files, and its size.",
    "watch": "The mean CPU time of a step under amp_zoo.watch(), with AMP emulated on one core.",
    "flow": "The CPU time of one 640×480 pair's flow, in fp32 on one thread.",
}


def measure(options: argparse.Namespace) -> Results:
    on_cpu = options.device == "cpu"
    results: Results = defaultdict(lambda: defaultdict(dict))
    results |= {
        "format": 1,
        "device": platform.machine() if on_cpu else torch.cuda.get_device_name(options.device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "amp": "emulated" if on_cpu else "native",
        "quick": options.quick,
        "full_size": options.full_size,
        "rounds": options.rounds,
    }
    print(HEADINGS.get(options.only, "Medians, with their quartiles."), flush=True)
    if options.only in OF_NO_TASK:
        OF_NO_TASK[options.only](options, results)
        return results
    keep_freed_memory()  # for all contenders alike
    for name in options.tasks:
        print(f"{name}:", flush=True)
        for part in [options.only] if options.only else ["time", "memory"]:
            OF_EACH_TASK[part](name, options, results)
    return results


def run(options: argparse.Namespace) -> int:
    if options.json and not options.json.parent.is_dir():
        raise UserError(f"--json: {options.json.parent} is not a folder.")
    if options.against and options.only != "loading":
        raise UserError("--against goes with --only loading.")
    if options.rounds is None:
        options.rounds = 12 if options.quick else 40
    if options.rounds < 1:
        raise UserError("--rounds must be at least 1.")
    if options.only == "counts" and not stand_in.is_active():
        return stand_in.run_this_command_on_it()
    device = {"counts": "cuda", "loading": "cpu", "watch": "cpu"}.get(options.only, options.device)
    options.device = str(find_device(device))
    if stand_in.is_active() and options.device != "cpu" and options.only != "counts":
        raise UserError("The stand-in has no speed to measure. Use --only counts, or --device cpu.")
    with printing_log():
        results = measure(options)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=[*OF_EACH_TASK, *OF_NO_TASK], help="by default, time and memory")
    add("--tasks", nargs="+", choices=DEFAULT_SIZE, default=list(DEFAULT_SIZE))
    add("--quick", action="store_true", help="few rounds, and memory at small sizes")
    add("--full-size", action="store_true", help="the recipes' sizes, also without a GPU")
    add("--rounds", type=int, help="timed steps or batches of each contender")
    add("--against", metavar="REV", help="a git revision whose loading is measured beside ours")
    add("--device", default="auto")
    add("--json", type=Path, metavar="FILE")
    try:
        return run(parser.parse_args())
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
