"""Watch the size of each op's result, so that one pass shows overflows and the right loss scale."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from amp_zoo.diagnosis import values
from amp_zoo.diagnosis.trace import Trace
from amp_zoo.diagnosis.widening import Widening
from amp_zoo.precision.tensors import is_dense
from amp_zoo.probe.calls import Call, Site
from amp_zoo.probe.ops import is_random, op_tensors, run_op, written_arguments

_SAMPLE = 512


@dataclasses.dataclass(frozen=True)
class Origins:
    """Where the infinities and NaNs in a result come from."""

    overflows: frozenset[Call] = frozenset()  # calls that were finite when computed in fp32
    others: frozenset[Call] = frozenset()  # such as 0 / 0, or a mask of -inf


class Ranges:
    """Observes a trace. `widening` is its handler, or None in an fp32 pass."""

    def __init__(self, trace: Trace, widening: Widening | None = None) -> None:
        self.peaks: dict[Site, float] = {}  # the largest finite magnitude
        self.scaled_peak = 0.0  # the same, of the half results that grow with the loss scale
        self.overflows: dict[Call, str] = {}  # each with a description
        self.origins: dict[Call, Origins] = {}  # for each call whose result is not finite
        self.samples: dict[Site, tuple[Call, Tensor]] = {}  # of each site's first result
        self._widening = widening
        trace.after_op.append(self._see)

    def origins_of(self, call: Call | None) -> Origins | None:
        return None if call is None else self.origins.get(call)

    def _see(self, call: Call, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        results = [x for x in results if x.is_floating_point() and is_dense(x) and x.numel()]
        if not results or "empty" in call.op or results[0].is_meta or results[0].element_size() < 2:
            return
        if self._widening:
            results = [self._widening.exact(x) for x in results]
            if call.site not in self.samples:
                self.samples[call.site] = call, _sample(results[0])
        inherited = [self.origins[x] for x in call.makers() if x in self.origins]
        if self._widening and call.is_cast and not call.makes_half and not inherited:
            return  # an upcast changes no value, and those of the weights' gradients are large
        ends = [abs(float(end)) for x in results for end in torch.aminmax(x)]
        if not all(map(math.isfinite, ends)):
            self.origins[call] = self._origins(call, op, args, kwargs, results, inherited)
            return
        self.peaks[call.site] = max(*ends, self.peaks.get(call.site, 0.0))
        is_rounded = self._widening is None or (call.makes_half and not self._is_wide(call))
        if call.is_scaled and is_rounded:
            self.scaled_peak = max(*ends, self.scaled_peak)

    def _is_wide(self, call: Call) -> bool:
        return self._widening is not None and self._widening.is_wide(call)

    def _origins(
        self,
        call: Call,
        op: Any,
        args: Any,
        kwargs: Any,
        results: list[Tensor],
        inherited: list[Origins],
    ) -> Origins:
        overflows = frozenset().union(*(x.overflows for x in inherited))
        others = frozenset().union(*(x.others for x in inherited))
        if overflows:
            return Origins(overflows, others)
        if description := self._overflow(call, op, args, kwargs, results[0].dtype):
            self.overflows[call] = description
            return Origins(frozenset([call]), others)
        return Origins(others=others or frozenset([call]))

    def _overflow(
        self, call: Call, op: Any, args: Any, kwargs: Any, dtype: torch.dtype
    ) -> str | None:
        """Compute the op again in fp32, and describe the values that half cannot hold, if any."""
        if self._widening is None or not call.makes_half or self._is_wide(call):
            return None
        if is_random(op) or written_arguments(op, args, kwargs):
            return None  # it cannot be repeated
        wide = op_tensors([run_op(op, *self._widening.widened_arguments(op, args, kwargs))])
        exact = torch.cat([x.flatten() for x in wide if x.is_floating_point()])
        kind, description = values.describe_range(exact, dtype) or (None, None)
        return description if kind == "overflow" else None


def _sample(tensor: Tensor) -> Tensor:
    """Return evenly spaced values, in the order of memory so that the tensor is never copied."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    step = span // _SAMPLE | 1
    return tensor.as_strided([-(-span // step)], [step]).to(torch.float32, copy=True)
