"""The scalars of a run and their tags, which are the same in every logger."""

from collections.abc import Mapping

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.inference import Evaluation
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task_types import Progress


class ScalarLogger(Callback):
    """Passes the scalars of each logged step, and of each evaluation, to `write_scalars`."""

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        raise NotImplementedError

    def after_step(self, run: Run, progress: Progress, result: StepResult) -> None:
        if not run.is_logged_step:
            return
        scalars = {
            "loss/total": sum(result.losses.values()),
            **{f"loss/{name}": value for name, value in result.losses.items()},
            **{f"learning_rate/{name}": x[0] for name, x in result.learning_rates.items()},
            **{f"gradient_norm/{name}": norm for name, norm in result.gradient_norms.items()},
            **{f"task/{name}": value for name, value in run.logged.items()},
            "amp/loss_scale": result.scale,
            "amp/skipped_steps": run.skipped_steps,
            "time/step_seconds": run.step_seconds,
        }
        # A learning rate may be a tensor.
        self.write_scalars({tag: float(value) for tag, value in scalars.items()}, run.steps)

    def after_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        self.write_scalars(evaluation_scalars(evaluation, run.task.primary_metric), run.steps)


def evaluation_scalars(evaluation: Evaluation, primary_metric: str | None) -> dict[str, float]:
    """Return an evaluation's metrics by tag."""
    metrics = evaluation.metrics
    # Capitals sort first, also among TensorBoard's HParams columns.
    score = {f"Score/{name}": x for name, x in metrics.items() if name == primary_metric}
    return score | {f"metrics/{name}": value for name, value in metrics.items()}
