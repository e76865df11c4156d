"""Find an autocast block that stays open across updates, and so reuses old half weights."""

from typing import Any

from torch import nn

from amp_zoo.check.callers import UNKNOWN
from amp_zoo.check.events import Rule, Update, parameters_of, total_norm
from amp_zoo.check.replay.recorder import Forward
from amp_zoo.diagnosis.source import Line
from amp_zoo.diagnosis.values import ratio

_UPDATES = 3  # that must have gone unseen


class StaleCasts(Rule):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._line = UNKNOWN  # of the outermost block
        self._block = -1  # in which `_modules` have run, so that their weights are cached
        self._modules: set[nn.Module] = set()
        self._cached: list[tuple[Any, Any]] = []  # some of those weights, and their values then
        self._updates = 0

    def on_autocast(self, line: Line) -> None:
        self._line = line

    def after_forward(self, forward: Forward) -> None:
        setting = forward.node.setting
        if setting.block != self._block:
            self._block, self._modules, self._cached, self._updates = setting.block, set(), [], 0
        is_cached = setting.caches_weights and forward.node.involves_half
        if not is_cached or forward.module not in forward.node.sources:  # it has no weights
            return
        self._modules.add(forward.module)
        if self._updates >= _UPDATES and self._cached:
            self._find(forward)

    def before_update(self, update: Update) -> None:
        self.journal.checked[type(self).__name__] = "No autocast block stays open across updates."
        if self._block != self.recorder.block or not self.journal.uses_autocast:
            return
        if not self._cached:
            used = {id(x) for module in self._modules for x in module.parameters()}
            weights = [x for x in parameters_of(update.optimizer) if id(x) in used and x.ndim > 1]
            in_fp32 = [x for x in weights if x.element_size() == 4]
            self._cached = [(x, x.detach().clone()) for x in in_fp32[:4]]
        self._updates += 1

    def _find(self, forward: Forward) -> None:
        moved = total_norm(now.detach() - then for now, then in self._cached)
        if moved == 0:
            return
        fraction = ratio(moved, total_norm(then for _, then in self._cached))
        self._cached = []
        block = self._line.source if "autocast" in self._line.source else "with autocast(...):"
        self.journal.find(
            "stale_cast_cache",
            self._line if self._line != UNKNOWN else forward.node.line,
            "This autocast block stays open across optimiser steps, and caches its half copies of "
            f"the weights until it ends. After {self._updates} updates the weights have moved by "
            f"{fraction:.2%}, but the forward pass at {forward.node.line} uses the old copies.",
            "for batch in batches:\n"
            f"    {block}\n"
            "        loss = ...  # only the forward pass\n"
            "    # backward() and the step come after the block",
        )
