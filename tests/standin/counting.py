"""Count the kernel launches, host waits and graph calls of code that runs on the stand-in.

For ops of several kernels, the launches are estimates. In `waits` and `launches`, `op` is the bare
name (`copy_`), and `arguments` the observer's text split at ";".
"""

import collections
import contextlib
import dataclasses
import math

import standin

NO_KERNEL = {"empty", "empty_strided", "resize_", "set_", "view", "as_strided", "_reshape_alias"}
NO_KERNEL |= {"unfold", "is_set_to", "view_as_real", "view_as_complex", "_local_scalar_dense"}
READS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount", "nms"}
DEVICE_LAUNCHES = {"convolution_backward": 2, "nonzero": 3, "nms": 5, "sort": 3, "topk": 3}
TENSORS_IN_A_LAUNCH = 48  # multi_tensor_apply takes 36 to 110, by the number of lists


@dataclasses.dataclass
class Counts:
    launches: int = 0
    graph_calls: int = 0
    waits: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # by cause


@contextlib.contextmanager
def counted():
    """Yield the `Counts` of the block. They are complete when it ends."""
    counts, graph_calls_before = Counts(), standin.graph_calls

    def observe(name, text, size):
        op, arguments = name.split("::")[1].split(".")[0], text.split(";")
        counts.launches += launches(op, arguments)
        if cause := waits(op, arguments):
            counts.waits[cause] += 1

    with standin.observed(observe):
        yield counts
    counts.graph_calls = standin.graph_calls - graph_calls_before


def waits(op, arguments):
    """Why the host waits for the device in this op, or None."""
    if op in READS:
        return op
    if op == "copy_":
        to, source, non_blocking = arguments[:3]
        if "@" in to + source and non_blocking != "true":
            return "copy to host" if "@" in to else "blocking copy to device"
    if op in ("index", "_index_put_impl_"):
        value = arguments[2] if op != "index" else ""
        if "Bool" in arguments[1] and "@host" not in value:  # else it is a masked_fill
            return "boolean mask"
        if "Bool" not in arguments[1] and "@host" in arguments[1] + value:
            return "blocking copy to device"
    return None


def launches(op, arguments):
    if op in NO_KERNEL:
        return 0
    if op.startswith(("_foreach", "_fused", "_amp_foreach")):
        tensors = arguments[0].split(",")[:-1]
        is_mixed = len({x.removesuffix("0") for x in tensors}) > 1  # torch then loops over them
        return len(tensors) if is_mixed else math.ceil(len(tensors) / TENSORS_IN_A_LAUNCH)
    return DEVICE_LAUNCHES.get(op, 1)
