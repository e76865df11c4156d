"""A task's whole prediction as one module, in fp32 or under autocast, for torch to trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import Tensor, nn

from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Infer, Prediction, Predictor
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.tensors import upcast


class Pipeline(nn.Module):
    """Maps float images to a task's result. Of the task's weights it has only the network's."""

    def __init__(self, task: Task, predictor: Predictor, policy: Policy) -> None:
        super().__init__()
        self.network, self._predictor, self._policy = predictor.network, predictor, policy
        self.has_fp16 = policy.precision.autocast_dtype is not None
        self._applied = lambda: policy.applied_to(task, task.keep_fp32)

        def infer(batch: Any, function: Callable[[Any], Any] | None = None, /) -> Any:
            batch = task.after_transfer(batch)
            with policy.autocast() if self.has_fp16 else contextlib.nullcontext():
                result = (function or task)(batch)
            return upcast(result)

        self._infer = cast(Infer, infer)

    def forward(self, *images: Tensor) -> Prediction:
        predictor = self._predictor
        if predictor.traceable:
            result = predictor.traceable(images)
        else:
            result = predictor.predict(images, self._infer)
        # ONNX names its outputs by their order.
        return {x: result[x] for x in predictor.outputs} if isinstance(result, dict) else result

    @contextlib.contextmanager
    def in_precision(self) -> Iterator[None]:
        """Apply CUDA's autocast rules and the fp32 set while the pipeline is traced."""
        with contextlib.ExitStack() as stack:
            if self.has_fp16:
                stack.enter_context(self._applied())
            if self.has_fp16 and self._predictor.traceable:
                stack.enter_context(_modules_under_autocast(self.network, self._policy))
            yield


@contextlib.contextmanager
def _modules_under_autocast(network: nn.Module, policy: Policy) -> Iterator[None]:
    """Run the network's modules under autocast, and the code between their calls in fp32.

    A `traceable` does not go through `infer`, and its boxes and coordinates must not be rounded.
    """
    blocks: list[Any] = []

    def enter(module: nn.Module, args: Any) -> None:
        blocks.append(contextlib.nullcontext() if blocks else policy.autocast())
        blocks[-1].__enter__()

    def leave(module: nn.Module, args: Any, result: Any) -> Any:
        blocks.pop().__exit__(None, None, None)
        return result if blocks else upcast(result)

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
