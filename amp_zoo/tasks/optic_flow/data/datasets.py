"""The training and validation samples of optic flow.

After `transfer.finish_batch`, a batch has these keys. Images are floats in [0, 1].

To train:
    image: (B, T, 3, h, w), the stacks of T frames that the network sees, with colour jitter.
    frames: (B, T, 3, h, w), the same without the jitter. The loss compares these.
To score:
    image: (1, T, 3, H, W), whole frames.
    target: (1, 2, H, W), the true flow, NaN where unknown. Only if the data has any.
    pair: (1,), the index of the pair of frames that is scored.
    group: A list of one name, under which the pair is also scored; "" for none.
    is_shown: Only in the samples that TensorBoard shows, which need the reverse flow too.

No training sample holds true flow. Workers hand over less than this, so that little is copied: a
uint8 crop as `pixels` (T, h, w, 3), uint8 frames to score as `whole_pixels` (T, 3, H, W), or the
parameters of a synthetic `scene`.
"""

import bisect
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from amp_zoo.data import rng
from amp_zoo.data.augment import Colours, draw_colours, draw_window
from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.clips import FrameCache
from amp_zoo.data.crops import cut_out
from amp_zoo.data.images import resize, shrink, to_float
from amp_zoo.data.photos import stereo_pair
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord
from amp_zoo.engine.inference import shown_indices
from amp_zoo.engine.task_types import Samples
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.config import DataConfig
from amp_zoo.tasks.optic_flow.data.formats import read_flow
from amp_zoo.tasks.optic_flow.data.layouts import Span
from amp_zoo.tasks.optic_flow.data.splits import find_split
from amp_zoo.tasks.optic_flow.data.synthetic import random_scene, render, true_flows

log = logging.getLogger(__name__)

STEREO = "stereo"
DEFAULT_CROP = (64, 64)  # where no motion could be measured
_MEASURED_PAIRS = 8
_STEREO_SIZE = (64, 96)  # about ⅛, where its motion is like that of the synthetic scenes
_SYNTHETIC_EPOCH = 1024  # nominal: a scene depends on its position in the run, so none repeats
_SYNTHETIC_VALIDATION = 128


@dataclasses.dataclass(frozen=True)
class FlowData:
    """The samples to train on and to score, and whether the latter have true flow."""

    train: Samples
    validation: Samples
    has_target: bool


def load_data(
    config: DataConfig, frame_count: int, broken: BrokenFiles, record: DataRecord
) -> FlowData:
    """Find the data that `config` names. Each sample is a stack of `frame_count` frames."""
    if config.name == "samples":
        assert config.crop  # the config has checked that
        log.info("Data: synthetic motion of real photos. Validation uses other photos.")
        return FlowData(
            SyntheticTrainSamples(config, config.crop, frame_count),
            SyntheticValidationSamples(config, config.crop, frame_count),
            has_target=True,
        )
    split = find_split(config, frame_count, ImageReader(broken, config.white_level), record)
    train = TrainSamples(split.train, config, frame_count)
    validation = ValidationSamples(split.validation, frame_count, config.val_samples)
    log.info(
        "Data: %d stacks of %d frames in %d clips. Scored on %d pairs %s, %s true flow.",
        *(len(train), frame_count, len(split.train), len(validation)),
        "held out from them" if split.is_held_out else "among them",
        "with" if validation.has_target else "without",
    )
    return FlowData(train, validation, validation.has_target)


@dataclasses.dataclass(frozen=True)
class SyntheticTrainSamples:
    """The parameters of random scenes, which the device renders."""

    config: DataConfig
    size: tuple[int, int]
    frame_count: int

    def __len__(self) -> int:
        return _SYNTHETIC_EPOCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene = random_scene("train", self.size, self.frame_count, self.config.max_motion)
        return {"scene": scene} | _colours(self.config)


class SyntheticValidationSamples:
    """Scenes of held-out photos, then the real stereo pair if the model takes pairs.

    They are rendered on the CPU, so that every device is scored on the very same pixels.
    """

    def __init__(self, config: DataConfig, size: tuple[int, int], frame_count: int) -> None:
        self.config, self.size, self.frame_count = config, size, frame_count
        self.scene_count = config.val_samples or _SYNTHETIC_VALIDATION

    def __len__(self) -> int:
        has_stereo_pair = self.frame_count == 2
        return self.scene_count + int(has_stereo_pair)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index == self.scene_count:
            return _stereo_sample() | _mark_if_shown(index, self)
        size, pair = self.size, index % (self.frame_count - 1)
        scene = random_scene("validation", size, self.frame_count, self.config.max_motion)
        scenes = default_collate([scene])
        frames, flows = render(scenes, "validation", size)[0], true_flows(scenes, size)[0]
        sample = {"image": frames, "pair": pair, "group": "", "target": flows[pair]}
        return sample | _mark_if_shown(index, self)


def _mark_if_shown(index: int, samples: Samples) -> dict[str, bool]:
    return {"is_shown": True} if index in shown_indices(len(samples)) else {}


def _stereo_sample() -> dict[str, Any]:
    """Return the stereo pair as a sample. Its flow is horizontal: minus the disparity."""
    views, disparity = stereo_pair()
    known = disparity.isfinite()
    maps = torch.stack([disparity.where(known, 0), known.to(disparity)])
    total, known_fraction = F.adaptive_avg_pool2d(maps, _STEREO_SIZE)
    u = -total / known_fraction * _STEREO_SIZE[1] / disparity.shape[1]
    flow = torch.stack([u, torch.zeros_like(u)]).where(known_fraction > 0.5, torch.nan)
    return {
        "image": resize(to_float(views), _STEREO_SIZE),
        "pair": 0,
        "group": STEREO,
        "target": flow,
    }


class _FlatIndex:
    """Indexes the items of many lists as one sequence, without copying them."""

    def __init__(self, lists: Sequence[Sequence[int]]) -> None:
        self._lists = lists
        self._starts = [0, *itertools.accumulate(map(len, lists))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[int, int]:
        """Return the index of the list, and the item."""
        list_index = bisect.bisect_right(self._starts, index) - 1
        return list_index, self._lists[list_index][index - self._starts[list_index]]


class TrainSamples:
    """Each run of `frame_count` frames in a span, randomly cropped, mirrored and reversed."""

    def __init__(self, spans: list[Span], config: DataConfig, frame_count: int) -> None:
        self.clips = [span.clip for span in spans]
        self.starts = _FlatIndex([x.frames[: len(x.frames) - frame_count + 1] for x in spans])
        self.cache = FrameCache(config.max_side, config.cache_megabytes * 2**20)
        self.config, self.frame_count = config, frame_count
        self.crop = config.crop or DEFAULT_CROP  # the task sets it, once it knows the motion

    def __len__(self) -> int:
        return len(self.starts)

    def some_pairs(self) -> Iterator[Tensor]:
        """Yield a few evenly spaced pairs of whole frames (2, 3, H, W), as training sees them."""
        count = min(len(self), _MEASURED_PAIRS)
        for number in range(count):
            span_index, start = self.starts[(2 * number + 1) * len(self) // (2 * count)]
            clip = self.clips[span_index]
            with clip.reader.broken.checking_early():
                yield shrink(clip.read(start, 2), self.config.max_side)

    def __getitem__(self, index: int) -> dict[str, Any]:
        span_index, start = self.starts[index]
        frames = self.cache.read(self.clips[span_index], start, self.frame_count)
        seeks_motion = self.config.moving_crops and rng.bernoulli(self.config.moving_crops)
        weights = _change(frames) if seeks_motion else None
        window = draw_window(frames[0].shape[1:], self.crop, self.config.zoom, weights)
        if rng.bernoulli(0.5):
            frames = frames[::-1]
        pixels = cut_out(frames, window)
        return {"pixels": pixels, "mirror": rng.bernoulli(0.5)} | _colours(self.config)


class ValidationSamples:
    """Evenly spaced pairs of whole frames: those with true flow, or any if none has it."""

    cost = 1.0  # the task sets it, once it knows the crop

    def __init__(self, spans: list[Span], frame_count: int, limit: int | None) -> None:
        self.spans, self.frame_count, self.limit = spans, frame_count, limit
        self.has_target = any(span.flow_files for span in spans)
        self.pairs = _FlatIndex(
            [list(x.flow_files) if self.has_target else x.frames[:-1] for x in spans]
        )

    def __len__(self) -> int:
        return min(len(self.pairs), self.limit or len(self.pairs))

    def __getitem__(self, index: int) -> dict[str, Any]:
        span_index, number = self.pairs[index * len(self.pairs) // len(self)]
        span = self.spans[span_index]
        start = min(number, span.frames.stop - self.frame_count)
        frames = span.clip.read(start, self.frame_count)
        sample = {"whole_pixels": frames, "pair": number - start, "group": span.group}
        sample |= _mark_if_shown(index, self)
        if not self.has_target:
            return sample
        flow = read_flow(span.flow_files[number])
        if flow.shape[1:] != frames.shape[2:]:
            raise UserError(f"{span.flow_files[number]} differs in size from its frames.")
        if flow.isnan().all():
            raise UserError(f"{span.flow_files[number]} has no pixel with known flow.")
        return sample | {"target": flow}


def _change(frames: Sequence[Tensor]) -> Tensor:
    """Return a coarse map of how much the frames differ, squared so that noise counts little."""
    first, last = torch.stack([to_float(frames[index][:, ::4, ::4]) for index in (0, -1)])
    return (last - first).square().sum(0) + 1e-9


def _colours(config: DataConfig) -> dict[str, Colours]:
    """Return a sample's random colour jitter, or nothing if that is turned off."""
    return {"colours": draw_colours(config.colour_jitter)} if config.colour_jitter else {}
