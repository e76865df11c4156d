"""Find out whether labels were drawn on images as they are stored, or as their EXIF turns them."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from amp_zoo.data.broken_files import checked_at_the_start
from amp_zoo.data.decoding import decode, read_header
from amp_zoo.data.raster import Header
from amp_zoo.data.reader import ImageReader
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)

Size = tuple[int, ...]
Labelled = tuple[Path, Size | Path]


@dataclasses.dataclass
class LabelledImageReader:
    """Reads the images of one set of labels, each in the orientation in which it was labelled.

    A quarter turn swaps height and width, so the labels' size tells whether their tool applied it.
    A half turn, a mirror or a square image tells nothing, and follows the images that do.

    Attributes:
        labelled: Each image's file, with its labels' height and width or with its label map.
        ignore_exif: The user's own decision for the images that tell nothing, if any.
    """

    images: ImageReader
    labelled: Iterable[Labelled]
    ignore_exif: bool | None = None

    def check(self, labelled: Sequence[Labelled]) -> None:
        """Check now, by their headers, that images fit their labels."""
        labels = dict(checked_at_the_start(labelled))
        for path, header in self.images.check(list(labels)).items():
            with self.images.broken.checking_early():
                self.is_upright(path, header, _size_of(labels[path]))

    def read(self, path: Path, size: Size) -> Tensor:
        """Read an image whose labels have this height and width."""
        raster = decode(path)
        header = Header((raster.values.shape[0], raster.values.shape[1]), raster.orientation)
        return self.images.convert(raster, path, self.is_upright(path, header, size))

    def is_upright(self, path: Path, header: Header, size: Size) -> bool:
        """Return whether to apply the image's orientation. Raise if neither way gives `size`."""
        if size not in (header.size, header.upright_size):
            height, width = header.upright_size
            raise UserError(
                f"{path} is {width}×{height}, but its labels are for {size[1]}×{size[0]}."
            )
        if header.orientation == 1 or header.size != header.upright_size:
            return size == header.upright_size
        if self.ignore_exif is not None:
            return not self.ignore_exif
        if self._is_applied is None:
            self.images.warn_once(
                "exif",
                f"{path} has the EXIF orientation {header.orientation}, and the labels do not show "
                "whether their tool applied it. Such images are turned upright. If the labels "
                "miss their objects, set data.ignore_exif=true.",
            )
        return self._is_applied is not False

    @functools.cached_property
    def _is_applied(self) -> bool | None:
        """Return what the quarter turns prove, or None if there are none or they disagree."""
        proofs: dict[bool, Path] = {}
        for path, labels in self.labelled:
            with contextlib.suppress(UserError):  # it is reported when it is read
                header = read_header(path)
                sizes = header.size, header.upright_size
                if sizes[0] != sizes[1] and (size := _size_of(labels)) in sizes:
                    proofs.setdefault(size == header.upright_size, path)
        if list(proofs) == [False]:
            log.info("%s was labelled as it is stored, so EXIF is ignored for all.", proofs[False])
        return next(iter(proofs)) if len(proofs) == 1 else None


def _size_of(labels: Size | Path) -> Size:
    return read_header(labels).upright_size if isinstance(labels, Path) else labels
