"""Edits that send each backward pass and each optimiser's step through one GradScaler."""

import ast
import dataclasses
import itertools
import re
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

from amp_zoo.check.cures.scaler import CLIPS, outside_loop_over, scaled_backward
from amp_zoo.check.cures.source import (
    FUNCTIONS,
    LOOPS,
    CannotEdit,
    Source,
    called_name,
    receiver_of,
)
from amp_zoo.check.port.exits import exits_between, on_exit
from amp_zoo.check.port.layout import CannotPort, Layout, holder_in, position
from amp_zoo.check.port.survey import Seen
from amp_zoo.diagnosis.finding import Edit

_OPTIMIZER, _SCHEDULER = re.compile(r"(?i)opt(?!ion)"), re.compile(r"(?i)sched")
_JUMPS = (ast.Continue, ast.Break, ast.Return)


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of `optimizer.step()`.

    Attributes:
        statement: Its own or, in `for optimizer in optimizers:`, that whole loop.
        shares_gradients: Whether it follows another step with no backward pass between.
    """

    source: Source
    call: ast.Call
    optimizer: str
    statement: ast.stmt
    shares_gradients: bool

    @classmethod
    def of(cls, source: Source, call: ast.Call, shares_gradients: bool = False) -> "Step":
        optimizer = source.text(receiver_of(call))
        statement = outside_loop_over(source, call, optimizer)
        return cls(source, call, optimizer, statement, shares_gradients)

    def with_its_loop(self, line: Any) -> "Step":
        """Return this step as the loop in which it takes several optimisers in turn."""
        names = {x.id for x in self.source.nodes(ast.Name, receiver_of(self.call))}
        for loop in self.source.statements_around(self.call):
            if not isinstance(loop, ast.For) or self.source.calls("backward", loop):
                continue
            if any(x.id in names for x in self.source.nodes(ast.Name, loop.target)):
                return dataclasses.replace(self, statement=loop)
        raise CannotPort(
            f"{line} steps several optimisers after one backward pass, and the scaler may be "
            "updated only after the last"
        )


class Scaling:
    """The calls that train, also in those branches of their functions that did not run."""

    def __init__(self, layout: Layout, seen: Seen) -> None:
        self._layout, self._seen = layout, seen
        script = layout.script
        if not script.steps:
            raise CannotPort("a GradScaler needs an optimiser, and the script steps none")
        self.backwards = {self._call(x, "backward"): layout.source(x) for x in script.backwards}
        steps = {}
        for line, step in script.steps.items():
            call = self._call(line, "step")
            if call.args or call.keywords:
                raise CannotPort(f"the step at {line} takes a closure, which a GradScaler refuses")
            steps[call] = Step.of(layout.source(line), call, step.shares_gradients)
            if line in seen.shared_steps and not isinstance(steps[call].statement, ast.For):
                steps[call] = steps[call].with_its_loop(line)
        self._schedulers = [layout.expression(x) for x in script.schedulers if not x.is_in_library]
        known = {x.optimizer for x in steps.values()}
        for near, source in [*self.backwards.items(), *((x, y.source) for x, y in steps.items())]:
            for call in _calls_beside(source, near, "backward|step"):
                name = source.text(receiver_of(call))
                if called_name(call) == "backward" and name not in ("self", "super()"):
                    self.backwards.setdefault(call, source)
                elif not (call.args or call.keywords or self._is_scheduler(source, call)):
                    is_like = _OPTIMIZER.search(name) and not self._has_run(call)
                    if call not in steps and (name in known or is_like):
                        steps[call] = Step.of(source, call)
        self.steps = sorted(steps.values(), key=lambda x: (x.source.path, position(x.call)))
        self.unscales = self.waits = 0
        self.open_exits: dict[ast.stmt, Source] = {}  # that may leave the gradients unscaled

    def uses(self) -> list[tuple[Source, Any]]:
        backwards = [(source, x) for x, source in self.backwards.items()]
        return [*((x.source, x.call) for x in self.steps), *backwards]

    def edits(self, scaler: str, one_liners: Collection[ast.Call]) -> Iterator[Edit]:
        for call, source in self.backwards.items():
            if call not in one_liners:
                yield from scaled_backward(source, call, scaler)
        self._require_readers_near_steps()
        self._refuse_reads_of_scaled_gradients()
        on_exits: list[Edit] = []
        for group, last in self._groups():
            for step in group:
                yield from self._unscale(step, last, scaler, on_exits)
                yield step.source.replace(step.call, f"{scaler}.step({step.optimizer})")
        for group, last in self._groups():
            yield from self._update(group, last, scaler)
        yield from on_exits  # last, as a new `else` follows all that its `if` gains

    def left_out(self) -> Iterator[tuple[Source, ast.Call]]:
        """Yield the calls that seem to train, in functions that did not run."""
        ran = {self._layout.expression(x) for y in self._seen.backwards for x in y}
        ran |= {x for _, x in self.uses()}
        for source in self._layout.sources():
            for call in source.calls("backward|step"):
                if call in ran or self._has_run(call) or not isinstance(call.func, ast.Attribute):
                    continue
                is_step = _OPTIMIZER.search(source.text(call.func.value)) and not call.args
                if is_step or called_name(call) == "backward":
                    yield source, call

    def updates_by_hand(self) -> Iterator[tuple[Source, ast.Attribute]]:
        """Yield a use of `.grad` in each branch that the script takes in the place of a step."""
        for step in self.steps:
            uses = step.source.nodes(ast.Attribute, step.source.scope_of(step.call))
            uses = [x for x in uses if x.attr == "grad" and _excludes(step.source, x, step.call)]
            yield from ((step.source, x) for x in uses[:1])

    def _call(self, line: Any, name: str) -> ast.Call:
        try:
            call = self._layout.call(line, name)
            receiver_of(call)
        except CannotEdit:
            raise CannotPort(
                f"the script trains at {line}, but calls no `.{name}()` there"
            ) from None
        return call

    def _has_run(self, call: ast.Call) -> bool:
        """Return whether a call leads to a step, as that of an optimiser's wrapper does."""
        return any(self._layout.expression(x) is call for y in self._seen.steps for x in y)

    def _is_scheduler(self, source: Source, call: ast.Call) -> bool:
        is_named = _SCHEDULER.search(source.text(receiver_of(call)))
        return call in self._schedulers or bool(is_named and not self._has_run(call))

    # Unscaling

    def _require_readers_near_steps(self) -> None:
        scopes = {x.source.scope_of(x.call) for x in self.steps}
        for stack in self._seen.readers:
            own = {self._layout.source(x).scope_of(self._layout.statement(x)) for x in stack}
            if scopes.isdisjoint(own):
                raise CannotPort(
                    f"the gradients are read at {stack[-1]}, where they need `unscale_`, and the "
                    "optimiser steps in another function"
                )

    def _refuse_reads_of_scaled_gradients(self) -> None:
        """`unscale_` may come only once, after a step's last backward pass."""
        for stack in self._seen.early_readers:
            raise CannotPort(
                f"the gradients are read at {stack[-1]} between two backward passes, where they "
                "would still be scaled. Divide what is read there by `scaler.get_scale()`"
            )
        for source in self._layout.sources():
            for call in source.calls("register_(post_accumulate_grad_)?hook"):
                names = {source.text(x).rpartition(".")[2] for x in call.args}
                hooks = [*call.args, *(x for x in source.nodes(FUNCTIONS) if x.name in names)]
                if any(source.calls(r"(clamp|clip)\w*", x) for x in hooks):
                    raise CannotPort(
                        f"the hook at {self._layout.place(source, call)} would clip gradients "
                        "that are still scaled. Clip them after `unscale_`"
                    )

    def _unscale(
        self, step: Step, last: ast.stmt, scaler: str, on_exits: list[Edit]
    ) -> Iterator[Edit]:
        """Unscale before the gradients are first read, between their last backward and the step.

        Args:
            last: The statement that the scaler's update follows.
            on_exits: Gains an update for each way past it that bad gradients take.
        """
        source, layout, scope = step.source, self._layout, step.source.scope_of(step.call)

        def before_step(nodes: list[Any]) -> list[Any]:
            own = (x for x in nodes if scope in source.parents(x) and source.scope_of(x) is scope)
            own = (x for x in own if not _excludes(source, x, step.call))
            return sorted((x for x in own if position(x) < position(step.call)), key=position)

        passes = [layout.statement(x) for y in self._seen.backwards for x in y]
        passes = before_step([*self.backwards, *passes])
        start = (passes[-1].end_lineno or 0) if passes else 0
        readers = [layout.statement(x) for y in self._seen.readers for x in y]
        readers = [x for x in before_step([*readers, *source.calls(CLIPS)]) if x.lineno > start]
        calls = [x.call for x in self.steps]
        uses = before_step([x for x in source.nodes(ast.Attribute, scope) if x.attr == "grad"])
        # A log that did not run counts too, unless another backward pass may follow it.
        repeated = [x for y in passes for x in source.parents(y) if isinstance(x, LOOPS)]
        ends = [x.end_lineno or 0 for x in repeated if x not in source.parents(step.call)]
        uses = [x for x in uses if passes and x.lineno > max([start, *ends])]
        uses = [x for x in uses if all(exits_between(source, [x], last, calls).values())]
        if not (readers := sorted([*readers, *uses], key=position)):
            return
        exits = exits_between(source, readers, last, calls)
        self.open_exits |= {x: source for x, is_guard in exits.items() if not is_guard}
        guards = [x for x, is_guard in exits.items() if is_guard]
        on_exits += [on_exit(source, x, last, f"{scaler}.update()") for x in guards]
        readers += guards  # an update fails unless `unscale_` has run
        around = source.statements_around(readers[0])
        loops = [x for x in around if isinstance(x, LOOPS) and x not in source.parents(step.call)]
        places = around[around.index(loops[-1]) :] if loops else around
        place = next(x for x in places if _comes_before_all(source, x, readers))
        code = f"{scaler}.unscale_({step.optimizer})"
        if isinstance(loop := step.statement, ast.For) and loop not in source.parents(place):
            code = _in_a_loop_like(source, loop, code)
        self.unscales += 1
        yield source.before(place, code)

    # Updating

    def _groups(self) -> Iterator[tuple[list[Step], ast.stmt]]:
        """Yield the steps that share one update, and the statement that it follows."""
        group, last = self.steps[:1], self.steps[0].statement
        for step in self.steps[1:]:
            if joined := _end_of_both(group, last, step):
                group, last = [*group, step], joined
                continue
            if step.shares_gradients:
                place = self._layout.place(step.source, step.call)
                raise CannotPort(
                    f"the step at {place} shares its backward pass with another, and no line "
                    "follows both at which to update the scaler"
                )
            yield group, last
            group, last = [step], step.statement
        yield group, last

    def _update(self, group: list[Step], last: ast.stmt, scaler: str) -> Iterator[Edit]:
        """Update the scaler, and let each schedule that follows these steps wait out a skip."""
        source, block = group[0].source, group[0].source.block_of(last)
        around = source.statements_around(last)
        is_in_loop = any(isinstance(x, LOOPS) for x in around[1:])
        is_per_step = is_in_loop or source.scope_of(last) is not source.tree
        later = [
            x for x in self.steps if x.source is source and x.call.lineno > (last.end_lineno or 0)
        ]
        end = min((x.call.lineno for x in later), default=len(source.lines) + 1)
        calls = [x for x in _calls_beside(source, last, "step") if self._is_scheduler(source, x)]
        calls = [x for x in calls if group[0].call.lineno < x.lineno < end and is_per_step]
        advances = [source.statement_of(x) for x in calls if holder_in(source, block, x)]
        early = [x for x in advances if x in block and x.lineno < last.lineno]
        late = [x for x in advances if x.lineno > (last.end_lineno or 0)]
        codes = [source.code(x) for x in early]
        if isinstance(last, ast.For):  # as in `for optimizer, scheduler in zip(...):`
            paired = [x for x in advances if x in last.body]
            codes += [_in_a_loop_like(source, last, source.code(x)) for x in paired]
            early += paired
        if not (early or late):
            yield source.after(last, f"{scaler}.update()")
            return
        self.waits += 1
        scale = source.unused_name("scale_before")
        test = f"if {scaler}.get_scale() >= {scale}:  # a skipped step lowers the scale"
        lines = [f"{scale} = {scaler}.get_scale()", f"{scaler}.update()", *[test] * bool(early)]
        lines += [textwrap.indent(x, "    ") for x in codes]
        yield source.after(last, "\n".join(lines))
        yield from (_without_its_lines(source, x) for x in early)
        while late:
            own = source.block_of(late[0])
            run = list(itertools.takewhile(late.__contains__, own[own.index(late[0]) :]))
            yield from source.put_under(test, run)
            late = [x for x in late if x not in run]


def _without_its_lines(source: Source, statement: ast.stmt) -> Edit:
    """Delete from the end of the line before, so that code can still be added after it."""
    start, end = statement.lineno - 1, statement.end_lineno or 0
    return Edit(
        source.path, (start, len(source.lines[start - 1])), (end, len(source.lines[end - 1])), ""
    )


def _in_a_loop_like(source: Source, loop: ast.For, code: str) -> str:
    header = f"for {source.text(loop.target)} in {source.text(loop.iter)}:"
    return f"{header}\n{textwrap.indent(code, '    ')}"


def _calls_beside(source: Source, node: Any, pattern: str) -> list[ast.Call]:
    """Return the calls of some methods in the function of a node, but not in those inside it."""
    scope = source.scope_of(node)
    calls = (x for x in source.calls(pattern, scope) if isinstance(x.func, ast.Attribute))
    return [x for x in calls if source.scope_of(x) is scope]


def _excludes(source: Source, one: Any, other: Any) -> bool:
    """Return whether two nodes are in the two branches of one `if`."""
    return any(
        holder_in(source, a, one) and holder_in(source, b, other)
        for x in source.parents(one)
        if isinstance(x, ast.If)
        for a, b in ((x.body, x.orelse), (x.orelse, x.body))
    )


def _comes_before_all(source: Source, statement: ast.stmt, nodes: list[Any]) -> bool:
    return all(holder_in(source, source.block_of(statement), x) for x in nodes)


def _end_of_both(group: list[Step], last: ast.stmt, step: Step) -> ast.stmt | None:
    """Return a statement after which some steps are over, at least one has run, and none twice."""
    source = step.source
    if source is not group[0].source or step.optimizer in [x.optimizer for x in group]:
        return None
    for sure, other in ((last, step.statement), (step.statement, last)):
        block = source.block_of(sure)
        if (holder := holder_in(source, block, other)) is None:
            continue
        start, end = sorted([block.index(sure), block.index(holder)])
        around = source.statements_around(other)
        if holder not in around:  # it is in a function of its own
            return None
        repeats = any(isinstance(x, LOOPS) for x in around[1 : around.index(holder) + 1])
        jumps = any(source.nodes(_JUMPS, x) for x in block[start : end + 1])
        return None if repeats or jumps else block[end]
    return None
