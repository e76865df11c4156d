"""Recognise a file by its content, under any name, without reading all of it."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import xxhash

_BLOCK = 16 * 1024


def fingerprint(path: Path | str) -> str:
    """Hash a file's size and a block from its middle. A file that cannot be read gives ""."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, (size - _BLOCK) // 2))
            block = file.read(_BLOCK)
    except OSError:
        return ""
    return xxhash.xxh3_64_hexdigest(block, seed=size)


def fingerprints(paths: Sequence[Path | str], ambiguous: Collection[str] = ()) -> list[str]:
    """Return each file's fingerprint. Two are equal only if the files are, byte for byte.

    Uncompressed images can agree in size and middle. Those get the hash of all bytes after a "+",
    as do the `ambiguous` ones, which had to be told apart before.
    """
    quick = [fingerprint(path) for path in paths]
    counts = Counter(quick)
    hashes: dict[tuple[int, int], str] = {}  # by device and inode, so that links are read once

    def whole(path: Path) -> str:
        status = path.stat()
        if status.st_size <= _BLOCK:
            return ""
        if (key := (status.st_dev, status.st_ino)) not in hashes:
            hashes[key] = f"+{xxhash.xxh3_64_hexdigest(path.read_bytes())}"
        return hashes[key]

    return [
        x + whole(Path(path)) if x and (counts[x] > 1 or x in ambiguous) else x
        for x, path in zip(quick, paths, strict=True)
    ]
