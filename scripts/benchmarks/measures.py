"""The measurements of one task."""

import contextlib
import functools
import gc
from collections.abc import Mapping
from typing import Any

import torch

from benchmarks.contenders import Contender, Ours, Plain
from benchmarks.timing import Times, race, ratio, spread
from benchmarks.workloads import Workload

WARM_UP = 2
_WITH_PEERS = ("optic_flow", "perceptual")
# name -> the contender, and the one that it is divided by
RATIOS = {
    "engine_overhead": ("ours", "plain_tuned"),
    "lightning_overhead": ("lightning", "plain_tuned"),
    "accelerate_overhead": ("accelerate", "plain_tuned"),
    "versus_plain": ("ours", "plain"),
    "emulation_cost": ("ours_emulated", "ours"),
    "versus_cpu_autocast": ("emulated", "cpu_autocast"),
    "amp_versus_fp32": ("ours", "ours_fp32"),
}


def step_times(workload: Workload, rounds: int, with_peers: bool = True) -> Times:
    """All contenders in fp32 on a CPU, and in amp on a GPU, with ours in the other beside them."""
    amp, lightning = workload.config.device != "cpu", None
    with contextlib.ExitStack() as stack:
        ours = {
            "ours": Ours(stack, workload, "amp" if amp else "fp32"),
            "ours_fp32" if amp else "ours_emulated": Ours(
                stack, workload, "fp32" if amp else "amp"
            ),
        }
        contenders: dict[str, Contender] = {
            **ours,
            "plain": Plain(workload, amp, tuned=False),
            "plain_tuned": Plain(workload, amp, tuned=True),
        }
        if with_peers and workload.config.task["name"] in _WITH_PEERS:
            from benchmarks import peers  # slow to import, and optional

            contenders["accelerate"] = peers.Accelerate(stack, workload, amp)
            lightning = functools.partial(peers.fit_lightning, workload, amp)
        times = race(workload, contenders, WARM_UP, rounds, lightning)
    _require_applied_steps(ours)
    return times


def cpu_autocast_times(workload: Workload, warm_up: int, rounds: int) -> Times:
    """A race of its own, as without half hardware one stock step can take a minute."""
    with contextlib.ExitStack() as stack:
        contenders = {
            "emulated": Ours(stack, workload, "amp"),
            "cpu_autocast": Ours(stack, workload, "amp", backend="native"),
        }
        return race(workload, contenders, warm_up, rounds)


def saved_bytes(workload: Workload, precision: str) -> int:
    with contextlib.ExitStack() as stack:
        ours = Ours(stack, workload, precision)
        with ours.turn():
            ours.step(0, measure_memory=True)
    return ours.state.activation_bytes or 0


def throughput(workload: Workload, precision: str, rounds: int) -> dict[str, Any]:
    """Alone on the device, so that the peak is this precision's."""
    on_gpu = workload.config.device != "cpu"
    gc.collect()
    with contextlib.ExitStack() as stack:
        ours = Ours(stack, workload, precision)
        seconds = spread(race(workload, {"ours": ours}, WARM_UP * on_gpu, rounds)["ours"])
    return {
        "backend": ours.policy.backend,
        "images_per_second": workload.config.trainer.batch_size / seconds["median"],
        "step_seconds": seconds,
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "skipped_steps": ours.state.skipped_steps,
    }


def ratios_in(times: Times) -> dict[str, dict[str, float]]:
    return {name: ratio(times, *pair) for name, pair in RATIOS.items() if set(pair) <= set(times)}


def _require_applied_steps(contenders: Mapping[str, Ours]) -> None:
    for name, ours in contenders.items():
        if ours.state.skipped_steps > ours.state.steps / 4:
            raise RuntimeError(f"{name} skipped {ours.state.skipped_steps} steps, which is faster.")
