"""Turn one job's overrides into a checked config. Hydra must be initialised."""

import dataclasses
import importlib
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp_zoo.cli.arguments import CONFIG_NAME
from amp_zoo.cli.composition import Composition, unresolved_values
from amp_zoo.cli.keys import TASK_WIRING, exists, misplaced, misspelt, suggest, typed_keys
from amp_zoo.cli.secrets import secret_references
from amp_zoo.errors import UserError, require_path
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.trust import require_trust
from amp_zoo.settings.schema import BadKey, Settings, absolute, parse, unknown_keys
from amp_zoo.settings.trees import flatten, is_within, remove

if TYPE_CHECKING:
    from amp_zoo.engine.task import Task
    from amp_zoo.runs.checkpoint import Checkpoint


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
        return self.composition.stored is not None and self.composition.stored.is_resume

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
        is_typed, value = self.composition.is_typed, self.composition.resolve(hydra_key)
        is_fixed = self.is_resume or is_typed("output_dir") or not is_typed(hydra_key)
        return self.output_dir if (self.output_dir and is_fixed) or not value else absolute(value)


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
    """Compose and check one job. `number` counts the jobs of a sweep."""
    return check_job(Composition(texts, config_name, number))


def check_job(composition: Composition) -> Job:
    """Check a composed config against its schemas."""
    for key, value in composition.unresolved.items():
        if "${hydra:runtime.output_dir}" in str(value) and key != "output_dir":  # it gives "None"
            message = f"{key}: the run's folder is not known yet. Use ${{hydra:run.dir}}."
            raise composition.located(message, key)
    tree = _trusted_values(composition)
    tree.setdefault("experiment", composition.config.hydra.runtime.choices.get("experiment"))
    tree.pop("trust_code", None)
    output_dir = _output_dir(composition, tree.pop("output_dir", None), tree.pop("resume", None))
    _name_task(composition, tree)

    # A user's task or network may lie beside its YAML file.
    sys.path += [str(x) for x in composition.files.users_folders if str(x) not in sys.path]
    try:
        config, task_class, task_config = _parse(composition, tree)
    except BadKey as error:
        others = [key for key in composition.known if not is_within(key, error.key)]
        hint = suggest(error.key, others) if str(error).endswith("is not a key.") else ""
        raise composition.located(f"{error}{hint}", error.key) from None
    secrets = secret_references(composition.unresolved, config, task_config)
    config = config.model_copy(update={"unresolved": secrets})
    job = Job(config, task_class, task_config, output_dir, composition)
    _check_mode(job)
    return job


def _trusted_values(composition: Composition) -> dict[str, Any]:
    """Resolve the config. Refuse one in which a stored run names code that is not trusted."""
    if (stored := composition.stored) is None:
        return composition.values(composition.config)
    is_trusted, own = composition.resolve("trust_code"), composition.without_stored_run()
    # Resolving a stored `${...}` would already run code, so those are checked first.
    kept = {key: x for key, x in stored.references.items() if composition.unresolved.get(key) == x}
    require_trust({"task": {}} | kept, stored.source, is_trusted, unresolved_values(own))
    tree = composition.values(composition.config)
    try:
        own_values = flatten(composition.values(own))
    except UserError:  # a typed key refers to a stored one
        own_values = unresolved_values(own)
    require_trust(tree, stored.source, is_trusted, own_values)
    # The user's YAML may build these from keys that the stored run sets.
    tree["task"] |= {key: own_values.get(f"task.{key}") for key in ("_target_", "_schema_")}
    return tree


def _output_dir(composition: Composition, output_dir: Any, resume: Any) -> Path | None:
    """Return the folder that `resume` or `output_dir` names."""
    folder, stored = absolute(str(output_dir)) if output_dir else None, composition.stored
    if not resume:
        return folder
    if not (stored and stored.is_resume):
        raise composition.located("resume= belongs on the command line.", "resume")
    if folder not in (None, stored.source):
        raise UserError("resume= goes on in place. For a new folder use checkpoint= instead.")
    return stored.source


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
        extended = [path for path, _, _ in composition.files.merged([f"task={choice}"])]
        if f"task/{name}" not in extended:
            message = f"task.name must be the file's name, {choice}."
            raise composition.located(message, "task.name")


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
    task_config: Any = _task_values(tree)
    checked = _task_values(tree)
    if schema_name:
        schema = import_name(schema_name)
        for key in unknown_keys(schema, task_config, "task"):
            outside |= _set_aside(composition, tree, key, added)
        task_config = _apply_typed_keys(
            composition, parse(schema, _task_values(tree), "task"), tree
        )
        checked = task_config.model_dump(mode="json")
    tree |= {"data": checked.pop("data", {}), "task": {"name": name, **checked}}
    for key in unknown_keys(RunConfig, tree):
        outside |= _set_aside(composition, tree, key, added)
    for key in (key for x in composition.typed if x.is_add() for key in typed_keys(x)):
        if meant := misspelt(key, composition.known):  # a keyword of a user's class, say
            raise BadKey(
                f"{key} is not a key. Did you mean '{meant}'? If it is new, write ++{key}="
            )

    config = parse(RunConfig, tree | {"outside_schema": outside, "unresolved": {}})
    values = flatten(config.to_dict())
    key_lists = {
        "added_keys": tuple(sorted({key for key in added if exists(key, values)})),
        "removed_keys": tuple(sorted({key for key in removed if not exists(key, values)})),
    }
    return config.model_copy(update=key_lists), task_class, task_config


def _apply_typed_keys(composition: Composition, config: Settings, tree: dict[str, Any]) -> Settings:
    """Let the typed keys settle a task's automatic choices, and warn of those that it ignores."""
    if not isinstance(config, Settings):  # a user's schema may be any pydantic model
        return config
    paths = {key: bool(tree.get(key)) for key in ("input", "checkpoint")}  # typed, or in a file
    config = config.chosen_by(lambda key: paths.get(key, composition.is_typed(key)))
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
    references = re.findall(r"\$\{\s*([\w.]+)", str(composition.unresolved))
    if any(is_within(name, key) for name in references):
        added.append(key)  # a variable, which other keys read
    elif typed := next((x for x in composition.added_keys() if is_within(x, key)), None):
        others = [name for name in composition.known if not is_within(name, key)]
        # Many sections have a name, and +name= may just tag a run.
        elsewhere = key != "name" and misplaced(typed, others, by_last_name=key == typed)
        if meant := misspelt(typed, others) or elsewhere:
            raise BadKey(f"{key} is not a key. Did you mean '{meant}'?", key)
        composition.warnings.append(f"{key} is stored with the run, but amp_zoo does not read it.")
    # Any other stays, for the schema to refuse.
    return remove(tree, key) if any(is_within(name, key) for name in added) else {}


def _check_mode(job: Job) -> None:
    """Refuse keys that do not go with the mode or with each other, and paths that are missing."""
    config, composition = job.config, job.composition
    if config.mode != "train" and job.is_resume:
        raise UserError(f"resume= goes on training. With mode={config.mode} use checkpoint=.")
    if config.mode in ("evaluate", "export"):
        require_path(config.checkpoint, "checkpoint")
    if config.mode == "predict":
        require_path(config.input, "input")
    elif config.input:
        raise UserError("input= is for mode=predict. To train on your files, set data.root=.")
    if config.mode in ("train", "diagnose") and config.data.get("root"):
        require_path(Path(config.data["root"]), "data.root")
    if config.trainer.epochs and composition.is_typed("trainer.steps"):
        raise UserError(
            f"trainer.steps has no effect beside trainer.epochs={config.trainer.epochs:g}. "
            "Change that, or add trainer.epochs=null."
        )
    for mode in ("predict", "export"):
        if config.mode != mode and composition.is_typed(mode):
            composition.warnings.append(
                f"The {mode}. keys are for mode={mode}, and do nothing here."
            )
