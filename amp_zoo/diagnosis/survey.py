"""Record what autocast really does in each module: the answer to "is it doing anything?"."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.trace import Trace
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.precision.tensors import is_dense, tensors_in
from amp_zoo.precision.torch_private import is_transformed, unobserved

_BOOKKEEPING = ("_to_copy", "_unsafe_view", "clone", "empty", "new_empty")


@dataclasses.dataclass(frozen=True)
class ModuleRow:
    """One module's line in `Report.table()`."""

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
class _Statistics:
    """The dtypes and range of a module's inputs, or of its outputs."""

    dtypes: set[str] = dataclasses.field(default_factory=set)
    ends: list[float] = dataclasses.field(default_factory=list)
    not_finite: int = 0

    def add(self, value: Any) -> None:
        for tensor in _floats(tensors_in(value)):
            self.dtypes.add(dtype_name(tensor.dtype))
            if is_dense(tensor) and not is_transformed(tensor) and tensor.element_size() > 1:
                with unobserved():
                    self._add_range(tensor.detach())

    def _add_range(self, tensor: Tensor) -> None:
        ends = [float(x) for x in torch.aminmax(tensor)] if tensor.numel() else []
        if all(map(math.isfinite, ends)):
            self.ends += ends
        else:
            finite = tensor[tensor.isfinite()]
            self.not_finite += tensor.numel() - finite.numel()
            self._add_range(finite)

    @property
    def peak(self) -> float | None:
        return max(map(abs, self.ends), default=None)


class Survey:
    """Observes one half pass. Give `prepare` to the pass, and then ask for `rows`."""

    def __init__(self, modules: Mapping[str, nn.Module], dtype: torch.dtype) -> None:
        self._modules, self._dtype = modules, dtype
        self._inputs: dict[str, _Statistics] = defaultdict(_Statistics)
        self._outputs: dict[str, _Statistics] = defaultdict(_Statistics)
        self._trace: Trace | None = None

    def prepare(self, trace: Trace) -> None:
        if not self._modules:
            return
        self._trace = trace
        trace.before_module.append(self._see_inputs)
        trace.after_module.append(self._see_output)
        for name, module in self._modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # a global hook gets no keywords
                hook = trace.guarded(functools.partial(self._see_keywords, name))
                module.register_forward_pre_hook(hook, with_kwargs=True)

    def _see_inputs(self, name: str | None, module: nn.Module, args: Any) -> None:
        if name is not None:
            self._inputs[name].add(args)

    def _see_keywords(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._inputs[name].add(kwargs)

    def _see_output(self, name: str | None, module: nn.Module, output: Any) -> None:
        if name is not None:
            self._outputs[name].add(output)

    def rows(self) -> list[ModuleRow]:
        """Return one row for each module that ran, in the order of their first calls."""
        half_ops: dict[str | None, dict[str, None]] = defaultdict(dict)
        for call in self._trace.calls if self._trace else ():
            if call.makes_half and not call.in_backward and not call.op.startswith(_BOOKKEEPING):
                half_ops[call.module][call.op.strip("_")] = None
        return [self._row(name, list(half_ops[name])) for name in self._inputs]

    def _row(self, name: str, half_ops: list[str]) -> ModuleRow:
        inputs, outputs = self._inputs[name], self._outputs[name]
        weights = _floats(self._modules[name].parameters(recurse=False))
        headroom = torch.finfo(self._dtype).max / outputs.peak if outputs.peak else math.inf
        return ModuleRow(
            module=name,
            inputs=sorted(inputs.dtypes),
            outputs=sorted(outputs.dtypes),
            weights=sorted({dtype_name(x.dtype) for x in weights}),
            lowest=min(outputs.ends, default=None),
            highest=max(outputs.ends, default=None),
            headroom=headroom if math.isfinite(headroom) else None,
            not_finite=outputs.not_finite,
            input_peak=inputs.peak,
            half_ops=half_ops,
        )


def _floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.is_floating_point()]
