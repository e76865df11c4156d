"""Have Hydra compose one job's config: the YAML files, then a stored run, then the typed keys."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amp_zoo.cli.arguments import CONFIG_NAME, forced, parse_overrides
from amp_zoo.cli.configs import ConfigFiles
from amp_zoo.cli.keys import exists, require_known, require_settable, typed_keys
from amp_zoo.cli.stored import StoredRun
from amp_zoo.errors import UserError, first_line, require_path
from amp_zoo.settings.schema import absolute
from amp_zoo.settings.trees import flatten, is_within


class Composition:
    """What Hydra makes of one job's overrides, before any schema has checked it.

    Attributes:
        config: The composed config, with its `hydra` section. Interpolations are not resolved.
        unresolved: By dotted key, its values outside that section.
        hydra_overrides: The typed `hydra.` keys, and choices such as `hydra/launcher=`.
        chosen: By group, the other typed choices.
        typed: The remaining overrides, which set values.
        stored: The run that `resume=` or `checkpoint=` names.
        implied: The choices that the stored run makes.
        all_overrides: What Hydra needs to compose `config` again.
        warnings: For the user, once for a whole sweep.
    """

    stored: StoredRun | None = None

    def __init__(self, texts: Sequence[str], name: str = CONFIG_NAME, number: int = 0) -> None:
        overrides = parse_overrides(texts)
        self.hydra_overrides = [x for x in overrides if x.is_hydra_override()]
        self.files = ConfigFiles(name, _texts(self.hydra_overrides))
        self.files.require_own_config()
        others = [x for x in overrides if not x.is_hydra_override()]
        choices = [x for x in others if self.files.is_choice(x)]
        self.typed = [x for x in others if x not in choices]
        self.chosen = self.files.checked_choices(choices)
        self.warnings: list[str] = []
        for override in self.typed:
            require_settable(override)

        self._choices = _texts(choices)
        self.stored = self._read_stored_run()
        self.implied = self._implied_choices()
        self._choices[:0] = self.implied
        self._require_task_of_experiment()
        self._layer = self._stored_layer(self.stored) if self.stored else []

        # Hydra would refuse `+` for a key that a stored run has, where its own command added it so.
        values = [forced(x) if x.is_add() and self.stored else x.input_line for x in self.typed]
        texts = [*self._layer, *self._choices, *map(str, values)]
        self.all_overrides = [*_texts(self.hydra_overrides), *texts]
        try:
            self.config = self.files.compose(texts)
        except UserError:
            for override in self.typed:  # name a wrong key better than Hydra does
                require_known(override, self.known)
            raise
        self.config.hydra.job.num, self.config.hydra.job.id = number, str(number)
        self.unresolved = unresolved_values(self.config)

    def _read_stored_run(self) -> StoredRun | None:
        resume, checkpoint = self._typed_path("resume"), self._typed_path("checkpoint")
        if resume and checkpoint:
            raise UserError("Give resume= or checkpoint=, not both.")
        if resume:
            return StoredRun.to_resume(resume, self.chosen)
        return StoredRun.of_checkpoint(checkpoint, self.chosen) if checkpoint else None

    def _typed_path(self, key: str) -> Path | None:
        value = {x.key_or_group: x.value() for x in self.typed}.get(key)
        if "${" in str(value):
            value = self._resolved(self.without_stored_run(), [key])[key]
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
        tasks = [path.removeprefix("task/") for path, _, _ in merged if path.startswith("task/")]
        # A recipe that chooses no task suits them all.
        if any("/task" in str(file.defaults) for file in recipes) and tasks and task not in tasks:
            raise UserError(
                f"experiment={experiment} is a recipe for task={tasks[-1]}, not {task}."
            )

    def _stored_layer(self, stored: StoredRun) -> list[str]:
        """Return the override that adds a stored run, less what a choice like `precision=` sets."""
        if groups := self.chosen.keys() - {"task", "data", "experiment"}:
            for path, prefix, file in self.files.merged(self._choices):
                if path.rpartition("/")[0] in groups:
                    stored.drop(f"{prefix}{key}" for key in file.keys)
        return [stored.as_override()]

    def without_stored_run(self) -> DictConfig:
        """Return what the YAML files and the typed keys say alone."""
        values = [forced(x) for x in self.typed if not x.is_delete()]
        return self.files.compose([*self._choices, *values])

    @functools.cached_property
    def known(self) -> dict[str, Any]:
        """By dotted key, the config before the typed values."""
        return unresolved_values(self.files.compose([*self._layer, *self._choices]))

    def values(self, config: DictConfig) -> dict[str, Any]:
        """Return all but the `hydra` section as plain values, with the interpolations resolved."""
        return self._resolved(config, [str(key) for key in config if key != "hydra"])

    def resolve(self, key: str) -> Any:
        return self._resolved(self.config, [key])[key]

    def _resolved(self, config: DictConfig, keys: Sequence[str]) -> dict[str, Any]:
        current = HydraConfig.instance()
        before = current.cfg
        try:
            current.set_config(config)  # which `${hydra:...}` reads
            values = {key: OmegaConf.select(config, key, throw_on_missing=True) for key in keys}
            return values | {
                key: OmegaConf.to_container(value, resolve=True, throw_on_missing=key != "hydra")
                for key, value in values.items()
                if OmegaConf.is_config(value)
            }
        except OmegaConfBaseException as error:
            key = str(error.full_key).replace("[", ".").replace("]", "")
            raise self.located(f"{key}: {first_line(error)}.", key) from error
        finally:
            current.cfg = before

    def is_typed(self, key: str) -> bool:
        """Return whether an override touches this key, or a section around it, or a key in it."""
        typed = [name for x in (*self.typed, *self.hydra_overrides) for name in typed_keys(x)]
        return any(is_within(key, name) or is_within(name, key) for name in typed)

    def added_keys(self) -> list[str]:
        """Return the keys that `+` adds to the config, and the groups that it appends."""
        adding = [x for x in self.typed if x.is_add() or x.is_force_add()]
        keys = [key for x in adding for key in typed_keys(x) if not exists(key, self.known)]
        return keys + [group for group in self.chosen if f"+{group}=" in " ".join(self._choices)]

    def located(self, message: str, key: str) -> UserError:
        """Return the error for a bad key, with the file and line that set it, if one did."""
        is_stored = self.stored and exists(key, flatten(self.stored.values))
        if not key or is_stored or self.is_typed(key):
            return UserError(message)
        place = self.files.locate(key, self._choices)
        return UserError(f"{place}: {message}" if place else message)


def _texts(overrides: Sequence[Override]) -> list[str]:
    return [str(override.input_line) for override in overrides]


def unresolved_values(config: DictConfig) -> dict[str, Any]:
    """Return a config's values by dotted key, without its `hydra` section."""
    values = cast(dict[str, Any], OmegaConf.to_container(config))
    return flatten({name: value for name, value in values.items() if name != "hydra"})
