"""Explain what goes wrong in a model whose trained weights are half, as after `model.half()`."""

import torch
from torch import nn

from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.measure import WHOLE_GRADIENT, Reference
from amp_zoo.diagnosis.model_subject import ModelSubject
from amp_zoo.diagnosis.ranges import Ranges
from amp_zoo.diagnosis.trace import Trace
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.diagnosis.widening import Widening
from amp_zoo.diagnosis.wording import float_cure
from amp_zoo.errors import first_few
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.ops import run_op

_UPDATE = 1e-4  # Adam moves each weight by about its learning rate, and this is a common one
_ADAM_SQUARES = 1e-3  # 1 - beta2


def trained_half_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    parameters = model.named_parameters()
    return {name: x for name, x in parameters if x.requires_grad and x.dtype in HALF_DTYPES}


def explain_half_weights(subject: ModelSubject, reference: Reference) -> Finding:
    """Measure what the half weights do to an update and to this batch's pass."""
    weights = trained_half_weights(subject.model)
    dtype = next(iter(weights.values())).dtype
    name, count = dtype_name(dtype), sum(x.numel() for x in weights.values())
    stuck = sum(int((x + _UPDATE * x.sign() == x).logical_and(x).sum()) for x in weights.values())
    sentences = [
        f"These trained weights are {name}: {first_few(list(weights), 2)}.",
        f"An update of {_UPDATE:g} rounds away in {stuck / count:.0%} of their values.",
    ]
    if dtype == torch.float16:
        gradients = [x for key, x in reference.outcome.gradients.items() if key in weights]
        vanished = sum(int(((_ADAM_SQUARES * x * x).to(dtype) == 0).sum()) for x in gradients)
        sentences.append(
            f"Adam's state would be fp16 too: its mean square of {vanished / count:.0%} of this "
            "batch's gradients is 0, as is its eps of 1e-8, so its first step divides by 0. "
            "GradScaler refuses to unscale fp16 gradients."
        )
    sentences.append(_pass_with_half_weights(subject, reference, dtype))
    sentences.append("Call model.float(), and let autocast choose what runs in half.")
    cure = float_cure("model", dtype)
    return Finding("half_weights", "model", "", " ".join(sentences), cure, op="weights")


def _pass_with_half_weights(subject: ModelSubject, reference: Reference, dtype: torch.dtype) -> str:
    """Run the model as it is, without autocast if it can be, and say how that goes."""
    observed = []
    subject.budget.activity = "running with the weights in half"
    for autocast_dtype in [dtype] if subject.own_autocast.dtype else [None, dtype]:
        handler = Widening(run_op, is_wide=lambda call: False)

        def watch_ranges(trace: Trace, handler: Widening = handler) -> None:
            observed.append(Ranges(trace, handler))

        outcome = subject.run(handler, autocast_dtype, prepare=watch_ranges, upcast_weights=False)
        if outcome.error is None:  # else the inputs may be fp32, which only autocast would cast
            break
    comparison, ranges = reference.compare(outcome), observed[-1]
    how = "With these weights, under autocast," if autocast_dtype else "Run as it is,"
    if (symptom := comparison.fatal) is None:
        return f"{how} the gradient is {comparison.errors[WHOLE_GRADIENT]:.1%} off fp32's."
    origins = ranges.origins_of(symptom.maker)
    if not (calls := (origins.overflows or origins.others) if origins else ()):
        return f"{how} it fails: {symptom.text}."
    call = min(calls, key=lambda x: x.index)
    place = f"{call.friendly_op} in {call.module or 'the model'}, at {call.line},"
    return (
        f"{how} {symptom.text}: {place} {ranges.overflows.get(call, 'is the first that is not')}."
    )
