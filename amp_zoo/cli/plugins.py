"""Two Hydra plugins, by which it finds config folders and reads their files as people save them.

Hydra's own reader sees `# @package _global_` only at the very top of plain UTF-8. After a BOM, a
comment or `---` it misses the line, and puts the file's keys where nothing reads them.
"""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from amp_zoo.cli.yaml_files import YamlFile, read_yaml
from amp_zoo.errors import UserError
from amp_zoo.settings.trees import assign, flatten

GROUPS = ("task", "precision", "data", "experiment", "logger")
_SECTIONS = ("task", "precision", "data", "trainer", "logger")
_GLOBAL = "_global_"


class SearchedFolders(SearchPathPlugin):
    """Adds `folders` to the search path. They are set only for a command, or for `amp_zoo.load`."""

    folders: Sequence[Path] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("amp_zoo", f"{ConfigFolder.scheme()}://{folder}")


def find_config(folder: Path | str, config_path: str) -> Path | None:
    """Return the file of a config such as `experiment/mine`, if this folder has it."""
    name = re.sub(r"\.ya?ml$", "", config_path)
    files = (Path(folder, name + suffix) for suffix in (".yaml", ".yml"))
    return next((file for file in files if file.is_file()), None)


class ConfigFolder(ConfigSource):
    """A folder of `.yaml` and `.yml` files."""

    loaded: ClassVar[list[YamlFile]] = []  # so that an error can be traced to its file

    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return find_config(self.path, config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [x for x in Path(self.path, config_path).iterdir() if x.name != "__pycache__"]
        groups = {x.name for x in entries if x.is_dir() and results_filter != ObjectType.CONFIG}
        configs = {x.stem for x in entries if x.suffix in (".yaml", ".yml")}
        return sorted(groups if results_filter == ObjectType.GROUP else groups | configs)

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := find_config(self.path, config_path)) is None:
            raise ConfigLoadError(f"{self.path} has no {config_path}.")
        file, group = read_yaml(path), config_path.rpartition("/")[0].partition("/")[0]
        self.loaded.append(file)
        content, package = copy.deepcopy(file.content), file.package
        if isinstance(content, dict):
            package = _choose_package(file, group)
            self._check_defaults(file, group)
            if package == _GLOBAL:
                _tidy_sections(content, file)
            if package == _GLOBAL and group in ("data", "precision") and file.defaults:
                content["defaults"] = [self._in_group(x, group) for x in file.defaults]
        elif group in ("", *GROUPS) or not isinstance(content, list):
            raise UserError(f"{file.place('0')}: a config file holds lines of `key: value`.")
        config = OmegaConf.create(content)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def _in_group(self, default: Any, group: str) -> Any:
        """Keep the keys of a built-in file under `data:`, though a global file builds on it."""
        is_name = isinstance(default, str) and re.fullmatch(r"[a-z]\w*", default)
        is_built_in = is_name and not self.is_config(f"{group}/{default}")
        return f"{default}@{group}" if is_built_in else default

    def _check_defaults(self, file: YamlFile, folder: str) -> None:
        """Refuse the usual slips in a `defaults` list, for which Hydra names no file or line."""
        if not isinstance(file.content.get("defaults", []), list):
            raise UserError(f"{file.place('defaults')}: `defaults` is a list, with a - for each.")
        for index, entry in enumerate(file.defaults):
            place = file.place(f"defaults.{index}")
            match list(entry.items()) if isinstance(entry, dict) else entry:
                case [(key, str() | list() | None as choice)]:
                    group = str(key).removeprefix("override ").removeprefix("/")
                    is_slip = group in GROUPS[:3] and key != f"override /{group}"
                    if (
                        is_slip
                        and folder == "experiment"
                        and not self.is_group(f"{folder}/{group}")
                    ):
                        raise UserError(f"{place}: write `- override /{group}: {choice}`.")
                case _ if not isinstance(entry, str):
                    raise UserError(f"{place}: each default is a name, or one `group: name`.")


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
