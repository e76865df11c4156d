"""Find a scaler that has to search for its scale anew: not restored, or built again and again."""

import dataclasses
import weakref

from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_zoo.check.record import Results
from amp_zoo.check.rules.advice import Words
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.probe.events import Update
from amp_zoo.probe.frames import Line

_HARMFUL_SKIPS = 4
_HARMFUL_FRACTION = 0.1
_COSTS_STEPS = "that skips 4 steps or more"


@dataclasses.dataclass
class _Search:
    """The skipped steps with which a scaler begins."""

    line: Line | None  # where it was built
    is_restored: bool = False
    resumed_at: Line | None = None  # where the optimiser's state was loaded
    first_scale: float = 0.0
    skips: int = 0
    is_over: bool = False


class Resuming(Rule):
    kinds = {
        "scaler_not_restored": Kind("A resumed run searches for its scale anew", _COSTS_STEPS),
        "scaler_rebuilt": Kind("The scaler is built again and again", _COSTS_STEPS),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._searches: weakref.WeakKeyDictionary[GradScaler, _Search] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakKeyDictionary[Optimizer, Line] = weakref.WeakKeyDictionary()
        # By optimiser, the line that built each of its scalers, and that scaler's search.
        self._by_optimizer: weakref.WeakKeyDictionary[Optimizer, list[_Search]]
        self._by_optimizer = weakref.WeakKeyDictionary()
        self._saved_optimizer: Line | None = None
        self._has_saved_scaler = False

    def on_scaler_built(self, scaler: GradScaler, line: Line) -> None:
        self._searches[scaler] = _Search(line)

    def on_saved(self, owner: Optimizer | GradScaler, line: Line) -> None:
        if isinstance(owner, GradScaler):
            self._has_saved_scaler = True
        elif self.loop.steps:  # frameworks also ask for it while they set up
            self._saved_optimizer = line

    def on_loaded(self, owner: Optimizer | GradScaler, line: Line) -> None:
        if isinstance(owner, GradScaler):
            self._searches.setdefault(owner, _Search(None)).is_restored = True
        elif owner.state:
            self._loaded[owner] = line

    def after_step(self, update: Update) -> Results:
        if update.scaler is None:
            return
        search = self._searches.setdefault(update.scaler, _Search(None))
        if search.is_over:
            return
        if not search.first_scale:
            search.first_scale = update.scale
            search.resumed_at = None if search.is_restored else self._loaded.get(update.optimizer)
            self._by_optimizer.setdefault(update.optimizer, []).append(search)
        search.skips += update.is_skipped
        search.is_over = not update.is_skipped
        if search.resumed_at:
            yield from self._check_resume(search.resumed_at, search, update)
        else:
            yield from self._check_rebuilt(self._by_optimizer.get(update.optimizer, []), update)

    def _check_resume(self, line: Line, search: _Search, update: Update) -> Results:
        if not search.is_over:
            return
        cost = f"began again at a scale of {search.first_scale:g}, and skipped {search.skips} steps"
        if search.skips < _HARMFUL_SKIPS:
            text = f"The optimiser's state is restored at {line}, but not the scaler's. It {cost}."
            yield Note("scaler_not_restored", text)
            return
        scaler = Words(update.scaler).scaler
        yield Finding.at(
            line,
            "scaler_not_restored",
            f"The optimiser's state is restored here, but not the scaler's. So it {cost} to come "
            f"down to {update.scale:g}. Every resume loses as many.",
            f'checkpoint["scaler"] = {scaler}.state_dict()  # when saving\n'
            f'{scaler}.load_state_dict(checkpoint["scaler"])  # when resuming',
        )

    def _check_rebuilt(self, searches: list[_Search], update: Update) -> Results:
        later = [x for x in searches[1:] if not x.is_restored]
        skips, line = sum(x.skips for x in later), searches[-1].line if searches else None
        if line and skips >= max(_HARMFUL_SKIPS, _HARMFUL_FRACTION * self.loop.steps):
            yield Finding.at(
                line,
                "scaler_rebuilt",
                f"This line has built {len(searches)} scalers for one optimiser. Each begins at a "
                f"scale of {searches[-1].first_scale:g}, which is too high, and that has cost "
                f"{skips} more skipped steps of {self.loop.steps}.",
                f"{Words(update.scaler).scaler} = torch.amp.GradScaler()  # once, before all loops",
            )

    def on_end(self) -> Results:
        if self._saved_optimizer and self.loop.uses_scaler and not self._has_saved_scaler:
            yield Note(
                "scaler_not_saved",
                f"The optimiser's state is saved at {self._saved_optimizer}, but not the scaler's. "
                "A resumed run will search for its loss scale anew.",
            )
