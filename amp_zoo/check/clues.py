"""What the diagnosis of a model's fault tells its cure, beyond the finding's kind and line."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from amp_zoo.diagnosis import wording
from amp_zoo.diagnosis.budget import OutOfTime
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.investigation import Investigation
from amp_zoo.diagnosis.locate import Damage
from amp_zoo.diagnosis.outputs import LAYERS
from amp_zoo.diagnosis.playback import Playback
from amp_zoo.diagnosis.report import Report
from amp_zoo.diagnosis.trace import MeasurementError
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.calls import is_inside
from amp_zoo.probe.frames import Line
from amp_zoo.probe.names import ModuleNames, Variable
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Block, Entry

_CHEAP_SHARE = 0.25  # of the FLOPs, which stay in half under a small cure


@dataclasses.dataclass(frozen=True)
class FaultyOp:
    """An op in the user's own code that does harm in half.

    Attributes:
        inputs: How many floating-point tensors it takes.
        is_autocast: Whether autocast would make it half whatever its inputs are.
        is_layer: Whether it is the call of a layer with weights.
    """

    line: Line
    inputs: int
    is_cast: bool
    is_autocast: bool
    is_layer: bool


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
    has_matmuls: bool
    has_half_weights: bool
    tied_weights: list[str]
    cast_back_to: torch.dtype | None


@dataclasses.dataclass(frozen=True)
class Clues:
    """Each is there only where it applies.

    Attributes:
        damage: What half does to the values, like "overflow".
        ops_suffice: Whether the recorded pass is healthy with just `ops` in fp32.
        is_cheap: Whether a good part of the FLOPs stays in half with `layers` in fp32.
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
    ops_suffice: bool = False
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


def clues_of(
    damages: Sequence[Damage],
    investigation: Investigation,
    report: Report,
    names: ModuleNames,
    kept: Sequence[tuple[Variable, list[str]]],
) -> Clues:
    """Gather the clues to one fault. `kept` is the fp32 set that cures the whole pass."""
    playback, first = investigation.subject, damages[0]
    assert isinstance(playback, Playback)
    recording = playback.recording
    half_layers = [x.layer for x in recording.blocks if x.layer and x.dtype in HALF_DTYPES]
    owners = filter(None, map(names.variable_of, [first.module, *half_layers]))
    model = next((x.name for x in owners if _has_half_weights(x.module)), None)
    ops = faulty_ops(damages, recording, playback.modules)
    all_damages = [y for x in investigation.damages for y in investigation.damages_like(x)]
    playback.fp32_lines = {x.line for x in all_damages if x.line}
    try:
        ops_suffice = (
            bool(ops) and not needs_half_after(ops, recording) and investigation.is_healthy_now()
        )
    except (MeasurementError, OutOfTime, torch.OutOfMemoryError, MemoryError):
        ops_suffice = False
    finally:
        playback.fp32_lines = ()
    calls = "; ".join(wording.keep_fp32_call(x.expression, own) for x, own in kept)
    return Clues(
        first.kind,
        ops,
        [layers_of(variable, patterns, recording) for variable, patterns in kept],
        ops_suffice,
        is_cheap=(report.half_flops_share or 0) >= _CHEAP_SHARE,
        model=model,
        function=backward_of(first.function) if first.function else None,
        other_way=f"# Or pass --fix, or call once: {calls}" if calls and not model else "",
    )


def where_digits_matter(
    damages: Sequence[Damage], modules: Mapping[Any, nn.Module]
) -> Damage | None:
    """If a layer's ordinary rounding harms the user's own op after it, return that op's damage."""
    first = damages[0]
    if first.kind != "rounding" or not isinstance(modules.get(first.module), LAYERS):
        return None
    own = (x for x in damages if x.line and not x.line.is_in_library)
    return next((x for x in own if not isinstance(modules.get(x.module), LAYERS)), None)


def faulty_ops(
    damages: Sequence[Damage], recording: Recording, modules: Mapping[Any, nn.Module]
) -> list[FaultyOp]:
    """Return the ops of some damages. None at all, if the user's code cannot widen each."""
    found = []
    for damage in damages:
        line, calls = damage.line, (x for x in recording.entries if not x.call.in_backward)
        entries = [x for x in calls if x.call.line == line]
        weights = [x for y in entries for x in y.reads if x.is_weight]
        is_layer = bool(weights) and isinstance(modules.get(damage.module), LAYERS)
        has_half_weights = is_layer and any(x.dtype in HALF_DTYPES for x in weights)
        is_modules_cast = weights and all(x.call.is_cast for x in entries)
        if not (entries and line) or line.is_in_library or has_half_weights or is_modules_cast:
            return []
        entry = next((x for x in entries if not x.call.is_cast), entries[0])
        is_autocast = entry.in_autocast and bool(entry.call.flops or entry.error)
        found.append(
            FaultyOp(line, _float_inputs(entry), entry.call.is_cast, is_autocast, is_layer)
        )
    return list(dict.fromkeys(found))


def needs_half_after(ops: Sequence[FaultyOp], recording: Recording) -> bool:
    """Return whether a half layer with no autocast would get the fp32 results of these ops."""
    lines = {x.line for x in ops}
    widened: set[Block] = set()
    for entry in (x for x in recording.entries if not x.call.in_backward):
        takes_widened = not widened.isdisjoint(entry.reads)
        if entry.call.line in lines or (
            takes_widened and not (entry.call.is_cast or entry.call.flops)
        ):
            widened.update(entry.writes)
        elif takes_widened and entry.call.flops and entry.call.makes_half and not entry.in_autocast:
            return True
    return False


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
    has_matmuls = any(x.call.flops and is_kept(x) for x in recording.entries)
    return Layers(variable.homes, names, paths, has_matmuls, bool(half), tied, cast_back_to)


def backward_of(function: type) -> Line:
    code = inspect.unwrap(function.backward).__code__  # type: ignore[attr-defined]
    return Line(code.co_filename, code.co_firstlineno)


def _has_half_weights(module: nn.Module) -> bool:
    return any(x.dtype in HALF_DTYPES for x in module.parameters())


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
