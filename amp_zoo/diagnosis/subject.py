"""The model under diagnosis: run it once, forward and backward, from the state it came in."""

import contextlib
import dataclasses
import functools
import glob
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.snapshot import Snapshot
from amp_zoo.diagnosis.trace import Handler, MeasurementError, Trace
from amp_zoo.errors import UserError
from amp_zoo.precision.fp32_set import Fp32Set
from amp_zoo.precision.tensors import model_device
from amp_zoo.precision.torch_private import intercepted, is_transformed, unobserved

LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_SAMPLED = 2048

Autocast = Callable[[], torch.autocast]
# Yields each part's named losses, and the parameters that they train (None for all).
Objective = Callable[[Autocast], Iterable[tuple[Mapping[str, Tensor], list[nn.Parameter] | None]]]


@dataclasses.dataclass
class Outcome:
    trace: Trace
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    loss_dtypes: dict[str, torch.dtype] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # unscaled
    layer_inputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # a sample of each
    error: Exception | None = None


class Subject:
    def __init__(self, model: nn.Module, objective: Objective) -> None:
        self.model, self._objective = model, objective
        self.modules = dict(model.named_modules())
        self.device = model_device(model)
        self.snapshot = Snapshot(model, self.device)
        self.passes = 0

    def run(
        self,
        handler: Handler,
        dtype: torch.dtype | None = None,
        keep: Iterable[str] = (),
        scale: float = 1.0,
        prepare: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """`handler` runs each op. What `prepare` changes, like hooks or weights, is undone."""
        self.passes += 1
        outcome = Outcome(Trace(handler))
        autocast = functools.partial(torch.autocast, self.device.type, dtype, dtype is not None)
        fp32_set = Fp32Set(self.model, map(glob.escape, keep), self.device.type)
        try:
            torch.clear_autocast_cache()
            self.model.zero_grad(set_to_none=True)
            prepare()
            outcome.trace.follow(self.modules)
            for name, module in self.modules.items():
                if isinstance(module, LAYERS):
                    module.register_forward_pre_hook(functools.partial(_sample, outcome, name))
            self._backpropagate(outcome, autocast, scale)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            if dtype is None:
                raise
            outcome.error = error
        finally:
            torch.clear_autocast_cache()
            fp32_set.remove()
            self.snapshot.restore()  # this also removes the hooks
        if failure := outcome.trace.own_error:
            raise MeasurementError(f"The diagnoser could not measure: {failure}") from failure
        return outcome

    def _backpropagate(self, outcome: Outcome, autocast: Autocast, scale: float) -> None:
        trained: dict[str, Tensor] = dict(self.model.named_parameters())
        with contextlib.ExitStack() as undo:
            others: list[Tensor] = []
            with intercepted(outcome.trace):
                for losses, parameters in self._objective(autocast):
                    terms = [x.float().reshape(()) for x in losses.values()]
                    for (name, loss), term in zip(losses.items(), terms, strict=True):
                        outcome.losses[name] = outcome.losses.get(name, 0.0) + term.item()
                        outcome.loss_dtypes[name] = loss.dtype
                    total = sum(terms, start=torch.zeros(())) * scale
                    if total.requires_grad and parameters != [] and math.isfinite(total.item()):
                        for leaf in _other_leaves(total, [*trained.values(), *others]):
                            undo.callback(setattr, leaf, "grad", leaf.grad)
                            leaf.grad = None
                            others.append(leaf)
                        # A tensor that loss_fn closes over may have a graph, for every pass to use.
                        total.backward(inputs=parameters, retain_graph=True)
            if not any(x.requires_grad for x in trained.values()):  # as when a picture is optimised
                trained = {f"tensor {number}": leaf for number, leaf in enumerate(others)}
            outcome.gradients = {
                name: x.grad.detach().to_dense() / scale
                for name, x in trained.items()
                if x.grad is not None
            }


def whole_loss(model: nn.Module, loss_fn: Callable[[Any], Any]) -> Objective:
    def objective(autocast: Autocast) -> Iterator[tuple[Mapping[str, Tensor], None]]:
        with autocast():
            result = loss_fn(model)
        losses = result if isinstance(result, Mapping) else {"loss": result}
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss)
                raise UserError(
                    f"loss_fn must return a scalar tensor, or a dict of them: {name} has {found}."
                )
        yield {str(name): loss for name, loss in losses.items()}, None

    return objective


def _sample(outcome: Outcome, name: str, module: nn.Module, args: Any) -> None:
    is_plain = bool(args) and isinstance(args[0], Tensor) and not is_transformed(args[0])
    if is_plain and name not in outcome.layer_inputs:
        with unobserved():
            flat = args[0].detach().to_dense().flatten()
            outcome.layer_inputs[name] = flat[:: len(flat) // _SAMPLED | 1].to(
                torch.float32, copy=True
            )


def _other_leaves(loss: Tensor, known: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors besides `known` whose `.grad` a backward pass would write."""
    known_ids, seen, waiting = set(map(id, known)), set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in known_ids:
                yield leaf
