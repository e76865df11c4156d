"""Split the command line into Hydra's flags and the overrides of each job."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from amp_zoo.errors import UserError
from amp_zoo.settings import absolute

_PATH_KEY = re.compile(
    r"output_dir|resume|checkpoint|input|data\.((val_)?(root|annotations)|source|target|validation)"
)
# These are paths in our tasks. In a user's they may be anything, as in tie_weights=false.
_LIKELY_PATH_KEY = re.compile(r".*[._](root|annotations|weights)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value; see --help.")


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A parsed command line."""

    overrides: list[Override]
    help: bool
    multirun: bool
    show_config: bool

    @classmethod
    def parse(cls, argv: Sequence[str]) -> Self:
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("overrides", nargs="*")
        parser.add_argument("--help", "-h", action="store_true")
        parser.add_argument("--multirun", "-m", action="store_true")
        parser.add_argument("--cfg", "-c", choices=["job"])
        parser.add_argument("--config-dir", "-cd", type=Path)
        flags = parser.parse_intermixed_args(argv)
        texts = [_quote_paths(text, flags.multirun) for text in flags.overrides]
        if flags.config_dir:
            folder = _quote(f"file://{absolute(flags.config_dir)}")
            texts.append(f"hydra.searchpath=[{folder}]")
        overrides = parse_overrides(texts)
        for override in overrides:
            if override.is_sweep_override() and not flags.multirun:
                raise UserError(f"{override.input_line} lists several values. Add -m to sweep.")
            key = override.key_or_group
            if key.startswith("hydra") and key != "hydra.searchpath" and not flags.multirun:
                raise UserError(f"{key} has no effect without -m. The run folder is output_dir=.")
        return cls(overrides, flags.help, flags.multirun, flags.cfg is not None)

    @property
    def swept_keys(self) -> list[str]:
        return [x.key_or_group for x in self.overrides if x.is_sweep_override()]

    def choices(self) -> list[list[str]]:
        """Return, for each override, its `key=value` in each job of a sweep."""
        return [
            [f"{x.get_key_element()}={value}" for value in x.sweep_string_iterator()]
            if x.is_sweep_override()
            else [str(x.input_line)]
            for x in self.overrides
        ]


def parse_overrides(texts: Sequence[str]) -> list[Override]:
    """Parse `key=value` texts by Hydra's grammar, or say which cannot be read."""
    parser, overrides = OverridesParser.create(), []
    for text in texts:
        if text.startswith("~") or "=" not in text:
            raise UserError(f"Cannot read '{text}': settings are written key=value.")
        try:
            overrides += parser.parse_overrides([text])
        except HydraException:
            raise UserError(
                f"Cannot read '{text}'. Quote an unusual value: key=\"'value'\"."
            ) from None
    return overrides


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_paths(text: str, multirun: bool) -> str:
    """Quote a value that is a path. Unquoted, Hydra refuses `~`, accents, brackets and commas."""
    key, _, value = text.partition("=")
    name = key.lstrip("+")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if value in ("", "null") or is_quoted:
        return text
    may_be_path = _LIKELY_PATH_KEY.fullmatch(name) and not _is_typed_value(text)
    if not (_PATH_KEY.fullmatch(name) or may_be_path):
        return text
    sweeps = multirun and key != "output_dir" and not absolute(value).exists()
    return f"{key}={','.join(map(_quote, value.split(',') if sweeps else [value]))}"


def _is_typed_value(text: str) -> bool:
    """Return whether Hydra reads an override's value as no string: a bool, number, list or dict."""
    try:
        (override,) = OverridesParser.create().parse_overrides([text])
    except HydraException:
        return False
    values = override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]
    return not any(isinstance(value, str | QuotedString) for value in values)


def path_override(key: str, path: Path) -> str:
    """Return `key=path`, quoted for Hydra."""
    return f"{key}={_quote(str(path))}"
