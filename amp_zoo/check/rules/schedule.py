"""Find a learning-rate schedule that runs on while the scaler skips steps."""

import dataclasses
import linecache
import re
from typing import Any

from amp_zoo.check.record import Results
from amp_zoo.check.rules.advice import Words
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.probe.events import Backward, Update
from amp_zoo.probe.frames import Line
from amp_zoo.probe.names import name_of

_SETS_RATE = re.compile(r"""\[["']lr["']\]\s*[*/]?=[^=]|sched\w*\.step""")
_HARMFUL_LOSS = 0.3  # of the sum of the learning rates
_EARLY_STEPS = 30
_MOST_STEPS = 10_000  # later skips are too few to matter


@dataclasses.dataclass
class _History:
    """One optimiser's steps."""

    line: Line
    rates: list[float] = dataclasses.field(default_factory=list)
    skipped: list[bool] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    words: Words = dataclasses.field(default_factory=Words)
    advance: str = "...  # advance it here"

    def advanced_on_skips(self) -> list[int]:
        """Return the skipped steps after which the rate was another."""
        steps = range(len(self.rates) - 1)
        return [x for x in steps if self.skipped[x] and self.rates[x + 1] != self.rates[x]]

    def applied_rates(self) -> list[float]:
        return [rate for rate, skip in zip(self.rates, self.skipped, strict=True) if not skip]


class Schedule(Rule):
    kinds = {
        "scheduler_steps_on_skip": Kind(
            "The schedule runs on through skipped steps",
            "the updates lose 30% of their rates, or the warm-up is lost and the loss doubles",
        ),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories: dict[int, _History] = {}  # by optimiser
        self._loss = 0.0

    def after_backward(self, backward: Backward) -> None:
        self._loss = backward.value

    def after_step(self, update: Update) -> Results:
        if update.scaler is None:
            return
        if (history := self._histories.get(id(update.optimizer))) is None:
            history = self._histories[id(update.optimizer)] = _History(_rate_line(update.line))
            history.words = Words(update.scaler, update.optimizer)
        if len(history.rates) < _MOST_STEPS:
            history.rates.append(float(update.optimizer.param_groups[0].get("lr") or 0))
            history.skipped.append(update.is_skipped)
            history.losses.append(self._loss)
            if len(history.rates) in (100, 1000):
                yield from self._judge(history)

    def on_scheduler_step(self, scheduler: Any, line: Line) -> None:
        history = self._histories.get(id(getattr(scheduler, "optimizer", None)))
        if history and history.line != line and len(history.rates) < _EARLY_STEPS:
            history.line = line
            history.advance = f"{name_of(scheduler, 'scheduler')}.step()"

    def on_end(self) -> Results:
        for history in self._histories.values():
            yield from self._judge(history)

    def _judge(self, history: _History) -> Results:
        steps, applied = history.advanced_on_skips(), history.applied_rates()
        if len(set(history.rates)) > 1:
            yield self.covered("Skipped steps did not use up the schedule.")
        if not (steps and applied) or self.loop.learning_ended:
            return
        intended = history.rates[: len(applied)]  # had the schedule waited
        count = f"{len(steps)} of the schedule's {len(history.rates)} steps fell on skipped steps"
        if sum(applied) < (1 - _HARMFUL_LOSS) * sum(intended):
            harm = (
                f"The first update had a rate of {applied[0]:.3g} in place of {intended[0]:.3g}, "
                f"and all updates together {sum(applied) / sum(intended):.0%} of their rates."
            )
        elif rise := _rise_after_lost_warm_up(history, applied[0], intended[0]):
            harm = (
                f"They used up the warm-up: the first update had a rate of {applied[0]:.3g} in "
                f"place of {intended[0]:.3g}, and the loss then rose {rise:.2g}-fold."
            )
        else:
            text = f"At {history.line}, {count}. That changed the learning rates only a little."
            yield Note("scheduler_steps_on_skip", text)
            return
        detail = f"{count}. {harm}"
        yield Finding.at(
            history.line,
            "scheduler_steps_on_skip",
            detail,
            _cure(history.words, history.advance),
            step=steps[0],
        )


def _rise_after_lost_warm_up(history: _History, first_rate: float, intended: float) -> float | None:
    """Return by what factor the loss rose, if skips took most of a warm-up and it then doubled."""
    start = history.skipped.index(False)
    before, after = history.losses[start], history.losses[start : start + _EARLY_STEPS]
    is_lost = first_rate > 4 * intended and first_rate > 0.5 * max(history.rates)
    return max(after) / before if is_lost and 0 < 2 * before < max(after) else None


def _rate_line(step_line: Line) -> Line:
    """Return the line near the step that sets the rate by hand, or else the step's own."""
    lines = enumerate(linecache.getlines(step_line.file), 1)
    numbers = [number for number, text in lines if _SETS_RATE.search(text.partition("#")[0])]
    number = min(numbers, key=lambda x: abs(x - step_line.number), default=step_line.number)
    return Line(step_line.file, number)


def _cure(words: Words, advance: str) -> str:
    return (
        f"scale = {words.scaler}.get_scale()\n{words.step}\n{words.update}\n"
        f"if {words.scaler}.get_scale() >= scale:  # a skipped step lowers it\n    {advance}"
    )
