"""Let one pass take the discrete choices and random numbers of another.

A near tie that falls the other way is no fault of half precision, yet it can change all that
follows: which regions an R-CNN samples, which expert is asked, which side of a ReLU is taken. So a
half pass follows the fp32 pass wherever it came to the choice with nearly the same numbers. Where
its numbers are far off, or many results flip, it chooses for itself, and the damage shows.

Choices are kept on the host, and a large network makes billions. So only their outcomes are kept,
packed, with a sample of their inputs.
"""

import copy
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from amp_zoo.diagnosis.compact import Packed, Sample, are_whole_numbers
from amp_zoo.precision.tensors import tensors_in

_Key = tuple[Any, ...]  # an op, the shapes of its inputs, and how many such calls came before

_PICKS = {"topk", "sort", "max", "min", "kthvalue", "median"}  # values, and their indices
_TESTS = {
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "argmax",
    "argmin",
    "nms",
    "searchsorted",
    "bucketize",
}
_COUNTED = _TESTS - {"nms"}
_TO_INTEGERS = {"floor", "ceil", "round", "trunc", "_to_copy"}
_POOLS = {f"max_pool{n}d_with_indices" for n in (2, 3)} | {f"adaptive_max_pool{n}d" for n in (2, 3)}
_SIGNS = {"sign", "sgn"}
# The slope at a kink. Their second argument is the forward pass's value.
_SLOPES = {
    f"{name}_backward"
    for name in ("threshold", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "_prelu_kernel")
}
_UNIFORM = {"rand", "rand_like", "uniform"}
_RANDOM = _UNIFORM | {
    *("randn", "randn_like", "normal", "exponential", "bernoulli", "poisson", "multinomial"),
    *("randint", "randint_like", "randperm", "random", "native_dropout"),
}

_NEAR = 0.05  # the relative error of a choice's inputs up to which it can be a near tie
_NEAR_INTEGER = 0.2  # the same for rounding to integers, as an absolute error
_FLIPPED, _FLIPPED_CONSTANTS = 0.3, 0.02  # the fraction of results that near ties can explain
_MOVED = 0.2  # the fraction of its size by which a box may be off when it comes to NMS
_EXACT_INTEGERS = 256  # bf16 holds every integer up to this
_TIMES_THE_NOISE = 8


@dataclasses.dataclass(frozen=True)
class _Choice:
    inputs: list[Sample]
    # The result, or of two results the indices or the mask. For a slope: which values are between
    # its kinks.
    outcome: Packed
    has_indices_as_inputs: bool
    boxes: Tensor | None  # those that NMS was given


class Choices:
    """The choices of one pass. Give `record`, and later a `follower`, to `intercepted`.

    With `kinks`, the slopes of ReLU, max-pooling and the like count as choices too.
    """

    def __init__(self, kinks: bool) -> None:
        self._ops = _PICKS | _TESTS | _TO_INTEGERS | _RANDOM
        self._ops |= _POOLS | _SIGNS | _SLOPES if kinks else set()
        self._made: dict[_Key, _Choice] = {}
        self._calls: Counter[_Key] = Counter()
        self._noise: dict[_Key, float] = {}
        self._flips: dict[_Key, int] = {}

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op, and remember its outcome and a sample of its inputs if it is a choice."""
        if not (name := self._name(op, args, kwargs)):
            return op(*args, **kwargs)
        inputs = _deciding(name, args)  # read before the op, which may overwrite them
        samples = [Sample(x) for x in inputs]
        are_indices = bool(inputs) and all(map(_are_indices, inputs))
        boxes = args[0].to("cpu", copy=True) if name == "nms" else None
        result = op(*args, **kwargs)
        outcome = _is_between_kinks(name, args) if name in _SLOPES else tensors_in(result)[-1]
        choice = _Choice(samples, Packed(outcome), are_indices, boxes)
        self._made[_next_key(self._calls, op, args)] = choice
        return result

    def follower(self, always: bool = False, random_only: bool = False) -> "Follower":
        """Return a function that runs the ops of another pass, and takes these choices in it.

        One that follows `always` also learns how far ordinary noise moves each choice's inputs.
        With `random_only`, the pass gets the same random numbers, and chooses for itself.
        """
        return Follower(self, always, random_only)

    def without_noise(self) -> "Choices":
        """Return the same choices, without what has been learned about their noise."""
        other = copy.copy(self)
        other._noise, other._flips = {}, {}
        return other

    def _name(self, op: Any, args: Any, kwargs: Any) -> str | None:
        """Return the op's name if this call is a choice, and else None."""
        name = _base_name(op)
        if name not in self._ops or (name not in _RANDOM and not _deciding(name, args)):
            return None
        if name == "_to_copy" and (kwargs.get("dtype") or args[0].dtype).is_floating_point:
            return None
        is_plain_extreme = name in ("max", "min", "median") and not op.__name__.endswith(".dim")
        return None if is_plain_extreme else name


class Follower:
    """Runs the ops of one pass, and takes the recorded side of each near tie."""

    def __init__(self, choices: Choices, always: bool, random_only: bool) -> None:
        self.changed_choices = False  # whether any result is not what the op itself gave
        self.followed_kinks = False
        self._choices, self._always, self._random_only = choices, always, random_only
        self._calls: Counter[_Key] = Counter()

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = self._choices._name(op, args, kwargs)
        if not name or (self._random_only and name not in _RANDOM):
            return op(*args, **kwargs)
        key = _next_key(self._calls, op, args)
        choice = self._choices._made.get(key)
        if choice is None or not self._is_near(key, name, _deciding(name, args), choice):
            return op(*args, **kwargs)
        if name in _SLOPES:
            self.followed_kinks = True
            moved = _moved_across_kinks(name, args, choice.outcome.unpack(args[1].device))
            return op(args[0], moved, *args[2:], **kwargs)
        own = op(*args, **kwargs)
        own_outcome = tensors_in(own)[-1]
        chosen = choice.outcome.unpack(own_outcome.device)
        if name in _COUNTED and not self._flips_few(key, own, chosen):
            return own
        boxes = choice.boxes
        if boxes is not None and not self._always and _boxes_have_moved(args[0], boxes):
            return own
        if name not in _RANDOM and not self.changed_choices:
            self.changed_choices = not torch.equal(own_outcome.to(chosen.dtype), chosen)
        return _followed(name, own, chosen, args, kwargs)

    def _flips_few(self, key: _Key, own: Tensor, chosen: Tensor) -> bool:
        """Return whether few results flip. If many do, half cannot tell the values apart."""
        if own.shape != chosen.shape:
            return True
        flips, usual = int((own.to(chosen.dtype) != chosen).sum()), self._choices._flips
        if self._always:
            usual[key] = max(usual.get(key, 0), flips)
            return True
        is_constant = self._choices._noise.get(key) == 0  # such as ids or positions
        fraction = _FLIPPED_CONSTANTS if is_constant else _FLIPPED
        return flips <= fraction * own.numel() + _TIMES_THE_NOISE * max(usual.get(key, 0), 1)

    def _is_near(self, key: _Key, name: str, inputs: list[Tensor], choice: _Choice) -> bool:
        """Return whether the choice's inputs are nearly the recorded ones."""
        if len(inputs) != len(choice.inputs):
            return False
        if not self._always and choice.has_indices_as_inputs:
            return False  # whole numbers have no near ties
        measure: Callable[[Sample, Sample], float] = Sample.relative_error
        limit, noise = _NEAR, self._choices._noise
        if name in _TO_INTEGERS:
            measure, limit = Sample.absolute_error, _NEAR_INTEGER
        error = max(map(measure, map(Sample, inputs), choice.inputs), default=0.0)
        if self._always:
            noise[key] = max(noise.get(key, 0.0), error)
        return self._always or error < max(limit, _TIMES_THE_NOISE * noise.get(key, 0.0))


@functools.cache
def _base_name(op: Any) -> str:
    return op.overloadpacket.__name__.removesuffix("_")


def _are_indices(values: Tensor) -> bool:
    """Return whether these are whole numbers that half may round, such as token ids."""
    if not values.numel() or not are_whole_numbers(values):
        return False
    return bool(values.max() > _EXACT_INTEGERS)


def _kinks(name: str, args: Any) -> tuple[float, float]:
    """Return the two values at which an activation's slope jumps. ReLU's are 0 and infinity."""
    if name == "hardtanh_backward":
        return args[2], args[3]
    if name in ("hardswish_backward", "hardsigmoid_backward"):
        return -3, 3
    return args[2] if name == "threshold_backward" else 0, math.inf


def _is_between_kinks(name: str, args: Any) -> Tensor:
    low, high = _kinks(name, args)
    return args[1] > low if high == math.inf else (args[1] > low) & (args[1] < high)


def _moved_across_kinks(name: str, args: Any, is_between: Tensor) -> Tensor:
    """Return a slope's input, with each value that is on the wrong side of a kink moved over."""
    values, (low, high) = args[1], _kinks(name, args)
    limits = torch.finfo(values.dtype)

    def beside(kink: float, side: int) -> float:
        """Return a number just above or below a kink, by more than its rounding."""
        if abs(kink) * (1 + 2 * limits.eps) > limits.max:
            return math.copysign(math.inf, kink)
        return kink + side * max(2 * limits.eps * abs(kink), limits.tiny)

    moved = values.clamp(max=beside(low, -1))
    if high != math.inf:  # a value that belongs outside goes past the nearer kink
        torch.where(values > (low + high) / 2, values.clamp(min=beside(high, 1)), moved, out=moved)
    between = values.clamp(beside(low, 1), beside(high, -1))
    return torch.where(is_between, between, moved, out=moved)  # `out` keeps the memory layout


def _boxes_have_moved(boxes: Tensor, exact: Tensor) -> bool:
    """Return whether many boxes are far off for their size, as after adding a class's offset."""
    sizes = (exact[:, 2:] - exact[:, :2]).mean(1)
    shifts = (boxes.to(exact) - exact).abs().mean(1)
    return bool((~(shifts <= _MOVED * sizes.clamp(min=0))).float().mean() > _FLIPPED)


def _next_key(calls: Counter[_Key], op: Any, args: Any) -> _Key:
    """Return a call's key. Two precisions run other casts, but the same choices in one order."""
    sizes = [x.shape if isinstance(x, Tensor) else x for x in args if isinstance(x, Tensor | list)]
    kind = (op, repr(sizes), args[0] if isinstance(args[0], int) else None)
    calls[kind] += 1
    return (*kind, calls[kind])


def _deciding(name: str, args: Any) -> list[Tensor]:
    """Return the inputs on which a choice depends."""
    if name in _RANDOM:
        return []
    inputs = tensors_in(args[1] if name in _SLOPES else args)
    return [x for x in inputs if x.is_floating_point() and x.layout == torch.strided]


def _followed(name: str, own: Any, chosen: Tensor, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Return the op's `own` result, with the recorded choice written into it."""
    if isinstance(own, Tensor):
        if own.shape != chosen.shape:
            return chosen.to(own, copy=True) if name == "nms" else own
        own.copy_(chosen)
        if name in _UNIFORM and chosen.numel() and chosen.max() < 1:  # rounding must not reach 1
            own.clamp_(max=1 - torch.finfo(own.dtype).eps / 2)
        return own
    values, indices = own
    if indices.shape != chosen.shape:
        return own
    indices.copy_(chosen)
    if name == "native_dropout":
        values.copy_(args[0] * indices * (1 / (1 - args[1]) if args[1] < 1 else 0))
    elif name in _PICKS and args[0].dim():
        position = 2 if name in ("topk", "kthvalue") else 1
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        places = indices if indices.dim() == args[0].dim() else indices.unsqueeze(dim)
        values.copy_(args[0].gather(dim, places).view(values.shape))
    return own
