"""Where the YAML files are, how Hydra is started on them, and which file set which key."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from amp_zoo.cli.yaml_files import FileConfigSource, YamlFile, read_yaml
from amp_zoo.errors import UserError, first_line, nearest, require_path

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once installed, and beside it in a checkout.
CONFIG_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
CONFIG_NAME = "config"

_EXTRAS = {"hydra/launcher/submitit": "slurm", "hydra/sweeper/optuna": "optuna"}


@contextlib.contextmanager
def hydra_initialised(
    config_dir: Path | None = None, config_path: Path | None = None
) -> Iterator[None]:
    """Start Hydra for a block. It searches `config_path`, then our files, then `config_dir`."""
    Plugins.instance()  # registers Hydra's own sources
    sources = SourcesRegistry.instance().types
    with contextlib.ExitStack() as stack:
        stack.callback(sources.update, file=sources["file"])
        sources["file"] = FileConfigSource
        stack.enter_context(hydra.initialize_config_dir(str(CONFIG_DIR), "amp_zoo", "1.3"))
        loader = cast(ConfigLoaderImpl, running_hydra().config_loader)
        for flag, folder, before in (
            ("--config-path", config_path, "main"),
            ("--config-dir", config_dir, "schema"),
        ):
            if folder is None:
                continue
            if not require_path(folder, flag).is_dir():
                raise UserError(f"{flag} takes a folder, and {folder} is a file.")
            loader.get_search_path().prepend(flag, f"file://{folder}", SearchPathQuery(before))
        loader.repository.initialize_sources(loader.get_search_path())
        yield


def running_hydra() -> Hydra:
    instance = GlobalHydra.instance().hydra
    assert instance is not None, "this needs a block of hydra_initialised()"
    return instance


class ConfigFiles:
    """The config files that one command line can see. Hydra must be initialised.

    Args:
        name: The primary config, as `--config-name` gives it.
        hydra_overrides: The typed `hydra.` keys, which may extend the search path.
    """

    def __init__(self, name: str = CONFIG_NAME, hydra_overrides: Sequence[str] = ()) -> None:
        self.name, self._hydra_overrides = name, list(hydra_overrides)
        self._loader = cast(ConfigLoaderImpl, running_hydra().config_loader)
        self._sources: list[FileConfigSource] = []
        with self._explained():
            _, self._repository = self._loader._parse_overrides_and_create_caching_repo(
                name, self._hydra_overrides
            )
        sources = self._repository.get_sources()
        self._sources += [x for x in sources if isinstance(x, FileConfigSource)]

    def require_own_config(self) -> None:
        """Refuse a primary config that is missing, or that is the stored config of a run."""
        if not self._repository.config_exists(self.name):
            hint = nearest(self.name, self.options("")) or " Give its folder as --config-dir."
            raise UserError(f"--config-name {self.name}: there is no such file.{hint}")
        for path in self.find(self.name)[:1]:
            if "format" in (file := read_yaml(path)).lines and (path.parent / "run.log").exists():
                raise UserError(
                    f"{file.place('format')}: this is a run's stored config. Give its folder as "
                    "resume= or checkpoint=."
                )

    @property
    def users_folders(self) -> list[Path]:
        return [Path(x.path).resolve() for x in self._sources if Path(x.path) != CONFIG_DIR]

    def is_group(self, key: str) -> bool:
        """Return whether `key` names a folder of choices, and not merely a folder."""
        return self._repository.group_exists(key) and bool(self.options(key))

    def options(self, group: str) -> list[str]:
        """Return the choices of a config group, such as the names of all tasks."""
        return self._repository.get_group_options(group)

    def has_option(self, group: str, option: str) -> bool:
        """Return whether a choice exists. It may lie in a subfolder, but not outside its group."""
        is_inside = not {"", ".."} & set(option.split("/"))
        return is_inside and self._repository.config_exists(f"{group}/{option}")

    def find(self, config_path: str) -> list[Path]:
        """Return the files of a config such as `task/perceptual`. Hydra reads only the first."""
        return [path for source in self._sources if (path := source.find(config_path))]

    def require_not_hidden(self, config_path: str) -> None:
        """Refuse a user's file that Hydra would pass over for a built-in one of the same name."""
        files = self.find(config_path)
        if len(files) > 1 and files[0].is_relative_to(CONFIG_DIR):
            built_in, hidden = files[:2]
            if built_in.read_bytes() != hidden.read_bytes():
                raise UserError(f"{hidden}:1: the built-in {config_path} hides it. Rename it.")

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Return the config, with its `hydra` section, for the other overrides."""
        with self._explained():
            texts = [*self._hydra_overrides, *overrides]
            return hydra.compose(self.name, texts, return_hydra_config=True)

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
            own_key = f"{key}.".removeprefix(prefix).removesuffix(".")
            is_inside = f"{key}.".startswith(prefix) and own_key in file.lines
            dotted = [x for x in file.lines if f"{prefix}{x}".startswith(f"{key}.")]
            if is_inside or dotted:
                is_ours = file.path.is_relative_to(CONFIG_DIR) and "experiment" not in config_path
                return None if is_ours else file.place(own_key if is_inside else dotted[0])
        return None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn Hydra's errors into one line, which begins with the file where Hydra names one."""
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
        cause, files = named[2], self.find(named[1])[:1]
        if missing := re.match(r"Could not find '(?:(.*)/)?(.*?)'", cause):
            group, choice = missing[1] or "", missing[2]
            cause += f". Choices: {', '.join(self.options(group)) or 'none'}"
            # Hydra blames the file that has the group, and not the one that overrides it.
            for source in self._sources:
                for pattern in ("experiment/**/*.y*ml", "task/*.y*ml", "*.y*ml"):
                    files += sorted(Path(source.path).glob(pattern))
            for path in files:
                with contextlib.suppress(UserError):  # a broken file that is not in use
                    file = read_yaml(path)
                    for index, entry in enumerate(file.defaults):
                        if choice in re.split(r"[^\w.-]+", str(entry)):
                            return f"{file.place(f'defaults.{index}')}: {cause}"
            return cause
        return f"{read_yaml(files[0]).place('defaults')}: {cause}" if files else message
