"""Explain an error that half or mixed dtypes cause."""

import ast
import contextlib
import dis
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.check.clues import Clues, FindingWithClues
from amp_zoo.check.cures.source import CannotEdit, Source
from amp_zoo.check.examiner import Examination
from amp_zoo.check.record import Explained, Results
from amp_zoo.check.rules.model_kinds import MODEL_KINDS
from amp_zoo.check.rules.odd_dtype import OddTensor, odd_tensor
from amp_zoo.check.rules.rule import Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.locate import is_missing_on_cpu_alone
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe import frames
from amp_zoo.probe.frames import UNKNOWN, Line, Owner, error_text
from amp_zoo.probe.objects import attributes_of
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Block, Entry, Mark, entries_in

# torch's errors have no classes of their own, so only their messages tell.
_NAMES_HALF = re.compile(r"\bHalf|BFloat16|float16")
_BANNED = re.compile("unsafe to autocast")


class DtypeErrors(Rule):
    kinds = MODEL_KINDS

    def on_error(self, error: BaseException) -> Results:
        causes, entry = frames.causes_of(error), self.recorder.failure
        device = torch.device(self.recorder.device_type)
        if self.record.explained_error in causes:
            return
        if any(is_missing_on_cpu_alone(x, device) for x in causes):
            return
        if entry and entry.error in causes and not isinstance(entry.error, torch.OutOfMemoryError):
            result = self._examine(entry)
            if result.has_fault:
                yield from (*result.results, Explained(error))
            if result.has_fault or result.fails_in_fp32:
                return
        for cause in filter(_is_torchs_about_half, causes):
            yield from (self._from_traceback(cause), Explained(error))
            return

    def _examine(self, entry: Entry) -> Examination:
        """Diagnose an op that is on the tape."""
        items, call = self.recorder.writer.tape.items, entry.call
        marks = [x for x in items if isinstance(x, Mark) and x.kind in ("loss", "seed")]
        recording = Recording.of(items, [*(marks[-2:] if call.in_backward else ()), entry])
        line = call.users_line or UNKNOWN
        result = self.examiner.examine(recording, line, has_failed=True)
        # Under autocast, an fp32 set is the cure. Without it, each cast is the script's own job.
        is_own_job = result.has_fault and not (
            entry.in_autocast or call.in_backward or call.function
        )
        odd = is_own_job and odd_tensor(entry.reads, bool(entry.writes), recording.entries)
        if odd and entry.error:
            return Examination([_of_odd_tensor(odd, entry.error, line, call.module)])
        return result

    def _from_traceback(self, error: BaseException) -> Finding:
        """Explain an error that was not recorded, or that torch raised before it came to an op."""
        stack = frames.traceback_frames(error)
        inner, caller = frames.calling_lines((frame.f_code, offset) for frame, offset in stack)
        line = caller or inner or UNKNOWN
        if _BANNED.search(str(error)):
            cure = (
                "# Drop the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
            )
            return Finding.at(line, "dtype_error", _raises(error), cure)
        variables, layer = frames.variables_in(stack[0][0]), None
        if frames.owner_of(stack[0][0].f_code.co_filename) is Owner.TORCH:
            layer = x if isinstance(x := variables.get("self"), nn.Module) else None
            values = [*variables.values(), *(() if layer is None else layer.parameters(False))]
        else:
            values = list(_arguments_at(inner or line, stack[0][0].f_globals | variables))
        blocks = [self._block_of(x) for x in filter(is_plain, values)]
        if odd := odd_tensor(blocks, False, list(entries_in(self.recorder.writer.tape.items))):
            return _of_odd_tensor(odd, error, line, None if layer is None else self.names[layer])
        cure = "# Call .float() on its half inputs, and keep it out of autocast."
        return Finding.at(line, "dtype_error", _raises(error), cure)

    def _block_of(self, tensor: Tensor) -> Block:
        block = self.recorder.writer.tape.view_of(tensor).block
        block.is_weight = isinstance(tensor, nn.Parameter)
        return block


def _arguments_at(line: Line, variables: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments of a built-in function that are variables, attributes or their slices."""

    def value_of(node: Any) -> Any:
        if isinstance(node, ast.Attribute):
            held = attributes_of(value_of(node.value))
            return (held | held.get("_buffers", {}) | held.get("_parameters", {})).get(node.attr)
        if isinstance(node, ast.Subscript):
            return value_of(node.value)
        return variables.get(getattr(node, "id", ""))

    with contextlib.suppress(CannotEdit):
        yield from map(value_of, Source(line.file).call_at(line).args)


def _is_torchs_about_half(error: BaseException) -> bool:
    stack, message = frames.traceback_frames(error), str(error)
    if not stack or not (_NAMES_HALF.search(message) or _BANNED.search(message)):
        return False
    code, offset = stack[0][0].f_code, stack[0][1]
    is_raised_here = dis.opname[code.co_code[offset]] == "RAISE_VARARGS"
    return not (is_raised_here and frames.is_model_code(code.co_filename))


def _raises(error: BaseException) -> str:
    return f"In half precision this call raises {error_text(error).rstrip('.')}."


def _of_odd_tensor(odd: OddTensor, error: BaseException, line: Line, module: str | None) -> Finding:
    dtype, wanted = dtype_name(odd.dtype), dtype_name(odd.wanted)
    detail = f"An input of this call is {dtype}, and the others are {wanted}."
    cure = f"# Call .to({odd.wanted}) on that input."
    if odd.line:
        detail = f"This makes a {'weight' if odd.is_weight else 'tensor'} {dtype}, and the call at "
        detail += f"{line} takes it beside {wanted}."
        cure = f"({odd.line.expression or '...'}).to({odd.wanted})"
    detail += f" Nothing casts it, so that raises {error_text(error).rstrip('.')}."
    clues = Clues(wanted_dtype=odd.wanted, raised_at=line)
    return FindingWithClues.at(odd.line or line, "dtype_error", detail, cure, module, clues=clues)
