"""Find the clips and true flows in each folder layout. No image is decoded here."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.clips import Clip, find_clips
from amp_zoo.data.files import find_files, split_at_gaps
from amp_zoo.data.images import IMAGE_SUFFIXES, stored_size
from amp_zoo.errors import UserError, require_path
from amp_zoo.tasks.optic_flow.config import DataConfig
from amp_zoo.tasks.optic_flow.data.formats import FLOW_SUFFIXES

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Span:
    """Consecutive frames of a clip, with the true flow's file for the frames that have one."""

    clip: Clip
    frames: range
    flow_files: dict[int, Path] = dataclasses.field(default_factory=dict)
    group: str = ""  # is also scored on its own, like Sintel's clean pass


@dataclasses.dataclass(frozen=True)
class Split:
    """The spans to train on and to score. With nothing held out, both are one list."""

    train: list[Span]
    validation: list[Span]

    @property
    def is_held_out(self) -> bool:
        return self.train is not self.validation


def find_split(config: DataConfig, frame_count: int, broken: BrokenFiles) -> Split:
    """Find the spans of at least `frame_count` frames to train on, and those to score."""
    root = require_path(config.root, "data.root")
    spans = _find(config.name, root, "data.root", frame_count, broken)
    if config.val_root:
        val_root = require_path(config.val_root, "data.val_root")
        return Split(spans, _find(config.name, val_root, "data.val_root", frame_count, broken))
    if config.name == "video":
        return _hold_out_ends(spans, config.val_share, frame_count)
    if config.name == "chairs":
        return _split_chairs(spans, root)
    return Split(spans, spans)


def _find(layout: str, root: Path, key: str, frame_count: int, broken: BrokenFiles) -> list[Span]:
    """Find a layout's spans below `root`, and warn of any that are left out or lack true flow."""
    finder, expected = _LAYOUTS[layout]
    spans = list(finder(root, broken))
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


def _video(root: Path, broken: BrokenFiles) -> Iterator[Span]:
    return (Span(clip, range(len(clip))) for clip in find_clips(root, broken))


def _middlebury(root: Path, broken: BrokenFiles) -> Iterator[Span]:
    for part in ("other-data", "eval-data"):
        for files in _group(root / part, lambda file: file.parent, broken):
            folder = root / "other-gt-flow" / files[0].parent.name
            yield _span(files, [folder / file.stem.replace("frame", "flow") for file in files])


def _sintel(root: Path, broken: BrokenFiles) -> Iterator[Span]:
    root = _descend(root, "Sintel")
    for part in (root / "training", root / "test"):
        for render_pass in ("clean", "final"):
            for files in _group(part / render_pass, lambda file: file.parent, broken):
                folder = part / "flow" / files[0].parent.name
                yield _span(files, [folder / file.stem for file in files], render_pass)


def _kitti(root: Path, broken: BrokenFiles) -> Iterator[Span]:
    root = _descend(root, "KittiFlow")
    for part in (root / "training", root / "testing"):
        for files in _group(part / "image_2", _stem_before_underscore, broken):
            yield _span(files, [part / "flow_occ" / file.stem for file in files])


def _chairs(root: Path, broken: BrokenFiles) -> Iterator[Span]:
    for files in _group(_descend(root, "FlyingChairs") / "data", _stem_before_underscore, broken):
        frames = [file for file in files if file.stem.endswith(("_img1", "_img2"))]
        if frames:
            yield _span(frames, [Path(f"{_stem_before_underscore(frames[0])}_flow")])


_LAYOUTS: dict[str, tuple[Callable[[Path, BrokenFiles], Iterator[Span]], str]] = {
    "video": (_video, "video files or folders of frames"),
    "middlebury": (_middlebury, "files like other-data/<sequence>/frame10.png"),
    "sintel": (_sintel, "files like training/clean/<scene>/frame_0001.png"),
    "kitti": (_kitti, "files like training/image_2/000000_10.png"),
    "chairs": (_chairs, "files like data/00001_img1.ppm"),
}


def _descend(root: Path, name: str) -> Path:
    """Return `root / name` if it exists, as torchvision's `root` is one folder further up."""
    return root / name if (root / name).is_dir() else root


def _stem_before_underscore(file: Path) -> Path:
    return file.with_name(file.stem.rsplit("_", 1)[0])


def _group(folder: Path, clip_of: Callable[[Path], Path], broken: BrokenFiles) -> list[list[Path]]:
    """Group the images below `folder` into runs of consecutive frames of one clip."""
    groups = defaultdict(list)
    files = find_files(folder, IMAGE_SUFFIXES) if folder.is_dir() else []
    broken.check_early(files, stored_size)
    for file in files:
        groups[clip_of(file)].append(file)
    return [run for group in groups.values() for run in split_at_gaps(group)]


def _span(files: list[Path], flow_stems: list[Path], group: str = "") -> Span:
    """Return the span of these frames, with each flow file that exists for one of the stems."""
    flow_files: dict[int, Path] = {}
    for number, stem in enumerate(flow_stems[: len(files) - 1]):
        candidates = (
            Path(f"{stem}{suffix}") for lower in FLOW_SUFFIXES for suffix in (lower, lower.upper())
        )
        if flow_file := next(filter(Path.is_file, candidates), None):
            flow_files[number] = flow_file
    return Span(Clip(files[0].parent, files), range(len(files)), flow_files, group)


def _hold_out_ends(spans: list[Span], fraction: float, frame_count: int) -> Split:
    """Hold out the last `fraction` of each clip that is long enough to be split."""
    train, validation = [], []
    for span in spans:
        cut = len(span.frames) - int(fraction * len(span.frames))
        if min(cut, len(span.frames) - cut) < frame_count:
            train.append(span)
        else:
            train.append(Span(span.clip, span.frames[:cut]))
            validation.append(Span(span.clip, span.frames[cut:]))
    return Split(train, validation or train)


def _split_chairs(spans: list[Span], root: Path) -> Split:
    """Split FlyingChairs by its file, which has a 1 (train) or 2 (validation) for each pair."""
    file = _descend(root, "FlyingChairs") / "FlyingChairs_train_val.txt"
    if not file.exists():
        log.warning("%s is missing, so no pair is held out.", file)
        return Split(spans, spans)
    parts: dict[str, list[Span]] = {"1": [], "2": []}
    content = file.read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    marks = content.decode(encoding, errors="replace").split()
    for span in spans:
        assert isinstance(span.clip.source, list)
        name = _stem_before_underscore(span.clip.source[0]).name
        number = int(name) if name.isdecimal() else 0
        if not 1 <= number <= len(marks) or marks[number - 1] not in parts:
            raise UserError(f"{file} has no line with 1 (train) or 2 (validation) for pair {name}.")
        parts[marks[number - 1]].append(span)
    return Split(parts["1"], parts["2"] or parts["1"])
