"""Split the command line into Hydra's flags and its overrides."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, Self

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from amp_zoo.errors import UserError, require_path
from amp_zoo.settings.schema import absolute

CONFIG_NAME = "config"
_FOLDER_KEY = re.compile(r"output_dir|hydra\.(run\.dir|sweep\.(sub)?dir)")  # never swept
_PATH_KEY = re.compile(
    r"resume|checkpoint|input|data\.((val_)?(root|annotations)|source|target|validation)"
)
# These are paths in our tasks. In a user's they may be anything, as in tie_weights=false.
_LIKELY_PATH_KEY = re.compile(r".*[._](root|annotations|weights)")
_SWITCHES = (
    *("--help -h", "--hydra-help", "--version", "--resolve"),
    *("--run -r", "--multirun -m", "--shell-completion -sc"),
)
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value; see --help.")


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A parsed command line. The flags are Hydra's, less the one that unpickles a file."""

    overrides: list[str]  # with paths quoted for Hydra
    help: bool
    hydra_help: bool
    version: bool
    multirun: bool
    cfg: str | None
    resolve: bool
    package: str | None
    info: str | None
    shell_completion: bool
    config_name: str
    config_dir: Path | None
    config_path: Path | None

    @classmethod
    def parse(cls, argv: Sequence[str]) -> Self:
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("overrides", nargs="*")
        for names in _SWITCHES:
            parser.add_argument(*names.split(), action="store_true")
        parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
        parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS)
        parser.add_argument("--package", "-p")
        parser.add_argument("--config-name", "-cn", default=CONFIG_NAME)
        parser.add_argument("--config-dir", "-cd")
        parser.add_argument("--config-path", "-cp")
        flags = vars(parser.parse_intermixed_args(argv))
        del flags["run"]  # it is the default
        if (flags["resolve"] or flags["package"]) and not (flags["cfg"] or flags["help"]):
            raise UserError("--resolve and --package go with --cfg job, --cfg hydra or --cfg all.")
        for name in ("config_dir", "config_path"):
            flag = f"--{name.replace('_', '-')}"
            flags[name] = flags[name] and require_path(absolute(flags[name]), flag)
            if flags[name] and not flags[name].is_dir():
                raise UserError(f"{flag} takes a folder, and {flags[name]} is a file.")
        flags["multirun"] |= "hydra.mode=MULTIRUN" in flags["overrides"]
        flags["overrides"] = [
            # `+experiment=` is how Hydra's own manual chooses a recipe.
            _quote_paths(re.sub(r"^\+(?=experiment=)", "", text), flags["multirun"])
            for text in flags["overrides"]
        ]
        return cls(**flags)


def parse_overrides(texts: Sequence[str]) -> list[Override]:
    """Parse overrides by Hydra's grammar, or say which cannot be read."""
    running = GlobalHydra.instance()  # glob() asks it for a group's choices
    loader = running.config_loader() if running.is_initialized() else None
    parser, overrides = OverridesParser.create(loader), []
    for text in texts:
        if "=" not in text and not text.startswith("~"):
            raise UserError(f"Cannot read '{text}': settings are written key=value.")
        try:
            overrides += parser.parse_overrides([text])
        except HydraException:
            raise UserError(
                f"Cannot read '{text}'. Quote an unusual value: key=\"'value'\"."
            ) from None
    return overrides


def forced(override: Override) -> str:
    """Return an override with `++`, by which Hydra sets a key whether or not it exists."""
    return "++" + str(override.input_line).lstrip("+")


def literal(text: str) -> str:
    """Escape each `${`, so that OmegaConf takes the text as it is and resolves nothing."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def path_override(key: str, path: Path) -> str:
    """Return `key=path`, quoted for Hydra."""
    return f"{key}={quote(literal(str(path)))}"


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_paths(text: str, multirun: bool) -> str:
    """Quote a value that is a path. Unquoted, Hydra refuses `~`, accents, brackets and commas."""
    key, _, value = text.partition("=")
    name = key.lstrip("+")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if value in ("", "null") or is_quoted:
        return text
    if _FOLDER_KEY.fullmatch(name):
        return f"{key}={quote(value)}"
    may_be_path = _LIKELY_PATH_KEY.fullmatch(name) and not _is_typed_value(text)
    if not (_PATH_KEY.fullmatch(name) or may_be_path):
        return text
    sweeps = multirun and not absolute(value).exists()
    return f"{key}={','.join(map(quote, value.split(',') if sweeps else [value]))}"


def _is_typed_value(text: str) -> bool:
    """Return whether Hydra reads an override's value as no string: a bool, number, list or dict."""
    try:
        (override,) = OverridesParser.create().parse_overrides([text])
    except HydraException:
        return False
    values = override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]
    return not any(isinstance(value, str | QuotedString) for value in values)
