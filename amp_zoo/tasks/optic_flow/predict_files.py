"""`mode=predict`: write the flow of videos and folders of frames, as a movie, a table and files."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from amp_zoo.data.clips import Clip, find_clips
from amp_zoo.data.images import shrink, write_png
from amp_zoo.engine.support.predicting import FilePredictor, Result, Results, sampled_stacks
from amp_zoo.engine.task import Task
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.config import DataConfig
from amp_zoo.tasks.optic_flow.data.formats import write_flo
from amp_zoo.tasks.optic_flow.motion import ReachCheck, measure_motion
from amp_zoo.tasks.optic_flow.movement import COLUMNS, find_movement
from amp_zoo.tasks.optic_flow.networks.base import FlowModel
from amp_zoo.tasks.optic_flow.predict import Infer, predict_stack
from amp_zoo.tasks.optic_flow.visualise import flow_colours, max_length, movie_frame

log = logging.getLogger(__name__)

_SAMPLED_FRACTION = 0.03  # of a clip's pairs, which set its colour scale before it is streamed
_SAMPLED_PAIRS = (4, 200)
_SATURATED = 0.001  # the fraction of the fastest sampled pair that may be beyond the scale
_MEASURED_PAIRS = 8


class FlowPredictor(FilePredictor):
    """Writes each pair's flow. A pair has the number and the name of its first frame.

    With `fits_model`, the network has not been trained, and takes its depth from each clip.
    """

    columns = COLUMNS
    writes_frames = True
    bytes_per_pixel = 9  # two floats, and a PNG

    def __init__(
        self,
        task: Task,
        source: Path,
        folder: Path,
        config: DataConfig,
        model: FlowModel,
        infer: Infer,
        fits_model: bool = False,
    ) -> None:
        super().__init__(task, source, folder, config.white_level)
        self._model, self._infer, self._fits_model = model, infer, fits_model
        self._max_side = config.max_side
        self._check_reach = ReachCheck(model.reach, config.max_side)

    def find_inputs(self) -> tuple[list[Path], list[Clip]]:
        clips = find_clips(self.source, self.reader)
        if not any(len(clip) > 1 for clip in clips):
            raise UserError(
                f"input: {self.source} holds no video or folder with two frames or more."
            )
        for clip in clips:
            if len(clip) < 2:
                log.warning("Left out %s: flow needs two frames.", clip.path)
        return [], [clip for clip in clips if len(clip) > 1]

    def predict_clip(self, clip: Clip) -> Results:
        if self._fits_model:
            self._fit_model(clip)
        flows: Iterator[tuple[int, Tensor, Tensor, Tensor]] = self._flows(clip)
        count = min(max(round(_SAMPLED_FRACTION * len(clip)), _SAMPLED_PAIRS[0]), _SAMPLED_PAIRS[1])
        if len(clip) - 1 <= count:  # all would be sampled, so predict them just once
            known = list(flows)
            flows, scale = iter(known), _colour_scale(flow for *_, flow in known)
        else:
            scale = _colour_scale(self._sampled_flows(clip, count))
        for number, first, second, flow in flows:
            yield number, self._result(first, second, flow, scale, f"{clip.path}, frame {number}")

    def _result(
        self, first: Tensor, second: Tensor, flow: Tensor, scale: float, origin: str
    ) -> Result:
        def write_files(name: Path) -> None:
            write_flo(self.folder / f"{name}.flo", flow)
            write_png(self.folder / f"{name}.png", flow_colours(flow, max_length(flow)))

        if not flow.isfinite().all():
            log.warning("The flow of %s is not finite everywhere: marked as unknown.", origin)
            picture = movie_frame(first, flow, None, scale)
            return Result(picture, write_files, [[None] * len(COLUMNS)])
        movement = find_movement(first, second, flow)
        picture = movie_frame(first, flow, movement.is_object, scale)
        return Result(picture, write_files, [movement.row()])

    def _flows(self, clip: Clip) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Yield each pair's number, frames and flow. A broken frame is in no pair.

        The last stack overlaps the one before, so that it is full of real frames. Each starts
        afresh: keeping the last pyramid and flow would spare only the cheapest work, and let an
        error live on in later pairs.
        """
        count = self._model.frame_count
        with contextlib.closing(clip.readable_frames()) as readable:
            for _, run in itertools.groupby(enumerate(readable), lambda x: x[1][0] - x[0]):
                numbered = (item for _, item in run)
                stack = list(itertools.islice(numbered, 1))
                while new := list(itertools.islice(numbered, count - 1)):
                    stack = (stack + new)[-count:]
                    numbers, frames = zip(*stack, strict=True)
                    if len(stack) < count:
                        log.warning(
                            "%s has under %d frames: its last is repeated.", clip.path, count
                        )
                    self._check_reach(frames)
                    flows = predict_stack(frames, self._infer, count)
                    for index in range(len(stack) - 1 - len(new), len(stack) - 1):
                        yield numbers[index], frames[index], frames[index + 1], flows[index]

    def _sampled_flows(self, clip: Clip, count: int) -> Iterator[Tensor]:
        length = self._model.frame_count
        for stack in sampled_stacks(clip, count, length, "choosing the colour scale"):
            yield from predict_stack(list(stack), self._infer, length)

    def _fit_model(self, clip: Clip) -> None:
        pairs = sampled_stacks(clip, _MEASURED_PAIRS, 2, "measuring the motion")
        if motion := measure_motion(shrink(pair, self._max_side) for pair in pairs):
            log.info("Motion: up to %.0f px a frame.", motion.pixels)
            self._model.fit_to(motion)
            self._check_reach = ReachCheck(self._model.reach, self._max_side)


def _colour_scale(flows: Iterator[Tensor]) -> float:
    """Return the speed, in pixels a frame, that gets the full colour."""
    speeds = [1.0]
    for flow in flows:
        lengths = flow.nan_to_num(0, 0, 0).square().sum(0).sqrt().flatten()
        speeds.append(float(lengths.topk(1 + int(_SATURATED * len(lengths))).values[-1]))
    return float(f"{max(speeds):.2g}")
