"""Find the clips and true flows in each folder layout. No image is decoded here."""

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from amp_zoo.data.clips import Clip, find_clips
from amp_zoo.data.files import find_files, split_at_gaps
from amp_zoo.data.images import IMAGE_SUFFIXES
from amp_zoo.data.names import FileFinder
from amp_zoo.data.reader import ImageReader
from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow.data.formats import FLOW_SUFFIXES

log = logging.getLogger(__name__)

_AROUND_KITTIS_PAIR = ("_09", "_10", "_11", "_12")


@dataclasses.dataclass(frozen=True)
class Span:
    """Consecutive frames of a clip, with the true flow's file for the frames that have one."""

    clip: Clip
    frames: range
    flow_files: dict[int, Path] = dataclasses.field(default_factory=dict)
    group: str = ""  # is also scored on its own, like Sintel's clean pass


def find_spans(
    layout: str, root: Path, key: str, frame_count: int, reader: ImageReader
) -> list[Span]:
    """Find a layout's spans below `root`, and warn of any that are left out or lack true flow."""
    finder, expected = _LAYOUTS[layout]
    spans = list(finder(root, reader))
    if not spans:
        raise UserError(f"{key}: data={layout} needs {expected}, and {root} has none.")
    short = [span for span in spans if len(span.frames) < frame_count]
    if len(short) == len(spans):
        raise UserError(
            f"{key}: no clip in {root} has the {frame_count} frames that the model takes."
        )
    lacking = [x for x in spans if 0 < len(x.flow_files) < len(x.frames) - 1]
    if layout == "sintel" and lacking:
        count = sum(len(x.frames) - 1 - len(x.flow_files) for x in lacking)
        log.warning("%d pairs lack their true flow, the first in %s.", count, lacking[0].clip.path)
    if short:
        log.warning(
            "Left out %d clips of fewer than %d frames, the first at %s.",
            *(len(short), frame_count, short[0].clip.path),
        )
    return [span for span in spans if len(span.frames) >= frame_count]


def _video(root: Path, reader: ImageReader) -> Iterator[Span]:
    return (Span(clip, range(len(clip))) for clip in find_clips(root, reader))


def _middlebury(root: Path, reader: ImageReader) -> Iterator[Span]:
    flows = FileFinder(root)
    for part in ("other-data", "eval-data"):
        for clip in _clips(root / part, lambda file: file.parent, reader):
            stems = [file.stem.replace("frame", "flow") for file in clip.files]
            yield _span(clip, flows, ["other-gt-flow", clip.path.name], stems)


def _sintel(root: Path, reader: ImageReader) -> Iterator[Span]:
    flows = FileFinder(descend(root, "Sintel"))
    for part in ("training", "test"):
        for render_pass in ("clean", "final"):
            for clip in _clips(flows.root / part / render_pass, lambda file: file.parent, reader):
                stems = [file.stem for file in clip.files]
                yield _span(clip, flows, [part, "flow", clip.path.name], stems, render_pass)


def _kitti(root: Path, reader: ImageReader) -> Iterator[Span]:
    flows = FileFinder(descend(root, "KittiFlow"))
    for part in ("training", "testing"):
        for clip in _clips(flows.root / part / "image_2", stem_before_underscore, reader):
            yield _span(clip, flows, [part, "flow_occ"], [file.stem for file in clip.files])


def kitti_multi_view(root: Path, frame_count: int, reader: ImageReader) -> list[Span]:
    """Return both cameras' runs of frames, without frames 9 to 12, which hold the scored pair."""
    spans = []
    for part, camera in itertools.product(("training", "testing"), ("image_2", "image_3")):
        folder = descend(root, "KittiFlow") / part / camera
        for clip in _clips(folder, stem_before_underscore, reader):
            is_scored = [file.stem.endswith(_AROUND_KITTIS_PAIR) for file in clip.files]
            for is_left_out, run in itertools.groupby(range(len(clip)), is_scored.__getitem__):
                numbers = list(run)
                if not is_left_out and len(numbers) >= frame_count:
                    spans.append(Span(clip, range(numbers[0], numbers[-1] + 1)))
    return spans


def _chairs(root: Path, reader: ImageReader) -> Iterator[Span]:
    flows = FileFinder(descend(root, "FlyingChairs"))
    for clip in _clips(flows.root / "data", stem_before_underscore, reader):
        if frames := [file for file in clip.files if file.stem.endswith(("_img1", "_img2"))]:
            folder, stem = clip.path.relative_to(flows.root), stem_before_underscore(frames[0]).name
            yield _span(Clip(clip.path, frames, reader), flows, folder.parts, [f"{stem}_flow"])


_LAYOUTS: dict[str, tuple[Callable[[Path, ImageReader], Iterator[Span]], str]] = {
    "video": (_video, "video files, stacks or folders of frames"),
    "middlebury": (_middlebury, "files like other-data/<sequence>/frame10.png"),
    "sintel": (_sintel, "files like training/clean/<scene>/frame_0001.png"),
    "kitti": (_kitti, "files like training/image_2/000000_10.png"),
    "chairs": (_chairs, "files like data/00001_img1.ppm"),
}


def descend(root: Path, name: str) -> Path:
    """Return `root / name` if it exists, as torchvision's `root` is one folder further up."""
    return root / name if (root / name).is_dir() else root


def stem_before_underscore(file: Path) -> Path:
    return file.with_name(file.stem.rsplit("_", 1)[0])


def _clips(folder: Path, clip_of: Callable[[Path], Path], reader: ImageReader) -> list[Clip]:
    """Group the images below `folder` into clips of consecutive frames."""
    groups = defaultdict(list)
    files = find_files(folder, IMAGE_SUFFIXES) if folder.is_dir() else []
    reader.check(files)
    for file in files:
        groups[clip_of(file)].append(file)
    runs = [run for group in groups.values() for run in split_at_gaps(group)]
    return [Clip(run[0].parent, run, reader) for run in runs]


def _span(
    clip: Clip, flows: FileFinder, folder: Sequence[str], stems: list[str], group: str = ""
) -> Span:
    """Return a whole clip, with each flow file that `folder` has for one of the stems."""
    flow_files: dict[int, Path] = {}
    for number, stem in enumerate(stems[: len(clip) - 1]):
        candidates = (flows.find([*folder, stem + suffix]) for suffix in FLOW_SUFFIXES)
        if name := next(filter(None, candidates), None):
            flow_files[number] = flows.root / name
    return Span(clip, range(len(clip)), flow_files, group)
