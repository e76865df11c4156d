"""The flags that print and run nothing: `--cfg`, `--info`, `--hydra-help` and `--version`."""

import argparse
import contextlib
import importlib.metadata
import logging
from collections.abc import Iterator
from typing import Any

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from omegaconf import OmegaConf

from amp_zoo.cli.arguments import Arguments
from amp_zoo.cli.compose import Job
from amp_zoo.cli.composition import Composition
from amp_zoo.cli.configs import running_hydra
from amp_zoo.cli.keys import TASK_WIRING, suggest
from amp_zoo.cli.plan import Plan
from amp_zoo.errors import UserError
from amp_zoo.settings.trees import assign, flatten, remove


def versions() -> None:
    try:
        own = importlib.metadata.version("amp_zoo")
    except importlib.metadata.PackageNotFoundError:
        own = "(a checkout that is not installed)"
    print(f"amp_zoo {own}\nHydra {hydra.__version__}")


def hydra_help() -> None:
    with _root_logger_restored():
        running_hydra().hydra_help(None, get_args_parser(), argparse.Namespace(overrides=[]))


def info(composition: Composition, topic: str) -> None:
    """Let Hydra print how it composes a config, which need not pass our checks."""
    overrides = [*(str(x.input_line) for x in composition.hydra_overrides), *composition.overrides]
    with _root_logger_restored():
        running_hydra().show_info(topic, composition.files.name, overrides)


def configs(plan: Plan, arguments: Arguments) -> None:
    """Print Hydra's config, or each job's as it was checked, or both."""
    if arguments.cfg == "hydra":
        trees = [_hydra_config(plan.first, arguments.resolve)]
    else:
        trees = [
            (_hydra_config(job.composition, arguments.resolve) if arguments.cfg == "all" else {})
            | _job_config(job, arguments.resolve)
            for job in plan.checked_jobs()
        ]
    print("---\n".join(_as_yaml(tree, arguments.package) for tree in trees), end="")


def _job_config(job: Job, resolve: bool) -> dict[str, Any]:
    """Return a job's whole config, which can be saved and given as `--config-name`."""
    composition, tree = job.composition, job.config.to_dict()
    composed = composition.resolve(composition.config)
    wiring = {key: composed["task"][key] for key in TASK_WIRING if key in composed["task"]}
    tree["task"] = wiring | tree["task"]
    tree |= {key: composed.get(key) for key in ("resume", "output_dir")}
    tree["trust_code"] = composed.get("trust_code", False)
    if not resolve:
        for key, value in flatten(composition.unresolved()).items():
            if "${" in str(value):
                assign(tree, key, value)
    return tree


def _hydra_config(composition: Composition, resolve: bool) -> dict[str, Any]:
    section = composition.config.hydra
    names = [str(name) for name in section if name not in ("help", "hydra_help")]
    tree: dict[str, Any] = {"hydra": yaml.safe_load(OmegaConf.to_yaml(section))}
    tree["hydra"] = {name: tree["hydra"][name] for name in names}
    for key, value in flatten(tree).items():
        if resolve and "${" in str(value):
            with contextlib.suppress(UserError):  # hydra.job.num, say, is set when a job starts
                value = composition.resolve(composition.config, key)
                is_list = OmegaConf.is_config(value)
                assign(tree, key, OmegaConf.to_container(value, resolve=True) if is_list else value)
    return tree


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


@contextlib.contextmanager
def _root_logger_restored() -> Iterator[None]:
    """Undo the logging that Hydra sets up to print."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
