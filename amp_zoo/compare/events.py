"""Read a run's curves and last images from its TensorBoard files."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

log = logging.getLogger(__name__)

_LENGTH, _CHECKSUM = 8, 4


@dataclasses.dataclass(frozen=True)
class Events:
    curves: dict[str, dict[int, float]]  # by tag and step
    images: dict[str, bytes]  # by tag, as PNG


def read_events(folder: Path) -> Events:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    images = {}
    for file in sorted(folder.glob("events.out.tfevents.*")):
        for event in _events(file):
            if event.session_log.status == SessionLog.START:  # a resumed run takes these back
                for tag, points in curves.items():
                    curves[tag] = {step: x for step, x in points.items() if step < event.step}
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves[value.tag][event.step] = value.simple_value
                elif value.HasField("image"):
                    images[value.tag] = value.image.encoded_image_string
    return Events(dict(curves), images)


def _events(file: Path) -> Iterator[Event]:
    """TensorBoard's own reader checks each byte in Python, which takes seconds for each run."""
    content, start = memoryview(file.read_bytes()), 0
    while start < len(content):
        length = int.from_bytes(content[start : start + _LENGTH], "little")
        start += _LENGTH + _CHECKSUM
        try:
            if start + length > len(content):
                raise DecodeError
            yield Event.FromString(bytes(content[start : start + length]))
        except DecodeError:
            log.warning("%s is cut short or damaged. The report shows what came before.", file)
            return
        start += length + _CHECKSUM
