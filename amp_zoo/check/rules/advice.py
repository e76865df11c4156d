"""Write the cures for a loop's faults as code, in the script's own names."""

import ast
import contextlib
import re
from typing import Any

from amp_zoo.probe.frames import Line, current_frames
from amp_zoo.probe.names import name_of


class Words:
    """What the running script calls a scaler and an optimiser."""

    def __init__(self, scaler: Any = None, optimizer: Any = None) -> None:
        self.scaler = "scaler" if scaler is None else name_of(scaler, "scaler")
        self.optimizer = "optimizer" if optimizer is None else name_of(optimizer, "optimizer")
        self.unscale = f"{self.scaler}.unscale_({self.optimizer})"
        self.step = f"{self.scaler}.step({self.optimizer})"
        self.update = f"{self.scaler}.update()"

    def scaled_backward(self, line: Line) -> str:
        """Return the script's `backward()` call with its loss scaled."""
        with contextlib.suppress(SyntaxError):
            for call in ast.walk(ast.parse(line.source)):
                method = call.func if isinstance(call, ast.Call) else None
                is_backward = isinstance(method, ast.Attribute) and method.attr == "backward"
                # With arguments, it may be a framework's, as in `fabric.backward(loss)`.
                if (
                    is_backward
                    and isinstance(method, ast.Attribute)
                    and not getattr(call, "args", ())
                ):
                    loss = ast.unparse(method.value).replace(f"{self.scaler}.scale", "")
                    method.value = ast.Name(f"{self.scaler}.scale({loss})")
                    return ast.unparse(call)
        return f"{self.scaler}.scale(loss).backward()"


def statement(line: Line, default: str) -> str:
    """Return a line of the script if it is a whole statement, or else `default`."""
    source = line.source.partition("  #")[0]
    is_whole = source.count("(") == source.count(")") and source.endswith(")")
    return source if is_whole else default


def times(factor: float) -> str:
    return f"{factor:,.0f} times" if 10 <= factor < 1e9 else f"{factor:.2g} times"


def accumulation_cure(words: Words) -> str:
    return (
        "if is_last_micro_batch:\n"
        f"    {words.unscale}  # only here, and then clip\n"
        f"    {words.step}\n"
        f"    {words.update}\n"
        f"    {words.optimizer}.zero_grad()"
    )


def loss_scaling_cure(words: Words, line: Line) -> str:
    """Return the cure for an fp16 loss that is not scaled, for the `backward()` that is running."""
    for frame in current_frames():
        if frame.f_code.co_name == "backward" and frame.f_globals["__name__"].startswith(
            "accelerate."
        ):
            name = name_of(frame.f_locals["self"], "accelerator")
            return f'{name} = Accelerator(mixed_precision="fp16")  # it then scales the loss'
    return (
        f"scaler = torch.amp.GradScaler()\n{words.scaled_backward(line)}\n"
        f"{words.step}\n{words.update}"
    )


def assigned_name(line: Line) -> str | None:
    """Return the variable that a line updates, as `total` in `total += x` or `total.add_(x)`."""
    match = re.match(r"(?:for .*: )?([\w.]+?)(?:\.data)?(?:\[|\.\w+_\(|\s*[-+]?=)", line.source)
    return match[1] if match else None
