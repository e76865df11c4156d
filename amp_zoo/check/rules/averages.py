"""Find moving averages and running sums in half, whose small steps round away.

Arithmetic on small half tensors is repeated on fp32 twins. Where a value comes back to the same
line again and again, and drifts away from its twin, it is an average or a sum that has stalled.
"""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo.check.clues import Clues, FindingWithClues
from amp_zoo.check.record import Results
from amp_zoo.check.rules.advice import assigned_name
from amp_zoo.check.rules.half_weights import HalfWeights
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.values import dtype_name, norm
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.torch_private.ops import OpFacts
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe import ops
from amp_zoo.probe.frames import UNKNOWN, Line, running_lines, users_line
from amp_zoo.probe.twins import Twins, memory_of

_ADDS = ("add", "sub", "rsub", "lerp", "addcmul", "addcdiv", "index_add", "scatter_add")
_SCALES = ("mul", "div", "lerp")
_COPIES = ("copy", "index_put", "to_copy", "clone")
_MOST_VALUES = 1 << 17  # of a tensor that is followed
_STARTS_IN_A_STEP, _STARTS_IN_ALL = 4, 48  # for each line
_LONGEST_DETOUR = 8  # calls after which a value that has come back to none is dropped
_FEWEST_VISITS, _VISITS_IF_FROZEN = 10, 30
_DRIFTS = "it drifts from its fp32 twin by a tenth of its way"

_Site = tuple[Line, str]  # a line, and an op on it


@dataclasses.dataclass(frozen=True)
class _Visits:
    """How often a value has passed one site, and how it stood the first time."""

    count: int
    first: Tensor
    first_error: Tensor


@dataclasses.dataclass
class _Path:
    """The sites that a value with a twin has passed."""

    real: Tensor  # a copy of its memory, by which to notice writes that were not followed
    history: dict[_Site, _Visits] = dataclasses.field(default_factory=dict)

    @property
    def visits(self) -> int:
        return sum(x.count for x in self.history.values())


class Averages(Rule):
    kinds = {
        "half_ema": Kind("A moving average in half stalls", _DRIFTS),
        "half_running_sum": Kind("A running sum in half stalls or overflows", _DRIFTS),
        "half_weights_lose_updates": HalfWeights.kinds["half_weights_lose_updates"],
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._twins = Twins()
        self._paths: weakref.WeakKeyDictionary[Any, _Path] = weakref.WeakKeyDictionary()
        self._starts: collections.Counter[Line] = collections.Counter()
        self._starts_in_step: collections.Counter[Line] = collections.Counter()
        self._reported: set[Line] = set()
        self._recurs = False  # whether a value has come back to a site in this step

    def before_next_step(self) -> Results:
        self._starts_in_step.clear()
        if self._recurs:  # an op that went unseen would end its twin
            self.recorder.show_ops(True)
        self._recurs = False
        yield self.covered("No average or running sum stalls in half.")

    def before_op(
        self, op: Any, facts: OpFacts, args: Any, kwargs: Any
    ) -> Callable[[Any], Results] | None:
        if (name := _op_of(facts.name)) is None or "out" in kwargs or self.recorder.in_optimizer:
            return None
        if not facts.name.startswith("_foreach"):
            return self._follow(op, name, bool(facts.written), args, kwargs)
        if not (args[0] and args[0][0].dtype in HALF_DTYPES and facts.written):
            return None
        waiting = [
            self._follow(op, name, True, ops.items_of(args, [i]), kwargs) for i in _some(args[0])
        ]
        return lambda _: (x for see_result in waiting if see_result for x in see_result(None))

    def _follow(
        self, op: Any, name: str, is_in_place: bool, args: Any, kwargs: Any
    ) -> Callable[[Any], Results] | None:
        """Run an op on the twins, and return what to call once the real one has run."""
        inputs = ops.op_tensors(args)
        has_half = any(x.dtype in HALF_DTYPES for x in inputs)
        if not (has_half or self._paths) or not all(map(_is_followed, inputs)):
            return None
        if is_in_place and inputs[0].dtype not in HALF_DTYPES:
            return None
        known = [x for x in map(self._path_of, inputs) if x is not None]
        if not (known or has_half):
            return None
        place = running_lines()[0] or UNKNOWN
        line = Line(place.file, place.number)
        if line in self._reported or not (known or self._may_start(line, inputs[0])):
            return None
        history = max(known, key=lambda x: x.visits).history if known else {}
        if len(history) > _LONGEST_DETOUR and all(x.count == 1 for x in history.values()):
            return None
        try:
            exact = self._twins.compute(op, args, kwargs)
        except RuntimeError:  # the real call is about to raise as well
            return None

        def see_result(result: Any) -> Results:
            target = inputs[0] if is_in_place else result
            if line in self._reported:  # by another tensor of the same foreach op
                return
            if not is_in_place and _is_followed(target):
                self._twins.keep(target, exact)
            if target in self._twins:
                yield from self._record(target, (line, name), history)

        return see_result

    def _may_start(self, line: Line, tensor: Tensor) -> bool:
        self._starts_in_step[line] += 1
        if self._starts_in_step[line] > _STARTS_IN_A_STEP:
            return False
        self._starts[line] += 1
        return tensor.numel() == 1 or self._starts[line] <= _STARTS_IN_ALL

    def _path_of(self, tensor: Tensor) -> _Path | None:
        path = self._paths.get(tensor.untyped_storage())
        if path and path.real.dtype == tensor.dtype and path.real.equal(memory_of(tensor)):
            return path
        self._paths.pop(tensor.untyped_storage(), None)
        self._twins.forget(tensor)
        return None

    def _record(self, tensor: Tensor, site: _Site, history: dict[_Site, _Visits]) -> Results:
        real = memory_of(tensor).clone()
        exact = self._twins.exact(memory_of(tensor))
        error, visits = real.float() - exact, history.get(site)
        if visits is None or visits.first.shape != error.shape:
            visits = _Visits(0, exact.clone(), error)
        visits = dataclasses.replace(visits, count=visits.count + 1)
        path = self._paths[tensor.untyped_storage()] = _Path(real, history | {site: visits})
        self._recurs |= visits.count > 1
        is_result = tensor.dtype in HALF_DTYPES and site[1] not in _SCALES[:-1]
        if is_result and visits.count > 1 and (harm := _harm(real, exact, visits)):
            yield from self._find(tensor, path, harm)

    def _find(self, tensor: Tensor, path: _Path, harm: str) -> Results:
        repeated = [site for site, visits in path.history.items() if visits.count > 1]
        if not any(op in _ADDS for _, op in repeated):
            return
        self._reported |= {line for line, _ in repeated}
        self._paths.clear()
        self._twins.clear()
        line = users_line()
        name = assigned_name(line)
        kind, what = "half_running_sum", "running sum"
        cure = f"# Create {name or 'the sum'} in fp32, and call .float() on what is added to it.\n"
        cure += f"{name} = {name} + new.float()" * bool(name)
        if self._is_trained(tensor):
            kind, what = "half_weights_lose_updates", "weight"
            cure = "model.float()  # and run the forward pass under torch.autocast"
        elif any(op in _SCALES for _, op in repeated):
            kind, what = "half_ema", "moving average"
            cure = "# Keep the average in fp32: no .half() or .to(dtype) on it, or on its model."
            cure += f"\n{name}.lerp_(new.float(), 1 - decay)" * bool(name)
        clues = Clues(cast_at=self._cast_of(tensor))
        origin = f", by the cast at {clues.cast_at}" * bool(clues.cast_at)
        detail = f"This {what} is kept in {dtype_name(tensor.dtype)}{origin}. {harm}"
        yield FindingWithClues.at(line, kind, detail, cure, clues=clues)

    def _cast_of(self, tensor: Tensor) -> Line | None:
        """Return the line that made the module half which holds a tensor, if one does."""
        for module, line in list(self.examiner.casts.items()):
            held = filter(is_plain, (*module.parameters(False), *module.buffers(False)))
            if any(x.untyped_storage() is tensor.untyped_storage() for x in held):
                return line
        return None

    def _is_trained(self, tensor: Tensor) -> bool:
        weights = (x for variable in self.names.variables() for x in variable.module.parameters())
        trained = (x for x in weights if x.grad is not None and is_plain(x))
        return any(x.untyped_storage() is tensor.untyped_storage() for x in trained)


def _harm(real: Tensor, exact: Tensor, visits: _Visits) -> str | None:
    """Describe how far a value is from its twin, if that is far beside its own movement."""
    size, moved, error = norm(exact), norm(exact - visits.first), real.float() - exact
    drift, eps = norm(error - visits.first_error), torch.finfo(real.dtype).eps
    if math.isfinite(size) and not math.isfinite(drift):
        return f"After {visits.count} updates it has overflowed, where fp32 reaches {size:.3g}."
    is_off = visits.count >= _FEWEST_VISITS and drift > 0.1 * moved and drift > 4 * eps * size
    is_frozen = visits.count >= _VISITS_IF_FROZEN and drift > 0.8 * moved and drift > eps * size / 8
    if not (is_off or is_frozen):
        return None
    if error.numel() == 1:
        values = f"it is {float(real):.4g}, where fp32 gives {float(exact):.4g}"
    else:
        values = f"it is off by {drift / max(moved, 1e-30):.0%} of the way that it moved in fp32"
    return f"Its small steps round away: after {visits.count} updates {values}."


@functools.cache
def _op_of(name: str) -> str | None:
    """Return the plain name of an op that is followed, such as "add" for `_foreach_add_`."""
    op = name.removeprefix("_foreach_").strip("_")
    return op if op in (*_ADDS, *_SCALES, *_COPIES) else None


def _is_followed(tensor: Tensor) -> bool:
    """Return whether a tensor is small, plain, and no activation that a gradient flows through."""
    if tensor.requires_grad and torch.is_grad_enabled() and tensor.numel() > 1:
        return False
    size = tensor.untyped_storage().nbytes() if is_plain(tensor) else 0
    return 0 < size <= _MOST_VALUES * tensor.element_size()


def _some(tensors: Any) -> list[int]:
    return [index for index, x in enumerate(tensors[:32]) if _is_followed(x)][:_STARTS_IN_A_STEP]
