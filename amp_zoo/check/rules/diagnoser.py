"""Diagnose a replayed pass, word its faults for the script, and with `fix` cure them."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from amp_zoo.check.journal import Journal
from amp_zoo.check.names import ModuleNames
from amp_zoo.check.replay.examination import Examination, Root, examine
from amp_zoo.check.replay.replay import Replay
from amp_zoo.check.replay.tape import Node
from amp_zoo.check.rules.half_weights import float_cure
from amp_zoo.diagnosis.locate import Damage
from amp_zoo.diagnosis.report import Finding, Report
from amp_zoo.diagnosis.source import Line
from amp_zoo.diagnosis.subject import error_text
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.errors import first_few
from amp_zoo.precision.fp32_set import Fp32Set, match_modules
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.user_autocast import keep_fp32

_LARGE_OUTPUT_ERROR = 0.3
_LOST_GRADIENT = 0.5  # the error of one weight tensor's
_FITTED = 0.05  # a cross-entropy at which a batch has little left to teach
# After one of these the weights are wrecked, and whatever overflows next is only its effect.
WRECKING_KINDS = (
    *("optimizer_step_bypasses_scaler", "optimizer_stepped_twice", "half_optimizer_state"),
    *("penalty_on_scaled_gradients", "loss_scaled_twice"),
)
_ADVICE = ("Checked: in bf16", "The input of", "The set also covers", "Call .float()")


class Diagnoser:
    """What the rules that replay passes have in common.

    Attributes:
        fixes: Whether each checked fp32 set is put in force.
        obstacle: Why the latest examination came to no verdict, if it did not.
        has_found_fault: Whether the latest one found a fault, new or known.
        has_fixed: Whether it extended the fp32 set.
        fails_in_fp32: Whether its obstacle was that the pass fails in fp32 too.
        wants_second_look: Whether it saw a fault that may pass by itself.
    """

    def __init__(self, journal: Journal, names: ModuleNames, fixes: bool) -> None:
        self.fixes = fixes
        self.obstacle: str | None = None
        self.has_found_fault = self.has_fixed = False
        self.fails_in_fp32 = self.wants_second_look = False
        self._journal, self._names = journal, names
        self._cure: list[str] = []
        self._fixed: list[str] = []
        self._fp32_sets: list[Fp32Set] = []

    def remove_fixes(self) -> None:
        while self._fp32_sets:
            self._fp32_sets.pop().remove()

    @contextlib.contextmanager
    def examining(
        self, replay: Replay, roots: Sequence[Root] = (), outputs: Node | None = None
    ) -> Iterator[Examination]:
        """Yield an examination. If it fails, `obstacle` says why. A fix is applied afterwards."""
        self.obstacle, self._cure, self.has_found_fault, self.has_fixed = None, [], False, False
        self.fails_in_fp32 = self.wants_second_look = False
        with examine(replay, roots, outputs) as examination:
            try:
                yield examination
            except Exception as error:
                self.obstacle = f"its replay raises {error_text(error)}"
        if self.fixes and self._cure:
            self._apply(replay, self._cure)

    def diagnose(
        self, examination: Examination, line: Line, lead: str = "", is_second_look: bool = False
    ) -> Report | None:
        """Compare the pass with fp32, and add its faults. `line` is the script's, around it."""
        replay = examination.replay
        # Under autocast, frozen half weights are as they should be.
        weights = replay.half_weights(trained_only=not examination.is_forward_only)
        if weights and not (examination.is_forward_only and replay.autocast_dtype):
            self._explain_half_weights(examination, weights[0], line, lead)
            return None
        investigation = examination.investigation()
        report = investigation.report()
        if report.status == "broken_in_fp32":
            self.fails_in_fp32 = True
            self.obstacle = f"it fails in fp32 too. {report.notes[-1].partition('. Look')[0]}"
        elif report.status == "inconclusive":
            self.obstacle = report.symptom or report.notes[0]
        faults = [x for x in report.findings if x.kind != "half_weights"]
        if faults and examination.loss < _FITTED and all(map(_rounds_probabilities, faults)):
            text = (
                f"The loss at {line} is only {examination.loss:.2g}. At so small a loss, half "
                "rounds the probabilities coarsely. To go lower, call .float() on the logits."
            )
            self._journal.note("fitted", text)
            return None
        symptom = investigation.symptom
        if (
            faults
            and symptom
            and symptom.kind == "inaccurate"
            and symptom.quantity[0] == "parameter"
        ):
            # At initialisation a layer often gets next to no gradient, which soon changes.
            is_lost = symptom.error > _LOST_GRADIENT
            if not (is_lost and is_second_look):
                self.wants_second_look = is_lost
                text = f"At step {self._journal.step}, {symptom.text}. The whole gradient is right."
                self._journal.note(faults[0].kind, text)
                return None
        by_line: dict[
            Any, list[tuple[Finding, Damage]]
        ] = {}  # one line in many layers is one fault
        for finding, damage in zip(faults, investigation.damages, strict=True):
            is_in_library = damage.line is not None and damage.line.is_in_library
            key = (finding.kind, finding.location, None if is_in_library else finding.module)
            by_line.setdefault(key, []).append((finding, damage))
        for (finding, damage), *others in by_line.values():
            detail = f"{lead}{finding.detail}"
            if others:
                detail += f" The same happens in {first_few([x.module for x, _ in others], 3)}."
            self._add(dataclasses.replace(finding, detail=detail), damage, report, replay, line)
        if faults:
            for note in (x for x in report.notes if x.startswith(_ADVICE)):
                self._journal.note(note[:16], note.replace(" (precision=amp_bf16 for a task)", ""))
        if faults and report.cured:
            self._cure = [x for x in report.keep_fp32 if x not in self._fixed]
            known = self._journal.keep_fp32
            known += [x for x in report.keep_fp32 if x not in known]
        return report

    def _add(
        self,
        finding: Finding,
        damage: Damage,
        report: Report,
        replay: Replay,
        line: Line,
    ) -> None:
        self.has_found_fault = True
        own_lines = [x for x in (damage.line, damage.caller) if x and not x.is_in_library]
        detail = finding.detail
        if damage.line and damage.line.is_in_library:
            detail += f" That is at {damage.line}: {damage.line.source}"
        cure = _cure_text(damage, report, replay)
        line = next(iter(own_lines), line)
        self._journal.find(finding.kind, line, detail, cure, finding.module)

    def _explain_half_weights(
        self, examination: Examination, weight: nn.Parameter, line: Line, lead: str
    ) -> None:
        """Say where a pass with half weights fails, if it does and fp32 does not."""
        replay, dtype = examination.replay, weight.dtype
        if (half := examination.with_half_weights(dtype)) is None:
            self.obstacle, self.fails_in_fp32 = "it fails in fp32 too", True
            return
        symptom, call = half.comparison.fatal, half.call
        is_evaluation = examination.is_forward_only and not replay.nodes[-1].grad_enabled
        is_evaluation |= examination.is_forward_only and not replay.half_weights(trained_only=True)
        if symptom is None and not (is_evaluation and half.output_error > _LARGE_OUTPUT_ERROR):
            return
        layers = (x for module in replay.modules for x in module.modules())
        layer = next(x for x in layers if any(y is weight for y in x.parameters(recurse=False)))
        cast, variable = self._names.casts.get(layer), self._names.owner_of(layer)[0]
        effect = symptom.text if symptom else f"its output is {half.output_error:.0%} off fp32's"
        detail = f"{lead}{variable} has {dtype_name(dtype)} weights"
        detail += f", cast at {cast}" * bool(cast) + " and no autocast" * (not half.used_autocast)
        detail += f", and {effect}. In fp32 it works."
        if call:
            detail += f" Its {call.friendly_op} at {call.line} {half.cause}."
        lines = [call.line, call.caller] if call and is_evaluation else [cast]
        lines += [cast, replay.nodes[-1].line]
        self.has_found_fault = True
        self._journal.find(
            "half_model_in_evaluation" if is_evaluation else "half_weights",
            next((x for x in lines if x and not x.is_in_library), line),
            detail,
            float_cure(variable, dtype, needs_scaler=not is_evaluation),
            call.module if call else None,
        )

    def _apply(self, replay: Replay, patterns: list[str]) -> None:
        for modules in match_modules(replay.root, patterns).values():
            for module in modules:
                if any(x.dtype in HALF_DTYPES for x in module.parameters()):
                    module.float()  # frozen half weights cannot run in fp32
        self._fp32_sets.append(keep_fp32(replay.root, patterns))
        self._fixed += patterns
        self.has_fixed = self._journal.is_fixed = True


def _rounds_probabilities(finding: Finding) -> bool:
    return finding.kind in ("rounding", "underflow") and "log_softmax" in finding.op


def _cure_text(damage: Damage, report: Report, replay: Replay) -> str:
    if damage.function:
        return (
            f'@torch.amp.custom_fwd(device_type="cuda")  # on {damage.function.__name__}.forward\n'
            '@torch.amp.custom_bwd(device_type="cuda")  # on its backward, which has no autocast'
        )
    if report.keep_fp32 and report.cured:
        share = f"{report.half_flops_share or 0:.0%} of the FLOPs stay in {report.dtype}"
        calls = [
            f"amp_zoo.keep_fp32({expression}, {json.dumps(own)})"
            for name, (expression, module) in replay.variables.items()
            if (own := _patterns_within(name, module, report.keep_fp32))
        ]
        return "\n".join([f"# Once, before training; or pass --fix. Checked: {share}.", *calls])
    source = damage.line.source if damage.line else "..."
    if "binary_cross_entropy" in damage.effect + damage.cause:
        return "# Drop the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    return (
        "# Not checked. Call .float() on its half inputs, before they are too large or small.\n"
        f'with torch.autocast("cuda", enabled=False):\n    {source}'
    )


def _patterns_within(name: str, module: nn.Module, patterns: list[str]) -> list[str]:
    """Return the patterns that match in one variable's module, relative to that module."""
    paths = {f"{name}.{path}".rstrip("."): path for path, _ in module.named_modules()}
    own = []
    for pattern in patterns:
        matches = [path for full, path in paths.items() if fnmatchcase(full, pattern)]
        short = pattern.removeprefix(f"{name}.")
        if [x for x in paths.values() if fnmatchcase(x, short)] == matches:
            matches = [short] * bool(matches)
        own += matches
    return own
