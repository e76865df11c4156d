"""Run the model under diagnosis once, forward and backward, and then undo what that changed."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amp_zoo.diagnosis.budget import Budget
from amp_zoo.diagnosis.noise import Noise
from amp_zoo.diagnosis.outputs import OutputRecorder
from amp_zoo.diagnosis.snapshot import Snapshot
from amp_zoo.diagnosis.subject import Outcome, Subject
from amp_zoo.diagnosis.survey import Survey
from amp_zoo.diagnosis.trace import Handler, Trace, as_handler
from amp_zoo.errors import UserError
from amp_zoo.precision import torch_private, user_autocast
from amp_zoo.precision.fp32_set import Fp32Set, match_modules
from amp_zoo.precision.tensors import HALF_DTYPES, model_device
from amp_zoo.precision.torch_private.ops import facts_of
from amp_zoo.probe.graph import leaf_nodes_of
from amp_zoo.probe.objects import crawl, is_a
from amp_zoo.probe.ops import written_arguments

Autocast = Callable[[], Any]  # returns the context manager that a forward pass runs in
# Yields each part's named losses, and the parameters that they train (None for all).
Objective = Callable[[Autocast], Iterable[tuple[Mapping[str, Tensor], list[nn.Parameter] | None]]]

_DEPTH, _MOST_ITEMS = 5, 1000  # of the search for modules in what loss_fn closes over
_ONLY_THE_LOSS = "Let it only compute and return the loss: diagnose calls backward() itself."


class LossesWithExtras(dict[str, Tensor]):
    """Named losses, with what else `loss_fn` returned."""

    extras: Any = None


class ModelSubject(Subject):
    """The model and its objective.

    Args:
        model: The modules that findings can name.
        objective: Computes the losses.
        budget: Counts the passes.
        users_set: For a user's own loop, the fp32 set that it already has. Half passes then use
            `amp_zoo.autocast`. With None they keep a set in force throughout, as the engine does.
        variables: What `loss_fn` closes over, by name. Modules and generators in it are restored.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        budget: Budget,
        users_set: Sequence[str] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(dict(model.named_modules()), model_device(model), budget, users_set)
        self.model = model
        self._objective, self._variables = objective, variables or {}
        self._snapshot = Snapshot()
        self._snapshot.add_global_generators(self.device)
        self._snapshot.add(model)
        for value in self._variables.values():
            self._snapshot.add(value, depth=0)
        for _, value in crawl(self._variables.items(), _DEPTH, _MOST_ITEMS):
            if is_a(value, nn.Module):
                self._snapshot.add(value)

    def for_evaluation(self) -> "ModelSubject":
        """Return a subject that runs the same objective in eval mode, without gradients."""
        other = copy.copy(self)
        other.is_evaluating = other.sets_eval_mode = True
        return other

    def survey(self, dtype: torch.dtype) -> Survey:
        return Survey(self.modules, dtype)

    def name_of(self, foreign_module: nn.Module) -> str:
        """Return the name under which `loss_fn` knows a module, or else that of its class."""
        names = (name for name, value in self._variables.items() if value is foreign_module)
        return next(names, type(foreign_module).__name__)

    def run(
        self,
        handler: Handler | None,
        dtype: torch.dtype | None = None,
        keep: Sequence[str] = (),
        scale: float = 1.0,
        prepare: Callable[[Trace], None] = lambda trace: None,
        noise: Noise | None = None,
        upcast_weights: bool = True,
    ) -> Outcome:
        """Run one pass. With `upcast_weights`, half weights become fp32 where AMP needs that."""
        trace = Trace(handler or as_handler(), self.modules)
        outcome = Outcome(trace, scale)
        with self._one_pass(trace), contextlib.ExitStack() as undo:
            undo.callback(self._snapshot.restore)
            undo.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            self.model.zero_grad(set_to_none=True)
            if upcast_weights:
                self._upcast_half_weights([""] if dtype is None else keep)
            if self.sets_eval_mode:
                _set_eval_mode(self.modules.values())
            self._protect(trace, undo)
            prepare(trace)
            if noise:
                noise.apply(self.model, trace)
            outcome.take_outputs_from(recorder := OutputRecorder(trace))
            autocast = self._autocast(trace, dtype, keep, undo)
            undo.enter_context(trace.following_modules())
            try:
                self._run_objective(outcome, autocast, recorder, is_plain=handler is None)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                outcome.error = error
        return outcome

    def _upcast_half_weights(self, patterns: Sequence[str]) -> None:
        """Make all trained weights fp32, and the frozen ones of the modules that match."""
        tensors: list[Tensor] = [x for x in self.model.parameters() if x.requires_grad]
        if any(x.dtype in HALF_DTYPES for x in tensors):  # the cure for that is model.float()
            patterns = [""]
        for modules in match_modules(self.model, patterns).values():
            tensors += [x for module in modules for x in (*module.parameters(), *module.buffers())]
        for tensor in tensors:
            if tensor.dtype in HALF_DTYPES:
                tensor.data = tensor.data.float()

    def _protect(self, trace: Trace, undo: contextlib.ExitStack) -> None:
        """Arrange that the pass changes nothing for good, also outside the model."""
        foreign_modules = Snapshot()
        undo.callback(foreign_modules.restore)
        parameters = set(map(id, self.model.parameters()))

        def see_module(name: str | None, module: nn.Module, args: Any) -> None:
            own = list(module.parameters()) if name is None else []
            if own and parameters.isdisjoint(map(id, own)):
                parameters.update(map(id, own))
                self.foreign_modules.add(self.name_of(module))
                with torch_private.unobserved():
                    foreign_modules.add(module)
                module.zero_grad(set_to_none=True)
            elif module not in self._snapshot and module not in foreign_modules:
                with torch_private.unobserved():
                    foreign_modules.add(module)

        def see_op(op: Any, args: Any, kwargs: Any) -> None:
            self.budget.check_time()
            for tensor in written_arguments(op, args, kwargs):
                if trace.maker_of(tensor) is None and not facts_of(op).is_view:
                    self._snapshot.save_values(tensor)

        def refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            stepped = (id(x) for group in optimizer.param_groups for x in group["params"])
            if not parameters.isdisjoint(stepped):  # an inner loop may optimise its own tensors
                _refuse_step()

        trace.before_module.append(see_module)
        trace.before_op.append(see_op)
        undo.enter_context(register_optimizer_step_pre_hook(refuse_step))
        # The scaler changes its own state first, and may then skip the step.
        undo.callback(setattr, torch.amp.GradScaler, "unscale_", torch.amp.GradScaler.unscale_)
        setattr(torch.amp.GradScaler, "unscale_", _refuse_step)  # noqa: B010

    def _autocast(
        self,
        trace: Trace,
        dtype: torch.dtype | None,
        keep: Sequence[str],
        undo: contextlib.ExitStack,
    ) -> Autocast:
        """Return what the objective wraps its forward passes in."""
        if dtype is None:
            undo.enter_context(self.own_autocast.switched_off(trace))
            return contextlib.nullcontext
        if self.users_set is None:
            undo.enter_context(Fp32Set(self.model, keep, self.device.type))
            return functools.partial(torch.autocast, self.device.type, dtype)
        undo.enter_context(self.own_autocast.switched_to(dtype))
        undo.callback(user_autocast.release_fp32_set, self.model)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "keep_fp32: .* protected nothing")
        patterns = [*self.users_set, *keep]

        @contextlib.contextmanager
        def autocast() -> Iterator[None]:
            with user_autocast.autocast(self.model, dtype, patterns):
                if self.own_autocast.sets_the_region:
                    torch.set_autocast_enabled(self.device.type, False)
                yield

        return autocast

    def _run_objective(
        self, outcome: Outcome, autocast: Autocast, recorder: OutputRecorder, is_plain: bool
    ) -> None:
        trace = outcome.trace
        trained: dict[str, Tensor] = dict(self.model.named_parameters())
        others: list[Tensor] = []
        with contextlib.ExitStack() as undo:
            with (
                torch_private.uncompiled() if is_plain else torch_private.intercepted(trace),
                torch.set_grad_enabled(not self.is_evaluating),
            ):
                for losses, parameters in self._objective(autocast):
                    if isinstance(losses, LossesWithExtras):
                        trace.guarded(recorder.add)("loss_fn's extras", losses.extras)
                    total = _add_losses(outcome, losses)
                    if (
                        not (total.requires_grad and math.isfinite(total.item()))
                        or parameters == []
                    ):
                        continue
                    for leaf in _other_leaves(total, [*trained.values(), *others]):
                        undo.callback(setattr, leaf, "grad", leaf.grad)
                        leaf.grad = None
                        others.append(leaf)
                    _backward(outcome, total, parameters)
            if not any(x.requires_grad for x in trained.values()):  # as when an image is optimised
                trained = {f"tensor {number}": leaf for number, leaf in enumerate(others)}
            for name, tensor in trained.items():
                if tensor.grad is not None:
                    outcome.gradients[name] = tensor.grad.detach().to_dense()
                    outcome.makers[name] = trace.maker_of(tensor.grad)


def _add_losses(outcome: Outcome, losses: Mapping[str, Tensor]) -> Tensor:
    """Record one part's losses, and return their sum."""
    terms = [x.float().reshape(()) for x in losses.values()]
    for (name, loss), term in zip(losses.items(), terms, strict=True):
        outcome.add_loss(name, term, loss.dtype)
    return sum(terms, start=torch.zeros(()))


def _backward(outcome: Outcome, loss: Tensor, parameters: list[nn.Parameter] | None) -> None:
    scale = torch.full_like(loss, outcome.scale)
    if maker := outcome.trace.maker_of(scale):
        maker.is_scaled = True
    try:
        # A tensor that loss_fn closes over may have a graph, which every pass then needs.
        loss.backward(scale, inputs=parameters, retain_graph=True)
    except RuntimeError as error:
        if "through the graph a second time" in str(error):
            raise UserError(f"loss_fn has already called backward(). {_ONLY_THE_LOSS}") from None
        raise


def _refuse_step(*_: Any) -> NoReturn:
    raise UserError(f"loss_fn steps an optimiser, which would train the model. {_ONLY_THE_LOSS}")


def _set_eval_mode(modules: Iterable[nn.Module]) -> None:
    """Set the flags directly, as a module's own `eval()` may do more, such as merge weights."""
    for module in modules:
        # loss_fn may well begin with model.train(). The snapshot takes this attribute away again.
        vars(module)["train"] = functools.partial(_keep_mode, module)
        mean = getattr(module, "running_mean", None)
        # Statistics that no batch has set yet do not normalise, which no real evaluation meets.
        if not (isinstance(mean, Tensor) and not mean.any()):
            module.training = False


def _keep_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return module


def _other_leaves(loss: Tensor, known: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors besides `known` whose `.grad` a backward pass would write."""
    known_ids = set(map(id, known))
    return [x.variable for x in leaf_nodes_of([loss]) if id(x.variable) not in known_ids]
