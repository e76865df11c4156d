"""The flags that print and run nothing, such as `--help`, `--cfg` and `--info`."""

import contextlib
import importlib.metadata
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from omegaconf import OmegaConf

from amp_zoo.cli import completion
from amp_zoo.cli.arguments import Arguments
from amp_zoo.cli.compose import Job
from amp_zoo.cli.composition import Composition
from amp_zoo.cli.configs import config_folders, hydra_app, hydra_initialised, searching
from amp_zoo.cli.help import help_text
from amp_zoo.cli.keys import TASK_WIRING, suggest
from amp_zoo.cli.plan import Plan
from amp_zoo.errors import UserError
from amp_zoo.settings.trees import assign, flatten, remove


def show(arguments: Arguments, folders: Sequence[Path]) -> bool:
    """Print what a flag asks for. Return False if the command has no such flag."""
    if arguments.shell_completion:
        _complete(" ".join(arguments.overrides))
    elif arguments.help:
        with hydra_initialised(folders):
            print(help_text())
    elif arguments.version:
        print(f"amp_zoo {_version()}\nHydra {hydra.__version__}")
    elif arguments.hydra_help:
        _ask_hydra(arguments, "--hydra-help")
    elif arguments.info or arguments.cfg:
        _show_config(arguments, folders)
    else:
        return False
    return True


def _version() -> str:
    try:
        return importlib.metadata.version("amp_zoo")
    except importlib.metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"


def _complete(request: str) -> None:
    if request not in completion.QUERIES:
        return print(completion.script(request))
    typed = completion.typed_arguments(os.environ.get("COMP_LINE", ""))
    arguments = Arguments.parse(typed.split())
    os.environ["COMP_LINE"] = f"amp_zoo {typed}"  # Hydra knows no `python -m`
    with searching(config_folders(arguments)):
        return _ask_hydra(arguments, "--shell-completion", request)


def _show_config(arguments: Arguments, folders: Sequence[Path]) -> None:
    """Print each job's config as it was checked, or Hydra's, or how Hydra composes them."""
    with hydra_initialised(folders):
        plan = Plan(arguments)
        jobs = plan.checked_jobs() if arguments.cfg in ("job", "all") else []
    if arguments.info:
        return _ask_hydra(arguments, f"--info={arguments.info}", *plan.first.all_overrides)
    trees = [
        (_hydra_config(job.composition, arguments.resolve) if arguments.cfg == "all" else {})
        | _job_config(job, arguments.resolve)
        for job in jobs
    ] or [_hydra_config(plan.first, arguments.resolve)]
    return print("---\n".join(_as_yaml(tree, arguments.package) for tree in trees), end="")


def _ask_hydra(arguments: Arguments, *words: str) -> None:
    root = logging.getLogger()
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, root, "handlers", list(root.handlers))  # Hydra prints by logging
        undo.callback(root.setLevel, root.level)
        undo.enter_context(contextlib.suppress(SystemExit))  # its way to end a help text
        app = undo.enter_context(hydra_app(lambda _: None, arguments.config_name, words))
        app()


def _job_config(job: Job, resolve: bool) -> dict[str, Any]:
    """Return a job's whole config, which can be saved and given as `--config-name`."""
    composition, tree = job.composition, job.config.model_copy(update={"unresolved": {}}).to_dict()
    composed = composition.values(composition.config)
    wiring = {key: composed["task"][key] for key in TASK_WIRING if key in composed["task"]}
    tree["task"] = wiring | tree["task"]
    tree |= {key: composed.get(key) for key in ("resume", "output_dir", "trust_code")}
    if not resolve:
        for key, value in composition.unresolved.items():
            if "${" in str(value):
                assign(tree, key, value)
    return tree


def _hydra_config(composition: Composition, resolve: bool) -> dict[str, Any]:
    section = composition.resolve("hydra") if resolve else composition.config.hydra
    values = yaml.safe_load(OmegaConf.to_yaml(section))  # which spells its enums
    return {"hydra": {name: x for name, x in values.items() if not name.endswith("help")}}


def _as_yaml(tree: dict[str, Any], package: str | None) -> str:
    """Format a config, or the section or value that `--package` selects, as Hydra does."""
    if package in (None, "_global_"):
        return yaml.safe_dump(tree, sort_keys=False)
    assert package is not None
    hint = suggest(package, flatten(tree))
    if not (selected := remove(tree, package)):
        raise UserError(f"--package {package}: the config has no such key.{hint}")
    if not isinstance(selected[package], dict | list):
        return f"{selected[package]}\n"
    return f"# @package {package}\n{yaml.safe_dump(selected[package], sort_keys=False)}"
