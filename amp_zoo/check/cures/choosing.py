"""Choose the cures for a finding, the smallest first."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from amp_zoo.check.clues import Clues, FindingWithClues
from amp_zoo.check.cures import dtypes, islands, loop, scaler
from amp_zoo.check.cures.edits import applied, shown
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.source import parsed
from amp_zoo.diagnosis.finding import Cure, Edit, Finding
from amp_zoo.probe.frames import Line

# It is given the landmarks and the finding's line. Its docstring is the cure's title.
Maker = Callable[..., Iterator[Edit]]

_HALF_WEIGHTS: list[Maker] = [dtypes.fp32_adapters, dtypes.fp32_weights_under_autocast]
_OF_THE_LOOP: dict[str, list[Maker]] = {
    "clip_before_unscale": [loop.unscale_before_clipping],
    "unscale_inside_accumulation": [loop.unscale_once],
    "update_inside_accumulation": [loop.update_after_the_step],
    "optimizer_step_bypasses_scaler": [loop.step_through_the_scaler],
    "optimizer_stepped_twice": [loop.remove_call],
    "unscaled_twice": [loop.remove_call],
    "unscaled_backward": [loop.scale_this_loss],
    "loss_scaled_twice": [loop.scale_once],
    "missing_scaler_update": [loop.add_update],
    "step_without_gradients": [loop.step_only_with_gradients],
    "closure_with_scaler": [loop.run_the_closure_first],
    "scheduler_steps_on_skip": [loop.wait_out_skips, loop.count_applied_steps],
    "penalty_on_scaled_gradients": [loop.unscale_the_penalty],
    "stale_cast_cache": [loop.switch_off_the_cache],
    "lost_gradient": [loop.switch_off_the_cache],
    "backward_inside_autocast": [loop.backward_after_the_block],
    "overflow_poisons_batchnorm": [loop.restore_buffers, dtypes.use_bf16],
    "no_loss_scaling": [scaler.scale_the_loss, dtypes.use_bf16],
    "loss_scale_too_low": [scaler.default_scaler],
    "scaler_not_restored": [scaler.save_and_restore],
    "scaler_rebuilt": [scaler.build_once],
    "forward_outside_autocast": [dtypes.run_under_autocast],
    "nothing_in_half": [dtypes.enable_autocast, dtypes.use_fp32_not_float64],
    "sampler_mismatch": [dtypes.sample_in_fp32, dtypes.use_fp16],
    "half_weights_with_scaler": _HALF_WEIGHTS,
    "half_weights_lose_updates": _HALF_WEIGHTS,
    "half_optimizer_state": _HALF_WEIGHTS,
    "half_weights": _HALF_WEIGHTS,
    "half_buffer": _HALF_WEIGHTS,
}
_OF_RANGE = ("overflow", "underflow", "nan_gradient")


def with_cures(finding: Finding, script: Landmarks) -> Finding:
    """Return the finding with its edits. If there are any, its `cure` shows the first set."""
    plain = Finding(**{x.name: getattr(finding, x.name) for x in dataclasses.fields(Finding)})
    if not (finding.path and finding.span[0]):
        return plain
    line = Line(finding.path, finding.span[0], tuple(finding.span[1:]))
    clues = finding.clues if isinstance(finding, FindingWithClues) else Clues()
    made = filter(None, (_made(x, script, line) for x in _makers(finding.kind, finding.op, clues)))
    by_edits: dict[Any, Cure] = {}
    if not (cures := [x for x in made if by_edits.setdefault(x.edits, x) is x]):
        return plain
    return dataclasses.replace(
        plain, cures=cures, cure=f"{cures[0].code}\n{clues.other_way}".strip()
    )


def _makers(kind: str, op: str | None, clues: Clues) -> list[Maker]:
    def given(maker: Maker, **arguments: Any) -> Maker:
        return functools.wraps(maker)(functools.partial(maker, **arguments or {"clues": clues}))

    if kind in _OF_THE_LOOP:
        return _OF_THE_LOOP[kind]
    if kind in ("half_ema", "half_running_sum"):
        return [given(islands.create_in_fp32), islands.add_in_fp32]
    ops, layers = given(islands.ops_in_fp32), given(islands.layers_in_fp32)
    function = given(islands.function_in_fp32)
    if kind == "dtype_error":
        casts = (
            islands.widen_the_arguments,
            islands.cast_the_odd_tensor,
            islands.cast_the_arguments,
            islands.decorate_the_function,
        )
        return [*map(given, casts), ops, islands.widen_the_input, islands.call_in_fp32, layers]
    is_of_range = (clues.damage or kind) in _OF_RANGE
    other_dtype = dtypes.use_bf16 if is_of_range else dtypes.use_fp16
    # What a matmul gives out of fp16's range still is so when it is cast back. A norm's is not.
    stays_out = is_of_range and any(x.cast_back_to and x.has_matmuls for x in clues.layers)
    is_small = clues.is_cheap and not stays_out
    small = [ops] * clues.ops_suffice + [layers] * is_small
    if all(x.is_layer for x in clues.ops):  # many layers may share such a line
        small = [layers] * is_small
    if op == "to":
        small.insert(0, dtypes.keep_the_inputs)
    whole = [dtypes.fp32_weights_under_autocast, dtypes.fp32_weights] if clues.model else []
    whole = [given(x, model=clues.model) for x in whole]
    untried = [function, ops] if clues.layers else [function, ops, islands.call_in_fp32]
    if is_of_range:
        return [*small, *untried[:1], other_dtype, *whole, layers, *untried[1:]]
    return [*small, *whole[:1], *untried, other_dtype, layers, *whole[1:]]


def _made(maker: Maker, script: Landmarks, line: Line) -> Cure | None:
    """Return a cure, or None if it does not fit the script."""
    title = maker.__doc__ or ""
    try:
        edits, code = tuple(dict.fromkeys(maker(script, line))), [f"# {title}"]
        for path in dict.fromkeys(x.path for x in edits):
            old = "\n".join(script.source(Line(path, 0)).lines) + "\n"
            new = applied(old, [x for x in edits if x.path == path])
            parsed(new)
            code += shown(Path(path).name, old, new)
    except Exception:  # not only CannotEdit: a script may be written in any way at all
        return None
    return Cure(title, "\n".join(code), edits) if code[1:] else None
