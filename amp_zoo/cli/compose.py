"""Compose and check a job's config from its overrides. Hydra must be initialised."""

import dataclasses
import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amp_zoo.cli.arguments import parse_overrides
from amp_zoo.errors import UserError, nearest, not_a_choice, require_path
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.settings import Settings, absolute, flatten, parse

GROUPS = ("task", "precision", "data", "experiment")
_OTHER_NAMES = {"fp16": "amp", "float16": "amp", "16": "amp", "bfloat16": "amp_bf16", "32": "fp32"}
_TASK_WIRING = ("name", "_target_", "_schema_")
# They describe one use of a checkpoint, and not the weights in it.
_NOT_INHERITED = ("mode", "checkpoint", "input", "device", "precision.backend")


@dataclasses.dataclass(frozen=True)
class Job:
    """One run that the command line asks for, with its config checked."""

    config: RunConfig
    task_class: str  # always from the task's YAML: a stored config never names code to run
    task_config: Settings | dict[str, Any]  # without a schema, the keywords of the class
    output_dir: Path | None
    is_resume: bool
    steps_back: bool  # from the previous checkpoint
    implied_groups: list[str]  # the choices that a stored config made


def group_options(group: str, search_path: Sequence[str] = ()) -> list[str]:
    """Return the choices of a config group, such as the names of all tasks."""
    loader = GlobalHydra.instance().config_loader()
    return loader.get_group_options(group, config_name="config", overrides=list(search_path))


def import_name(dotted: str) -> Any:
    """Import and return the object that a path like `package.module.Class` names."""
    module, _, name = dotted.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot import {dotted}: {error}.") from error


def load_job(texts: Sequence[str]) -> Job:
    """Compose one job. Typed keys win over a stored run's config, which wins over the YAML."""
    typed = {x.key_or_group: x for x in parse_overrides(texts)}
    search_path = [str(x.input_line) for key, x in typed.items() if key == "hydra.searchpath"]
    typed = {key: x for key, x in typed.items() if not key.startswith(("hydra.", "hydra/"))}
    groups = {key: str(typed.pop(key).value()) for key in GROUPS if key in typed}
    resume, checkpoint = (_typed_path(typed, key) for key in ("resume", "checkpoint"))
    steps_back = False
    if resume and resume.is_file():
        folder = RunFolder(resume.parent.parent)
        if resume not in (folder.last_checkpoint, folder.previous_checkpoint):
            raise UserError("resume= takes a run folder. To start from a file, use checkpoint=.")
        resume, steps_back = folder.path, resume == folder.previous_checkpoint
    _allow_imports_from(search_path)

    inherited: dict[str, Any] = {}
    implied: dict[str, str] = {}
    if resume or checkpoint:
        inherited, implied = _inherit(resume, checkpoint, groups)
    for group, option in (implied | groups).items():
        if option not in (options := group_options(group, search_path)):
            if group in implied:
                raise UserError(f"The run has {group}={option}. Give the --config-dir that has it.")
            raise UserError(not_a_choice(group, option, options, _OTHER_NAMES.get(option)))
    if "experiment" in groups and "task" in implied | groups:
        _require_same_task(groups["experiment"], (implied | groups)["task"], search_path)

    choices = [*search_path, *(f"{group}={option}" for group, option in (implied | groups).items())]
    _require_known_keys(typed, flatten(_compose(choices)))
    # `++` sets a key whether or not it exists, and ours all do.
    tree = _compose([*choices, *(f"++{str(x.input_line).lstrip('+')}" for x in typed.values())])
    typed_keys = flatten({key: x.value() for key, x in typed.items()})
    if (chosen := groups.get("task")) and tree["task"].get("name") != chosen:
        raise UserError(
            f"task/{chosen}.yaml must begin with `# @package _global_`, and have "
            f"`name: {chosen}` under `task`."
        )
    tree["experiment"] = groups.get("experiment")
    for key, value in inherited.items():
        if key not in typed_keys:
            _assign(tree, key, value)
    return _check(tree, resume, steps_back, [f"{group}={x}" for group, x in implied.items()])


def _allow_imports_from(search_path: Sequence[str]) -> None:
    """Put each `--config-dir` on `sys.path`, as a user's task may lie beside its YAML file."""
    for override in parse_overrides(search_path):
        for entry in map(str, cast(list[Any], override.value())):
            if entry.startswith("file://") and entry.removeprefix("file://") not in sys.path:
                sys.path.append(entry.removeprefix("file://"))


def _check(
    tree: dict[str, Any], resume: Path | None, steps_back: bool, implied_groups: list[str]
) -> Job:
    """Check a composed config against the task's schema and the run's, and return its job."""
    output_dir, _ = tree.pop("output_dir"), tree.pop("resume")
    output_dir = absolute(output_dir) if output_dir else None
    if resume and output_dir not in (None, resume):
        raise UserError("resume= goes on in place. For a new folder use checkpoint= instead.")
    task, data = tree["task"], tree.get("data", {})
    name, task_class, schema = (task.pop(key, None) for key in _TASK_WIRING)
    if not (name and task_class):
        raise UserError("A task's YAML needs the keys name and _target_ under `task`.")
    values = task | ({"data": data} if data else {})
    task_config = parse(import_name(schema), values, "task") if schema else values
    checked = dict(values) if isinstance(task_config, dict) else task_config.model_dump(mode="json")
    tree |= {"data": checked.pop("data", {}), "task": {"name": name, **checked}}
    config = parse(RunConfig, tree)
    if config.mode != "train" and resume:
        raise UserError(f"resume= goes on training. With mode={config.mode} use checkpoint=.")
    if config.mode in ("evaluate", "predict", "export"):
        require_path(config.checkpoint, "checkpoint")
    if config.mode == "predict":
        require_path(config.input, "input")
    elif config.input:
        raise UserError("input= is for mode=predict. To train on your files, set data.root=.")
    if config.mode not in ("predict", "export") and config.data.get("root"):
        require_path(Path(config.data["root"]), "data.root")
    folder = resume or output_dir
    return Job(config, task_class, task_config, folder, bool(resume), steps_back, implied_groups)


def _inherit(
    resume: Path | None, checkpoint: Path | None, groups: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the stored keys that still apply under the typed groups, and the groups they imply."""
    if resume and checkpoint:
        raise UserError("Give resume= or checkpoint=, not both.")
    if resume:
        stored, dropped = RunFolder(resume).read_config(), []
        if stored.get("mode") != "train":
            raise UserError(f"resume: {resume} holds no training run.")
    else:
        from amp_zoo.runs.checkpoint import Checkpoint  # imports torch

        assert checkpoint is not None
        stored, dropped = Checkpoint.load(checkpoint).config, list(_NOT_INHERITED)
    values = flatten(stored)
    task, data = values.get("task.name"), values.get("data.name")
    if groups.get("task", task) != task:
        raise UserError(f"task={groups['task']}: {resume or checkpoint} is a run of {task}.")
    implied = {"task": str(task)} | ({"data": str(data)} if data else {})
    dropped += [f"task.{key}" for key in _TASK_WIRING] + ["precision.name"] * (
        "precision" in groups
    )
    if groups.get("experiment", values.get("experiment")) != values.get("experiment"):
        # Another recipe replaces all but the network that the weights belong to.
        values = {key: value for key, value in values.items() if key.startswith("task.model.")}
        implied.pop("data", None)
    elif groups.get("data", data) != data:
        values = {key: value for key, value in values.items() if not key.startswith("data.")}
    inherited = {key: value for key, value in values.items() if key not in dropped}
    return inherited, {group: option for group, option in implied.items() if group not in groups}


def _typed_path(typed: Mapping[str, Override], key: str) -> Path | None:
    if key not in typed or not typed[key].value():
        return None
    value = _compose([str(typed[key].input_line).lstrip("+")])[key]  # resolves ${oc.env:...}
    return require_path(absolute(value), key)


def _require_same_task(experiment: str, task: str, search_path: Sequence[str]) -> None:
    recipe_task = _compose([*search_path, f"experiment={experiment}"])["task"]["name"]
    if recipe_task != task:
        raise UserError(f"experiment={experiment} is a recipe for task={recipe_task}, not {task}.")


def _require_known_keys(typed: Mapping[str, Override], known: Mapping[str, Any]) -> None:
    """Refuse a key that the config does not have, and suggest the nearest one that it has."""
    for key in flatten({key: override.value() for key, override in typed.items()}):
        if key in (f"task.{name}" for name in _TASK_WIRING) or key == "data.name":
            group = key.split(".")[0]
            raise UserError(f"{key} cannot be set. Choose with {group}=NAME.")
        if key in known:
            continue
        if inside := [name for name in known if name.startswith(f"{key}.")]:
            raise UserError(f"{key} is a section. Set a key in it, such as {inside[0]}.")
        same_ending = [name for name in known if f".{key}." in f".{name}."]
        hint = (
            f" Did you mean '{same_ending[0]}'?" if same_ending else nearest(key, [*known, *GROUPS])
        )
        raise UserError(f"{key} is not a key.{hint}")


def _compose(overrides: Sequence[str]) -> dict[str, Any]:
    try:
        tree = OmegaConf.to_container(hydra.compose("config", list(overrides)), resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause = f": {error.__cause__}".splitlines()[0] if error.__cause__ else ""
        raise UserError(str(error).strip().splitlines()[0] + cause) from error
    assert isinstance(tree, dict)
    return {str(key): value for key, value in tree.items()}


def _assign(tree: dict[str, Any], dotted_key: str, value: Any) -> None:
    *sections, name = dotted_key.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
    tree[name] = value
