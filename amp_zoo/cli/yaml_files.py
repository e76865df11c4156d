"""Read config files as people save them, and keep the line of each key for error messages.

Hydra's own reader sees `# @package _global_` only at the very top of plain UTF-8. After a BOM, a
comment or `---` it misses the line, and puts the file's keys where nothing reads them.
"""

import copy
import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from amp_zoo.errors import UserError, first_line
from amp_zoo.settings.trees import assign, flatten

GROUPS = ("task", "precision", "data", "experiment", "logger")
_SECTIONS = ("task", "precision", "data", "trainer", "logger")
_GLOBAL = "_global_"
_PACKAGE_LINE = re.compile(r"\s*#+\s*@\s*package[\s:]+([\w.]+)", re.IGNORECASE)


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader, which reads 1e-3 as a number and refuses a repeated key."""

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Read 010 as ten, as YAML 1.2 does. PyYAML would take it for octal."""
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Give a value that does not fit its tag a line. Built in depth, a cycle is noticed too."""
        try:
            return super().construct_object(node, deep=True)
        except (KeyError, ValueError) as error:
            problem = f"{node.value} is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def scan_to_next_token(self) -> None:
        """Take a tab as a space, as YAML does wherever it is no indent."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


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
    text = _with_plain_spaces(text)
    try:
        loader = _Loader(text)
        documents = []
        while loader.check_node():
            node = loader.get_node()
            if (values := loader.construct_document(node)) is not None:
                documents.append((node, values))
    except yaml.YAMLError as error:
        raise UserError(f"{path}:{_explain(error, text)}.") from None
    if len(documents) > 1:
        line = documents[1][0].start_mark.line + 1
        raise UserError(f"{path}:{line}: a second document begins. Remove the --- before it.")

    node, values = documents[0] if documents else (None, {})
    for number, line_text in enumerate(text.splitlines(), 1):
        if header := _PACKAGE_LINE.match(line_text):
            return YamlFile(path, text, values, header[1], {"": number, **dict(_key_lines(node))})
    return YamlFile(path, text, values, None, {"": 1, **dict(_key_lines(node))})


def _with_plain_spaces(text: str) -> str:
    """Mend white space that cannot be seen, and that PyYAML refuses or takes for part of a key."""
    # A BOM ends up inside a file when a script puts a line before it.
    text = re.sub("^[\ufeff\u200b]+", "", text, flags=re.MULTILINE)
    text = re.sub(r"[ \t]+(?=\r?$)", "", text, flags=re.MULTILINE)
    # Text from a web page has no-break spaces: in the indent, and after a key's colon.
    start = r"^[ \xa0-]*(?:[\w./@ ]+:[ \xa0]*)?"
    return re.sub(start, lambda match: match[0].replace("\xa0", " "), text, flags=re.MULTILINE)


def _explain(error: yaml.YAMLError, text: str) -> str:
    """Return `line: cause` for one of PyYAML's errors, which take several lines."""
    if isinstance(error, yaml.reader.ReaderError):
        return f"{text.count(chr(10), 0, error.position) + 1}: {first_line(error)}"
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None
    line = error.problem_mark.line + 1
    if "'\\t'" in str(error.problem):
        return f"{line}: YAML takes no tab here. Use spaces"
    begun = error.context_mark
    context = f", {error.context} from line {begun.line + 1}" if begun and error.context else ""
    return f"{line}: {error.problem}{context}"


def _key_lines(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each dotted key with its line. A list's items are keyed by their index."""
    if isinstance(node, yaml.MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    else:
        return
    for name, start, value in children:
        yield f"{prefix}{name}", start.start_mark.line + 1
        yield from _key_lines(value, f"{prefix}{name}.")


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's source of `file://` configs, with our reader. It also finds `.yml` files.

    It has the name of Hydra's class, as Hydra refuses a second source of any other name.
    """

    def find(self, config_path: str) -> Path | None:
        """Return the file of a config such as `experiment/mine`, if this folder has it."""
        name = re.sub(r"\.ya?ml$", "", config_path)
        files = (Path(self.path, name + suffix) for suffix in (".yaml", ".yml"))
        return next((file for file in files if file.is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self.find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := self.find(config_path)) is None:
            raise ConfigLoadError(f"{self.path} has no {config_path}.")
        file, group = read_yaml(path), config_path.rpartition("/")[0].partition("/")[0]
        content = copy.deepcopy(file.content)
        package = file.package
        if isinstance(content, dict):
            package = _choose_package(file, group)
            self._check_defaults(file, config_path)
            if package == _GLOBAL:
                _tidy_sections(content, file)
            if package == _GLOBAL and group in ("data", "precision") and "defaults" in content:
                content["defaults"] = [self._in_group(x, group) for x in content["defaults"]]
        elif group in ("", *GROUPS) or not isinstance(content, list):
            raise UserError(f"{file.place('0')}: a config file holds lines of `key: value`.")
        try:
            config = OmegaConf.create(content)
        except OmegaConfBaseException as error:
            raise UserError(f"{file.place(error.full_key or '')}: {first_line(error)}.") from None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def _in_group(self, default: Any, group: str) -> Any:
        """Keep the keys of a built-in file under `data:`, though a global file builds on it."""
        is_name = isinstance(default, str) and re.fullmatch(r"[a-z]\w*", default)
        is_built_in = is_name and not self.is_config(f"{group}/{default}")
        return f"{default}@{group}" if is_built_in else default

    def _check_defaults(self, file: YamlFile, config_path: str) -> None:
        """Refuse the usual slips in a `defaults` list, for which Hydra names no file or line."""
        defaults = file.content.get("defaults", [])
        if not isinstance(defaults, list):
            raise UserError(f"{file.place('defaults')}: `defaults` is a list, with a - for each.")
        folder = config_path.rpartition("/")[0]
        for index, entry in enumerate(defaults):
            if isinstance(entry, str):
                continue
            place = file.place(f"defaults.{index}")
            if not isinstance(entry, dict) or len(entry) != 1:
                raise UserError(f"{place}: each default is a name, or one `group: choice`.")
            ((key, choice),) = entry.items()
            if not isinstance(choice, str | list | None):
                raise UserError(f"{place}: a choice is a file's name. Put {choice} in quotes.")
            group = str(key).removeprefix("override ").removeprefix("/")
            is_slip = group in GROUPS[:3] and key != f"override /{group}"
            if is_slip and folder == "experiment" and not self.is_group(f"{folder}/{group}"):
                raise UserError(f"{place}: write `- override /{group}: {choice}`.")


def _choose_package(file: YamlFile, group: str) -> str | None:
    """Return where a file's keys go: `_global_` is the top of the config, and None its group."""
    if file.package not in (None, "_group_"):
        return _GLOBAL if str(file.package).strip("_").lower() == "global" else file.package
    if group == "experiment":
        return _GLOBAL
    # With no `# @package` line, the keys tell: `task:` is a section, and `name:` lies inside one.
    names = {str(key).partition(".")[0] for key in file.content}
    has_sections = names & {*_SECTIONS} and not names & {"name", "_target_"}
    return _GLOBAL if group in ("", *GROUPS) and has_sections else None


def _tidy_sections(content: dict[Any, Any], file: YamlFile) -> None:
    """Drop the sections that were left empty, and nest keys that are written `trainer.steps`."""
    for name in _SECTIONS:
        if content.get(name) is None:
            content.pop(name, None)
        elif name in GROUPS and isinstance(content[name], str) and ":" not in content[name]:
            raise UserError(
                f"{file.place(name)}: to choose a {name}, write "
                f"`defaults: [override /{name}: {content[name]}]`."
            )
        elif not isinstance(content[name], dict):
            raise UserError(f"{file.place(name)}: {name} holds indented lines of `key: value`.")
    for key in [key for key in content if "." in str(key)]:
        value = content.pop(key)
        if key in flatten(content):
            raise UserError(f"{file.place(key)}: {key} is set twice.")
        assign(content, str(key), value)
