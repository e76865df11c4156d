#!/usr/bin/env python3
"""Time our step against a plain loop, Lightning and Accelerate. See docs/performance.md."""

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
from amp_zoo.engine.terminal import printing_log
from amp_zoo.errors import UserError
from amp_zoo.precision.devices import find_device
from benchmarks import measures
from benchmarks.timing import Times, spread
from benchmarks.workloads import DEFAULT_SIZE, FULL_SIZE, Workload


def measure_time(name: str, device: str, rounds: int, quick: bool, results: dict[str, Any]) -> None:
    def record(times: Times) -> None:
        for contender, seconds in sorted(times.items()):
            own = results["seconds"][name][contender] = spread(seconds)
            print(f"  {contender:<22}{_formatted(own, 1000, 1)} ms")
        for key, value in measures.ratios_in(times).items():
            results["ratio_spreads"][key][name] = value
            results["ratios"][key][name] = value["median"]
            print(f"  {key:<22}{_formatted(value, 1, 3)}", flush=True)

    on_cpu = device == "cpu"
    workload = Workload.build(name, (DEFAULT_SIZE if on_cpu else FULL_SIZE)[name], device)
    record(measures.step_times(workload, rounds))
    if on_cpu:
        record(measures.cpu_autocast_times(workload, *((0, 1) if quick else (1, 3))))


def measure_memory(name: str, device: str, quick: bool, results: dict[str, Any]) -> None:
    # At full size, the ratio does not depend on the batch size.
    sizes = DEFAULT_SIZE[name] if quick else [*FULL_SIZE[name], "trainer.batch_size=1"]
    workload = Workload.build(name, sizes, device)
    saved = {precision: measures.saved_bytes(workload, precision) for precision in ("fp32", "amp")}
    results["activation_bytes"][name] = saved
    results["ratios"]["activation_memory"][name] = saved["amp"] / saved["fp32"]
    print(f"  {'activation_memory':<22}{saved['amp'] / saved['fp32']:.3f}", flush=True)


def _formatted(value: dict[str, float], factor: int, digits: int) -> str:
    low, median, high = (f"{factor * x:.{digits}f}" for x in value.values())
    return f"{median} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="few rounds, and memory at small sizes"
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--tasks", nargs="+", choices=DEFAULT_SIZE, default=list(DEFAULT_SIZE))
    parser.add_argument("--rounds", type=int, help="timed steps of each contender")
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    rounds = arguments.rounds or (12 if arguments.quick else 40)
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: {arguments.json.parent} is not a folder")
    try:
        device = str(find_device(arguments.device))
    except UserError as error:
        parser.error(str(error))

    keep_freed_memory()  # for all contenders alike
    tables = ("ratios", "ratio_spreads", "seconds", "activation_bytes")
    results: dict[str, Any] = {
        "format": 1,
        "device": platform.machine() if device == "cpu" else torch.cuda.get_device_name(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "amp": "emulated" if device == "cpu" else "native",
        "quick": arguments.quick,
        "rounds": rounds,
        **{table: defaultdict(dict) for table in tables},
    }
    with printing_log():
        for name in arguments.tasks:
            print(f"{name}: medians, with their quartiles")
            if arguments.only != "memory":
                measure_time(name, device, rounds, arguments.quick, results)
            if arguments.only != "time":
                measure_memory(name, device, arguments.quick, results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
