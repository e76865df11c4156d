"""Notice that an MPEG transport stream (`.ts`, `.mts`) is cut short, though it states no length."""

import contextlib
import enum
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av

from amp_zoo.data.raster import MAX_PIXELS

_SYNC = 0x47
_PACKET = 188
_STRIDES = (188, 192, 204)  # cameras put a time before each packet, and broadcasts a checksum after
_SEARCHED_PACKETS = 5000


class Ending(enum.Enum):
    """How a file ends. Its packets have one size, so a frame's last is padded unless it fits."""

    PADDED = enum.auto()
    UNPADDED = enum.auto()  # cut between two packets, or whole by a chance of 1 in 184
    WITHIN_A_PACKET = enum.auto()


def find_ending(path: Path, video_id: int) -> Ending:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SEARCHED_PACKETS * _PACKET))
        tail = file.read()
    for stride in _STRIDES:
        last = len(tail) - (stride if stride == 204 else _PACKET)
        starts = range(last, -1, -stride)
        if all(tail[start] == _SYNC for start in starts[:5]):
            for start in starts:
                if int.from_bytes(tail[start + 1 : start + 3]) & 0x1FFF == video_id:
                    has_padding = tail[start + 3] & 0x20  # it lies in the adaptation field
                    return Ending.PADDED if has_padding else Ending.UNPADDED
            return Ending.PADDED
    return Ending.WITHIN_A_PACKET


def last_frame_is_broken(codec: Any, packets: Sequence[bytes]) -> bool:
    """Return whether the last frame lacks bytes. `packets` are the frames from a keyframe on."""

    def decoded(extra: bytes) -> list[bytes] | None:
        decoder: Any = av.CodecContext.create(codec.name, "r")
        decoder.thread_count, decoder.extradata = 1, codec.extradata
        decoder.options = {"max_pixels": str(MAX_PIXELS), "err_detect": "explode"}
        for packet in packets[:-1]:
            with contextlib.suppress(av.FFmpegError):
                decoder.decode(av.Packet(packet))
        try:
            frames = decoder.decode(av.Packet(packets[-1] + extra)) + decoder.decode(None)
        except av.FFmpegError:
            return None
        if any(frame.is_corrupt for frame in frames):
            return None
        return [frame.to_ndarray(format="rgb24").tobytes() for frame in frames]

    frames = decoded(b"")
    # These two decoders read on past a cut unawares. Only then do further bytes change the frame.
    return frames is None or (codec.name in ("h264", "hevc") and frames != decoded(b"\xa5" * 32))


def lacks_late_frames(timestamps: list[int], last_decoded: int) -> bool:
    """Return whether there is a gap among the frames that are shown after the last is decoded.

    A frame is stored before the B-frames that are shown ahead of it, so a cut leaves them out.
    The rate may vary, so a gap is a step that is longer than any before.
    """
    steps = {later: later - earlier for earlier, later in itertools.pairwise(timestamps)}
    early = [step for later, step in steps.items() if later <= last_decoded]
    return bool(early) and max(steps.values()) > 1.5 * max(early)
