"""Turn one job's overrides into a checked config. Hydra must be initialised."""

import dataclasses
import importlib
import inspect
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from amp_zoo.cli.arguments import CONFIG_NAME, quote
from amp_zoo.cli.composition import Composition
from amp_zoo.cli.keys import TASK_WIRING, exists, misplaced, misspelt, suggest
from amp_zoo.cli.secrets import secret_references
from amp_zoo.errors import UserError, require_path
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.trust import code_in, require_trust
from amp_zoo.settings.schema import BadKey, Settings, absolute, parse, unknown_keys
from amp_zoo.settings.trees import assign, flatten, is_within, remove

if TYPE_CHECKING:
    from amp_zoo.engine.task import Task
    from amp_zoo.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """One run that the command line asks for, with its config checked."""

    config: RunConfig
    task_class: str  # always from the task's YAML, and never from a stored config
    task_config: Settings | dict[str, Any]  # without a schema, the keywords of the class
    output_dir: Path | None
    composition: Composition

    @property
    def is_resume(self) -> bool:
        return self.composition.is_resume

    @property
    def steps_back(self) -> bool:
        """Whether it resumes from the previous checkpoint."""
        return self.composition.stored is not None and self.composition.stored.steps_back

    def build_task(self, checkpoint: "Checkpoint | None") -> "Task":
        """Build the task. Outside training, a checkpoint's facts stand in for its data."""
        from amp_zoo.engine.support.seeding import seed_generators  # imports torch

        task_class = import_name(self.task_class)
        seed_generators(self.config.seed, "weights")
        if isinstance(self.task_config, dict):
            return _with_keywords(task_class, self.task_config)
        if self.config.mode != "train" and checkpoint:
            return task_class.restore(self.task_config, checkpoint.facts)
        return task_class(self.task_config)

    def folder(self, hydra_key: str) -> Path | None:
        """Return the folder that `output_dir` names, or else `hydra.run.dir` or `hydra.sweep.dir`.

        A typed key wins over one from a file.
        """
        composition = self.composition
        value = composition.resolve(composition.config, hydra_key)
        is_typed = any(x.key_or_group == hydra_key for x in composition.hydra_overrides)
        if not value or (self.output_dir and not is_typed):
            return self.output_dir
        if self.output_dir in (None, absolute(value)):
            return absolute(value)
        if self.is_resume or composition.is_typed("output_dir"):
            log.warning("%s is not used, as the folder is %s.", hydra_key, self.output_dir)
            return self.output_dir
        return absolute(value)

    def arguments_to_reopen(self) -> list[str]:
        """Return what a later command needs, beside `checkpoint=` or `resume=`, to open the run."""
        files, arguments = self.composition.files, []
        folders = [str(folder) for folder in dict.fromkeys(files.users_folders)]
        if not files.has_option("task", self.config.task["name"]):  # the primary config has it
            primary = files.find(files.name)[0]
            arguments += ["--config-path", str(primary.parent), "--config-name", primary.stem]
            folders = [folder for folder in folders if Path(folder) != primary.parent]
        if folders:
            arguments += ["--config-dir", folders.pop(0)]
        if folders:
            entries = ",".join(quote(f"file://{folder}") for folder in folders)
            arguments.append(f"hydra.searchpath=[{entries}]")
        return arguments + ["trust_code=true"] * bool(code_in(self.config.to_dict()))


def _with_keywords(task_class: Any, keywords: dict[str, Any]) -> Any:
    try:
        inspect.signature(task_class).bind(**keywords)
    except TypeError as error:
        raise UserError(
            f"The keys under `task` do not fit {task_class.__name__}: {error}."
        ) from None
    return task_class(**keywords)


def import_name(dotted: str) -> Any:
    """Import and return the object that a path like `package.module.Class` names."""
    module, _, name = dotted.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {dotted}: {error}.") from error


def load_job(texts: Sequence[str], config_name: str = CONFIG_NAME, number: int = 0) -> Job:
    """Compose and check one job. Typed keys win over a stored run's, which win over the YAML."""
    return check_job(Composition(texts, config_name), number)


def check_job(composition: Composition, number: int = 0) -> Job:
    """Check a composed config against its schemas. `number` counts the jobs of a sweep."""
    hydra_job = composition.config.hydra.job
    hydra_job.num, hydra_job.id = number, str(number)
    for key, value in flatten(composition.unresolved()).items():
        # Hydra would resolve it to the text "None".
        if "${hydra:runtime.output_dir}" in str(value) and key != "output_dir":
            message = f"{key}: the run's folder is not known yet. Use ${{hydra:run.dir}}."
            raise composition.located(message, key)
    _require_trust_in_references(composition)
    tree = composition.resolve(composition.config)
    tree["experiment"] = _experiment(composition, tree)
    output_dir = _output_dir(composition, tree.pop("output_dir", None), tree.pop("resume", None))
    trust_code = tree.pop("trust_code", False)
    if not isinstance(trust_code, bool):
        raise composition.located(f"trust_code={trust_code}: it is true or false.", "trust_code")
    _name_task(composition, tree)
    if stored := composition.stored:
        own = composition.users_own_config()
        require_trust(tree, stored.source, trust_code, own)
        tree["task"] |= {key: own["task"].get(key) for key in ("_target_", "_schema_")}

    # A user's task or network may lie beside its YAML file.
    sys.path += [str(x) for x in composition.files.users_folders if str(x) not in sys.path]
    try:
        config, task_class, task_config = _parse(composition, tree)
    except BadKey as error:
        others = [key for key in composition.known if not is_within(key, error.key)]
        hint = suggest(error.key, others) if str(error).endswith("is not a key.") else ""
        raise composition.located(f"{error}{hint}", error.key) from None
    _check_mode(config, composition.is_resume)
    if config.trainer.epochs and composition.is_typed("trainer.steps"):
        raise UserError(
            f"trainer.steps has no effect beside trainer.epochs={config.trainer.epochs:g}. "
            "Change that, or add trainer.epochs=null."
        )
    composition.warnings += _keys_without_effect(config, composition)
    unresolved = secret_references(composition.unresolved(), config, task_config)
    config = config.model_copy(update={"unresolved": unresolved})
    return Job(config, task_class, task_config, output_dir, composition)


def _require_trust_in_references(composition: Composition) -> None:
    """Refuse a stored `${...}` that the user has neither named too, nor replaced, nor trusted."""
    if not (composition.stored and composition.stored.references):
        return
    values = flatten(composition.unresolved())
    stored: dict[str, Any] = {"task": {}}
    for key, reference in composition.stored.references.items():
        if values.get(key) == reference:
            assign(stored, key, reference)
    own = composition.users_own_config(resolve=False)
    is_trusted = composition.resolve(composition.config, "trust_code")
    require_trust(stored, composition.stored.source, is_trusted, own)


def _keys_without_effect(config: RunConfig, composition: Composition) -> list[str]:
    """Return a warning for each typed setting that this job's mode does not use."""
    warnings = []
    if config.mode != "train" and config.logger.name != "tensorboard":
        warnings.append(f"logger={config.logger.name} is for training, and gets nothing here.")
    if config.mode != "export" and composition.is_typed("export"):
        warnings.append("The export. keys export nothing here. They are for mode=export.")
    elif config.export.format == "state_dict" and composition.is_typed("export.size"):
        warnings.append("export.size has no effect without export.format=onnx or pt2.")
    return warnings


def _experiment(composition: Composition, tree: dict[str, Any]) -> Any:
    if composition.stored and "experiment" in composition.stored.values:
        return composition.stored.values["experiment"]
    choice = composition.config.hydra.runtime.choices.get("experiment")
    if isinstance(tree.get("experiment"), dict):
        message = "nothing reads keys under `experiment`. Begin with `# @package _global_`."
        raise composition.located(message, "experiment")
    return choice or tree.get("experiment")


def _output_dir(composition: Composition, output_dir: Any, resume: Any) -> Path | None:
    """Return the folder that `resume` or `output_dir` names."""
    if resume and not composition.is_resume:
        raise composition.located("resume= belongs on the command line.", "resume")
    folder = absolute(str(output_dir)) if output_dir else None
    if not (composition.is_resume and composition.stored):
        return folder
    if folder not in (None, composition.stored.source):
        raise UserError("resume= goes on in place. For a new folder use checkpoint= instead.")
    return composition.stored.source


def _name_task(composition: Composition, tree: dict[str, Any]) -> None:
    """Make sure that the task's name leads back to its YAML file, as resuming needs."""
    task, choice = tree.get("task"), composition.config.hydra.runtime.choices.get("task")
    if not (isinstance(task, dict) and task.get("_target_") and task.get("name", choice)):
        files = composition.files
        config_path = f"task/{choice}" if choice else files.name
        path = next(iter(files.find(config_path)), config_path)
        cure = "" if choice else " To build on amp_zoo's, begin with `defaults: [config, _self_]`."
        raise UserError(f"{path}:1: a task needs a `name` and a `_target_`.{cure}")
    name = task.setdefault("name", choice)
    if "task" in composition.chosen and name != choice:
        extended = [path for path, _, _ in composition.files.merged(composition.overrides)]
        if f"task/{name}" not in extended:
            message = f"task.name must be the file's name, {choice}."
            raise composition.located(message, "task.name")
    if composition.stored and name != composition.stored.task:
        raise UserError(f"{composition.stored.source} is a run of {composition.stored.task}.")


def _parse(
    composition: Composition, tree: dict[str, Any]
) -> tuple[RunConfig, str, Settings | dict[str, Any]]:
    """Check the task's section and then the run's. Return the config, the class and its config."""
    added = [*map(str, tree.pop("added_keys", None) or ()), *composition.added_keys()]
    removed = [str(x) for x in tree.pop("removed_keys", None) or () if not composition.is_typed(x)]
    tree.pop("unresolved_keys", None)
    for key in removed:
        remove(tree, key)
    removed += [x.key_or_group for x in composition.typed if x.is_delete()]
    name, task_class, schema_name = (tree["task"].pop(key, None) for key in TASK_WIRING)

    outside: dict[str, Any] = {}
    task_config: Settings | dict[str, Any]
    if schema_name:
        schema = import_name(schema_name)
        for key in unknown_keys(schema, _task_values(tree), "task"):
            outside |= _set_aside(composition, tree, key, added)
        task_config = _apply_typed_keys(composition, parse(schema, _task_values(tree), "task"))
        checked = task_config.model_dump(mode="json")
    else:
        task_config, checked = _task_values(tree), _task_values(tree)
    tree |= {"data": checked.pop("data", {}), "task": {"name": name, **checked}}
    for key in unknown_keys(RunConfig, tree):
        outside |= _set_aside(composition, tree, key, added)

    config = parse(RunConfig, tree | {"outside_schema": outside})
    values = flatten(config.to_dict())
    key_lists = {
        "added_keys": tuple(sorted({key for key in added if exists(key, values)})),
        "removed_keys": tuple(sorted({key for key in removed if not exists(key, values)})),
    }
    return config.model_copy(update=key_lists), task_class, task_config


def _apply_typed_keys(composition: Composition, config: Settings) -> Settings:
    """Let the typed keys settle a task's automatic choices, and warn of those that it ignores."""
    if not isinstance(config, Settings):  # a user's schema may be any pydantic model
        return config
    config = config.chosen_by(composition.is_typed)
    for section, reason in config.unused_sections().items():
        if composition.is_typed(section):
            composition.warnings.append(f"The {section}. keys have no effect, as {reason}.")
    return config


def _task_values(tree: dict[str, Any]) -> dict[str, Any]:
    return tree["task"] | ({"data": tree["data"]} if tree.get("data") else {})


def _set_aside(
    composition: Composition, tree: dict[str, Any], key: str, added: list[str]
) -> dict[str, Any]:
    """Take a key that no schema has out of `tree`, if the user meant it. Return {key: value}."""
    unresolved = OmegaConf.to_yaml(composition.unresolved(), sort_keys=False)
    if any(is_within(x, key) for x in re.findall(r"\$\{\s*([\w.]+)", unresolved)):
        added.append(key)  # a variable, which other keys read
        return remove(tree, key)
    if not any(is_within(name, key) for name in added):
        return {}  # it stays, for the schema to refuse
    if typed := [name for name in composition.added_keys() if is_within(name, key)]:
        others = [name for name in composition.known if not is_within(name, key)]
        meant = misspelt(typed[0], others)
        if not meant and key != "name":  # many sections have one, and +name= may just tag a run
            meant = misplaced(typed[0], others, by_last_name=key == typed[0])
        if meant:
            raise BadKey(f"{key} is not a key. Did you mean '{meant}'?", key)
        composition.warnings.append(f"{key} is stored with the run, but amp_zoo does not read it.")
    return remove(tree, key)


def _check_mode(config: RunConfig, is_resume: bool) -> None:
    if config.mode != "train" and is_resume:
        raise UserError(f"resume= goes on training. With mode={config.mode} use checkpoint=.")
    if config.mode in ("evaluate", "export"):
        require_path(config.checkpoint, "checkpoint")
    if config.mode == "predict":
        require_path(config.input, "input")
    elif config.input:
        raise UserError("input= is for mode=predict. To train on your files, set data.root=.")
    if config.mode in ("train", "diagnose") and config.data.get("root"):
        require_path(Path(config.data["root"]), "data.root")
