"""Find a user's files in natural order, and pair them by name."""

import itertools
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.names import Spellings, composed
from amp_zoo.errors import UserError, first_few

log = logging.getLogger(__name__)

_UNREAD_IMAGES = {".avif", ".dng", ".exr", ".gif", ".heic", ".heif", ".jp2", ".jxl"}


def natural_key(path: Path) -> tuple[list[list[str | int]], str]:
    """Return a sort key that puts frame2 before frame10."""
    pieces = [re.split(r"(\d+)", part.casefold()) for part in path.parts]
    return [[int(x) if i % 2 else x for i, x in enumerate(part)] for part in pieces], str(path)


def find_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the unhidden files at or below `root` that have one of these lower-case suffixes."""
    if root.is_file():
        return [root] if root.suffix.lower() in suffixes else []

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    files, unread, unread_suffixes = [], [], _UNREAD_IMAGES - set(suffixes)
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        subfolders[:] = [x for x in subfolders if not _is_hidden(x) and not _loops(here / x)]
        paths = [here / name for name in names if not _is_hidden(name)]
        files += [path for path in paths if path.suffix.lower() in suffixes]
        unread += [path for path in paths if path.suffix.lower() in unread_suffixes]
    if unread:
        log.warning(
            "Left out %d images in formats that are not read: %s.",
            len(unread),
            first_few(unread, 2),
        )
    return sorted(files, key=natural_key)


def split_at_gaps(files: list[Path]) -> list[list[Path]]:
    """Cut a folder's numbered frames wherever the numbers do not go up by one."""
    runs = [[files[0]]]
    for before, file in itertools.pairwise(files):
        numbers = [re.findall(r"\d+", x.stem) for x in (before, file)]
        if all(numbers) and int(numbers[1][-1]) != int(numbers[0][-1]) + 1:
            log.warning(
                "A frame is missing between %s and %s, so they form no pair.", before, file.name
            )
            runs.append([])
        runs[-1].append(file)
    return runs


def output_names(files: list[Path], root: Path) -> dict[Path, Path]:
    """Name each input's output: its path below `root`, without the suffix."""
    owners: dict[Path, Path] = {}
    for file in files:
        name = Path(file.name) if file == root else file.relative_to(root)
        owner = owners.setdefault(name.with_suffix(""), file)
        if owner != file:
            raise UserError(f"{owner} and {file} differ only in their suffix. Rename one.")
    return {file: name for name, file in owners.items()}


def match_files(
    files: list[Path],
    root: Path,
    partners: list[Path],
    partner_root: Path,
    broken: BrokenFiles,
    ending: str = "",
    unneeded: Collection[str] = (),
) -> list[tuple[Path, Path]]:
    """Pair each file with the partner of the same name, which may have `ending` after its stem.

    Files whose paths below `root` are `unneeded` may lack their partner.
    """
    names = output_names(files, root)
    ending_at = re.compile(f"{re.escape(ending)}$", re.IGNORECASE)
    by_name = Spellings(
        {
            ending_at.sub("", name.as_posix()): partner
            for partner, name in output_names(partners, partner_root).items()
        }
    )
    found = {file: by_name.get(name.as_posix()) for file, name in names.items()}
    pairs = [(file, partner) for file, partner in found.items() if partner]
    owners: dict[Path, Path] = {}
    for file, partner in pairs:
        if (owner := owners.setdefault(partner, file)) != file:
            raise UserError(f"{owner} and {file} would both be paired with {partner}. Rename one.")
    unmatched = [file for file, partner in found.items() if not partner]
    unmatched = [x for x in unmatched if composed(names[x].as_posix() + x.suffix) not in unneeded]
    broken.leave_out_missing(unmatched, len(names), f"{partner_root} has no file for")
    if (unused := len(partners) - len(pairs)) and not unneeded:
        log.warning("Left out %d files in %s that match none in %s.", unused, partner_root, root)
    return pairs


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _loops(folder: Path) -> bool:
    """Return whether `folder` is a symlink to a folder above it."""
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, folder.parents)
