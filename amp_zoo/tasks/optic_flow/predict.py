"""Predict the flow between consecutive frames: in memory, or of a user's videos and folders."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from amp_zoo.data.clips import Clip, find_clips
from amp_zoo.data.images import shrink, to_float, write_png
from amp_zoo.data.reader import ImageReader
from amp_zoo.errors import UserError
from amp_zoo.networks.any_size import fit_long_side, is_symbolic, resize_antialiased, smaller
from amp_zoo.tasks.optic_flow.data.formats import write_flo
from amp_zoo.tasks.optic_flow.visualise import flow_colours, max_length

log = logging.getLogger(__name__)

# Runs the task on a batch with an `image`, and returns its `flow`.
Infer = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


def network_frames(frames: Tensor, max_side: int | None) -> Tensor:
    """Shrink stacks (B, T, 3, H, W), if need be, until neither side is longer than `max_side`."""
    size = frames.shape[-2:]
    if max_side is None or not is_symbolic(size):
        return shrink(frames, max_side)
    shrunk = list(map(smaller, size, fit_long_side(size, max_side)))
    return resize_antialiased(frames.flatten(0, 1), shrunk).unflatten(0, frames.shape[:2])


def predict_stack(frames: Sequence[Tensor], infer: Infer, frame_count: int) -> Tensor:
    """Return the flows (T − 1, 2, H, W) between T frames. The last fills up a short stack."""
    padding = [frames[-1]] * (frame_count - len(frames))
    image = torch.stack([to_float(frame) for frame in (*frames, *padding)])[None]
    return infer({"image": image})["flow"][: len(frames) - 1]


def predict_frames(frames: Sequence[Tensor], infer: Infer, frame_count: int) -> Tensor:
    """Return the flow (2, H, W) between two frames, or the flows (T − 1, 2, H, W) between more."""
    if len(frames) < frame_count:
        log.warning("The network takes %d frames: the last is repeated.", frame_count)
    flows = predict_stack(frames, infer, frame_count)
    return flows[0] if len(frames) == 2 else flows


def predict_files(
    source: Path, folder: Path, infer: Infer, frame_count: int, reader: ImageReader
) -> int:
    """Write a `.flo` file and a PNG for each pair of frames, and return the number of pairs.

    Both are named after the pair's first frame.
    """
    clips = find_clips(source, reader)
    if not any(len(clip) > 1 for clip in clips):
        raise UserError(f"input: {source} holds no video or folder with two frames or more.")
    names = {clip: clip.output_names(source)[:-1] for clip in clips}
    owners: dict[Path, Clip] = {}
    for clip in clips:
        for name in names[clip]:
            if (owner := owners.setdefault(name, clip)) is not clip:
                raise UserError(f"{owner.path} and {clip.path} would both write {name}.flo.")
    count = 0
    for clip in clips:
        if len(clip) < 2:
            log.warning("Left out %s: flow needs two frames.", clip.path)
            continue
        log.info("%s: %d pairs.", clip.path, len(clip) - 1)
        for name, flow in zip(names[clip], _flows(clip, infer, frame_count), strict=True):
            if flow is None:
                continue
            if not flow.isfinite().all():
                log.warning("The flow for %s is not finite everywhere: marked as unknown.", name)
            write_flo(folder / f"{name}.flo", flow)
            write_png(folder / f"{name}.png", flow_colours(flow, max_length(flow)))
            count += 1
    return count


def _flows(clip: Clip, infer: Infer, frame_count: int) -> Iterator[Tensor | None]:
    """Yield each pair's flow, or None for a pair with a broken frame."""
    done = 0
    while done < len(clip) - 1:
        with clip.reader.broken.skippable():
            for flow in _flows_from(clip, done, infer, frame_count):
                done += 1
                yield flow
        if done < len(clip) - 1:
            done += 1
            yield None


def _flows_from(clip: Clip, start: int, infer: Infer, frame_count: int) -> Iterator[Tensor]:
    """Yield the flows from frame `start` on, decoding the clip once.

    The last stack overlaps the one before, so that it is full of real frames.
    """
    frames = clip.frames(start)
    stack = [next(frames)]
    while new_frames := list(itertools.islice(frames, frame_count - 1)):
        stack = (stack + new_frames)[-frame_count:]
        if len(stack) < frame_count:
            log.warning("%s has under %d frames: its last is repeated.", clip.path, frame_count)
        yield from predict_stack(stack, infer, frame_count)[-len(new_frames) :]
