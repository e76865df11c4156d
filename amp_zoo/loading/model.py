"""`amp_zoo.load`, and the model that it returns."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from amp_zoo.cli.arguments import literal, quote
from amp_zoo.data.reader import ImageReader
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.resume import start
from amp_zoo.engine.support.hooks import predictor_of
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Predictor
from amp_zoo.errors import UserError
from amp_zoo.loading.images import ImageLike, as_image
from amp_zoo.loading.stored_job import stored_job
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.random_state import generators_restored
from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.state import RunState
from amp_zoo.settings.schema import absolute
from amp_zoo.trainer.modes import build_policy, precision_applied


class TrainedModel:
    """A trained task, ready to predict. `amp_zoo.load` returns it.

    Attributes:
        network: The plain `nn.Module` whose weights `mode=export` writes, in eval mode.
    """

    def __init__(self, task: Task, policy: Policy, config: RunConfig, state: RunState) -> None:
        self._task, self._policy, self._config, self._state = task, policy, config, state
        self.network: nn.Module = task.eval().exported()
        with self._in_precision():  # moves the task to its device, and checks the fp32 set
            pass

    @property
    def class_names(self) -> list[str]:
        """The name of each class id, or of each R-CNN label, of which 0 is the background."""
        return list(self._predictor().class_names)

    @property
    def keypoint_names(self) -> list[str]:
        """The name of each keypoint, in the order of `predict`'s result."""
        return list(self._predictor().keypoint_names)

    def predict(self, *images: ImageLike) -> Any:
        """Predict for one image, or for optic flow's two frames, as `mode=predict` does.

        During a call the precision's settings are the whole process's, so run no torch in other
        threads.

        Args:
            images: Each a path, a PIL image, an array (H, W, 3) or a tensor (3, H, W). Values are
                RGB or grey: uint8, uint16, or floats in [0, 1].

        Returns:
            CPU tensors at the input's size: a flow (2, H, W) in pixels, an image (3, H, W) in
            [0, 1], class ids (H, W), or torchvision's dict of detections. MotionNet also takes up
            to a whole stack of T frames, and then returns their flows (T − 1, 2, H, W).
            Masks are probabilities. A keypoint's third value is 1, as in torchvision.
        """
        predictor = self._predictor()
        most = len(predictor.inputs)
        if not min(most, 2) <= len(images) <= most:
            needed = {1: "one image", 2: "two frames"}.get(most, f"2 to {most} frames")
            raise UserError(f"{self._config.task['name']} takes {needed}, not {len(images)}.")
        reader = ImageReader(white_level=predictor.white_level)
        tensors = [as_image(image, reader) for image in images]
        if len(sizes := {tuple(x.shape[1:]): None for x in tensors}) > 1:
            raise UserError(f"The frames differ in size: {' and '.join(map(str, sizes))}.")
        self._task.eval()
        infer = Inference(self._task, self._policy, check_for_stop=lambda: None)
        # The caller's own autocast block must not reach the pre- and post-processing.
        with self._in_precision(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return predictor.predict(tensors, infer)

    def _predictor(self) -> Predictor:
        return predictor_of(self._task, "predict()", "Or call the model's `network`.")

    @contextlib.contextmanager
    def _in_precision(self) -> Iterator[None]:
        """Apply the run's precision for one call only, as its settings are the whole process's."""
        with contextlib.ExitStack() as stack:
            if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:  # a deterministic run sets it
                stack.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
            stack.enter_context(generators_restored(self._policy.device))
            stack.enter_context(
                precision_applied(self._task, self._policy, self._config, self._state)
            )
            yield


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "auto",
    precision: str | None = None,
    trust_code: bool = False,
    config_dir: str | os.PathLike[str] | None = None,
) -> TrainedModel:
    """Load a run of the command line, to predict with it. It needs no data, and writes nothing.

    Args:
        path: A run folder, for its last checkpoint, or a checkpoint file such as `best.pt`.
        device: "auto" (CUDA if there is one, else the CPU), or a name such as "cuda:1".
        precision: A value of `precision=`, such as "fp32". None is the run's own.
        trust_code: Let the stored config name code to import, such as a network of your own.
        config_dir: The run's `--config-dir`, if its task, data or network is found there.

    Raises:
        UserError: If the run cannot be opened, or names code that is not trusted.

    Example:
        model = amp_zoo.load("outputs/clip")
        flow = model.predict("first.png", "second.png")
    """
    overrides = [f"device={quote(literal(str(device)))}"]
    overrides += [f"precision={quote(str(precision))}"] if precision else []
    overrides += ["trust_code=true"] if trust_code is True else []
    with _import_path_restored():
        try:
            job = stored_job(
                absolute(path), overrides, absolute(config_dir) if config_dir else None
            )
        except UserError as error:
            raise UserError(_in_pythons_words(str(error))) from None
        policy, checkpoint = build_policy(job.config), Checkpoint.load(absolute(path))
        with generators_restored(policy.device):
            task = job.build_task(checkpoint)
            state = start(task, job.config, checkpoint)
    return TrainedModel(task, policy, job.config, state)


@contextlib.contextmanager
def _import_path_restored() -> Iterator[None]:
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = before


def _in_pythons_words(message: str) -> str:
    """Make a message of the command line name `load`'s arguments instead of its own."""
    message = message.replace("add trust_code=true", "pass trust_code=True")
    if "Give the --config-dir" in message:
        message += (
            " A run of amp_zoo.Trainer has none: build its task, and give that the checkpoint's "
            '"model" with load_state_dict.'
        )
    return message.replace("--config-dir", "config_dir")
