"""Split a layout's clips into the spans to train on and those to score."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

from amp_zoo.data.clips import Clip
from amp_zoo.data.names import origin
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord, short_form
from amp_zoo.data.splits import Sample, Splitter, sample_of, stamps
from amp_zoo.errors import UserError, require_path
from amp_zoo.tasks.optic_flow.config import DataConfig
from amp_zoo.tasks.optic_flow.data.layouts import (
    Span,
    descend,
    find_spans,
    kitti_multi_view,
    stem_before_underscore,
)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Split:
    """The spans to train on and to score. With nothing held out, both are one list."""

    train: list[Span]
    validation: list[Span]

    @property
    def is_held_out(self) -> bool:
        return self.train is not self.validation


def find_split(
    config: DataConfig, frame_count: int, reader: ImageReader, record: DataRecord
) -> Split:
    """Find the spans of at least `frame_count` frames to train on, and those to score."""
    spans = []
    if record.needs_training_data or not config.val_root:
        root = require_path(config.root, "data.root")
        spans = find_spans(config.name, root, "data.root", frame_count, reader)
    if config.val_root:
        val_root = require_path(config.val_root, "data.val_root")
        scored = find_spans(config.name, val_root, "data.val_root", frame_count, reader)
        if config.multi_view and spans:
            spans = _split_kitti(spans, root, frame_count, reader).train
        samples = _samples(spans, root) if spans else []
        splitter = Splitter(record, config.root, f"data.val_root={val_root}")
        splitter.given(samples, _samples(scored, val_root))
        return Split(spans, scored)
    if config.name == "video":
        splitter = Splitter(record, root, f"data.val_share={config.val_share}")
        return _hold_out_ends(spans, root, config.val_share, frame_count, splitter)
    split = Split(spans, spans)
    if config.name == "chairs":
        split = _split_chairs(spans, root)
    elif config.multi_view:
        split = _split_kitti(spans, root, frame_count, reader)
    held_out = _samples(split.validation, root) if split.is_held_out else []
    Splitter(record, root, f"data={config.name}").given(_samples(split.train, root), held_out)
    return split


def _samples(spans: list[Span], root: Path) -> list[Sample]:
    """Return the files of some spans: each frame's, or the one that holds them all."""
    return [
        sample_of(file, root, span.flow_files.get(number))
        for span in spans
        for number, file in enumerate(span.clip.files or [span.clip.path])
        if number in span.frames
    ]


class _Piece(NamedTuple):
    """What a run remembers the side of: a frame's file, or the start or end of a video."""

    clip: Clip
    frames: range
    sample: Sample
    image: str  # its fingerprint
    is_at_end: bool


def _hold_out_ends(
    spans: list[Span], root: Path, fraction: float, frame_count: int, splitter: Splitter
) -> Split:
    """Hold out the last `fraction` of each clip that is long enough, or what was held out."""
    samples = _samples(spans, root)
    files = zip(samples, splitter.identify(samples), strict=True)
    earlier_cuts = _earlier_cuts(splitter)
    pieces: list[_Piece] = []
    for clip in (span.clip for span in spans):
        cut = len(clip) - int(fraction * len(clip))
        cut = cut if min(cut, len(clip) - cut) >= frame_count else len(clip)
        if clip.files:
            pieces += [
                _Piece(clip, range(number, number + 1), *next(files), number >= cut)
                for number in range(len(clip))
            ]
        else:
            sample, image = next(files)
            cut = earlier_cuts.get(short_form(image), earlier_cuts.get(origin(sample.name), cut))
            pieces += _start_and_end(clip, min(cut, len(clip)), sample, image)

    samples, images = [x.sample for x in pieces], [x.image for x in pieces]
    ends = {index for index, piece in enumerate(pieces) if piece.is_at_end}
    held_out = splitter.keep_sides(samples, images, ends)
    trained = [index for index in range(len(pieces)) if index not in held_out]
    splitter.note(stamps(trained, samples, images), stamps(sorted(held_out), samples, images))
    train, validation = (_joined(pieces, x, frame_count) for x in (trained, sorted(held_out)))
    if not validation:
        log.warning("Nothing is held out: scores are those of the training data.")
    return Split(train, validation or train)


def _start_and_end(clip: Clip, cut: int, sample: Sample, image: str) -> list[_Piece]:
    """Cut a video in two. The start's `labels` are its length, so that the cut is kept."""
    start = _Piece(clip, range(cut), sample._replace(labels=str(cut)), image, False)
    if cut == len(clip):
        return [start]
    end = sample._replace(name=f"the end of {sample.name}")
    return [start, _Piece(clip, range(cut, len(clip)), end, f"end:{image}", True)]


def _earlier_cuts(splitter: Splitter) -> dict[str, int]:
    """Return the frame at which the checkpoint cut each video, by fingerprint and by name."""
    trained = splitter.kept.train if splitter.kept else {}
    return {
        key: int(length)
        for name, (image, length) in trained.items()
        for key in (origin(name), short_form(image))
        if length
    }


def _joined(pieces: list[_Piece], indices: list[int], frame_count: int) -> list[Span]:
    """Join neighbouring pieces into spans, and leave out those that are too short for the model."""
    spans: list[Span] = []
    for piece in (pieces[index] for index in indices):
        start = piece.frames.start
        if spans and spans[-1].clip is piece.clip and spans[-1].frames.stop == start:
            start = spans.pop().frames.start
        spans.append(Span(piece.clip, range(start, piece.frames.stop)))
    if short := [span for span in spans if len(span.frames) < frame_count]:
        log.warning(
            "Left out %d runs of fewer than %d frames on one side of the split, the first in %s.",
            *(len(short), frame_count, short[0].clip.path),
        )
    return [span for span in spans if len(span.frames) >= frame_count]


def _split_chairs(spans: list[Span], root: Path) -> Split:
    """Split FlyingChairs by its file, which has a 1 (train) or 2 (validation) for each pair."""
    file = descend(root, "FlyingChairs") / "FlyingChairs_train_val.txt"
    if not file.exists():
        log.warning("%s is missing, so no pair is held out.", file)
        return Split(spans, spans)
    parts: dict[str, list[Span]] = {"1": [], "2": []}
    content = file.read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    marks = content.decode(encoding, errors="replace").split()
    for span in spans:
        name = stem_before_underscore(span.clip.files[0]).name
        number = int(name) if name.isdecimal() else 0
        if not 1 <= number <= len(marks) or marks[number - 1] not in parts:
            raise UserError(f"{file} has no line with 1 (train) or 2 (validation) for pair {name}.")
        parts[marks[number - 1]].append(span)
    return Split(parts["1"], parts["2"] or parts["1"])


def _split_kitti(spans: list[Span], root: Path, frame_count: int, reader: ImageReader) -> Split:
    """Train on KITTI's multi-view frames, and score on its pairs with true flow."""
    train = kitti_multi_view(root, frame_count, reader)
    if not train:
        log.warning(
            "data.multi_view: %s lacks KITTI's multi-view frames, such as training/image_2/"
            "000000_00.png. So the run trains on the pairs that it scores.",
            root,
        )
        return Split(spans, spans)
    scored = [
        dataclasses.replace(span, frames=range(number, number + 2), flow_files={number: file})
        for span in spans
        for number, file in span.flow_files.items()
    ]
    if frame_count > 2 and scored:
        raise UserError("data.multi_view leaves pairs to score, and the model takes more frames.")
    return Split(train, scored or train)
