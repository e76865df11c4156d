"""`resume=` and `checkpoint=`: hand a stored run's config to Hydra, as a layer over the YAML."""

import dataclasses
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from hydra.core.config_store import ConfigStore

from amp_zoo.cli.arguments import literal
from amp_zoo.errors import UserError
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.trust import plain_config
from amp_zoo.settings.trees import KEY_LISTS, flatten, is_within, remove

STORED_GROUP = "stored_run"
# Only the user sets these. A stored config that has them was edited.
_NEVER_INHERITED = ("trust_code", "output_dir", "resume", "hydra", "defaults")
# They describe one use of a checkpoint, and not the weights in it.
_OF_ONE_USE = ("mode", "checkpoint", "input", "device", "precision.backend", "logger")
_OF_THE_WEIGHTS = ("model", "network")  # under `task`


@dataclasses.dataclass
class StoredRun:
    """The part of a stored config that still applies under the typed choices."""

    source: Path
    task: str
    values: dict[str, Any]
    implied: dict[str, str]  # the choices that it makes, by group
    is_resume: bool = False
    steps_back: bool = False  # it resumes from the previous checkpoint

    @classmethod
    def to_resume(cls, path: Path, chosen: Mapping[str, str]) -> Self:
        """Read the config of a run folder, which may be named by one of its last checkpoints."""
        folder = RunFolder(path.parent.parent if path.is_file() else path)
        if path.is_file() and path not in (folder.last_checkpoint, folder.previous_checkpoint):
            raise UserError("resume= takes a run folder. To start from a file, use checkpoint=.")
        config = folder.read_config()
        if config.get("mode") != "train":
            raise UserError(f"resume: {folder.path} holds no training run.")
        run = cls._under(chosen, config, folder.path)
        run.is_resume, run.steps_back = True, path == folder.previous_checkpoint
        return run

    @classmethod
    def of_checkpoint(cls, path: Path, chosen: Mapping[str, str]) -> Self:
        from amp_zoo.runs.checkpoint import Checkpoint  # imports torch

        run = cls._under(chosen, Checkpoint.load(path).config, path)
        run.drop(_OF_ONE_USE)
        return run

    @classmethod
    def _under(cls, chosen: Mapping[str, str], config: object, source: Path) -> Self:
        values = plain_config(config, source)
        task, experiment = str(values["task"].pop("name", None)), values.get("experiment")
        data = values["data"].get("name") if isinstance(values.get("data"), dict) else None
        if chosen.get("task", task) != task:
            raise UserError(f"task={chosen['task']}: {source} is a run of {task}.")
        run = cls(source, task, values, {"task": task} | ({"data": str(data)} if data else {}))
        run.drop(_NEVER_INHERITED)
        if chosen.get("experiment", experiment) != experiment:
            # Another recipe replaces all but the network that the weights belong to.
            run.drop([name for name in values if name not in ("task", *KEY_LISTS)])
            run.drop([f"task.{name}" for name in values["task"] if name not in _OF_THE_WEIGHTS])
            run.implied.pop("data", None)
        elif chosen.get("data", data) != data:
            run.drop(["data"])
        run.implied = {group: x for group, x in run.implied.items() if group not in chosen}
        return run

    def drop(self, keys: Iterable[str]) -> None:
        """Leave these keys and sections to the YAML files."""
        for key in keys:
            remove(self.values, key)
            for name in KEY_LISTS:
                if isinstance(listed := self.values.get(name), list):
                    self.values[name] = [x for x in listed if not is_within(str(x), key)]

    @property
    def references(self) -> dict[str, Any]:
        """By dotted key, each `${...}` that was stored in place of a value from the environment."""
        listed = self.values.get("unresolved_keys")
        keys = listed if isinstance(listed, list) else []
        return {key: value for key, value in flatten(self.values).items() if key in keys}

    def as_override(self) -> str:
        """Store the values with Hydra, and return the override that merges them after the YAML."""
        values = _escaped(self.values, self.references)
        ConfigStore.instance().store("config", values, STORED_GROUP, "_global_")
        return f"+{STORED_GROUP}=config"


def _escaped(value: Any, references: Container[str], key: str = "") -> Any:
    """Keep Hydra from resolving a stored value again, unless its key is among `references`."""
    if key.removeprefix(".") in references:
        return value
    if isinstance(value, dict):
        return {name: _escaped(x, references, f"{key}.{name}") for name, x in value.items()}
    if isinstance(value, list):
        return [_escaped(item, ()) for item in value]
    return literal(value) if isinstance(value, str) else value
