"""Notice that an MPEG transport stream (`.ts`, `.mts`) is cut short, though it states no length."""

import itertools
import statistics
from pathlib import Path

_SYNC = 0x47
_PACKET = 188
_STRIDES = (188, 192, 204)  # cameras put a time before each packet, and broadcasts a checksum after
_SEARCHED_PACKETS = 5000


def ends_within_a_frame(path: Path, video_id: int) -> bool:
    """Return whether the file ends within a packet, or its video without the closing padding.

    Packets have one size, so a frame's last is padded, unless it fits exactly: once in 184 times.
    """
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
                    return not has_padding
            return False
    return True


def lacks_late_frames(timestamps: list[int], last_decoded: int) -> bool:
    """Return whether there is a gap among the frames that are shown after the last is decoded.

    A frame is stored before the B-frames that are shown ahead of it, so a cut leaves them out.
    """
    steps = {later: later - earlier for earlier, later in itertools.pairwise(timestamps)}
    usual = statistics.median(steps.values()) if steps else 0
    return any(step > 1.5 * usual for later, step in steps.items() if later > last_decoded)
