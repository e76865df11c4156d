"""A stage's optimisers as one: their gradient norms, clipping, learning rates and saved state."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp_zoo.precision.tensors import HALF_DTYPES, stored_values

log = logging.getLogger(__name__)

_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")  # what schedulers change in a group


class Optimizers:
    """Named optimisers that step together.

    Each parameter group's `lr` belongs to the task, which may change it with a torch scheduler.
    The task's `learning_rate_factor` multiplies it only for the moment of the update.
    """

    def __init__(self, task: nn.Module, by_name: Mapping[str, Optimizer]) -> None:
        self._task, self._by_name = task, dict(by_name)
        self._initial = {name: self._schedule(x) for name, x in by_name.items()}
        for optimizer in self.values():
            _unfuse_half_sgd_on_a_cpu(optimizer)

    def values(self) -> Iterable[Optimizer]:
        return self._by_name.values()

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for optimizer in self.values() for parameter in _parameters(optimizer)]

    def have_gradients(self) -> bool:
        groups = (group for optimizer in self.values() for group in optimizer.param_groups)
        return any(x.grad is not None for group in groups for x in group["params"])

    def gradient_norms(self) -> dict[str, Tensor]:
        """Return the L2 norm of each optimiser's gradients, in fp32, on the device."""
        return {
            name: get_total_norm(
                [
                    stored_values(x.grad).float()
                    for x in _parameters(optimizer)
                    if x.grad is not None
                ]
            )
            for name, optimizer in self._by_name.items()
        }

    def clip(
        self, max_norm: float | None, norms: Mapping[str, Tensor], on_host: Mapping[str, float]
    ) -> None:
        """Clip each optimiser's gradients to `max_norm`. Those within it cost no kernel launch."""
        for name, optimizer in self._by_name.items():
            if max_norm is not None and on_host[name] > max_norm:
                clip_grads_with_norm_(_parameters(optimizer), max_norm, norms[name])

    def learning_rates(self, factor: float) -> dict[str, list[float]]:
        """Return each parameter group's rate times `factor`, by optimiser."""
        return {
            name: [group["lr"] * factor for group in optimizer.param_groups]
            for name, optimizer in self._by_name.items()
        }

    def step(self, learning_rates: Mapping[str, list[float]]) -> None:
        """Update the weights at these rates, and then put the task's own rates back."""
        for name, optimizer in self._by_name.items():
            tasks_rates = [group["lr"] for group in optimizer.param_groups]
            _set_rates(optimizer, learning_rates[name])
            optimizer.step()
            _set_rates(optimizer, tasks_rates)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Return each optimiser's moments, and whatever a scheduler of the task's has changed."""
        states = {}
        for name, optimizer in self._by_name.items():
            states[name] = _layout(optimizer) | {"state": optimizer.state_dict()["state"]}
            schedule = self._schedule(optimizer)
            if schedule["schedulers"] or schedule["groups"] != self._initial[name]["groups"]:
                states[name] |= {"schedule": schedule, "initial_schedule": self._initial[name]}
        return states

    def fits(self, states: Mapping[str, Mapping[str, Any]]) -> bool:
        """Return whether `states` came from optimisers of the same names, kinds and sizes."""
        return states.keys() == self._by_name.keys() and all(
            _layout(optimizer).items() <= states[name].items()
            for name, optimizer in self._by_name.items()
        )

    def load_state_dict(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        """Load `state_dict()`. Hyperparameters that no scheduler has changed follow the config."""
        for name, optimizer in self._by_name.items():
            stored = states[name]
            optimizer.load_state_dict(optimizer.state_dict() | {"state": stored["state"]})
            if "schedule" in stored:
                self._load_schedule(name, stored["schedule"], stored["initial_schedule"])

    def _schedule(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return an optimiser's schedulable hyperparameters, and the states of its schedulers."""
        groups = [{key: x[key] for key in _SCHEDULED if key in x} for x in optimizer.param_groups]
        schedulers = {
            path: x.state_dict() for path, x in _schedulers(self._task, optimizer).items()
        }
        # A copy, because a scheduler changes a rate that is a tensor in place.
        return copy.deepcopy(_storable({"groups": groups, "schedulers": schedulers}))

    def _load_schedule(self, name: str, last: Mapping[str, Any], first: Mapping[str, Any]) -> None:
        """Go on from the stored schedule `last`, which began as `first`."""
        optimizer = self._by_name[name]
        groups = zip(optimizer.param_groups, last["groups"], first["groups"], strict=False)
        for group, values, initial in groups:
            group.update({key: x for key, x in values.items() if x != initial.get(key)})
        schedulers = _schedulers(self._task, optimizer)
        for path in schedulers.keys() & last["schedulers"].keys():
            schedulers[path].load_state_dict(last["schedulers"][path])
        if not schedulers or schedulers.keys() != last["schedulers"].keys():
            log.warning(
                "The task changes the learning rate of '%s', which goes on from its stored value. "
                "A scheduler is resumed only if optimizers() makes it an attribute of the task.",
                name,
            )
        elif repr(self._initial[name]["schedulers"]) != repr(first["schedulers"]):
            log.warning(
                "The scheduler of '%s' is now built with other settings, but goes on with its "
                "stored ones. For the new ones, start a new run from this one's weights.",
                name,
            )


def _unfuse_half_sgd_on_a_cpu(optimizer: Optimizer) -> None:
    """Avoid a kernel that in torch 2.11 leaves half weights as they are, without an error."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        if group["fused"] and any(x.is_cpu and x.dtype in HALF_DTYPES for x in group["params"]):
            group["fused"] = False


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _set_rates(optimizer: Optimizer, rates: Iterable[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate


def _layout(optimizer: Optimizer) -> dict[str, Any]:
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    return {"kind": type(optimizer).__name__, "group_sizes": sizes}


def _schedulers(task: nn.Module, optimizer: Optimizer) -> dict[str, LRScheduler]:
    """Find an optimiser's schedulers among all modules' attributes, also in a list or a dict."""
    found = {}
    for module_name, module in task.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, list | tuple):
                value = dict(enumerate(value))
            for key, member in value.items() if isinstance(value, dict) else [("", value)]:
                steps_it = getattr(member, "__dict__", {}).get("optimizer") is optimizer
                if steps_it and hasattr(member, "state_dict") and not isinstance(member, nn.Module):
                    found[f"{module_name}.{attribute}.{key}".strip(".")] = member
    return found


def _storable(value: Any) -> Any:
    """Return `value` as a checkpoint can hold it. Functions and other objects are left out.

    A scheduler gets those from its constructor again.
    """
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items() if _is_data(item)}
    if isinstance(value, list | tuple):
        items = [_storable(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, dict | Tensor | np.generic | np.ndarray | float | int | str | None)
