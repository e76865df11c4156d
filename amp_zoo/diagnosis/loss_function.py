"""Turn a user's `loss_fn` into an objective, whatever form its result has."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from amp_zoo.diagnosis.model_subject import Autocast, LossesWithExtras, Objective
from amp_zoo.errors import UserError


def as_objective(root: nn.Module, compute: Callable[[], Any]) -> Objective:
    """Return the objective of one part whose losses `compute()` returns."""

    def objective(autocast: Autocast) -> Iterator[tuple[Mapping[str, Tensor], None]]:
        with autocast():
            result = compute()
        root.zero_grad(set_to_none=True)  # those of a backward() inside loss_fn are not scaled
        yield _split(result), None

    return objective


def _split(result: Any) -> LossesWithExtras:
    """Separate the loss terms from all else that `loss_fn` returned."""
    extras: Any = {}
    if isinstance(result, tuple | list) and result:
        result, *extras = result
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if isinstance(result, Mapping) and "loss" in terms and not all(map(_is_scalar, terms.values())):
        terms = {"loss": result["loss"]}  # a model's whole output, like those of transformers
        rest = {name: x for name, x in result.items() if name != "loss"}
        extras = [rest, *extras] if extras else rest
    for name, term in terms.items():
        if not _is_scalar(term):
            what = f"has shape {tuple(term.shape)}" if isinstance(term, Tensor) else None
            raise UserError(
                "loss_fn must return a scalar tensor, a dict of them, or (loss, extras): "
                f"{name} {what or f'is a {type(term).__name__}'}."
            )
    losses = LossesWithExtras({str(name): term for name, term in terms.items()})
    losses.extras = extras
    return losses


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
