"""`amp_zoo.diagnose`: measure against fp32, find each cause, and check a cure."""

import contextlib
import dataclasses
import glob
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from amp_zoo.diagnosis.measure import WHOLE_GRADIENT, Reference, fatal_symptom
from amp_zoo.diagnosis.report import Finding, Report
from amp_zoo.diagnosis.search import Cause, Search
from amp_zoo.diagnosis.subject import Objective, Subject, whole_loss
from amp_zoo.diagnosis.survey import ModuleRow, survey
from amp_zoo.diagnosis.trials import USUAL_EXPONENT, Trial, Trials
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.errors import UserError, first_few
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.fp32_set import Fp32Set
from amp_zoo.precision.policy import require_dtype, supports_bf16
from amp_zoo.precision.tensors import HALF_DTYPES, model_device
from amp_zoo.precision.tf32 import tf32_allowed

_LARGE_INPUT = 100


def diagnose(
    model: nn.Module,
    loss_fn: Callable[[Any], Any],
    dtype: torch.dtype = torch.float16,
    keep_fp32: Iterable[str] = (),
) -> Report:
    """Say whether autocast to `dtype` damages the loss or gradients, where, and what cures it.

    `loss_fn(model)` returns a scalar loss, or a dict of them, for the same batch at every call. It
    is called some tens of times, and needs no autocast or `backward()` of its own. `keep_fp32` is
    the set that you already use. On a CPU, CUDA's rules are emulated.

    The model, its gradients and the global random generators are left as they were.
    """
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    device = model_device(model)
    fp32_set = Fp32Set(model, patterns, device.type)
    try:
        with emulation.switched(True) if device.type == "cpu" else contextlib.nullcontext():
            report = diagnose_objective(model, whole_loss(model, loss_fn), dtype)
    finally:
        fp32_set.remove()
    return dataclasses.replace(report, already_kept=patterns)


def diagnose_objective(model: nn.Module, objective: Objective, dtype: torch.dtype) -> Report:
    """The caller has applied its fp32 set and, on a CPU, the emulation."""
    _require_fp32_weights(model)
    require_dtype(model_device(model), dtype)
    with _neutral_state(model_device(model)):
        subject = Subject(model, objective)
        return dataclasses.replace(_report(subject, dtype), passes=subject.passes)


def _report(subject: Subject, dtype: torch.dtype) -> Report:
    reference = Reference(subject, dtype)
    emulated = subject.device.type == "cpu" and emulation.is_on
    if reference.fault:
        note = f"In fp32, {reference.fault.text}. Look at the data, the weights and the loss."
        return Report("broken_in_fp32", dtype_name(dtype), emulated, notes=[note])
    trials = Trials(reference)
    first = final = trials.examine(trials.start)
    rows, plain = survey(trials, first.setup)
    errors = {} if fatal_symptom(first.outcome) else reference.errors(first.outcome)
    causes: list[Cause] = []
    if first.symptom:
        search = Search(trials)
        causes, spared = search.causes(first)
        causes += search.hidden(causes, first, spared)
        final = search.cure(spared)
    needs_scale = trials.scales_loss and not 0 <= final.setup.exponent <= USUAL_EXPONENT
    notes = _advice(trials, causes, final, rows) + _limits(reference, final, needs_scale)
    return Report(
        "faulty" if causes else "needs_loss_scale" if needs_scale else "healthy",
        dtype_name(dtype),
        emulated,
        findings=[
            _finding(cause) for cause in sorted(causes, key=lambda x: len(x.damages[0].earlier))
        ],
        keep_fp32=list(map(glob.escape, final.setup.keep)),
        cured=final.symptom is None,
        half_flops_share=final.outcome.trace.half_share(),
        loss_scale=2.0**final.setup.exponent if trials.scales_loss and not final.symptom else None,
        gradient_error=errors.get(WHOLE_GRADIENT),
        noise_floor=min(reference.floor(WHOLE_GRADIENT), 1e9),
        loss_errors={
            k: x for (kind, k), x in errors.items() if kind == "loss" and math.isfinite(x)
        },
        loss_dtypes={name: dtype_name(x) for name, x in plain.loss_dtypes.items()},
        notes=notes,
        modules=rows,
    )


def _finding(cause: Cause) -> Finding:
    first, *others = cause.damages
    detail = first.detail
    if others:
        names = first_few([x.module or "loss_fn" for x in others])
        detail += f" With {first.module or 'that'} in fp32, the same happens in {names}."
    location, source = (str(first.line), first.line.source) if first.line else ("loss_fn", "")
    return Finding(cause.module, first.kind, first.op, location, source, detail)


def _advice(
    trials: Trials, causes: Sequence[Cause], final: Trial, rows: Sequence[ModuleRow]
) -> list[str]:
    notes, kinds = [], {cause.damages[0].kind for cause in causes}
    if any(cause.module is None for cause in causes):
        notes.append(
            "An fp32 set reaches modules only. Compute that part of loss_fn under "
            'torch.autocast("cuda", enabled=False) from .float() inputs, or move it into a module '
            "and keep that."
        )
    elif causes and final.symptom:
        notes.append(
            f"With that set, {final.symptom.text}. Look for a .half() or an autocast block in the "
            "model, which no fp32 set overrides."
        )
    layers = {call.module for call in trials.reference.outcome.trace.calls if call.flops}
    entry = next((row for row in rows if row.module in layers), None)
    if entry and (entry.input_peak or 0) > _LARGE_INPUT and kinds & {"overflow", "rounding"}:
        notes.append(
            f"The input of {entry.module or 'the model'}, the first layer, reaches "
            f"{entry.input_peak:.3g}. Centring and rescaling it to about 1 may be the better cure, "
            "and costs nothing. That was not tried."
        )
    if kinds & {"overflow", "underflow", "nan_gradient"} and _is_healthy_in_bf16(trials):
        notes.append(
            "Checked: in bf16 it is healthy with no further fp32 set. Where the GPU has bf16, "
            "precision=amp_bf16 is the simpler cure, and needs no loss scale."
        )
    return notes


def _is_healthy_in_bf16(trials: Trials) -> bool:
    if trials.dtype == torch.bfloat16 or not supports_bf16(trials.subject.device):
        return False
    other = Trials(Reference(trials.subject, torch.bfloat16))
    return other.examine(other.start).symptom is None


def _limits(reference: Reference, final: Trial, needs_scale: bool) -> list[str]:
    notes = []
    if needs_scale and not final.symptom:
        notes.append(
            f"It needs another loss scale, about {2.0**final.setup.exponent:g}. The scaler gets "
            "there in time; start it there with GradScaler's init_scale or precision.initial_scale."
        )
    if reference.is_noisy:
        unseen = reference.tolerance(WHOLE_GRADIENT)
        notes.append(
            "This model amplifies any rounding, so its layers' inputs were compared too. A fault "
            f"in backward alone that moves the gradient by under {unseen:.0%} can pass unseen. "
            "Trained weights or a larger batch lower that."
        )
    return notes


def _require_fp32_weights(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("The model has lazy parameters. Run it once before diagnosing it.")
    if half := [
        k for k, x in model.named_parameters() if x.requires_grad and x.dtype in HALF_DTYPES
    ]:
        raise UserError(
            f"Autocast needs fp32 weights, and these are half: {first_few(half, 2)}. "
            "Call model.float() first."
        )


@contextlib.contextmanager
def _neutral_state(device: torch.device) -> Iterator[None]:
    """The caller may be inside no_grad, autocast or anomaly detection, and allow TF32."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _autocast_off(device),
        torch.autograd.set_detect_anomaly(False),
        tf32_allowed(False),
    ):
        yield


@contextlib.contextmanager
def _autocast_off(device: torch.device) -> Iterator[None]:
    """Not a disabled autocast block, inside which torch would never clear its cache of weights."""
    was_on = torch.is_autocast_enabled(device.type)
    torch.set_autocast_enabled(device.type, False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device.type, was_on)
