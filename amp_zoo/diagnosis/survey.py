"""What autocast really does in each module: the answer to "is it doing anything?"."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.subject import Outcome
from amp_zoo.diagnosis.trace import hookable
from amp_zoo.diagnosis.trials import Setup, Trials
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.precision.tensors import tensors_in
from amp_zoo.precision.torch_private import unobserved

_BOOKKEEPING = ("_to_copy", "_unsafe_view", "clone", "empty", "new_empty")


@dataclasses.dataclass(frozen=True)
class ModuleRow:
    module: str
    inputs: list[str]  # dtypes
    outputs: list[str]
    weights: list[str]
    lowest: float | None  # of the finite outputs
    highest: float | None
    headroom: float | None  # by what factor the outputs could grow and still fit the half dtype
    not_finite: int
    input_peak: float | None
    half_ops: list[str]  # its own, not its children's


@dataclasses.dataclass
class _Seen:
    dtypes: set[str] = dataclasses.field(default_factory=set)
    ends: list[float] = dataclasses.field(default_factory=list)
    not_finite: int = 0

    def add(self, value: Any) -> None:
        for x in _floats(tensors_in(value)):
            self.dtypes.add(dtype_name(x.dtype))
            finite = x.detach().to_dense().isfinite()
            self.not_finite += finite.numel() - int(finite.sum())
            if finite.any():
                values = x.detach().to_dense()
                self.ends += map(float, (values if finite.all() else values[finite]).aminmax())

    @property
    def peak(self) -> float | None:
        return max(map(abs, self.ends), default=None)


def survey(trials: Trials, setup: Setup) -> tuple[list[ModuleRow], Outcome]:
    """One row for each module that ran, in the order of their first calls."""
    modules = hookable(trials.subject.modules)
    inputs: dict[str, _Seen] = defaultdict(_Seen)
    outputs: dict[str, _Seen] = defaultdict(_Seen)

    def see(seen: dict[str, _Seen], name: str, module: nn.Module, *values: Any) -> None:
        with unobserved():
            seen[name].add(values if seen is inputs else values[-1])

    def prepare() -> None:
        for name, module in modules.items():
            module.register_forward_pre_hook(functools.partial(see, inputs, name), with_kwargs=True)
            module.register_forward_hook(functools.partial(see, outputs, name))

    outcome = trials.run(setup.with_(follows=False), prepare=prepare)
    half_ops: dict[str | None, dict[str, None]] = defaultdict(dict)
    for call in outcome.trace.calls:
        if call.makes_half and not call.in_backward and not call.op.startswith(_BOOKKEEPING):
            half_ops[call.module][call.op.strip("_")] = None
    largest, rows = torch.finfo(trials.dtype).max, []
    for name, given in inputs.items():
        made, weights = outputs[name], _floats(modules[name].parameters(recurse=False))
        rows.append(
            ModuleRow(
                module=name,
                inputs=sorted(given.dtypes),
                outputs=sorted(made.dtypes),
                weights=sorted({dtype_name(x.dtype) for x in weights}),
                lowest=min(made.ends, default=None),
                highest=max(made.ends, default=None),
                headroom=largest / made.peak
                if made.peak and math.isfinite(largest / made.peak)
                else None,
                not_finite=made.not_finite,
                input_peak=given.peak,
                half_ops=list(half_ops[name]),
            )
        )
    return rows, outcome


def _floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.is_floating_point()]
