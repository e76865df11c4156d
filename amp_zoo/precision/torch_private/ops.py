"""What an op's schema and tags say about it, and a dispatch mode that can come and go."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry

_KEYS = torch._C.DispatchKey
_VIEWS_IN_ALL_BUT_NAME = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")


@dataclasses.dataclass(frozen=True, slots=True)
class OpFacts:
    """The facts about one op that do not depend on its arguments.

    Attributes:
        arguments: Their names, in order.
        written: The names of those that it declares to write into.
        is_view: It changes no value, but at most how values are viewed.
        is_seeded: It may draw random numbers.
        has_dynamic_shape: The shape of its result depends on the values of its arguments.
        is_composite: It has no kernel, and only calls other ops.
    """

    namespace: str
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_view: bool
    is_seeded: bool
    has_dynamic_shape: bool
    has_flops: bool
    is_composite: bool


@functools.cache
def facts_of(op: Any) -> OpFacts:
    if not isinstance(op, torch._ops.OpOverload):  # such as torch.cond, which takes functions
        return OpFacts("higher_order", op.name(), (), (), False, False, False, False, False)
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    is_known = torch._C._dispatch_has_kernel(op.name())
    return OpFacts(
        op.namespace,
        name,
        tuple(x.name for x in arguments),
        tuple(x.name for x in arguments if x.alias_info and x.alias_info.is_write),
        is_view=op.is_view or torch.Tag.inplace_view in op.tags or name in _VIEWS_IN_ALL_BUT_NAME,
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in op.tags or name == "nms",
        has_flops=op.overloadpacket in flop_registry or "attention_for_cpu" in name,
        is_composite=is_known
        and op.has_kernel_for_dispatch_key(_KEYS.CompositeImplicitAutograd)
        and not op.has_kernel_for_any_dispatch_key(
            torch._C.DispatchKeySet(_KEYS.CPU).add(_KEYS.CUDA).add(_KEYS.CompositeExplicitAutograd)
        ),
    )


def call_composite(op: Any, args: Any, kwargs: Any) -> Any:
    """Run a composite op as torch itself does, so that a mode sees the ops that it calls."""
    return op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Run ops as a dispatch mode does: with no graph, no autocast and no other mode."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def is_tracing() -> bool:
    """Return whether ops are being run only for their shapes, or into a traced graph."""
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake or torch._C._get_tracing_state() is not None


class RemovableMode(TorchDispatchMode):
    """A dispatch mode that needs no `with` block, and leaves compiled code compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def set_active(self, is_active: bool) -> None:
        """Put it below this thread's other modes, or take it from among them."""
        count = torch._C._len_torch_dispatch_stack()
        others = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
        # The first push switches modes on for the thread, and the last pop switches them off.
        torch._C._push_on_torch_dispatch_stack(self)
        if not is_active:
            torch._C._pop_torch_dispatch_stack(None)
        for other in reversed(others):
            if other is not self:
                torch._C._push_on_torch_dispatch_stack(other)
