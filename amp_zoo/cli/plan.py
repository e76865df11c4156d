"""Work out which jobs a command line asks for, so that all are checked before any runs."""

import itertools
import logging

from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode

from amp_zoo.cli.arguments import Arguments, parse_overrides
from amp_zoo.cli.compose import Job, check_job, load_job
from amp_zoo.cli.composition import Composition
from amp_zoo.cli.keys import typed_keys
from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)


class Plan:
    """The overrides of a command, and what kind of command it is. Hydra must be initialised.

    Attributes:
        typed: The overrides on the command line.
        overrides: Those, after the ones in `hydra.sweeper.params`.
        first: The composition of the first job.
        swept_keys: Those that vary. A swept dict, like `{lr:0.1},{lr:0.2}`, gives the keys in it.
        is_sweep: Whether it has -m, or `hydra.mode=MULTIRUN`.
        is_search: Whether its sweeper chooses the jobs as it goes, as Optuna does.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.config_name = arguments.config_name
        self.typed = self.overrides = parse_overrides(arguments.overrides)
        self.first = Composition([_choices(x)[0] for x in self.typed], self.config_name)
        hydra = self.first.config.hydra
        self.is_sweep = arguments.multirun or hydra.mode == RunMode.MULTIRUN
        self.is_search = self.is_sweep and not hydra.sweeper._target_.endswith(".BasicSweeper")
        if self.is_sweep:
            params = [f"{key}={x}" for key, x in (hydra.sweeper.get("params") or {}).items()]
            # Like Hydra's sweepers, keep only the last override of each key.
            by_key = {x.get_key_element(): x for x in [*parse_overrides(params), *self.typed]}
            self.overrides = list(by_key.values())
        for override in self.overrides:
            text = override.input_line
            if override.is_sweep_override() and not self.is_sweep:
                raise UserError(f"{text} lists several values. Add -m to sweep.")
            if override.is_interval_sweep() and not self.is_search:
                raise UserError(f"{text} needs a sweeper that samples. Add hydra/sweeper=optuna.")
        swept = [text for x in self.overrides if x.is_sweep_override() for text in _choices(x)]
        self.swept_keys = [*dict.fromkeys(x for y in parse_overrides(swept) for x in typed_keys(y))]

    def checked_jobs(self) -> list[Job]:
        """Check and return each job of a grid. Of a search, only the first can be known."""
        grid = itertools.product(*map(_choices, self.overrides))
        every = enumerate([next(grid)] if self.is_search else grid)
        if self.is_sweep:
            jobs = [load_job(texts, self.config_name, number) for number, texts in every]
        else:
            jobs = [check_job(self.first)]
        for warning in dict.fromkeys(x for job in jobs for x in job.composition.warnings):
            log.warning("%s", warning)
        mode = jobs[0].config.mode
        if ranks.world_size() > 1 and (self.is_sweep or mode not in ("train", "evaluate")):
            what = "-m" if self.is_sweep else f"mode={mode}"
            raise UserError(f"{what} runs in one process. Start it without torchrun.")
        return jobs


def _choices(override: Override) -> list[str]:
    """Return an override's `key=value` in each job. For an interval, that is its middle."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if isinstance(interval := override.value(), IntervalSweep):
        assert interval.start is not None and interval.end is not None
        middle = (interval.start + interval.end) / 2
        values = [str(int(middle) if isinstance(interval.start, int) else middle)]
    else:
        values = list(override.sweep_string_iterator())
    if not values:
        raise UserError(f"{override.input_line} lists no value.")
    return [f"{override.get_key_element()}={value}" for value in values]
