"""`ImageReader`: find, check and read a run's images, and warn of those that may be misread."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from amp_zoo.data.broken_files import BrokenFiles, checked_at_the_start
from amp_zoo.data.decoding import decode, read_header
from amp_zoo.data.files import find_files
from amp_zoo.data.images import IMAGE_SUFFIXES, to_image
from amp_zoo.data.raster import Header, Raster
from amp_zoo.errors import UserError, require_path

log = logging.getLogger(__name__)

_CAMERA_BITS = (8, 10, 12, 14)


@dataclasses.dataclass
class ImageReader:
    """Reads images under a run's rules: what to do with broken files, and `data.white_level`."""

    broken: BrokenFiles = dataclasses.field(default_factory=BrokenFiles)
    white_level: float | None = None
    _warned: set[str] = dataclasses.field(default_factory=set)

    def find(self, root: Path, key: str) -> list[Path]:
        """Return the checked images at or below `root`."""
        files = list_images(root, key)
        self.check(files)
        return files

    def check(self, files: Sequence[Path]) -> dict[Path, Header]:
        """Read headers now, so that errors and warnings come at the start, and return them."""
        headers = {}
        for file in checked_at_the_start(files):
            with self.broken.checking_early():
                headers[file] = read_header(file)
        if stacks := [file for file, header in headers.items() if header.has_more_pages]:
            self._warn_of_pages(stacks[0])
        for file in [file for file, header in headers.items() if header.is_deep][:1]:
            with self.broken.checking_early():
                self.read(file)
        return headers

    def read(self, path: Path, upright: bool = True) -> Tensor:
        """Return RGB (3, H, W): uint8, or float in [0, 1] if the file has more than 8 bits."""
        return self.convert(decode(path), path, upright)

    def convert(self, raster: Raster, path: Path, upright: bool = True) -> Tensor:
        """Turn a raster from `path` into an image, as `read` does."""
        if raster.has_more_pages:
            self._warn_of_pages(path)
        is_assumed = raster.white and not raster.states_its_white and self.white_level is None
        if is_assumed and "dark" not in self._warned:
            self._warn_if_dark(int(raster.values.max()), path)
        return to_image(raster, path, upright, self.white_level)

    def warn_once(self, kind: str, message: str) -> None:
        """Log a warning, unless this reader has given one of its kind."""
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)

    def _warn_of_pages(self, path: Path) -> None:
        self.warn_once(
            "pages",
            f"{path} has several pages or frames. Only the first of each such file is read. "
            "To use all, save each as a file.",
        )

    def _warn_if_dark(self, peak: int, path: Path) -> None:
        if 0 < peak < 2 ** _CAMERA_BITS[-1]:
            bits = next(bits for bits in _CAMERA_BITS if peak < 2**bits)
            self.warn_once(
                "dark",
                f"{path} is 16-bit, but its values reach only {peak} of 65535, so it is dark. "
                f"If such files hold {bits} bits, set data.white_level={2**bits - 1}.",
            )


def list_images(root: Path, key: str) -> list[Path]:
    """Return the images at or below `root`. With none, the error names the config `key`."""
    files = find_files(require_path(root, key), IMAGE_SUFFIXES)
    if not files:
        raise UserError(f"{key}: {root} holds no image ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return files
