"""Edits that put autocast around the forward passes and the losses, and around nothing else."""

import ast
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from amp_zoo.check.cures.edits import applied
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.source import FUNCTIONS, LOOPS, Source, called_name
from amp_zoo.check.port.layout import CannotPort, Layout
from amp_zoo.check.port.survey import Seen
from amp_zoo.diagnosis.finding import Edit
from amp_zoo.probe.frames import Line

_TRAINING = r"backward|step|zero_grad|clip_grad_\w+"
_NO_GRAD = "no_grad|inference_mode"


def forward_lines(script: Landmarks, seen: Seen) -> list[Line]:
    """Return the outermost lines that compute for a loss, and that do not also train."""
    training = {x for stack in (*seen.backwards, *seen.steps) for x in stack}

    @functools.cache
    def trains(line: Line) -> bool:
        if line in training:
            return True
        source = script.source(line)
        loop = source.statement_of(source.expression_at(line))  # like `for loss in losses():`
        rows = range(loop.lineno + 1, (loop.end_lineno or 0) + 1)
        return hasattr(loop, "body") and any(
            x.file == line.file and x.number in rows for x in training
        )

    outermost = (next((x for x in stack if not trains(x)), None) for stack in seen.forwards)
    return list(dict.fromkeys(filter(None, outermost)))


class Blocks:
    """The new autocast blocks.

    Args:
        context: The code that makes one, like `torch.autocast("cuda", dtype=torch.float16)`.

    Attributes:
        one_liners: The calls of backward whose statement also computes the loss.
    """

    def __init__(self, layout: Layout, seen: Seen, context: str) -> None:
        self._context = context
        training = {x for stack in (*seen.backwards, *seen.steps) for x in stack}
        self._training = set(map(layout.statement, training))
        self._training_calls = {x for x in map(layout.expression, training) if called_name(x)}
        self._arguments: dict[ast.expr, Source] = {}  # as in `update(criterion(model(x), y))`
        self._wrapped: dict[ast.stmt, Source] = {}
        self.one_liners: dict[ast.Call, Source] = {}
        modules = {line for line, _ in layout.script.model_calls}
        for line in forward_lines(layout.script, seen):
            source, statement = layout.source(line), layout.statement(line)
            around = [x for x in source.statements_around(statement) if isinstance(x, ast.With)]
            if any(source.calls("autocast", y) for x in around for y in x.items):
                raise CannotPort(f"{line} is in an autocast block that is switched off")
            is_yielded = isinstance(getattr(statement, "value", None), ast.Yield)
            if not (statement in self._training or is_yielded):
                self._wrapped[self._widened(source, statement)] = source
            elif line in modules or _may_be_heavy(layout.expression(line)):
                self._split(source, statement, layout.expression(line), line)

    def edits(self, islands: list[Edit]) -> Iterator[Edit]:
        """Yield the edits. Those of `islands` inside a loss that moves are taken out, and made."""
        tables = self._wrapped, self.one_liners, self._arguments
        for source in dict.fromkeys(x for table in tables for x in table.values()):
            yield from source.imports("torch")
        for node, source in self._arguments.items():
            statement, text = source.statement_of(node), _take_edited(source, node, islands)
            others = [x for x in self._arguments if x in ast.walk(statement)]
            name = source.unused_name(f"loss{others.index(node) or ''}")
            code = f"with {self._context}:\n    {name} = "
            code += ast.unparse(ast.parse(f"({text})")) if "\n" in text else text
            yield from (source.before(statement, code), source.replace(node, name))
        for source, run in self._runs():
            owner = next(source.parents(run[0]))
            is_whole = isinstance(owner, ast.With) and run == owner.body
            if is_whole and source.calls(_NO_GRAD, owner.items[-1]):
                item = owner.items[-1]
                yield source.surround(
                    item.optional_vars or item.context_expr, "", f", {self._context}"
                )[1]
            else:
                yield from source.put_under(f"with {self._context}:", run)

    def backward_calls(self, scaler: str | None) -> Iterator[Edit]:
        """Split each call like `criterion(model(x), y).backward()` at the end of its block."""
        for call, source in self.one_liners.items():
            name = source.unused_name("loss")
            loss = f"{scaler}.scale({name})" if scaler else name
            yield from source.split_method_call(call, f"with {self._context}:\n    {name} = ", loss)

    def _split(self, source: Source, statement: ast.stmt, node: Any, line: Line) -> None:
        """Plan to take the loss out of a statement that also trains, or that yields it."""
        call: Any = getattr(statement, "value", None)
        if isinstance(statement, ast.Expr) and called_name(call) == "backward" and not call.args:
            self.one_liners[call] = source
            return
        chain = [node, *itertools.takewhile(lambda x: x is not statement, source.parents(node))]
        for inner, outer in itertools.pairwise(chain):
            if isinstance(outer, ast.Lambda | ast.IfExp | ast.BoolOp | ast.comprehension):
                break
            if isinstance(outer, ast.Yield) or (
                outer in self._training_calls and inner in outer.args
            ):
                self._arguments[inner] = source
                return
        raise CannotPort(f"the statement at {line} both runs the model and trains it")

    def _widened(self, source: Source, statement: ast.stmt) -> ast.stmt:
        """Return the largest `if` or loop around a statement that only computes."""
        for outer in source.statements_around(statement)[1:]:
            if not self._only_computes(source, outer):
                break
            statement = outer
        return statement

    def _only_computes(self, source: Source, statement: ast.stmt) -> bool:
        """A pass without gradients is kept apart, as the next would reuse its detached weights."""
        if source.nodes((*FUNCTIONS, ast.ClassDef, ast.Yield, ast.YieldFrom), statement):
            return False
        trains = not self._training.isdisjoint(ast.walk(statement))
        return not (trains or source.calls(f"{_TRAINING}|{_NO_GRAD}", statement))

    def _runs(self) -> Iterator[tuple[Source, list[ast.stmt]]]:
        """Yield the statements of each block: those that must be in one, and any between."""
        done: set[ast.stmt] = set()
        for statement, source in self._wrapped.items():
            if statement in done or any(x in self._wrapped for x in source.parents(statement)):
                continue
            block = source.block_of(statement)
            done.update(block)

            def may_join(x: ast.stmt, source: Source = source) -> bool:
                is_plain = isinstance(
                    x, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.If | ast.Expr
                )
                is_plain &= not source.nodes(LOOPS, x)
                return x in self._wrapped or (is_plain and self._only_computes(source, x))

            for _, group in itertools.groupby(block, may_join):
                run = list(group)
                if needed := [index for index, x in enumerate(run) if x in self._wrapped]:
                    yield source, run[needed[0] : needed[-1] + 1]


def _take_edited(source: Source, node: ast.expr, edits: list[Edit]) -> str:
    """Return an expression's text with the edits inside it made, and remove those from the list."""
    start, end = source.surround(node, "\0", "\0")
    own = (x for x in dict.fromkeys(edits) if x.path == source.path)
    inside = [x for x in own if start.start <= x.start and x.end <= end.end]
    edits[:] = [x for x in edits if x not in inside]
    return applied("\n".join(source.lines), [start, *inside, end]).split("\0")[1]


def _may_be_heavy(node: Any) -> bool:
    """Return whether an expression is more than the sum or the mean of losses that exist."""
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.MatMult)
    return isinstance(node, ast.Call) and called_name(node) not in ("mean", "sum", "stack")
