"""Warn of a sinking loss scale and of shrinking headroom, before the first NaN."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.early_warnings import Headroom
from amp_zoo.precision.stalling import StepHistory

log = logging.getLogger(__name__)

_PERIOD = 50  # steps between two measurements of all modules; each costs one more host wait


class EarlyWarnings(Callback):
    """Logs each warning, and keeps it for the summary. It is for runs in fp16."""

    def __init__(self) -> None:
        self._names: dict[nn.Module, str] = {}
        self._history, self._headroom = StepHistory(), Headroom(_PERIOD, self._names.__getitem__)
        self._hooks = contextlib.ExitStack()
        self._first_step = 0

    def on_start(self, run: Run) -> None:
        self._first_step = run.steps
        self._history = StepHistory(applied=run.steps - run.skipped_steps)

    def before_step(self, run: Run, batches: Sequence[Any], progress: Progress) -> None:
        # A hook would break a compiled graph, so compiled runs watch the scale alone.
        if run.state.compiled or not self._headroom.begin_step(run.steps - self._first_step):
            return
        self._names.update({module: name for name, module in run.task.named_modules() if name})
        for module in self._names:
            self._hooks.enter_context(module.register_forward_hook(self._see))

    def _see(self, module: nn.Module, args: tuple[Tensor, ...], output: Any) -> None:
        self._headroom.see(module, output)

    def after_step(self, run: Run, progress: Progress, result: StepResult) -> None:
        self._hooks.close()
        self._history.add(result.scale, result.finite)
        for text in (self._headroom.warning(), self._history.sinking_warning()):
            if text:
                log.warning("Step %d: %s", progress.step, text)
                run.state.early_warnings.append({"step": progress.step, "text": text})

    def on_end(self, run: Run) -> None:
        self._hooks.close()
