"""Find half weights whose updates round away, in a loop that has no optimiser."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from amp_zoo.check.record import Covered, Gap, Results
from amp_zoo.check.rules.half_weights import KEEP_UPDATES, LEAST_KEPT, HalfWeights, lost_updates
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.torch_private.ops import OpFacts
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe import ops
from amp_zoo.probe.events import Backward
from amp_zoo.probe.frames import UNKNOWN, users_line
from amp_zoo.probe.twins import Twins

_UPDATES = ("add", "sub", "addcdiv", "addcmul")


class UpdatesByHand(Rule):
    kinds = {"half_weights_lose_updates": HalfWeights.kinds["half_weights_lose_updates"]}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._weights: set[int] = set()  # the storages of the last pass's, until each is updated
        self._updated: set[int] = set()
        self._intended = self._kept = 0.0  # the sums of the moves in fp32, and of the real ones
        self._line, self._dtype = UNKNOWN, HALF_DTYPES[0]
        self._is_compensated = False

    def after_backward(self, backward: Backward) -> None:
        leaves = backward.leaves if self.loop.may_update_by_hand else None
        half = [x for x in leaves or () if x.dtype in HALF_DTYPES and is_plain(x)]
        self._weights, self._updated = {id(x.untyped_storage()) for x in half}, set()
        if half and self._line == UNKNOWN:
            self._line, self._dtype = backward.line, half[0].dtype

    def before_forward(self, forward: Any) -> None:
        self._weights, self._updated = set(), set()

    def before_op(
        self, op: Any, facts: OpFacts, args: Any, kwargs: Any
    ) -> Callable[[Any], None] | None:
        name = facts.name.removeprefix("_foreach_").rstrip("_")
        if not (self._weights or self._updated) or name not in _UPDATES:
            return None
        if name == "sub" and any(_key(x) in self._updated for x in ops.op_tensors(args)):
            self._is_compensated = True  # Kahan's sum takes the old value from the new
        weights = ops.op_tensors(args[:1])
        if not any(_key(x) in self._weights for x in weights):
            return None
        twins, before = Twins(), [x.float() for x in weights]
        exact = ops.op_tensors([twins.compute(op, args, kwargs)]) or list(map(twins.exact, weights))
        self._line = users_line()

        def see_result(result: Any) -> None:
            for old, wanted, new in zip(
                before, exact, ops.op_tensors([result]) or weights, strict=True
            ):
                self._intended += float((wanted - old).abs().sum())
                self._kept += float(((new - old) * (wanted - old).sign()).sum())
                self._updated.add(_key(new))
            self._weights -= set(map(_key, weights))

        return see_result

    def on_end(self) -> Results:
        loop = self.loop
        if (
            self._line == UNKNOWN
            or self._is_compensated
            or not (loop.may_update_by_hand and loop.steps)
        ):
            return
        if not self._intended > 0:
            reason = f"no update by hand of the half weights ({self._line}) was compared with fp32."
            yield Gap(type(self).__name__, reason)
        elif self._kept >= LEAST_KEPT * self._intended:
            yield Covered(type(self).__name__, KEEP_UPDATES)
        elif not self.record.has_found(*self.kinds):
            yield lost_updates(self._line, "model", self._dtype, self._kept / self._intended)


def _key(tensor: Tensor) -> int:
    return id(tensor.untyped_storage()) if is_plain(tensor) else 0
