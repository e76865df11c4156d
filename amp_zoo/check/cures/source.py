"""Find the code at a line of the script, and edit it so that all else stays as it was typed."""

import ast
import itertools
import linecache
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from amp_zoo.diagnosis.finding import Edit
from amp_zoo.probe.frames import Line, is_users

T = TypeVar("T")

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)
_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)
_IPYTHON = re.compile(r"(?m)^([ \t]*)[%!].*")


class CannotEdit(Exception):
    """The script is not written in a way that this cure can change."""


def fail() -> NoReturn:
    raise CannotEdit


def first(items: Iterable[T]) -> T:
    for item in items:
        return item
    raise CannotEdit


class Source:
    """One file of the user's, or one cell of a notebook. Its methods return edits."""

    def __init__(self, path: str, lines: Sequence[str] = ()) -> None:
        self.path = path
        self.lines = [x.rstrip("\r\n") for x in lines or linecache.getlines(path)]
        if not (self.lines and is_users(path)):
            raise CannotEdit
        try:
            self.tree = parsed("\n".join(self.lines))
        except SyntaxError:
            raise CannotEdit from None
        self._parents = {y: x for x in ast.walk(self.tree) for y in ast.iter_child_nodes(x)}

    # Finding

    def nodes(self, kind: type | tuple[type, ...], within: Any = None) -> list[Any]:
        """Return the nodes of a kind, in the order of the text."""
        found: list[Any] = [x for x in ast.walk(within or self.tree) if isinstance(x, kind)]
        return sorted(found, key=lambda x: (x.lineno, x.col_offset))

    def calls(self, pattern: str, within: Any = None) -> list[ast.Call]:
        """Return the calls of the functions or methods whose last name matches."""
        return [x for x in self.nodes(ast.Call, within) if re.fullmatch(pattern, called_name(x))]

    def expression_at(self, line: Line) -> Any:
        """Return the expression that was running at a line, or else the line's statement."""
        last, start, end = line.columns or (None, None, None)
        nodes: list[Any] = self.nodes((ast.expr, ast.AugAssign))
        ending = [x for x in nodes if (x.end_lineno, x.end_col_offset) == (last, end)]
        exact = [x for x in ending if (x.lineno, x.col_offset) == (line.number, start)]
        # In a chain of several lines, Python lets a method's call begin at its name.
        calls = [x for x in ending if isinstance(x, ast.Call)]
        calls = [x for x in calls if (x.lineno, x.col_offset) <= (line.number, start or 0)]
        return next(iter(exact or calls), None) or self.statement_at(line)

    def call_at(self, line: Line, pattern: str = ".*") -> ast.Call:
        node = self.expression_at(line)
        is_it = isinstance(node, ast.Call) and re.fullmatch(pattern, called_name(node))
        return node if is_it else first(self.calls(pattern, self.statement_of(node)))

    def statement_at(self, line: Line) -> ast.stmt:
        def holds(x: Any) -> bool:
            start = min(y.lineno for y in (x, *getattr(x, "decorator_list", ())))
            return start <= line.number <= x.end_lineno

        return first(filter(holds, reversed(self.nodes(ast.stmt))))

    def parents(self, node: Any) -> Iterator[Any]:
        while (node := self._parents.get(node)) is not None:
            yield node

    def statement_of(self, node: Any) -> ast.stmt:
        return first(x for x in (node, *self.parents(node)) if isinstance(x, ast.stmt))

    def scope_of(self, node: Any) -> Any:
        """Return the function that holds a node, or else the module."""
        return next((x for x in self.parents(node) if isinstance(x, FUNCTIONS)), self.tree)

    def statements_around(self, node: Any) -> list[ast.stmt]:
        """Return a node's statement and those that hold it in its function, innermost first."""
        chain = [node, *self.parents(node)]
        return [x for x in chain[: chain.index(self.scope_of(node))] if isinstance(x, ast.stmt)]

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return a statement with those before and after it at the same depth."""
        fields = (x for _, x in ast.iter_fields(self._parents[statement]))
        return first(x for x in fields if isinstance(x, list) and statement in x)

    def text(self, node: Any) -> str:
        return ast.get_source_segment("\n".join(self.lines), node) or ""

    def code(self, statement: Any) -> str:
        """Return a statement without its indentation, to be written elsewhere."""
        return textwrap.dedent(" " * statement.col_offset + self.text(statement))

    def unused_name(self, name: str) -> str:
        used = {x.id for x in self.nodes(ast.Name)} | {x.arg for x in self.nodes(ast.arg)}
        return first(x for x in (name, f"amp_{name}", f"amp_{name}_") if x not in used)

    # Editing expressions

    def replace(self, node: Any, text: str) -> Edit:
        return Edit(self.path, self._start(node), self._end(node), text)

    def surround(self, node: Any, before: str, after: str) -> list[Edit]:
        return [self._insert(self._start(node), before), self._insert(self._end(node), after)]

    def append(self, node: Any, method: str) -> list[Edit]:
        """Call a method, like ".float()", on an expression."""
        if isinstance(node, _NEEDS_NO_BRACKETS):
            return [self._insert(self._end(node), method)]
        (row, column), parent = self._end(node), self._parents[node]
        if self.is_in_brackets(node) and not (isinstance(parent, ast.Call) and node in parent.args):
            return [self._insert((row, column + 1), method)]
        return self.surround(node, "(", f"){method}")

    def is_in_brackets(self, node: Any) -> bool:
        (row, column), (last_row, last_column) = self._start(node), self._end(node)
        opens = self.lines[row - 1][:column].endswith("(")
        return opens and self.lines[last_row - 1][last_column:].startswith(")")

    def before_brackets(self, node: Any, function: str) -> Edit:
        """Turn an expression's own brackets into those of a call."""
        row, column = self._start(node)
        return self._insert((row, column - 1), function)

    def replace_method(self, call: ast.Call, method: str) -> Edit:
        """Put a method, like ".float()", or nothing, in the place of a chain's last call."""
        if not isinstance(call.func, ast.Attribute):
            raise CannotEdit
        row, end = self._end(call.func)
        start = self.lines[row - 1].rfind(".", 0, end)
        return Edit(self.path, (row, start), self._end(call), method)

    def set_keyword(self, call: ast.Call, name: str, value: str) -> Edit:
        if given := keyword_of(call, name):
            return self.replace(given, value)
        if arguments := [*call.args, *call.keywords]:
            return self._insert(max(map(self._end, arguments)), f", {name}={value}")
        row, column = self._end(call)
        return self._insert((row, column - 1), f"{name}={value}")

    # Editing statements

    def before(self, statement: ast.stmt, code: str) -> Edit:
        indent = self._indent(statement)
        row = min(x.lineno for x in (statement, *getattr(statement, "decorator_list", ())))
        return self._insert((row, 0), f"{self._indented(code, indent)}\n")

    def after(self, statement: ast.stmt, code: str) -> Edit:
        if self._shares_its_line(statement) and "\n" not in code:
            return self._insert(self._end(statement), f"; {code.partition('  #')[0]}")
        row = self._end(statement)[0]
        text = self._indented(code, self._indent(statement))
        return self._insert((row, len(self.lines[row - 1])), f"\n{text}")

    def delete(self, statements: Sequence[ast.stmt]) -> Iterator[Edit]:
        for statement in statements:
            is_last_left = all(x in statements for x in self.block_of(statement))
            if self._shares_its_line(statement) or (is_last_left and statement is statements[0]):
                yield self.replace(statement, "pass")
            else:
                yield Edit(self.path, (statement.lineno, 0), (self._end(statement)[0] + 1, 0), "")

    def put_under(self, header: str, statements: Sequence[ast.stmt]) -> list[Edit]:
        """Indent some statements that follow one another, under a `with` or an `if`."""
        edits = [self.before(statements[0], header)]
        unit = self._one_indent(self._indent(statements[0]))
        return edits + [self._insert((x, 0), unit) for x in self._rows(statements)]

    def dedent(self, statements: Sequence[ast.stmt], to: ast.stmt) -> Iterator[Edit]:
        """Bring the last statements of a block to the depth of one that holds them."""
        width = len(self._indent(statements[0])) - len(self._indent(to))
        for row in self._rows(statements):
            if not self.lines[row - 1][:width].strip():
                yield Edit(self.path, (row, 0), (row, width), "")

    def split_method_call(self, call: ast.Call, head: str, receiver: str) -> Iterator[Edit]:
        """Put `head` before a statement like `a.b()`, and call `b` of `receiver` on a new line."""
        indent = self._indent(self.statement_of(call))
        row, end = self._end(call.func)
        dot = self.lines[row - 1].rfind(".", 0, end)
        if row != self._end(receiver_of(call))[0] and not self.lines[row - 1][:dot].strip():
            raise CannotEdit
        yield self._insert(self._start(call), self._indented(head, indent).lstrip())
        yield self._insert((row, dot), f"\n{indent}{receiver}")

    def on_its_own_line(self, statement: ast.stmt) -> Iterator[Edit]:
        """Break up a line like `if due: step(); log()`, if a statement is in it."""
        block = self.block_of(statement)
        row = [x for x in block if statement.lineno in (x.lineno, x.end_lineno)]
        row += [x for x in block if x.lineno == statement.end_lineno and x not in row]
        number, column = self._start(row[0])
        line = self.lines[number - 1]
        indent = line[: len(line) - len(line.lstrip())]
        if line[:column].strip():
            owner = first(x for x in self.parents(statement) if hasattr(x, "col_offset"))
            header = self.lines[owner.lineno - 1]
            indent = header[: len(header) - len(header.lstrip())]
            indent, row = indent + self._one_indent(indent), block
            start = number, len(line[:column].rstrip())
            yield Edit(self.path, start, (number, column), f"\n{indent}")
        for one, following in itertools.pairwise(row):
            yield Edit(self.path, self._end(one), self._start(following), f"\n{indent}")

    def imports(self, *modules: str) -> list[Edit]:
        """Make sure that the file has imported some modules under their own names."""
        statements = [x for x in self.tree.body if isinstance(x, ast.Import)]
        known = {y.name.partition(".")[0] for x in statements for y in x.names if not y.asname}
        if not (missing := [x for x in modules if x not in known]):
            return []
        is_future = (x for x in self.tree.body if getattr(x, "module", None) != "__future__")
        place = first(x for x in is_future if not _is_docstring(x))
        return [self.before(place, "\n".join(f"import {x}" for x in missing))]

    def define(self, code: str) -> Edit:
        """Add code at the top level, after the file's first imports."""
        body = self.tree.body
        others = (x for x in body if not isinstance(x, ast.Import | ast.ImportFrom))
        statement = first(x for x in others if not _is_docstring(x))
        if (index := body.index(statement)) == 0:
            return self.before(statement, f"{code}\n\n")
        return self.after(body[index - 1], f"\n\n{code}\n" if "\n" in code else f"\n{code}")

    def _rows(self, statements: Sequence[ast.stmt]) -> list[int]:
        """Return the lines of some statements, but not blank ones, nor those inside a string."""
        strings: list[Any] = [y for x in statements for y in self.nodes(ast.Constant, x)]
        inside = {row for x in strings for row in range(x.lineno + 1, x.end_lineno + 1)}
        rows = range(statements[0].lineno, self._end(statements[-1])[0] + 1)
        return [x for x in rows if x not in inside and self.lines[x - 1].strip()]

    def _one_indent(self, indent: str) -> str:
        starts = (self.lines[x.lineno - 1][: x.col_offset] for x in self.nodes(ast.stmt))
        return next((x for x in starts if x.isspace() and indent[:1] in x), "    ")

    def _indented(self, code: str, indent: str) -> str:
        code = re.sub(r"(?m)^( {4})+", lambda x: self._one_indent(indent) * (len(x[0]) // 4), code)
        return textwrap.indent(code, indent)

    def _indent(self, statement: ast.stmt) -> str:
        row, column = self._start(statement)
        if (indent := self.lines[row - 1][:column]).strip():  # as in `if due: step()`
            raise CannotEdit
        return indent

    def _shares_its_line(self, statement: ast.stmt) -> bool:
        (row, column), (last_row, last_column) = self._start(statement), self._end(statement)
        rest = self.lines[last_row - 1][last_column:].lstrip()
        return bool(self.lines[row - 1][:column].strip()) or rest.startswith(";")

    def _insert(self, place: tuple[int, int], text: str) -> Edit:
        return Edit(self.path, place, place, text)

    def _start(self, node: Any) -> tuple[int, int]:
        return self._place(node.lineno, node.col_offset)

    def _end(self, node: Any) -> tuple[int, int]:
        return self._place(node.end_lineno, node.end_col_offset)

    def _place(self, row: int, offset: int) -> tuple[int, int]:
        """Python counts columns in bytes, and an edit counts characters."""
        return row, len(self.lines[row - 1].encode()[:offset].decode(errors="ignore"))


def parsed(text: str) -> ast.Module:
    """Parse Python, or a notebook's cell with lines like `%matplotlib inline`."""
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.parse(_IPYTHON.sub(r"\1pass", text))


def called_name(call: Any) -> str:
    """Return "step" for `optimizer.step()`, and "" for what is no call."""
    function = getattr(call, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


def receiver_of(call: ast.Call) -> ast.expr:
    """Return `optimizer` for `optimizer.step()`."""
    if not isinstance(call.func, ast.Attribute):
        raise CannotEdit
    return call.func.value


def keyword_of(call: ast.Call, name: str) -> ast.expr | None:
    return next((x.value for x in call.keywords if x.arg == name), None)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
