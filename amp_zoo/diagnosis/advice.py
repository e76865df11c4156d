"""The notes of a report: cures other than an fp32 set, and the limits of the verdict."""

import contextlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from amp_zoo.diagnosis.cure import Cure
from amp_zoo.diagnosis.finding import Note
from amp_zoo.diagnosis.locate import Damage
from amp_zoo.diagnosis.measure import WHOLE_GRADIENT, Reference
from amp_zoo.diagnosis.model_subject import ModelSubject
from amp_zoo.diagnosis.trials import Trials
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.diagnosis.wording import CUSTOM_BWD, CUSTOM_FWD
from amp_zoo.errors import first_few
from amp_zoo.precision.policy import supports_bf16
from amp_zoo.precision.tensors import HALF_DTYPES

_LARGE_INPUT = 100


def on_the_causes(trials: Trials, damages: Sequence[Damage], cure: Cure) -> Iterator[Note]:
    """Yield advice that fits the damages that were found."""
    subject = trials.subject
    foreign_modules = {
        subject.name_of(x.foreign_module) for x in damages if x.foreign_module and x.module is None
    }
    for name in sorted(foreign_modules):
        key = name.removeprefix("self.")
        yield Note(
            "foreign_module",
            f"{name} is a module that was not handed over, so no fp32 set can name it. Pass it to "
            f'diagnose and to amp_zoo.autocast along with the model: {{"model": model, "{key}": '
            f"{name}}}. loss_fn then gets that dict.",
        )
    if any(x.module is None and x.foreign_module is None and not x.function for x in damages):
        yield Note(
            "outside_modules",
            "An fp32 set reaches modules only. Compute that part of loss_fn under "
            'torch.autocast("cuda", enabled=False) from .float() inputs, or move it into a module '
            "and keep that.",
        )
    elif cure.trial.symptom and all(x.module is not None for x in damages):
        yield Note(
            "own_casts",
            f"With that set, {cure.trial.symptom.text}. Look for a .half() or an autocast block "
            "in the model, which no fp32 set overrides.",
        )
    for function in dict.fromkeys(x.function for x in damages if x.function):
        yield Note("custom_function", _on_a_custom_function(trials, function))
    if cure.near_limit:
        yield Note(
            "near_limit",
            f"The set also covers {first_few(cure.near_limit, 3)}, where this batch comes so near "
            "the limit that another may overflow.",
        )
    if frozen := _kept_with_half_weights(trials, cure.patterns):
        yield Note(
            "frozen_half_weights",
            f"Call .float() on {first_few(frozen)} first: a module with half weights cannot run in "
            "fp32. The set was checked that way.",
        )
    if note := _on_large_inputs(trials.reference, damages):
        yield Note("large_input", note)


def on_bf16(trials: Trials, damages: Sequence[Damage]) -> Iterator[Note]:
    """Yield the advice to use bf16, if the range is the trouble and a pass in bf16 is healthy."""
    subject = trials.subject
    is_about_range = any(x.kind in ("overflow", "underflow", "nan_gradient") for x in damages)
    if trials.dtype == torch.bfloat16 or not is_about_range or not supports_bf16(subject.device):
        return
    if not trials.budget.affords(4) or subject.is_evaluating:
        return
    trials.budget.activity = "trying bf16"
    reference = trials.reference.for_dtype(torch.bfloat16)
    reference.measure_noise()
    other = Trials(reference)
    if reference.worst_symptom(other.run(other.start).comparison) is None:
        option = "precision=amp_bf16" if subject.users_set is None else "dtype=torch.bfloat16"
        is_a_function = isinstance(subject, ModelSubject) and subject.users_set is not None
        hydra = " (precision=amp_bf16 for a task)" * is_a_function
        yield Note(
            "bf16",
            "Checked: in bf16 it is healthy with no further fp32 set. Where the GPU has bf16, "
            f"{option}{hydra} is the simpler cure, and needs no loss scale.",
        )


def on_the_reference(reference: Reference) -> Iterator[Note]:
    """Yield what the reader must know about how the fp32 pass and the half passes were run."""
    own, dtype = reference.subject.own_autocast, reference.dtype
    if own.dtype and own.sets_the_region and reference.subject.users_set is not None:
        changed = f", in {dtype_name(dtype)} instead of its {dtype_name(own.dtype)}"
        yield Note(
            "own_autocast",
            "Your code has its own autocast. It was switched off for the fp32 reference, and "
            f"decided what ran in half{changed * (own.dtype != dtype)}.",
        )
    elif own.dtype:
        yield Note(
            "own_autocast",
            "An autocast block in your code was switched off for the fp32 reference.",
        )
    if half := [x for x in reference.outcome.trace.calls if x.makes_half]:
        yield Note(
            "half_reference",
            f"The reference is not wholly fp32: {half[0].friendly_op} at {half[0].line} had to "
            "stay in half. Damage that is done there is not seen.",
        )


def on_noise(reference: Reference) -> Iterator[Note]:
    if reference.is_noisy:
        yield Note(
            "noise",
            "A limit of this test: the model amplifies rounding, so a fault that moves the "
            f"gradient by under {reference.tolerance(WHOLE_GRADIENT):.0%} can pass unseen, in "
            "forward or in backward. Each layer's input was compared too, but only with its own "
            "noise. A short training run beside one in fp32 tells more.",
        )


def on_the_loss_scale(scale: float) -> str:
    if scale < 1:
        return (
            "The gradients are too large for fp16 even without loss scaling. Rescale the loss: "
            f"divide it by {1 / scale:g} or more, as by a mean in place of a sum, or normalise "
            "the targets."
        )
    return (
        f"It needs another loss scale, about {scale:g}. The scaler gets there in time; "
        "start it there with GradScaler's init_scale or precision.initial_scale."
    )


def _on_a_custom_function(trials: Trials, function: Any) -> str:
    is_cured = False
    if trials.budget.affords(1) and isinstance(trials.subject, ModelSubject):
        trials.budget.activity = f"trying custom_bwd on {function.__name__}"
        with _backward_under_autocast(function, trials):
            is_cured = trials.run_plainly([], trials.start.exponent).fatal is None
    return (
        f"{function.__name__}.forward runs under autocast, and its backward does not. Decorate "
        f"forward with {CUSTOM_FWD} and backward with {CUSTOM_BWD}."
        + " Checked: with backward under autocast it runs, and needs no fp32 set."
        * is_cured
    )


@contextlib.contextmanager
def _backward_under_autocast(function: Any, trials: Trials) -> Iterator[None]:
    """Do to a custom Function what `custom_bwd` does, until the block ends."""
    owner = next(x for x in function.__mro__ if "backward" in vars(x))
    stock = vars(owner)["backward"]
    autocast = torch.autocast(trials.subject.device.type, trials.dtype)
    owner.backward = staticmethod(autocast(owner.backward))
    try:
        yield
    finally:
        owner.backward = stock


def _kept_with_half_weights(trials: Trials, patterns: Sequence[str]) -> list[str]:
    return [
        name or "the model"
        for name, module in trials.subject.modules.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
        and any(x.dtype in HALF_DTYPES and not x.requires_grad for x in module.parameters())
    ]


def _on_large_inputs(reference: Reference, damages: Sequence[Damage]) -> str | None:
    """Advise rescaling if the first layer gets large data. A mask or an embedding is no data."""
    calls = reference.outcome.trace.calls
    first = next((x for x in calls if x.flops or x.op == "embedding"), None)
    sample = reference.outcome.layer_inputs.get(first.module or "") if first else None
    if first is None or sample is None or not len(sample):
        return None
    peak = float(sample.abs().max())
    fits = any(x.kind == "overflow" or x.module == first.module for x in damages if x.calls)
    if not (fits and peak > _LARGE_INPUT):
        return None
    return (
        f"The input of {first.module or 'the model'}, the first layer, reaches {peak:.3g}. "
        "Centring and rescaling it to about 1 may be the better cure, and costs nothing. That was "
        "not tried."
    )
