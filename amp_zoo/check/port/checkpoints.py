"""Edits that build the GradScaler where all can see it, and keep its state in the checkpoint."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from amp_zoo.check.cures.source import CannotEdit, Source, called_name, receiver_of
from amp_zoo.check.port.layout import CannotPort, Layout, position
from amp_zoo.check.port.scaling import Scaling
from amp_zoo.check.port.survey import Seen
from amp_zoo.diagnosis.finding import Edit

_OPTIMIZER = re.compile(r"(?i)(^|[._])(optim\w*|opt|opt[_A-Z\d]\w*)$")
_COLLECTIONS = (ast.List, ast.ListComp, ast.DictComp)


class ScalerState:
    """Where the scaler is built, saved and restored.

    Attributes:
        name: What the loop calls it, like "scaler" or "self.scaler".
        is_saved: Whether the edits have put it into a checkpoint.
        by_hand: The lines to write where an optimiser's state is not kept in a plain dict.
    """

    def __init__(self, layout: Layout, seen: Seen, scaling: Scaling, constructor: str) -> None:
        self._layout, self._seen, self._constructor = layout, seen, constructor
        self._optimizers = {x.optimizer.rpartition(".")[2] for x in scaling.steps}
        self.is_saved = False
        self._imports: dict[Source, Edit] = {}  # for the files that only save or restore it
        self.by_hand: list[str] = []
        self._saves, self._loads = self._calls("state_dict"), self._calls("load_state_dict")
        self._uses = scaling.uses()
        sources = {x for x, _ in (*self._uses, *self._saves, *self._loads)}
        taken = [x.unused_name("scaler") for x in sources]
        taken += ["amp_scaler"] * any(_has_attribute(x, "scaler") for x in sources)
        self.name = max(taken, key=len)
        self._owner: Any = None  # the class whose attribute it is
        self._building = list(self._beside_the_optimizer() or self._as_a_global())

    def edits(self) -> Iterator[Edit]:
        yield from self._building
        for calls, edit in ((self._saves, self._save), (self._loads, self._restore)):
            for source, call in _last_in_each_scope(calls):
                if (edits := list(edit(source, call))) and source in self._imports:
                    yield self._imports[source]
                yield from edits

    def _calls(self, method: str) -> list[tuple[Source, ast.Call]]:
        """Return the optimisers' calls of a method. A short run does not reach most of them."""
        found = []
        for source in self._layout.sources():
            for call in (x for x in source.calls(method) if isinstance(x.func, ast.Attribute)):
                name = source.text(receiver_of(call))
                if name.rpartition(".")[2] in self._optimizers or _OPTIMIZER.search(name):
                    found.append((source, call))
        return found

    def _beside_the_optimizer(self) -> list[Edit]:
        built = [x.built_at for x in self._layout.script.steps.values() if x.built_at]
        if not built or any(source.path != x.file for source, _ in self._uses for x in built):
            return []
        source = self._uses[0][0]
        statement = max(map(self._layout.statement, built), key=position)
        scope, uses = source.scope_of(statement), [x for _, x in self._uses]
        others = [x for _, x in (*self._saves, *self._loads)]
        around = source.statements_around(statement)
        place = next(x for x in reversed(around) if not any(x in source.parents(y) for y in uses))
        owner = next(source.parents(scope), None)
        if isinstance(place, ast.Return):
            return []
        if all(scope in source.parents(x) for x in uses + others):
            early = [x for x in uses + others if source.scope_of(x) is scope]
            if any(x.lineno <= (place.end_lineno or 0) for x in early):
                return []
        elif getattr(scope, "name", "") == "__init__" and all(
            _has_self(source, x, owner) for x in uses
        ):
            if any(scope in source.parents(x) for x in others):
                return []
            self.name, self._owner = f"self.{self.name}", owner
        else:
            return []
        return [*source.imports("torch"), source.after(place, f"{self.name} = {self._constructor}")]

    def _as_a_global(self) -> Iterator[Edit]:
        """Build it in the file that the others import: the deepest in the call stack."""
        stacks = (*self._seen.steps, *self._seen.backwards)
        deepest = max(stacks, key=lambda x: (self._seen.modules[x[-1].file] != "__main__", len(x)))
        home, module = self._layout.source(deepest[-1]), self._seen.modules[deepest[-1].file]
        yield from (*home.imports("torch"), home.define(f"{self.name} = {self._constructor}"))
        needed = [x for x, _ in self._uses]
        for source in dict.fromkeys([*needed, *(x for x, _ in (*self._saves, *self._loads))]):
            if self._seen.modules.get(source.path) == module:  # a notebook's cells share one
                continue
            is_its_caller = any(x.file == source.path for y in stacks for x in y)
            if module != "__main__" and (
                is_its_caller or self._seen.modules.get(source.path) == "__main__"
            ):
                self._imports[source] = source.define(f"from {module} import {self.name}")
                yield from [self._imports[source]] * (source in needed)
            elif source in needed:
                raise CannotPort("the loop is spread over files that share no import")
            else:
                for _, call in (x for x in (*self._saves, *self._loads) if x[0] is source):
                    self._leave(source, call)
                self._saves = [x for x in self._saves if x[0] is not source]
                self._loads = [x for x in self._loads if x[0] is not source]

    def _name_at(self, source: Source, call: ast.Call) -> str:
        """Return `trainer.scaler` beside `trainer.optimizer.state_dict()`."""
        if self._owner is None or _has_self(source, call, self._owner):
            return self.name
        optimizer = receiver_of(call)
        if not isinstance(optimizer, ast.Attribute):
            raise CannotEdit
        return source.text(optimizer.value) + self.name.removeprefix("self")

    def _save(self, source: Source, call: ast.Call) -> Iterator[Edit]:
        value: ast.expr = call  # or the list with each optimiser's state
        while isinstance(parent := next(source.parents(value)), _COLLECTIONS):
            value = parent
        statement = source.statement_of(call)
        try:
            state = f"{self._name_at(source, call)}.state_dict()"
            if isinstance(parent, ast.Dict):
                key = parent.keys[parent.values.index(value)]
                yield source.surround(value, "", f'{_separator(source, key)}"scaler": {state}')[1]
            elif (
                isinstance(parent, ast.keyword)
                and called_name(next(source.parents(parent))) == "dict"
            ):
                yield source.surround(value, "", f"{_separator(source, parent)}scaler={state}")[1]
            elif isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Subscript):
                table = source.text(parent.targets[0].value)
                yield source.after(statement, f'{table}["scaler"] = {state}')
            else:
                raise CannotEdit
        except CannotEdit:
            self._leave(source, call)
        else:
            self.is_saved = True

    def _restore(self, source: Source, call: ast.Call) -> Iterator[Edit]:
        state, statement = call.args[0] if call.args else None, source.statement_of(call)
        loop = next(source.parents(statement))
        if isinstance(state, ast.Name) and isinstance(loop, ast.For):  # over `checkpoint["all"]`
            state, statement = next(iter(source.nodes(ast.Subscript, loop.iter)), None), loop
        try:
            if not (isinstance(state, ast.Subscript) and isinstance(state.value, ast.Name)):
                raise CannotEdit
            if not (isinstance(state.slice, ast.Constant) and isinstance(state.slice.value, str)):
                raise CannotEdit
            table, scaler = state.value.id, self._name_at(source, call)
            # A checkpoint from before the port has none, and a scaler with no GPU saves nothing.
            code = f'if {table}.get("scaler"):\n    {scaler}.load_state_dict({table}["scaler"])'
            yield source.after(statement, code)
        except CannotEdit:
            self._leave(source, call)

    def _leave(self, source: Source, call: ast.Call) -> None:
        place = self._layout.place(source, call)
        if called_name(call) == "state_dict":
            text = f"# Save this too, at {place}:\n{self.name}.state_dict()"
        else:
            text = (
                f"# Restore the scaler too, at {place}:\n{self.name}.load_state_dict(saved_state)"
            )
        self.by_hand.append(text)


def _last_in_each_scope(calls: list[tuple[Source, ast.Call]]) -> list[tuple[Source, ast.Call]]:
    """Of several optimisers in one dict or one block, keep the last."""

    def group(source: Source, call: ast.Call) -> Any:
        tables = (x for x in source.parents(call) if isinstance(x, ast.Dict))
        return next(tables, None) or source.block_of(source.statement_of(call))[0]

    return list({group(*x): x for x in calls}.values())


def _separator(source: Source, key: Any) -> str:
    """Return what goes before a new item: a new line, if its neighbour has one of its own."""
    indent = source.lines[key.lineno - 1][: key.col_offset] if key else "-"
    return ", " if indent.strip() else f",\n{indent}"


def _has_self(source: Source, node: Any, owner: Any) -> bool:
    """Return whether a node is in one of a class's methods."""
    chain = [node, *source.parents(node)]
    arguments = getattr(chain[chain.index(owner) - 1], "args", None) if owner in chain else None
    return bool(arguments and [x.arg for x in arguments.args[:1]] == ["self"])


def _has_attribute(source: Source, name: str) -> bool:
    return any(x.attr == name for x in source.nodes(ast.Attribute))
