"""Read the ids of label maps and instance maps.

A file with a palette holds two numbers for each pixel: an index, and the colour that it stands for.
Labelling tools put the id in the index. An optimiser that packs a grey map keeps the grey level,
and chooses indices of its own.
"""

import dataclasses
from pathlib import Path
from typing import Literal

import numpy as np

from amp_zoo.data.decoding import decode
from amp_zoo.data.raster import Raster, turn
from amp_zoo.data.reader import ImageReader
from amp_zoo.errors import UserError

LabelValues = Literal["indices", "greys"]

_HOW_TO_CHOOSE = "Set data.label_values to indices or greys."


@dataclasses.dataclass
class LabelMapReader:
    """Reads label maps, and decides for each palette whether its indices or its greys are the ids.

    Attributes:
        is_id: For each value from 0 to 255, whether a map may hold it.
        is_binary: Whether there are just two classes, which black and white may then stand for.
        label_values: The user's own decision, if any.
    """

    images: ImageReader
    is_id: np.ndarray
    is_binary: bool
    label_values: LabelValues | None = None
    _first_use: dict[tuple[int, bytes], Path] = dataclasses.field(default_factory=dict)
    _first_taken_as: dict[LabelValues, Path] = dataclasses.field(default_factory=dict)

    def read(self, path: Path) -> np.ndarray:
        """Return the ids (H, W), upright, in their stored dtype, which is quick to look up."""
        raster = _decode_map(path)
        ids = turn(raster.values, raster.orientation)
        if raster.palette is None or self.label_values == "indices":
            return ids
        used = _used_indices(raster)
        colours = raster.palette[used]
        if self.label_values == "greys" and not _is_grey(colours):
            raise UserError(f"{path} has a palette of colours, but data.label_values=greys.")
        if (self.label_values or self._choose(path, used, raster.palette)) == "greys":
            return raster.palette[:, 0].take(ids, mode="clip")
        return ids

    def _choose(self, path: Path, used: np.ndarray, palette: np.ndarray) -> LabelValues:
        """Decide which of a palette's two numbers are the ids. `used` are the map's indices."""
        levels, greys = palette[:, 0], palette[used, 0]
        # Nobody would show a class in a grey so dark that it is an id.
        has_id_as_grey = (self.is_id[greys] & (greys != used) & ~np.isin(greys, (0, 255))).any()
        if not _is_grey(palette):
            if has_id_as_grey and _is_grey(palette[used]):
                self._warn_unclear(path, used, greys, "indices")
            self._require_one_order(path, used, palette[used])
            return "indices"
        if np.array_equal(greys, used):
            return "indices"
        indices_fit, greys_fit = self.is_id.take(used, mode="clip").all(), self.is_id[greys].all()
        if indices_fit and set(greys.tolist()) <= {0, 255} and greys_fit:
            if not self.is_id[levels].all():  # the other entries show that it is for display
                return "indices"
            return self._warn_unclear(path, used, greys, "indices" if self.is_binary else "greys")
        is_for_display = indices_fit and _is_ramp(levels) and not self.is_id[levels].all()
        if greys_fit and not is_for_display:
            self._require_one_choice(path, "greys")
            self.images.warn_once(
                "grey palette",
                f"{path} is a grey map that is stored with a palette. In such files the grey "
                "levels are taken as ids. If the indices are meant, set data.label_values=indices.",
            )
            return "greys"
        if greys_fit or (has_id_as_grey and not is_for_display):
            self._warn_unclear(path, used, greys, "indices")
        self._require_one_choice(path, "indices")
        self._require_one_order(path, used, palette[used])
        return "indices"

    def _warn_unclear(
        self, path: Path, used: np.ndarray, greys: np.ndarray, choice: LabelValues
    ) -> LabelValues:
        self.images.warn_once(
            f"unclear palette, {choice}",
            f"{path} is unclear: its palette shows the indices {used.tolist()} as the greys "
            f"{greys.tolist()}, and either could be its ids. In such files the {choice} are "
            f"taken. {_HOW_TO_CHOOSE}",
        )
        return choice

    def _require_one_choice(self, path: Path, choice: LabelValues) -> None:
        """Refuse grey palettes of both kinds: one of them is likely a grey map with a stray id."""
        first = self._first_taken_as
        if first and choice not in first:
            ((other, other_path),) = first.items()
            raise UserError(
                f"{path} seems to have its ids in its palette's {choice}, but {other_path} in the "
                f"{other}. {_HOW_TO_CHOOSE}"
            )
        first.setdefault(choice, path)

    def _require_one_order(self, path: Path, used: np.ndarray, colours: np.ndarray) -> None:
        """Refuse a map whose palette has the colours of an earlier map at other indices."""
        for index, colour in zip(used.tolist(), map(bytes, colours), strict=True):
            if (index, colour) in self._first_use:
                continue
            elsewhere = [(i, file) for (i, c), file in self._first_use.items() if c == colour]
            is_taken = any(i == index for i, _ in self._first_use)
            if is_taken and elsewhere and elsewhere[0][1] != path:
                raise UserError(
                    f"{path} has the colour {tuple(colour)} at index {index} of its palette, and "
                    f"{elsewhere[0][1]} at {elsewhere[0][0]}, so the indices are not ids. Save "
                    "the maps with one palette, or set data.label_values=indices."
                )
            self._first_use[index, colour] = path


def read_instance_map(
    path: Path, images: ImageReader, label_values: LabelValues | None = None
) -> np.ndarray:
    """Return a map (H, W) in which 0 is the background, and each other value one object."""
    raster = _decode_map(path)
    ids = turn(raster.values, raster.orientation)
    if raster.palette is None or label_values == "indices":
        return ids
    used = _used_indices(raster)
    black = used[~raster.palette[used].any(axis=1)]
    if len(black) == 0 and label_values == "greys":
        return ids.astype(np.int32) + 1
    if len(black) == 0 or 0 in black:
        return ids
    if label_values is None:
        images.warn_once(
            "unclear palette",
            f"{path} is unclear: black is index {black[0]} of its palette, and not 0. In such "
            f"files black is taken as the background. {_HOW_TO_CHOOSE}",
        )
    return np.where(ids == black[0], 0, ids.astype(np.int32) + 1)


def _decode_map(path: Path) -> Raster:
    raster = decode(path)
    if raster.is_lossy:
        raise UserError(f"{path} is a JPEG, which blurs ids. Save label maps as PNG.")
    if raster.values.ndim == 3 or raster.values.dtype.kind == "f":
        kind = "RGB" if raster.values.ndim == 3 else "of floats"
        raise UserError(f"{path} is {kind}. A label map is grey or palette: ids, not colours.")
    if raster.has_more_pages:
        raise UserError(f"{path} has several pages. A label map has one.")
    return raster


def _used_indices(raster: Raster) -> np.ndarray:
    assert raster.palette is not None
    return np.flatnonzero(np.bincount(raster.values.ravel())[: len(raster.palette)])


def _is_grey(colours: np.ndarray) -> bool:
    return bool((colours == colours[:, :1]).all())


def _is_ramp(levels: np.ndarray) -> bool:
    """Return whether greys are evenly spaced from dark to bright, but for black that pads them."""
    steps = np.diff(np.trim_zeros(levels, "b").astype(int))
    return len(steps) > 1 and np.ptp(steps) <= 1 and np.ptp(levels) > 127
