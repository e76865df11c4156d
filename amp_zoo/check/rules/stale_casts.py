"""Find an autocast block that stays open across updates, and so reuses old half weights."""

import weakref
from typing import Any

import torch
from torch import nn

from amp_zoo.check.record import Results
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.values import ratio
from amp_zoo.probe.events import Forward, Update, parameters_of, total_norm
from amp_zoo.probe.frames import UNKNOWN, Line

_UPDATES = 3  # that must have gone unseen


class StaleCasts(Rule):
    kinds = {
        "stale_cast_cache": Kind(
            "One autocast block spans several updates", "the forward pass uses old weights"
        ),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._line = UNKNOWN  # of the outermost block
        self._block = -1  # in which `_modules` have run, so that their weights are cached
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._cached: list[tuple[Any, Any]] = []  # some of those weights, and their values then
        self._updates = 0

    def on_autocast(self, line: Line) -> None:
        self._line = line

    def after_forward(self, forward: Forward) -> Results:
        if self.recorder.cache != self._block:
            self._block, self._cached, self._updates = self.recorder.cache, [], 0
            self._modules.clear()
        if not (forward.is_half and forward.has_weights and torch.is_autocast_cache_enabled()):
            return
        self._modules.add(forward.module)
        if self._updates >= _UPDATES and self._cached:
            yield from self._find(forward)

    def before_update(self, update: Update) -> Results:
        yield self.covered("No autocast block stays open across updates.")
        if self._block != self.recorder.cache or not self.loop.uses_autocast:
            return
        if not self._cached:
            used = {id(x) for module in self._modules for x in module.parameters()}
            weights = [x for x in parameters_of(update.optimizer) if id(x) in used and x.ndim > 1]
            in_fp32 = [x for x in weights if x.element_size() == 4]
            self._cached = [(weakref.ref(x), x.detach().clone()) for x in in_fp32[:4]]
        self._updates += 1

    def _find(self, forward: Forward) -> Results:
        moved = total_norm(now().detach() - then for now, then in self._cached if now() is not None)
        if moved == 0:
            return
        fraction = ratio(moved, total_norm(then for _, then in self._cached))
        self._cached = []
        block = self._line.source if self._line.source.startswith("with") else "with autocast(...):"
        yield Finding.at(
            self._line if self._line != UNKNOWN else forward.call.line,
            "stale_cast_cache",
            "This autocast block stays open across optimiser steps, and caches its half copies of "
            f"the weights until it ends. After {self._updates} updates the weights have moved by "
            f"{fraction:.2%}, but the forward pass at {forward.call.line} uses the old copies.",
            "for batch in batches:\n"
            f"    {block}\n"
            "        loss = ...  # only the forward pass\n"
            "    # backward() and the step come after the block",
        )
