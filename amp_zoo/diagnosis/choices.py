"""Let one pass take the discrete choices and random draws of another.

A near tie that falls the other way is no fault of half precision, yet it can change all that
follows: which regions an R-CNN samples, which expert is asked, which side of a ReLU is taken. So a
half pass follows the fp32 pass wherever it came to the choice with nearly the same numbers. Where
its numbers are far off, or many results flip, it chooses for itself, and the damage shows.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision.tensors import map_tensors, tensors_in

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
_DRAWS = _UNIFORM | {
    *("randn", "randn_like", "normal", "exponential", "bernoulli", "poisson", "multinomial"),
    *("randint", "randint_like", "randperm", "random", "native_dropout"),
}

_NEAR = 0.05  # the relative error of a choice's inputs up to which it can be a near tie
_NEAR_INTEGER = 0.2  # the same for rounding to integers, as an absolute error
_FLIPPED, _FLIPPED_CONSTANTS = 0.3, 0.02  # the share of results that near ties can explain
_TIMES_THE_NOISE = 8
_MASKED = -6e4  # masks are filled with -inf, or with the lowest number of either dtype


@dataclasses.dataclass(frozen=True)
class _Choice:
    inputs: list[Tensor]
    result: Any


class Choices:
    """What a pass chose. Pass `record`, and later a `follower`, to `torch_private.intercepted`.

    With `kinks`, the slopes of ReLU, max-pooling and the like count as choices too.
    """

    def __init__(self, kinks: bool) -> None:
        self._ops = _PICKS | _TESTS | _TO_INTEGERS | _DRAWS
        self._ops |= _POOLS | _SIGNS | _SLOPES if kinks else set()
        self._made: dict[_Key, _Choice] = {}
        self._calls: Counter[_Key] = Counter()
        self._noise: dict[_Key, float] = {}
        self._flips: dict[_Key, int] = {}

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not (name := self._name(op, args, kwargs)):
            return op(*args, **kwargs)
        inputs = [x.to("cpu", copy=True) for x in _deciding(name, args)]
        result = op(*args, **kwargs)
        kept = None if name in _SLOPES else map_tensors(lambda x: x.to("cpu", copy=True), result)
        self._made[_next_key(self._calls, op, args)] = _Choice(inputs, kept)
        return result

    def follower(self, always: bool = False) -> "Follower":
        """One that follows `always` also learns how far ordinary noise moves the inputs."""
        return Follower(self, always)

    def _name(self, op: Any, args: Any, kwargs: Any) -> str | None:
        name = op.overloadpacket.__name__.removesuffix("_")
        if name not in self._ops or (name not in _DRAWS and not _deciding(name, args)):
            return None
        if name == "_to_copy" and (kwargs.get("dtype") or args[0].dtype).is_floating_point:
            return None
        is_plain_extreme = name in ("max", "min", "median") and not op.__name__.endswith(".dim")
        return None if is_plain_extreme else name


class Follower:
    def __init__(self, choices: Choices, always: bool) -> None:
        self._choices, self._always = choices, always
        self._calls: Counter[_Key] = Counter()

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not (name := self._choices._name(op, args, kwargs)):
            return op(*args, **kwargs)
        key = _next_key(self._calls, op, args)
        choice = self._choices._made.get(key)
        if choice is None or not self._is_near(key, name, _deciding(name, args), choice):
            return op(*args, **kwargs)
        if name in _SLOPES:
            return op(args[0], choice.inputs[0].to(args[1]), *args[2:], **kwargs)
        own = op(*args, **kwargs)
        if name in _COUNTED and not self._flips_few(key, own, choice.result):
            return own
        return _followed(name, own, choice.result, args, kwargs)

    def _flips_few(self, key: _Key, own: Tensor, chosen: Tensor) -> bool:
        """Near ties are the exception. If many results flip, half cannot tell the values apart."""
        if own.shape != chosen.shape:
            return True
        flips, usual = int((own.cpu().to(chosen.dtype) != chosen).sum()), self._choices._flips
        if self._always:
            usual[key] = max(usual.get(key, 0), flips)
            return True
        is_constant = self._choices._noise.get(key) == 0  # such as ids or positions
        share = _FLIPPED_CONSTANTS if is_constant else _FLIPPED
        return flips <= share * own.numel() + _TIMES_THE_NOISE * max(usual.get(key, 0), 1)

    def _is_near(self, key: _Key, name: str, inputs: list[Tensor], choice: _Choice) -> bool:
        if len(inputs) != len(choice.inputs):
            return False
        measure: Callable[[Tensor, Tensor], float] = _relative_error
        limit, noise = _NEAR, self._choices._noise
        if name in _TO_INTEGERS:
            measure, limit = _absolute_error, _NEAR_INTEGER
        error = max(map(measure, inputs, choice.inputs), default=0.0)
        if self._always:
            noise[key] = max(noise.get(key, 0.0), error)
        return self._always or error < max(limit, _TIMES_THE_NOISE * noise.get(key, 0.0))


def _next_key(calls: Counter[_Key], op: Any, args: Any) -> _Key:
    """Passes in two precisions run other casts, but the same choices in the same order."""
    sizes = [x.shape if isinstance(x, Tensor) else x for x in args if isinstance(x, Tensor | list)]
    kind = (op, repr(sizes), args[0] if isinstance(args[0], int) else None)
    calls[kind] += 1
    return (*kind, calls[kind])


def _deciding(name: str, args: Any) -> list[Tensor]:
    if name in _DRAWS:
        return []
    return [x for x in tensors_in(args[1] if name in _SLOPES else args) if x.is_floating_point()]


def _followed(name: str, own: Any, chosen: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    if isinstance(own, Tensor):
        if own.shape != chosen.shape:
            return chosen.to(own, copy=True) if name == "nms" else own
        own.copy_(chosen)
        if name in _UNIFORM and chosen.numel() and chosen.max() < 1:  # rounding must not reach 1
            own.clamp_(max=1 - torch.finfo(own.dtype).eps / 2)
        return own
    values, indices = own
    if indices.shape != chosen[1].shape:
        return own
    indices.copy_(chosen[1])
    if name == "native_dropout":
        values.copy_(args[0] * indices * (1 / (1 - args[1]) if args[1] < 1 else 0))
    elif name in _PICKS and args[0].dim():
        position = 2 if name in ("topk", "kthvalue") else 1
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        places = indices if indices.dim() == args[0].dim() else indices.unsqueeze(dim)
        values.copy_(args[0].gather(dim, places).view(values.shape))
    return own


def _gap(found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    found, wanted = (x.to(found.device, torch.float32).clamp(min=_MASKED) for x in (found, wanted))
    return (found - wanted).where(found != wanted, 0), wanted.nan_to_num(0, 0, 0)


def _relative_error(found: Tensor, wanted: Tensor) -> float:
    gap, size = (float(x.norm()) for x in _gap(found, wanted))
    return gap / size if size else math.inf if gap else 0.0


def _absolute_error(found: Tensor, wanted: Tensor) -> float:
    return float(_gap(found, wanted)[0].norm()) / math.sqrt(max(found.numel(), 1))
