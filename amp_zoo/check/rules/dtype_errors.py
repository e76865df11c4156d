"""Explain an error that half or mixed dtypes cause."""

import dis
import re

import torch

from amp_zoo.check.record import Explained, Results
from amp_zoo.check.rules.model_kinds import MODEL_KINDS
from amp_zoo.check.rules.rule import Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.locate import is_missing_on_cpu_alone
from amp_zoo.probe.frames import (
    calling_lines,
    causes_of,
    error_text,
    is_model_code,
    traceback_frames,
)
from amp_zoo.probe.recording import Recording

# torch's errors have no classes of their own, so only their messages tell.
_NAMES_HALF = re.compile(r"\bHalf|BFloat16|float16")
_BANNED = re.compile("unsafe to autocast")


class DtypeErrors(Rule):
    kinds = MODEL_KINDS

    def on_error(self, error: BaseException) -> Results:
        causes, entry = causes_of(error), self.recorder.failure
        device = torch.device(self.recorder.device_type)
        if self.record.explained_error in causes:
            return
        if any(is_missing_on_cpu_alone(x, device) for x in causes):
            return
        if entry and entry.error in causes and not isinstance(entry.error, torch.OutOfMemoryError):
            items = self.recorder.writer.tape.items
            marks = [x for x in items if getattr(x, "kind", None) in ("loss", "seed")]
            marks = marks[-2:] if entry.call.in_backward else []
            line = entry.call.users_line or next(iter(self.context.passes)).line
            result = self.examiner.examine(
                Recording.of(items, [*marks, entry]), line, has_failed=True
            )
            if result.has_fault:
                yield from (*result.results, Explained(error))
            if result.has_fault or result.fails_in_fp32:
                return
        for cause in causes:  # it was not recorded, or torch raised before it came to an op
            if finding := _from_message(cause):
                yield from (finding, Explained(error))
                return


def _from_message(error: BaseException) -> Finding | None:
    frames, message = traceback_frames(error), str(error)
    if not frames or not (_NAMES_HALF.search(message) or _BANNED.search(message)):
        return None
    code, offset = frames[0][0].f_code, frames[0][1]
    if is_model_code(code.co_filename) and dis.opname[code.co_code[offset]] == "RAISE_VARARGS":
        return None  # the script or a library has raised it itself
    line, caller = calling_lines((frame.f_code, offset) for frame, offset in frames)
    cure = "# Call .float() on its half inputs, and keep it out of autocast."
    if _BANNED.search(message):
        cure = "# Drop the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    detail = f"In half precision this call raises {error_text(error)}"
    return (
        Finding.at(caller or line, "dtype_error", f"{detail.rstrip('.')}.", cure) if line else None
    )
