"""Edits that run a small part of a script in fp32: one expression, one sum, or a few layers."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from amp_zoo.check.clues import Clues, FaultyOp, Layers
from amp_zoo.check.cures.dtypes import CASTS, code_for, may_move, place_for_setup, without_cast
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.source import (
    FUNCTIONS,
    CannotEdit,
    Source,
    called_name,
    fail,
    first,
    keyword_of,
    receiver_of,
)
from amp_zoo.diagnosis.finding import Edit
from amp_zoo.diagnosis.wording import CUSTOM_BWD, CUSTOM_FWD
from amp_zoo.probe.frames import Line

Edits = Iterator[Edit]

_RUN_IN_FP32 = '''\
def run_in_fp32(function, *args, **kwargs):
    """Call a function with autocast off, on fp32 copies of its half arguments."""

    def widen(x):
        if type(x) in (list, tuple):
            return type(x)(map(widen, x))
        return x.float() if getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) else x

    with torch.autocast({device}, enabled=False):
        return function(*map(widen, args), **{{k: widen(x) for k, x in kwargs.items()}})'''
_NAMESPACES = re.compile(
    r"(torch|F|nn|functional|torchvision|ops)(\.(nn|functional|fft|linalg|special|ops))*"
)
_NUMBERS = re.compile(
    r"(len|int|float|min|max|math\.\w+)\(.*|.*\.(numel|size|item)\([^()]*\)|.*\.shape\[.*\]|[A-Z_\d]+"
)
_MOST_LISTED_LAYERS = 4


def ops_in_fp32(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Compute this in fp32."""
    islands = {}
    for op in clues.ops or fail():
        source = script.source(op.line)
        node = source.expression_at(op.line)
        if op.is_layer:
            yield from (*with_helper(script, source), *through_helper(source, node))
            continue
        yield from _widened(source, node, op)
        if op.is_autocast:
            islands[source.statement_of(node)] = source
    for statement, source in islands.items():
        header = f"with torch.autocast({script.device(source)}, enabled=False):"
        yield from (*source.imports("torch"), *source.put_under(header, [statement]))


def function_in_fp32(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Run this function in fp32."""
    op = first(clues.ops)
    source = script.source(op.line)
    function = source.scope_of(source.statement_at(op.line))
    is_plain = isinstance(function, FUNCTIONS) and first(source.parents(function)) is source.tree
    if (
        not is_plain
        or source.calls(r"\w*backward|step", function)
        or _may_change_in_place(source, function)
    ):
        raise CannotEdit
    yield from with_helper(script, source)
    for call in source.calls(function.name) or fail():
        yield from through_helper(source, call)


def call_in_fp32(script: Landmarks, line: Line) -> Edits:
    """Make this call in fp32."""
    source = script.source(line)
    call = source.call_at(line)
    own = (x for x in source.nodes(FUNCTIONS) if x.name == called_name(call))
    changes_arguments = any(_may_change_in_place(source, x) for x in own)
    has_no_result = isinstance(first(source.parents(call)), ast.Expr)
    is_model = any(place == line for place, _ in script.model_calls)
    is_ours = getattr(source.scope_of(call), "name", "") == "run_in_fp32"
    if changes_arguments or has_no_result or is_model or is_ours or called_name(call).endswith("_"):
        raise CannotEdit
    yield from (*with_helper(script, source), *through_helper(source, call))


def layers_in_fp32(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Run these layers in fp32."""
    for layers in clues.layers or fail():
        expression, running = first(layers.homes)
        source = script.source(running)
        yield from (*source.imports("functools"), *with_helper(script, source))
        code = layers_code(source, expression, layers)
        yield source.before(place_for_setup(source, running, expression), code)


def cast_the_odd_tensor(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Cast it to the dtype of the others."""
    source, wanted = script.source(line), clues.wanted_dtype or fail()
    node = source.expression_at(line)
    if line == clues.raised_at or not isinstance(node, ast.expr):
        raise CannotEdit
    dtype = code_for(script, source, node, wanted)
    yield from source.imports("torch")
    if isinstance(node, ast.Call) and called_name(node) in ("float", "half", "bfloat16"):
        yield source.replace_method(node, f".to({dtype})")
    else:
        yield from source.append(node, f".to({dtype})")


def widen_the_arguments(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Cast the inputs of this call to fp32, as they were before the port."""
    place = clues.raised_at if script.keeps_dtype and clues.wanted_dtype else None
    source = script.source(place or fail())
    node = source.expression_at(place or fail())
    if re.search("index|scatter|put|where", called_name(node)):  # they also take integers
        raise CannotEdit
    for operand in _operands(source, node, count=1 if called_name(node).endswith("_") else 2):
        yield from source.append(operand, ".float()")


def cast_the_arguments(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Cast the inputs of this call to one dtype."""
    place, dtype = clues.raised_at or fail(), clues.wanted_dtype or fail()
    source = script.source(place)
    yield from source.imports("torch")
    for operand in _operands(source, source.expression_at(place), count=3):
        yield from source.append(operand, f".to({code_for(script, source, operand, dtype)})")


def widen_the_input(script: Landmarks, line: Line) -> Edits:
    """Give this call fp32, which NumPy and some kernels need."""
    source = script.source(line)
    call = source.call_at(
        line, r"numpy|(as)?array|i?r?fft\w*|svd|eigh?|inv(erse)?|cholesky|quantile|histc"
    )
    operand = receiver_of(call) if called_name(call) == "numpy" else None
    operand = operand or (call.args[0] if "array" in called_name(call) else None)
    yield from source.append(operand or _operands(source, call, count=1)[0], ".float()")


def decorate_the_function(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Let this Function's backward run under the autocast of its forward."""
    place = clues.function or fail()
    source = script.source(place)
    backward = source.statement_at(place)
    for method, decorator in (("forward", CUSTOM_FWD), ("backward", CUSTOM_BWD)):
        function = first(x for x in source.block_of(backward) if getattr(x, "name", "") == method)
        if decorator.partition("(")[0].rpartition(".")[2] not in ast.unparse(function):
            start = function.lineno, function.col_offset
            indent = source.lines[function.lineno - 1][: function.col_offset]
            yield Edit(source.path, start, start, f"{decorator}\n{indent}")
    yield from source.imports("torch")


def create_in_fp32(script: Landmarks, line: Line, clues: Clues) -> Edits:
    """Keep it in fp32 from the start."""
    source = script.source(line)
    statement = source.statement_at(line)
    for call in source.calls("lerp_?", statement):  # which takes one dtype only
        yield from _as_fp32(source, call.args[source.text(call.func) == "torch.lerp"])
    if clues.cast_at:
        yield from without_cast(script, clues.cast_at)
        return
    target = source.text(_updated_by(statement))
    makers = [
        x
        for x in source.nodes(ast.Assign)
        if x is not statement and target in map(source.text, x.targets)
    ]
    buffers = [
        x for x in source.calls("register_buffer") if ast.unparse(x.args[0]) == repr(target[5:])
    ]
    values = [x.value for x in makers] + [x.args[1] for x in buffers]
    for value in [x for x in values if not isinstance(x, ast.Constant)] or fail():
        inner: Any = getattr(value, "value", None) if isinstance(value, ast.DictComp) else None
        inner = inner or getattr(value, "elt", value)
        yield from _as_fp32(source, inner)


def add_in_fp32(script: Landmarks, line: Line) -> Edits:
    """Add it up in fp32."""
    source = script.source(line)
    statement = source.statement_at(line)
    if not isinstance(statement, ast.Assign | ast.AugAssign):
        raise CannotEdit
    target = source.text(_updated_by(statement))
    terms = [x for x in _terms(statement.value) if target not in map(ast.unparse, ast.walk(x))]
    term = first(x for x in reversed(terms) if not _is_number(source, x))
    arguments = {x.arg for x in source.nodes(ast.arg, source.scope_of(statement))}
    if arguments.issuperset(x.id for x in source.nodes(ast.Name, term)):  # it may be a number
        yield from (
            *source.imports("torch"),
            *source.surround(term, "torch.as_tensor(", ").float()"),
        )
    else:
        yield from _as_fp32(source, term)


def _updated_by(statement: ast.stmt) -> Any:
    """Return `total` for `total += x`, `total[i] = x` and `total.mul_(a).add_(x)`."""
    node: Any = getattr(statement, "target", None) or getattr(statement, "targets", [None])[0]
    node = node or getattr(statement, "value", None) or fail()
    while isinstance(node, ast.Call | ast.Subscript) or getattr(node, "attr", "") == "data":
        node = receiver_of(node) if isinstance(node, ast.Call) else node.value
    return node


def _may_change_in_place(source: Source, function: Any) -> bool:
    """Return whether a function may write into an argument, which must then not be a copy."""
    stores = [x for x in source.nodes(ast.Subscript, function) if isinstance(x.ctx, ast.Store)]
    has_out = any(
        keyword_of(x, "out") or keyword_of(x, "inplace") for x in source.calls(".*", function)
    )
    return bool(
        stores
        or has_out
        or source.nodes(ast.AugAssign, function)
        or source.calls(r"[a-z]\w*_", function)
    )


def _terms(node: Any) -> list[Any]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        return [*_terms(node.left), *_terms(node.right)]
    return [node]


def _as_fp32(source: Source, node: Any) -> list[Edit]:
    """Make an expression fp32: by changing the dtype that it asks for, or else by a cast."""
    if isinstance(node, ast.Call):
        name, dtype = called_name(node), keyword_of(node, "dtype")
        if dtype or (name == "to" and len(node.args) == 2):
            return [
                *source.imports("torch"),
                source.replace(dtype or node.args[1], "torch.float32"),
            ]
        if name in (*CASTS, "float") and not may_move(node):
            return [source.replace_method(node, ".float()")]
    return source.append(node, ".float()")


def _widened(source: Source, node: Any, op: FaultyOp) -> Edits:
    if op.inputs == 0 or (op.is_cast and called_name(node) in CASTS):
        yield from _as_fp32(source, node)
    elif isinstance(node, ast.AugAssign) or called_name(node).endswith("_"):
        raise CannotEdit  # in fp32 it would change a copy, and others may hold the tensor
    else:
        for operand in _operands(source, node, op.inputs):
            is_view = isinstance(operand, ast.Call) and called_name(operand) in CASTS
            yield from _as_fp32(source, operand) if is_view else source.append(operand, ".float()")


def _operands(source: Source, node: Any, count: int) -> list[Any]:
    """Return the first few tensors that go into an expression, as far as its text tells."""
    operands: list[Any] = []
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.Call):
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        is_method = receiver and not _NAMESPACES.fullmatch(source.text(receiver))
        # A copy of what is changed in place would lose the change.
        is_method = is_method and source.text(receiver) != "self" and called_name(node)[-1] != "_"
        operands = [*[receiver] * bool(is_method), *node.args]
    operands = [y for x in operands for y in getattr(x, "elts", [x])]
    tensors = [x for x in operands if not (_is_number(source, x) or isinstance(x, ast.Starred))]
    # An attribute like `self.temperature` is the likeliest to be a plain number.
    tensors.sort(key=lambda x: isinstance(x, ast.Attribute) and x.attr not in ("T", "mT", "weight"))
    return tensors[:count] or fail()


def _is_number(source: Source, node: Any) -> bool:
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        return all(
            _is_number(source, x) for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)
        )
    return isinstance(node, ast.Constant) or bool(_NUMBERS.fullmatch(source.text(node)))


def through_helper(source: Source, call: ast.Call) -> Edits:
    before, after = source.surround(call.func, "run_in_fp32(", "")
    row, column = after.start
    if source.lines[row - 1][column : column + 1] != "(":
        raise CannotEdit
    is_last = not source.lines[row - 1][column + 1 :].strip()
    comma = ("," if is_last else ", ") * bool(call.args or call.keywords)
    yield from (before, Edit(source.path, (row, column), (row, column + 1), comma))


def with_helper(script: Landmarks, source: Source) -> Edits:
    if not any(x.name == "run_in_fp32" for x in source.nodes(FUNCTIONS)):
        yield from source.imports("torch")
        yield source.define(_RUN_IN_FP32.format(device=script.device(source)))


def layers_code(source: Source, model: str, layers: Layers) -> str:
    """Return the statements that keep some layers in fp32, in plain torch."""
    layer = source.unused_name("layer")
    if len(layers.paths) == 1:
        layer, head = model + layers.paths[0], []
    elif len(layers.paths) <= _MOST_LISTED_LAYERS:
        head = [f"for {layer} in ({', '.join(model + x for x in layers.paths)}):"]
    else:
        head = [f"for {layer} in map({model}.get_submodule, {json.dumps(layers.names)}):"]
    lines = [
        f"{layer}.{x} = torch.nn.Parameter({layer}.{x}.detach().clone())  # it was tied"
        for x in layers.tied_weights
    ]
    lines += [f"{layer}.float()"] * layers.has_half_weights
    lines += [f"{layer}.forward = functools.partial(run_in_fp32, {layer}.forward)"]
    if layers.cast_back_to:
        hook = f"lambda module, args, output: output.to({layers.cast_back_to})"
        lines += [f"{layer}.register_forward_hook({hook})"]
    return "\n".join([*head, *("    " * len(head) + x for x in lines)])
