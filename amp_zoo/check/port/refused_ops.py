"""Edits that keep in fp32 what raises under CUDA's autocast: BCELoss, sparse products, NumPy."""

import ast
import re
from collections.abc import Iterator

from amp_zoo.check.cures import islands
from amp_zoo.check.cures.dtypes import place_for_setup
from amp_zoo.check.cures.source import CannotEdit, called_name, first, receiver_of
from amp_zoo.check.port.layout import Layout
from amp_zoo.check.port.survey import Seen
from amp_zoo.diagnosis.finding import Edit
from amp_zoo.probe.frames import Line

_TO_NUMPY = re.compile(
    r"(\w+)(\.data|\.(detach|cpu|clone|squeeze|flatten)\(\)|\[[^]]*\])*\.numpy\(\)"
)


def sparse_products_in_fp32(layout: Layout, seen: Seen) -> Iterator[Edit]:
    """The CPU has half kernels for them, so an emulated run would not show the need."""
    for line in seen.sparse_products:
        source, node = layout.source(line), layout.expression(line)
        yield from islands.with_helper(layout.script, source)
        if isinstance(node, ast.BinOp):
            operands = f"{source.text(node.left)}, {source.text(node.right)}"
            yield source.replace(node, f"run_in_fp32(torch.matmul, {operands})")
        elif isinstance(node, ast.Call):
            yield from islands.through_helper(source, node)
        else:
            raise CannotEdit


def outputs_for_numpy(layout: Layout, seen: Seen) -> Iterator[Edit]:
    """NumPy has no bf16. The check finds the calls that ran, but a log may come much later."""
    for line, _ in layout.script.model_calls:
        if line.is_in_library or not any(line in x for x in seen.forwards):
            continue
        source, statement = layout.source(line), layout.statement(line)
        if not (isinstance(statement, ast.Assign) and statement.value is layout.expression(line)):
            continue
        names = {source.text(y) for x in statement.targets for y in getattr(x, "elts", [x])}
        scope = source.scope_of(statement)
        for call in source.calls("numpy", scope):
            name = found[1] if (found := _TO_NUMPY.fullmatch(source.text(call))) else None
            writes = [x for x in source.nodes(ast.Name, scope) if x.id == name]
            is_output = sum(isinstance(x.ctx, ast.Store) for x in writes) == 1
            if name in names and is_output:
                yield from source.append(receiver_of(call), ".float()")


def bce_in_fp32(layout: Layout, seen: Seen) -> Iterator[Edit]:
    """The sigmoid goes with it: in half it gives exactly 1 from a logit of 6 or 8 on."""
    for line in seen.bce:
        source, call = layout.source(line), layout.expression(line)
        if not isinstance(call, ast.Call):
            raise CannotEdit
        yield from islands.with_helper(layout.script, source)
        for same in source.calls(".*", source.scope_of(call)):  # also in branches that did not run
            if source.text(same.func) == source.text(call.func):
                yield from islands.through_helper(source, same)
    for place, layers in seen.sigmoids.items():
        if layers and layers.homes:
            expression, running = first(layers.homes)
            source = layout.source(running)
            yield from (*source.imports("functools"), *islands.with_helper(layout.script, source))
            moved = Line(running.file, layout.statement(running).lineno)
            code = islands.layers_code(source, expression, layers)
            yield source.before(place_for_setup(source, moved, expression), code)
        elif isinstance(place, Line) and not place.is_in_library:
            source, call = layout.source(place), layout.expression(place)
            if called_name(call) in ("sigmoid", "Sigmoid", "") and isinstance(call, ast.Call):
                yield from source.append(
                    call.args[0] if call.args else receiver_of(call), ".float()"
                )
