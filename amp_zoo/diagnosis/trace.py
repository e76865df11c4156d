"""Record the ops of one pass, each with the module and the line that called it."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, is_dense, tensors_in
from amp_zoo.precision.torch_private.ops import facts_of
from amp_zoo.probe import attention
from amp_zoo.probe.calls import Call, CallSites, Value
from amp_zoo.probe.ops import WIDE, count_flops, op_tensors, run_op, without_inner_dropout


class MeasurementError(RuntimeError):
    """The diagnoser's own code failed. That says nothing about the model."""


Runner = Callable[[Any, Any, Any], Any]  # (op, args, kwargs) -> result
Handler = Callable[[Call, Any, Any, Any], Any]  # (call, op, args, kwargs) -> result


def with_fp32_attention(runner: Runner) -> Runner:
    """Return a runner that also takes fp32 inputs for CUDA's half-only attention kernels."""

    def run(op: Any, args: Any, kwargs: Any) -> Any:
        return (run_op if facts_of(op).name in attention.HALF_ONLY else runner)(op, args, kwargs)

    return run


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
        self.sites = CallSites()
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()

    @property
    def depth(self) -> int:
        """The number of modules that are running."""
        return self.sites.depth

    def maker_of(self, tensor: Tensor) -> Call | None:
        """Return the call that last wrote `tensor`, or None if none of this pass did."""
        values = [self._values.get(storage) for storage in _storages([tensor])]
        return values[0].maker if values and values[0] else None

    def half_flops_fraction(self) -> float:
        """Return the fraction of the FLOPs of convolutions and matmuls that ran in half."""
        half, total = count_half_flops(self.calls, self.output_dtypes, self._modules)
        return half / max(total, 1)

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        """Follow module calls by global hooks, which see TorchScript and foreign modules too."""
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
        call = self.guarded(self.sites.describe)(facts_of(op).name)
        return self.run(call, op, *without_inner_dropout(op, args, kwargs))

    def run(self, call: Call, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op through the handler and the observers, as the next call of this pass."""
        self.guarded(self._begin)(call, op, args, kwargs)
        try:
            result = self._handler(call, op, args, kwargs)
        except Exception as error:
            self.raised = call
            if not isinstance(error, torch.OutOfMemoryError | MemoryError):
                run_op(op, args, kwargs)  # if the op itself raises, the error is the model's
            self.own_error = self.own_error or error
            raise
        self.guarded(self._end)(call, op, args, kwargs, result)
        return result

    def _is_in_pass(self) -> bool:
        """Return whether the calling thread is part of the pass. A GPU's backward has its own."""
        return threading.get_ident() == self._thread or torch_private.IN_BACKWARD

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._is_in_pass():
            self.enter(self._names.get(id(module)), module, args)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        return (
            self.leave(self._names.get(id(module)), module, output) if self._is_in_pass() else None
        )

    def enter(self, name: str | None, module: nn.Module, args: Any) -> None:
        self.sites.enter(name, module)
        for observer in self.before_module:
            observer(name, module, args)

    def leave(self, name: str | None, module: nn.Module, output: Any) -> Any:
        """Note that a module has returned. Return its output, which an observer may replace."""
        if name is not None and name not in self.output_dtypes:
            self.output_dtypes[name] = [x.dtype for x in tensors_in(output)]
        for observer in self.after_module:
            if (replaced := observer(name, module, output)) is not None:
                output = replaced
        self.sites.leave()
        return output

    def _begin(self, call: Call, op: Any, args: Any, kwargs: Any) -> None:
        for observer in self.before_op:
            observer(op, args, kwargs)
        self.raised, call.index = None, len(self.calls)
        self.calls.append(call)

    def _end(self, call: Call, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if (
            facts_of(op).is_view and call.op != "lift_fresh"
        ):  # that is how torch.tensor() makes a tensor
            return
        results = op_tensors(args[:1] if result is None else [result])
        call.inputs = [self._values.setdefault(x, Value(None)) for x in _storages(args)]
        self._values.update((x, Value(call)) for x in _storages(results))
        if facts_of(op).is_view:
            return
        call.is_scaled = any(maker.is_scaled for maker in call.makers())
        call.makes_half = any(x.dtype in WIDE for x in results)
        if self.half_dtype is None and call.makes_half:
            self.half_dtype = next((x.dtype for x in results if x.dtype in HALF_DTYPES), None)
        call.flops = count_flops(op, args, kwargs, result)
        if call.is_cast and not torch.is_grad_enabled() and not call.in_backward:
            call.detaches = args[0].requires_grad
        for observer in self.after_op:
            observer(call, op, args, kwargs, results)


def count_half_flops(
    calls: Iterable[Call],
    output_dtypes: Mapping[str, list[torch.dtype]],
    modules: Mapping[str, nn.Module],
) -> tuple[int, int]:
    """Return the FLOPs of some calls that ran in half, and those of all."""
    rnns = {  # the emulation computes these in fp32, from half inputs and weights
        name
        for name, dtypes in output_dtypes.items()
        if isinstance(modules.get(name), nn.RNNBase) and set(dtypes) & set(HALF_DTYPES)
    }
    counted = [x for x in calls if x.flops]
    half = sum(x.flops for x in counted if x.makes_half or x.module in rnns)
    return half, sum(x.flops for x in counted)


def _storages(values: Any) -> list[Any]:
    return [x.untyped_storage() for x in op_tensors(values) if is_dense(x)]
