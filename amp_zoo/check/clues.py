"""What the diagnosis of a model's fault tells its cure, beyond the finding's kind and line."""

import dataclasses
import inspect
import itertools
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.locate import Damage
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.calls import is_inside
from amp_zoo.probe.frames import Line
from amp_zoo.probe.names import Variable
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Entry


@dataclasses.dataclass(frozen=True)
class FaultyOp:
    """An op in the user's own code that does harm in half.

    Attributes:
        inputs: How many floating-point tensors it takes.
        is_autocast: Whether autocast would make it half whatever its inputs are.
    """

    line: Line
    inputs: int
    is_cast: bool
    is_autocast: bool


@dataclasses.dataclass(frozen=True)
class Layers:
    """The layers of one model that must run in fp32.

    Attributes:
        homes: As in `Variable`.
        names: As in `model.named_modules()`.
        paths: What follows the model in the code that gets each, like ".blocks[0].norm".
        tied_weights: The names of their half weights that other layers use too.
        cast_back_to: The dtype that later layers need, if no autocast casts for them.
    """

    homes: Sequence[tuple[str, Line]]
    names: list[str]
    paths: list[str]
    has_half_weights: bool
    tied_weights: list[str]
    cast_back_to: torch.dtype | None


@dataclasses.dataclass(frozen=True)
class Clues:
    """Each is there only where it applies.

    Attributes:
        damage: What half does to the values, like "overflow".
        is_cheap: Whether most of the FLOPs in half stay so with `layers` in fp32.
        model: The name of the variable that holds the model, if its weights are half.
        function: The `backward` of a custom Function that raises.
        wanted_dtype: For an op that raises on mixed dtypes, the one that its inputs should have.
        raised_at: The user's line that calls that op.
        cast_at: The line that made the faulty tensor's module half.
        other_way: A comment on a cure that is no edit.
    """

    damage: str | None = None
    ops: Sequence[FaultyOp] = ()
    layers: Sequence[Layers] = ()
    is_cheap: bool = False
    model: str | None = None
    function: Line | None = None
    wanted_dtype: torch.dtype | None = None
    raised_at: Line | None = None
    cast_at: Line | None = None
    other_way: str = ""


@dataclasses.dataclass(frozen=True)
class FindingWithClues(Finding):
    clues: Clues = dataclasses.field(default_factory=Clues)


def faulty_ops(damages: Sequence[Damage], recording: Recording) -> list[FaultyOp]:
    """Return the ops of some damages. None at all, if a layer or a library runs one of them."""
    found = []
    for damage in damages:
        entries = [
            x for x in recording.entries if x.call.line == damage.line and not x.call.in_backward
        ]
        is_layers = any(x.is_weight and x.layer == damage.module for y in entries for x in y.reads)
        is_layers = is_layers and damage.op in ("linear", "convolution", "mm", "embedding")
        if not entries or not damage.line or damage.line.is_in_library or is_layers:
            return []
        entry = next((x for x in entries if not x.call.is_cast), entries[0])
        is_autocast = entry.in_autocast and (bool(entry.call.flops) or bool(entry.error))
        found.append(FaultyOp(damage.line, _float_inputs(entry), entry.call.is_cast, is_autocast))
    return list(dict.fromkeys(found))


def layers_of(variable: Variable, patterns: Sequence[str], recording: Recording) -> Layers:
    """Describe the modules of a variable that some patterns match."""
    modules = dict(variable.module.named_modules())
    matched = [x for x in modules if any(fnmatchcase(x, pattern) for pattern in patterns)]
    names = [x for x in matched if not any(x != y and is_inside(x, y) for y in matched)]
    weights = [x for name in names for x in modules[name].named_parameters()]
    half = [(name, x) for name, x in weights if x.dtype in HALF_DTYPES]
    uses = [id(x) for _, x in variable.module.named_parameters(remove_duplicate=False)]
    tied = [name for name, x in half if uses.count(id(x)) > 1 and len(names) == 1]
    full_names = [f"{variable.name}.{x}".rstrip(".") for x in names]

    def is_kept(entry: Entry) -> bool:
        return any(is_inside(entry.call.module, x) for x in full_names)

    later = itertools.dropwhile(lambda x: not is_kept(x), recording.entries)
    later_layers = [x for x in later if x.call.flops and not (is_kept(x) or x.call.in_backward)]
    needs_half = any(x.call.makes_half and not x.in_autocast for x in later_layers)
    paths = [_path_to(variable.module, x) for x in names]
    cast_back_to = recording.dtype if needs_half else None
    return Layers(variable.homes, names, paths, bool(half), tied, cast_back_to)


def backward_of(function: type) -> Line:
    code = inspect.unwrap(function.backward).__code__  # type: ignore[attr-defined]
    return Line(code.co_filename, code.co_firstlineno)


def _float_inputs(entry: Entry) -> int:
    views = [x for x in entry.views() if x.dtype.is_floating_point]
    return 0 if entry.call.op.endswith("_like") else len(views)


def _path_to(module: nn.Module, name: str) -> str:
    path = ""
    for part in filter(None, name.split(".")):
        if part.isidentifier():
            path += f".{part}"
        elif part.isdigit() and isinstance(module, nn.Sequential | nn.ModuleList):
            path += f"[{list(module._modules).index(part)}]"
        else:
            path += f'.get_submodule("{part}")'
        module = module.get_submodule(part)
    return path
