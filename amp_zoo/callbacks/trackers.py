"""`logger=wandb` and `logger=mlflow`: send a run's config and scalars to an experiment tracker.

Where they go is left to each library's own environment variables. So no stored config can name a
server, and none holds a password.
"""

import contextlib
import importlib.util
import itertools
import logging
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from amp_zoo.callbacks.scalars import ScalarLogger
from amp_zoo.distributed import ranks
from amp_zoo.engine.callback import Run
from amp_zoo.errors import UserError, first_line
from amp_zoo.runs.config import RunConfig
from amp_zoo.settings.trees import flatten

log = logging.getLogger(__name__)

_LONGEST_MLFLOW_NAME = 230  # its limit is 250, and a tag has a prefix

Status = Literal["FINISHED", "FAILED", "KILLED"]


class Tracker(ScalarLogger):
    """Keeps one run in a tracker, also over resumes. Only rank 0 talks to it.

    A tracker that cannot start refuses the run. One that fails later does not end it.
    """

    advice: str  # for a start that fails

    def __init__(self, config: RunConfig) -> None:
        self.config, self._name = config, config.logger.name
        self._is_open, self._failures = False, 0
        if importlib.util.find_spec(self._name) is None:
            raise UserError(f"logger={self._name} needs an extra: pip install '.[{self._name}]'")

    def open(self, run: Run, run_id: str | None) -> str:
        """Go on with the tracker's run of this id, or else begin one. Return its id."""
        raise NotImplementedError

    def send(self, scalars: Mapping[str, float], step: int) -> None:
        raise NotImplementedError

    def close(self, status: Status) -> None:
        raise NotImplementedError

    def on_start(self, run: Run) -> None:
        ranks.on_main(lambda: self._start(run))  # if it fails, then on all ranks

    def _start(self, run: Run) -> None:
        key = f"{self._name}/{self.config.logger.project}"
        try:
            run.state.tracker_runs[key] = self.open(run, run.state.tracker_runs.get(key))
        except Exception as error:  # each library has errors of its own
            log.debug("Traceback of the logger:", exc_info=error)
            cause = first_line(error).rstrip(".")
            raise UserError(f"logger={self._name} cannot start: {cause}. {self.advice}") from error
        self._is_open = True

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        if self._is_open:
            with self._failure_counted():
                self.send(scalars, step)

    def on_end(self, run: Run) -> None:
        if not self._is_open:
            return
        self._is_open = False
        with self._failure_counted():
            has_failed = run.state.failure is not None
            self.close("FAILED" if has_failed else "FINISHED" if run.has_finished else "KILLED")
        if self._failures:
            log.warning(
                "%d writes to %s failed. metrics.jsonl has all values.", self._failures, self._name
            )

    @contextlib.contextmanager
    def _failure_counted(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures += 1
            if self._failures == 1:
                log.warning("Cannot write to %s: %s", self._name, first_line(error))


class Wandb(Tracker):
    advice = "Run `wandb login`, or set WANDB_MODE=offline."

    def open(self, run: Run, run_id: str | None) -> str:
        import wandb

        self._run = wandb.init(
            project=self.config.logger.project,
            name=run.folder.name,
            dir=run.folder,
            id=run_id,
            resume="allow" if run_id else None,
            reinit="create_new",  # the user's program may have a run of its own
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(self.config.to_dict(), allow_val_change=True)
        # wandb's own step must rise with each call, but a step's loss and score come in two.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def send(self, scalars: Mapping[str, float], step: int) -> None:
        self._run.log({"step": step, **scalars})

    def close(self, status: Status) -> None:
        self._run.finish(exit_code={"FINISHED": 0, "FAILED": 1, "KILLED": 255}[status])


class Mlflow(Tracker):
    advice = "Check MLFLOW_TRACKING_URI."

    def open(self, run: Run, run_id: str | None) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        self._names: dict[str, str] = {}  # MLflow's, by our tag
        values = {_mlflow_name(key): str(x) for key, x in flatten(self.config.to_dict()).items()}
        if run_id and (stored := self._stored_parameters(run_id)) is not None:
            self._id = run_id
            client.update_run(run_id, status="RUNNING")
            for key, value in values.items():
                if stored.get(key) != value:  # MLflow's parameters cannot be changed
                    client.set_tag(run_id, f"resumed_with.{key}", value)
        else:
            self._id = client.create_run(
                self._experiment_id(), run_name=run.folder.name
            ).info.run_id
            client.log_batch(self._id, params=[Param(key, x) for key, x in values.items()])
        return self._id

    def _stored_parameters(self, run_id: str) -> dict[str, Any] | None:
        """Return a run's parameters, or None if it has been deleted or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            stored = self._client.get_run(run_id)
            if stored.info.lifecycle_stage == "active":
                return stored.data.params
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        log.warning("MLflow no longer has the run %s, so a new one begins here.", run_id)
        return None

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.config.logger.project
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # another job of a sweep may have been first
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        return experiment.experiment_id

    def send(self, scalars: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(self._name_of(tag), x, now, step) for tag, x in scalars.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def _name_of(self, tag: str) -> str:
        """Return a metric's name. In a local store it is a file, so it is no other's folder."""
        if tag not in self._names:
            name = _mlflow_name(tag)
            numbered = (f"{name.replace('/', '_')}_{n}" for n in itertools.count(2))
            taken = [f"{other}/" for other in self._names.values()]
            self._names[tag] = next(
                x
                for x in itertools.chain([name], numbered)
                if not any(f"{x}/".startswith(y) or y.startswith(f"{x}/") for y in taken)
            )
        return self._names[tag]

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, status)


def _mlflow_name(tag: str) -> str:
    """Return a name that MLflow takes, as for a class called "car (parked)" or "n/a/".

    One that it refuses would lose its whole batch. It must also be a plain relative path.
    """
    parts = re.sub(r"[^\w./ -]", "_", tag).split("/")
    name = "/".join(re.sub(r"^\.\.|[. ]$|^$", "_", part) for part in parts)
    return name[:_LONGEST_MLFLOW_NAME].rstrip("/. ")


TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "mlflow": Mlflow}
