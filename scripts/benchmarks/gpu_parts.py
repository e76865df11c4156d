"""The parts of `scripts/gpu_check`. Each returns a dict for its JSON, or raises.

    cuda_tests             runs the tests marked `cuda`
    speed/RECIPE/VARIANT   trains from random weights on synthetic files; see `end_to_end`
    peers/TASK             races the benchmark's contenders, without loading
    emulation/TASK         compares emulated with native dtypes and gradients
    diagnosis/TASK         expects no alarm, and for motionnet its known fault

The variant `plain` is PyTorch's AMP recipe with as many workers. It does not group images by shape.
"""

import dataclasses
import functools
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from amp_zoo.cli.compose import import_name
from amp_zoo.precision.devices import supports_bf16
from benchmarks import ROOT, measures, parity
from benchmarks.end_to_end import Trial
from benchmarks.recipes import NO_CACHE, RECIPES
from benchmarks.workloads import DEFAULT_SIZE, FULL_SIZE, Workload, compose

VARIANTS = {
    "fp32": ["precision=fp32"],
    "tf32": ["precision=tf32"],
    "amp": ["precision=amp"],
    "amp_bf16": ["precision=amp_bf16"],
    "plain": [],
    "compiled": ["precision=amp", "trainer.compile=true"],
    "cuda_graphs": ["precision=amp", "trainer.cuda_graphs=true"],
}
# Long enough to use up the batches that the workers loaded while the first step compiled.
WARM_UP_STEPS = 24


@dataclasses.dataclass(frozen=True)
class Setup:
    device: str
    small: bool  # a dry run
    has_speed: bool  # a real GPU, at full size


Part = Callable[[Setup], dict[str, Any]]


def all_parts() -> dict[str, Part]:
    parts: dict[str, Part] = {"cuda_tests": cuda_tests}
    for recipe in RECIPES:
        for variant in VARIANTS:
            parts[f"speed/{recipe}/{variant}"] = functools.partial(speed, recipe, variant)
    for check in (peers, emulation, diagnosis):
        for task in DEFAULT_SIZE:
            parts[f"{check.__name__}/{task}"] = functools.partial(check, task)
    return parts | {"diagnosis/motionnet": naive_motionnet}


def cuda_tests(setup: Setup) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda and not learning", "--tb=line"]
    command += ["--collect-only"] * setup.small
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    if done.returncode:
        raise RuntimeError("\n".join(lines[-60:]))
    return {"outcome": done.stdout.splitlines()[-1]}


def speed(name: str, variant: str, setup: Setup) -> dict[str, Any]:
    recipe, device = RECIPES[name], torch.device(setup.device)
    if device.type == "cpu" and variant in ("tf32", "compiled", "cuda_graphs"):
        return {"not_run": "it needs a CUDA device"}
    if variant in ("tf32", "amp_bf16") and not supports_bf16(device):
        return {"not_run": "it needs compute capability 8.0 or more"}
    with tempfile.TemporaryDirectory() as folder:
        overrides = recipe.prepare(Path(folder, "data"), setup.small)
        if recipe.has_cache:  # these few files would fit in it, and a published data set does not
            overrides.append(NO_CACHE)
        if setup.small:
            overrides += ["trainer.batch_size=2", "trainer.workers=1"]
        job = compose(overrides)
        if (
            variant == "cuda_graphs"
            and not import_name(job.task_class)(job.task_config).static_shapes
        ):
            return {"not_run": "the task's shapes are not static"}
        steps = (1, 1) if setup.small else (WARM_UP_STEPS, recipe.timed_steps)
        trial = Trial(recipe.task, overrides, setup.device, *steps)
        if variant == "plain":
            result = trial.plain()
        else:
            result = trial.ours(VARIANTS[variant], Path(folder, "run"))
    if setup.has_speed:
        return result
    return {k: x for k, x in result.items() if k in ("steps", "skipped_steps", "recompilations")}


def peers(task: str, setup: Setup) -> dict[str, Any]:
    missing = [x for x in ("lightning", "accelerate") if not importlib.util.find_spec(x)]
    workload = _workload(task, setup, full_size=not setup.small)
    times = measures.step_times(workload, 1 if setup.small else 8, with_peers=not missing)
    result = {"contenders": sorted(times), "not_installed": missing}
    return result | measures.ratios_in(times) if setup.has_speed else result


def emulation(task: str, setup: Setup) -> dict[str, Any]:
    return parity.emulated_against_native(_workload(task, setup))


def diagnosis(task: str, setup: Setup) -> dict[str, Any]:
    workload, answers = _workload(task, setup), {}
    for precision in ["amp"] + ["amp_bf16"] * supports_bf16(torch.device(setup.device)):
        answers[precision] = parity.diagnosis(workload, precision)
        if not answers[precision]["healthy"]:
            raise RuntimeError(f"An alarm in {precision}: {answers[precision]}")
    return answers


def naive_motionnet(setup: Setup) -> dict[str, Any]:
    workload = Workload.build("optic_flow", ["experiment=motionnet"], setup.device, batch_count=1)
    answer = parity.diagnosis(workload, "amp_naive")
    if ["loss.smoothness", "nan_gradient"] not in answer["findings"]:
        raise RuntimeError(f"The fault in loss.smoothness was not found: {answer}")
    return answer


def _workload(task: str, setup: Setup, full_size: bool = False) -> Workload:
    sizes = (FULL_SIZE if full_size else DEFAULT_SIZE)[task]
    return Workload.build(task, [*sizes, *["trainer.batch_size=2"] * setup.small], setup.device)
