"""Read and write TensorBoard's event files, without torch."""

import dataclasses
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from amp_zoo.runs.storage import atomic_write

log = logging.getLogger(__name__)

Curve = dict[int, float]  # by step

_LENGTH, _CHECKSUM = 8, 4


@dataclasses.dataclass(frozen=True)
class Events:
    curves: dict[str, Curve]  # by tag
    images: dict[str, bytes]  # by tag, as PNG


def read_events(folder: Path) -> Events:
    """Return a run's curves and its last images."""
    curves: dict[str, Curve] = defaultdict(dict)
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


def write_events(path: Path, content: Mapping[str, Curve | str]) -> None:
    """Write an event file of curves and Markdown texts, which are by tag."""
    now = time.time()
    events: dict[int, Event] = defaultdict(lambda: Event(wall_time=now))
    for tag, item in content.items():
        if isinstance(item, str):
            events[0].summary.MergeFrom(text_pb(tag, item))
        else:
            for step, value in item.items():
                events[step].step = step
                events[step].summary.value.add(tag=tag, simple_value=value)
    with atomic_write(path, sync=False) as file:
        for step in sorted(events):
            RecordWriter(file).write(events[step].SerializeToString())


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
