"""The part of the tape that one pass consists of."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.torch_private.ops import facts_of
from amp_zoo.probe.ops import is_float8
from amp_zoo.probe.tape import Block, Entry, Item, Mark, entries_in, needed_for

_TAKE_A_MASK = (
    *("index", "index_put", "index_put_", "_index_put_impl_"),
    *("masked_select", "masked_scatter", "masked_scatter_"),
)
_DEQUANTISING = ("_to_copy", "clone", "mul", "div")
_MOST_KEPT_BYTES = 1 << 28
_LOST_ANGLES = 0.1  # the mean error of the sines


@dataclasses.dataclass(eq=False)
class Recording:
    """The entries and marks of one pass.

    Attributes:
        scale: The loss scale that the script used.
        new_inputs: For a pass that was not recorded itself, what to give the outermost modules in
            the place of this recording's inputs.
    """

    items: list[Item]
    scale: float = 1.0
    new_inputs: dict[Mark, Sequence[Tensor | None]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, items: list[Item], targets: Iterable[Item], scale: float = 1.0) -> "Recording":
        """Return what the targets depend on, with all outputs of the modules that took part."""
        targets = list(targets)
        found = needed_for(items, targets)
        calls = {x.outer for x in found} - {None}
        # What is drawn from, or sent to other ranks, between the first and the last of them counts.
        span = items[items.index(found[0]) : items.index(found[-1])] if found else []
        outputs = [x for x in span if isinstance(x, Mark) and x.kind == "output"]
        outputs = [x for x in outputs if x.outer in calls or (x.outer is None and x.is_handed_on)]
        return cls(needed_for(items, [*targets, *outputs]) if outputs else found, scale)

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return list(entries_in(self.items))

    def marks(self, kind: str) -> list[Mark]:
        return [x for x in self.items if isinstance(x, Mark) and x.kind == kind]

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """All that its ops and results read."""
        items: list[Item] = [*self.entries, *self.marks("loss"), *self.marks("output")]
        return list(dict.fromkeys(block for item in items for block in item.reads))

    @functools.cached_property
    def dtype(self) -> torch.dtype | None:
        """The half dtype that most of its ops take or give, or None if none has any."""
        blocks = (block for x in self.entries for block in (*x.reads, *x.writes))
        counts = collections.Counter(x.dtype for x in blocks if x.dtype in HALF_DTYPES)
        return counts.most_common(1)[0][0] if counts else None

    @property
    def device(self) -> torch.device:
        devices = collections.Counter(x.device for x in self.blocks)
        return max(
            devices, key=lambda x: (x.type != "cpu", devices[x]), default=torch.device("cpu")
        )

    @property
    def unseen(self) -> str | None:
        """Why a part of the pass is missing, if one is."""
        return next((x.unseen for x in self.blocks if x.unseen), None)

    @property
    def has_backward(self) -> bool:
        return bool(self.marks("gradient"))

    @property
    def has_graph(self) -> bool:
        return any(x.has_graph for x in self.entries)

    @property
    def has_twins(self) -> bool:
        return all(x.has_twins for x in self.entries)

    @property
    def flops(self) -> int:
        return sum(x.call.flops for x in self.entries)

    @property
    def has_lost_dropout(self) -> bool:
        return any(x.has_lost_dropout for x in self.entries)

    @property
    def has_lost_angles(self) -> bool:
        """Whether a sine or a cosine is nothing like fp32's, as when positions are rounded."""
        return any(x.gap is not None and float(x.gap) > _LOST_ANGLES for x in self.entries)

    @property
    def reads_gradients(self) -> bool:
        """Whether it is computed from a `.grad`, as a norm is. A scaled one may well overflow."""
        return any(x.is_stored_gradient for x in self.blocks)

    @property
    def is_scaled_inside(self) -> bool:
        """Whether its forward part takes gradients of a scaled output, as a penalty does."""
        seeds = self.marks("seed")
        forward = self.items[: self.items.index(seeds[0])] if seeds else self.items
        calls = [call for x in entries_in(forward) for call in (x.call, x.call.origin) if call]
        return any(x.scale for x in calls)

    def weight_casts(self) -> list[Entry]:
        """Return the casts by which autocast makes its half copies of the weights."""
        casts = (x for x in self.entries if x.changes_float_dtype and not x.call.in_backward)
        return [x for x in casts if x.reads[0].is_weight and x.call.makes_half and x.in_autocast]

    def float8_matmuls(self) -> list[Entry]:
        """Return the matmuls on float8 values, also those that are emulated in a wider dtype."""
        quantised = {x for x in self.blocks if is_float8(x.dtype)}
        for entry in self.entries if quantised else ():
            if entry.call.op in _DEQUANTISING and not quantised.isdisjoint(entry.reads):
                quantised.update(entry.writes)
        return [x for x in self.entries if x.call.flops and not quantised.isdisjoint(x.reads)]

    def received_gradients(self) -> list[Block]:
        """Return the gradients that came from other ranks, at the script's own loss scale."""
        seeds = {block for x in self.marks("seed") for block in x.reads}
        return [x for x in self.blocks if x.is_gradient and x.values is not None and x not in seeds]

    def shaping_choices(self) -> set[Entry]:
        """Return the choices on which a later shape depends, such as the scores before an NMS.

        The script's Python has built on those shapes, so these must stay as the script made them.
        """
        shaping: set[Block] = set()
        found = set()
        for entry in reversed(self.entries if any(x.is_choice for x in self.entries) else ()):
            decides = _deciding_shape(entry)
            if decides or any(x in shaping or x.is_read for x in entry.writes):
                if entry.is_choice:
                    found.add(entry)
                shaping.update(entry.reads if not shaping.isdisjoint(entry.writes) else ())
                shaping.update(entry.reads if any(x.is_read for x in entry.writes) else decides)
        return found

    def kept_for_later(self) -> "Recording | None":
        """Return it in a form that keeps no model alive, or None if it holds too much memory."""
        held = [x for x in self.blocks if x.values is not None and not x.is_weight]
        if sum(x.size for x in held) > _MOST_KEPT_BYTES:
            return None
        for block in self.blocks:
            if block.is_weight and block.is_borrowed and isinstance(block.values, Tensor):
                block.values = weakref.ref(block.values.untyped_storage())
        return self

    def with_inputs(self, calls: Sequence[tuple[str | None, list[Tensor]]]) -> "Recording | None":
        """Return the same ops for another batch, given each outermost module's name and inputs.

        None if the calls are others, or the shapes. What reaches the loss past any module, such as
        the labels, stays that of this recording.
        """
        marks = [x for x in self.marks("enter") if x.outer and x.is_outermost]
        waiting, new_inputs = list(calls), {}
        for mark in marks:
            while waiting and not _fits(mark, *waiting[0]):
                del waiting[0]
            if not waiting:
                return None
            # What needs a gradient is computed from the weights, and will be so again.
            new_inputs[mark] = [
                None if x.is_meta or x.grad_fn else x.detach() for x in waiting.pop(0)[1]
            ]
        return Recording(self.items, self.scale, dict(new_inputs)) if marks else None


def _fits(mark: Mark, name: str | None, inputs: list[Tensor]) -> bool:
    layouts = [(x.dtype, x.shape) for x in mark.views]
    return mark.outer is not None and (mark.outer.name, layouts) == (
        name,
        [(x.dtype, x.shape) for x in inputs],
    )


def _deciding_shape(entry: Entry) -> list[Block]:
    """Return the arguments of an op whose values decide the shape of what it reads or gives."""
    if entry.call.op in _TAKE_A_MASK:
        views = entry.views()
        fills_with_one = "put" in entry.call.op and views[-1].shape.numel() == 1
        return [x.block for x in views[1:] if x.dtype == torch.bool and not fills_with_one]
    is_dynamic = facts_of(entry.op).has_dynamic_shape and "ctc" not in entry.call.op
    return entry.reads if is_dynamic else []
