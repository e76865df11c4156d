"""Run the recorded calls that some results depend on, as often as a diagnosis needs."""

import builtins
import contextlib
import functools
import itertools
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.check.names import ModuleNames
from amp_zoo.check.replay.recorder import set_random_state
from amp_zoo.check.replay.tape import Node, Role, Setting, Slot, ancestors, rebuilt
from amp_zoo.diagnosis.source import Line
from amp_zoo.precision import torch_private
from amp_zoo.precision.fp32_set import Fp32Set
from amp_zoo.precision.tensors import HALF_DTYPES, map_tensors, model_device, tensors_in
from amp_zoo.precision.torch_private import watching


class Replay:
    """The calls behind some nodes, and the script's modules under the script's names.

    Attributes:
        nodes: In the order in which they ran.
        variables: By name in `root`, the script's expression for each module, and the module.
        root: A parent of these modules, so that a layer's name is like "model.head".
        aliases: By a parameter's id, what to use in its place.
        scale_factor: Multiplies the loss scale of the outputs that go into `autograd.grad`.
        fp32_sets: Those of the script's `amp_zoo.autocast` blocks. Remove them after backward.
    """

    def __init__(self, targets: Sequence[Node], names: ModuleNames, device_type: str) -> None:
        self.nodes, self.device_type = ancestors(targets), device_type
        self.variables = _variables(self.modules, names)
        self.root = _nested({name: module for name, (_, module) in self.variables.items()})
        self.aliases: dict[int, nn.Parameter] = {}
        self.fp32_sets: list[Fp32Set] = []
        self.scale_factor = 1.0
        self._upcasts_inputs = False
        # The diagnoser chooses the loss scale. But the script divides such gradients by its own.
        self._kept_scalings = set(ancestors(x for x in self.nodes if x.role is Role.GRADIENT))

    @property
    def modules(self) -> list[nn.Module]:
        """The outermost modules that ran."""
        return list(dict.fromkeys(module for node in self.nodes for module in node.modules))

    @property
    def unseen_nodes(self) -> list[int]:
        """Autograd's nodes that feed these calls, but whose own calls are not on the tape."""
        return [number for node in self.nodes for number in node.unseen_nodes]

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return next((x.setting.autocast for x in self.nodes if x.setting.autocast), None)

    @property
    def constants(self) -> list[Any]:
        """All that goes into the calls from outside: tensors, numbers and other objects."""
        leaves: list[Any] = []

        def collect(leaf: Any) -> Any:
            leaves.append(leaf)
            return leaf

        rebuilt([node.arguments for node in self.nodes], collect)
        return [x for x in leaves if not isinstance(x, Slot)]

    def half_weights(self, trained_only: bool) -> list[nn.Parameter]:
        weights = (x for module in self.modules for x in module.parameters())
        half = (x for x in weights if x.dtype in HALF_DTYPES)
        return [x for x in half if x.requires_grad or not trained_only]

    def run(self, before_node: Callable[[Node], None], upcasts_inputs: bool) -> dict[Node, Any]:
        """Make the calls, each in the modes that it had, and return each one's tensors."""
        self._upcasts_inputs = upcasts_inputs
        results: dict[Node, list[Tensor]] = {}
        copies: dict[int, Tensor] = {}
        for setting, nodes in itertools.groupby(self.nodes, key=lambda x: x.setting):
            with self._modes(setting):
                for node in nodes:
                    before_node(node)
                    results[node] = self._call(node, results, copies)
        return results

    @contextlib.contextmanager
    def _modes(self, setting: Setting) -> Iterator[None]:
        dtype, caches = setting.autocast, setting.caches_weights
        with contextlib.ExitStack() as stack:
            for model, patterns in setting.fp32_sets:
                self.fp32_sets.append(Fp32Set(model, patterns, self.device_type))
                stack.callback(self.fp32_sets[-1].end_forward)  # checkpointing needs it in backward
            stack.enter_context(torch.autocast(self.device_type, dtype, dtype is not None, caches))
            stack.callback(torch.clear_autocast_cache)
            yield

    def _call(self, node: Node, results: dict[Node, Any], copies: dict[int, Tensor]) -> Any:
        def to_value(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return results[leaf.node][leaf.index]
            if not isinstance(leaf, Tensor) or leaf.requires_grad:
                return self.aliases.get(id(leaf), leaf)
            if self._upcasts_inputs and leaf.dtype in HALF_DTYPES:
                with torch_private.unobserved():
                    return copies.setdefault(id(leaf), leaf.float())
            if node.role is Role.CALL and not node.modules and not leaf.is_inference():
                return leaf
            with torch_private.unobserved():  # the call may write into it
                return copies.setdefault(id(leaf), leaf.clone())

        args, kwargs = rebuilt(node.arguments, to_value)
        if node.role is Role.SCALE:
            is_kept = node in self._kept_scalings
            return [args[0] * (args[1] * self.scale_factor) if is_kept else args[0]]
        function = node.function
        while (
            isinstance(function, nn.Module)
            and (inner := watching.wrapped_module(function)) is not None
        ):
            # DataParallel and DDP move the inputs themselves. The rest of their work is not wanted.
            function, device = inner, model_device(inner)
            args, kwargs = map_tensors(functools.partial(Tensor.to, device=device), (args, kwargs))
        set_random_state(self.device_type, node.random_state)
        with torch.set_grad_enabled(node.grad_enabled):
            result = _caller_at(node.line)(function, args, kwargs)
        return [args[0]] if node.role is Role.WRITE else tensors_in(result)


@functools.cache
def _caller_at(line: Line) -> Callable[[Any, Any, Any], Any]:
    """Return a function that makes a call from the script's own line, so findings point there."""
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    moved = code.replace(co_filename=line.file, co_firstlineno=line.number)
    return types.FunctionType(moved, {"__builtins__": builtins})


def _variables(
    modules: Iterable[nn.Module], names: ModuleNames
) -> dict[str, tuple[str, nn.Module]]:
    owners = {parent: name for name, parent in map(names.owner_of, modules)}
    inner = {x for parent in owners for x in parent.modules() if x is not parent}
    variables: dict[str, tuple[str, nn.Module]] = {}
    for module, expression in owners.items():
        if module not in inner:
            name = re.sub(r"\W+", ".", expression).strip(".")
            while any(_overlap(name, other) for other in variables):
                name = name.replace(".", "_") + "_"
            variables[name] = expression, module
    return variables


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def _nested(modules: dict[str, nn.Module]) -> nn.Module:
    """Return a parent in which each module has its name, which may have dots."""
    groups: dict[str, dict[str, nn.Module]] = {}
    for name, module in modules.items():
        first, _, rest = name.partition(".")
        groups.setdefault(first, {})[rest] = module
    return torch_private.as_one_module(
        {name: group[""] if "" in group else _nested(group) for name, group in groups.items()}
    )
