"""Find BatchNorm statistics, or other buffers, that a step has spoiled for good."""

import weakref
from typing import TypeGuard

from torch import Tensor, nn

from amp_zoo.check.record import Results
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.events import Backward, Forward, Update
from amp_zoo.probe.frames import Line

_FIRST_PASSES = 3


class SpoiledBuffers(Rule):
    kinds = {
        "overflow_poisons_batchnorm": Kind(
            "A skipped step leaves inf or NaN in BatchNorm's statistics",
            "training goes on regardless",
        ),
        "half_buffer": Kind("A buffer in half overflows", "training goes on regardless"),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The buffers that were finite at first, as a mask's are not, with their model's line.
        self._buffers: weakref.WeakKeyDictionary[nn.Module, tuple[list[str], Line]]
        self._buffers = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._lines: dict[str | None, Line] = {}  # that call each normalising layer
        self._spoiled: tuple[int, bool] | None = None  # the step, and whether it was skipped

    def before_forward(self, forward: Forward) -> Results:
        if forward.module in self._seen:
            return
        self._seen.add(forward.module)
        for module in forward.module.modules():
            buffers = module.named_buffers(recurse=False)
            if finite := [name for name, x in buffers if _is_state(x) and x.isfinite().all()]:
                self._buffers[module] = finite, forward.call.line
                yield self.covered("No step spoiled BatchNorm or a buffer.")

    def after_backward(self, backward: Backward) -> None:
        if backward.recording and self.loop.backward_passes <= _FIRST_PASSES:
            calls = (x.call for x in backward.recording().entries if "norm" in x.call.op)
            self._lines |= {x.module: x.users_line for x in calls if x.users_line}

    def after_step(self, update: Update) -> Results:
        loop = self.loop
        was_finite = loop.not_finite_step is None or loop.not_finite_step < loop.step
        if self._spoiled is None:
            is_due = update.is_skipped or not was_finite or loop.step % 64 == 1
            if is_due and self._not_finite():
                self._spoiled = loop.step, update.is_skipped or not was_finite
        elif was_finite and not update.is_skipped:
            # Only now is it a fault of its own: training goes on as if nothing had happened.
            yield from self._find(*self._spoiled)
            self._spoiled = None

    def _not_finite(self) -> list[tuple[nn.Module, str]]:
        return [
            (module, name)
            for module, (names, _) in self._buffers.items()
            for name in names
            if _is_state(buffer := getattr(module, name, None)) and not buffer.isfinite().all()
        ]

    def _find(self, step: int, was_skipped: bool) -> Results:
        if not (spoiled := self._not_finite()):
            return  # the script has put them back
        module, buffer = spoiled[0]
        name, dtype = self.names[module], getattr(module, buffer).dtype
        model = getattr(self.names.variable_of(name), "expression", "model")
        line = self._lines.get(name, self._buffers[module][1])
        count = len({x for x, _ in spoiled})
        for other, _ in spoiled:
            self._buffers.pop(other, None)
        effect = (
            f"{name}.{buffer} is not finite{f', nor are those of {count - 1} more' * (count > 1)}. "
            "Training goes on with each batch's own statistics, but evaluation and every saved "
            "checkpoint use these."
        )
        if dtype in HALF_DTYPES and not was_skipped:
            detail = f"This buffer is {dtype_name(dtype)}, and has overflowed: {effect}"
            yield Finding.at(line, "half_buffer", detail, f"{model}.float()", name, step=step)
        elif was_skipped:
            yield Finding.at(
                line,
                "overflow_poisons_batchnorm",
                f"Step {step} was skipped, but its forward pass had already run: {effect}",
                f"saved = [x.clone() for x in {model}.buffers()]  # before the forward pass\n"
                "if not loss.isfinite():\n"
                f"    for buffer, old in zip({model}.buffers(), saved):\n"
                "        buffer.copy_(old)",
                name,
                step=step,
            )


def _is_state(buffer: Tensor | None) -> TypeGuard[Tensor]:
    is_there = buffer is not None and not nn.parameter.is_lazy(buffer) and not buffer.is_meta
    return is_there and buffer is not None and buffer.is_floating_point() and not buffer.is_sparse
