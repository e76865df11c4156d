"""Measure a replayed pass: as the script ran it, at other loss scales, and against fp32."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.check.replay.replay import Replay
from amp_zoo.check.replay.sandbox import sandbox
from amp_zoo.check.replay.tape import Node, Slot
from amp_zoo.diagnosis.budget import Budget
from amp_zoo.diagnosis.half_weights import HalfPass, pass_with_half_weights
from amp_zoo.diagnosis.investigation import Investigation
from amp_zoo.diagnosis.measure import Reference
from amp_zoo.diagnosis.snapshot import Snapshot
from amp_zoo.diagnosis.subject import Autocast, LossesWithExtras, Outcome, Subject
from amp_zoo.diagnosis.trace import Trace, as_handler
from amp_zoo.diagnosis.values import norm, ratio

_TIME_LIMIT = 180  # seconds for all passes of one examination

Root = tuple[Slot, Tensor]  # what backward() was called on, and the gradient that it began with


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far one pass's gradients are from another's."""

    error: float  # of the whole gradient, relative to its norm
    lost_tensors: float  # the fraction of the weight tensors whose gradient is over half off
    zeros: float  # the fraction of the entries that have become 0

    @property
    def is_harmful(self) -> bool:
        return not self.error < 0.1 or self.lost_tensors >= 0.25


class Examination:
    """The passes over one replay. `examine` makes one.

    Attributes:
        backward_autocast: The dtype of the autocast block that backward runs in, if any.
        loss: After `as_run`, its value.
        fp32_flops: After `as_run`, the forward FLOPs that each call ran in fp32.
    """

    def __init__(
        self, replay: Replay, roots: Sequence[Root], outputs: Node | None, outside: Snapshot
    ) -> None:
        self.replay, self._roots, self._outputs, self._outside = replay, roots, outputs, outside
        self.backward_autocast: torch.dtype | None = None
        self.fp32_flops: collections.Counter[Node] = collections.Counter()
        self.dtype = replay.autocast_dtype  # None until `as_run`, if modules have their own blocks
        self.loss = math.nan
        self._starts: list[tuple[Node, int]] = []
        self._trace: Trace | None = None
        budget = Budget(_TIME_LIMIT, progress=None)
        self._subject = Subject(replay.root, self._objective, budget, users_set=[])
        if not roots:
            self._subject = self._subject.without_gradients()

    @property
    def is_forward_only(self) -> bool:
        return not self._roots

    def as_run(self, scale: float = 1.0) -> Outcome:
        """Run the pass as the script did. The first is traced: it has the ops, and their FLOPs."""
        self._subject.budget.activity = "replaying the step"
        self._starts = []
        outcome = self._subject.run(
            as_handler() if self._subject.budget.passes == 0 else None,
            self.dtype or torch.float16,  # it decides nothing: each call sets its own modes
            scale=scale,
            prepare=lambda trace: setattr(self, "_trace", trace),
            upcast_weights=False,
        )
        calls = outcome.trace.calls
        ends = [start for _, start in self._starts[1:]] + [len(calls)]
        for (node, start), end in zip(self._starts, ends, strict=False):
            in_fp32 = (x for x in calls[start:end] if not (x.makes_half or x.in_backward))
            self.fp32_flops[node] += sum(x.flops for x in in_fp32)
        self.loss = outcome.losses.get("loss", math.nan)
        self.dtype = self.dtype or outcome.trace.half_dtype
        return outcome

    def works_in_fp32(self) -> bool:
        return Reference(self._subject).fault is None

    def investigation(self) -> Investigation:
        """Return the diagnosis of this pass, ready to run."""
        return Investigation(self._subject, self.dtype, evaluates=False)

    def with_half_weights(self, dtype: torch.dtype) -> HalfPass | None:
        """Compare the pass, whose weights are half, with fp32. None if fp32 fails as well."""
        reference = Reference(self._subject).for_dtype(dtype)
        if reference.fault:
            return None
        return pass_with_half_weights(reference, dtype)

    def _objective(self, autocast: Autocast) -> Iterator[tuple[LossesWithExtras, None]]:
        self._outside.restore()
        try:
            with autocast():
                results = self.replay.run(self._note_start, self._subject.is_in_fp32)
            losses = LossesWithExtras()
            if self._outputs is not None and not self._outputs.modules:  # those are compared anyway
                losses.extras = results[self._outputs]
            if self._roots:
                losses["loss"] = _total(results, self._roots)
            del results
            with self._backward_block():
                yield losses, None
        finally:
            while self.replay.fp32_sets:
                self.replay.fp32_sets.pop().remove()

    def _note_start(self, node: Node) -> None:
        self._starts.append((node, len(self._trace.calls) if self._trace else 0))

    def _backward_block(self) -> contextlib.AbstractContextManager[Any]:
        if self.backward_autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self.replay.device_type, self.backward_autocast)


@contextlib.contextmanager
def examine(
    replay: Replay, roots: Sequence[Root] = (), outputs: Node | None = None
) -> Iterator[Examination]:
    """Examine a replay's gradients from `roots`, or else the results of the call `outputs`."""
    with sandbox(replay) as outside:
        yield Examination(replay, roots, outputs, outside)


def _total(results: dict[Node, Any], roots: Sequence[Root]) -> Tensor:
    """Return the scalar whose gradient the script's backward() computed."""
    terms = []
    for slot, gradient in roots:
        value = results[slot.node][slot.index]
        is_plain_loss = gradient.numel() == 1 and gradient.item() == 1
        terms.append(value.reshape(()) if is_plain_loss else (value.float() * gradient).sum())
    return sum(terms[1:], start=terms[0])


def has_finite_gradients(outcome: Outcome) -> bool:
    sizes = map(norm, outcome.gradients.values())
    return outcome.error is None and bool(outcome.gradients) and all(map(math.isfinite, sizes))


def gap_between(outcome: Outcome, better: Outcome) -> Gap:
    """Compare the gradients of two passes, each divided by its loss scale."""
    sizes, gaps, zeros, entries = [], [], 0, 0
    for name, exact in better.gradients.items():
        own = outcome.gradients.get(name, torch.zeros_like(exact)).float()
        sizes.append(norm(exact) / better.scale)
        gaps.append(norm(own / outcome.scale - exact.float() / better.scale))
        zeros += int(((own == 0) & (exact != 0)).sum())
        entries += int(exact.count_nonzero())
    # A gradient that is all but 0 beside the others is rounding noise, as of a bias before a norm.
    least = 1e-4 * math.hypot(*sizes)
    errors = [gap / size for gap, size in zip(gaps, sizes, strict=True) if size > least]
    return Gap(
        error=ratio(math.hypot(*gaps), math.hypot(*sizes)),
        lost_tensors=sum(x > 0.5 for x in errors) / max(len(errors), 1),
        zeros=zeros / max(entries, 1),
    )
