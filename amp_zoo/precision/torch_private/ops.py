"""What an op's schema and tags say about it, and a dispatch mode that can come and go."""

import contextlib
import dataclasses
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
        dropout: The name of its rate of dropout, if it is fused attention or cuDNN's RNN.
        has_statistics: It is the forward op of a BatchNorm.
        is_view: It changes no value, but at most how values are viewed.
        is_seeded: It may draw random numbers.
        has_dynamic_shape: The shape of its result depends on the values of its arguments.
        is_composite: It has no kernel, and only calls other ops.
    """

    namespace: str
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    dropout: str | None
    has_statistics: bool
    is_view: bool
    is_seeded: bool
    has_dynamic_shape: bool
    has_flops: bool
    is_composite: bool


def facts_of(op: Any) -> OpFacts:
    if (known := _facts.get(id(op))) is None:  # an op is slow to hash
        known = _facts[id(op)] = _find_facts(op), op
    return known[0]


_facts: dict[int, tuple[OpFacts, Any]] = {}


def _find_facts(op: Any) -> OpFacts:
    if not isinstance(op, torch._ops.OpOverload):  # such as torch.cond, which takes functions
        return OpFacts("higher_order", op.name(), (), (), None, *[False] * 6)
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    is_known = torch._C._dispatch_has_kernel(op.name())
    return OpFacts(
        op.namespace,
        name,
        tuple(x.name for x in arguments),
        tuple(x.name for x in arguments if x.alias_info and x.alias_info.is_write),
        next((x.name for x in arguments if x.name in ("dropout_p", "dropout")), None),
        has_statistics="backward" not in name and any(x.name == "running_mean" for x in arguments),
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


def dispatches_itself(kind: Any) -> bool:
    """Return whether a class of tensors answers ops itself, as DTensor does."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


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


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """Run a few ops of our own past every dispatch mode."""
    return torch._C._DisableTorchDispatch()


def is_capturing_graph() -> bool:
    """Return whether CUDA is capturing a graph. A wait for the device would then raise."""
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper is slow, and `__init_subclass__` does the same at no cost

    def __init_subclass__(cls) -> None:
        from torch._C._dynamo import eval_frame
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)  # nor what it calls
        eval_frame.set_code_exec_strategy(cls.__torch_dispatch__.__code__, never)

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
