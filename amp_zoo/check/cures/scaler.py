"""Edits that give a loop a GradScaler, and that keep its state."""

import ast
from collections.abc import Iterator

from amp_zoo.check.cures.frameworks import set_mixed_precision
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.source import (
    LOOPS,
    CannotEdit,
    Source,
    fail,
    first,
    keyword_of,
    receiver_of,
)
from amp_zoo.diagnosis.finding import Edit
from amp_zoo.probe.frames import Line

CLIPS = r"clip_grad_(norm|value)_?"


def scale_the_loss(script: Landmarks, line: Line | None = None) -> Iterator[Edit]:
    """Scale the loss, with a GradScaler."""
    if script.framework:
        yield from set_mixed_precision(script, "fp16")
        return
    if script.scalers:
        yield from _enable_scalers(script)
        return
    if len({x.file for x in (*script.backwards, *script.steps)}) != 1:
        raise CannotEdit
    source = script.source(first(script.steps))
    backwards = [source.call_at(x, "backward") for x in script.backwards]
    steps = {source.call_at(x, "step"): step for x, step in script.steps.items()}
    scaler, building = _new_scaler(script, source, [*backwards, *steps])
    yield from (*source.imports("torch"), building)
    for call in backwards:
        yield from scaled_backward(source, call, scaler)
    followed_by = [*list(steps.values())[1:], None]
    for call, following in zip(steps, followed_by, strict=True):
        if call.args or call.keywords:  # a closure
            raise CannotEdit
        optimizer = source.text(receiver_of(call))
        if clips := _clips_before(source, call, list(steps)):
            yield source.before(source.statement_of(clips[0]), f"{scaler}.unscale_({optimizer})")
        yield source.replace(call, f"{scaler}.step({optimizer})")
        if not (following and following.shares_gradients):
            yield source.after(outside_loop_over(source, call, optimizer), f"{scaler}.update()")


def scaled_backward(source: Source, call: ast.Call, scaler: str) -> list[Edit]:
    loss = (
        call.args[0] if source.text(call.func).endswith("autograd.backward") else receiver_of(call)
    )
    if source.is_in_brackets(loss) and loss not in call.args:
        return [source.before_brackets(loss, f"{scaler}.scale")]
    return source.surround(loss, f"{scaler}.scale(", ")")


def outside_loop_over(source: Source, call: ast.Call, optimizer: str) -> ast.stmt:
    """Return a step's statement or, in `for optimizer in optimizers:`, that whole loop."""
    statements = source.statements_around(call)
    loops = (x for x in statements[1:2] if isinstance(x, ast.For))
    return next((x for x in loops if source.text(x.target) == optimizer), statements[0])


def default_scaler(script: Landmarks, line: Line) -> Iterator[Edit]:
    """Let the scaler begin at its default scale, and adapt."""
    for built in script.scalers or fail():
        source = script.source(built)
        call = source.call_at(built, r"\w*GradScaler")
        given = [x for x in ("growth_interval", "growth_factor") if keyword_of(call, x)]
        defaults = {"init_scale": "2.0**16", "growth_interval": "2000", "growth_factor": "2.0"}
        yield from (source.set_keyword(call, x, defaults[x]) for x in ("init_scale", *given))
    for source, call in script.calls("update"):  # `update(new_scale)` pins it
        if source.text(call.func) in {x.update[:-2] for x in script.backwards.values()}:
            yield source.replace_method(call, ".update()")


def build_once(script: Landmarks, line: Line) -> Iterator[Edit]:
    """Build the scaler once."""
    source = script.source(line)
    statement = source.statement_at(line)
    loops = [x for x in source.statements_around(statement) if isinstance(x, LOOPS)]
    yield from source.delete([statement])
    if loops:
        yield source.before(loops[-1], source.code(statement))
    elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        yield from source.imports("torch")
        yield source.define(f"{statement.targets[0].id} = torch.amp.GradScaler()")
    else:
        raise CannotEdit


def save_and_restore(script: Landmarks, line: Line) -> Iterator[Edit]:
    """Keep the scaler's state in the checkpoint."""
    source, words = script.source(line), first(script.steps.values()).words
    load = source.call_at(line, "load_state_dict")
    if not (load.args and isinstance(load.args[0], ast.Subscript)):
        raise CannotEdit
    checkpoint, key = source.text(load.args[0].value), ast.dump(load.args[0].slice)
    is_saved = False
    for file in script.sources():
        for table in file.nodes(ast.Dict):
            keys = [x and ast.dump(x) for x in table.keys]
            if key in keys:
                is_saved = True
                if ast.dump(ast.Constant("scaler")) not in keys:
                    state = f', "scaler": {words.scaler}.state_dict()'
                    yield file.surround(table.values[keys.index(key)], "", state)[1]
    if not is_saved:
        raise CannotEdit
    restore = f'{words.scaler}.load_state_dict({checkpoint}["scaler"])'
    yield source.after(source.statement_of(load), f'if "scaler" in {checkpoint}:\n    {restore}')


def _enable_scalers(script: Landmarks) -> Iterator[Edit]:
    calls = [(script.source(x), script.source(x).call_at(x)) for x in script.scalers]
    source, call = first(x for x in calls if keyword_of(x[1], "enabled"))
    yield source.set_keyword(call, "enabled", "True")


def _new_scaler(script: Landmarks, source: Source, uses: list[ast.Call]) -> tuple[str, Edit]:
    """Return a name that all uses can see, and the edit that builds it: beside the optimiser."""
    name, built = source.unused_name("scaler"), list(script.steps.values())[-1].built_at
    code = f"{name} = torch.amp.GradScaler()"
    if built and built.file == source.path:
        statement = source.statement_at(built)
        scope, outermost = source.scope_of(statement), source.statements_around(statement)
        is_used_inside = [x for x in outermost if all(x in source.parents(y) for y in uses)]
        place = first(x for x in reversed(outermost) if x not in is_used_inside)
        if all(scope in source.parents(x) for x in uses):
            return name, source.after(place, code)
        owner = first(source.parents(scope))
        is_method = isinstance(owner, ast.ClassDef) and scope.name == "__init__"
        if is_method and all(owner in source.parents(x) for x in uses):
            return f"self.{name}", source.after(place, f"self.{code}")
    return name, source.define(code)


def _clips_before(source: Source, step: ast.Call, steps: list[ast.Call]) -> list[ast.Call]:
    """Return the calls that clip between a step and the one before it."""
    start = max((x.lineno for x in steps if x.lineno < step.lineno), default=0)
    return [x for x in source.calls(CLIPS, source.scope_of(step)) if start < x.lineno < step.lineno]
