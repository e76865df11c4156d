"""Write the cures for a loop's faults as code, in the script's own names."""

import ast
import contextlib
from typing import Any

from amp_zoo.check.names import name_of
from amp_zoo.diagnosis.source import Line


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
                if isinstance(method, ast.Attribute) and method.attr == "backward":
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
