"""Training and validation samples.

Workers hand over uint8 pixels, or a synthetic scene's numbers. `finish_batch` makes these of them:
To train: `frames` (T, 3, h, w) in [0, 1] for the loss, and `inputs`, their colour-jittered copy.
To score: whole `frames`, the number of the `pair` among them that counts, its `group`, and its
true `flow` (2, H, W) if there is one. No training sample holds true flow.
"""

import bisect
import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data import rng
from amp_zoo.data.augment import Colours, draw_colours, draw_window, recolour
from amp_zoo.data.clips import FrameCache
from amp_zoo.data.crops import cut_out, finish_crops, from_uint8, holds
from amp_zoo.data.images import resize, to_float
from amp_zoo.data.photos import stereo_pair
from amp_zoo.engine.task import Samples
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.config import DataConfig
from amp_zoo.tasks.optic_flow.formats import read_flow
from amp_zoo.tasks.optic_flow.layouts import Span, find_split
from amp_zoo.tasks.optic_flow.synthetic import draw_scene, render, true_flows

log = logging.getLogger(__name__)

STEREO = "stereo"
_STEREO_SIZE = (64, 96)  # about ⅛, where its motion is like that of the synthetic scenes
_SYNTHETIC_EPOCH = 1024  # nominal: a scene depends on its position in the run, so none repeats
_SYNTHETIC_VALIDATION = 128


@dataclasses.dataclass(frozen=True)
class FlowData:
    train: Samples
    validation: Samples
    has_truth: bool


def load_data(config: DataConfig, frame_count: int, broken: BrokenFiles) -> FlowData:
    if config.name == "samples":
        log.info("Data: synthetic motion of real photos. Validation uses other photos.")
        scenes = TrainScenes(config, frame_count), ValidationScenes(config, frame_count)
        return FlowData(*scenes, has_truth=True)
    split = find_split(config, frame_count, broken)
    train = TrainWindows(split.train, config, frame_count)
    validation = ValidationWindows(split.validation, frame_count, config.val_samples)
    log.info(
        "Data: %d stacks of %d frames in %d clips. Scored on %d pairs %s, %s true flow.",
        *(len(train), frame_count, len(split.train), len(validation)),
        "held out from them" if split.is_held_out else "among them",
        "with" if validation.has_truth else "without",
    )
    return FlowData(train, validation, validation.has_truth)


def finish_batch(batch: Any, config: DataConfig) -> Any:
    """Turn what the workers hand over into floats, on the batch's device."""
    if holds(batch, "scene"):
        frames = render(batch["scene"], "train", config.crop)
    elif holds(batch, "pixels"):
        frames = finish_crops(batch, config.crop)
    elif holds(batch, "frames") and batch["frames"].dtype == torch.uint8:
        return {**batch, "frames": from_uint8(batch["frames"])}
    else:
        return batch
    inputs = recolour(frames, batch["colours"]) if "colours" in batch else frames
    return {"frames": frames, "inputs": inputs}


@dataclasses.dataclass(frozen=True)
class TrainScenes:
    config: DataConfig
    frame_count: int

    def __len__(self) -> int:
        return _SYNTHETIC_EPOCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene = draw_scene("train", self.config.crop, self.frame_count, self.config.max_motion)
        return {"scene": scene} | _colours(self.config)


class ValidationScenes:
    """Scenes of held-out photos, then the real stereo pair if the model takes pairs.

    They are rendered on the CPU, so that every device is scored on the very same pixels.
    """

    def __init__(self, config: DataConfig, frame_count: int) -> None:
        self.config, self.frame_count = config, frame_count
        self.scene_count = config.val_samples or _SYNTHETIC_VALIDATION

    def __len__(self) -> int:
        return self.scene_count + (self.frame_count == 2)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index == self.scene_count:
            return _stereo_sample()
        size, pair = self.config.crop, index % (self.frame_count - 1)
        scene = draw_scene("validation", size, self.frame_count, self.config.max_motion)
        scenes = default_collate([scene])
        frames, flows = render(scenes, "validation", size)[0], true_flows(scenes, size)[0]
        return {"frames": frames, "pair": pair, "group": "", "flow": flows[pair]}


def _stereo_sample() -> dict[str, Any]:
    views, disparity = stereo_pair()
    known = disparity.isfinite()
    maps = torch.stack([disparity.where(known, 0), known.to(disparity)])
    total, share_known = F.adaptive_avg_pool2d(maps, _STEREO_SIZE)
    u = -total / share_known * _STEREO_SIZE[1] / disparity.shape[1]
    flow = torch.stack([u, torch.zeros_like(u)]).where(share_known > 0.5, torch.nan)
    return {
        "frames": resize(to_float(views), _STEREO_SIZE),
        "pair": 0,
        "group": STEREO,
        "flow": flow,
    }


class _Numbering:
    """Numbers the items of many lists in one sequence, without listing them."""

    def __init__(self, lists: Sequence[Sequence[int]]) -> None:
        self._lists = lists
        self._starts = [0, *itertools.accumulate(map(len, lists))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[int, int]:
        """Return which list, and the item."""
        which = bisect.bisect_right(self._starts, index) - 1
        return which, self._lists[which][index - self._starts[which]]


class TrainWindows:
    """Every run of `frame_count` frames inside one span: zoomed, cropped, mirrored, reversed."""

    def __init__(self, spans: list[Span], config: DataConfig, frame_count: int) -> None:
        self.clips = [span.clip for span in spans]
        self.starts = _Numbering([x.frames[: len(x.frames) - frame_count + 1] for x in spans])
        self.cache = FrameCache(config.max_side, config.cache_megabytes * 2**20)
        self.config, self.frame_count = config, frame_count

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        which, start = self.starts[index]
        frames = self.cache.read(self.clips[which], start, self.frame_count)
        seeks_motion = self.config.moving_crops and rng.bernoulli(self.config.moving_crops)
        interest = _change(frames) if seeks_motion else None
        window = draw_window(frames[0].shape[1:], self.config.crop, self.config.zoom, interest)
        pixels = cut_out(frames[::-1] if rng.bernoulli(0.5) else frames, window)
        return {"pixels": pixels, "mirror": rng.bernoulli(0.5)} | _colours(self.config)


class ValidationWindows:
    """Evenly spaced pairs: those with true flow, or any if none has it."""

    def __init__(self, spans: list[Span], frame_count: int, limit: int | None) -> None:
        self.spans, self.frame_count, self.limit = spans, frame_count, limit
        self.has_truth = any(span.truths for span in spans)
        self.pairs = _Numbering(
            [list(x.truths) if self.has_truth else x.frames[:-1] for x in spans]
        )

    def __len__(self) -> int:
        return min(len(self.pairs), self.limit or len(self.pairs))

    def __getitem__(self, index: int) -> dict[str, Any]:
        which, number = self.pairs[index * len(self.pairs) // len(self)]
        span = self.spans[which]
        start = min(number, span.frames.stop - self.frame_count)
        frames = span.clip.read(start, self.frame_count)
        sample = {"frames": frames, "pair": number - start, "group": span.group}
        if not self.has_truth:
            return sample
        flow = read_flow(span.truths[number])
        if flow.shape[1:] != frames.shape[2:]:
            raise UserError(f"{span.truths[number]} differs in size from its frames.")
        if flow.isnan().all():
            raise UserError(f"{span.truths[number]} has no pixel with known flow.")
        return sample | {"flow": flow}


def _change(frames: Sequence[Tensor]) -> Tensor:
    """A coarse map of how much the frames differ, squared so that noise counts for little."""
    first, last = to_float(torch.stack([frames[0][:, ::4, ::4], frames[-1][:, ::4, ::4]]))
    return (last - first).square().sum(0) + 1e-9


def _colours(config: DataConfig) -> dict[str, Colours]:
    return {"colours": draw_colours(config.colour_jitter)} if config.colour_jitter else {}
