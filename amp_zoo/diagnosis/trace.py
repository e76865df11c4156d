"""Record the ops of one pass, each with the module and the line that called it."""

import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from amp_zoo.diagnosis.source import Line, calling_lines, current_frames, places_of
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, tensors_in

HALF_OR_COMPLEX_HALF = (*HALF_DTYPES, torch.complex32)
_FRIENDLY_NAMES = {
    "_to_copy": "to",
    "addmm": "linear",
    "native_batch_norm": "batch_norm",
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
}


class MeasurementError(RuntimeError):
    """The diagnoser's own code failed. That says nothing about the model."""


class Site(NamedTuple):
    """The calls of one op from one place in one module. A loop makes many calls at one site."""

    module: str | None
    line: Line | None
    op: str
    in_backward: bool


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Value:
    """The content of one block of memory. Values link the calls into a data-flow graph."""

    maker: "Call | None"  # None if it was there before the pass


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Call:
    """One call of an op. In backward, `module` and `line` are those of the forward call."""

    index: int
    op: str
    module: str | None  # None is outside the modules that were handed over
    line: Line | None
    caller: Line | None = None  # the user's line, if `line` is in a library
    outsider: nn.Module | None = None  # the module that ran it, if that was not handed over
    in_backward: bool = False
    origin: "Call | None" = None  # in backward, the forward call that is being differentiated
    applied_in: str | None = None  # the module that applied the custom Function which ran it
    function: Any = None  # the custom Function whose backward ran it
    makes_half: bool = False  # it computes a half tensor, and so may round
    detaches: bool = False  # it casts a tensor that needs a gradient, without a graph
    is_scaled: bool = False  # its result is proportional to the loss scale
    flops: int = 0
    inputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def is_cast(self) -> bool:
        return self.op == "_to_copy"

    @property
    def site(self) -> Site:
        return Site(self.module, self.line, self.op, self.in_backward)

    @property
    def friendly_op(self) -> str:
        return _FRIENDLY_NAMES.get(self.op, self.op)

    def makers(self) -> list["Call"]:
        """Return the calls that made its inputs."""
        return [value.maker for value in self.inputs if value.maker is not None]


Runner = Callable[[Any, Any, Any], Any]  # (op, args, kwargs) -> result
Handler = Callable[[Call, Any, Any, Any], Any]  # (call, op, args, kwargs) -> result


def run_op(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


def as_handler(runner: Runner = run_op) -> Handler:
    """Return a handler that runs each op through `runner`."""
    return lambda _, op, args, kwargs: runner(op, args, kwargs)


class Trace:
    """The calls of one pass. Give it to `torch_private.intercepted`, inside `following_modules`.

    The `handler` runs each op. Other code observes the pass by adding functions to the lists
    `before_op`, `after_op`, `before_module` and `after_module`.
    """

    def __init__(self, handler: Handler, modules: Mapping[str, nn.Module]) -> None:
        self.calls: list[Call] = []
        self.half_dtype: torch.dtype | None = None  # of the first half result
        self.raised: Call | None = None  # the last op, if it raised
        self.own_error: Exception | None = None  # raised by a handler or observer, not the model
        self.output_dtypes: dict[str, list[torch.dtype]] = {}  # in the order of returning
        self.before_op: list[Callable[[Any, Any, Any], None]] = []
        self.after_op: list[Callable[[Call, Any, Any, Any, Any], None]] = []
        # These get the module's name (None if it was not handed over), and its inputs or output.
        self.before_module: list[Callable[[str | None, nn.Module, Any], None]] = []
        self.after_module: list[Callable[[str | None, nn.Module, Any], Any]] = []
        self._handler, self._modules = handler, modules
        self._names = {id(module): name for name, module in modules.items()}
        self._thread = threading.get_ident()
        self._stack: list[_Frame] = []
        self._by_node: dict[int, Call] = {}
        self._modules_at: dict[tuple[Line | None, str], set[str]] = defaultdict(set)
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()

    @property
    def depth(self) -> int:
        """The number of modules that are running."""
        return len(self._stack)

    @property
    def module(self) -> str | None:
        """The innermost running module of those that were handed over."""
        return self._stack[-1].name if self._stack else None

    def maker_of(self, tensor: Tensor) -> Call | None:
        """Return the call that last wrote `tensor`, or None if none of this pass did."""
        values = [self._values.get(storage) for storage in _storages([tensor])]
        return values[0].maker if values and values[0] else None

    def half_flops_fraction(self) -> float:
        """Return the fraction of the FLOPs of convolutions and matmuls that ran in half."""
        rnns = {  # the emulation computes these in fp32, from half inputs and weights
            name
            for name, dtypes in self.output_dtypes.items()
            if isinstance(self._modules[name], nn.RNNBase) and set(dtypes) & set(HALF_DTYPES)
        }
        half = sum(call.flops for call in self.calls if call.makes_half or call.module in rnns)
        return half / max(sum(call.flops for call in self.calls), 1)

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        """Follow all module calls, by global hooks, which also see TorchScript and outsiders."""
        with (
            register_module_forward_pre_hook(self.guarded(self._enter)),
            register_module_forward_hook(self.guarded(self._leave), always_call=True),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            yield

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of ours that runs inside the pass, so that its errors count as ours."""

        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                self.own_error = self.own_error or error
                raise

        return call

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        call = self.guarded(self._begin)(op, args, kwargs)
        try:
            result = self._handler(call, op, args, kwargs)
        except Exception as error:
            self.raised = call
            op(*args, **kwargs)  # if the op itself raises, the error is the model's
            self.own_error = self.own_error or error
            raise
        self.guarded(self._end)(call, op, args, kwargs, result)
        return result

    def _is_in_pass(self) -> bool:
        """Return whether the calling thread is part of the pass. A GPU's backward has its own."""
        return threading.get_ident() == self._thread or torch_private.IN_BACKWARD

    def _enter(self, module: nn.Module, args: Any) -> None:
        if not self._is_in_pass():
            return
        name = self._names.get(id(module))
        outer = self._stack[-1] if self._stack else _Frame()
        frame = outer._replace(name=name, outsider=None)
        if name is None:
            outsider = module if outer.name is None and outer.outsider is None else outer.outsider
            frame = outer._replace(outsider=outsider)
        if outer.applied_in is None and torch_private.is_in_custom_forward():
            frame = frame._replace(applied_in=outer.name)
        self._stack.append(frame)
        for observer in self.before_module:
            observer(name, module, args)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._is_in_pass():
            return None
        name = self._names.get(id(module))
        if name is not None and name not in self.output_dtypes:
            self.output_dtypes[name] = [x.dtype for x in tensors_in(output)]
        for observer in self.after_module:
            if (replaced := observer(name, module, output)) is not None:
                output = replaced
        self._stack.pop()
        return output

    def _begin(self, op: Any, args: Any, kwargs: Any) -> Call:
        for observer in self.before_op:
            observer(op, args, kwargs)
        self.raised = None
        self.calls.append(self._describe(op_name(op)))
        return self.calls[-1]

    def _end(self, call: Call, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if is_view(op) and call.op != "lift_fresh":  # that is how torch.tensor() makes a tensor
            return
        results = op_tensors(args[:1] if result is None else [result])
        call.inputs = [self._values.setdefault(x, Value(None)) for x in _storages(args)]
        self._values.update((x, Value(call)) for x in _storages(results))
        if is_view(op):
            return
        call.is_scaled = any(maker.is_scaled for maker in call.makers())
        call.makes_half = any(x.dtype in HALF_OR_COMPLEX_HALF for x in results)
        if self.half_dtype is None and call.makes_half:
            self.half_dtype = next((x.dtype for x in results if x.dtype in HALF_DTYPES), None)
        if call.op in ("mm", "addmm", "bmm"):  # torch's own formula takes longer than small ones do
            call.flops = 2 * results[0].numel() * op_tensors(args)[-1].shape[-2]
        else:
            call.flops = torch_private.count_flops(op, args, kwargs, result)
        if call.is_cast and not torch.is_grad_enabled() and not call.in_backward:
            call.detaches = args[0].requires_grad
        for observer in self.after_op:
            observer(call, op, args, kwargs, results)

    def _describe(self, op: str) -> Call:
        node = torch_private.running_node()
        if node is None:
            return self._forward_call(op, self.module)
        # The first op of a custom Function may add a node of its own, as autocast's casts do.
        origin = self._by_node.get(node) or self._by_node.get(node + 1)
        function = torch_private.running_custom_function()
        call = self._recomputed_call(op, origin)
        if call is None:
            call = Call(len(self.calls), op, None, None, in_backward=True)
            if origin:
                call.module = origin.module if origin.applied_in is None else origin.applied_in
                call.line, call.caller, call.outsider = origin.line, origin.caller, origin.outsider
            if function:
                written = (x for x in current_frames() if x.f_code.co_name == "backward")
                call.line = calling_lines(places_of(written))[0] or call.line
            call.origin = origin
        if function and origin:
            call.function = function
            call.applied_in = origin.module if origin.applied_in is None else origin.applied_in
        return call

    def _recomputed_call(self, op: str, origin: Call | None) -> Call | None:
        """Describe a forward op that activation checkpointing runs again during backward."""
        if self._stack:
            return self._forward_call(op, self.module)
        if origin and torch.is_grad_enabled():  # a plain function, inside the module that it is in
            line, _ = calling_lines(places_of(current_frames()))
            if around := [x for x in self._modules_at[line, op] if is_inside(origin.module, x)]:
                return self._forward_call(op, max(around, key=len))
        return None

    def _forward_call(self, op: str, module: str | None) -> Call:
        line, caller = calling_lines(places_of(current_frames()))
        frame = self._stack[-1] if self._stack else _Frame()
        call = Call(len(self.calls), op, module, line, caller, frame.outsider)
        call.applied_in = frame.applied_in
        self._by_node.setdefault(torch_private.newest_node(), call)
        if module is not None:
            self._modules_at[line, op].add(module)
        return call


class _Frame(NamedTuple):
    """A running module. The fields are those of `Call`."""

    name: str | None = None
    outsider: nn.Module | None = None
    applied_in: str | None = None


def is_inside(name: str | None, parent: str) -> bool:
    """Return whether the module `name` is `parent` or one of its descendants."""
    return name is not None and (not parent or f"{name}.".startswith(f"{parent}."))


@functools.cache
def op_name(op: Any) -> str:
    return op.overloadpacket.__name__


is_view = functools.cache(torch_private.only_views)


def op_tensors(values: Any) -> list[Tensor]:
    """Return the tensors among an op's arguments or results. It is `tensors_in`, but quicker."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += op_tensors(value)
    return found


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _storages(values: Any) -> list[Any]:
    return [x.untyped_storage() for x in op_tensors(values) if is_dense(x)]
