"""What a diagnosis returns, and how it prints."""

import dataclasses
from typing import Any, Literal

from amp_zoo.diagnosis import wording
from amp_zoo.diagnosis.finding import Verdict, counted, filled
from amp_zoo.diagnosis.survey import ModuleRow

_NOTABLY_LARGER = 1.5
_FAR_LARGER = 3
LARGE_ERROR = 0.1  # a gradient that is farther off than this is never called plainly healthy


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Report(Verdict):
    """The result of `amp_zoo.diagnose`. Print it for the verdict, the findings and the cure.

    Attributes:
        status: "inconclusive" means that the time limit, or a limit of the diagnoser, stopped it
            before a verdict, or before the cause of a `symptom`. "faulty" always has a finding.
            "needs_loss_scale" is healthy, at an unusual `loss_scale`. "broken_in_fp32" means that
            the fp32 reference fails too.
        dtype: "fp16" or "bf16".
        emulated: Whether CUDA's autocast was emulated on a CPU.
        passes: How often `loss_fn` was called.
        findings: One for each cause, in the order of the forward pass.
        keep_fp32: The module names or globs to add to the fp32 set.
        already_kept: The set that was given to `diagnose`.
        cured: Whether a plain autocast pass with both sets worked, and was as accurate as AMP is.
        half_flops_share: The fraction of the FLOPs that run in half, with both sets.
        loss_scale: For fp16, a scale that works with both sets.
        gradient_error: The gradient's error relative to fp32, before any cure, where half takes
            fp32's side of near ties. None if it is not finite.
        noise_floor: The part of that error which ordinary rounding explains.
        loss_errors: Each loss term's relative error.
        loss_dtypes: Each loss term's dtype under autocast.
        notes: Advice, and the limits of the verdict.
        modules: The rows of `table()`.
        plain_gradient_error: The same error in a plain autocast pass, as you would measure it.
        symptom: What goes wrong, in words. It is known before its cause is.
        batches: How many batches were examined.
        examined: What was compared with fp32.
        not_examined: What was not, besides other data and later weights.
        plain_noise_floor: `noise_floor` where near ties fall as they will. It is measured only if
            `plain_gradient_error` is large, and a pass is left.

    Example:
        >>> report = amp_zoo.diagnose(model, loss_fn)
        >>> for finding in report.findings:
        ...     print(finding.kind, finding.module, finding.location)
        overflow encoder.norm model.py:42
        >>> report.keep_fp32, report.cured
        (['encoder.norm'], True)
    """

    status: Literal["healthy", "needs_loss_scale", "faulty", "broken_in_fp32", "inconclusive"]
    dtype: str
    passes: int = 0
    already_kept: list[str] = dataclasses.field(default_factory=list)
    cured: bool = False
    loss_scale: float | None = None
    gradient_error: float | None = None
    noise_floor: float | None = None
    loss_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    loss_dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    modules: list[ModuleRow] = dataclasses.field(default_factory=list)
    plain_gradient_error: float | None = None
    symptom: str | None = None
    batches: int = 1
    examined: list[str] = dataclasses.field(default_factory=list)
    not_examined: list[str] = dataclasses.field(default_factory=list)
    plain_noise_floor: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return all attributes as JSON values."""
        return {"healthy": self.healthy, **dataclasses.asdict(self)}

    def table(self) -> str:
        """Return each module's dtypes, range and own ops that run in half, before any cure."""
        header = ["module", "input", "output", "weights", "output range", "headroom", "ops in half"]
        rows = [header, *map(_cells, self.modules)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def __repr__(self) -> str:
        paragraphs = [filled(self._headline()), *self._numbered_findings()]
        paragraphs += [
            self._cure(),
            *map(filled, [self._two_errors(), *self.notes, self._scope()]),
        ]
        return "\n\n".join(filter(None, paragraphs))

    def _headline(self) -> str:
        where = f"{self.dtype}{' (emulated)' if self.emulated else ''}"
        if self.findings:
            return f"{counted(len(self.findings), 'fault')} in {where}."
        if self.status == "broken_in_fp32":
            return "Already broken in fp32, so half precision is not the cause."
        if self.symptom:
            return f"Not healthy in {where}: {self.symptom}. The cause has not been found."
        if self.status == "inconclusive":
            return f"No verdict in {where}."
        dtypes = " and ".join(sorted(set(self.loss_dtypes.values())))
        scale = f" A loss scale of {self.loss_scale:g} works." if self.loss_scale else ""
        plain = self.plain_gradient_error
        in_plain = "" if plain is None else f" ({plain:.2%} in a plain pass)"
        verdict = f"Healthy in {where}."
        if (self.gradient_error or 0) > LARGE_ERROR or self._has_unexplained_flips():
            verdict = f"No fault found in {where}, but the error is large, and one may hide in it."
        return (
            f"{verdict} The gradient is {self.gradient_error:.2%} off fp32's{in_plain}; "
            f"rounding the weights alone gives {self.noise_floor:.2%}. {self.half_flops_share:.1%} "
            f"of the FLOPs run in {self.dtype}, and the loss is {dtypes}.{scale}"
        )

    def _has_unexplained_flips(self) -> bool:
        explained = _FAR_LARGER * (self.plain_noise_floor or 0)
        return (self.plain_gradient_error or 0) > max(LARGE_ERROR, explained)

    def _two_errors(self) -> str:
        """Explain why the user's own measurement would give a larger gradient error."""
        own, plain = self.gradient_error, self.plain_gradient_error
        if own is None or plain is None or plain < max(_NOTABLY_LARGER * own, 0.005):
            return ""
        measured = "Whether ordinary rounding would flip as many was not measured."
        if self.plain_noise_floor is not None:
            measured = f"With them, rounding the weights alone gives {self.plain_noise_floor:.1%}."
            if self._has_unexplained_flips():
                measured += (
                    " So half flips more than that does. Look for a top-k, a maximum or a "
                    "comparison of values that half cannot tell apart, and compute those in fp32."
                )
        return (
            f"If you compare a plain autocast pass with fp32, you will measure {plain:.1%}, not "
            f"{own:.1%}. The rest comes from near ties that fall the other way (ReLUs near 0, "
            "maxima, matchings) or from other random numbers. The verdict leaves those out. "
            f"{measured}"
        )

    def _scope(self) -> str:
        if not self.examined or not (self.healthy or self.cured):
            return ""
        batches = "one batch" if self.batches == 1 else f"{self.batches} batches"
        left_out = [*self.not_examined, "other data", "later weights", "the training loop"]
        return (
            f"Examined, on {batches}: {'; '.join(self.examined)}. "
            f"Not examined: {'; '.join(left_out)}."
        )

    def _cure(self) -> str:
        if all(x.kind == "half_weights" for x in self.findings):
            return ""
        if not self.keep_fp32:
            return "No fp32 set was found that cures this."
        names = [*self.already_kept, *self.keep_fp32]
        lead = "This fp32 set is not known to cure all of it."
        if self.cured:
            share = wording.share_in_half(self.half_flops_share, self.dtype)
            lead = f"Checked: with this fp32 set it is healthy, and {share}."
        hydra, python = wording.hydra_override(names), wording.autocast_block(self.dtype, names)
        return f"{lead}\n  Hydra:  {hydra}\n  Python: {python}"


def _cells(row: ModuleRow) -> list[str]:
    span = "" if row.lowest is None else f"{row.lowest:.3g} to {row.highest:.3g}"
    return [
        row.module or "(model)",
        *("+".join(dtypes) for dtypes in (row.inputs, row.outputs, row.weights)),
        f"{span} ({row.not_finite} not finite)".lstrip() if row.not_finite else span,
        "" if row.headroom is None else f"{row.headroom:.2g}×",
        " ".join(row.half_ops),
    ]
