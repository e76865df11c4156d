"""Find moving averages and running sums in half, whose small steps round away.

Arithmetic on small half tensors is repeated on fp32 shadows. Where a value comes back to the same
line again and again, and drifts away from its shadow, it is an average or a sum that has stalled.
"""

import collections
import dataclasses
import functools
import math
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.check.callers import nearest_line, users_line
from amp_zoo.check.events import Rule, Update
from amp_zoo.diagnosis.source import Line
from amp_zoo.diagnosis.values import dtype_name, norm
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, map_tensors, tensors_in

_ADDS = ("add", "sub", "rsub", "radd", "lerp", "addcmul", "addcdiv", "index_add", "scatter_add")
_SCALES = ("mul", "rmul", "div", "truediv", "lerp")
_COPIES = ("copy", "setitem")
_CASTS = ("to", "half", "bfloat16", "float", "type_as", "type", "clone")
_MOST_VALUES = 1 << 17  # of a tensor that is followed
_STARTS_IN_A_STEP, _STARTS_IN_ALL = 4, 48  # for each line
_LONGEST_DETOUR = 8  # calls after which a value that has come back to none is dropped
_FEWEST_VISITS, _VISITS_IF_FROZEN = 10, 30

_Site = tuple[Line, str]  # a line, and an op on it


@dataclasses.dataclass(frozen=True)
class _Visits:
    """How often a value has passed one site, and how it stood the first time."""

    count: int
    first: Tensor
    first_error: Tensor


@dataclasses.dataclass
class _Shadow:
    """What the memory of a tensor would hold, had it been computed in fp32."""

    exact: Tensor
    real: Tensor  # a copy of that memory, by which to notice writes that were not followed
    history: dict[_Site, _Visits] = dataclasses.field(default_factory=dict)

    @property
    def visits(self) -> int:
        return sum(x.count for x in self.history.values())


class Averages(Rule):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._shadows: weakref.WeakKeyDictionary[Any, _Shadow] = weakref.WeakKeyDictionary()
        self._starts: collections.Counter[Line] = collections.Counter()
        self._starts_in_step: collections.Counter[Line] = collections.Counter()
        self._reported: set[Line] = set()

    def after_step(self, update: Update) -> None:
        self._starts_in_step.clear()
        self.journal.checked[type(self).__name__] = "No average or running sum stalls in half."

    def before_op(
        self, function: Any, name: str, args: Any, kwargs: Any
    ) -> Callable[..., Any] | None:
        if (op := _op_of(name)) is None or not args or "out" in kwargs:
            return None
        if not name.startswith("_foreach"):
            return self._follow(function, op, _is_in_place(name), args, kwargs)
        if not (args[0] and args[0][0].dtype in HALF_DTYPES and name.endswith("_")):
            return None
        items = [
            [[x[i]] if isinstance(x, list | tuple) else x for x in args] for i in _some(args[0])
        ]
        waiting = [self._follow(function, op, True, x, kwargs) for x in items]
        return lambda _: [see_result(None) for see_result in waiting if see_result]

    def _follow(
        self, function: Any, op: str, is_in_place: bool, args: Any, kwargs: Any
    ) -> Callable[[Any], None] | None:
        """Run an op on the shadows, and return what to call once the real one has run."""
        inputs = tensors_in(args)
        has_half = any(x.dtype in HALF_DTYPES for x in inputs)
        if not (has_half or self._shadows) or not all(map(_is_followed, inputs)):
            return None
        if is_in_place and inputs[0].dtype not in HALF_DTYPES:
            return None
        known = [x for x in map(self._shadow_of, inputs) if x is not None]
        if not (known or has_half):
            return None
        line = nearest_line()
        if line in self._reported or not (known or self._may_start(line, inputs[0])):
            return None
        history = max(known, key=lambda x: x.visits).history if known else {}
        if len(history) > _LONGEST_DETOUR and all(x.count == 1 for x in history.values()):
            return None
        with torch.no_grad():
            if is_in_place and self._shadow_of(inputs[0]) is None:
                self._start(inputs[0])
            exact_args, exact_kwargs = map_tensors(self._exact, (args, kwargs))
            try:
                exact = exact_args[0] if op in _CASTS else function(*exact_args, **exact_kwargs)
            except RuntimeError:  # the real call is about to raise as well
                return None

        def see_result(result: Any) -> None:
            target = inputs[0] if is_in_place else result
            if line in self._reported:  # by another tensor of the same foreach op
                return
            if not (isinstance(target, Tensor) and target.is_floating_point()):
                return
            if not is_in_place:
                if target.untyped_storage() is inputs[0].untyped_storage():
                    return
                if not (_is_followed(target) and target.dtype != torch.float64):
                    return
                self._start(target)
                self._exact(target).copy_(exact.detach())
            self._record(target, (line, op), history)

        return see_result

    def _may_start(self, line: Line, tensor: Tensor) -> bool:
        self._starts_in_step[line] += 1
        if self._starts_in_step[line] > _STARTS_IN_A_STEP:
            return False
        self._starts[line] += 1
        return tensor.numel() == 1 or self._starts[line] <= _STARTS_IN_ALL

    def _start(self, tensor: Tensor) -> None:
        memory = _memory(tensor)
        self._shadows[tensor.untyped_storage()] = _Shadow(
            memory.to(torch.float32, copy=True), memory.clone()
        )

    def _shadow_of(self, tensor: Tensor) -> _Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow and not (
            shadow.real.dtype == tensor.dtype and shadow.real.equal(_memory(tensor))
        ):
            del self._shadows[tensor.untyped_storage()]
            return None
        return shadow

    def _exact(self, tensor: Tensor) -> Tensor:
        if shadow := self._shadows.get(tensor.untyped_storage()):
            return shadow.exact.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach().float() if tensor.dtype in HALF_DTYPES else tensor.detach()

    def _record(self, tensor: Tensor, site: _Site, history: dict[_Site, _Visits]) -> None:
        shadow = self._shadows[tensor.untyped_storage()]
        shadow.real = _memory(tensor).clone()
        error = shadow.real.float() - shadow.exact
        visits = history.get(site)
        if visits is None or visits.first.shape != error.shape:
            visits = _Visits(0, shadow.exact.clone(), error)
        visits = dataclasses.replace(visits, count=visits.count + 1)
        shadow.history = history | {site: visits}
        if visits.count > 1:
            self.recorder.must_stay_awake = True  # an op that went unseen would end the shadow
        is_result = tensor.dtype in HALF_DTYPES and site[1] not in _SCALES[:-1]
        if is_result and visits.count > 1 and (harm := _harm(shadow, visits, error)):
            self._find(tensor, shadow, harm)

    def _find(self, tensor: Tensor, shadow: _Shadow, harm: str) -> None:
        repeated = [site for site, visits in shadow.history.items() if visits.count > 1]
        if not any(op in _ADDS for _, op in repeated):
            return
        self._reported |= {line for line, _ in repeated}
        self._shadows.clear()
        self.recorder.must_stay_awake = False
        line = users_line()
        target = re.match(
            r"(?:for .*: )?([\w.]+?)(?:\.data)?(?:\[|\.\w+_\(|\s*[-+]?=)", line.source
        )
        name = target[1] if target else "value"
        kind, what = "half_running_sum", "running sum"
        cure = f"# Create {name} in fp32, and call .float() on what is added to it.\n"
        cure += f"{name} = {name} + new.float()"
        if isinstance(tensor, nn.Parameter) and tensor.grad is not None:
            kind, what = "half_weights_lose_updates", "weight"
            cure = "model.float()  # and run the forward pass under torch.autocast"
        elif any(op in _SCALES for _, op in repeated):
            kind, what = "half_ema", "moving average"
            cure = "# Keep the average in fp32: no .half() or .to(dtype) on it, or on its model."
            cure += f"\n{name}.lerp_(new.float(), 1 - decay)" * bool(target)
        detail = f"This {what} is kept in {dtype_name(tensor.dtype)}. {harm}"
        self.journal.find(kind, line, detail, cure)


def _harm(shadow: _Shadow, visits: _Visits, error: Tensor) -> str | None:
    """Describe how far a value is from its shadow, if that is far beside its own movement."""
    size, moved = norm(shadow.exact), norm(shadow.exact - visits.first)
    drift, eps = norm(error - visits.first_error), torch.finfo(shadow.real.dtype).eps
    if math.isfinite(size) and not math.isfinite(drift):
        return f"After {visits.count} updates it has overflowed, where fp32 reaches {size:.3g}."
    is_off = visits.count >= _FEWEST_VISITS and drift > 0.1 * moved and drift > 4 * eps * size
    is_frozen = visits.count >= _VISITS_IF_FROZEN and drift > 0.8 * moved and drift > eps * size / 8
    if not (is_off or is_frozen):
        return None
    if error.numel() == 1:
        values = f"it is {float(shadow.real):.4g}, where fp32 gives {float(shadow.exact):.4g}"
    else:
        values = f"it is off by {drift / max(moved, 1e-30):.0%} of the way that it moved in fp32"
    return f"Its small steps round away: after {visits.count} updates {values}."


@functools.cache
def _op_of(name: str) -> str | None:
    """Return the plain name of an op that is followed, such as "add" for `__iadd__`."""
    op = name.removeprefix("_foreach_").strip("_")
    op = op[1:] if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__") else op
    return op if op in (*_ADDS, *_SCALES, *_COPIES, *_CASTS) else None


def _is_in_place(name: str) -> bool:
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


def _is_followed(tensor: Tensor) -> bool:
    """Return whether a tensor is small, plain, and no activation that a gradient flows through."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor.requires_grad and torch.is_grad_enabled() and tensor.numel() > 1:
        return False
    if tensor.is_nested or tensor.is_meta or torch_private.is_transformed(tensor):
        return False
    return 0 < tensor.untyped_storage().nbytes() <= _MOST_VALUES * tensor.element_size()


def _memory(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided([count], [1], 0)


def _some(tensors: Any) -> list[int]:
    return [index for index, x in enumerate(tensors[:32]) if _is_followed(x)][:_STARTS_IN_A_STEP]
