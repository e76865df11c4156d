"""Edits that put a loop's calls into the right order. Each docstring is its cure's title."""

import ast
from collections.abc import Iterator
from typing import Any

from amp_zoo.check.cures.landmarks import Landmarks, Step
from amp_zoo.check.cures.scaler import CLIPS, outside_loop_over, scaled_backward
from amp_zoo.check.cures.source import (
    FUNCTIONS,
    LOOPS,
    CannotEdit,
    Source,
    called_name,
    fail,
    first,
    receiver_of,
)
from amp_zoo.diagnosis.finding import Edit
from amp_zoo.probe.frames import Line

Edits = Iterator[Edit]


def unscale_before_clipping(script: Landmarks, line: Line) -> Edits:
    """Unscale the gradients before they are clipped."""
    source = script.source(line)
    statement, scope = source.statement_at(line), source.scope_of(source.statement_at(line))
    if script.framework == "accelerate" and (calls := source.calls(CLIPS, statement)):
        name = f"{called_name(calls[0]).rstrip('_')}_"
        yield source.replace(calls[0].func, f"{script.driver}.{name}")
    elif script.framework == "lightning" and getattr(scope, "name", "") == "on_after_backward":
        header = "    def on_before_optimizer_step(self, optimizer):"
        row = scope.lineno
        yield Edit(source.path, (row, scope.col_offset), (row + 1, 0), f"{header.lstrip()}\n")
    else:
        step_line, step = _step_after(script, line)
        source, start = script.source(step_line), _start_of_clipping(script, line, step_line)
        late = [x for x in _unscales(source, start) if step.words.unscale == source.text(x)]
        unscale = step.words.unscale
        if script.framework == "accelerate":
            unscale = f"{script.driver}.unscale_gradients()"
        yield from source.delete([x for x in late if x.lineno > start.lineno])
        yield source.before(start, unscale)


def unscale_once(script: Landmarks, line: Line) -> Edits:
    """Unscale and clip only after the last micro-batch."""
    source = script.source(line)
    statement = source.statement_at(line)
    if script.framework == "accelerate":
        yield from source.put_under(f"if {script.driver}.sync_gradients:", [statement])
        return
    step, block = _step_statement(script, source, statement), source.block_of(statement)
    later = [x for x in block[block.index(statement) :] if step not in ast.walk(x)]
    moved = [x for x in later if source.calls(f"unscale_|{CLIPS}", x)]
    yield from source.delete(moved)
    yield source.before(step, "\n".join(map(source.code, moved)))


def update_after_the_step(script: Landmarks, line: Line) -> Edits:
    """Update the scaler only after the step."""
    source = script.source(line)
    statement = source.statement_of(source.call_at(line, "update"))
    steps = source.calls("step", source.scope_of(statement))
    steps = [x for x in steps if x.args and _same_receiver(source, x, statement)]
    steps = [x for x in steps if source.scope_of(x) is source.scope_of(statement)]
    if len({id(source.block_of(source.statement_of(x))) for x in steps}) != 1:
        raise CannotEdit  # optimisers that step at different rates need a scaler each
    step = steps[-1]
    yield from source.delete([statement])
    place = outside_loop_over(source, step, source.text(step.args[0]))
    yield source.after(place, source.code(statement))


def add_update(script: Landmarks, line: Line) -> Edits:
    """Update the scaler after each step."""
    source = script.source(line)
    call = source.call_at(line, "step")
    place = outside_loop_over(source, call, source.text(first(call.args)))
    yield source.after(place, f"{source.text(receiver_of(call))}.update()")


def step_through_the_scaler(script: Landmarks, line: Line) -> Edits:
    """Let the scaler take this step."""
    source = script.source(line)
    call, words = (
        source.call_at(line, "step"),
        first(x for k, x in script.steps.items() if k == line).words,
    )
    optimizer, statement = source.text(receiver_of(call)), source.statement_of(call)
    if script.framework == "accelerate":
        built = script.steps[line].built_at or fail()
        source, prepare = (
            script.source(built),
            f"{optimizer} = {script.driver}.prepare({optimizer})",
        )
        yield source.after(source.statement_of(source.calls("prepare")[-1]), prepare)
        return
    calls = source.calls("update", source.scope_of(call))
    updates = [source.statement_of(x) for x in calls if source.text(x) == words.update]
    yield source.replace(call, f"{words.scaler}.step({optimizer})")
    if not any(x.lineno >= statement.lineno for x in updates):
        yield from source.delete([x for x in updates if x in source.block_of(statement)])
        yield source.after(statement, words.update)


def remove_call(script: Landmarks, line: Line) -> Edits:
    """Remove this call, as another has done the same."""
    source = script.source(line)
    yield from source.delete([source.statement_of(source.call_at(line, "step|unscale_"))])


def scale_this_loss(script: Landmarks, line: Line) -> Edits:
    """Scale the whole of this loss."""
    source = script.source(line)
    call = source.call_at(line, "backward")
    loss, scaler = (
        receiver_of(call),
        first(x for k, x in script.backwards.items() if k == line).scaler,
    )
    if scaler.endswith("accelerator.scaler"):
        yield source.replace(
            call, f"{scaler.removesuffix('.scaler')}.backward({source.text(loss)})"
        )
        return
    for inner in _scalings(source, call):
        yield source.replace(inner, _bare(source, inner))
    yield from scaled_backward(source, call, scaler)


def scale_once(script: Landmarks, line: Line) -> Edits:
    """Scale this loss only once."""
    source = script.source(line)
    call = source.call_at(line, r"\w*backward")
    scalings = _scalings(source, call)
    # A framework's `backward(loss)` scales. Otherwise the outermost scaling is the one to keep.
    kept = [] if call.args else [x for x in scalings if x is receiver_of(call)]
    needless = first(x for x in reversed(scalings) if x not in kept)
    yield source.replace(needless, _bare(source, needless))


def run_the_closure_first(script: Landmarks, line: Line) -> Edits:
    """Call the closure, and then step."""
    source = script.source(line)
    call = source.call_at(line, "step")
    closure = first([*call.args[1:], *(x.value for x in call.keywords if x.arg == "closure")])
    statement, step = source.statement_of(call), f".step({source.text(call.args[0])})"
    yield source.replace(call, f"{source.text(closure)}()")
    yield source.after(statement, source.text(receiver_of(call)) + step)


def step_only_with_gradients(script: Landmarks, line: Line) -> Edits:
    """Step this optimiser only when it has gradients."""
    source = script.source(line)
    call = source.call_at(line, "step")
    groups = f"{source.text(first(call.args))}.param_groups"
    test = f'if any(p.grad is not None for group in {groups} for p in group["params"]):'
    yield from source.put_under(test, [source.statement_of(call)])


def wait_out_skips(script: Landmarks, line: Line) -> Edits:
    """Advance the schedule only after a step that was not skipped."""
    source = script.source(line)
    advance = source.statement_of(source.call_at(line, "step"))
    if script.framework == "accelerate":
        yield from source.put_under(
            f"if not {script.driver}.optimizer_step_was_skipped:", [advance]
        )
        return
    scaler, scale = _step_after(script, line)[1].words.scaler, source.unused_name("scale_before")
    step, update = _step_and_update(script, source, advance)
    if advance is step:
        raise CannotEdit
    test = f"if {scaler}.get_scale() >= {scale}:  # a skipped step lowers the scale"
    yield source.before(step, f"{scale} = {scaler}.get_scale()")
    if advance.lineno >= update.lineno:
        yield from source.put_under(test, [advance])
    else:
        yield from source.delete([advance])
        yield source.after(update, f"{test}\n    {source.code(advance)}")


def count_applied_steps(script: Landmarks, line: Line) -> Edits:
    """Let the schedule go by the steps that were not skipped."""
    source, scaler = script.source(line), _step_after(script, line)[1].words.scaler
    setter: Any = source.statement_at(line)
    if calls := source.calls(getattr(source.scope_of(setter), "name", "<module>")):
        setter = calls[0] if _loops_around(source, calls[0]) else setter  # of a helper that sets it
    loops = _loops_around(source, setter) or fail()
    step, update = _step_and_update(script, source, source.statement_of(setter))
    counting = source.nodes((ast.For, ast.AugAssign), loops[-1])
    counters = {y.id for x in counting for y in _counters(source, x, step)}
    before = [x.value for x in source.nodes(ast.Assign, loops[0]) if x.lineno <= setter.lineno]
    names = (source.nodes(ast.Name, x) for x in (setter, *reversed(before)))
    use = first(y for x in names for y in reversed(x) if y.id in counters)
    skipped, scale = source.unused_name("skipped_steps"), source.unused_name("scale_before")
    opening, closing = ("", "") if isinstance(first(source.parents(use)), ast.Call) else ("(", ")")
    yield source.before(loops[-1], f"{skipped} = 0")
    yield source.before(step, f"{scale} = {scaler}.get_scale()")
    yield from source.surround(use, opening, f" - {skipped}{closing}")
    yield source.after(update, f"{skipped} += {scaler}.get_scale() < {scale}")


def unscale_the_penalty(script: Landmarks, line: Line) -> Edits:
    """Divide these gradients by the loss scale."""
    source = script.source(line)
    call = source.call_at(line, "grad")
    scaling = first(reversed(_scalings(source, call)))
    name, scaler = source.unused_name("scaled"), source.text(receiver_of(scaling))
    yield from source.surround(call, f"[{name} / {scaler}.get_scale() for {name} in ", "]")


def switch_off_the_cache(script: Landmarks, line: Line) -> Edits:
    """Let autocast cast the weights anew for each call."""
    calls = [(script.source(x), script.source(x).call_at(x, "autocast")) for x in script.blocks]
    for source, call in dict.fromkeys(calls) or fail():
        yield source.set_keyword(call, "cache_enabled", "False")


def backward_after_the_block(script: Landmarks, line: Line) -> Edits:
    """Run backward outside autocast."""
    source = script.source(line)
    statement, *around = source.statements_around(source.statement_at(line))
    block = source.block_of(statement)
    is_autocast = around and isinstance(around[0], ast.With) and len(around[0].items) == 1
    if is_autocast and source.calls("autocast", around[0].items[0]) and block[0] is not statement:  # type: ignore[attr-defined]
        yield from source.dedent(block[block.index(statement) :], around[0])
    else:
        header = f"with torch.autocast({script.device(source)}, enabled=False):"
        yield from (*source.imports("torch"), *source.put_under(header, [statement]))


def restore_buffers(script: Landmarks, line: Line) -> Edits:
    """Put the buffers back after a forward pass that has made them infinite."""
    place, call = first((k[0], x) for k, x in script.model_calls.items() if x.has_graph)
    source = script.source(place)
    statement, saved = source.statement_at(place), source.unused_name("saved_buffers")
    buffers = f"{call.expression}.buffers()"
    yield source.before(statement, f"{saved} = [b.clone() for b in {buffers}]")
    yield source.after(
        statement,
        f"if not all(b.isfinite().all() for b in {buffers}):\n"
        f"    for buffer, saved in zip({buffers}, {saved}):\n"
        "        buffer.data.copy_(saved)",
    )


def _step_after(script: Landmarks, line: Line) -> tuple[Line, Step]:
    """Return the first step through a scaler that follows a line."""
    steps = [x for x in script.steps.items() if x[1].has_scaler]
    return first(
        [x for x in steps if x[0].file == line.file and x[0].number > line.number] or steps
    )


def _step_statement(script: Landmarks, source: Source, near: ast.stmt) -> ast.stmt:
    """Return the nearest `scaler.step(optimizer)`, which a script that raised has not reached."""
    scalers = {x.scaler for x in script.backwards.values()}
    calls = source.calls("step", source.scope_of(near))
    steps = [x for x in calls if source.text(x.func).removesuffix(".step") in scalers]
    steps = [x for x in steps if source.scope_of(x) is source.scope_of(near)]
    return source.statement_of(first(sorted(steps, key=lambda x: abs(x.lineno - near.lineno))))


def _step_and_update(
    script: Landmarks, source: Source, near: ast.stmt
) -> tuple[ast.stmt, ast.stmt]:
    """Return the scaler's step and update. If a call makes them, the loop's first and last line."""
    try:
        step = _step_statement(script, source, near)
    except CannotEdit:
        body = first(_loops_around(source, near)).body
        return body[0], body[-1]
    updates = source.calls("update", source.scope_of(step))
    return step, source.statement_of(first(x for x in updates if x.lineno >= step.lineno))


def _loops_around(source: Source, node: Any) -> list[Any]:
    return [x for x in source.statements_around(node) if isinstance(x, LOOPS)]


def _start_of_clipping(script: Landmarks, clip: Line, step_line: Line) -> ast.stmt:
    """Return the statement with which clipping begins. By hand, a norm is taken first."""
    source = script.source(step_line)
    step = source.statement_at(step_line)
    clips = source.calls(CLIPS, source.scope_of(step)) if clip.file == step_line.file else []
    for call in (x for x in clips if x.lineno == clip.number):
        return source.statement_of(call)
    block = source.block_of(step)
    earlier = block[: block.index(step)]
    helpers = [x.name for x in source.nodes(FUNCTIONS) if source.calls("backward", x)]
    backwards = [
        n for n, x in enumerate(earlier) if source.calls("|".join(["backward", *helpers]), x)
    ]
    return block[backwards[-1] + 1 if backwards else 0]


def _counters(source: Source, statement: Any, step: ast.stmt) -> list[ast.Name]:
    """Return the names that a `+=`, or a `for` around the step, counts up."""
    counts = isinstance(statement, ast.AugAssign) or statement in source.parents(step)
    return source.nodes(ast.Name, statement.target)[:1] if counts else []


def _unscales(source: Source, near: ast.stmt) -> list[ast.stmt]:
    return [source.statement_of(x) for x in source.calls("unscale_", source.scope_of(near))]


def _scalings(source: Source, call: ast.Call) -> list[ast.Call]:
    """Return the calls of `scaler.scale` in a call, and in the assignments that lead up to it."""
    statement, names = source.statement_of(call), {x.id for x in source.nodes(ast.Name, call)}
    found = source.calls("scale", call)
    for earlier in reversed(source.nodes((ast.Assign, ast.AugAssign), source.scope_of(call))):
        stored = {x.id for x in source.nodes(ast.Name, earlier) if isinstance(x.ctx, ast.Store)}
        if earlier.lineno < statement.lineno and stored & names:
            found = source.calls("scale", earlier) + found
            names |= {x.id for x in source.nodes(ast.Name, earlier)}
    return [x for x in found if x.args]


def _bare(source: Source, scaling: ast.Call) -> str:
    """Return what a `scaler.scale(...)` scales."""
    loss = scaling.args[0]
    return f"({source.text(loss)})" if isinstance(loss, ast.BinOp) else source.text(loss)


def _same_receiver(source: Source, call: ast.Call, statement: ast.stmt) -> bool:
    return source.text(statement).startswith(f"{source.text(receiver_of(call))}.")
