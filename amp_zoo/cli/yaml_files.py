"""Parse a config file, and keep the line of each key for error messages."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amp_zoo.errors import UserError, first_line
from amp_zoo.settings.trees import flatten

_PACKAGE_LINE = re.compile(r"\s*#+\s*@\s*package[\s:]+([\w.]+)", re.IGNORECASE)
# A no-break or zero-width space, or a stray BOM, in an indent or after a key. It would be text.
_FALSE_SPACE = re.compile(r"[ -]*(?:[\w./@ ]+: *)?([\xa0\u200b\ufeff])")


@dataclasses.dataclass(frozen=True)
class YamlFile:
    """A parsed config file."""

    path: Path
    text: str
    content: Any
    package: str | None  # what its `# @package` line says
    lines: dict[str, int]  # by dotted key; "" is the `# @package` line

    @property
    def keys(self) -> list[str]:
        """The dotted keys that it gives a value."""
        values = flatten(self.content) if isinstance(self.content, dict) else {}
        return [key for key in values if key != "defaults"]

    @property
    def defaults(self) -> list[Any]:
        entries = self.content.get("defaults") if isinstance(self.content, dict) else None
        return entries if isinstance(entries, list) else []

    def place(self, key: str) -> str:
        """Return `file:line` for a key, or else for the nearest section around it."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return f"{self.path}:{self.lines[key]}"


def read_yaml(path: Path) -> YamlFile:
    """Parse a config file, or raise a `UserError` with the file, the line and the cause."""
    try:
        return _parse(path, path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


@functools.lru_cache(maxsize=128)  # each job of a sweep composes the same files several times
def _parse(path: Path, content: bytes) -> YamlFile:
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, with any BOM
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    if not text.strip():
        raise UserError(f"{path}:1: the file is empty.")
    package, lines = None, {"": 1}
    for number, line_text in enumerate(text.splitlines(), 1):
        if space := _FALSE_SPACE.match(line_text):
            raise UserError(f"{path}:{number}: U+{ord(space[1]):04X} is no space. Type it again.")
        if not package and (header := _PACKAGE_LINE.match(line_text)):
            package, lines[""] = header[1], number
    try:
        yaml.load(text, yaml.CSafeLoader)  # so that an error has the line of this very text
        if (node := yaml.compose(text, yaml.CSafeLoader)) is None:
            return YamlFile(path, text, {}, package, lines)
        lines |= _key_lines(node)
        is_scalar = isinstance(node, yaml.ScalarNode)
        # OmegaConf reads it, as it would for Hydra: 1e-3 is a number, and a date is text.
        config = None if is_scalar else OmegaConf.create(yaml.serialize(node))
    except yaml.YAMLError as error:
        raise UserError(f"{path}:{_explain(error, text.encode())}.") from None
    except OmegaConfBaseException as error:
        line = lines.get(error.full_key or "", 1)
        raise UserError(f"{path}:{line}: {first_line(error)}.") from None
    except (ValueError, KeyError, RecursionError) as error:  # as for `!!int x`, or a cycle
        raise UserError(f"{path}: a value cannot be built: {first_line(error)}.") from None
    values = None if config is None else OmegaConf.to_container(config)
    return YamlFile(path, text, values, package, lines)


def _explain(error: yaml.YAMLError, content: bytes) -> str:
    """Return `line: cause` for one of PyYAML's errors, which take several lines."""
    if isinstance(error, yaml.reader.ReaderError):
        line = content.count(b"\n", 0, error.position) + 1
        return f"{line}: {first_line(error)}"
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None
    line = error.problem_mark.line + 1
    if re.match(rb" *\t", [*content.splitlines(), b""][line - 1]):
        return f"{line}: YAML takes no tab in an indent. Use spaces"
    begun = error.context_mark
    context = f"{error.context} from line {begun.line + 1}, " if begun and error.context else ""
    return f"{line}: {context}{error.problem}"


def _key_lines(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each dotted key with its line. A list's items are keyed by their index."""
    if isinstance(node, yaml.MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    else:
        if node.tag.endswith(":int") and node.value.isdecimal():
            node.value = str(int(node.value))  # 010 is ten, as in YAML 1.2, and not octal
        return
    for index, (name, start, value) in enumerate(children):
        if isinstance(name, str) and any(name == x[0] for x in children[:index]):
            problem = f"found duplicate key {name}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=start.start_mark)
        yield f"{prefix}{name}", start.start_mark.line + 1
        yield from _key_lines(value, f"{prefix}{name}.")
