"""Find the statements at a running script's lines, after giving each a line of its own."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from amp_zoo.check.cures.edits import applied, lines_of
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.source import CannotEdit, Source
from amp_zoo.diagnosis.finding import Edit
from amp_zoo.probe.frames import Line


class CannotPort(Exception):
    """The message says why, as a phrase."""


class Layout:
    """The script's files, with lines like `loss.backward(); optimizer.step()` broken up.

    That leaves the syntax tree as it was, so what ran in the old text is found in the new.

    Attributes:
        edits: Those that break the lines up. All others apply after them.
    """

    def __init__(self, script: Landmarks, lines: Iterable[Line]) -> None:
        self.script = script
        self._sources: dict[str, Source] = {}
        self._nodes: dict[Any, Any] = {}
        edits: dict[Edit, None] = {}
        for line in lines:
            with contextlib.suppress(CannotEdit):
                source = script.source(line)
                statement = source.statement_of(source.expression_at(line))
                edits |= dict.fromkeys(source.on_its_own_line(statement))
        self.edits = list(edits)

    def source(self, line: Line) -> Source:
        if line.file not in self._sources:
            old = self.script.source(line)
            text = applied("\n".join(old.lines), [x for x in self.edits if x.path == old.path])
            new = self._sources[line.file] = Source(old.path, lines_of(text))
            self._nodes |= zip(ast.walk(old.tree), ast.walk(new.tree), strict=True)
        return self._sources[line.file]

    def sources(self) -> Iterator[Source]:
        return (self.source(Line(x.path, 0)) for x in self.script.sources())

    def statement(self, line: Line) -> ast.stmt:
        return self.source(line).statement_of(self.expression(line))

    def expression(self, line: Line) -> Any:
        self.source(line)
        return self._nodes[self.script.source(line).expression_at(line)]

    def call(self, line: Line, pattern: str) -> ast.Call:
        self.source(line)
        return self._nodes[self.script.source(line).call_at(line, pattern)]

    def place(self, source: Source, node: Any) -> str:
        """Return where a node is in the user's own text, like "train.py:37"."""
        old = next(key for key, x in self._nodes.items() if x is node)
        return str(Line(source.path, old.lineno))


def holder_in(source: Source, block: list[ast.stmt], node: Any) -> ast.stmt | None:
    """Return the statement of a block that is a node, or holds it."""
    return next((x for x in (node, *source.parents(node)) if x in block), None)


def position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset
