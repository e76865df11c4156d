"""The JSON file of `scripts/gpu_check`, to which each part adds its result.

Beside its header it has each result under `parts`, the names of those that `failed`, and for each
recipe the `ratios` of `RATIOS`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amp_zoo.errors import UserError

FORMAT = 2
# name -> the figure, the variant, and the one that it is divided by
RATIOS = {
    "amp_over_fp32": ("images_per_second", "amp", "fp32"),
    "amp_over_plain": ("images_per_second", "amp", "plain"),
    "compiled_over_plain": ("images_per_second", "compiled", "plain"),
    "cuda_graphs_over_plain": ("images_per_second", "cuda_graphs", "plain"),
    "amp_memory_over_fp32": ("peak_memory_bytes", "amp", "fp32"),
}


class Report:
    """`header` says where the parts ran. An existing file is added to if it has the same."""

    def __init__(self, path: Path, header: Mapping[str, Any]) -> None:
        self.path, self.header = path, {"format": FORMAT, **header}
        self.parts: dict[str, dict[str, Any]] = {}
        if not path.parent.is_dir():
            raise UserError(f"--json: {path.parent} is not a folder.")
        if path.exists():
            self.parts = self._read_parts()

    def _read_parts(self) -> dict[str, dict[str, Any]]:
        try:
            stored = dict(json.loads(self.path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"--json: cannot add to {self.path}: {error}.") from error
        for key, value in self.header.items():
            if stored.get(key) != value:
                raise UserError(
                    f"--json: {self.path} has {key}={stored.get(key)}, and this run {value}. "
                    "Their results cannot be compared, so name another file."
                )
        return stored.get("parts", {})

    def add(self, name: str, result: dict[str, Any]) -> None:
        self.parts[name] = result
        failed = [name for name, result in self.parts.items() if "error" in result]
        content = self.header | {"failed": failed, "ratios": self.ratios(), "parts": self.parts}
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text(json.dumps(content, indent=2) + "\n")
        partial.replace(self.path)  # so the file is whole whenever the script is stopped

    def ratios(self) -> dict[str, dict[str, float]]:
        """Return, for each recipe, the ratios whose two parts have been measured."""
        ratios: dict[str, dict[str, float]] = {}
        for recipe in sorted({x.split("/")[1] for x in self.parts if x.startswith("speed/")}):
            for name, (figure, *variants) in RATIOS.items():
                own, base = (
                    self.parts.get(f"speed/{recipe}/{x}", {}).get(figure) for x in variants
                )
                if own and base:
                    ratios.setdefault(recipe, {})[name] = own / base
        return ratios
