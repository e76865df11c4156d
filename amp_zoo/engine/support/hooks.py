"""Bring what a task's hooks return into one form, or say what they should return."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Losses, Part, Predictor, Progress, Samples
from amp_zoo.errors import UserError


@dataclasses.dataclass(frozen=True)
class LossPart:
    """The loss terms of one backward pass."""

    terms: Losses
    parameters: list[nn.Parameter] | None  # those that get its gradients; None is all
    is_only_part: bool  # a generator does not say beforehand which of its parts is the last

    def total(self, only_term: str | None = None) -> Tensor:
        """Return the sum of the terms, in fp32."""
        chosen = [loss for name, loss in self.terms.items() if only_term in (None, name)]
        return sum(chosen, start=torch.zeros(()))


def loss_parts(task: Task, batch: Any, progress: Progress) -> Iterator[LossPart]:
    """Yield the parts of `task.losses`. Each is computed only when it is asked for."""
    returned = task.losses(batch, progress)
    if not isinstance(returned, Iterator):
        yield _as_part(returned, is_only_part=True)
        return
    for yielded in returned:
        yield _as_part(yielded, is_only_part=False)


def _as_part(given: Any, is_only_part: bool) -> LossPart:
    part = given if isinstance(given, Part) else Part(given)
    terms = part.losses if isinstance(part.losses, Mapping) else {"loss": part.losses}
    for name, loss in terms.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else _kind(loss)
            raise UserError(
                f"losses() must return a scalar tensor, or a dict of them, but '{name}' is {what}."
            )
    if part.parameters is None:
        return LossPart(terms, None, is_only_part)
    if inspect.isgenerator(part.parameters) and part.parameters.gi_frame is None:
        raise UserError("A Part's parameters are a generator that is used up. Make them a list.")
    trained = [parameter for parameter in part.parameters if parameter.requires_grad]
    # The all-reduce needs a backward pass into all parameters, so it cannot overlap with this one.
    return LossPart(terms, trained, is_only_part=False)


def optimizers_of(returned: Any) -> dict[str, Optimizer]:
    """Name what `task.optimizers` returned: one optimiser, a list of them, or a dict."""
    if isinstance(returned, Mapping):
        named = dict(returned)
    elif isinstance(returned, list | tuple):
        named = {str(index): optimizer for index, optimizer in enumerate(returned)}
    else:
        named = {"model": returned}
    for optimizer in named.values():
        if not hasattr(optimizer, "param_groups"):
            raise UserError(
                "optimizers() must return an optimiser, or a dict of them, not "
                f"{_kind(optimizer)}. Make a scheduler an attribute of the task, and step it in "
                "after_step()."
            )
    return named


def samples_of(returned: Any, hook: str) -> Samples:
    """Return the data set that `hook` returned, if the engine can load samples from it by index."""
    if isinstance(returned, DataLoader):
        raise UserError(
            f"{hook}() returned a DataLoader. Return its data set, `loader.dataset`: amp_zoo "
            "shuffles and batches it, so that a run can resume exactly. Give batch_size and "
            "workers to the Trainer, and make a collate_fn the task's collate()."
        )
    is_indexed = hasattr(returned, "__len__") and hasattr(returned, "__getitem__")
    if isinstance(returned, IterableDataset) or not is_indexed:
        raise UserError(
            f"{hook}() returned {_kind(returned)}. Return a map-style data set, with __len__ and "
            "__getitem__, such as list(dataset): a run resumes exactly by loading samples by "
            "index. If samples are generated, __getitem__ may ignore its index, as it is seeded."
        )
    return returned


def predictor_of(task: Task, purpose: str, instead: str) -> Predictor:
    """Return the task's predictor. If it has none, refuse `purpose`, and suggest `instead`."""
    if not isinstance(predictor := task.predictor(), Predictor):
        raise UserError(
            f"{purpose} needs to know the inputs of {type(task).__name__}, and their pre- and "
            f"post-processing. Give it a method predictor() that returns an amp_zoo.Predictor. "
            f"{instead}"
        )
    return predictor


def require_finite(prediction: Tensor, name: object) -> None:
    """Refuse a prediction with an inf or a NaN, which would be written as black or as class 0."""
    if not torch.compiler.is_exporting() and not prediction.isfinite().all():
        raise UserError(f"The result for {name} is not finite. Try precision=fp32.")


def _kind(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
