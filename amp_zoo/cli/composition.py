"""Have Hydra compose one job's config: the YAML files, then a stored run, then the typed keys."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amp_zoo.cli.arguments import CONFIG_NAME, forced, parse_overrides
from amp_zoo.cli.configs import CONFIG_DIR, ConfigFiles
from amp_zoo.cli.keys import check_override, exists, require_new_if_added, typed_keys
from amp_zoo.cli.plugins import GROUPS
from amp_zoo.cli.stored import StoredRun
from amp_zoo.errors import UserError, first_few, first_line, not_a_choice, require_path
from amp_zoo.settings.schema import absolute
from amp_zoo.settings.trees import flatten, is_within

_OTHER_NAMES = {"fp16": "amp", "float16": "amp", "16": "amp", "bfloat16": "amp_bf16", "32": "fp32"}


class Composition:
    """What Hydra makes of one job's overrides, before any schema has checked it.

    Attributes:
        config: The composed config, with its `hydra` section. Interpolations are not resolved.
        overrides: All that Hydra was given for it, but for the `hydra.` keys.
        chosen: The typed choice of each config group.
        typed: The other typed overrides, but for the `hydra.` keys.
        stored: The run that `resume=` or `checkpoint=` names.
        known: By dotted key, the config without `typed`.
        warnings: For the user, once for a whole sweep.
    """

    def __init__(self, texts: Sequence[str], config_name: str = CONFIG_NAME) -> None:
        parsed = parse_overrides(texts)
        self.hydra_overrides = [x for x in parsed if x.is_hydra_override()]
        self.files = ConfigFiles(config_name, [str(x.input_line) for x in self.hydra_overrides])
        self.files.require_own_config()
        self.warnings: list[str] = []
        self._sort([x for x in parsed if not x.is_hydra_override()])
        self.stored: StoredRun | None = None
        self._yaml_overrides = self._choices
        self.stored = self._read_stored_run()
        self.implied = self._implied_choices()
        self._require_task_of_experiment()

        self._yaml_overrides = [*self.implied, *self._choices]
        self._yaml = self.files.compose(self._yaml_overrides)
        self.known = flatten(_without_hydra(self._yaml))
        for override in self.typed:
            require_new_if_added(override, self.known)
        layer = []
        if self.stored:
            self._rank_files_and_stored_run(self.stored)
            self.known |= flatten(self.stored.values)
            layer = [self.stored.as_override()]
        values = [check_override(x, self.known) for x in self.typed]
        self.overrides = [*layer, *self._yaml_overrides, *values]
        self.config = self.files.compose(self.overrides) if layer or values else self._yaml

    def _sort(self, overrides: Sequence[Override]) -> None:
        """Tell the choices of config groups from the values, and check the choices."""
        choices: dict[str, str] = {}
        self.chosen: dict[str, str] = {}
        self.typed: list[Override] = []
        for override in overrides:
            group, option = override.key_or_group, override.value()
            if "." in group or isinstance(option, dict) or not self.files.options(group):
                self.typed.append(override)
            elif override.is_delete() or (isinstance(option, list) and group not in GROUPS):
                choices[override.get_key_element()] = str(override.input_line)
            else:
                self._require_option(group, str(option))
                self.chosen[group] = str(option)
                choices[override.get_key_element()] = str(override.input_line)
        self._choices = list(choices.values())

    def _require_option(self, group: str, option: str) -> None:
        if not self.files.has_option(group, option):
            options = self.files.options(group)
            raise UserError(not_a_choice(group, option, options, _OTHER_NAMES.get(option)))
        self.files.require_not_hidden(f"{group}/{option}")

    def _read_stored_run(self) -> StoredRun | None:
        resume, checkpoint = self._typed_path("resume"), self._typed_path("checkpoint")
        if resume and checkpoint:
            raise UserError("Give resume= or checkpoint=, not both.")
        self.is_resume = resume is not None
        if resume:
            return StoredRun.to_resume(resume, self.chosen)
        return StoredRun.of_checkpoint(checkpoint, self.chosen) if checkpoint else None

    def _typed_path(self, key: str) -> Path | None:
        values = [x.value() for x in self.typed if x.key_or_group == key]
        value = values[-1] if values else None
        if "${" in str(value):
            value = self.resolve(self.files.compose(self._without_stored_run()), key)
        return require_path(absolute(str(value)), key) if value else None

    def _implied_choices(self) -> list[str]:
        implied = self.stored.implied if self.stored else {}
        if implied and self.files.name != CONFIG_NAME:  # it may define its task in place
            groups = self.files.compose(self._choices).hydra.runtime.choices
            implied = {group: option for group, option in implied.items() if group in groups}
        for group, option in implied.items():
            # The name may come from anyone, so it must not reach a file outside the group.
            if not self.files.has_option(group, option):
                raise UserError(f"The run has {group}={option}. Give the --config-dir that has it.")
        return [f"{group}={option}" for group, option in implied.items()]

    def _require_task_of_experiment(self) -> None:
        task = self.stored.task if self.stored else self.chosen.get("task")
        if not (task and (experiment := self.chosen.get("experiment"))):
            return
        merged = self.files.merged([f"experiment={experiment}"])
        recipes = [file for path, _, file in merged if path.startswith("experiment/")]
        # A recipe that chooses no task suits them all.
        if any("/task" in str(file.defaults) for file in recipes):
            recipe = self.files.compose([f"experiment={experiment}"])
            names = [recipe.hydra.runtime.choices.task, OmegaConf.select(recipe, "task.name")]
            if task not in names:
                raise UserError(
                    f"experiment={experiment} is a recipe for task={names[0]}, not {task}."
                )

    def _rank_files_and_stored_run(self, stored: StoredRun) -> None:
        """Let a typed choice like `precision=` win over the stored run. Warn if a file loses."""
        stored_values = flatten(stored.values)
        for path, prefix, file in self.files.merged(self._yaml_overrides):
            group = path.rpartition("/")[0]
            keys = [f"{prefix}{key}" for key in file.keys]
            if group in self.chosen and group not in ("task", "data", "experiment"):
                stored.drop(keys)
            elif group in ("", "experiment") and not file.path.is_relative_to(CONFIG_DIR):
                lost = [
                    key
                    for key in keys
                    if stored_values.get(key, self.known.get(key)) != self.known.get(key)
                    and "${" not in str(self.known.get(key))
                    and not self.is_typed(key)
                ]
                if lost:
                    self.warnings.append(
                        f"The stored run's {first_few(lost)} wins over {file.path}. "
                        "To change a key, type it."
                    )

    def _without_stored_run(self) -> list[str]:
        values = [forced(x) for x in self.typed if not x.is_delete()]
        return [*self._yaml_overrides, *values]

    def users_own_config(self, resolve: bool = True) -> dict[str, Any]:
        """Return what the YAML files and the typed keys say without the stored run."""
        try:
            config = self.files.compose(self._without_stored_run())
            return self.resolve(config) if resolve else _without_hydra(config)
        except UserError:  # a typed key refers to a stored one
            return _without_hydra(self._yaml)

    @property
    def all_overrides(self) -> list[str]:
        """What Hydra needs to compose this config again."""
        return [*(str(x.input_line) for x in self.hydra_overrides), *self.overrides]

    def unresolved(self) -> dict[str, Any]:
        return _without_hydra(self.config)

    def resolve(self, config: DictConfig, key: str | None = None) -> Any:
        """Return the value of one key, or all but `hydra`, with the interpolations resolved."""
        try:
            with _hydra_config_set(config):
                if key:
                    return OmegaConf.select(config, key, throw_on_missing=True)
                return _without_hydra(config, resolve=True)
        except OmegaConfBaseException as error:
            key = str(error.full_key).replace("[", ".").replace("]", "")
            raise self.located(f"{key}: {first_line(error)}.", key) from error

    def is_typed(self, key: str) -> bool:
        """Return whether an override touches this key, or a section around it, or a key in it."""
        typed = [name for override in self.typed for name in typed_keys(override)]
        return any(is_within(key, name) or is_within(name, key) for name in typed)

    def added_keys(self) -> list[str]:
        """Return the keys that `+` adds to the config, and the groups that it appends."""
        adding = [x for x in self.typed if x.is_add() or x.is_force_add()]
        keys = [key for x in adding for key in typed_keys(x) if not exists(key, self.known)]
        return keys + [group for group in self.chosen if f"+{group}=" in " ".join(self._choices)]

    def located(self, message: str, key: str) -> UserError:
        """Return the error for a bad key, with the file and line that set it, if one did."""
        is_stored = self.stored is not None and exists(key, flatten(self.stored.values))
        if not key or is_stored or self.is_typed(key):
            return UserError(message)
        place = self.files.locate(key, self._yaml_overrides)
        return UserError(f"{place}: {message}" if place else message)


@contextlib.contextmanager
def _hydra_config_set(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` resolve against `config` for a block."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before
        OmegaConf.set_readonly(config.hydra, False)


def _without_hydra(config: DictConfig, resolve: bool = False) -> dict[str, Any]:
    """Return all but the `hydra` section as plain values."""
    names = [key for key in config if key != "hydra"]
    values = {key: config[key] for key in names} if resolve else dict(config.items_ex(False, names))
    return {
        str(key): OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve)
        if OmegaConf.is_config(value)
        else value
        for key, value in values.items()
    }
