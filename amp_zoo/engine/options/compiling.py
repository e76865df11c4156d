"""`trainer.compile`: compile a task's networks and losses in place, or say why not."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from amp_zoo.engine.step import Step
from amp_zoo.engine.support import replay
from amp_zoo.engine.support.failure import is_cuda_error
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError, first_line
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.torch_private import (
    compilation_count,
    eager_where_compiling_fails,
    skipped_cuda_graph_count,
    uncompile,
)
from amp_zoo.runs.config import TrainerConfig
from amp_zoo.runs.state import RunState

log = logging.getLogger(__name__)


class Compiled:
    """The compiled parts of a task. No parameter is renamed, so checkpoints stay the same."""

    def __init__(self, task: Task, policy: Policy, options: TrainerConfig, state: RunState) -> None:
        self._task, self._policy, self._cuda_graphs = task, policy, options.cuda_graphs
        self._undo = contextlib.ExitStack()
        self._prepared_for: object = None
        self._state, self._has_compiled = state, False
        self.names: list[str] = []
        if options.cuda_graphs and policy.device.type != "cuda":
            raise UserError(f"trainer.cuda_graphs needs a CUDA GPU, and {policy.device} is none.")
        if options.cuda_graphs and not task.static_shapes:
            raise UserError(
                "trainer.cuda_graphs needs a task with static_shapes, or it would record a graph "
                "for each shape. Use trainer.compile=true alone."
            )
        if options.compile and policy.backend == "emulated":
            log.warning(
                "trainer.compile is off in this run: a compiler would fuse away the rounding that "
                "is being emulated. It works with precision=fp32, and on a GPU."
            )
        elif options.compile or options.cuda_graphs:
            named = [*task.compiled_modules, *task.compiled_methods]
            self.names = named or _callable_children(task)

    def start(self) -> None:
        """Wrap the modules and methods in `torch.compile`, until `close`."""
        if not self.names:
            return
        options: dict[str, Any] = {
            "dynamic": False if self._task.static_shapes else None,
            "mode": "reduce-overhead" if self._cuda_graphs else None,
        }
        # torch keeps 8 graphs for a function, and then silently stops compiling it. Left in its
        # cache, ours would use up those of a sweep's later runs.
        self._undo.callback(torch.compiler.reset)
        for name in self.names:
            path, _, attribute = name.rpartition(".")
            owner = self._task.get_submodule(path)
            target = getattr(owner, attribute) if name else owner
            if isinstance(target, nn.Module):
                target.compile(**options)
                self._undo.callback(uncompile, target)
            else:
                self._undo.callback(_restore_method, owner, attribute, vars(owner).get(attribute))
                setattr(owner, attribute, torch.compile(target, **options))

    def prepare(self, step: Step, batches: Sequence[Any], progress: Progress) -> None:
        """Compile for a new stage or fp32 set, in passes that leave no trace on the training.

        A task may change its graph part-way through a stage, as when it freezes BatchNorm. So with
        `compiled_methods` the stage's last step is compiled now too, and not hours from now.
        If compiling fails, this warns, and the run goes on uncompiled.
        """
        situation = progress.stage, tuple(self._policy.keep_fp32)
        if not self.names or situation == self._prepared_for:
            return
        self._prepared_for = situation
        log.info("Compiling %s. That can take minutes.", ", ".join(self.names))
        ahead = progress.stage_steps - 1 - progress.stage_step
        last = dataclasses.replace(
            progress, step=progress.step + ahead, stage_step=progress.stage_step + ahead
        )
        step.buffers.save()
        before, skipped_before = compilation_count(), skipped_cuda_graph_count()
        has_methods = bool(self._task.compiled_methods)
        try:
            for rehearsed in (progress, last) if has_methods else (progress,):
                self._begin_step()
                replay.backward(step, batches[:1], rehearsed)
        except Exception as error:  # an error of the task's own will come again, uncompiled
            self._give_up(error)
        step.buffers.restore()
        self._task.train()
        if skipped := skipped_cuda_graph_count() - skipped_before:
            self._state.skipped_cuda_graphs += skipped
            log.warning("%d graphs run without CUDA graphs. torch's warning says why.", skipped)
        self._has_compiled |= compilation_count() > before
        if (
            self.names
            and not self._has_compiled
            and progress.stage == list(self._task.stages())[-1]
        ):
            log.warning("Nothing is compiled, as no step calls %s.", " or ".join(self.names))
            self.close()
            self.names = []

    @contextlib.contextmanager
    def stepping(self, progress: Progress) -> Iterator[None]:
        """Wrap a training step, to count and report any compiling that happens in it."""
        if not self.names:
            yield
            return
        self._begin_step()
        before = compilation_count()
        with eager_where_compiling_fails():
            yield
        if compilation_count() > before:
            self._state.recompilations += 1
            log.warning(
                "Step %d was compiled again. After 8 versions of a function, torch runs it "
                "uncompiled. Run with TORCH_LOGS=recompiles to see why.",
                progress.step,
            )

    def _give_up(self, error: Exception) -> None:
        """Go on uncompiled, unless the error has left the GPU unusable."""
        if is_cuda_error(error):
            raise error
        log.debug("Traceback of the compiler:", exc_info=error)
        log.warning(
            "The step failed when compiled, so the run goes on uncompiled: %s", first_line(error)
        )
        self.close()
        self.names = []

    def close(self) -> None:
        self._undo.close()

    def _begin_step(self) -> None:
        if self._cuda_graphs:
            # Else each call would begin one, and overwrite the last micro-batch's gradients.
            torch.compiler.cudagraph_mark_step_begin()


def _callable_children(task: Task) -> list[str]:
    return [name for name, x in task.named_children() if type(x).forward is not nn.Module.forward]


def _restore_method(owner: nn.Module, name: str, own_method: Any) -> None:
    if own_method is None:
        delattr(owner, name)  # the class's method shows again
    else:
        setattr(owner, name, own_method)
