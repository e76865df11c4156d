"""The ops of a step, kept so that they can be run again without the script's Python.

The tape holds what goes into the step, such as the batch, the weights and the random numbers, but
none of the activations. A tensor is noted as a `View` of a `Block` of memory, so ops that only make
views need no entry.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from amp_zoo.precision.tensors import is_dense
from amp_zoo.probe.calls import Call
from amp_zoo.probe.frames import Line
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.ops import WIDE
from amp_zoo.probe.twins import memory_of

_SMALL_BYTES = 8  # a single number is copied at once, as a counter or a loss scale soon changes
_MOST_COPIED_BYTES = 1 << 26  # a replay buffer is not copied because one row is written


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    """One storage, or a whole sparse tensor.

    Attributes:
        values: What it held before the tape's first write. None if an op on the tape made it.
        is_borrowed: Whether `values` is the script's own memory, and not a copy.
        is_computed: Whether an op on the tape has written it.
        is_blank: Whether it comes from `torch.empty`, and no op has written it yet.
        is_read: Whether it holds integers that the script's Python has read.
        is_half: Whether half precision has touched it, or what it was computed from.
        is_gradient: Whether it follows from the gradient that `backward()` began with.
        is_stored_gradient: Whether it is the `.grad` of a weight.
        layer: If it is a matrix of weights, the name of the module that last used it, or "".
        promoted_at: If it is fp32 only because half met fp32 outside any module, the line of that.
        unseen: If code that the probe cannot follow has computed it, a phrase that says so.
    """

    dtype: torch.dtype
    device: torch.device
    size: int  # in bytes
    values: Any = None
    is_borrowed: bool = False
    is_computed: bool = False
    is_blank: bool = False
    is_read: bool = False
    is_half: bool = False
    is_weight: bool = False
    is_gradient: bool = False
    is_stored_gradient: bool = False
    layer: str | None = None
    unseen: str | None = None
    promoted_at: Line | None = None

    @classmethod
    def like(cls, tensor: Tensor) -> "Block":
        """Return a block with no values, for a tensor of which only the shape matters."""
        size = tensor.untyped_storage().nbytes() if is_dense(tensor) else 0
        return cls(tensor.dtype, tensor.device, size, is_half=tensor.dtype in WIDE)


@dataclasses.dataclass(eq=False, slots=True)
class View:
    """A tensor, by its place in a block. A sparse one has no `stride`."""

    block: Block
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...] | None
    offset: int
    is_conj: bool

    @classmethod
    def of(cls, x: Tensor, block: Block) -> "View":
        if not is_dense(x):
            return cls(block, x.dtype, torch.Size(), None, 0, False)
        return cls(block, x.dtype, x.shape, x.stride(), int(x.storage_offset()), x.is_conj())


@dataclasses.dataclass(eq=False, slots=True)
class OuterCall:
    """One call of an outermost module."""

    name: str | None
    line: Line
    in_autocast: bool


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """One call of an op, with a `View` in place of each tensor.

    Attributes:
        results: For each tensor that it returned, its view, or None if that is not a new one.
        is_choice: Whether it makes integers from floats. Their blocks hold the script's `values`.
        has_graph: Whether autograd recorded it.
        has_twins: Whether it was computed in fp32 too.
        has_lost_dropout: Whether it had a dropout inside, which is switched off here.
        flips: If so, the fraction of its choices that fp32 makes otherwise.
        extremes: If so, and it is a sum in fp16, its least and its greatest value in fp32.
        gap: If so, and it is a sine or a cosine, its mean error.
        error: What it raised.
    """

    call: Call
    op: Any
    args: Any
    kwargs: Any
    reads: list[Block]
    writes: list[Block]
    outer: OuterCall | None
    grad_enabled: bool
    has_graph: bool
    in_autocast: bool
    results: list[View | None] = dataclasses.field(default_factory=list)
    is_choice: bool = False
    has_twins: bool = False
    has_lost_dropout: bool = False
    flips: Tensor | float | None = None
    extremes: tuple[Tensor, Tensor] | None = None
    gap: Tensor | None = None
    error: Exception | None = None

    @property
    def changes_float_dtype(self) -> bool:
        dtypes = {x.dtype for x in (*self.reads, *self.writes)}
        return self.call.is_cast and len(dtypes) == 2 and all(x.is_floating_point for x in dtypes)

    def views(self) -> list[View]:
        values = (*self.args, *self.kwargs.values())
        items = (item for x in values for item in (x if isinstance(x, list) else [x]))
        return [x for x in items if isinstance(x, View)]


@dataclasses.dataclass(eq=False, slots=True)
class Mark:
    """A moment at which some tensors matter.

    | `kind`   | `views` are                                        | `name` is                |
    |----------|----------------------------------------------------|--------------------------|
    | enter    | a module's inputs                                  | the module's             |
    | leave    | its outputs                                        | the module's             |
    | output   | a result that is compared with fp32                | what to call it          |
    | loss     | what goes into `backward()`, without the scale     | "loss"                   |
    | seed     | the gradients that `backward()` begins with        |                          |
    | gradient | what arrives at one weight                         | the weight's             |

    If the twins were on, `measured` compares the script's values with theirs: for a gradient, by
    the norms of the gap, the twin and the real one; for the rest, by a sample of each.
    """

    kind: Literal["enter", "leave", "output", "loss", "seed", "gradient"]
    name: str
    views: list[View]
    outer: OuterCall | None = None
    is_outermost: bool = False  # for `enter`
    is_handed_on: bool = False  # an output that goes into a collective or a random draw
    measured: tuple[Tensor, ...] | None = None

    @property
    def reads(self) -> list[Block]:
        return [view.block for view in self.views]


Item = Entry | Mark


class Tape:
    """The entries and marks so far, and the block that stands for each of the script's storages."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.input_bytes = 0  # since it was last shortened
        self._blocks: weakref.WeakKeyDictionary[Any, Block] = weakref.WeakKeyDictionary()
        # By storage, the line at which half met fp32. Unlike a block, that outlasts the step.
        self.promotions: weakref.WeakKeyDictionary[Any, Line | None] = weakref.WeakKeyDictionary()
        self.gradients: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of `.grad`s
        self._sparse_blocks = WeakTensorKeyDictionary()

    def block_of(self, tensor: Tensor) -> Block | None:
        if not is_dense(tensor):
            return self._sparse_blocks.get(tensor)
        storage = tensor.untyped_storage()
        block = self._blocks.get(storage)
        return block if block is not None and block.size == storage.nbytes() else None

    def view_of(self, tensor: Tensor) -> View:
        """Return a tensor's view. If the tape did not make it, it becomes an input of the step."""
        return View.of(tensor, self.block_of(tensor) or self.add_input(tensor))

    def add_block(self, tensor: Tensor) -> Block:
        """Let a new block stand for a tensor's memory."""
        block = Block.like(tensor)
        if is_dense(tensor):
            self._blocks[tensor.untyped_storage()] = block
        else:
            self._sparse_blocks[tensor] = block
        return block

    def add_input(self, tensor: Tensor, may_copy: bool = True) -> Block:
        """Take a tensor's values as given, however they came about."""
        block = self.add_block(tensor)
        self.hold_values(block, tensor, may_copy)
        self.input_bytes += block.size
        if is_dense(tensor):
            block.is_stored_gradient = tensor.untyped_storage() in self.gradients
            block.promoted_at = self.promotions.get(tensor.untyped_storage())
        return block

    def hold_values(self, block: Block, tensor: Tensor, may_copy: bool = True) -> None:
        values = memory_of(tensor.detach()) if is_dense(tensor) else tensor.detach()
        block.is_borrowed = not (may_copy and 0 < block.size <= _SMALL_BYTES)
        block.values = values if block.is_borrowed else values.clone()
        if block.is_borrowed and type(tensor) is Tensor:
            live_bytes.borrow(values)

    def before_write(self, tensor: Tensor) -> bool:
        """Copy the values that the tape has borrowed from a tensor. Return false if it cannot."""
        block = self.block_of(tensor)
        if block is not None and block.is_borrowed and isinstance(block.values, Tensor):
            if block.size > _MOST_COPIED_BYTES:
                return False
            block.values, block.is_borrowed = block.values.clone(), False
        return True

    def before_free(self, storage: Any) -> None:
        """Copy the values that the tape has borrowed from a storage that is about to shrink."""
        block = self._blocks.pop(storage, None)
        if block is not None and block.is_borrowed and isinstance(block.values, Tensor):
            block.values, block.is_borrowed = block.values.clone(), False

    def forget(self, tensor: Tensor) -> None:
        """Let later ops take a tensor as given."""
        if is_dense(tensor):
            self._blocks.pop(tensor.untyped_storage(), None)
        else:
            self._sparse_blocks.pop(tensor, None)

    def live_blocks(self) -> set[Block]:
        return {*self._blocks.values(), *self._sparse_blocks.values()}

    def keep_only(self, blocks: set[Block], calls: set[OuterCall]) -> None:
        """Drop all that these blocks do not come from, and all marks but those of some calls."""
        self.input_bytes = 0
        marks = [x for x in self.items if isinstance(x, Mark) and x.outer in calls]
        marks = [x for x in marks if x.kind == "output"]
        self.items = needed_for(self.items, marks, blocks) if blocks else []
        for table in (self._blocks, self._sparse_blocks):
            for key in [key for key, block in table.items() if block not in blocks]:
                del table[key]


def needed_for(
    items: list[Item], targets: Iterable[Item], blocks: Iterable[Block] = ()
) -> list[Item]:
    """Return the targets and the entries that they depend on, in order, with the modules' marks."""
    wanted, needed = set(targets), set(blocks)
    found: list[Item] = []
    for item in reversed(items):
        if item in wanted or (isinstance(item, Entry) and not needed.isdisjoint(item.writes)):
            found.append(item)
            needed.update(item.reads)
    chosen, calls = set(found), {x.outer for x in found}
    return [x for x in items if x in chosen or (_is_a_modules(x) and x.outer in calls)]


def entries_in(items: Iterable[Item]) -> Iterator[Entry]:
    return (x for x in items if isinstance(x, Entry))


def _is_a_modules(item: Item) -> bool:
    return isinstance(item, Mark) and item.kind in ("enter", "leave")
