"""`task.extra_losses`: a user's loss terms, beside the built-in ones."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from amp_zoo.errors import UserError
from amp_zoo.tasks.own_parts.building import build, describe, trial_run
from amp_zoo.tasks.own_parts.config import LOSS_WEIGHT, Section

log = logging.getLogger(__name__)

_KEY = "task.extra_losses"
_RESERVED = ("total",)  # the engine logs the sum of all terms under this name


class ExtraLosses(nn.Module):
    """Computes the user's weighted terms, by name. They are frozen, and stay in eval mode.

    A task holds it as `own_terms`, and adds `fp32_set` to its own. With no terms, it returns {}.

    Args:
        sections: The value of `task.extra_losses`.
        built_in: The names of the task's own terms, which the user's must not take.
    """

    def __init__(
        self, sections: Mapping[str, Section | None] | None, built_in: Collection[str]
    ) -> None:
        super().__init__()
        self._weights: dict[str, float] = {}
        self._warned_of: set[str] = set()
        for name, section in (sections or {}).items():
            if section is None:
                continue
            key, arguments = f"{_KEY}.{name}", dict(section)
            if name in (*built_in, *_RESERVED) or hasattr(self, name) or "." in name:
                raise UserError(f"{key}: the name '{name}' is taken. Choose another.")
            self._weights[name] = arguments.pop(LOSS_WEIGHT, 1.0)
            term = build(arguments, key, may_be_function=True)
            if not callable(term):
                raise UserError(
                    f"{key}: {section['_target_']} returned {describe(term)}, which cannot be "
                    f"called. If it is the loss itself, add +{key}._partial_=true"
                )
            self.add_module(name, term if isinstance(term, nn.Module) else _Function(term))
        self.requires_grad_(False).eval()

    def __bool__(self) -> bool:
        return bool(self._weights)

    @property
    def fp32_set(self) -> tuple[str, ...]:
        """The patterns that keep the terms in fp32."""
        return ("own_terms",) if self._weights else ()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def check(self, inputs: Sequence[Any], arguments: str) -> None:
        """Give each term a trial run. `arguments` names the inputs, like "(prediction, target)"."""
        contract = f"a term takes {arguments}, and returns a scalar tensor."
        for name, term in self.named_children():
            # Through `forward`, so that it is not tried in train mode, which it is never in.
            trial_run(term.forward, inputs, f"{_KEY}.{name}", contract, _is_scalar)

    def _warn_if_constant(self, name: str, value: Tensor, inputs: Sequence[Any]) -> None:
        """Warn once of a term that cannot train the network, as one computed in NumPy."""
        if torch.compiler.is_compiling() or value.requires_grad or name in self._warned_of:
            return
        if torch.is_grad_enabled() and _has_gradient(inputs[0]):
            self._warned_of.add(name)
            log.warning("%s.%s has no gradient in this step, so it trains nothing.", _KEY, name)

    def forward(self, *inputs: Any) -> dict[str, Tensor]:
        terms = {name: self._weights[name] * term(*inputs) for name, term in self.named_children()}
        for name, value in terms.items():
            self._warn_if_constant(name, value, inputs)
        return terms


class _Function(nn.Module):
    """A plain function as a module, so that the diagnoser can name it."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Tensor:
        return self.function(*inputs)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


def _has_gradient(prediction: Tensor | Mapping[str, Tensor]) -> bool:
    tensors = prediction.values() if isinstance(prediction, Mapping) else [prediction]
    return any(x.requires_grad for x in tensors)
