"""Find the ways past a step once its gradients are unscaled, and update the scaler on them.

Without an update the scale never falls, and the next `unscale_` raises.
"""

import ast
from typing import Any

from amp_zoo.check.cures.source import LOOPS, Source
from amp_zoo.check.port.layout import holder_in, position
from amp_zoo.diagnosis.finding import Edit


def exits_between(
    source: Source, readers: list[Any], last: ast.stmt, steps: list[ast.Call]
) -> dict[ast.stmt, bool]:
    """Return each `if` and jump that leads from the gradients' first reader past a statement.

    The value says whether it guards against bad gradients. Any other may be there to accumulate.
    """
    start, holders = readers[0], source.statements_around(last)[1:]
    passed = source.statements_around(start)[1:]
    tests = {ast.dump(x.test) for x in passed if isinstance(x, ast.If)}
    branches = [x for x in holders if isinstance(x, ast.If) and x not in passed]
    exits: dict[ast.stmt, list[ast.If]] = {}
    for branch in branches:
        other = _other_branch(source, branch, last)
        if ast.dump(branch.test) not in tests and not any(
            holder_in(source, other, x) for x in steps
        ):
            exits[branch] = [branch]
    scope = source.scope_of(last)
    for jump in source.nodes((ast.Continue, ast.Break, ast.Return), scope):
        if source.scope_of(jump) is not scope:
            continue
        around = source.statements_around(jump)
        loop = next((x for x in around if isinstance(x, LOOPS)), None)
        leaves = isinstance(jump, ast.Return) or loop in holders
        is_covered = any(holder_in(source, _other_branch(source, x, last), jump) for x in branches)
        if leaves and not is_covered and position(start) < position(jump) < position(last):
            exits[jump] = [x for x in around if isinstance(x, ast.If) and x not in holders]
    names = _computed_from(source, readers, last)

    def is_guard(branch: ast.If) -> bool:
        reads = branch in readers or any(x in readers for x in ast.walk(branch.test))
        checks = source.calls("isfinite|isnan|isinf", branch.test)
        return bool(reads or checks or names & _names_in(source, branch.test))

    return {x: any(map(is_guard, conditions)) for x, conditions in exits.items()}


def on_exit(source: Source, way: ast.stmt, last: ast.stmt, code: str) -> Edit:
    """Run some code before a jump, or in that branch of an `if` which lacks a statement."""
    if not isinstance(way, ast.If):
        return source.before(way, code)
    other = _other_branch(source, way, last)
    return source.before(other[0], code) if other else source.after(way, f"else:\n    {code}")


def _other_branch(source: Source, branch: ast.If, node: Any) -> list[ast.stmt]:
    return branch.orelse if holder_in(source, branch.body, node) else branch.body


def _computed_from(source: Source, readers: list[Any], last: ast.stmt) -> set[str]:
    """Return the variables that take their values from the gradients, before a statement."""
    names: set[str] = set()
    statements = {source.statement_of(x) for x in readers}
    for node in source.nodes((ast.Assign, ast.AugAssign), source.scope_of(last)):
        if not readers[0].lineno <= node.lineno < last.lineno:
            continue
        if node in statements or names & _names_in(source, node.value):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names |= {source.text(y) for x in targets for y in getattr(x, "elts", [x])}
    return names


def _names_in(source: Source, node: ast.expr) -> set[str]:
    return {source.text(x) for x in source.nodes((ast.Name, ast.Attribute, ast.Subscript), node)}
