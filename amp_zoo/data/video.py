"""Read the frames of a video file by number, decoding only what is asked for."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type as SideDataType

from amp_zoo.data.raster import MAX_PIXELS, ORIENTATIONS, Raster, require_pixel_limit
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".gif", ".h264", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"}
    | {".3g2", ".3gp", ".asf", ".h265", ".hevc", ".m2v", ".mts", ".mxf", ".ogv", ".ts", ".vob"}
    | {".webm", ".wmv", ".y4m"}
)
# Leaves out playlists, with which a file could make FFmpeg open other files or URLs.
_CONTAINERS = (
    "asf,avi,flv,gif,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg,yuv4mpegpipe"
)


class _Packet(NamedTuple):
    pts: int  # when it is shown
    is_keyframe: bool
    is_discarded: bool


class Video:
    """The frames that FFmpeg decodes from a video file, which can be read from any number on.

    It holds each frame's timestamp and no open file, so it can be sent to worker processes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._timestamps = self._index()
        self._length = len(self._timestamps) or self._count_by_decoding()
        with self._open() as stream:
            self._time_base = stream.time_base
            self._stated_rate = float(stream.guessed_rate or stream.average_rate or 0) or None
            # Only the first frame is sure to carry it.
            self._orientation = _orientation(next(self._decode(stream), None))

    def __len__(self) -> int:
        return self._length

    @property
    def frame_rate(self) -> float | None:
        """The mean number of frames a second, if it is known."""
        if len(self._timestamps) < 2:
            return self._stated_rate
        return len(self) / _seconds(self._timestamps, self._time_base)

    def seconds(self, number: int) -> float | None:
        """Return how long after the first frame this one is shown, if that is known."""
        if self._timestamps:
            return float((self._timestamps[number] - self._timestamps[0]) * self._time_base)
        return number / self._stated_rate if self._stated_rate else None

    def frames(self, start: int = 0) -> Generator[Raster]:
        """Yield the frames from number `start` to the end."""
        number = start
        with self._open() as stream:
            if self._timestamps:
                decoded = self._decode_from(stream, self._timestamps[start])
            else:
                decoded = itertools.islice(self._decode(stream), start, None)
            for frame in itertools.islice(decoded, len(self) - start):
                if self._timestamps and frame.pts != self._timestamps[number]:
                    break
                yield _raster(frame, self._orientation)
                number += 1
        if number < len(self):
            raise UserError(f"{self.path} is damaged: frame {number} cannot be decoded.")

    def _index(self) -> list[int]:
        """Return the frames' timestamps in order, or [] if they cannot be used to seek."""
        with self._open() as stream:
            stated, time_base = stream.frames, stream.time_base
            # The file's duration is that of its longest stream, which may be the sound.
            is_alone = len(stream.container.streams) == 1
            seconds = (stream.container.duration or 0) / av.time_base if is_alone else 0
            packets = [
                _Packet(packet.pts, packet.is_keyframe, packet.is_discard)
                for packet in _until_damaged(stream.container.demux(stream))
                if packet.size
            ]
        keyframes = [packet.pts for packet in packets if packet.is_keyframe]
        stamps = [packet.pts for packet in packets if not packet.is_discarded]
        if not keyframes or None in stamps or len(set(stamps)) < len(stamps):
            return []
        # Decoding the last run of frames shows whether the file is cut short.
        with self._open() as stream:
            tail = [frame.pts for frame in self._decode_from(stream, keyframes[-1])]
        if tail != sorted(tail) or not set(tail) <= set(stamps):
            return []
        timestamps = sorted(pts for pts in stamps if keyframes[0] <= pts < keyframes[-1]) + tail
        if len(packets) < stated or len(timestamps) < len(stamps):
            log.warning(
                "%s is cut short or has gaps: %d of its %d frames can be read.",
                *(self.path, len(timestamps), max(stated, len(stamps))),
            )
        elif len(timestamps) > 1 and (readable := _seconds(timestamps, time_base)) < 0.9 * seconds:
            log.warning(
                "%s may be cut short: it has %.1f s of video, of %.1f s.",
                *(self.path, readable, seconds),
            )
        return timestamps

    def _count_by_decoding(self) -> int:
        log.warning(
            "%s has no usable timestamps, so each read decodes from its start. "
            "An MP4 copy would be faster.",
            self.path,
        )
        with self._open() as stream:
            return sum(1 for _ in self._decode(stream))

    def _decode_from(self, stream: Any, timestamp: int) -> Iterator[Any]:
        """Seek to `timestamp`, and return the decoded frames from there on."""
        # The first packet names the encoder. Without it, video from older x264 decodes to noise.
        next(self._decode(stream), None)
        # Some containers land after the requested time. Then try from further back.
        second = max(1, round(1 / stream.time_base))
        for seconds_back in (0, 1, 16, 256):
            target = timestamp - seconds_back * second
            try:
                stream.container.seek(target, stream=stream)
            except av.FFmpegError:  # AVI refuses a time before its first keyframe
                stream.container.seek(stream.start_time or 0, stream=stream)
            decoded = (frame for frame in self._decode(stream) if frame.pts is not None)
            first = next(decoded, None)
            if first is not None and first.pts <= timestamp:
                frames = itertools.chain([first], decoded)
                return itertools.dropwhile(lambda frame: frame.pts < timestamp, frames)
        return iter(())

    def _decode(self, stream: Any) -> Iterator[Any]:
        for packet in _until_damaged(stream.container.demux(stream)):
            if packet.size:
                with contextlib.suppress(av.InvalidDataError):  # callers notice the missing frame
                    yield from packet.decode()
        yield from stream.decode(None)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
        try:
            with av.open(f"file:{self.path}", options=options, metadata_errors="ignore") as file:
                stream: Any = file.streams.best("video")
                if stream is None:
                    raise UserError(f"{self.path} holds no video stream.")
                require_pixel_limit(stream.height, stream.width, self.path)
                stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # of later frames
                yield stream
        except av.FFmpegError as error:
            raise UserError(f"Cannot read the video {self.path}: {error.strerror}.") from error


def _raster(frame: Any, orientation: int) -> Raster:
    bits = max(component.bits for component in frame.format.components)
    if bits <= 8:
        return Raster(frame.to_ndarray(format="rgb24"), orientation=orientation)
    # FFmpeg stretches 10 or 12 bits to 16. Only with 16 is it open how many of them are used.
    values = frame.to_ndarray(format="gray16le" if frame.format.name[:4] == "gray" else "rgb48le")
    return Raster(values, 65535, orientation=orientation, fills_range=bits < 16)


def _orientation(frame: Any) -> int:
    """Return the EXIF orientation that does what a frame's display matrix says."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX) if frame else None
    if matrix is None:
        return 1
    # It takes a stored (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    steps = (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
    return next(number for number, its_steps in ORIENTATIONS.items() if its_steps == steps)


def _seconds(timestamps: list[int], time_base: Any) -> float:
    """Return the duration of the frames with these timestamps, the last one's included."""
    return (
        float((timestamps[-1] - timestamps[0]) * time_base)
        * len(timestamps)
        / (len(timestamps) - 1)
    )


def _until_damaged(packets: Iterator[Any]) -> Iterator[Any]:
    with contextlib.suppress(av.InvalidDataError):
        yield from packets
