"""Clips: runs of consecutive frames, from a video, a stack of pages or a folder of images."""

import contextlib
import dataclasses
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from amp_zoo.data.decoding import decode_pages, find_pages
from amp_zoo.data.files import find_files
from amp_zoo.data.images import IMAGE_SUFFIXES, same_dtype, shrink
from amp_zoo.data.raster import Raster
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.video import VIDEO_SUFFIXES, Video
from amp_zoo.errors import UserError

_MAY_HAVE_PAGES = {".apng", ".png", ".tif", ".tiff", ".webp"}


@dataclasses.dataclass(frozen=True)
class Pages:
    """The frames of a TIFF stack, or of an animated PNG or WebP."""

    path: Path
    places: Sequence[Any]

    def __len__(self) -> int:
        return len(self.places)

    def frames(self, start: int = 0) -> Generator[Raster]:
        yield from decode_pages(self.path, self.places[start:])


@dataclasses.dataclass(frozen=True, eq=False)
class Clip:
    """A sequence of frames, which are decoded only when they are read."""

    path: Path  # the file that holds all frames, or their folder
    source: Video | Pages | Sequence[Path]
    reader: ImageReader = dataclasses.field(default_factory=ImageReader)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def files(self) -> Sequence[Path]:
        """Each frame's own file. A clip in one file has none."""
        return self.source if isinstance(self.source, Sequence) else ()

    @property
    def frame_rate(self) -> float | None:
        return self.source.frame_rate if isinstance(self.source, Video) else None

    def seconds(self, number: int) -> float | None:
        """Return the time of a frame. Only a video's frames have one."""
        return self.source.seconds(number) if isinstance(self.source, Video) else None

    def readable_frames(self) -> Generator[tuple[int, Tensor]]:
        """Yield each frame with its number. With `skip_broken_files`, go on after a broken one."""
        number = 0
        while number < len(self):
            with self.reader.broken.skippable(), contextlib.closing(self.frames(number)) as frames:
                for frame in frames:
                    yield number, frame
                    number += 1
            number += 1

    def frames(self, start: int = 0) -> Generator[Tensor]:
        """Yield images (3, H, W) of one size, from number `start` to the end."""
        size = None
        for number, frame in enumerate(self._decoded(start), start):
            if size not in (None, frame.shape):
                name = self.files[number] if self.files else f"Frame {number} of {self.path}"
                raise UserError(f"{name} differs in size from the image before it.")
            size = frame.shape
            yield frame

    def _decoded(self, start: int) -> Generator[Tensor]:
        if isinstance(self.source, Sequence):
            yield from map(self.reader.read, self.source[start:])
            return
        with contextlib.closing(self.source.frames(start)) as rasters:
            yield from (self.reader.convert(raster, self.path) for raster in rasters)

    def read(self, start: int, count: int) -> Tensor:
        """Return `count` frames from number `start` on, as (count, 3, H, W)."""
        with contextlib.closing(self.frames(start)) as frames:
            return torch.stack(same_dtype(list(itertools.islice(frames, count))))

    def output_name(self, root: Path) -> Path:
        """Return the name of the clip's movie and table: its path below `root`, with no suffix."""
        name = (
            Path(self.path.name or "frames") if self.path == root else self.path.relative_to(root)
        )
        return name if self.files else name.with_suffix("")

    def frame_name(self, root: Path, number: int) -> Path:
        """Return the name of one frame's own outputs, likewise."""
        if self.files:
            return self.files[number].relative_to(root).with_suffix("")
        return Path(f"{self.output_name(root)}_{number:06d}")


def find_clips(root: Path, reader: ImageReader) -> list[Clip]:
    """Return a clip for each video or stack at or below `root`, and for each folder of images."""
    clips, folders = [], defaultdict(list)
    for file in find_files(root, IMAGE_SUFFIXES | VIDEO_SUFFIXES):
        with reader.broken.skippable():
            if file.suffix.lower() in VIDEO_SUFFIXES:
                clips.append(Clip(file, Video(file), reader))
            elif file.suffix.lower() in _MAY_HAVE_PAGES and len(places := find_pages(file)) > 1:
                clips.append(Clip(file, Pages(file, places), reader))
            else:
                folders[file.parent].append(file)
    for clip in [clip for clip in clips if len(clip)][:1]:
        with reader.broken.checking_early():
            clip.read(0, 1)  # a warning about its range then comes now, and not from each worker
    reader.check(list(itertools.chain(*folders.values())))
    return clips + [Clip(folder, files, reader) for folder, files in folders.items()]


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
