"""Settings and counters of `torch.compile`."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.utils._config_module import _UNSET_SENTINEL


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run all compiled code eagerly until the block ends.

    With deterministic algorithms on a GPU, torchvision swaps its RoIAlign kernel for Python code
    that only fits in memory once it is compiled. Here the kernel runs instead.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        if module := sys.modules.get("torchvision.ops.roi_align"):
            undo.callback(setattr, module, "_roi_align", module._roi_align)
            vars(module)["_roi_align"] = torch.ops.torchvision.roi_align
        yield


@contextlib.contextmanager
def compiler_set_for_fp32_sets() -> Iterator[None]:
    """Change two settings of `torch.compile` that the fp32 set depends on, for a block."""
    dynamo: Any = torch._dynamo.config
    with contextlib.ExitStack() as undo:
        undo.callback(compile_backward_without_autocast_from_now_on())
        # A kept module notes that it ran. Inside activation checkpointing that breaks the graph.
        undo.enter_context(dynamo.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True))
        yield


def compile_backward_without_autocast_from_now_on() -> Callable[[], None]:
    """Make `torch.compile` trace backward with autocast off. Return a function that undoes it.

    By default, backward is traced under the autocast that was on when forward began. That would
    run an fp32 set's backward matmuls in half. Calls may overlap, and be undone in any order.
    """
    _backward_autocast.switch_off()
    return _backward_autocast.release


class _BackwardAutocast:
    """Keeps torch's `backward_pass_autocast` at "off" for as long as anyone needs that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before: tuple[Any, Any] = (None, None)  # the default and the value

    def switch_off(self) -> None:
        config: Any = torch._functorch.config
        with self._lock:
            if not self._users:
                default = config._config["backward_pass_autocast"].default
                self._before = default, config.backward_pass_autocast
            self._users += 1
            self._set(default="off", value="off")

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._set(*self._before)

    @staticmethod
    def _set(default: Any, value: Any) -> None:
        # Prefer the default: a value holds in one thread, and CUDA's backward has its own.
        config: Any = torch._functorch.config
        config._config["backward_pass_autocast"].default = default
        config.backward_pass_autocast = _UNSET_SENTINEL if value == default else value


_backward_autocast = _BackwardAutocast()


def mark_dynamic(tensor: Tensor, *dimensions: int) -> Tensor:
    """Tell `torch.compile` that these sizes of a tensor vary, and return the tensor."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def keeping_image_size_dynamic() -> contextlib.AbstractContextManager[Any]:
    """Tell Inductor that all convolutions are channels-last. Their inputs must be so already.

    Else torch 2.14 reads the layout from a gradient's strides, and so fixes its height and width.
    """
    from torch._inductor import config

    return config.patch(force_layout_optimization=True)


def sizes_may_be_one() -> contextlib.AbstractContextManager[Any]:
    """Keep `torch.export` from assuming that no variable size is 1, as a small image's maps are."""
    from torch.fx.experimental import _config

    config: Any = _config
    return config.patch(backed_size_oblivious=True)


def assume(condition: bool) -> None:
    """Tell `torch.export` a fact about a size that depends on the data."""
    torch._check(condition)


def skipped_cuda_graph_count() -> int:
    """Return for how many graphs Inductor has declined to use CUDA graphs in this process."""
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def compilation_count() -> int:
    """Return how often `torch.compile` has tried to compile a function in this process."""
    return torch._dynamo.utils.counters["frames"]["total"]


def eager_where_compiling_fails() -> contextlib.AbstractContextManager[Any]:
    """Make `torch.compile` log a warning and run a function eagerly, where it would raise."""
    config: Any = torch._dynamo.config
    return config.patch(suppress_errors=True)


def uncompile(module: torch.nn.Module) -> None:
    """Undo `module.compile()`."""
    module._compiled_call_impl = None
