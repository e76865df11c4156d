"""Compare a recorded pass with fp32, word its faults for the script, and with `fix` cure them."""

import dataclasses
import gc
import math
import weakref
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amp_zoo.check.clues import FindingWithClues, clues_of, where_digits_matter
from amp_zoo.check.record import Fp32Cure, Result
from amp_zoo.diagnosis import wording
from amp_zoo.diagnosis.budget import Budget, OutOfTime
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.diagnosis.investigation import Investigation
from amp_zoo.diagnosis.locate import Damage
from amp_zoo.diagnosis.playback import Playback
from amp_zoo.diagnosis.report import Report
from amp_zoo.diagnosis.screening import Screening, screen
from amp_zoo.diagnosis.trace import MeasurementError
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.errors import UserError, first_few
from amp_zoo.precision.fp32_set import match_modules
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.user_autocast import keep_fp32
from amp_zoo.probe.events import Forward
from amp_zoo.probe.frames import Line
from amp_zoo.probe.names import ModuleNames, Variable
from amp_zoo.probe.recording import Recording

T = TypeVar("T")

_TIME_LIMIT = 180  # seconds for all passes of one examination
_LOST_GRADIENT = 0.5  # the error of one weight tensor's
_FITTED = 0.05  # a cross-entropy at which a batch has little left to teach
_ADVICE = ("bf16", "large_input", "near_limit", "frozen_half_weights")
_KEPT_RECORDINGS = 4
_LARGE_BYTES = 1 << 24


class Obstacle(Exception):
    """A pass could not be measured. The message says why, as a phrase."""


@dataclasses.dataclass
class Examination:
    """What came of comparing one pass with fp32.

    Attributes:
        obstacle: Why there is no verdict, if there is none.
        fails_in_fp32: Whether the obstacle is that half precision is not the cause.
        doubt: A fault that may pass by itself, and must be measured again some steps later.
        fixed: The patterns that it has added to the fp32 set in force.
    """

    results: list[Result] = dataclasses.field(default_factory=list)
    obstacle: str | None = None
    fails_in_fp32: bool = False
    doubt: str | None = None
    gradient_error: float | None = None
    screening: Screening | None = None
    fixed: list[str] = dataclasses.field(default_factory=list)

    @property
    def has_fault(self) -> bool:
        return any(isinstance(x, Finding) for x in self.results)


class Examiner:
    """Does the measuring for the rules about the model.

    Attributes:
        fixes: Whether each checked fp32 set is put in force.
        casts: For each module with half weights, the line that cast them, if it was seen.
    """

    def __init__(self, names: ModuleNames, fixes: bool) -> None:
        self.fixes = fixes
        self.casts: weakref.WeakKeyDictionary[nn.Module, Line] = weakref.WeakKeyDictionary()
        self._names = names
        self._fp32_sets: list[Any] = []
        self._fixed: list[str] = []
        self._has_garbage = False
        self._of_weights: dict[Any, list[Finding]] = {}  # by the place of the damage
        self._kept: dict[Any, Recording] = {}

    def modules(self) -> dict[str, nn.Module]:
        """Return all of the script's modules that have run, and their layers, by name."""
        return {
            path: layer
            for name, _, module, _ in self._names.variables()
            for path, layer in module.named_modules(prefix=name)
        }

    def measure(self, recording: Recording, function: Callable[[Playback], T]) -> T:
        """Return what `function` measures on a recording, or raise `Obstacle`."""
        if recording.unseen:
            raise Obstacle(recording.unseen)
        self._has_garbage |= sum(x.size for x in recording.blocks if x.is_weight) > _LARGE_BYTES
        for saves_memory in (False, True):
            budget = Budget(_TIME_LIMIT, progress=None)
            # A diagnosis leaves cycles, which must not keep a model alive that the script drops.
            modules = weakref.WeakValueDictionary(self.modules())
            try:
                return function(Playback(recording, modules, budget, saves_memory))
            except (torch.OutOfMemoryError, MemoryError):
                pass  # only leaving this block frees what the traceback holds
            except OutOfTime:
                raise Obstacle(f"measuring it took over {_TIME_LIMIT} s") from None
            except MeasurementError as error:
                raise Obstacle(f"its ops could not be run again ({error})") from None
            except UserError:
                raise Obstacle("its gradient is 0, or cannot be repeated") from None
        raise Obstacle("there is too little memory to run it in fp32. Try a smaller batch")

    def examine(
        self,
        recording: Recording,
        line: Line,
        prefix: str = "",
        has_failed: bool = False,
        loss: float | None = None,
        is_second_time: bool = False,
        backward_in_autocast: bool = True,
    ) -> Examination:
        """Compare a pass with fp32: by its twins if they agree, and else by a diagnosis.

        Args:
            recording: The pass.
            line: The script's line around it, for a fault that has none of its own.
            prefix: Begins each finding's detail.
            has_failed: Whether something in it is known to go wrong.
            loss: The loss that the script got, which the recording must give too.
            is_second_time: Whether an earlier examination has left a doubt.
            backward_in_autocast: If false, backward is taken to run outside any block.
        """
        if recording.dtype is None and not recording.unseen:
            return Examination(obstacle="nothing in it runs in half", fails_in_fp32=True)
        screening = None if recording.unseen or recording.new_inputs else screen(recording)
        if screening and screening.agrees and not has_failed:
            return Examination(gradient_error=screening.gradient_error, screening=screening)

        def investigate(playback: Playback) -> tuple[Investigation, Report]:
            playback.backward_in_autocast = backward_in_autocast
            playback.judges_each_weight = not has_failed
            investigation = Investigation(playback, recording.dtype, evaluates=False)
            return investigation, investigation.report()

        try:
            investigation, report = self.measure(recording, investigate)
        except Obstacle as obstacle:
            return Examination(obstacle=str(obstacle))
        result = Examination(gradient_error=report.gradient_error, screening=screening)
        # With the script's Python out of play, a fault that no op causes is an artefact.
        if any(not x.calls and x.kind != "dtype_error" for x in investigation.damages[:1]):
            result.obstacle = f"{report.symptom}, and no op explains that"
        elif report.findings:
            self._add_faults(result, recording, investigation, report, line, prefix, is_second_time)
        elif not report.healthy:
            result.fails_in_fp32 = report.status == "broken_in_fp32"
            result.obstacle = investigation.obstacle or f"{report.symptom}, and no op explains that"
        elif not (recording.has_lost_dropout or _is_near(investigation.first_loss, loss)):
            result.obstacle = (
                f"its ops give a loss of {investigation.first_loss:.4g}, not {loss:.4g}"
            )
        return result

    def keep(self, key: Any, recording: Recording) -> None:
        """Keep a pass, in case a later one of its kind fails while nothing is being recorded."""
        if kept := recording.kept_for_later():
            self._kept = dict([*self._kept.items(), (key, kept)][-_KEPT_RECORDINGS:])

    def recall(self, forwards: Sequence[Forward], has_backward: bool) -> Recording | None:
        """Return a kept pass with the inputs of these calls, if one has the same shapes."""
        calls = [(x.call.name, x.inputs) for x in forwards]
        kept = (x for x in reversed(self._kept.values()) if x.has_backward == has_backward)
        return next(filter(None, (x.with_inputs(calls) for x in kept)), None)

    def cured_outputs(self, recording: Recording, patterns: list[str]) -> dict[str, Tensor]:
        """Return a pass's outputs as they would have been with an fp32 set, by name."""

        def run(playback: Playback) -> dict[str, Tensor]:
            outputs: dict[str, Tensor] = {}
            playback.see_output = lambda name, tensor: outputs.update({name: tensor.clone()})
            playback.run(None, recording.dtype, patterns)
            return outputs

        return self.measure(recording, run)

    def free_memory(self) -> None:
        """Free the fp32 gradients that the diagnosis of a large model has left in cycles."""
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()

    def remove_fixes(self) -> None:
        while self._fp32_sets:
            self._fp32_sets.pop().remove()

    def _add_faults(
        self,
        result: Examination,
        recording: Recording,
        investigation: Investigation,
        report: Report,
        line: Line,
        lead: str,
        is_second_time: bool,
    ) -> None:
        symptom, loss = investigation.symptom, investigation.first_loss
        if loss is not None and loss < _FITTED and all(map(_rounds_probabilities, report.findings)):
            text = (
                f"The loss at {line} is only {loss:.2g}. At so small a loss, half rounds the "
                "probabilities coarsely. To go lower, call .float() on the logits."
            )
            result.results.append(Note("fitted", text))
            return
        if symptom and symptom.kind == "inaccurate" and symptom.quantity[0] == "parameter":
            # At initialisation a layer often gets next to no gradient, which soon changes.
            is_lost = symptom.error > _LOST_GRADIENT
            if not (is_lost and is_second_time):
                result.doubt = symptom.text if is_lost else None
                text = f"In one step, {symptom.text}. The whole gradient is right."
                result.results.append(Note(report.findings[0].kind, text))
                return
        by_line: dict[
            Any, list[tuple[Finding, Damage]]
        ] = {}  # one line in many layers is one fault
        for finding, damage in zip(report.findings, investigation.damages, strict=True):
            if not damage.calls and damage.kind != "dtype_error":
                continue
            is_in_library = damage.line is not None and damage.line.is_in_library
            key = (finding.kind, finding.location, None if is_in_library else finding.module)
            by_line.setdefault(key, []).append((finding, damage))
        is_fatal = symptom is not None and symptom.is_fatal
        for (finding, damage), *others in by_line.values():
            detail = f"{lead}{finding.detail}"
            if others:
                detail += f" The same happens in {first_few([x.module for x, _ in others], 3)}."
            if damage.line and damage.line.is_in_library:
                detail += f" That is at {damage.line}: {damage.line.source}"
            damages = [
                y for x in (damage, *(x for _, x in others)) for y in investigation.damages_like(x)
            ]
            place = next(
                (x for x in (damage.line, damage.caller) if x and not x.is_in_library), line
            )
            if use := where_digits_matter(investigation.damages_like(damage), self.modules()):
                detail += f" That is at {place}, and the {use.op} here needs those digits."
                place = use.line or place
            cure = self._cure(damage, report)
            kept = self._split(report.keep_fp32) if report.cured else []
            clues = clues_of(damages, investigation, report, self._names, kept)
            found = FindingWithClues.at(
                place, finding.kind, detail, cure, finding.module, op=finding.op, clues=clues
            )
            if self._of_weights.setdefault((damage.line, damage.module), []):  # under another kind
                result.results += self._of_weights[damage.line, damage.module]
                return
            if of_weights := self._of_half_weights(found, recording, place, is_fatal):
                result.results.append(of_weights)
                self._of_weights[damage.line, damage.module].append(of_weights)
                return  # its cure is one for all the rest
            result.results.append(found)
        result.results += [x for x in investigation.notes if x.topic in _ADVICE]
        if report.cured and report.keep_fp32:
            result.fixed = [x for x in report.keep_fp32 if x not in self._fixed and self.fixes]
            self._apply(result.fixed)
            result.results.append(Fp32Cure(report.keep_fp32, bool(result.fixed)))

    def _of_half_weights(
        self, finding: FindingWithClues, recording: Recording, place: Line, is_fatal: bool
    ) -> Finding | None:
        """Return the finding as one about the weights, if it is their being half that fails."""
        is_trained = any(x.views[0].dtype in HALF_DTYPES for x in recording.marks("gradient"))
        is_evaluated = not any(x.in_autocast or x.has_graph for x in recording.entries)
        variable = self._names.variable_of(finding.module)
        weights = [x for x in recording.blocks if x.is_weight and x.dtype in HALF_DTYPES]
        variable = variable or self._names.variable_of(weights[0].layer if weights else None)
        if finding.kind == "dtype_error" or not (weights and variable):
            return None
        if not (is_evaluated or (is_trained and is_fatal)):
            return None
        cast = next(filter(None, map(self.casts.get, variable.module.modules())), None)
        lead = f"{variable.expression} has {dtype_name(weights[0].dtype)} weights"
        lead += f", cast at {cast}" * bool(cast) + ", and no autocast" * is_evaluated
        return FindingWithClues.at(
            cast if cast and not (is_evaluated or cast.is_in_library) else place,
            "half_model_in_evaluation" if is_evaluated else "half_weights",
            f"{lead}. At {place}: {finding.detail}",
            wording.float_cure(variable.expression, weights[0].dtype, is_trained),
            finding.module,
            op=finding.op,
            clues=finding.clues,
        )

    def _cure(self, damage: Damage, report: Report) -> str:
        if damage.function:
            return wording.custom_function_cure(damage.function.__name__)
        if not (report.keep_fp32 and report.cured):
            return wording.fp32_island(damage.line.source if damage.line else "...")
        share = wording.share_in_half(report.half_flops_share, report.dtype)
        calls = [
            wording.keep_fp32_call(x.expression, own) for x, own in self._split(report.keep_fp32)
        ]
        lead = f"# Once, before training; or pass --fix. Checked on this step's ops: {share}."
        return "\n".join([lead, *calls])

    def _split(self, patterns: list[str]) -> list[tuple[Variable, list[str]]]:
        """Return each variable in whose module some patterns match, and those, relative to it."""
        found = [(x, _patterns_within(x, patterns)) for x in self._names.variables()]
        return [(variable, own) for variable, own in found if own]

    def _apply(self, patterns: list[str]) -> None:
        for variable, own in self._split(patterns):
            for modules in match_modules(variable.module, own).values():
                for module in modules:
                    if any(x.dtype in HALF_DTYPES for x in module.parameters()):
                        module.float()  # frozen half weights cannot run in fp32
            self._fp32_sets.append(keep_fp32(variable.module, own))
        self._fixed += patterns


def _is_near(played: float | None, real: float | None) -> bool:
    return played is None or real is None or math.isclose(played, real, rel_tol=0.1, abs_tol=1e-3)


def _rounds_probabilities(finding: Finding) -> bool:
    return finding.kind in ("rounding", "underflow") and "log_softmax" in (finding.op or "")


def _patterns_within(variable: Variable, patterns: list[str]) -> list[str]:
    name = variable.name
    paths = {f"{name}.{path}".rstrip("."): path for path, _ in variable.module.named_modules()}
    own = []
    for pattern in patterns:
        matches = [path for full, path in paths.items() if fnmatchcase(full, pattern)]
        short = pattern.removeprefix(f"{name}.")
        if [x for x in paths.values() if fnmatchcase(x, short)] == matches:
            matches = [short] * bool(matches)
        own += matches
    return own
