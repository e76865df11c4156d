"""`amp_zoo.diagnose`: find out whether half precision damages a model, where, and what cures it."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from amp_zoo.diagnosis.budget import Budget
from amp_zoo.diagnosis.investigation import Investigation, merged
from amp_zoo.diagnosis.loss_function import as_objective
from amp_zoo.diagnosis.model_subject import ModelSubject, Objective
from amp_zoo.diagnosis.report import Report
from amp_zoo.errors import UserError
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.fp32_set import match_modules
from amp_zoo.precision.policy import require_dtype
from amp_zoo.precision.tensors import model_device
from amp_zoo.precision.tf32 import tf32_allowed
from amp_zoo.precision.user_autocast import Modules, release_fp32_set, root_module
from amp_zoo.probe.objects import variables_of


def diagnose(
    model: Modules,
    loss_fn: Callable[..., Any],
    dtype: torch.dtype | None = None,
    keep_fp32: Iterable[str] = (),
    *,
    batches: Iterable[Any] | None = None,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Report:
    """Compare a model under autocast with fp32, and report each fault with its line and a cure.

    It needs no GPU: on a CPU, CUDA's autocast rules are emulated. The model, its gradients, the
    modules that `loss_fn` calls and the global random generators are left as they were. Your
    own Python objects, such as a list that `loss_fn` appends to, are not.

    In the fp32 reference your own autocast block is off, and casts such as `.half()` give fp32.
    Frozen half weights are upcast for it. Trained ones are a finding, and the rest of the report
    is then about `model.float()`. Compiled code runs eagerly. A fault that acts only through a
    sort is the likeliest to be missed.

    Args:
        model: A module, or a dict or list of them, such as a network, a criterion and a teacher.
            Findings can name, and an fp32 set can reach, only what is handed over here.
        loss_fn: `loss_fn(model)` computes the loss, on the same batch at every call. It returns a
            scalar, a dict of scalars to add up, or `(loss, extras)`, whose extras are compared
            too. It may have its own autocast block, but must not step an optimiser. It is called
            about 6 times for a healthy model, and up to about 25 times for a faulty one.
        dtype: `torch.float16` or `torch.bfloat16`. The default is that of your own autocast
            block if the trained layers run in it, or else `torch.float16`.
        keep_fp32: The fp32 set that you already use: module names or globs.
        batches: Several batches, so that the cure holds on all of them. `loss_fn` is then called
            as `loss_fn(model, batch)`.
        time_limit: Seconds after which to return what is known by then.
        progress: Whether to print a line to stderr for each pass. The default does so after the
            first few seconds.

    Example:
        >>> report = amp_zoo.diagnose(model, lambda model: F.cross_entropy(model(images), labels))
        >>> print(report)
        >>> with amp_zoo.autocast(model, keep_fp32=report.keep_fp32):
        ...     loss = F.cross_entropy(model(images), labels)
    """
    root = root_module(model)
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    match_modules(root, patterns)
    _require_diagnosable(root, dtype)
    release_fp32_set(root)
    device, budget = model_device(root), Budget(time_limit, progress)
    report: Report | None = None
    with (
        emulation.switched(True) if device.type == "cpu" else contextlib.nullcontext(),
        _neutral_state(device),
    ):
        for number, compute in enumerate(_calls(model, loss_fn, batches)):
            kept = patterns + (report.keep_fp32 if report else [])
            subject = ModelSubject(
                root, as_objective(root, compute), budget, kept, variables_of(loss_fn)
            )
            latest = Investigation(subject, dtype, evaluates=True).report()
            report = merged(report, latest, number) if report else latest
            if not latest.cured:
                break
    if report is None:
        raise UserError("batches is empty, so there is nothing to diagnose.")
    return dataclasses.replace(report, already_kept=patterns)


def diagnose_objective(model: nn.Module, objective: Objective, dtype: torch.dtype) -> Report:
    """Diagnose a step that has several parts, as the engine takes it.

    The caller has applied its fp32 set and, on a CPU, the emulation. To stop the diagnosis, the
    objective raises a `BaseException` that is no `Exception`.
    """
    _require_diagnosable(model, dtype)
    with _neutral_state(model_device(model)):
        return Investigation(
            ModelSubject(model, objective, Budget()), dtype, evaluates=False
        ).report()


def _calls(
    model: Modules, loss_fn: Callable[..., Any], batches: Iterable[Any] | None
) -> Iterable[Callable[[], Any]]:
    """Return, for each batch, a function that calls `loss_fn` with the arguments that it takes."""
    if batches is not None:
        return (functools.partial(loss_fn, model, batch) for batch in batches)
    with contextlib.suppress(ValueError):  # not every callable has a signature
        if not inspect.signature(loss_fn).parameters:
            return [loss_fn]
    return [functools.partial(loss_fn, model)]


def _require_diagnosable(model: nn.Module, dtype: torch.dtype | None) -> None:
    require_dtype(model_device(model), dtype or torch.float16)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("The model has lazy parameters. Run it once before diagnosing it.")


@contextlib.contextmanager
def _neutral_state(device: torch.device) -> Iterator[None]:
    """Make the passes independent of the caller's modes, such as no_grad, autocast or TF32."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.enter_context(tf32_allowed(False))
        # TorchScript would specialise its graph to the dtypes of whichever pass comes first.
        undo.enter_context(torch.jit.optimized_execution(False))
        # Not a disabled autocast block, inside which torch would never clear its cache of weights.
        undo.callback(
            torch.set_autocast_enabled, device.type, torch.is_autocast_enabled(device.type)
        )
        torch.set_autocast_enabled(device.type, False)
        # Only fp32 would take the fast path of attention, which gives zeros at padded positions.
        attention = torch.backends.mha
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield
