"""Instantiate a user's part, give it a trial run, and word what goes wrong in one line."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra.utils
import torch
from hydra.errors import InstantiationException
from torch import Tensor, nn

from amp_zoo.engine.support.buffers import BufferSnapshot
from amp_zoo.errors import UserError, first_line, nearest
from amp_zoo.precision.random_state import generators_restored
from amp_zoo.probe.frames import Owner, owner_of
from amp_zoo.tasks.own_parts.config import Section


def build(section: Section, key: str, may_be_function: bool = False) -> Any:
    """Instantiate the section of the config key `key`.

    With `may_be_function`, a function that needs more arguments than the section has is not called.
    It is the part itself, as with `_partial_`.
    """
    if str(Path.cwd()) not in sys.path:  # only `python -m` puts it there
        sys.path.append(str(Path.cwd()))
    try:
        partial = hydra.utils.instantiate({"_convert_": "all", **section, "_partial_": True})
        if section.get("_partial_") or (may_be_function and _needs_arguments(partial)):
            return partial
        return partial()
    except Exception as error:  # the user's code can raise anything
        raise UserError(f"{key}: cannot build {section['_target_']}. {explain(error)}") from error


def _needs_arguments(partial: Any) -> bool:
    if not inspect.isfunction(partial.func):
        return False
    try:
        inspect.signature(partial.func).bind(*partial.args, **partial.keywords)
    except TypeError:
        return True
    return False


def trial_run(
    part: Callable[..., Any],
    inputs: Sequence[Any],
    key: str,
    contract: str,
    fits: Callable[[Any], bool],
) -> Any:
    """Call `part(*inputs)`, refuse it unless its output `fits`, and return that output.

    A module is tried in eval mode, whose output is returned, and in train mode. Its buffers and
    modes, and the random numbers, are left as they were. `contract` is a sentence, for the message.
    """

    def call() -> Any:
        given = f"{key}: {contract} Given {' and '.join(map(describe, inputs))}, it"
        try:
            output = part(*inputs)
        except Exception as error:
            raise UserError(f"{given} raised {explain(error)}") from error
        if not fits(output):
            raise UserError(f"{given} returned {describe(output, with_range=True)}.")
        return output

    with torch.no_grad(), generators_restored(torch.device("cpu")):
        if not isinstance(part, nn.Module):
            return call()
        with _in_mode(part, training=False):
            output = call()  # first, as it gives a lazy module the buffers to save
        buffers = BufferSnapshot(part)
        buffers.save()
        try:
            with _in_mode(part, training=True):
                call()
        finally:
            buffers.restore()
        return output


def dummy_images(*shape: int) -> Tensor:
    """Return noise in [0, 1] for a trial run, without using the global random numbers."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def _in_mode(network: nn.Module, training: bool) -> Iterator[None]:
    before = {module: module.training for module in network.modules()}
    network.train(training)
    try:
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


def describe(value: Any, with_range: bool = False) -> str:
    """Describe a value by its tensors' shapes, like "[a tensor (2, 3), a str]"."""
    if isinstance(value, Tensor):
        dtype = "" if value.dtype == torch.float32 else f"{value.dtype} ".removeprefix("torch.")
        text = f"{'an' if dtype.startswith('int') else 'a'} {dtype}tensor {tuple(value.shape)}"
        if with_range and value.numel() and value.is_floating_point():
            text += f" from {value.min():.3g} to {value.max():.3g}"
        return text
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{k}: {describe(v, with_range)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(describe(item, with_range) for item in value) + "]"
    return "None" if value is None else f"a {type(value).__name__}"


def explain(error: BaseException) -> str:
    """Word an error as one sentence, with the last line of the user's code that it came through."""
    while error.__cause__ and _is_hydras_wrapping(error):
        error = error.__cause__
    files = [(x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__)]
    own = [(file, line) for file, line in files if owner_of(file) is Owner.USER]
    places = [f"{file}:{line}" for file, line in own if not file.startswith("<")]
    if isinstance(error, ModuleNotFoundError) and not places:
        parent, _, name = str(error.name).rpartition(".")
        if parent in sys.modules:
            return f"{parent} has no '{name}'.{nearest(name, dir(sys.modules[parent]))}"
        return f"There is no module '{error.name}'. Put it in the working folder or --config-dir."
    place = f" at {places[-1]}" if places else ""
    return f"{type(error).__name__}{place}: {first_line(error)}."


def _is_hydras_wrapping(error: BaseException) -> bool:
    is_lookup = isinstance(error, ImportError) and str(error).startswith("Error loading")
    return is_lookup or isinstance(error, InstantiationException)
