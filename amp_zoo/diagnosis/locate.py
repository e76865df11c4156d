"""Find the op that causes a symptom.

An overflow whose infinities reach the loss is read off the pass itself. For all else, run the pass
in half up to some site, and widened from there on. The symptom appears as soon as the site that
does the damage is among the half ones, so a bisection finds it. Modules upstream, whose fp32 would
merely hide the fault, are harmless in such a pass, and so are the ops that suffer later.
"""

import bisect
import dataclasses
import inspect
import itertools
import linecache
import re
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis import suspects, values
from amp_zoo.diagnosis.measure import Symptom
from amp_zoo.diagnosis.trace import MeasurementError
from amp_zoo.diagnosis.trials import Trial, Trials
from amp_zoo.probe.calls import Call, Site, is_inside
from amp_zoo.probe.frames import Line, calling_lines, error_text, traceback_frames

_ABOUT_DTYPES = re.compile(r"Half|BFloat16|float16|fp16|dtype|scalar type|unsafe to autocast")
# The half kernels that CUDA has and the emulation lacks, by the tables of torch's own op tests.
_MISSING_ON_CPU_ALONE = re.compile(
    r'"(rrelu|polygamma|round|sampled_addmm|multi(label)?_margin|upsample|(ps_)?roi_|deform)\w*" '
    r"not implemented for"
)
_MOST_VALUES = 1 << 23  # that are kept to describe a site's results
_MANY_CALLS = 8


@dataclasses.dataclass(frozen=True)
class Damage:
    """One site at which half precision does harm."""

    module: str | None
    kind: str
    op: str
    line: Line | None
    caller: Line | None  # the user's line, if `line` is in a library
    cause: str  # a sentence on what the op does
    effect: str  # a sentence on the symptom
    earlier: Sequence[Call]  # the forward calls up to the damage
    calls: Sequence[Call] = ()  # those that round; none if no rounding is to blame
    foreign_module: nn.Module | None = None  # as in `Call`
    function: Any = None  # the custom Function whose backward raised
    is_certain: bool = False  # its infinities were followed to the symptom, so no test is needed

    @property
    def accumulates(self) -> bool:
        """Whether it is the rounding of a running sum, or the like."""
        return self.kind == "rounding" and _feeds_itself(self.calls)

    @property
    def in_backward(self) -> bool:
        return bool(self.calls) and self.calls[0].in_backward


def locate(trials: Trials, trial: Trial) -> Damage:
    """Return the first damage that causes the symptom of `trial`."""
    symptom = trial.symptom
    assert symptom is not None and trial.ranges is not None
    if symptom.kind == "lost":
        return _in_python(trials, trial)
    if symptom.raised and _ABOUT_DTYPES.search(str(symptom.raised)):
        return _raised(trials, trial)
    if (call := _visible_overflow(trial)) is not None:
        damage = _damage(trials, trial, [call], "overflow", trial.ranges.overflows[call])
        return dataclasses.replace(damage, is_certain=True)

    by_site: dict[Site, list[Call]] = defaultdict(list)
    for call in trial.outcome.trace.calls:
        if call.makes_half and call.module not in trial.setup.widened:
            by_site[call.site].append(call)
    sites = list(by_site)
    index, exact = _bisect(trials, trial, sites)
    if index is None:
        return _raised(trials, trial) if symptom.kind == "exception" else _in_python(trials, trial)
    kind, what = _what_it_does(trials, trial, sites[: index + 1], exact)
    return _damage(trials, trial, by_site[sites[index]], kind, what)


def require_kernel(trials: Trials, trial: Trial) -> None:
    """Raise if the trial failed only because it ran on a CPU."""
    if (error := trial.outcome.error) and is_missing_on_cpu_alone(error, trials.subject.device):
        text = error_text(error)
        raise MeasurementError(f"the CPU lacks a half kernel that a GPU may have ({text})")


def is_missing_on_cpu_alone(error: BaseException, device: torch.device) -> bool:
    return device.type == "cpu" and _MISSING_ON_CPU_ALONE.search(str(error)) is not None


def _visible_overflow(trial: Trial) -> Call | None:
    """Return the overflow in forward that the symptom's infinities come from, if there is one."""
    assert trial.ranges is not None and trial.symptom is not None
    origins = trial.ranges.origins_of(trial.symptom.maker)
    if origins is None or any(call.in_backward for call in origins.overflows):
        return None
    # Of two that meet, as in a mask of -1e9 and the scores, the first may be harmless.
    is_one_place = len({call.module for call in origins.overflows}) == 1
    return min(origins.overflows, key=lambda call: call.index) if is_one_place else None


def _bisect(trials: Trials, trial: Trial, sites: list[Site]) -> tuple[int | None, Tensor]:
    """Return the position of the first site that brings the symptom, and its results in fp32.

    The position is None if the symptom shows with every op widened.
    """
    symptom = trial.symptom
    assert symptom is not None
    # The symptom is absent with `low` sites in half, and present with `high`. -1 is not yet known.
    low, high, exact = -1, len(sites), torch.zeros(1)

    def probe(count: int) -> None:
        nonlocal low, high, exact
        results: list[Tensor] = []
        room = _MOST_VALUES

        def watch(call: Call, inputs: list[Tensor], wide: Tensor) -> Tensor:
            nonlocal room
            if room > 0 and call.site == sites[count]:
                results.append(wide.flatten().clone())
                room -= wide.numel()
            return wide

        takes_samples = count == 0 and trials.exact_samples is None
        result = trials.run(trial.setup, set(sites[:count]), None, takes_samples, watch=watch)
        if result.ranges is not None and not result.is_fatal:
            trials.exact_samples = result.ranges.samples
        if result.shows(symptom):
            high = count
        else:
            low, exact = count, torch.cat(results) if results else torch.zeros(1)

    suspicion = suspects.from_infinities(trial) or suspects.from_underflow(trial, trials.dtype)
    if not suspicion and sites and not symptom.is_fatal:
        if trials.exact_samples is None:
            probe(0)
        suspicion = suspects.from_amplification(trial, trials.exact_samples or {})
    # `below[k]` is the probability that the culprit is among the first k sites.
    below = [0.0, *itertools.accumulate(suspects.probabilities(sites, suspicion))]
    while high - low > 1:
        middle = (below[max(low, 0)] + below[high]) / 2
        probe(min(range(low + 1, high), key=lambda count: abs(below[count] - middle)))
    return None if low < 0 else low, exact


def _what_it_does(
    trials: Trials, trial: Trial, sites: list[Site], exact: Tensor
) -> tuple[str, str]:
    """Return the kind of damage at the last site, and a phrase that follows the op's name.

    Run it with half's precision but fp32's range. If that is harmless, the range is to blame.
    """
    assert trial.symptom is not None

    def round_only(call: Call, inputs: list[Tensor], wide: Tensor) -> Tensor:
        return values.rounded_in_any_range(wide, trials.dtype) if call.site == sites[-1] else wide

    if out_of_range := values.describe_range(exact, trials.dtype):
        in_any_range = trials.run(trial.setup, set(sites[:-1]), watch=round_only)
        if not in_any_range.shows(trial.symptom):
            return out_of_range
    return "rounding", values.describe_rounding(exact, trials.dtype)


def _damage(trials: Trials, trial: Trial, calls: list[Call], kind: str, what: str) -> Damage:
    """Put into words what the `calls` of one site do."""
    symptom, all_calls = trial.symptom, trial.outcome.trace.calls
    assert symptom is not None
    call = place = calls[0]
    if call.in_backward and call.is_cast:  # a gradient is half because the tensor it belongs to is
        later = (x for x in all_calls[call.index :] if x.makes_half and not x.is_cast)
        place = next((x for x in later if x.module not in trial.setup.widened), call)
    forward = place.origin or place
    op, when = _op_name(forward, all_calls), "In backward, " if call.in_backward else ""
    if call.in_backward and trials.scales_loss:
        when = f"In backward, at a loss scale of {2.0**trial.setup.exponent:g}, "
    cast = f"{'the' if when else 'The'} cast" + f" for {op}" * (op != "to")
    subject = cast if call.is_cast else call.friendly_op
    cause = f"{when}{subject} {what}."
    if kind == "rounding" and _feeds_itself(calls):
        cause += f" It runs {len(calls)} times on its own result, so the errors add up."
    if symptom.kind == "gradient_not_finite" and (kind != "overflow" or call.in_backward):
        kind = "nan_gradient"
    earlier = [x for x in all_calls[: forward.index + 1] if not x.in_backward]
    effect = _effect(trials, symptom)
    where = place.line, place.caller
    return Damage(
        place.module, kind, op, *where, cause, effect, earlier, calls, place.foreign_module
    )


def _feeds_itself(calls: Sequence[Call]) -> bool:
    """Return whether many calls in a row each take an earlier one's result, as a sum does."""
    own = set(calls)
    chained = sum(not own.isdisjoint(call.makers()) for call in calls)
    return chained >= max(_MANY_CALLS, 0.9 * len(calls))


def _effect(trials: Trials, symptom: Symptom) -> str:
    if symptom.kind == "exception":
        return f"So the pass stops with {symptom.text}."
    at_any_scale = symptom.kind == "gradient_not_finite" and trials.scales_loss
    return f"So {symptom.text}{', at any loss scale' * at_any_scale}."


def _op_name(call: Call, calls: Sequence[Call]) -> str:
    """Return the op's name. Autocast's casts go by the name of the op that they are for."""
    if call.is_cast:
        for later in calls[call.index :]:
            if (later.module, later.line) != (call.module, call.line):
                break
            if later.flops:
                return later.friendly_op
    return call.friendly_op


def _raised(trials: Trials, trial: Trial) -> Damage:
    """Describe an exception that half tensors cause, whatever their values are."""
    error, trace = trial.outcome.error, trial.outcome.trace
    assert error is not None and trial.symptom is not None
    text = trial.symptom.text
    require_kernel(trials, trial)
    if call := trace.raised:
        forward = call.origin or call
        op, earlier = _op_name(forward, trace.calls), trace.calls[: forward.index]
        is_users_function = call.function and not call.function.__module__.startswith("torch.")
        module, function = call.module, None
        if is_users_function:
            module, function, op = call.applied_in, call.function, call.friendly_op
        where = call.line, call.caller
        damage = Damage(module, "dtype_error", op, *where, text, "", earlier)
        return dataclasses.replace(damage, foreign_module=call.foreign_module, function=function)
    frames = traceback_frames(error)
    names = {id(module): name for name, module in trials.subject.modules.items()}
    selves = [x for frame, _ in frames if isinstance(x := frame.f_locals.get("self"), nn.Module)]
    module = next((names[id(x)] for x in selves if id(x) in names), None)
    line, caller = calling_lines((frame.f_code, offset) for frame, offset in frames)
    if module is None and trace.calls and (last := trace.calls[-1]).in_backward:
        module, line, caller = last.module, last.line, last.caller
    banned = re.search(r"aten::(\w+)", str(error))
    op = banned[1] if banned else _called_last(error)
    foreign_module = selves[-1] if selves and module is None else None
    return Damage(
        module, "dtype_error", op, line, caller, text, "", trace.calls, (), foreign_module
    )


def _called_last(error: Exception) -> str:
    """Return the function in the expression that raised, or else the one that it stands in."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((x for x in reversed(frames) if x.name != "kernel"), frames[-1])  # not emulation
    expression = linecache.getline(frame.filename, frame.lineno or 0)[frame.colno : frame.end_colno]
    called = re.search(r"(\w+)\([^()]*\)$", expression)
    return called[1] if called else frame.name


def _in_python(trials: Trials, trial: Trial) -> Damage:
    """Describe a fault with no rounding to blame: code that acts on the dtype, as by `finfo`."""
    symptom, trace = trial.symptom, trial.outcome.trace
    assert symptom is not None
    module = _module_that_acts_on_dtype(trials, trial)
    own = [x for x in trace.calls if x.module == module and not x.in_backward]
    gradient_norm = trial.comparison.gradient_norms.get(symptom.quantity[1])
    if symptom.kind == "lost" or (symptom.quantity[0] == "parameter" and gradient_norm == 0):
        kind, call = "lost_gradient", next((x for x in own if x.detaches), None)
        cause = "A cast made without gradients is reused." if call else "The graph is cut in half."
    else:
        kind, call = _first_not_finite(trials, trial, module)
        cause = "The code depends on the dtype, as through finfo or a constant made in half."
    line = call.line if call else _definition(trials.subject.modules, module)
    earlier = trace.calls[: own[-1].index] if own else trace.calls
    op, caller = (_op_name(call, trace.calls), call.caller) if call else ("forward", None)
    damage = Damage(module, kind, op, line, caller, cause, _effect(trials, symptom), earlier)
    return dataclasses.replace(damage, foreign_module=call.foreign_module if call else None)


def _module_that_acts_on_dtype(trials: Trials, trial: Trial) -> str | None:
    """Return the first module whose fp32 helps, even if its outputs are then cast back to half."""
    assert trial.symptom is not None
    symptom, dtypes = trial.symptom, trial.outcome.trace.output_dtypes

    def helps(names: Sequence[str]) -> bool:
        recast = tuple((name, tuple(dtypes[name])) for name in names)
        setup = trial.setup.with_(keep=(*trial.setup.keep, *names), recast=recast)
        return not trials.run(setup, half_sites=()).shows(symptom)

    order = list(dtypes)
    first = bisect.bisect_left(range(len(order)), True, key=lambda k: helps(order[: k + 1]))
    around = (name for name in order[first:] if is_inside(order[first], name))
    return next((name for name in around if helps([name])), None)


def _first_not_finite(trials: Trials, trial: Trial, module: str | None) -> tuple[str, Call | None]:
    """Return the kind of a fault in Python code, and the module's first op that is not finite."""
    assert trial.symptom is not None
    if not trial.symptom.is_fatal:
        return "rounding", None
    found: list[tuple[Call, bool]] = []

    def watch(call: Call, inputs: list[Tensor], wide: Tensor) -> Tensor:
        if call.module == module and not found and not wide.isfinite().all():
            found.append((call, any(bool(x.isinf().any()) for x in inputs)))
        return wide

    trials.run(trial.setup, half_sites=(), watch=watch)
    call, from_infinity = found[0] if found else (None, False)
    if trial.symptom.kind == "gradient_not_finite":
        return "nan_gradient", call and (call.origin or call)
    return "overflow" if from_infinity else "underflow", call


def _definition(modules: Mapping[str, nn.Module], name: str | None) -> Line | None:
    """Return the line at which a module's `forward` is defined."""
    code = (
        None if name is None else getattr(inspect.unwrap(modules[name].forward), "__code__", None)
    )
    return Line(code.co_filename, code.co_firstlineno) if code else None
