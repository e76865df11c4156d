"""Does a GPU do what the emulation and the diagnoser say that it will?"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision.devices import supports_bf16
from amp_zoo.precision.tensors import tensors_in
from benchmarks.contenders import Ours
from benchmarks.workloads import Workload


def emulated_against_native(workload: Workload) -> dict[str, Any]:
    """fp32's cosine is the yardstick: it is under 1 where the devices draw other random numbers."""
    on_cpu, result = workload.on("cpu"), {}
    has_bf16 = supports_bf16(torch.device(workload.config.device))
    for precision in ["fp32", "amp"] + ["amp_bf16"] * has_bf16:
        (emulated, gradient), (native, other) = (
            _one_pass(x, precision) for x in (on_cpu, workload)
        )
        result[precision] = {
            "modules": len(native),
            "other_dtypes": {
                k: [emulated.get(k), x] for k, x in native.items() if emulated.get(k) != x
            },
            "gradient_cosine": float(torch.cosine_similarity(gradient, other, dim=0)),
        }
    return result


def _one_pass(workload: Workload, precision: str) -> tuple[dict[str, list[str]], Tensor]:
    dtypes: dict[str, list[str]] = {}

    def record(name: str, module: Any, args: Any, output: Any) -> None:
        dtypes.setdefault(name, sorted({str(x.dtype) for x in tensors_in(output)}))

    with contextlib.ExitStack() as stack:
        ours = Ours(stack, workload, precision)
        for name, module in ours.task.named_modules():
            module.register_forward_hook(functools.partial(record, name))
        ours.backpropagate()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in ours.task.parameters()]
    return dtypes, torch.cat([x.flatten().cpu().double() for x in gradients])


def diagnosis(workload: Workload, precision: str) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        report = Ours(stack, workload, precision).diagnose()
    findings = [[x.module, x.kind] for x in report.findings]
    return {"healthy": report.healthy, "findings": findings, "keep_fp32": report.keep_fp32}
