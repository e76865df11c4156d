"""Start Hydra on the config folders, and ask it what it composes, and from which files."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amp_zoo.cli.arguments import CONFIG_NAME, Arguments, parse_overrides
from amp_zoo.cli.plugins import GROUPS, ConfigFolder, SearchedFolders, find_config
from amp_zoo.cli.yaml_files import YamlFile, read_yaml
from amp_zoo.errors import UserError, first_line, nearest, not_a_choice
from amp_zoo.settings.schema import absolute
from amp_zoo.settings.trees import flatten, is_within

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once installed, and beside it in a checkout.
CONFIG_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
HYDRA_VERSION = "1.3"

_OTHER_NAMES = {"fp16": "amp", "float16": "amp", "16": "amp", "bfloat16": "amp_bf16", "32": "fp32"}
_EXTRAS = {"hydra/launcher/submitit": "slurm", "hydra/sweeper/optuna": "optuna"}


def config_folders(arguments: Arguments) -> list[Path]:
    """Return the folders to search: --config-path, ours, --config-dir, and `hydra.searchpath`."""
    folders = [x for x in (arguments.config_path, CONFIG_DIR, arguments.config_dir) if x]
    primary = next(filter(None, (find_config(x, arguments.config_name) for x in folders)), None)
    typed = parse_overrides([x for x in arguments.overrides if "hydra.searchpath=" in x])
    with contextlib.suppress(OmegaConfBaseException, TypeError):  # Hydra then names the fault
        config = OmegaConf.create(read_yaml(primary).content if primary else {})
        for override in typed:
            OmegaConf.update(config, "hydra.searchpath", override.value(), merge=False)
        entries = OmegaConf.select(config, "hydra.searchpath", default=())
        folders += [absolute(str(entry).removeprefix("file://")) for entry in entries]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


@contextlib.contextmanager
def searching(folders: Sequence[Path]) -> Iterator[None]:
    """Let any Hydra that starts within the block search these folders."""
    for plugin in (ConfigFolder, SearchedFolders):
        Plugins.instance().register(plugin)
    before, SearchedFolders.folders = SearchedFolders.folders, folders
    try:
        yield
    finally:
        SearchedFolders.folders = before


@contextlib.contextmanager
def hydra_initialised(folders: Sequence[Path] = (CONFIG_DIR,)) -> Iterator[None]:
    """Start Hydra for a block, to compose configs without running a job."""
    with searching(folders), hydra.initialize(None, "amp_zoo", version_base=HYDRA_VERSION):
        yield


@contextlib.contextmanager
def hydra_app(
    job: Callable[[DictConfig], Any], config_name: str, arguments: Sequence[str]
) -> Iterator[Callable[[], None]]:
    """Yield the Hydra application that calls `job` for each job of this command line."""
    argv, sys.argv = sys.argv, ["amp_zoo", *arguments]
    full_error = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so it raises an error, and does not exit
    try:
        yield hydra.main(None, config_name, HYDRA_VERSION)(job)
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = argv, full_error


class ConfigFiles:
    """The config files that one command line can see. Hydra must be initialised.

    Args:
        name: The primary config, as `--config-name` gives it.
        hydra_overrides: The typed `hydra.` keys, which may extend the search path.
    """

    def __init__(self, name: str = CONFIG_NAME, hydra_overrides: Sequence[str] = ()) -> None:
        self.name, self._hydra_overrides = name, list(hydra_overrides)
        self._loader = GlobalHydra.instance().config_loader()
        sources = self._loader.get_sources()
        self._folders = [Path(x.path) for x in sources if isinstance(x, ConfigFolder)]
        self.users_folders = [folder for folder in self._folders if folder != CONFIG_DIR]
        self.options = functools.cache(self._options)

    def require_own_config(self) -> None:
        """Refuse a primary config that is missing, or that is the stored config of a run."""
        if not (files := self.find(self.name)):
            names = [file.stem for folder in self._folders for file in folder.glob("*.y*ml")]
            hint = nearest(self.name, names) or " Give its folder as --config-dir."
            raise UserError(f"--config-name {self.name}: there is no such file.{hint}")
        if "format" in read_yaml(files[0]).lines and files[0].with_name("run.log").exists():
            raise UserError(f"{files[0]} is a run's stored config. Use resume= or checkpoint=.")

    def _options(self, group: str) -> list[str]:
        """Return the choices of a config group, such as the names of all tasks."""
        name = self.name if self.users_folders else None  # ours adds no search path, and is slow
        with self._explained():
            return self._loader.get_group_options(
                group, ObjectType.CONFIG, name, self._hydra_overrides
            )

    def is_choice(self, override: Override) -> bool:
        """Return whether an override chooses a file from a group, and does not set a value."""
        group = override.key_or_group
        return not ("." in group or isinstance(override.value(), dict) or not self.options(group))

    def checked_choices(self, choices: Sequence[Override]) -> dict[str, str]:
        """Return each group's choice. Refuse one that is missing, or that a built-in file hides."""
        chosen = {
            x.key_or_group: str(x.value())
            for x in choices
            if not x.is_delete() and (x.key_or_group in GROUPS or not isinstance(x.value(), list))
        }
        for group, option in chosen.items():
            if not self.has_option(group, option):
                meant = _OTHER_NAMES.get(option)
                raise UserError(not_a_choice(group, option, self.options(group), meant))
            read, *hidden = self.find(f"{group}/{option}") or [Path()]
            for path in hidden if read.is_relative_to(CONFIG_DIR) else ():
                if path.read_bytes() != read.read_bytes():
                    raise UserError(f"{path}:1: the built-in {group}/{option} hides it. Rename it.")
        return chosen

    def has_option(self, group: str, option: str) -> bool:
        """Return whether a choice exists. It may lie in a subfolder, but not outside its group."""
        folder, _, name = f"{group}/{option}".removesuffix(".yaml").rpartition("/")
        return not {"", ".."} & set(option.split("/")) and name in self.options(folder)

    def find(self, config_path: str) -> list[Path]:
        """Return the files of a config such as `task/perceptual`. Hydra reads only the first."""
        return [path for folder in self._folders if (path := find_config(folder, config_path))]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Return the config, with its `hydra` section, for the other overrides."""
        with self._explained():
            texts = [*self._hydra_overrides, *overrides]
            return hydra.compose(self.name, texts, return_hydra_config=True)

    def master_keys(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Return, by dotted key, the config that a sweep starts from. It skips what is swept."""
        with self._explained():
            config = self._loader.load_configuration(self.name, [*overrides], RunMode.MULTIRUN)
        return flatten(cast(dict[str, Any], OmegaConf.to_container(config)))

    def merged(self, overrides: Sequence[str]) -> list[tuple[str, str, YamlFile]]:
        """Return (config path, prefix of its keys, file) for each file that Hydra would merge."""
        texts = [*self._hydra_overrides, *overrides]
        with self._explained():
            defaults = self._loader.compute_defaults_list(self.name, texts, RunMode.RUN).defaults
        return [
            (str(x.config_path), f"{x.package}." if x.package else "", read_yaml(files[0]))
            for x in defaults
            if (files := self.find(str(x.config_path)))
        ]

    def locate(self, key: str, overrides: Sequence[str]) -> str | None:
        """Return `file:line` of the last setting of `key`, if a recipe or a user made it."""
        for config_path, prefix, file in reversed(self.merged(overrides)):
            if own := [x for x in file.lines if is_within(f"{prefix}{x}", key)]:
                is_ours = file.path.is_relative_to(CONFIG_DIR) and "experiment" not in config_path
                return None if is_ours else file.place(own[0])
        return None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn Hydra's errors into one line, which begins with the file where Hydra names one."""
        ConfigFolder.loaded.clear()
        try:
            yield
        except UserError:
            raise
        except (HydraException, ValueError) as error:
            message = " ".join(str(error).strip().split("\n\n")[0].splitlines()[:2])
            if error.__cause__:
                message = f"{message}: {first_line(error.__cause__)}".lstrip(": ")
            message = re.split(r"\s+(?:full_key|Config search path)", message)[0].rstrip(".")
            for config_path, extra in _EXTRAS.items():
                if f"Could not find '{config_path}" in message:
                    message = f"{config_path} needs an extra: pip install '.[{extra}]'"
            raise UserError(f"{self._with_place(message)}.") from error

    def _with_place(self, message: str) -> str:
        """Reword Hydra's "In 'experiment/mine': cause" as "file:line: cause"."""
        if not (named := re.match(r"In '?([^':]+)'?: (.*)", message)):
            return message
        cause, files = named[2], [read_yaml(path) for path in self.find(named[1])[:1]]
        if missing := re.match(r"Could not find '(.*)/(.*?)'", cause):
            loaded = [*ConfigFolder.loaded]
            cause += f". Choices: {', '.join(self.options(missing[1])) or 'none'}"
            # Hydra blames the file that has the group, and not the one that overrides it.
            for file in loaded:
                for index, entry in enumerate(file.defaults):
                    if missing[2] in re.split(r"[^\w.-]+", str(entry)):
                        return f"{file.place(f'defaults.{index}')}: {cause}"
        return f"{files[0].place('defaults')}: {cause}" if files else cause
