"""Find the autocast blocks in the user's code, and keep them out of the fp32 reference."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from amp_zoo.diagnosis.trace import Trace
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES


class OwnAutocast:
    """What is known of the user's own autocast blocks, from the fp32 passes.

    A block in `loss_fn`, a decorated `forward` and `accelerator.prepare` all decide which part of
    the step runs in half. Then the half passes must not put a second block around all of it.
    """

    def __init__(self, device_type: str) -> None:
        self.dtype: torch.dtype | None = None  # of the block around the first trained layer, if any
        self.has_doubtful_block = False  # one that torch may have disabled for lack of a GPU
        self.has_disabled_block = False
        self._device_type = device_type
        self._is_in_loss_fn = False
        self._has_layer_inside = self._has_layer_outside = False  # a trained one
        self._has_model_outside = False  # an outermost trained layer that entered no block either
        self._enabled_blocks: list[tuple[Any, torch.dtype]] = []

    @property
    def sets_the_region(self) -> bool:
        """Whether the user's blocks are the step's autocast, and not a detail of one module."""
        is_deliberate = self._is_in_loss_fn and self._has_layer_inside  # not just around a teacher
        is_left_out = self._has_model_outside and not self._has_layer_inside
        is_all = not (self._has_layer_outside or is_left_out)
        return self.dtype is not None and (is_deliberate or is_all)

    @contextlib.contextmanager
    def switched_off(self, trace: Trace) -> Iterator[None]:
        """Disable each block as it is entered, and note what it asked for."""
        awaits_block = False  # the outermost module is trained, and has met no block yet

        def disable(block: Any) -> None:
            nonlocal awaits_block
            dtype = torch.get_autocast_dtype(self._device_type)
            if torch.is_autocast_enabled(self._device_type) and dtype in HALF_DTYPES:
                torch.set_autocast_enabled(self._device_type, False)
                self.dtype = self.dtype or dtype
                self._is_in_loss_fn |= trace.depth == 0
                self._enabled_blocks.append((block, dtype))
                awaits_block = False
            elif torch_private.may_be_disabled_by_torch(block):
                self.has_doubtful_block = True
            else:
                self.has_disabled_block = True

        def leave(block: Any) -> None:
            if self._enabled_blocks and self._enabled_blocks[-1][0] is block:
                self._enabled_blocks.pop()

        def see_module(name: str | None, module: nn.Module, args: Any) -> None:
            nonlocal awaits_block
            is_trained = any(x.requires_grad for x in module.parameters(recurse=False))
            is_trained &= torch.is_grad_enabled() or torch_private.is_in_custom_forward()
            if name is None or not is_trained or torch_private.IN_BACKWARD:
                return
            if self._enabled_blocks and not self._has_layer_inside:
                self._has_layer_inside, self.dtype = True, self._enabled_blocks[0][1]
            # An outermost module may be about to enter its own block, as a decorated forward does.
            self._has_layer_outside |= not self._enabled_blocks and trace.depth > 1
            awaits_block |= not self._enabled_blocks and trace.depth == 1

        def leave_module(name: str | None, module: nn.Module, output: Any) -> None:
            self._has_model_outside |= awaits_block and trace.depth == 1

        trace.before_module.append(see_module)
        trace.after_module.append(leave_module)
        with torch_private.autocast_blocks_watched(disable, leave):
            yield

    def switched_to(self, dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
        """Let the blocks that set the region run in `dtype`, as the outermost blocks."""
        if not self.sets_the_region:
            return contextlib.nullcontext()

        def set_dtype(block: Any) -> None:
            if torch.get_autocast_dtype(self._device_type) == self.dtype:
                torch.set_autocast_dtype(self._device_type, dtype)

        def clear_cache(block: Any) -> None:
            if not torch.is_autocast_enabled(self._device_type):
                torch.clear_autocast_cache()  # as torch does when the outermost block ends

        return torch_private.autocast_blocks_watched(set_dtype, clear_cache)
