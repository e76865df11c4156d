"""Edits that change a script's dtypes: the other half dtype, fp32 weights, or where autocast is."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch

from amp_zoo.check.cures.frameworks import set_mixed_precision
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.scaler import scale_the_loss
from amp_zoo.check.cures.source import CannotEdit, Source, called_name, fail, first, keyword_of
from amp_zoo.diagnosis.finding import Edit
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.frames import Line

Edits = Iterator[Edit]

CASTS = ("half", "bfloat16", "to", "type", "type_as")
# How a script spells fp16, and bf16 in the same place.
_NAMES = {"torch.float16": "torch.bfloat16", "torch.half": "torch.bfloat16"}
_STRINGS = {"fp16": "bf16", "float16": "bfloat16", "16-mixed": "bf16-mixed", "16-true": "bf16-true"}


def use_bf16(script: Landmarks, line: Line) -> Edits:
    """Use bf16, which has fp32's range. It needs a GPU from Ampere on."""
    if script.dtype != torch.float16 or script.keeps_dtype:
        raise CannotEdit
    if script.framework and script.loop.uses_scaler:
        yield from set_mixed_precision(script, "bf16")
    for source in script.sources():
        strings = {} if script.framework and script.loop.uses_scaler else _STRINGS
        yield from _respell(source, _NAMES, strings, {"half": ".bfloat16()"})
        for call in source.calls("autocast"):
            is_torchs = source.text(call.func).startswith(("torch.", "amp.", "autocast"))
            if is_torchs and not (keyword_of(call, "dtype") or call.args[1:] or _is_off(call)):
                yield from source.imports("torch")
                yield source.set_keyword(call, "dtype", "torch.bfloat16")


def use_fp16(script: Landmarks, line: Line) -> Edits:
    """Use fp16, which rounds 8 times finer than bf16."""
    if script.dtype != torch.bfloat16 or script.keeps_dtype:
        raise CannotEdit
    names = {"torch.bfloat16": "torch.float16"}
    strings = {} if script.framework else {x: name for name, x in _STRINGS.items()}
    for source in script.sources():
        yield from _respell(source, names, strings, {"bfloat16": ".half()"})
    calls = script.model_calls.values()
    trains_in_half = any(x.has_graph and (x.in_autocast or x.has_half_weights) for x in calls)
    if script.backwards and trains_in_half and not script.scalers:
        yield from scale_the_loss(script)


def fp32_weights_under_autocast(script: Landmarks, line: Line, model: str | None = None) -> Edits:
    """Keep the weights in fp32, and let autocast make the half copies."""
    dtype = script.dtype or fail()
    if any("-true" in source.text(x) for source, x in script.calls("Trainer|Fabric")):
        yield from set_mixed_precision(script, dtype_name(dtype))
        return
    yield from fp32_weights(script, line, model)
    yield from _with_autocast(script, _half_models(script, model), dtype)


def fp32_adapters(script: Landmarks, line: Line) -> Edits:
    """Keep the trained weights in fp32, and the frozen ones as they are."""
    models = _half_models(script, None)
    calls = script.model_calls.values()
    for call in [x for x in calls if x.variable in models and x.has_trained_weights] or fail():
        if not call.has_frozen_weights:
            raise CannotEdit
        expression, place = first(call.homes)
        source = script.source(place)
        weight = source.unused_name("weight")
        yield source.before(
            place_for_setup(source, place, expression),
            f"for {weight} in {expression}.parameters():\n"
            f"    if {weight}.requires_grad:\n"
            f"        {weight}.data = {weight}.data.float()",
        )
    yield from _with_autocast(script, models, script.dtype or fail())


def fp32_weights(script: Landmarks, line: Line, model: str | None = None) -> Edits:
    """Keep this model in fp32."""
    models = _half_models(script, model)
    for call in (x for x in script.model_calls.values() if x.variable in models):
        try:
            yield from [y for x in call.casts or fail() for y in without_cast(script, x)]
        except CannotEdit:
            expression, place = first(call.homes)
            source = script.source(place)
            yield source.before(place_for_setup(source, place, expression), f"{expression}.float()")


def without_cast(script: Landmarks, line: Line) -> Edits:
    """Leave out the cast to half, or the half dtype that is asked for."""
    source = script.source(line)
    call = source.call_at(line)
    name, statement = called_name(call), source.statement_of(call)
    dtype = keyword_of(call, "dtype") or keyword_of(call, "torch_dtype")
    if name in CASTS and not dtype and len(call.args) < 2 and not call.keywords:
        if may_move(call):  # as `type(torch.cuda.HalfTensor)` does
            raise CannotEdit
        is_whole = isinstance(statement, ast.Expr) and statement.value is call
        if is_whole and not source.calls(".*", call.func):
            yield from source.delete([statement])
        else:
            yield source.replace_method(call, "")
        return
    dtype = dtype or (call.args[-1] if name in CASTS and call.args else None)
    yield from source.imports("torch")
    if dtype:
        yield source.replace(dtype, "torch.float32")
    elif name == "from_pretrained":  # which may take the checkpoint's dtype
        yield source.set_keyword(call, "torch_dtype", "torch.float32")
    else:
        raise CannotEdit


def run_under_autocast(script: Landmarks, line: Line) -> Edits:
    """Run the forward pass under autocast."""
    source = script.source(line)
    blocks = [
        x for x in source.statements_around(source.statement_at(line)) if isinstance(x, ast.With)
    ]
    for call in (y for x in blocks for item in x.items for y in source.calls("autocast", item)):
        device = call.args[0] if call.args else keyword_of(call, "device_type")
        if isinstance(device, ast.Constant) and device.value == "cpu":
            yield source.replace(device, '"cuda"')
        else:
            yield source.set_keyword(call, "enabled", "True")
        return
    calls = [k[0] for k, x in script.model_calls.items() if x.has_graph and not x.in_autocast]
    yield from _under_autocast(script, [line, *calls], script.dtype or torch.float16)


def enable_autocast(script: Landmarks, line: Line) -> Edits:
    """Leave autocast on here."""
    source = script.source(line)
    call = first(filter(_is_off, source.calls("autocast", source.statement_at(line))))
    yield source.set_keyword(call, "enabled", "True")
    if not (keyword_of(call, "dtype") or script.dtype == torch.float16):
        yield source.set_keyword(call, "dtype", str(script.dtype))


def sample_in_fp32(script: Landmarks, line: Line) -> Edits:
    """Sample in fp32, as the trainer computes."""
    calls = [(k[0], x) for k, x in script.model_calls.items()]
    if any(x.has_half_weights or (x.has_graph and x.in_autocast) for _, x in calls):
        raise CannotEdit
    for place in (place for place, x in calls if x.in_autocast):
        source = script.source(place)
        blocks = (x for x in source.parents(source.statement_at(place)) if isinstance(x, ast.With))
        call = first(y for x in blocks for item in x.items for y in source.calls("autocast", item))
        yield source.set_keyword(call, "enabled", "False")


def keep_the_inputs(script: Landmarks, line: Line) -> Edits:
    """Let FSDP's policy leave the inputs in fp32. The model must cast them where it can."""
    if not any(place == line for place, _ in script.model_calls):
        raise CannotEdit
    for source, call in script.calls("MixedPrecisionPolicy") or fail():
        yield source.set_keyword(call, "cast_forward_inputs", "False")


def use_fp32_not_float64(script: Landmarks, line: Line) -> Edits:
    """Use fp32 in the place of float64."""
    names = dict.fromkeys(["torch.float64", "torch.double"], "torch.float32")
    for source in script.sources():
        yield from _respell(source, names, {}, {"double": ".float()"})


def code_for(script: Landmarks, source: Source, place: Any, dtype: torch.dtype) -> str:
    """Return the script's own variable for its half dtype, if one can be seen there."""
    casts = [x for x in script.examiner.casts.values() if x.file == source.path]
    for line in dict.fromkeys(casts if dtype in HALF_DTYPES else ()):
        call = source.expression_at(line)
        given = (
            keyword_of(call, "dtype") or next(reversed(call.args), None)
            if called_name(call)
            else None
        )
        is_variable = isinstance(given, ast.Name | ast.Attribute) and "type" in source.text(given)
        scope = source.scope_of(call)
        if is_variable and (scope is source.scope_of(place) or scope is source.tree):
            return source.text(given)
    return str(dtype)


def may_move(cast: ast.Call) -> bool:
    """Return whether a call like `to` may name a device, so that it must stay."""
    arguments = " ".join(map(ast.unparse, [*cast.args, *cast.keywords]))
    return bool(re.search("dev|cuda|cpu|gpu|rank", arguments, re.IGNORECASE))


def place_for_setup(source: Source, running: Line, expression: str) -> ast.stmt:
    """Return the outermost statement around a running line in which a variable stays the same."""
    around = source.statements_around(source.statement_at(running))
    root = first(source_names(expression))

    def assigns(statement: ast.stmt) -> bool:
        names = source.nodes(ast.Name, statement)
        return any(x.id == root and isinstance(x.ctx, ast.Store) for x in names)

    return next((x for x in reversed(around) if not assigns(x)), around[0])


def source_names(expression: str) -> Iterator[str]:
    return (x.id for x in ast.walk(ast.parse(expression)) if isinstance(x, ast.Name))


def _half_models(script: Landmarks, model: str | None) -> set[str | None]:
    """Return the name of one model, or else of those whose half weights are trained."""
    calls = script.model_calls.values()
    return {model} if model else {x.variable for x in calls if x.has_graph and x.has_half_weights}


def _with_autocast(script: Landmarks, models: set[str | None], dtype: torch.dtype) -> Edits:
    """Put the calls of some models under autocast, with a scaler if they then need one."""
    calls = {k[0]: x for k, x in script.model_calls.items() if x.variable in models}
    has_policy = script.calls("MixedPrecision(Policy)?")  # FSDP's, which casts for itself
    if has_policy or not (bare := [k for k, x in calls.items() if not x.in_autocast]):
        return
    is_trained = any(x.has_graph for x in calls.values()) and script.backwards
    if script.framework and is_trained:
        yield from set_mixed_precision(script, dtype_name(dtype))
        return
    yield from _under_autocast(script, bare, dtype)
    if is_trained and dtype == torch.float16 and not script.loop.uses_scaler:
        yield from scale_the_loss(script)


def _under_autocast(script: Landmarks, lines: list[Line], dtype: torch.dtype) -> Edits:
    places = [(script.source(x), script.source(x).statement_at(x)) for x in lines]
    for source, statement in dict.fromkeys(places):
        header = f"with torch.autocast({script.device(source)}, dtype={dtype}):"
        yield from (*source.imports("torch"), *source.put_under(header, [statement]))


def _is_off(call: ast.Call) -> bool:
    enabled = keyword_of(call, "enabled")
    return isinstance(enabled, ast.Constant) and not enabled.value


def _respell(
    source: Source, names: dict[str, str], strings: dict[str, str], methods: dict[str, str]
) -> Edits:
    """Replace each dtype that is chosen, and none that is only compared or listed."""
    for node in source.nodes(ast.expr):
        parent = first(source.parents(node))
        if isinstance(parent, ast.Compare | ast.List | ast.Tuple | ast.Dict | ast.JoinedStr):
            continue
        if isinstance(node, ast.Attribute) and ast.unparse(node) in names:
            yield source.replace(node, names[ast.unparse(node)])
        elif (
            isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in strings
        ):
            yield source.replace(node, source.text(node).replace(node.value, strings[node.value]))
        elif isinstance(node, ast.Call) and called_name(node) in methods and not node.args:
            yield source.replace_method(node, methods[called_name(node)])
