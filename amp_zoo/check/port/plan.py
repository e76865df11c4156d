"""Write the edits that port a script, from what its fp32 run has shown.

Branches that did not run are ported if their function ran. Other calls that seem to train are left
to the user, as is a checkpoint that is no dict. fp16 is refused where a GradScaler has no safe
place; each `CannotPort` in `scaling.py` is such a case. bf16 needs no scaler, so it takes them.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from amp_zoo.check.cures.edits import applied
from amp_zoo.check.cures.frameworks import set_mixed_precision
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.cures.source import CannotEdit, called_name, parsed
from amp_zoo.check.port.autocast import Blocks, forward_lines
from amp_zoo.check.port.checkpoints import ScalerState
from amp_zoo.check.port.curves import HandIn
from amp_zoo.check.port.forecast import DTYPES
from amp_zoo.check.port.layout import CannotPort, Layout
from amp_zoo.check.port.refused_ops import bce_in_fp32, outputs_for_numpy, sparse_products_in_fp32
from amp_zoo.check.port.results import Trial
from amp_zoo.check.port.scaling import Scaling
from amp_zoo.check.port.survey import Survey
from amp_zoo.check.rules.rule import Context
from amp_zoo.diagnosis.finding import Edit, counted
from amp_zoo.errors import first_few
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.probe.frames import Line, error_text

_FLAGS = {
    "accelerate": ("Accelerate", 'Accelerator(mixed_precision="{dtype}")'),
    "fabric": ("Fabric", 'Fabric(precision="{short}-mixed")'),
    "lightning": ("Lightning", 'Trainer(precision="{short}-mixed")'),
    "transformers": ("The Hugging Face Trainer", "TrainingArguments(..., {dtype}=True)"),
}


class Planner(Survey):
    """Hands in "plan", with `stages` of edits or a `reason`, and `changes`, `by_hand`, `notes`."""

    def __init__(self, context: Context, trial: Trial, hand_in: HandIn) -> None:
        super().__init__(context)
        self._dtype, self._hand_in = trial.dtype, hand_in
        self._script: Landmarks = context.rules[Landmarks]
        self._changes: list[str] = []
        self._by_hand: list[str] = []
        self._notes: list[str] = []

    def on_end(self) -> None:
        if not self.recorder.has_seen_a_model and not self.loop.backward_passes:
            return
        plan: dict[str, Any] = {"stages": [], "reason": None}
        if self.has_half or self.loop.uses_autocast:
            plan["reason"] = "the script already runs in half. Check it without --port"
        elif self._script.scalers and not self._script.framework:
            place = self._script.scalers[0]
            plan["reason"] = f"the script has AMP of its own, at {place}. Switch that on"
        else:
            try:
                plan["stages"] = [list(map(dataclasses.asdict, x)) for x in self._stages()]
            except Exception as error:  # a script may be written in any way at all
                plan["reason"], self._changes = _described(error), []
                self._by_hand = [self._recipe()]
        lists = {"changes": self._changes, "by_hand": self._by_hand, "notes": self._notes}
        self._hand_in("plan", plan | lists)

    @property
    def _device(self) -> str:
        return "cuda" if emulation.is_on else self.recorder.device_type

    @property
    def _autocast(self) -> str:
        return f'torch.autocast("{self._device}", dtype={DTYPES[self._dtype]})'

    @property
    def _scaler(self) -> str:
        return f'torch.amp.GradScaler("{self._device}")'

    def _stages(self) -> list[list[Edit]]:
        script, seen = self._script, self.seen
        if not self.loop.backward_passes:
            raise CannotPort("the script trains nothing, so it has no losses to compare")
        lines: list[Line] = []
        if not script.framework:
            lines = [*forward_lines(script, seen), *script.backwards]
        if not script.framework and self._dtype == "fp16":
            training = {x for y in seen.steps for x in y}
            lines += [*script.steps, *script.schedulers]
            lines += [next((y for y in x if y not in training), x[-1]) for x in seen.readers]
            lines += [x.built_at for x in script.steps.values() if x.built_at]
        layout = Layout(script, lines)
        islands = list(self._islands(layout))
        edits = list(self._flag() if script.framework else self._loop(layout, islands))
        edits = [*islands, *edits]
        # Of the edits at one place, those that add whole lines go before one that opens a call.
        edits = sorted(dict.fromkeys(edits), key=lambda x: x in islands and "\n" not in x.text)
        for path in {x.path for x in edits}:
            text = "\n".join(layout.source(Line(path, 0)).lines) + "\n"
            parsed(applied(text, [x for x in edits if x.path == path]))
        return [layout.edits, edits]

    def _islands(self, layout: Layout) -> Iterator[Edit]:
        if lines := self.seen.sparse_products:
            yield from sparse_products_in_fp32(layout, self.seen)
            self._changes.append(
                f"The sparse product at {_places(lines)} stays in fp32, as CUDA lacks it in half."
            )
        if self.seen.bce:
            yield from bce_in_fp32(layout, self.seen)
            self._changes.append(
                f"The binary cross-entropy at {_places(self.seen.bce)} stays in fp32"
                f"{', with its sigmoid' * bool(self.seen.sigmoids)}, as autocast refuses it."
            )

    def _flag(self) -> Iterator[Edit]:
        name, _ = _FLAGS[self._script.framework or ""]
        try:
            yield from set_mixed_precision(self._script, self._dtype)
        except CannotEdit:
            raise CannotPort(f"{name} runs the loop, and the script does not set it up") from None
        self._changes.append(f"{name} runs the loop, so the port is its flag.")

    def _loop(self, layout: Layout, islands: list[Edit]) -> Iterator[Edit]:
        blocks = Blocks(layout, self.seen, self._autocast)
        edits = list(blocks.edits(islands))
        if not (edits or blocks.one_liners):
            raise CannotPort("no statement of the script runs the forward pass alone")
        self._changes.append(
            "Autocast covers the forward passes and the losses. Evaluation stays in fp32."
        )
        scaler = None
        if self._dtype == "fp16":
            scaling = Scaling(layout, self.seen)
            state = ScalerState(layout, self.seen, scaling, self._scaler)
            yield from (*state.edits(), *scaling.edits(state.name, blocks.one_liners))
            scaler = state.name
            self._describe(layout, scaling, state)
        else:
            self._changes.append("bf16 has fp32's range, so it needs no GradScaler.")
            yield from outputs_for_numpy(layout, self.seen)
        yield from (*edits, *blocks.backward_calls(scaler))
        self._note_the_device(layout)

    def _describe(self, layout: Layout, scaling: Scaling, state: ScalerState) -> None:
        passes, steps = counted(len(scaling.backwards), "call"), counted(len(scaling.steps), "call")
        self._changes.append(f"One GradScaler takes {passes} of backward() and {steps} of step().")
        self._changes += ["It unscales the gradients before they are read."] * bool(
            scaling.unscales
        )
        self._changes += ["The schedule waits out skipped steps."] * bool(scaling.waits)
        self._changes += ["The checkpoint holds the scaler's state."] * state.is_saved
        self._by_hand += state.by_hand
        for way, source in scaling.open_exits.items():
            self._by_hand.append(
                f"# {layout.place(source, way)} can pass over the step, though in this run it did "
                "not.\n# To accumulate in that way, move `unscale_` and the code that reads the "
                "gradients next to the step."
            )
        for source, use in scaling.updates_by_hand():
            self._by_hand.append(
                f"# {layout.place(source, use)} did not run. It uses the gradients in the place of "
                "a step,\n# and they are now scaled. Give that branch an optimiser, and call:\n"
                f"{state.name}.step(optimizer)\n{state.name}.update()"
            )
        for source, call in scaling.left_out():
            code = f"{state.name}.step(optimizer)\n{state.name}.update()"
            self._by_hand.append(
                f"# {layout.place(source, call)} did not run, and is not ported. If it trains "
                "together with the ported code:\n"
                + (code if called_name(call) == "step" else f"{state.name}.scale(loss).backward()")
            )

    def _note_the_device(self, layout: Layout) -> None:
        texts = ("\n".join(x.lines) for x in layout.sources())
        if emulation.is_on and not any("cuda" in x or "device" in x for x in texts):
            self._notes.append(
                "The script does not seem to move its model to a GPU. The patch turns on CUDA's "
                "autocast, which leaves a model on the CPU in fp32."
            )

    def _recipe(self) -> str:
        """Return the lines of a port, and as far as is known the places at which they go."""
        script, dtype = self._script, self._dtype
        if script.framework:
            return _FLAGS[script.framework][1].format(dtype=dtype, short=dtype.removeprefix("fp"))
        calls = _places(dict.fromkeys(line for line, _ in script.model_calls)) or "the model's call"
        block = f"with {self._autocast}:  # around {calls}, and the loss\n    ..."
        if dtype == "bf16" or not script.backwards:
            return block
        return (
            f"scaler = {self._scaler}  # once, before the loop\n{block}\n"
            f"scaler.scale(loss).backward()  # at {_places(script.backwards)}\n"
            "scaler.unscale_(optimizer)  # before anything reads the gradients\n"
            f"scaler.step(optimizer)  # at {_places(script.steps) or 'the update'}\n"
            "scaler.update()  # after the last step\n"
            "# Or try --port bf16, which needs no scaler."
        )


def _places(lines: Any) -> str:
    names = list(dict.fromkeys(map(str, lines)))
    return first_few(names) if names else ""


def _described(error: Exception) -> str:
    if isinstance(error, CannotPort):
        return str(error)
    if isinstance(error, CannotEdit | SyntaxError | ValueError):
        return "its loop is written in a way that the port cannot edit"
    return f"the port itself failed with {error_text(error).rstrip('.')}"
