"""Rewrite an fp32 recording as the one that the same code would leave under CUDA's autocast.

The tape lies below autocast, where `linear` has become `addmm` and `.float()` on an fp32 tensor has
left no trace. So the result is an estimate, which errs towards running too much in half.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision.cpu.cuda_rules import CUDA_RULES, Rule
from amp_zoo.precision.torch_private.ops import facts_of
from amp_zoo.probe import ops
from amp_zoo.probe.calls import Call
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Block, Entry, Item, Mark, View

FP32 = torch.float32
_RULES = {name.partition("::")[2].partition(".")[0]: rule for name, rule in CUDA_RULES.items()}
# What the ops that autocast has a rule for have turned into when they reach the tape.
_RULES["_prelu_kernel"] = Rule.HALF
_RULES |= dict.fromkeys(
    """
    _softmax _safe_softmax _log_softmax native_group_norm _fused_rms_norm nll_loss_forward
    nll_loss2d_forward _cdist_forward _euclidean_dist _pdist_forward _ctc_loss
    multilabel_margin_loss_forward grid_sampler_2d grid_sampler_3d
    """.split(),  # noqa: SIM905
    Rule.FP32,
)
# A fused RNN sums in fp32, and hands its backward a workspace that fits one dtype alone.
_LEFT_IN_FP32 = ("rnn", "fft", "linalg", "_trilinear", "embedding_bag", "efficient_attention")
_OF_BATCH_NORM = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")


@dataclasses.dataclass(frozen=True)
class Rewritten:
    """A pass as autocast would run it.

    Attributes:
        raising: The calls that would raise. The recording gets past them.
        saved_bytes: The activations that backward needs, in fp32 and under autocast.
        weight_bytes: The half copies of weights that it needs besides.
    """

    recording: Recording
    raising: list[Call]
    saved_bytes: tuple[int, int]
    weight_bytes: int


def under_autocast(
    recording: Recording, dtype: torch.dtype, is_kept: Callable[[Call], bool] = lambda call: False
) -> Rewritten:
    """Rewrite a pass. `is_kept` tells the calls that stay in fp32."""
    return _Rewriter(recording, dtype, is_kept).rewrite()


def is_sparse_product(entry: Entry) -> bool:
    """Return whether an op multiplies by a sparse matrix, which CUDA mostly cannot do in half."""
    return entry.call.op.endswith(("mm", "mv")) and any(x.stride is None for x in entry.views())


class _Rewriter:
    def __init__(
        self, recording: Recording, half: torch.dtype, is_kept: Callable[[Call], bool]
    ) -> None:
        self._recording, self._half, self._is_kept = recording, half, is_kept
        self._items: list[Item] = []
        self._blocks: dict[Block, Block] = {}  # the half ones, by those that they stand for
        self._calls: dict[Call, Call] = {}
        self._casts: dict[Block, dict[Any, View]] = {}  # of each block, until it is written
        self._raising: list[Call] = []
        self._saved: set[tuple[Block, torch.dtype]] = set()
        self._of_backward: set[Block] = set()
        views = [y for x in recording.entries for y in x.views()]
        views += [y for x in recording.items if isinstance(x, Mark) for y in x.views]
        self._reinterpreted = {x.block for x in views if x.dtype != x.block.dtype}

    def rewrite(self) -> Rewritten:
        for item in self._recording.items:
            if isinstance(item, Entry):
                self._add(item)
            else:
                views = list(map(self._view, item.views))
                self._items.append(dataclasses.replace(item, views=views, measured=None))
        saved = [(x, x.size * dtype.itemsize // x.dtype.itemsize) for x, dtype in self._saved]
        activations = [(x, size) for x, size in saved if x.is_computed and not x.is_gradient]
        return Rewritten(
            Recording(self._items),
            self._raising,
            (sum(x.size for x in dict(activations)), sum(size for _, size in activations)),
            sum(size for x, size in saved if x.is_weight and size < x.size),
        )

    def _add(self, entry: Entry) -> None:
        dtype, facts = self._dtype_of(entry), facts_of(entry.op)
        origin = self._calls.get(entry.call.origin) if entry.call.origin else None
        call = dataclasses.replace(entry.call, origin=origin, makes_half=dtype != FP32)
        self._calls[entry.call] = call
        is_norm = "batch_norm" in facts.name
        named = ops.named_arguments(facts, entry.args, entry.kwargs)
        spared = [
            named.get(x) for x in ((*_OF_BATCH_NORM, "save_var") if is_norm else ["logsumexp"])
        ]

        def convert(value: Any) -> Any:
            if not isinstance(value, View):
                return value
            view = self._view(value)
            if value.dtype == FP32 and value.block not in entry.writes:
                view = self._cast(entry, view, FP32 if value in spared else dtype)
            if call.in_backward and value.block not in self._of_backward:
                self._saved.add((value.block, view.dtype if value.dtype == FP32 else value.dtype))
            return view

        args, kwargs = ops.map_arguments(convert, entry.args, entry.kwargs)
        if call.makes_half and "fill" in call.op:
            largest = torch.finfo(dtype).max
            args = [math.copysign(largest, x) if self._is_too_large(x) else x for x in args]
        # Beside their result, these give statistics, or the gradients of fp32 weights.
        has_one_half = is_norm or ("attention" in facts.name and not call.in_backward)
        for view in entry.results[: 1 if has_one_half else None] if call.makes_half else ():
            if view is not None and view.dtype == FP32:
                self._blocks[view.block] = dataclasses.replace(
                    view.block, dtype=dtype, size=view.block.size // 2, is_half=True
                )
        writes = [self._blocks.get(x, x) for x in entry.writes]
        for block in writes:
            self._casts.pop(block, None)
        self._of_backward.update(entry.writes if call.in_backward else ())
        results = [x and self._view(x) for x in entry.results]
        new = dataclasses.replace(
            entry, call=call, args=args, kwargs=kwargs, writes=writes, results=results
        )
        new.in_autocast, new.has_twins = not call.in_backward, False
        new.reads = [x.block for x in new.views()] if entry.reads else []
        self._items.append(new)

    def _dtype_of(self, entry: Entry) -> torch.dtype:
        """Return the dtype in which an op would take its fp32 arguments."""
        call, views = entry.call, [x for x in entry.views() if x.dtype == FP32]
        rule = _RULES.get(call.op, Rule.HALF if "_attention" in call.op else None)
        if rule is Rule.BANNED or (is_sparse_product(entry) and not call.in_backward):
            self._raising.append(call)
        if written := [x for x in views if x.block in entry.writes and "batch_norm" not in call.op]:
            dtype = self._view(written[0]).dtype
        elif not views or self._is_kept(call) or self._needs_fp32(entry):
            dtype = FP32
        elif call.origin in self._calls and (call.origin.flops or not call.flops):
            dtype = self._half if self._calls[call.origin].makes_half else FP32
        elif rule not in (None, Rule.WIDEST):
            dtype = self._half if rule is Rule.HALF else FP32
        else:  # torch promotes, and a tensor with no dimensions counts as a mere number
            deciding = views[:1] if "batch_norm" in call.op else [x for x in views if x.shape]
            is_half = all(x.block in self._blocks for x in deciding or views)
            dtype = self._half if is_half else FP32
        if dtype != FP32 and "fill" in call.op and any(map(self._is_too_large, entry.args)):
            self._raising.append(call)
        return dtype

    def _needs_fp32(self, entry: Entry) -> bool:
        values, results = (*entry.args, *entry.kwargs.values()), list(filter(None, entry.results))
        views = [*entry.views(), *results]
        return (
            any(x is FP32 for x in values)
            or any(x in entry.call.op for x in _LEFT_IN_FP32)
            or any(x.block in self._reinterpreted for x in results)
            or any(
                x.stride is None or x.dtype.is_complex or x.dtype == torch.float64 for x in views
            )
        )

    def _is_too_large(self, value: Any) -> bool:
        is_number = isinstance(value, int | float)
        return is_number and torch.finfo(self._half).max < abs(value) < math.inf

    def _view(self, view: View) -> View:
        block = self._blocks.get(view.block)
        return dataclasses.replace(view, block=block, dtype=block.dtype) if block else view

    def _cast(self, entry: Entry, view: View, dtype: torch.dtype) -> View:
        """Return a view in another dtype, after adding the op that casts it."""
        if view.dtype == dtype or view.stride is None:
            return view
        casts, key = self._casts.setdefault(view.block, {}), (view.shape, view.stride, view.offset)
        if key not in casts:
            like: Tensor = torch.empty_strided(view.shape, view.stride, device="meta").to(
                self._half
            )
            block = Block(dtype, view.block.device, like.numel() * dtype.itemsize)
            block.is_computed = block.is_half = True
            casts[key] = View(block, dtype, view.shape, like.stride(), 0, False)
            call = dataclasses.replace(self._calls[entry.call], op="_to_copy", flops=0)
            call.makes_half = dtype != FP32
            modes = entry.grad_enabled, entry.has_graph, not call.in_backward
            op, kwargs = torch.ops.aten._to_copy.default, {"dtype": dtype}
            cast = Entry(call, op, [view], kwargs, [view.block], [block], entry.outer, *modes)
            cast.results.append(casts[key])
            self._items.append(cast)
        return casts[key]
