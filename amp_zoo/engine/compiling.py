"""`trainer.compile`: compile a task's networks in place, or say why not."""

import logging

from torch import nn

from amp_zoo.engine.task import Task
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.torch_private import uncompile

log = logging.getLogger(__name__)


class Compiled:
    """No parameter is renamed, so checkpoints and the fp32 set are the same without it."""

    def __init__(self, task: Task, policy: Policy, wanted: bool) -> None:
        self._task = task
        self.names: list[str] = []
        if wanted and policy.backend == "emulated":
            log.warning(
                "trainer.compile is off in this run: a compiler would fuse away the rounding that "
                "is being emulated. It works with precision=fp32, and on a GPU."
            )
        elif wanted:
            self.names = list(task.compiled_modules or _callable_children(task))

    def start(self) -> None:
        for name in self.names:
            self._task.get_submodule(name).compile()
        if self.names:
            log.info("Compiling %s, which slows the first steps.", ", ".join(self.names))

    def give_up(self, error: Exception) -> None:
        log.debug("Traceback of the compiler:", exc_info=error)
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        log.warning("The step failed when compiled, so the run goes on uncompiled: %s", reason)
        self.close()
        self.names = []

    def close(self) -> None:
        for name in self.names:
            uncompile(self._task.get_submodule(name))


def _callable_children(task: Task) -> list[str]:
    return [name for name, x in task.named_children() if type(x).forward is not nn.Module.forward]
