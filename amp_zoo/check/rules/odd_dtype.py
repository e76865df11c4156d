"""For a call that raises on mixed dtypes, find the odd tensor and where it got its dtype."""

import dataclasses
from collections.abc import Sequence

import torch

from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.frames import Line
from amp_zoo.probe.tape import Block, Entry


@dataclasses.dataclass(frozen=True)
class OddTensor:
    """The argument whose dtype does not fit.

    Attributes:
        wanted: The dtype of the others.
        line: The user's expression that made it so, if that was seen.
        is_weight: Whether it is a weight of the layer that raises.
    """

    dtype: torch.dtype
    wanted: torch.dtype
    line: Line | None
    is_weight: bool


def odd_tensor(
    arguments: Sequence[Block], is_assignment: bool, entries: Sequence[Entry]
) -> OddTensor | None:
    """Return the odd one among a call's arguments, or None if they are all alike.

    `entries` are the ops that came before it.
    """
    floats = [x for x in arguments if x.dtype.is_floating_point]
    dtypes = {x.dtype for x in floats}
    if len(dtypes) != 2 or dtypes.isdisjoint(HALF_DTYPES):
        return None
    # A layer's weights set the dtype, unless they have become fp32 by accident.
    weights = [x.dtype for x in floats if x.is_weight and not x.promoted_at]
    half = [x.dtype for x in floats if x.dtype in HALF_DTYPES]
    # What autocast has made half is out of place where it is off.
    has_left_autocast = any(x.in_autocast and x.call.makes_half for x in entries)
    wide = [x.dtype for x in floats if x.dtype not in HALF_DTYPES and has_left_autocast]
    wanted = floats[0].dtype if is_assignment else (weights or wide or half)[0]
    odd = next(x for x in floats if x.dtype != wanted)
    return OddTensor(odd.dtype, wanted, _origin_of(odd, entries), odd.is_weight)


def _origin_of(block: Block, entries: Sequence[Entry]) -> Line | None:
    """Follow a dtype back through the ops that only handed it on."""
    line = block.promoted_at
    for entry in reversed(entries):
        if block in entry.writes and block not in entry.reads:
            floats = [x for x in entry.reads if x.dtype.is_floating_point]
            if entry.call.flops:  # a whole layer runs in that dtype, and may well be meant to
                return line or entry.call.users_line
            line = entry.call.users_line or line
            if not floats or any(x.dtype != block.dtype for x in floats):
                break
            block = floats[0]
    return line or (None if block.is_weight else block.made_at)
