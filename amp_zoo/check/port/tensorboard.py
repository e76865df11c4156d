"""Write the loss curves of a port for TensorBoard, with a folder for each run."""

import time
from pathlib import Path

from amp_zoo.check.port.results import Curves

_SUFFIX = ".port"


def write_curves(folder: Path, runs: dict[str, Curves]) -> None:
    # Not at the top, as these take a while to import and only --port needs them.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for run, curves in runs.items():
        for earlier in (folder / run).glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        writer = EventFileWriter(str(folder / run), filename_suffix=_SUFFIX)
        for line, curve in curves.items():
            for step, loss in curve.items():
                summary = Summary(value=[Summary.Value(tag=f"loss/{line}", simple_value=loss)])
                writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        writer.close()
