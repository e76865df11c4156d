"""Work out which jobs a command line asks for, so that all are checked before any runs."""

import itertools
import logging
from collections.abc import Sequence

from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode

from amp_zoo.cli.arguments import Arguments, parse_overrides
from amp_zoo.cli.compose import Job, check_job
from amp_zoo.cli.composition import Composition
from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)

_ONLY_FOR_SWEEPS = ("hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher")


class Plan:
    """The overrides of a command, and what kind of command it is. Hydra must be initialised.

    Attributes:
        typed: The overrides on the command line.
        overrides: Those, after the ones in `hydra.sweeper.params`.
        first: The composition of the first job.
        is_sweep: Whether it has -m, or `hydra.mode=MULTIRUN`.
        is_search: Whether its sweeper chooses the jobs as it goes, as Optuna does.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.config_name = arguments.config_name
        self.typed = self.overrides = parse_overrides(arguments.overrides)
        for override in self.typed:
            if override.is_sweep_override() and override.is_hydra_override():
                raise UserError(f"{override.input_line}: Hydra's own keys cannot be swept.")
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
            self._check(override)

    def _check(self, override: Override) -> None:
        key, text = override.key_or_group, override.input_line
        if override.is_sweep_override() and not self.is_sweep:
            raise UserError(f"{text} lists several values. Add -m to sweep.")
        if override.is_interval_sweep() and not self.is_search:
            raise UserError(f"{text} needs a sweeper that samples. Add hydra/sweeper=optuna.")
        if key.startswith(_ONLY_FOR_SWEEPS) and not self.is_sweep:
            log.warning("%s has no effect without -m.", key)
        if key == "hydra.run.dir" and self.is_sweep:
            log.warning("%s has no effect with -m. A sweep's root is hydra.sweep.dir.", key)

    def checked_jobs(self) -> list[Job]:
        """Check and return each job of a grid, or of a search enough to try each listed value."""
        choices = [_choices(override) for override in self.overrides]
        firsts = [options[0] for options in choices]
        every: Sequence[Sequence[str]]
        if self.is_search:
            every = [firsts] + [
                [*firsts[:index], option, *firsts[index + 1 :]]
                for index, options in enumerate(choices)
                for option in options[1 : None if self.overrides[index].is_choice_sweep() else 1]
            ]
        else:
            every = list(itertools.product(*choices))
        jobs = [
            check_job(Composition(texts, self.config_name) if self.is_sweep else self.first, number)
            for number, texts in enumerate(every)
        ]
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
