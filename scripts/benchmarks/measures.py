"""The measurements of one task.

Every contender gets a copy of the same task, weights and batches, and loading is not timed. A ratio
is the median, over the rounds, of two times in the same round. All share the task's tuned losses,
so those count in no ratio. Where a recipe does not clip, the plain loops skip our pass over the
gradients that detects overflow.
"""

import contextlib
import functools

from benchmarks.contenders import Contender, Ours, Plain
from benchmarks.timing import Times, race, ratio, require_applied_steps
from benchmarks.workloads import Workload

WARM_UP = 2
_WITH_PEERS = ("optic_flow", "perceptual")
# name -> the contender, and the one that it is divided by
RATIOS = {
    "engine_overhead": ("ours", "plain_tuned"),
    "lightning_overhead": ("lightning", "plain_tuned"),
    "accelerate_overhead": ("accelerate", "plain_tuned"),
    "versus_plain": ("ours", "plain"),
    "compiled_versus_plain": ("compiled", "plain"),
    "emulation_cost": ("ours_emulated", "ours"),
    "versus_cpu_autocast": ("emulated", "cpu_autocast"),
    "amp_versus_fp32": ("ours", "ours_fp32"),
    "versus_deep_flow": ("ours", "deep_flow"),
    "versus_dis": ("ours", "dis"),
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
    for contender in ours.values():
        require_applied_steps(contender.skipped_steps, contender.steps)
    return times


def compiled_times(workload: Workload, rounds: int) -> tuple[Times, float]:
    """Race our compiled step against the plain loop's. Also return the seconds of compiling.

    On a CPU both run in fp32, as emulated AMP is not compiled.
    """
    amp = workload.config.device != "cpu"
    with contextlib.ExitStack() as stack:
        ours = Ours(stack, workload, "amp" if amp else "fp32", compiled=True)
        contenders: dict[str, Contender] = {
            "compiled": ours,
            "plain": Plain(workload, amp, tuned=False),
        }
        first = race(workload, contenders, warm_up=0, rounds=1, steps_in_a_turn=1)
        ours.require_compiled()
        times = race(workload, contenders, WARM_UP, rounds)
        if recompilations := ours.require_compiled():
            raise RuntimeError(f"{recompilations} steps were compiled again.")
    require_applied_steps(ours.skipped_steps, ours.steps)
    return times, first["compiled"][0]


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
            ours.step(0)
    return ours.activation_bytes


def ratios_in(times: Times) -> dict[str, dict[str, float]]:
    return {name: ratio(times, *pair) for name, pair in RATIOS.items() if set(pair) <= set(times)}
