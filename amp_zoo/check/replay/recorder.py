"""Record each outermost module call whole, and the code between modules call by call."""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.check.callers import nearest_line
from amp_zoo.check.names import ModuleNames
from amp_zoo.check.replay.functions import call_function, first_of
from amp_zoo.check.replay.mode import BetweenModules
from amp_zoo.check.replay.tape import Node, Role, Setting, Slot, Tape
from amp_zoo.precision import torch_private, user_autocast
from amp_zoo.precision.tensors import HALF_DTYPES, tensors_in
from amp_zoo.precision.torch_private import watching

_LONGEST_EVALUATION = 16  # module calls without a gradient that stay on the tape


@dataclasses.dataclass
class Forward:
    """One call of an outermost module."""

    module: nn.Module
    node: Node
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    again: bool = False  # set by a rule that has repaired the module, to repeat the call


class Recorder(BetweenModules):
    """Fills the tape, and tells the rules of each outermost module's call.

    Args:
        names: Learns each module's name while the script's variables are at hand.
        emit: Is called with the name of an event and its arguments.
        observe: Is called before each function, and returns what to call with its result.
    """

    def __init__(
        self, names: ModuleNames, emit: Callable[..., None], observe: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.tape = Tape()
        self.device_type = "cpu"  # of the latest module's weights, or of the latest autocast
        self.block = self.blocks_entered = 0
        self.autocast_devices: set[str] = set()
        self.failure: tuple[BaseException, Node] | None = None  # the latest call that raised
        self.see_output: Callable[[nn.Module, Any], None] | None = None  # of inner modules too
        self.must_stay_awake = False
        self.has_gaps = False  # a loss has come from code that cannot be recorded
        self._names, self.emit, self._observe = names, emit, observe
        self._running: Node | None = None
        self._passes_on = False  # inner modules' calls are of no interest now
        self._calls_without_gradient = 0
        self._opened: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._facts: weakref.WeakKeyDictionary[nn.Module, _Facts] = weakref.WeakKeyDictionary()
        self._recent: collections.deque[tuple[range, Any]] = collections.deque(maxlen=256)

    @torch.compiler.disable
    def _handle(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        waiting = self._observe(function, name, args, kwargs)
        if self._depth > 1 or name == "backward":
            result = function(*args, **kwargs)
        else:
            result = call_function(self, function, name, args, kwargs)
        for see_result in waiting:
            see_result(result)
        return result

    def call_module(self, stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Answer `nn.Module.__call__`."""
        if torch.compiler.is_compiling() or self._passes_on:
            return stock(module, *args, **kwargs)
        if threading.get_ident() != self._thread:
            return stock(module, *args, **kwargs)
        if self._depth == 0:
            return self._call_outermost(stock, module, args, kwargs)
        if self._depth == 1 and self._running and not isinstance(self._running.function, nn.Module):
            self._names.learn(module)  # it runs in a custom Function, as under checkpointing
            self._running.modules.append(module)
        result = stock(module, *args, **kwargs)
        if self.see_output is not None and self._running:
            self.see_output(module, result)
        return result

    def _call_outermost(self, stock: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._is_asleep = False
        if self._is_transparent(module):
            self._enter_or_leave_mode()
            return stock(module, *args, **kwargs)
        forward, facts, versions = self._begin_forward(module, args, kwargs)
        call = functools.partial(stock, module, *args, **kwargs)
        result = self._run_whole(forward.node, call, looks_inside=facts.has_half_buffers)
        self._end_forward(forward, facts, versions, result)
        if forward.again:
            set_random_state(self.device_type, forward.node.random_state)
            return self._call_outermost(stock, module, args, kwargs)
        return result

    @torch.compiler.disable
    def _is_transparent(self, module: nn.Module) -> bool:
        """Return whether to record the calls inside a module, in place of its own."""
        inner = module
        while (wrapped := watching.wrapped_module(inner)) is not None:
            inner = wrapped
        # Under DDP, Lightning runs its `training_step` as the forward of its module.
        is_redirected = getattr(vars(inner).get("forward"), "__name__", "") == "wrapped_forward"
        return is_redirected or module in self._opened

    @torch.compiler.disable
    def _begin_forward(
        self, module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[Forward, "_Facts", list[tuple[Tensor, int]]]:
        with self.paused():
            is_new = module not in self._facts
            if is_new:
                self._names.learn(module)
                self._facts[module] = _Facts.of(module)
            facts = self._facts[module]
            self.device_type = facts.device_type or self.device_type
            is_copied = facts.writes_inputs or (is_new and facts.device_type is not None)
            node = self.new_node(module, (args, kwargs), copies=lambda _: is_copied)
            node.modules.append(module)
            node.random_state = self.random_state()
            forward = Forward(module, node)
            self.emit("before_forward", forward)
            return forward, facts, [(x, watching.version_of(x)) for x in tensors_in((args, kwargs))]

    @torch.compiler.disable
    def _end_forward(
        self, forward: Forward, facts: "_Facts", versions: list[tuple[Tensor, int]], result: Any
    ) -> None:
        with self.paused():
            node, forward.outputs = forward.node, tensors_in(result)
            facts.writes_inputs |= any(watching.version_of(x) != old for x, old in versions)
            if facts.device_type is not None:
                node.sources |= {forward.module}
            node.involves_half |= any(x.dtype in HALF_DTYPES for x in forward.outputs)
            node.involves_half |= any(x.dtype in HALF_DTYPES for x, _ in versions)
            if self.see_output is not None:
                self.see_output(forward.module, result)
            has_gradient = any(x.requires_grad for x in forward.outputs)
            self._calls_without_gradient = 0 if has_gradient else self._calls_without_gradient + 1
            if self._calls_without_gradient % _LONGEST_EVALUATION == _LONGEST_EVALUATION - 1:
                self.tape.forget(lambda tensor, _: tensor.requires_grad)
            if has_gradient or node.parents or node.involves_half:  # else it only prepared data
                self.tape.add_results(node, forward.outputs)
            self.emit("after_forward", forward)

    def apply_function(self, stock: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Answer `autograd.Function.apply`, or the call of a TorchScript function."""
        if torch.compiler.is_compiling() or self._depth or not self.is_in_own_thread:
            return stock(cls, *args, **kwargs)
        with self.paused():
            node = self.new_node(functools.partial(stock, cls), (args, kwargs))
            node.random_state = self.random_state()
        result = self._run_whole(node, functools.partial(stock, cls, *args, **kwargs))
        with self.paused():
            node.sources |= set(node.modules)
            self.tape.add_results(node, tensors_in(result))
        return result

    def _run_whole(self, node: Node, call: Callable[[], Any], looks_inside: bool = False) -> Any:
        first, blocks = torch_private.newest_node() + 1, self.blocks_entered
        self._running, self._looks_inside = node, looks_inside
        self._passes_on = self.see_output is None and isinstance(node.function, nn.Module)
        self._depth += 1
        self._enter_or_leave_mode()
        try:
            return call()
        except Exception as error:
            self.failure = error, node
            raise
        finally:
            self._running, self._looks_inside, self._passes_on = None, False, False
            self._depth -= 1
            self._enter_or_leave_mode()
            node.involves_half |= self.blocks_entered != blocks
            if isinstance(node.function, nn.Module):
                made = range(first, torch_private.newest_node() + 1)
                self._recent.append((made, weakref.ref(node.function)))

    def see_autocast(self, device_type: str) -> None:
        """Note that an enabled autocast block has been entered."""
        self.blocks_entered += 1
        self.autocast_devices.add(device_type)
        if not self._facts:  # no module has told the device yet
            self.device_type = device_type

    def forget_before_update(self, optimizer: torch.optim.Optimizer, is_alone: bool) -> None:
        """Take off the tape what an update has outdated, so that the tape does not grow.

        What another optimiser may yet train on stays, like a GAN's fakes after the critic's step.
        """
        if not self.is_in_own_thread:
            return
        self.failure = None
        if is_alone:
            self.tape.slots.clear()
            return
        weights = {id(x) for group in optimizer.param_groups for x in group["params"]}

        answers: dict[int, bool] = {}

        def is_updated(source: Any) -> bool:
            if id(source) not in answers:
                own = source.parameters() if isinstance(source, nn.Module) else [source]
                answers[id(source)] = any(id(x) in weights for x in own)
            return answers[id(source)]

        self.tape.forget(lambda x, node: x.requires_grad and not any(map(is_updated, node.sources)))

    def add_scaling(self, loss: Tensor, scaled: Tensor, scale: float) -> None:
        """Record a call of `GradScaler.scale`, which ran while paused."""
        if self.is_in_own_thread:
            self.tape.add_results(
                self.new_node(torch.mul, ((loss, scale), {}), Role.SCALE), [scaled]
            )

    def slot_for(self, tensor: Tensor) -> Slot:
        """Return a tensor's place on the tape. One that is not there gets a node of its own."""
        return self.tape.slot_of(tensor) or Slot(self.new_node(first_of, ((tensor,), {})), 0)

    def open_up(self, unseen_nodes: list[int]) -> None:
        """From now on, record the inside of the modules that made these autograd nodes.

        Their tensors left them by a hook, an attribute or an object, where the tape lost them.
        """
        for number in unseen_nodes:
            makers = [module() for made, module in self._recent if number in made]
            self._opened.update(x for x in makers if x is not None)
            self.must_stay_awake |= not makers
            self.has_gaps |= not makers
        if self._running and isinstance(self._running.function, nn.Module):
            self._opened.add(self._running.function)  # it calls backward() itself

    def new_node(
        self,
        function: Any,
        arguments: Any,
        role: Role = Role.CALL,
        copies: Callable[[Tensor], bool] = lambda _: False,
    ) -> Node:
        setting = self.setting()
        node = Node(function, nearest_line(), setting, torch.is_grad_enabled(), role)
        try:
            self.tape.link(node, arguments, copies)
        except Exception:  # a container that cannot be copied must not stop the script
            self.tape.link(node, ((), {}), copies)
            node.unseen_nodes.append(-1)
        node.involves_half |= setting.autocast is not None
        return node

    def setting(self) -> Setting:
        """Return the modes that are in force now."""
        is_on = torch.is_autocast_enabled(self.device_type)
        dtype = torch.get_autocast_dtype(self.device_type) if is_on else None
        return Setting(
            dtype if dtype in HALF_DTYPES else None,
            self.block,
            torch.is_autocast_cache_enabled(),
            tuple(user_autocast.open_blocks),
        )

    def random_state(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self.device_type != "cpu":
            states.append(torch.get_device_module(self.device_type).get_rng_state())
        return states


def set_random_state(device_type: str, states: list[Tensor] | None) -> None:
    """Put back what `Node.random_state` holds."""
    if states:
        with torch_private.unobserved():
            torch.set_rng_state(states[0])
            for state in states[1:]:
                torch.get_device_module(device_type).set_rng_state(state)


@dataclasses.dataclass
class _Facts:
    """What the recorder needs to know of a module, and would be slow to find at each call."""

    device_type: str | None  # None if it has no weights
    has_half_buffers: bool  # which may be averages that its forward updates
    writes_inputs: bool = False

    @classmethod
    def of(cls, module: nn.Module) -> "_Facts":
        weight = next(module.parameters(), None)
        has_half_buffers = any(x.dtype in HALF_DTYPES for x in module.buffers())
        return cls(None if weight is None else weight.device.type, has_half_buffers)


for _function in (
    Recorder.call_module,
    Recorder.apply_function,
    Recorder._call_outermost,
    Recorder._run_whole,
):
    watching.never_compile_on_its_own(_function)
