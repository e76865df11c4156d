"""Clips: runs of consecutive frames, from a video file or a folder of images."""

import contextlib
import dataclasses
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.files import find_files, output_names
from amp_zoo.data.images import IMAGE_SUFFIXES, read_image, shrink, stored_size
from amp_zoo.data.video import VIDEO_SUFFIXES, Video
from amp_zoo.errors import UserError


@dataclasses.dataclass(frozen=True, eq=False)
class Clip:
    """A sequence of frames, which are decoded only when they are read."""

    path: Path  # the video file, or the folder of the frames
    source: Video | Sequence[Path]

    def __len__(self) -> int:
        return len(self.source)

    def frames(self, start: int = 0) -> Generator[Tensor]:
        """Yield uint8 frames (3, H, W) of one size, from number `start` to the end."""
        source, size = self.source, None
        frames = (
            source.frames(start) if isinstance(source, Video) else map(read_image, source[start:])
        )
        for number, frame in enumerate(frames, start):
            if size not in (None, frame.shape):
                name = (
                    f"Frame {number} of {self.path}"
                    if isinstance(source, Video)
                    else source[number]
                )
                raise UserError(f"{name} differs in size from the image before it.")
            size = frame.shape
            yield frame

    def read(self, start: int, count: int) -> Tensor:
        """Return `count` uint8 frames from number `start` on, as (count, 3, H, W)."""
        with contextlib.closing(self.frames(start)) as frames:
            return torch.stack(list(itertools.islice(frames, count)))

    def output_names(self, root: Path) -> list[Path]:
        """Return each frame's output name: its path below `root`, without a suffix."""
        if isinstance(self.source, Video):
            stem = output_names([self.path], root)[self.path]
            return [Path(f"{stem}_{number:06d}") for number in range(len(self))]
        return list(output_names(list(self.source), root).values())


def find_clips(root: Path, broken: BrokenFiles) -> list[Clip]:
    """Return a clip for each video at or below `root`, and one for each folder of images."""
    clips, folders = [], defaultdict(list)
    for file in find_files(root, IMAGE_SUFFIXES | VIDEO_SUFFIXES):
        if file.suffix.lower() in VIDEO_SUFFIXES:
            with broken.skippable():
                clips.append(Clip(file, Video(file)))
        else:
            folders[file.parent].append(file)
    broken.check_early(list(itertools.chain(*folders.values())), stored_size)
    return clips + [Clip(folder, files) for folder, files in folders.items()]


class FrameCache:
    """Keeps the most recently read frames, shrunk to `max_side`, within a budget of bytes."""

    def __init__(self, max_side: int | None, budget: int) -> None:
        self._max_side, self._budget, self._bytes = max_side, budget, 0
        self._frames: OrderedDict[tuple[Clip, int], Tensor] = OrderedDict()

    def read(self, clip: Clip, start: int, count: int) -> list[Tensor]:
        """Return `count` frames (3, H, W). They are not copied, so do not change them in place."""
        keys = [(clip, number) for number in range(start, start + count)]
        if not all(key in self._frames for key in keys):
            with contextlib.closing(clip.frames(start)) as decoded:
                frames = list(itertools.islice(decoded, count))
            for key, frame in zip(keys, frames, strict=True):
                if key not in self._frames:
                    self._frames[key] = shrink(frame, self._max_side)
                    self._bytes += self._frames[key].nbytes
        for key in keys:
            self._frames.move_to_end(key)
        frames = [self._frames[key] for key in keys]
        while self._bytes > self._budget:
            self._bytes -= self._frames.popitem(last=False)[1].nbytes
        return frames
