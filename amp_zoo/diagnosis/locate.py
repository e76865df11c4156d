"""From a symptom to the op that causes it.

Run the pass in half up to some op, and widened from there on. The symptom appears as soon as the
op that does the damage is among the half ones, so a bisection finds it. Modules upstream, whose
fp32 would merely hide the fault, are harmless in such a pass, and so are the ops that suffer later.
"""

import bisect
import dataclasses
import inspect
import linecache
import re
import traceback
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis import values
from amp_zoo.diagnosis.measure import Symptom
from amp_zoo.diagnosis.trace import Call, Line, is_inside, users_line
from amp_zoo.diagnosis.trials import Trial, Trials

_FRIENDLY = {"_to_copy": "to", "addmm": "linear", "native_batch_norm": "batch_norm"}


@dataclasses.dataclass(frozen=True)
class Damage:
    module: str | None
    kind: str
    op: str
    line: Line | None
    detail: str
    earlier: Sequence[Call]  # the forward calls up to the damage
    call: Call | None = None  # the one that rounds; None if no rounding is to blame


def locate(trials: Trials, trial: Trial) -> Damage:
    symptom, setup, calls = trial.symptom, trial.setup, trial.outcome.trace.calls
    assert symptom is not None
    if symptom.kind == "lost" or trials.shows(symptom, trials.run(setup, wide_from=0)):
        return _raised(trials, trial) if symptom.kind == "exception" else _in_python(trials, trial)
    rounding = [x for x in calls if x.makes_half and x.module not in setup.spared]

    def does_damage(call: Call) -> bool:
        return trials.shows(symptom, trials.run(setup, wide_from=call.index + 1))

    if not rounding:
        return _in_python(trials, trial)
    first = bisect.bisect_left(rounding, True, hi=len(rounding) - 1, key=does_damage)
    call = site = rounding[first]
    if call.in_backward and call.is_cast:  # a gradient is half because the tensor it belongs to is
        site = next((x for x in rounding[first:] if not x.is_cast), call)
    kind, what = _what_it_does(trials, trial, call)
    forward = site.origin or site
    op, when = _op_name(forward, calls), "In backward, " if call.in_backward else ""
    if call.in_backward and trials.scales_loss:
        when = f"In backward, at a loss scale of {2.0**setup.exponent:g}, "
    subject = (
        f"the cast for {op}" if call.is_cast and op != "to" else _FRIENDLY.get(call.op, call.op)
    )
    detail = f"{when}{subject} {what}. So {_consequence(trials, symptom)}."
    if symptom.kind == "gradient_not_finite" and (kind != "overflow" or call.in_backward):
        kind = "nan_gradient"
    earlier = [x for x in calls[: forward.index + 1] if not x.in_backward]
    return Damage(site.module, kind, op, site.line, detail, earlier, call)


def _consequence(trials: Trials, symptom: Symptom) -> str:
    if symptom.kind == "exception":
        return f"the pass stops with {symptom.text}"
    at_any_scale = symptom.kind == "gradient_not_finite" and trials.scales_loss
    return symptom.text + (", at any loss scale" if at_any_scale else "")


def _what_it_does(trials: Trials, trial: Trial, culprit: Call) -> tuple[str, str]:
    """Run the op with half's precision but fp32's range. If that is harmless, range is to blame."""
    assert trial.symptom is not None
    results = []

    def watch(call: Call, inputs: list[Tensor], wide: Tensor) -> Tensor:
        if call.index != culprit.index:
            return wide
        results.append(wide.flatten().clone())
        return values.rounded_in_any_range(wide, trials.dtype)

    outcome = trials.run(trial.setup, wide_from=culprit.index, watch=watch)
    exact = torch.cat(results) if results else torch.zeros(1)
    return values.describe(exact, trials.dtype, not trials.shows(trial.symptom, outcome))


def _op_name(call: Call, calls: Sequence[Call]) -> str:
    """Autocast's casts go by the name of the op that they are for."""
    if call.is_cast:
        for later in calls[call.index :]:
            if (later.module, later.line) != (call.module, call.line):
                break
            if later.flops:
                return _op_name(later, calls)
    return _FRIENDLY.get(call.op, call.op)


def _raised(trials: Trials, trial: Trial) -> Damage:
    error, trace = trial.outcome.error, trial.outcome.trace
    assert error is not None and trial.symptom is not None
    detail = trial.symptom.text
    if "not implemented for" in detail and trials.subject.device.type == "cpu":
        detail += " (on a CPU; a GPU may have this kernel)"
    if call := trace.raised:
        forward = call.origin or call
        op, earlier = _op_name(forward, trace.calls), trace.calls[: forward.index]
        return Damage(call.module, "dtype_error", op, call.line, detail, earlier)
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    names = {id(module): name for name, module in trials.subject.modules.items()}
    selves = (id(frame.f_locals.get("self")) for frame, _ in frames)
    module = next((names[key] for key in selves if key in names), None)
    line, op = users_line(frames), _called_last(error)
    if module is None and trace.calls and (last := trace.calls[-1]).in_backward:
        module, line = last.module, last.line
    if banned := [word for word in detail.split() if word.startswith("aten::")]:
        op = banned[0].removeprefix("aten::")
    return Damage(module, "dtype_error", op, line, detail, trace.calls)


def _called_last(error: Exception) -> str:
    """The function in the expression that raised, or else the one that it stands in."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    expression = linecache.getline(frame.filename, frame.lineno or 0)[frame.colno : frame.end_colno]
    called = re.search(r"(\w+)\([^()]*\)$", expression)
    return called[1] if called else frame.name


def _in_python(trials: Trials, trial: Trial) -> Damage:
    """No rounding is to blame, so the code acts on the dtype: by `finfo`, a constant, a cache."""
    symptom, trace = trial.symptom, trial.outcome.trace
    assert symptom is not None
    module = _module_that_acts_on_dtype(trials, trial)
    own = [x for x in trace.calls if x.module == module and not x.in_backward]
    gradient = trial.outcome.gradients.get(symptom.quantity[1])
    is_zero = symptom.quantity[0] == "parameter" and gradient is not None and not gradient.any()
    if symptom.kind == "lost" or is_zero:
        kind, call = "lost_gradient", next((x for x in own if x.detaches), None)
        cause = "A cast made without gradients is reused" if call else "The graph is cut in half"
    else:
        kind, call = _first_to_differ(trials, trial, module)
        cause = "The code depends on the dtype, as through finfo or a constant that is made in half"
    line = call.line if call else _definition(trials.subject.modules.get(module or ""), module)
    earlier = trace.calls[: own[-1].index] if own else trace.calls
    op = _op_name(call, trace.calls) if call else "forward"
    return Damage(module, kind, op, line, f"{cause}. So {_consequence(trials, symptom)}.", earlier)


def _module_that_acts_on_dtype(trials: Trials, trial: Trial) -> str | None:
    """The first to return whose fp32 helps, even if its outputs are then cast back to half."""
    assert trial.symptom is not None
    symptom, exits = trial.symptom, trial.outcome.trace.exits

    def helps(names: Sequence[str]) -> bool:
        rounded = tuple((name, tuple(exits[name])) for name in names)
        setup = trial.setup.with_(keep=(*trial.setup.keep, *names), rounded=rounded)
        return not trials.shows(symptom, trials.run(setup, wide_from=0))

    order = list(exits)
    first = bisect.bisect_left(range(len(order)), True, key=lambda k: helps(order[: k + 1]))
    around = (name for name in order[first:] if is_inside(order[first], name))
    return next((name for name in around if helps([name])), None)


def _first_to_differ(trials: Trials, trial: Trial, module: str | None) -> tuple[str, Call | None]:
    """The kind of a fault in Python, and the module's first op that is not finite, if one is."""
    assert trial.symptom is not None
    found: list[tuple[Call, bool]] = []

    def watch(call: Call, inputs: list[Tensor], wide: Tensor) -> Tensor:
        if call.module == module and not found and not wide.isfinite().all():
            found.append((call, any(bool(x.isinf().any()) for x in inputs)))
        return wide

    if not trial.symptom.is_fatal:
        return "rounding", None
    trials.run(trial.setup, wide_from=0, watch=watch)
    call, from_infinity = found[0] if found else (None, False)
    if trial.symptom.kind == "gradient_not_finite":
        return "nan_gradient", call and (call.origin or call)
    return "overflow" if from_infinity else "underflow", call


def _definition(module: nn.Module | None, name: str | None) -> Line | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None) if module is not None else None
    return Line(code.co_filename, code.co_firstlineno) if code and name is not None else None
