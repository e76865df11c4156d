"""Write a movie that a browser plays: H.264 in MP4, as yuv420p, with its index at the front."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from amp_zoo.data.growing_files import GrowingFile
from amp_zoo.data.images import resize, shrink, to_uint8

_LONGEST_SIDE = 3840  # hardware decoders take little more
_TICK = Fraction(1, 90000)  # of a second; the common frame rates are whole numbers of ticks
_BT_601 = 6  # FFmpeg's tag for the matrix that we convert with. Untagged, players guess by size.


class Movie(GrowingFile):
    """An MP4 file that shows each frame at its own time. `frame_rate` is the typical one."""

    _write_errors = (OSError, av.FFmpegError)

    def __init__(self, path: Path, frame_rate: float) -> None:
        super().__init__(path)
        self._rate = Fraction(frame_rate).limit_denominator(1001)
        self._size: tuple[int, ...] = ()
        self._last_tick = -1

    def add(self, picture: Tensor, seconds: float) -> None:
        """Append a picture (3, H, W), uint8 or in [0, 1]. All get the size of the first."""
        picture = shrink(to_uint8(picture), _LONGEST_SIDE)
        self._size = self._size or tuple(picture.shape[1:])
        pixels = resize(picture, self._size).permute(1, 2, 0).numpy()
        # yuv420p needs even sides. One more row or column keeps the other pixels where they are.
        pixels = np.pad(pixels, [*((0, side % 2) for side in self._size), (0, 0)], "edge")
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24").reformat(
            format="yuv420p", dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG
        )
        self._last_tick = max(self._last_tick + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._last_tick, _TICK
        with self._writing():
            self._mux(frame)

    def _open(self) -> None:
        self._file = av.open(f"file:{self._hidden}", "w", "mp4", {"movflags": "+faststart"})
        # Without B-frames, packets are in the order shown, and each has its true duration.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        self._stream: Any = self._file.add_stream("libx264", self._rate, options)
        self._stream.height, self._stream.width = (side + side % 2 for side in self._size)
        self._stream.pix_fmt = "yuv420p"
        codec = self._stream.codec_context
        self._stream.time_base = codec.time_base = _TICK
        codec.colorspace, codec.color_range = _BT_601, ColorRange.MPEG

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = round(1 / self._rate / _TICK)  # it counts only for the last frame
            self._file.mux(packet)

    def _close(self) -> None:
        with self._file:
            self._mux(None)
